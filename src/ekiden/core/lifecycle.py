"""The life of a sequence, as one table."""

from enum import Enum, auto


class Phase(Enum):
    QUEUED = auto()  # holds nothing
    LOOKUP = auto()  # holds nothing, and waits to hear what the stores have
    RESERVED = auto()  # holds room for its prompt, and waits for a ticket
    LOADING = auto()
    RUNNING = auto()
    PREEMPTED = auto()  # gave its memory back, and waits at the head of the queue
    CLOSED = auto()


class Cause(Enum):
    ASK_STORES = auto()
    ANSWERED = auto()
    ADMIT = auto()
    RESERVE = auto()
    START_LOAD = auto()
    END_LOAD = auto()
    ALL_LOADED = auto()
    PREEMPT = auto()  # a preemption, or a load that fell through
    CLOSE = auto()


TRANSITIONS: dict[tuple[Phase, Cause], Phase] = {
    (Phase.QUEUED, Cause.ASK_STORES): Phase.LOOKUP,
    (Phase.LOOKUP, Cause.ANSWERED): Phase.QUEUED,
    (Phase.QUEUED, Cause.ADMIT): Phase.RUNNING,
    (Phase.QUEUED, Cause.RESERVE): Phase.RESERVED,
    (Phase.RESERVED, Cause.START_LOAD): Phase.LOADING,
    (Phase.RESERVED, Cause.PREEMPT): Phase.PREEMPTED,
    (Phase.LOADING, Cause.END_LOAD): Phase.RESERVED,
    (Phase.RESERVED, Cause.ALL_LOADED): Phase.RUNNING,
    (Phase.LOADING, Cause.PREEMPT): Phase.PREEMPTED,
    (Phase.RUNNING, Cause.PREEMPT): Phase.PREEMPTED,
    (Phase.PREEMPTED, Cause.ADMIT): Phase.RUNNING,
    (Phase.PREEMPTED, Cause.RESERVE): Phase.RESERVED,
    **{(phase, Cause.CLOSE): Phase.CLOSED for phase in Phase if phase is not Phase.CLOSED},
}
"""A pair that is not listed is a late or repeated event, and does nothing."""
