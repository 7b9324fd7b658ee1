"""Asking the stores what they have for a new request, and saving finished blocks to them."""

from collections.abc import Mapping, Set
from functools import partial

from ekiden.core.context import Context
from ekiden.core.request_queues import RequestQueues
from ekiden.core.sequence import Cause, Phase, SequenceState
from ekiden.kv_cache.block_pool import Key
from ekiden.kv_cache.layout import Kind
from ekiden.kv_cache.prefix_cache import in_pool, resume_position, tail
from ekiden.protocol.events import Cancel, Entry, Lookup, Save

MAX_LOOKUP_SECONDS = 1.0
REFRESH_SECONDS = 60.0
MAX_RECENT_BLOCKS = 2**18


class Stores:
    def __init__(self, context: Context, queues: RequestQueues) -> None:
        self._context = context
        self._queues = queues
        self._names = context.config.stores
        self.saving: set[int] = set()
        self._lookups: dict[int, tuple[SequenceState, list[tuple[int, int]]]] = {}
        self._asked: dict[SequenceState, dict[int, str]] = {}  # the stores yet to answer, by op
        self._offers: dict[SequenceState, dict[str, set[tuple[int, int]]]] = {}
        self._seconds = min(MAX_LOOKUP_SECONDS, context.config.transfer_timeout_seconds)
        self._refreshes: dict[int, Lookup] = {}
        self._recent: set[tuple[int, Key]] = set()  # saved or refreshed since `_recent_since`
        self._recent_since = 0.0

    def offers(self, sequence: SequenceState) -> Mapping[str, Set[tuple[int, int]]]:
        """The (group, block index) pairs of a sequence that each store has, nearest first."""
        return self._offers.get(sequence, {})

    def drop_offer(self, sequence: SequenceState, store: str) -> None:
        del self._offers[sequence][store]

    def drop_offers(self, sequence: SequenceState) -> None:
        self._offers.pop(sequence, None)

    def look_up(self, sequence: SequenceState) -> None:
        """Take a sequence out of the queue until the stores have answered, if they might help."""
        if not self._names or sequence.prompt_logprobs is not None:
            return
        context, layout = self._context, self._context.config.layout
        position = resume_position(
            layout, in_pool(context.block_pool, sequence.block_hashes), sequence.prefill_end
        )
        have, count = position // layout.block_size, sequence.prefill_end // layout.block_size
        if have < count:
            self._ask(sequence, have, count)
        self._refresh(sequence, have)

    def look_up_evicted(self, sequence: SequenceState, position: int) -> bool:
        """Ask, once, for a preempted sequence whose blocks were evicted. Says whether it did."""
        if not self._names or sequence in self._offers or sequence.prompt_logprobs is not None:
            return False
        size = self._context.config.layout.block_size
        if position // size == (count := (len(sequence.tokens) - 1) // size):
            return False
        self.stop_asking(sequence)
        self._ask(sequence, 0, count)  # from the start, since more may go before it has room
        return True

    def found(self, op: int, present: tuple[bool, ...]) -> None:
        if op in self._refreshes:
            self._save_missing(self._refreshes.pop(op), present)
        if op not in self._lookups:
            return
        sequence, wanted = self._lookups.pop(op)
        offer = self._offers.get(sequence, {}).get(self._asked[sequence].pop(op), set())
        offer.update(pair for pair, there in zip(wanted, present, strict=False) if there)
        if not self._asked[sequence]:
            self.stop_asking(sequence)
        elif len(offer) == len(wanted) and op < min(self._asked[sequence]):
            # Nobody need wait for a far store, but its answer is wanted should the near one fail.
            self._requeue(sequence)

    def stop_asking(self, sequence: SequenceState) -> None:
        for op, store in self._asked.pop(sequence, {}).items():
            del self._lookups[op]
            self._context.emit(Cancel(op, store))
        self._context.timers.cancel(("lookup", sequence.serial))
        self._requeue(sequence)

    def save(self, entries: list[Entry], came_from: str | None = None) -> None:
        """Save indexed blocks. Those that came from a store go only to the nearer ones."""
        names = self._names
        if names and entries:
            self._note([(entry.group, entry.key) for entry in entries])
            self._save(entries, names[: names.index(came_from)] if came_from else names)

    def saved(self, op: int) -> None:
        self.saving.discard(op)
        self._context.block_pool.drop_all(("save", op))

    def _requeue(self, sequence: SequenceState) -> None:
        if sequence.phase is Phase.LOOKUP:  # a near store's full answer may have done so already
            self._queues.move(sequence, Cause.ANSWERED)

    def _ask(self, sequence: SequenceState, have: int, count: int) -> None:
        context, layout = self._context, self._context.config.layout
        position = have * layout.block_size
        wanted = [
            (number, index)
            for number, group in enumerate(layout.groups)
            for index in range(
                layout.needed(group, position).start if group.kind is Kind.WINDOW else have, count
            )
        ]
        keys = tuple((number, sequence.block_hashes[index]) for number, index in wanted)
        self._offers[sequence] = {store: set() for store in self._names}
        self._asked[sequence] = {context.serial(): store for store in self._names}
        for op, store in self._asked[sequence].items():
            self._lookups[op] = (sequence, wanted)
            context.emit(Lookup(op, store, keys))
        context.timers.set(
            ("lookup", sequence.serial), self._seconds, partial(self.stop_asking, sequence)
        )
        self._queues.move(sequence, Cause.ASK_STORES)

    def _refresh(self, sequence: SequenceState, have: int) -> None:
        """Ask about the blocks that are cached here too, while nobody waits for the answer.

        Stores evict the least recently used. Without this, that would be the start of the most
        popular prefixes, which always hit locally.
        """
        context, layout = self._context, self._context.config.layout
        full = [
            (n, range(have)) for n, group in enumerate(layout.groups) if group.kind is Kind.FULL
        ]
        used = [
            (n, sequence.block_hashes[i])
            for n, indices in full + tail(layout, have)
            for i in indices
        ]
        keys = tuple(self._note(used))
        for store in self._names if keys else ():
            op = context.serial()
            self._refreshes[op] = Lookup(op, store, keys)
            context.emit(self._refreshes[op])
            context.timers.set(("refresh", op), self._seconds, partial(self._give_up_refresh, op))

    def _give_up_refresh(self, op: int) -> None:
        self._context.emit(Cancel(op, self._refreshes.pop(op).store))

    def _save_missing(self, refresh: Lookup, present: tuple[bool, ...]) -> None:
        self._context.timers.cancel(("refresh", refresh.op))
        entries = [
            Entry(group, key, block)
            for (group, key), there in zip(refresh.keys, present, strict=False)
            if not there and (block := self._context.block_pool.find(group, key)) is not None
        ]
        self._save(entries, (refresh.store,))

    def _note(self, keys: list[tuple[int, Key]]) -> list[tuple[int, Key]]:
        """Remember these as recent, and return those that were not."""
        now = self._context.timers.now
        if now - self._recent_since >= REFRESH_SECONDS or len(self._recent) > MAX_RECENT_BLOCKS:
            self._recent, self._recent_since = set(), now
        news = [key for key in keys if key not in self._recent]
        self._recent.update(news)
        return news

    def _save(self, entries: list[Entry], stores: tuple[str, ...]) -> None:
        if stores and entries:
            op = self._context.serial()
            self.saving.add(op)
            for entry in entries:
                self._context.block_pool.hold(("save", op), entry.group, (entry.block,))
            self._context.emit(Save(op, stores, tuple(entries)))
