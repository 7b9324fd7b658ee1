"""The HTTP routes."""

import asyncio
import hashlib
import hmac
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ekiden.api import openapi, pages, tokenization
from ekiden.api.body import parse_body, read_body
from ekiden.api.errors import ErrorResponse, error_response
from ekiden.api.openai.audio import SpeechExchange
from ekiden.api.openai.chat import ChatExchange
from ekiden.api.openai.replies import ChatReply, CompletionReply, Json
from ekiden.api.openai.request_parsing import read_chat, read_completion
from ekiden.api.streaming import Exchange, check_model, json_response
from ekiden.errors import EkidenError, UnavailableError
from ekiden.frontend import metrics
from ekiden.frontend.async_llm import AsyncLLM
from ekiden.frontend.fields import checks
from ekiden.frontend.fields.checks import Fields
from ekiden.frontend.input_processor import InputProcessor
from ekiden.frontend.worker_link import ENGINE_PORT_HEADER
from ekiden.protocol.status import WorkerStatus

routes = APIRouter()


def make_app(api_key: str | None, origins: Sequence[str] = ()) -> FastAPI:
    """Every route answers 503 until `app.state.frontend` is set."""
    app = FastAPI(title="Ekiden", openapi_url=None, redirect_slashes=False)
    app.state.frontend = None
    app.state.started = int(time.time())
    app.include_router(routes)
    for kind in (EkidenError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    if api_key is not None:
        app.add_middleware(_KeyGuard, api_key=api_key)
    if origins:  # outside the guard: a browser's preflight has no key, and a 401 must be readable
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


@routes.post("/v1/completions")
async def complete(request: Request) -> Response:
    return Exchange(_frontend(request), await read_body(request), read_completion, CompletionReply)


@routes.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    return ChatExchange(_frontend(request), await read_body(request), read_chat, ChatReply)


@routes.post("/v1/audio/speech")
async def speak(request: Request) -> Response:
    return SpeechExchange(_frontend(request), await read_body(request))


@routes.get("/v1/models")
async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_describe_model(request)]})


@routes.get("/v1/models/{name:path}")
async def show_model(request: Request, name: str) -> Response:
    check_model(name, _frontend(request))
    return json_response(_describe_model(request))


@routes.post("/tokenize")
async def tokenize(request: Request) -> Response:
    return await _convert(request, tokenization.tokenize)


@routes.post("/detokenize")
async def detokenize(request: Request) -> Response:
    return await _convert(request, tokenization.detokenize)


@routes.get("/openapi.json")
async def describe_api(request: Request) -> Response:
    return json_response(openapi.describe(_frontend(request).model))


@routes.get("/docs")
async def show_docs() -> Response:
    return pages.response("/docs")


@routes.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    engine_client = _frontend(request).engine_client
    if not engine_client.ready:
        raise UnavailableError("No worker is ready to serve. Try again shortly.")
    response = json_response({"status": "ok"})
    if engine_client.engine_port is not None:
        response.headers[ENGINE_PORT_HEADER] = str(engine_client.engine_port)
    return response


@routes.get("/metrics")
async def show_metrics(request: Request) -> Response:
    frontend = _frontend(request)
    scrape = await frontend.engine_client.scrape(frontend.model, frontend.stages())
    return Response(scrape.render(), media_type=metrics.CONTENT_TYPE)


@routes.api_route("/", methods=["GET", "HEAD"])
async def show_page() -> Response:
    return pages.response("/")


@routes.get("/activity")
async def show_activity(request: Request) -> Response:
    frontend = _frontend(request)
    activity = frontend.engine_client.activity.describe(time.monotonic())
    return json_response(activity | {"chat": frontend.tokenizer.template.exists})


@routes.get("/status")
async def status(request: Request) -> Response:
    frontend = _frontend(request)
    workers = [_describe_worker(worker) for worker in await frontend.engine_client.status()]
    return json_response({"model": frontend.model, "workers": workers, "stages": frontend.stages()})


def _frontend(request: Request) -> AsyncLLM:
    frontend: AsyncLLM | None = request.app.state.frontend
    if frontend is None:
        raise UnavailableError("The model is still loading. Try again shortly.")
    return frontend


async def _convert(request: Request, convert: Callable[[Fields, InputProcessor], Json]) -> Response:
    frontend, body = _frontend(request), await read_body(request)
    intake = frontend.intake()

    def answer() -> Response:
        fields = parse_body(body)
        check_model(fields.get("model", frontend.model), frontend)
        return json_response(convert(fields, intake))

    return await asyncio.to_thread(answer)


def _describe_model(request: Request) -> dict[str, object]:
    frontend = _frontend(request)
    return {
        "id": frontend.model,
        "object": "model",
        "created": request.app.state.started,
        "owned_by": "ekiden",
        "max_model_len": frontend.engine_client.max_model_len,
    }


def _describe_worker(worker: WorkerStatus) -> dict[str, Any]:
    fields = msgspec.structs.asdict(worker)
    engine = msgspec.structs.asdict(fields.pop("engine"))
    return fields | engine


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = ErrorResponse(400, "The connection closed before the body had arrived.")
    elif isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {checks.quote(request.scope['path'])}."
        if error.status_code == 404:
            message += " OpenAI's routes are under /v1, such as /v1/chat/completions."
        error = ErrorResponse(error.status_code, message, headers=error.headers)
    return error_response(error).response()


class _KeyGuard:
    """Asks for the API key on every path but /health, before any of the body is read."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._digest = hashlib.sha256(os.fsencode(api_key)).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        if scope["path"] in pages.PATHS and scope["method"] == "GET":
            # A browser cannot send the key until it has a page that asks for it.
            await pages.response(scope["path"], locked=True)(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
        refusal = ErrorResponse(
            401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"}
        )
        await refusal.response()(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # Digests have one length, so the time taken does not even reveal the key's.
        matches = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)
        return matches and scheme.lower() == b"bearer"
