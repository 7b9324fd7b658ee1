"""The decode worker's side of a hand-off, and loads from stores.

It carries out a `LoadPlan`: reserve blocks, read from each store in turn, then from the peer.

    KVLoader                                  GrantedLeases, on the prefill worker
    RESERVED  offer(ticket)
    LOADING   _go_on       -- Claim -------->  claim: which blocks?
              granted      <-- Granted ------
              (a connector copies the blocks)
              settled      -- Release ------>  release: was the lease live throughout?
              confirmed    <-- Confirmed ----
    RESERVED, for the next ticket, or RUNNING after the complete one

The bytes are trusted only after `Confirmed`. Whatever goes wrong ends in `_fail`: the sequence
frees its blocks in every group, and is admitted again with a plan that leaves that source out.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from ekiden.core.context import Context
from ekiden.core.handoff.held_leases import HeldLease, HeldLeases
from ekiden.core.handoff.load_plan import LoadPlan, Segment, make_plan
from ekiden.core.handoff.stores import Stores
from ekiden.core.handoff.transfers import Transfers, destinations, source
from ekiden.core.request_queues import RequestQueues
from ekiden.core.sequence import Cause, Phase, SequenceState
from ekiden.core.stats import Stats
from ekiden.kv_cache.layout import Kind
from ekiden.kv_cache.prefix_cache import in_pool, tail
from ekiden.protocol.events import Fetch, Span, Transfer
from ekiden.protocol.messages import Claim, Granted, OpId, Reserved
from ekiden.protocol.tickets import Ticket


@dataclass
class _Peer:
    """A prefill worker that may yet serve a sequence."""

    until: int  # the position up to which it supplies KV cache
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
    def __init__(
        self, context: Context, queues: RequestQueues, stores: Stores, stats: Stats
    ) -> None:
        self.transfers = Transfers(context)
        self._context = context
        self._layout = context.config.layout
        self._queues = queues
        self._stores = stores
        self._stats = stats
        self.held_leases = HeldLeases(context)
        self._peers: dict[SequenceState, _Peer] = {}
        self._reservations: dict[SequenceState, _Reservation] = {}
        self._loads: dict[int, _Load] = {}

    def expect(self, sequence: SequenceState, remote_from: int | None) -> None:
        """Note whether a peer may prefill a new sequence."""
        ticket = sequence.request.ticket
        until, size = sequence.prefill_end, self._layout.block_size
        if ticket and 0 < ticket.tokens < until and ticket.tokens % size == 0:
            until = ticket.tokens  # a copy of a prefix
        eligible = sequence.prompt_logprobs is None  # those need the prompt's logits
        held = ticket and self.held_leases.acquire(ticket, sequence if eligible else None, until)
        if held and not held.ticket.complete:
            self.held_leases.close(held, "other_tokens")
        elif held:
            self._peers[sequence] = _Peer(until, next=held)
        elif eligible and remote_from is not None:
            self._peers[sequence] = _Peer(until, remote_from, asked=False)
        if ticket and eligible and sequence not in self._peers:
            self._stats.set_origin(sequence, "fallback")

    def has_source(self, sequence: SequenceState) -> bool:
        return sequence in self._peers or bool(self._stores.offers(sequence))

    def plan(self, sequence: SequenceState, resumable: int) -> LoadPlan | None:
        peer, offers = self._peers.get(sequence), self._stores.offers(sequence)
        if not (peer or offers) or self.transfers.quarantine_is_full:
            return None

        if peer and peer.until <= resumable:
            peer = None

        def peer_pays(position: int) -> bool:
            return peer is not None and len(sequence.tokens) - position >= peer.remote_from

        local = in_pool(self._context.block_pool, sequence.block_hashes)
        until = peer.until if peer else len(sequence.tokens) - 1
        return make_plan(self._layout, local, offers, resumable, until, peer_pays)

    def reserve(self, sequence: SequenceState, plan: LoadPlan) -> int | None:
        """Reserve blocks. Returns how many tokens need no loading, or None if there is no room."""
        if not sequence.tables.reserve(
            sequence.block_hashes, plan.cached, plan.position, sequence.end
        ):
            return None
        filled = plan.cached * self._layout.block_size
        self._reservations[sequence] = _Reservation(plan, filled, deque(plan.segments))
        self._queues.move(sequence, Cause.RESERVE)
        if plan.peer and not self._peers[sequence].asked:
            self._peers[sequence].asked = True
            self._context.send(sequence.link, Reserved(sequence.request.id))
        self._go_on(sequence)
        return filled

    def offer(self, sequence: SequenceState | None, ticket: Ticket | None) -> None:
        peer = self._peers.get(sequence) if sequence else None
        until = peer.until if peer else 0
        held = ticket and self.held_leases.acquire(ticket, sequence if peer else None, until)
        if sequence is None or peer is None:
            return
        if not held:
            self._fail(sequence, None, "unneeded")
            return
        if peer.next:  # each ticket covers all that the one before did
            self.held_leases.close(peer.next, "unneeded")
        peer.next = held
        self._go_on(sequence)

    def unreserve(self, sequence: SequenceState) -> None:
        """It is preempted between two loads. Its peer goes on, for when it is admitted again."""
        self._reservations.pop(sequence, None)

    def forget(self, sequence: SequenceState, outcome: str) -> None:
        """Cancel a sequence's load and release its leases. Every exit from loading comes here."""
        self._stop(sequence, outcome)
        self._drop_peer(sequence, outcome)
        self._stores.drop_offers(sequence)

    def granted(self, grant: Granted) -> None:
        load = self._find(grant.op)
        if load is None or load.transfer is not None or isinstance(load.origin, Segment):
            return
        sequence, ticket = load.sequence, load.origin.ticket
        skipped = self._reservations[sequence].filled // self._layout.block_size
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
        load = self._loads[op]
        if not ok:
            self._give_up(load, "failed")
        elif isinstance(load.origin, HeldLease):
            self.held_leases.release(load.origin, load.op)
        else:
            self._commit(load, load.origin.stop * self._layout.block_size, load.origin.tail)

    def confirmed(self, op: OpId) -> None:
        load = self._find(op)
        if load and isinstance(load.origin, HeldLease) and load.origin.released:
            ticket = load.origin.ticket
            self._stats.cached_elsewhere(load.sequence, ticket.cached_tokens)
            self._commit(load, ticket.tokens, ticket.complete)

    def stuck(self, op: int) -> None:
        if load := self._loads.get(op):
            self._give_up(load, "failed")

    def denied(self, op: OpId) -> None:
        if load := self._find(op):
            self._give_up(load, "stale")

    def unreachable(self, address: str) -> None:
        for load in list(self._loads.values()):
            if isinstance(load.origin, HeldLease) and load.origin.ticket.address == address:
                self._give_up(load, "failed")

    def _go_on(self, sequence: SequenceState) -> None:
        if sequence.phase is not Phase.RESERVED:
            return
        reservation, peer = self._reservations[sequence], self._peers.get(sequence)
        if reservation.segments:
            self._fetch(sequence, reservation.segments.popleft())
        elif not reservation.plan.peer:
            self._stats.cached_elsewhere(sequence, reservation.plan.position)
            self._finish(sequence)
        elif peer and (held := peer.next):
            peer.next, ticket = None, held.ticket
            if ticket.complete or ticket.tokens > reservation.filled:
                first_block = reservation.filled // self._layout.block_size
                op = self._begin(sequence, held).op
                self._context.send(ticket.address, Claim(op, ticket.lease, first_block))
            else:
                self.held_leases.close(held, "unneeded")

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
        self._reservations[sequence].load = self._loads[load.op.serial] = load
        self._queues.move(sequence, Cause.START_LOAD)
        give_up = partial(self._give_up, load, "timed_out")
        context.timers.set(
            ("load", load.op.serial), context.config.transfer_timeout_seconds, give_up
        )
        return load

    def _commit(self, load: _Load, end: int, with_tail: bool) -> None:
        assert load.transfer is not None
        sequence, origin = load.sequence, source(load.transfer)
        reservation, groups = self._reservations[sequence], self._layout.groups
        size = sum(groups[group].block_bytes for group, _ in destinations(load.transfer))
        self._stats.loaded(sequence, origin, range(reservation.filled, end), size)
        self._end(load, "loaded")
        if self._context.config.prefix_caching:
            fresh = sequence.tables.publish(
                sequence.block_hashes, reservation.filled, end, Kind.FULL
            )
            if with_tail:
                fresh += sequence.tables.publish(sequence.block_hashes, 0, end, Kind.WINDOW)
            # Not by name alone: Mooncake's connector and its store have the same one.
            self._stores.save(fresh, came_from=origin if isinstance(load.origin, Segment) else None)
        reservation.filled = end
        self._queues.move(sequence, Cause.END_LOAD)
        if with_tail and reservation.plan.peer:
            self._finish(sequence)
        else:
            self._go_on(sequence)

    def _finish(self, sequence: SequenceState) -> None:
        plan = self._reservations[sequence].plan
        sequence.start_at(plan.position)
        self._stats.set_origin(sequence, "peer" if plan.peer else "store")
        self.forget(sequence, "unneeded")
        self._queues.move(sequence, Cause.ALL_LOADED)

    def _find(self, op: OpId) -> _Load | None:
        return self._loads.get(op.serial) if op.boot == self._context.config.boot else None

    def _end(self, load: _Load, outcome: str) -> None:
        self._reservations[load.sequence].load = None
        del self._loads[load.op.serial]
        self._context.timers.cancel(("load", load.op.serial))
        if isinstance(load.origin, HeldLease):
            self.held_leases.close(load.origin, outcome)

    def _give_up(self, load: _Load, outcome: str) -> None:
        self._fail(
            load.sequence, load.origin.store if isinstance(load.origin, Segment) else None, outcome
        )

    def _fail(self, sequence: SequenceState, store: str | None, outcome: str) -> None:
        """Leave out a store, or with None the peer, and go back to the head of the queue."""
        self._stop(sequence, outcome)
        if store is None:
            self._stats.set_origin(sequence, "fallback")
            self._drop_peer(sequence, "unneeded")
        else:
            self._stores.drop_offer(sequence, store)
        if sequence.phase in (Phase.RESERVED, Phase.LOADING):  # or else it has not left the queue
            sequence.free_blocks()
            self._queues.move(sequence, Cause.LOAD_FAILED)

    def _stop(self, sequence: SequenceState, outcome: str) -> None:
        if (reservation := self._reservations.get(sequence)) and (load := reservation.load):
            self.transfers.abandon(load.op.serial)
            self._end(load, outcome)
        self._reservations.pop(sequence, None)

    def _drop_peer(self, sequence: SequenceState, outcome: str) -> None:
        if (peer := self._peers.pop(sequence, None)) and peer.next:
            self.held_leases.close(peer.next, outcome)
