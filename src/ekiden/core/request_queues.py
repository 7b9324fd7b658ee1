"""The sequences in each phase, oldest first. `Policy` chooses among them."""

from collections import OrderedDict
from collections.abc import Callable

from ekiden.core.sequence import Cause, Phase, SequenceState


class RequestQueues:
    def __init__(self, on_move: Callable[[SequenceState], None]) -> None:
        self._on_move = on_move
        self.looking_up: dict[SequenceState, None] = {}
        self.waiting: OrderedDict[SequenceState, None] = OrderedDict()
        self.reserved: dict[SequenceState, None] = {}
        self.running: dict[SequenceState, None] = {}  # oldest first
        self.changes = 0

    @property
    def active(self) -> int:
        return len(self.reserved) + len(self.running)

    @property
    def queued(self) -> int:
        return len(self.looking_up) + len(self.waiting)

    def enqueue(self, sequence: SequenceState, first: bool = False) -> None:
        self.changes += 1
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not first)

    def move(self, sequence: SequenceState, cause: Cause) -> None:
        """The only way to change a sequence's phase. An illegal transition raises."""
        sequence.transition(cause)
        self.changes += 1
        for queue in (self.looking_up, self.waiting, self.reserved, self.running):
            queue.pop(sequence, None)
        match sequence.phase:
            case Phase.RUNNING:
                self.running[sequence] = None
            case Phase.RESERVED | Phase.LOADING:
                self.reserved[sequence] = None
            case Phase.LOOKUP:
                self.looking_up[sequence] = None
            case Phase.QUEUED | Phase.PREEMPTED:
                self.enqueue(sequence, first=sequence.phase is Phase.PREEMPTED)
        self._on_move(sequence)
