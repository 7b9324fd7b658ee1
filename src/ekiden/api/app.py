"""The table of HTTP routes, and the middleware around it."""

import time
from collections.abc import Awaitable, Callable, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ekiden.api import openapi, ops, pages, tokenization
from ekiden.api.auth import ApiKeyMiddleware
from ekiden.api.endpoint import Endpoint, Exchange
from ekiden.api.errors import ErrorResponse, error_response
from ekiden.api.openai import audio, chat, completions, models, serving
from ekiden.errors import EkidenError
from ekiden.frontend.validation import quote


def _post(path: str, handler: Callable[[Exchange], Awaitable[None]]) -> Route:
    return Route(path, Endpoint(handler, serving.send_error), methods=["POST"])


def _get(path: str, handler: Callable[[Request], Awaitable[Response]], head: bool = False) -> Route:
    route = Route(path, handler)
    route.methods = {"GET", "HEAD"} if head else {"GET"}
    return route


ROUTES = (
    _post("/v1/chat/completions", chat.create_chat_completion),
    _post("/v1/completions", completions.create_completion),
    _post("/v1/audio/speech", audio.create_speech),
    _post("/tokenize", tokenization.tokenize),
    _post("/detokenize", tokenization.detokenize),
    _get("/v1/models", models.list_models),
    _get("/v1/models/{name:path}", models.show_model),
    _get("/health", ops.health, head=True),
    _get("/status", ops.status),
    _get("/metrics", ops.metrics),
    _get("/activity", ops.activity),
    _get("/openapi.json", openapi.show_document),
    _get("/", pages.show_status_page, head=True),
    _get("/docs", pages.show_docs),
)


def make_app(api_key: str | None, origins: Sequence[str] = ()) -> Starlette:
    """Every route answers 503 until `app.state.frontend` is set."""
    app = Starlette(routes=ROUTES)
    app.router.redirect_slashes = False
    app.state.frontend = None
    app.state.started = int(time.time())
    for kind in (EkidenError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _handle_error)
    if api_key is not None:
        app.add_middleware(ApiKeyMiddleware, api_key=api_key)
    if origins:  # outside the key check: a preflight has no key, and a 401 must be readable
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = ErrorResponse(400, "The connection closed before the body had arrived.")
    elif isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {quote(request.scope['path'])}."
        if error.status_code == 404:
            message += " OpenAI's routes are under /v1, such as /v1/chat/completions."
        error = ErrorResponse(error.status_code, message, headers=error.headers)
    return error_response(error).response()
