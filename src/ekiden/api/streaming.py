"""One generation request over HTTP, from its body to the last byte of its reply."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from ekiden.api import kv_transfer_params
from ekiden.api.body import parse_body
from ekiden.api.errors import ErrorResponse, error_response
from ekiden.api.openai.replies import Json, Reply
from ekiden.api.openai.request_parsing import Order
from ekiden.frontend.async_llm import AsyncLLM
from ekiden.frontend.fields import checks
from ekiden.frontend.fields.checks import Fields
from ekiden.frontend.input_processor import InputProcessor
from ekiden.frontend.output_processor import Delta, OutputProcessor

T = TypeVar("T")

# A larger body is parsed and tokenized on a thread, so that other requests' tokens keep flowing.
_INLINE_BODY_BYTES = 8192

DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]

_encode = msgspec.json.Encoder().encode


class Cancellable(Response, ABC):
    """Does its work as it is sent, so that a hang-up cancels that work in any phase."""

    def __init__(self, frontend: AsyncLLM, body: bytearray) -> None:
        super().__init__()
        self._frontend = frontend
        self._request_body = body
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer_or_refuse(send))
        hang_up = asyncio.create_task(_wait_for_hang_up(receive))
        try:
            await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
            with suppress(asyncio.CancelledError):
                await work

    async def _answer_or_refuse(self, send: Send) -> None:
        try:
            await self._answer(send)
        except Exception as error:
            refusal = error_response(error)
            if self._streaming:
                await self._write(send, b"data: %b\n\n%b" % (refusal.body(), DONE), last=True)
            else:
                await _send_whole(send, refusal.response())

    @abstractmethod
    async def _answer(self, send: Send) -> None: ...

    async def _parse(self) -> Fields:
        return await self._call(parse_body, self._request_body)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        if len(self._request_body) <= _INLINE_BODY_BYTES:
            return function(*arguments)
        return await asyncio.to_thread(function, *arguments)

    async def _write(self, send: Send, events: bytes, last: bool) -> None:
        # The headers wait for the first token, so that an early failure gets its own status.
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": events, "more_body": not last})


class Exchange(Cancellable):
    def __init__(
        self,
        frontend: AsyncLLM,
        body: bytearray,
        read_order: Callable[[Fields, InputProcessor], Order],
        reply_type: type[Reply],
    ) -> None:
        super().__init__(frontend, body)
        self._read_order = read_order
        self._reply_type = reply_type

    async def _answer(self, send: Send) -> None:
        frontend = self._frontend
        fields = await self._parse()
        with closing(
            kv_transfer_params.KVTransferParams(fields.get(kv_transfer_params.FIELD, {}), frontend)
        ) as transfer:
            order = await self._take_order(fields, transfer.exporting)
            with closing(transfer.start(order.jobs)) as generation:
                reply = self._reply_type(frontend, order, generation)
                if order.stream and not transfer.exporting:
                    await self._stream(send, order, generation, reply)
                    return
                whole = await self._collect(generation, reply) | transfer.hand_over()
        if order.stream:
            await self._write(send, server_event(whole) + DONE, last=True)
        else:
            await _send_whole(send, json_response(whole))

    async def _take_order(self, fields: Fields, exporting: bool) -> Order:
        frontend = self._frontend
        check_model(fields.get("model", frontend.model), frontend)
        if exporting:  # routers lower max_tokens to 1, and leave this as it was
            fields.pop("min_tokens", None)
        order = await self._call(self._read_order, fields, frontend.intake())
        await frontend.vet(order.jobs[0], order.grammar_field)  # all jobs have the same
        return order

    async def _collect(self, generation: OutputProcessor, reply: Reply) -> Json:
        return await _render(reply.summary, reply, await generation.collect())

    async def _stream(
        self, send: Send, order: Order, generation: OutputProcessor, reply: Reply
    ) -> None:
        ended = False
        while not ended:
            deltas = await generation.read()
            events = await _render(partial(_events, reply), reply, deltas)
            if ended := generation.finished or not deltas:
                if order.include_usage:
                    events.append(server_event(reply.summary([])))
                events.append(DONE)
            await self._write(send, b"".join(events), last=ended)


def check_model(name: object, frontend: AsyncLLM) -> None:
    if checks.string("model", name) != frontend.model:
        message = f"The model {checks.quote(name)} is not served here. Ask for {frontend.model!r}."
        raise ErrorResponse(404, message, "model", "model_not_found")


def json_response(value: object) -> Response:
    return Response(_encode(value), media_type="application/json")


def server_event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % _encode(chunk)


def _events(reply: Reply, deltas: list[Delta]) -> list[bytes]:
    return [server_event(chunk) for delta in deltas for chunk in reply.chunks(delta)]


async def _render(write: Callable[[list[Delta]], T], reply: Reply, deltas: list[Delta]) -> T:
    return await asyncio.to_thread(write, deltas) if reply.is_large(deltas) else write(deltas)


async def _send_whole(send: Send, response: Response) -> None:
    start = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": response.body})


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
