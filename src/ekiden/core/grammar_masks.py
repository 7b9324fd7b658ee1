"""Gets each constrained sequence the bitmask for its next token. Until then it is not sampled."""

from ekiden.core.context import Context
from ekiden.core.sequence import SequenceState
from ekiden.protocol.events import ComputeMask, MaskReady, ReleaseGrammar
from ekiden.protocol.requests import Generate

# Most masks take far less. Without the wait, a sequence would miss every other step.
GRACE_SECONDS = 0.005
_GRACE = ("masks", 0)


class GrammarMasks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._ready: dict[SequenceState, bytes] = {}
        self._known: set[int] = set()  # sequences for which the mask worker may keep a matcher
        self._asked: dict[int, SequenceState] = {}
        self._awaited: set[int] = set()

    @property
    def awaited(self) -> bool:
        """Whether the next step should wait a moment."""
        return bool(self._awaited)

    def bitmask(self, sequence: SequenceState) -> bytes:
        """For its next token. Empty if that has not come."""
        return self._ready.get(sequence, b"")

    def ask(self, sequence: SequenceState) -> None:
        goal, serial = sequence.goal, sequence.serial
        if not isinstance(goal, Generate) or goal.grammar is None:
            return
        if sequence not in self._ready and serial not in self._asked:
            self._known.add(serial)
            self._asked[serial] = sequence
            self._context.emit(
                ComputeMask(serial, goal.grammar, sequence.output, sequence.banned(goal))
            )

    def fork(self, parent: SequenceState, child: SequenceState) -> None:
        if parent in self._ready:
            self._ready[child] = self._ready[parent]

    def advance(self, sequence: SequenceState) -> None:
        """The sequence has sampled a token, which used up its mask."""
        if self._ready.pop(sequence, None):
            self.ask(sequence)
            self._awaited.add(sequence.serial)
            self._context.timers.set(_GRACE, GRACE_SECONDS, self._awaited.clear)

    def take(self, mask: MaskReady) -> SequenceState | None:
        """Return the sequence that asked, unless it has closed since."""
        self._stop_waiting(mask.sequence)
        if sequence := self._asked.pop(mask.sequence, None):
            self._ready[sequence] = mask.grammar_bitmask
        return sequence

    def forget(self, sequence: SequenceState) -> None:
        self._ready.pop(sequence, None)
        if sequence.serial in self._known:
            self._known.remove(sequence.serial)
            self._asked.pop(sequence.serial, None)
            self._stop_waiting(sequence.serial)
            self._context.emit(ReleaseGrammar(sequence.serial))

    def _stop_waiting(self, serial: int) -> None:
        self._awaited.discard(serial)
        if not self._awaited:
            self._context.timers.cancel(_GRACE)
