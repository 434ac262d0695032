"""Who may reach the server: the address that it listens on, the API key, and the rule for web pages."""

import hmac
import ipaddress
import os
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from blockloom.common.errors import InputError

from .errors import ApiError
from .settings import Settings

_SEND_BUFFER_BYTES = 2**16  # left alone, it grows to megabytes, and hides that a client has stopped reading


def listen(settings: Settings) -> socket.socket:
    """A listening socket. An address that other machines could reach needs a key or the waiver."""
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot find the host {settings.host!r}: {error}") from None
    family, _, _, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    if not _is_loopback(str(address[0])) and settings.api_key is None and not settings.allow_no_key:
        raise InputError(
            f"other machines can reach {settings.host}: set BLOCKLOOM_API_KEY or --api-key, "
            "or pass --allow-no-key to let anyone use the model"
        )
    try:
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot listen on {settings.host}, port {settings.port}: {reason}") from None
    # Connections inherit these options.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then closes a connection whose client leaves its data unread
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * settings.client_timeout))
    return listener


class AccessCheck:
    """Middleware that refuses web pages, and callers without the key."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        settings, origin = self._settings, headers.get("origin")  # a browser sends its page's origin with every POST
        if origin is not None and origin not in settings.allowed_origins and "*" not in settings.allowed_origins:
            message = f"pages from {origin:.100} may not call this server; start it with --allow-origin to let them"
            return ApiError(403, message, code="origin_not_allowed")
        if settings.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode(), settings.api_key.encode())
            if path != "/health" and not (is_right and scheme.lower() == "bearer"):
                return ApiError(401, "send the API key as `Authorization: Bearer KEY`", code="invalid_api_key")
        elif not settings.allow_no_key and not self._is_own_name(headers.get("host", "localhost")):
            # A page can point its own host name at this machine (DNS rebinding), and its GETs then carry no origin.
            message = "the Host header must name loopback, unless the server has an API key or --allow-no-key"
            return ApiError(403, message, code="host_not_allowed")
        return None

    def _is_own_name(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return name in ("localhost", self._settings.host.lower()) or _is_loopback(name)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
