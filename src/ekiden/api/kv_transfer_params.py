"""`kv_transfer_params`: how a router outside Ekiden carries tickets from worker to worker."""

import dataclasses
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Self

from msgspec.structs import replace

from ekiden.api.endpoint import Exchange, json_response
from ekiden.api.openai.replies import ExportedTickets
from ekiden.api.openai.serving import DONE, ReplyBuilder, collect_reply
from ekiden.api.streaming import sse_event
from ekiden.frontend.async_llm import AsyncLLM
from ekiden.frontend.input_processor import ProcessedRequest
from ekiden.frontend.limits import MAX_PROMPTS
from ekiden.frontend.output_processor import OutputProcessor
from ekiden.protocol.requests import Export
from ekiden.protocol.tickets import UNREADABLE, Ticket, ticket_from_json, ticket_to_json

FIELD = "kv_transfer_params"


class CarriedTickets:
    """One HTTP request's tickets. On exit, it releases the leases of any that were not passed on.

    It takes the field before validation, so that a refused request releases its leases too.
    """

    def __init__(self, llm: AsyncLLM, field: object) -> None:
        listed = field.get("tickets") if isinstance(field, dict) else None
        self._llm = llm
        self._missing = None if listed is None else UNREADABLE  # for a prompt with no entry
        self._held: list[Ticket | None] = [
            None if entry is None else ticket_from_json(entry)
            for entry in (listed[:MAX_PROMPTS] if isinstance(listed, list) else ())
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    async def submit(self, inputs: Sequence[ProcessedRequest], export: bool) -> OutputProcessor:
        if export:
            await self._llm.validate(inputs)  # refuse here what the decode worker would refuse
            outputs = await self._llm.submit([_with(p, goal=Export()) for p in inputs])
            self._release()
            self._held = outputs.tickets  # ours to release, until the client has them
            return outputs
        pairs = zip(inputs, chain(self._held, repeat(self._missing)), strict=False)
        outputs = await self._llm.submit([_with(p, ticket=ticket) for p, ticket in pairs])
        del self._held[: len(inputs)]  # the engines release these
        return outputs

    async def send_export(self, exchange: Exchange, builder: ReplyBuilder) -> None:
        """Reply with the new tickets, in one piece even if streamed. The client then holds them."""
        reply = await collect_reply(builder)
        held, self._held = self._held, []
        reply.kv_transfer_params = ExportedTickets(
            do_remote_prefill=True,
            do_remote_decode=False,
            tickets=[None if ticket is None else ticket_to_json(ticket) for ticket in held],
        )
        if builder.request.stream:
            await exchange.events.write(sse_event(reply) + DONE, last=True)
        else:
            await exchange.reply(json_response(reply))

    def _release(self) -> None:
        held, self._held = self._held, []
        for ticket in held:
            if ticket is not None:
                self._llm.engine_client.discard(ticket)


def _with(processed: ProcessedRequest, **changes: object) -> ProcessedRequest:
    return dataclasses.replace(processed, request=replace(processed.request, **changes))
