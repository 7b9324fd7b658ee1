"""Gets each constrained sequence the mask for its next token. Until then it sits out of steps."""

from ekiden.core.context import Context
from ekiden.core.sequence import SequenceState
from ekiden.protocol.events import ComputeMask, MaskReady, ReleaseGrammar

# Most masks take far less. Without the wait, a sequence would miss every other step.
GRACE_SECONDS = 0.005


class GrammarMasks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: set[int] = set()  # sequences for which the driver may keep a matcher
        self._asked: dict[int, SequenceState] = {}
        self._awaited: set[int] = set()

    @property
    def awaited(self) -> bool:
        """Whether the next step should wait a moment."""
        return bool(self._awaited)

    def ask(self, sequence: SequenceState) -> None:
        goal, serial = sequence.goal, sequence.serial
        if (
            goal is None
            or goal.grammar is None
            or sequence.grammar_bitmask
            or serial in self._asked
        ):
            return
        self._known.add(serial)
        self._asked[serial] = sequence
        output = tuple(sequence.tokens[len(sequence.request.prompt) :])
        self._context.commands.append(ComputeMask(serial, goal.grammar, output, sequence.banned))

    def advance(self, sequence: SequenceState) -> None:
        """The sequence has written a token, which used up its mask."""
        if sequence.grammar_bitmask:
            sequence.grammar_bitmask = b""
            self.ask(sequence)
            self._awaited.add(sequence.serial)
            self._context.timers.set(self, GRACE_SECONDS, self._awaited.clear)

    def take(self, masked: MaskReady) -> SequenceState | None:
        """Return the sequence that asked, unless it has closed since."""
        self._stop_waiting(masked.sequence)
        if sequence := self._asked.pop(masked.sequence, None):
            sequence.grammar_bitmask = masked.grammar_bitmask
        return sequence

    def forget(self, sequence: SequenceState) -> None:
        if sequence.serial in self._known:
            self._known.remove(sequence.serial)
            self._asked.pop(sequence.serial, None)
            self._stop_waiting(sequence.serial)
            self._context.commands.append(ReleaseGrammar(sequence.serial))

    def _stop_waiting(self, serial: int) -> None:
        self._awaited.discard(serial)
        if not self._awaited:
            self._context.timers.cancel(self)
