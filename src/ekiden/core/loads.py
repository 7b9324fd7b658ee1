"""The decoder's side of a hand-off: reserve, claim, read, release, and only then believe.

Whatever goes wrong ends in `_fail`: the sequence gives back every block, in all groups
together, and is admitted again like any other.
"""

from dataclasses import dataclass
from functools import partial

from ekiden.cache.layout import Kind
from ekiden.cache.prefix import cached_run
from ekiden.core.context import Context
from ekiden.core.debts import Debt, Debts
from ekiden.core.lifecycle import Cause, Phase
from ekiden.core.sequence import Lines, Sequence
from ekiden.core.transfers import Transfers
from ekiden.protocol.events import Span, Transfer
from ekiden.protocol.messages import Claim, Granted, OpId, Reserved
from ekiden.protocol.tickets import Ticket


@dataclass
class _Load:
    op: OpId
    sequence: Sequence
    debt: Debt
    transfer: Transfer | None = None  # once the claim is granted


@dataclass
class _Handoff:
    remote_from: int | None  # None when no router will send tickets
    filled: int = 0  # positions before this are valid in the full-attention groups
    next: Debt | None = None
    load: _Load | None = None


class Loads:
    def __init__(self, context: Context, lines: Lines) -> None:
        self.transfers = Transfers(context)
        self._context = context
        self._lines = lines
        self._debts = Debts(context)
        self._handoffs: dict[Sequence, _Handoff] = {}
        self._loads: dict[int, _Load] = {}
        self._has_full = any(group.kind is Kind.FULL for group in context.config.layout.groups)

    def expect(self, sequence: Sequence, remote_from: int | None) -> None:
        """Note where a new sequence's prefill may come from."""
        ticket = sequence.request.ticket
        # An export is wanted here, and a prompt's scores exist only where it is run.
        eligible = sequence.goal is not None and sequence.scores is None
        debt = self._debts.incur(ticket, sequence if eligible else None) if ticket else None
        if debt and not debt.ticket.complete:
            self._debts.close(debt, "other_tokens")
        elif debt:
            self._handoffs[sequence] = _Handoff(None, next=debt)
        elif eligible and remote_from is not None:
            self._handoffs[sequence] = _Handoff(remote_from)

    def worthwhile(self, sequence: Sequence, position: int) -> bool:
        """Whether to load, given that the local cache reaches `position`."""
        handoff = self._handoffs.get(sequence)
        if handoff is None or position == sequence.target or self.transfers.quarantine_is_full:
            return False
        return len(sequence.tokens) - position >= (handoff.remote_from or 0)

    def reserve(self, sequence: Sequence) -> int | None:
        """Set room aside. Returns how many tokens need no loading, or None if there is no room."""
        config, handoff = self._context.config, self._handoffs[sequence]
        limit = sequence.target // config.layout.block_size
        cached = 0
        if self._has_full and config.prefix_caching:
            cached = cached_run(config.layout, self._context.ledger, sequence.keys, limit)
        if not sequence.tables.reserve(sequence.keys, cached, sequence.target):
            return None
        handoff.filled = cached * config.layout.block_size
        self._lines.move(sequence, Cause.RESERVE)
        if handoff.next is None:
            self._context.send(sequence.link, Reserved(sequence.request.id))
        self._claim_next(sequence, handoff)
        return handoff.filled

    def offer(self, sequence: Sequence | None, ticket: Ticket | None) -> None:
        handoff = self._handoffs.get(sequence) if sequence else None
        debt = self._debts.incur(ticket, sequence if handoff else None) if ticket else None
        if sequence is None or handoff is None:
            return
        if debt is None:
            self._fail(sequence, "unneeded")
            return
        if handoff.next:  # each ticket covers all that the one before did
            self._debts.close(handoff.next, "unneeded")
        handoff.next = debt
        self._claim_next(sequence, handoff)

    def forget(self, sequence: Sequence, outcome: str) -> None:
        """Pay a sequence's debts and cancel its load. Every exit from a hand-off comes here."""
        handoff = self._handoffs.pop(sequence, None)
        if handoff is None:
            return
        if handoff.load:
            self.transfers.abandon(handoff.load.op.serial)
            self._end(handoff, handoff.load, outcome)
            outcome = "unneeded"
        if handoff.next:
            self._debts.close(handoff.next, outcome)

    def granted(self, grant: Granted) -> None:
        load = self._find(grant.op)
        if load is None or load.transfer is not None:
            return
        config, sequence, ticket = self._context.config, load.sequence, load.debt.ticket
        skipped = self._handoffs[sequence].filled // config.layout.block_size
        cover = sequence.tables.covering(ticket.tokens, ticket.complete)
        local = [
            blocks[skipped:] if group.kind is Kind.FULL else blocks
            for group, blocks in zip(config.layout.groups, cover, strict=True)
        ]
        connector = next((name for name in config.endpoints if name in grant.endpoints), None)
        if connector is None or list(map(len, local)) != list(map(len, grant.blocks)):
            self._fail(sequence, "mismatched")
        elif self.transfers.quarantine_is_full:
            self._fail(sequence, "failed")
        else:
            spans = tuple(map(Span, range(len(local)), grant.blocks, local))
            load.transfer = Transfer(grant.op.serial, connector, grant.endpoints[connector], spans)
            self.transfers.start(load.transfer)

    def settled(self, op: int, ok: bool) -> None:
        if self.transfers.settle(op) is None:
            return
        load = self._loads[op]
        if ok:
            self._debts.pay(load.debt, load.op)
        else:
            self._fail(load.sequence, "failed")

    def stuck(self, op: int) -> None:
        if load := self._loads.get(op):
            self._fail(load.sequence, "failed")

    def denied(self, op: OpId) -> None:
        if load := self._find(op):
            self._fail(load.sequence, "stale")

    def unreachable(self, address: str) -> None:
        for load in [load for load in self._loads.values() if load.debt.ticket.address == address]:
            self._fail(load.sequence, "failed")

    def confirmed(self, op: OpId) -> None:
        load = self._find(op)
        if load is None or load.transfer is None or not load.debt.paid:
            return
        sequence, ticket = load.sequence, load.debt.ticket
        handoff = self._handoffs[sequence]
        self._count(load.transfer, ticket.tokens - handoff.filled)
        self._end(handoff, load, "loaded")
        if self._context.config.prefix_caching:
            sequence.tables.publish(sequence.keys, handoff.filled, ticket.tokens, Kind.FULL)
            if ticket.complete:
                sequence.tables.publish(sequence.keys, 0, ticket.tokens, Kind.WINDOW)
        handoff.filled = sequence.counted = ticket.tokens
        if ticket.complete:
            self.forget(sequence, "unneeded")
            sequence.computed = ticket.tokens
            sequence.cached = max(sequence.cached or 0, ticket.cached_tokens)
            self._lines.move(sequence, Cause.ALL_LOADED)
        else:
            self._lines.move(sequence, Cause.PART_LOADED)
            self._claim_next(sequence, handoff)

    def _claim_next(self, sequence: Sequence, handoff: _Handoff) -> None:
        if handoff.next is None or sequence.phase is not Phase.LOOKUP:
            return
        context, config = self._context, self._context.config
        debt, handoff.next = handoff.next, None
        if not debt.ticket.complete and debt.ticket.tokens <= handoff.filled:
            self._debts.close(debt, "unneeded")
            return
        op = OpId(config.boot, context.serial())
        handoff.load = self._loads[op.serial] = _Load(op, sequence, debt)
        self._lines.move(sequence, Cause.START_LOAD)
        first_block = handoff.filled // config.layout.block_size
        context.send(debt.ticket.address, Claim(op, debt.ticket.lease, first_block))
        give_up = partial(self._fail, sequence, "timed_out")
        context.timers.set(op, config.transfer_timeout_seconds, give_up)

    def _find(self, op: OpId) -> _Load | None:
        return self._loads.get(op.serial) if op.boot == self._context.config.boot else None

    def _end(self, handoff: _Handoff, load: _Load, outcome: str) -> None:
        handoff.load = None
        del self._loads[load.op.serial]
        self._context.timers.cancel(load.op)
        self._debts.close(load.debt, outcome)

    def _fail(self, sequence: Sequence, outcome: str) -> None:
        self.forget(sequence, outcome)
        self._lines.move(sequence, Cause.GIVE_BACK)

    def _count(self, transfer: Transfer, tokens: int) -> None:
        groups, totals = self._context.config.layout.groups, self._context.totals
        totals.loaded[transfer.connector] += tokens
        totals.loaded_bytes += sum(
            len(s.local) * groups[s.group].block_bytes for s in transfer.spans
        )
