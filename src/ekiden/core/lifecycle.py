"""The life of a sequence, as one table."""

from enum import Enum, auto


class Phase(Enum):
    QUEUED = auto()  # holds nothing
    LOOKUP = auto()  # holds room for its prompt, and waits to hear where that will come from
    LOADING = auto()
    RUNNING = auto()
    PAUSED = auto()  # gave its memory back, and waits at the head of the queue
    CLOSED = auto()


class Cause(Enum):
    ADMIT = auto()
    RESERVE = auto()
    START_LOAD = auto()
    PART_LOADED = auto()
    ALL_LOADED = auto()
    GIVE_BACK = auto()  # a preemption, or a hand-off that fell through
    CLOSE = auto()


TRANSITIONS: dict[tuple[Phase, Cause], Phase] = {
    (Phase.QUEUED, Cause.ADMIT): Phase.RUNNING,
    (Phase.QUEUED, Cause.RESERVE): Phase.LOOKUP,
    (Phase.LOOKUP, Cause.START_LOAD): Phase.LOADING,
    (Phase.LOOKUP, Cause.GIVE_BACK): Phase.PAUSED,
    (Phase.LOADING, Cause.PART_LOADED): Phase.LOOKUP,
    (Phase.LOADING, Cause.ALL_LOADED): Phase.RUNNING,
    (Phase.LOADING, Cause.GIVE_BACK): Phase.PAUSED,
    (Phase.RUNNING, Cause.GIVE_BACK): Phase.PAUSED,
    (Phase.PAUSED, Cause.ADMIT): Phase.RUNNING,
    **{(phase, Cause.CLOSE): Phase.CLOSED for phase in Phase if phase is not Phase.CLOSED},
}
"""A pair that is not listed is a late or repeated event, and does nothing."""
