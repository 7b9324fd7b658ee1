"""`kv_transfer_params`: how a router outside Ekiden carries tickets from worker to worker."""

import dataclasses
from collections.abc import Sequence
from itertools import chain, repeat

from msgspec.structs import replace

from ekiden.frontend.async_llm import AsyncLLM
from ekiden.frontend.fields import checks
from ekiden.frontend.fields.limits import MAX_PROMPTS
from ekiden.frontend.input_processor import ProcessedRequest
from ekiden.frontend.output_processor import OutputProcessor
from ekiden.protocol.requests import Export
from ekiden.protocol.tickets import UNREADABLE, Ticket, ticket_from_json, ticket_to_json

FIELD = "kv_transfer_params"


class KVTransferParams:
    """One HTTP request's tickets. Whoever holds a ticket owes a release, so always `close` it."""

    def __init__(self, value: object, frontend: AsyncLLM) -> None:
        self._frontend = frontend
        self._fields = checks.mapping(FIELD, value)
        listed = self._fields.get("tickets")
        self._held: list[Ticket | None] = [
            None if entry is None else ticket_from_json(entry)
            for entry in (listed[:MAX_PROMPTS] if isinstance(listed, list) else ())
        ]

    @property
    def exporting(self) -> bool:
        value = self._fields.get("do_remote_decode", False)
        return checks.boolean(f"{FIELD}.do_remote_decode", value)

    def start(self, jobs: Sequence[ProcessedRequest]) -> OutputProcessor:
        if self.exporting:
            generation = self._frontend.start([_edit(job, goal=Export()) for job in jobs])
            self.close()
            self._held = generation.tickets  # ours to release, until the client has them
            return generation
        missing = UNREADABLE if "tickets" in self._fields else None
        pairs = zip(jobs, chain(self._held, repeat(missing)), strict=False)
        generation = self._frontend.start([_edit(job, ticket=ticket) for job, ticket in pairs])
        del self._held[: len(jobs)]  # the engines owe these now
        return generation

    def hand_over(self) -> dict[str, object]:
        """The fields that an export adds to its reply. The client owes the releases from here."""
        if not self.exporting:
            return {}
        tickets = [None if ticket is None else ticket_to_json(ticket) for ticket in self._held]
        self._held = []
        return {FIELD: {"do_remote_prefill": True, "do_remote_decode": False, "tickets": tickets}}

    def close(self) -> None:
        held, self._held = self._held, []
        for ticket in held:
            if ticket is not None:
                self._frontend.engine_client.discard(ticket)


def _edit(job: ProcessedRequest, **changes: object) -> ProcessedRequest:
    return dataclasses.replace(job, request=replace(job.request, **changes))
