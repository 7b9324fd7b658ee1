"""Gets each constrained sequence the mask for its next token. Until then it sits out of steps."""

from ekiden.core.context import Context
from ekiden.core.sequence import Sequence
from ekiden.protocol.events import Constrain, Masked, Unconstrain

# Most masks take far less. Without the wait, a sequence would miss every other step.
GRACE_SECONDS = 0.005


class Constraints:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: set[int] = set()  # sequences for which the driver may keep a matcher
        self._asked: dict[int, Sequence] = {}
        self._awaited: set[int] = set()

    @property
    def awaited(self) -> bool:
        """Whether the next step should wait a moment."""
        return bool(self._awaited)

    def ask(self, sequence: Sequence) -> None:
        goal, serial = sequence.goal, sequence.serial
        if goal is None or goal.grammar is None or sequence.allowed or serial in self._asked:
            return
        self._known.add(serial)
        self._asked[serial] = sequence
        output = tuple(sequence.tokens[len(sequence.request.prompt) :])
        self._context.commands.append(Constrain(serial, goal.grammar, output, sequence.banned))

    def advance(self, sequence: Sequence) -> None:
        """The sequence has written a token, which used up its mask."""
        if sequence.allowed:
            sequence.allowed = b""
            self.ask(sequence)
            self._awaited.add(sequence.serial)
            self._context.timers.set(self, GRACE_SECONDS, self._awaited.clear)

    def take(self, masked: Masked) -> Sequence | None:
        """Return the sequence that asked, unless it has closed since."""
        self._stop_waiting(masked.sequence)
        if sequence := self._asked.pop(masked.sequence, None):
            sequence.allowed = masked.allowed
        return sequence

    def forget(self, sequence: Sequence) -> None:
        if sequence.serial in self._known:
            self._known.remove(sequence.serial)
            self._asked.pop(sequence.serial, None)
            self._stop_waiting(sequence.serial)
            self._context.commands.append(Unconstrain(sequence.serial))

    def _stop_waiting(self, serial: int) -> None:
        self._awaited.discard(serial)
        if not self._awaited:
            self._context.timers.cancel(self)
