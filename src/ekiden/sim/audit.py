"""Checks on one engine, made from outside its core."""

from collections.abc import Iterable

from ekiden.core.context import CoreConfig
from ekiden.core.engine_core import EngineCore
from ekiden.protocol.events import ComputeMask, ReleaseGrammar
from ekiden.protocol.messages import (
    Claim,
    Confirmed,
    Granted,
    Handover,
    Message,
    Offer,
    OpId,
    Release,
    Submit,
)
from ekiden.protocol.requests import Exported, Failed, Output
from ekiden.protocol.tickets import LeaseId, Ticket, is_authentic
from ekiden.sim.world import BrokenPromiseError

Block = tuple[int, int]


class Audit:
    def __init__(self, core: EngineCore, config: CoreConfig) -> None:
        self._core = core
        self._config = config
        self._writers: dict[Block, str] = {}
        self._open: dict[tuple[str, str], set[int]] = {}
        self._handovers: dict[tuple[str, str], tuple[str, int]] = {}  # by export id
        self._owed: dict[LeaseId, None] = {}
        self._released: set[LeaseId] = set()
        self._unanswerable: set[OpId] = set()
        self._matchers: set[int] = set()

    def received(self, link: str, message: Message) -> None:
        ticket: Ticket | None = None
        if isinstance(message, Submit):
            goal, ticket = message.request.goal, message.request.ticket
            self._open.setdefault((link, message.request.id), set(goal.choices))
        elif isinstance(message, Handover):
            self._handovers[link, message.export_id] = (message.id, message.choice)
        elif isinstance(message, Offer):
            ticket = message.ticket
        elif (
            isinstance(message, Claim | Release)
            and message.op
            and message.lease.boot != self._config.boot
        ):
            self._unanswerable.add(message.op)
        if ticket and is_authentic(ticket, self._config.cluster_key):
            self._owed[ticket.lease] = None

    def sent(self, link: str, message: Message) -> None:
        if isinstance(message, Release):
            self._released.add(message.lease)
        if isinstance(message, Granted | Confirmed) and message.op in self._unanswerable:
            self._fail("vouched for a lease from before its restart")
        if not isinstance(message, Output | Exported | Failed):
            return
        if (link, message.id) in self._handovers:
            name, choice = self._handovers[link, message.id]
            self._open.get((link, name), set()).discard(choice)
            if not self._open.get((link, name)):
                self._open.pop((link, name), None)
            return
        choices = self._open.get((link, message.id), set())
        choice = message.choice if isinstance(message, Output) else min(choices, default=0)
        if choice not in choices:
            self._fail(f"spoke of a request that had ended: {message}")
        if isinstance(message, Failed):
            choices.clear()
        elif message.finish if isinstance(message, Output) else message.final:
            choices.remove(choice)
        if not choices:
            del self._open[link, message.id]

    def constrained(self, command: ComputeMask | ReleaseGrammar) -> None:
        if isinstance(command, ComputeMask):
            self._matchers.add(command.sequence)
        else:
            self._matchers.remove(command.sequence)

    def begin_writing(self, writer: str, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block in self._writers:
                self._fail(f"let {writer} and {self._writers[block]} both write {block}")
            if self._core.block_pool.is_indexed(*block):
                self._fail(f"let {writer} write {block}, which is in the prefix index")
            self._writers[block] = writer

    def check_finished(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block in self._writers or not self._core.block_pool.is_held(*block):
                self._fail(f"saves {block}, which is still arriving or already free")

    def end_writing(self, writer: str) -> None:
        self._writers = {block: w for block, w in self._writers.items() if w != writer}

    def check_blocks(self) -> None:
        block_pool = self._core.block_pool
        for group, total in enumerate(self._config.pool_blocks):
            counts = block_pool.counts(group)
            if counts.free + counts.cached + counts.held != total:
                self._fail(f"lost count of its blocks: {counts}")
        for block, writer in self._writers.items():
            if not block_pool.is_held(*block):
                self._fail(f"freed {block} while {writer} could write it")

    def unfinished(self) -> str | None:
        """What an engine that has drained must not have."""
        status = self._core.status()
        if holders := [holder for holder, held in self._core.block_pool.holdings().items() if held]:
            return f"blocks held by {holders}"
        if status.blocks.held or status.leases or status.quarantined_blocks:
            return f"holds with no holder: {status}"
        if self._open:
            return f"open requests {list(self._open)}"
        if self._matchers:
            return f"grammar matchers for {sorted(self._matchers)}"
        if unpaid := [lease for lease in self._owed if lease not in self._released]:
            return f"no release sent for {unpaid}"
        return None if self._core.next_deadline() is None else "a timer"

    def _fail(self, text: str) -> None:
        raise BrokenPromiseError(f"{self._config.address} {text}")
