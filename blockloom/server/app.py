"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from .access import AccessCheck
from .bodies import ChatBody, CompletionBody
from .errors import ApiError
from .service import Exchange, Service


def create_app(service: Service) -> FastAPI:
    settings, created = service.settings, int(time.time())
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(AccessCheck, settings=settings)
    if settings.allowed_origins:  # added last, so that it runs first: a browser's preflight request carries no key
        origins = settings.allowed_origins
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])

    def model_card() -> dict[str, object]:
        card = {"id": settings.model_name, "object": "model", "created": created, "owned_by": "blockloom"}
        return card | {"max_model_len": service.ready_engine().max_length}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.ready_engine()
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.require_model(name)
        return JSONResponse(model_card())

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(service, CompletionBody)

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, ChatBody)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, f"{request.method} {request.scope['path']:.100}: {error.detail}").response()

    return app
