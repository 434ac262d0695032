"""Errors in OpenAI's format."""

import traceback

from fastapi.responses import JSONResponse
from pydantic import JsonValue

from blockloom.common.errors import BlockloomError, InputError
from blockloom.common.progress import Progress

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    """`param` names the field at fault, and `code` is for programs to test."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def to_dict(self) -> dict[str, JsonValue]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.to_dict(), self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception, log: Progress) -> ApiError:
    """An unexpected error is logged with its traceback but not its message, which might quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    name = type(error).__name__
    log(f"{name} in a request, at:\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}")
    return ApiError(500, str(error) if isinstance(error, BlockloomError) else f"{name} in the server; see its log")
