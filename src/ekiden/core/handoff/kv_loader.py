"""Carries out a plan: reserves room, reads from each store in turn, and then from the peer.

What a peer sent is believed only once it has confirmed that its lease was live throughout.
Whatever goes wrong ends in `_fail`: the sequence gives back every block, in all groups together,
and is admitted again, with a new plan that leaves the failed source out.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from ekiden.core.context import Context
from ekiden.core.handoff.held_leases import HeldLease, HeldLeases
from ekiden.core.handoff.load_plan import LoadPlan, Segment, make_plan
from ekiden.core.handoff.stores import Stores
from ekiden.core.handoff.transfers import Transfers, destinations, source
from ekiden.core.lifecycle import Cause, Phase
from ekiden.core.sequence import RequestQueues, SequenceState
from ekiden.kv_cache.layout import Kind
from ekiden.kv_cache.prefix_cache import in_pool, tail
from ekiden.protocol.events import Fetch, Span, Transfer
from ekiden.protocol.messages import Claim, Granted, OpId, Reserved
from ekiden.protocol.tickets import Ticket


@dataclass
class _Peer:
    """A prefiller that a sequence may yet be served by."""

    remote_from: int = 0
    asked: bool = True
    next: HeldLease | None = None


@dataclass
class _Load:
    op: OpId
    sequence: SequenceState
    origin: Segment | HeldLease
    transfer: Transfer | Fetch | None = None  # a peer's starts once the claim is granted


@dataclass
class _Reservation:
    plan: LoadPlan
    filled: int  # positions before this are valid in the full-attention groups
    segments: deque[Segment] = field(default_factory=deque)
    load: _Load | None = None


class KVLoader:
    def __init__(self, context: Context, queues: RequestQueues, stores: Stores) -> None:
        self.transfers = Transfers(context)
        self._context = context
        self._layout = context.config.layout
        self._queues = queues
        self._stores = stores
        self._held_leases = HeldLeases(context)
        self._peers: dict[SequenceState, _Peer] = {}
        self._progress: dict[SequenceState, _Reservation] = {}
        self._loader: dict[int, _Load] = {}

    def expect(self, sequence: SequenceState, remote_from: int | None) -> None:
        """Note whether a peer may prefill a new sequence."""
        ticket = sequence.request.ticket
        # An export is wanted here, and a prompt's scores exist only where it is run.
        eligible = sequence.goal is not None and sequence.scores is None
        held = self._held_leases.acquire(ticket, sequence if eligible else None) if ticket else None
        if held and not held.ticket.complete:
            self._held_leases.close(held, "other_tokens")
        elif held:
            self._peers[sequence] = _Peer(next=held)
        elif eligible and remote_from is not None:
            self._peers[sequence] = _Peer(remote_from, asked=False)
        if ticket and eligible and sequence not in self._peers:
            sequence.origin = "fallback"

    def plan(self, sequence: SequenceState, resumable: int) -> LoadPlan | None:
        peer = self._peers.get(sequence)
        if not (peer or sequence.offers) or self.transfers.quarantine_is_full:
            return None

        def peer_pays(position: int) -> bool:
            return peer is not None and len(sequence.tokens) - position >= peer.remote_from

        local = in_pool(self._context.block_pool, sequence.block_hashes)
        return make_plan(
            self._layout, local, sequence.offers, resumable, sequence.prefill_end, peer_pays
        )

    def reserve(self, sequence: SequenceState, plan: LoadPlan) -> int | None:
        """Set room aside. Returns how many tokens need no loading, or None if there is no room."""
        if not sequence.tables.reserve(
            sequence.block_hashes, plan.cached, plan.position, sequence.end
        ):
            return None
        filled = plan.cached * self._layout.block_size
        self._progress[sequence] = _Reservation(plan, filled, deque(plan.segments))
        self._queues.move(sequence, Cause.RESERVE)
        if plan.peer and not self._peers[sequence].asked:
            self._peers[sequence].asked = True
            self._context.send(sequence.link, Reserved(sequence.request.id))
        self._go_on(sequence)
        return filled

    def offer(self, sequence: SequenceState | None, ticket: Ticket | None) -> None:
        peer = self._peers.get(sequence) if sequence else None
        held = self._held_leases.acquire(ticket, sequence if peer else None) if ticket else None
        if sequence is None or peer is None:
            return
        if held is None:
            self._fail(sequence, None, "unneeded")
            return
        if peer.next:  # each ticket covers all that the one before did
            self._held_leases.close(peer.next, "unneeded")
        peer.next = held
        self._go_on(sequence)

    def forget(self, sequence: SequenceState, outcome: str) -> None:
        """Cancel a sequence's load and pay its debts. Every exit from loading comes here."""
        self._stop(sequence, outcome)
        self._drop_peer(sequence, outcome)
        sequence.offers = {}

    def granted(self, grant: Granted) -> None:
        load = self._find(grant.op)
        if load is None or load.transfer is not None or isinstance(load.origin, Segment):
            return
        sequence, ticket = load.sequence, load.origin.ticket
        skipped = self._progress[sequence].filled // self._layout.block_size
        cover = sequence.tables.covering(ticket.tokens, ticket.complete)
        local = [
            blocks[skipped:] if group.kind is Kind.FULL else blocks
            for group, blocks in zip(self._layout.groups, cover, strict=True)
        ]
        connector = next((c for c in self._context.config.endpoints if c in grant.endpoints), None)
        if connector is None or list(map(len, local)) != list(map(len, grant.blocks)):
            self._give_up(load, "mismatched")
        elif self.transfers.quarantine_is_full:
            self._give_up(load, "failed")
        else:
            spans = tuple(map(Span, range(len(local)), grant.blocks, local))
            load.transfer = Transfer(grant.op.serial, connector, grant.endpoints[connector], spans)
            self.transfers.start(load.transfer)

    def settled(self, op: int, ok: bool) -> None:
        if not self.transfers.settle(op):
            return
        load = self._loader[op]
        if not ok:
            self._give_up(load, "failed")
        elif isinstance(load.origin, HeldLease):
            self._held_leases.release(load.origin, load.op)
        else:
            self._commit(load, load.origin.stop * self._layout.block_size, load.origin.tail)

    def confirmed(self, op: OpId) -> None:
        load = self._find(op)
        if load and isinstance(load.origin, HeldLease) and load.origin.released:
            ticket = load.origin.ticket
            load.sequence.cached = max(load.sequence.cached or 0, ticket.cached_tokens)
            self._commit(load, ticket.tokens, ticket.complete)

    def stuck(self, op: int) -> None:
        if load := self._loader.get(op):
            self._give_up(load, "failed")

    def denied(self, op: OpId) -> None:
        if load := self._find(op):
            self._give_up(load, "stale")

    def unreachable(self, address: str) -> None:
        for load in list(self._loader.values()):
            if isinstance(load.origin, HeldLease) and load.origin.ticket.address == address:
                self._give_up(load, "failed")

    def _go_on(self, sequence: SequenceState) -> None:
        if sequence.phase is not Phase.RESERVED:
            return
        progress, peer = self._progress[sequence], self._peers.get(sequence)
        if progress.segments:
            self._fetch(sequence, progress.segments.popleft())
        elif not progress.plan.peer:
            sequence.cached = max(sequence.cached or 0, progress.plan.position)
            self._finish(sequence)
        elif peer and (held := peer.next):
            peer.next, ticket = None, held.ticket
            if ticket.complete or ticket.tokens > progress.filled:
                first_block = progress.filled // self._layout.block_size
                op = self._begin(sequence, held).op
                self._context.send(ticket.address, Claim(op, ticket.lease, first_block))
            else:
                self._held_leases.close(held, "unneeded")

    def _fetch(self, sequence: SequenceState, segment: Segment) -> None:
        groups = enumerate(self._layout.groups)
        full = [
            (n, range(segment.start, segment.stop))
            for n, group in groups
            if group.kind is Kind.FULL
        ]
        entries = tuple(
            sequence.tables.entry(sequence.block_hashes, number, index)
            for number, indices in (tail(self._layout, segment.stop) if segment.tail else full)
            for index in indices
        )
        load = self._begin(sequence, segment)
        load.transfer = Fetch(load.op.serial, segment.store, entries)
        self.transfers.start(load.transfer)

    def _begin(self, sequence: SequenceState, origin: Segment | HeldLease) -> _Load:
        context = self._context
        load = _Load(OpId(context.config.boot, context.serial()), sequence, origin)
        self._progress[sequence].load = self._loader[load.op.serial] = load
        self._queues.move(sequence, Cause.START_LOAD)
        give_up = partial(self._give_up, load, "timed_out")
        context.timers.set(load.op, context.config.transfer_timeout_seconds, give_up)
        return load

    def _commit(self, load: _Load, end: int, with_tail: bool) -> None:
        assert load.transfer is not None
        sequence, totals, origin = load.sequence, self._context.totals, source(load.transfer)
        progress, groups = self._progress[sequence], self._layout.groups
        totals.loaded[origin.partition("#")[0]] += end - progress.filled
        totals.loaded_bytes += sum(groups[g].block_bytes for g, _ in destinations(load.transfer))
        self._end(load, "loaded")
        if self._context.config.prefix_caching:
            fresh = sequence.tables.publish(sequence.block_hashes, progress.filled, end, Kind.FULL)
            if with_tail:
                fresh += sequence.tables.publish(sequence.block_hashes, 0, end, Kind.WINDOW)
            # Not by name alone: Mooncake's connector and its store have the same one.
            self._stores.save(fresh, came_from=origin if isinstance(load.origin, Segment) else None)
        progress.filled = sequence.counted = end
        self._queues.move(sequence, Cause.END_LOAD)
        if with_tail and progress.plan.peer:
            self._finish(sequence)
        else:
            self._go_on(sequence)

    def _finish(self, sequence: SequenceState) -> None:
        plan = self._progress[sequence].plan
        sequence.num_computed_tokens = plan.position
        if sequence.origin != "fallback":
            sequence.origin = "peer" if plan.peer else "store"
        self.forget(sequence, "unneeded")
        self._queues.move(sequence, Cause.ALL_LOADED)

    def _find(self, op: OpId) -> _Load | None:
        return self._loader.get(op.serial) if op.boot == self._context.config.boot else None

    def _end(self, load: _Load, outcome: str) -> None:
        self._progress[load.sequence].load = None
        del self._loader[load.op.serial]
        self._context.timers.cancel(load.op)
        if isinstance(load.origin, HeldLease):
            self._held_leases.close(load.origin, outcome)

    def _give_up(self, load: _Load, outcome: str) -> None:
        self._fail(
            load.sequence, load.origin.store if isinstance(load.origin, Segment) else None, outcome
        )

    def _fail(self, sequence: SequenceState, store: str | None, outcome: str) -> None:
        """Leave out a store, or with None the peer, and go back to the head of the queue."""
        self._stop(sequence, outcome)
        if store is None:
            sequence.origin = "fallback"
            self._drop_peer(sequence, "unneeded")
        else:
            del sequence.offers[store]
        self._queues.move(sequence, Cause.PREEMPT)

    def _stop(self, sequence: SequenceState, outcome: str) -> None:
        if (progress := self._progress.get(sequence)) and (load := progress.load):
            self.transfers.abandon(load.op.serial)
            self._end(load, outcome)
        self._progress.pop(sequence, None)

    def _drop_peer(self, sequence: SequenceState, outcome: str) -> None:
        if (peer := self._peers.pop(sequence, None)) and peer.next:
            self._held_leases.close(peer.next, outcome)
