"""Asking the stores what they have for a new request, and saving finished blocks to them."""

from functools import partial

from ekiden.cache.layout import Kind
from ekiden.cache.prefix import in_ledger, resume_position
from ekiden.core.context import Context
from ekiden.core.lifecycle import Cause
from ekiden.core.sequence import Lines, Sequence
from ekiden.protocol.events import Cancel, Entry, Lookup, Save

MAX_LOOKUP_SECONDS = 1.0


class Stores:
    def __init__(self, context: Context, lines: Lines) -> None:
        self._context = context
        self._lines = lines
        self._names = context.config.stores
        self.saving: set[int] = set()
        self._lookups: dict[int, tuple[Sequence, list[tuple[int, int]]]] = {}
        self._asked: dict[Sequence, dict[int, str]] = {}  # the stores yet to answer, by op

    def look_up(self, sequence: Sequence) -> None:
        """Take a sequence out of the queue until the stores have answered, if they might help."""
        if not self._names or sequence.scores is not None:
            return
        context, layout = self._context, self._context.config.layout
        position = resume_position(
            layout, in_ledger(context.ledger, sequence.keys), sequence.target
        )
        have, count = position // layout.block_size, sequence.target // layout.block_size
        if have == count:
            return
        wanted = [
            (number, index)
            for number, group in enumerate(layout.groups)
            for index in range(
                layout.needed(group, position).start if group.kind is Kind.WINDOW else have, count
            )
        ]
        keys = tuple((number, sequence.keys[index]) for number, index in wanted)
        sequence.offers = {store: set() for store in self._names}
        self._asked[sequence] = {context.serial(): store for store in self._names}
        for op, store in self._asked[sequence].items():
            self._lookups[op] = (sequence, wanted)
            context.commands.append(Lookup(op, store, keys))
        seconds = min(MAX_LOOKUP_SECONDS, context.config.transfer_timeout_seconds)
        context.timers.set(
            ("lookup", sequence.serial), seconds, partial(self.stop_asking, sequence)
        )
        self._lines.move(sequence, Cause.ASK_STORES)

    def found(self, op: int, present: tuple[bool, ...]) -> None:
        if op not in self._lookups:
            return
        sequence, wanted = self._lookups.pop(op)
        offer = sequence.offers.get(self._asked[sequence].pop(op), set())
        offer.update(pair for pair, there in zip(wanted, present, strict=False) if there)
        if not self._asked[sequence]:
            self.stop_asking(sequence)
        elif len(offer) == len(wanted) and op < min(self._asked[sequence]):
            # Nobody need wait for a far store, but its answer is wanted should the near one fail.
            self._lines.move(sequence, Cause.ANSWERED)

    def stop_asking(self, sequence: Sequence) -> None:
        for op, store in self._asked.pop(sequence, {}).items():
            del self._lookups[op]
            self._context.commands.append(Cancel(op, store))
        self._context.timers.cancel(("lookup", sequence.serial))
        self._lines.move(sequence, Cause.ANSWERED)

    def save(self, entries: list[Entry], came_from: str | None = None) -> None:
        """Save indexed blocks. Those that came from a store go only to the nearer ones."""
        names = self._names
        stores = names[: names.index(came_from)] if came_from else names
        if stores and entries:
            op = self._context.serial()
            self.saving.add(op)
            for entry in entries:
                self._context.ledger.hold(("save", op), entry.group, (entry.block,))
            self._context.commands.append(Save(op, stores, tuple(entries)))

    def saved(self, op: int) -> None:
        self.saving.discard(op)
        self._context.ledger.drop_all(("save", op))
