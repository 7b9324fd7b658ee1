"""What an event loop tells a core (events), and what the core asks of it in return (commands)."""

from msgspec import Struct

from ekiden.protocol.costs import Costs
from ekiden.protocol.messages import Granted, Message
from ekiden.protocol.requests import Grammar, Tokens
from ekiden.protocol.scheduler_output import ReleaseSequence, SchedulerOutput, StepDone


class Received(Struct, frozen=True):
    link: str
    message: Message


class Accepted(Struct, frozen=True):
    """A router or another engine has connected to us."""

    link: str


class Disconnected(Struct, frozen=True):
    link: str


class CostsMeasured(Struct, frozen=True):
    costs: Costs


class Shutdown(Struct, frozen=True):
    """Drain, and exit once idle or after `seconds`."""

    seconds: float


class Settled(Struct, frozen=True):
    """A transfer is over: local memory will not be touched again. Comes once for each."""

    op: int
    ok: bool


class Stuck(Struct, frozen=True):
    """A transfer has failed, but may still write. `Settled` follows if that ever changes."""

    op: int


class Found(Struct, frozen=True):
    op: int
    present: tuple[bool, ...]  # for each key of the look-up


class MaskReady(Struct, frozen=True):
    """The answer to a `ComputeMask`: a grammar bitmask, or why there is none."""

    sequence: int
    grammar_bitmask: bytes = b""
    problem: str = ""


class Send(Struct, frozen=True):
    """`link` names a link that we accepted, or is an address to connect to."""

    link: str
    message: Message


class SendGrant(Send, frozen=True):
    """Send the grant once connectors can read its blocks, which on a GPU may take a copy."""

    message: Granted


class SendModelFiles(Struct, frozen=True):
    link: str


class Span(Struct, frozen=True):
    """Copy the peer's block `remote[i]` of a group's pool to our block `local[i]`."""

    group: int
    remote: tuple[int, ...]
    local: tuple[int, ...]


class Transfer(Struct, frozen=True):
    op: int
    connector: str
    endpoint: bytes
    spans: tuple[Span, ...]


class Entry(Struct, frozen=True):
    """One block of a group's pool. Its key covers the tokens, weights, layout and cache salt."""

    group: int
    key: bytes
    block: int


class Lookup(Struct, frozen=True):
    """Ask a store which (group, key) pairs it has. Its answer is advice, and pins nothing."""

    op: int
    store: str
    keys: tuple[tuple[int, bytes], ...]


class Fetch(Struct, frozen=True):
    """Fill blocks from a store. It settles as ok only if every one was there and intact."""

    op: int
    store: str
    entries: tuple[Entry, ...]


class Save(Struct, frozen=True):
    """Offer blocks to stores. It settles once they are copied out, without waiting for a store."""

    op: int
    stores: tuple[str, ...]
    entries: tuple[Entry, ...]


class Cancel(Struct, frozen=True):
    """Give up a transfer, fetch or look-up. `source` is its connector or store."""

    op: int
    source: str


class ComputeMask(Struct, frozen=True):
    """Ask what may follow `output`. The mask leaves out `banned`, unless nothing else remains."""

    sequence: int
    grammar: Grammar
    output: Tokens
    banned: Tokens


class ReleaseGrammar(Struct, frozen=True):
    """No more will be asked for this sequence, and an open `ComputeMask` needs no answer."""

    sequence: int


class Exit(Struct, frozen=True):
    """The engine has drained."""


class Warn(Struct, frozen=True):
    text: str


Event = (
    Accepted
    | Received
    | Disconnected
    | StepDone
    | Settled
    | Stuck
    | Found
    | MaskReady
    | Shutdown
    | CostsMeasured
)
Command = (
    Send
    | SendModelFiles
    | SchedulerOutput
    | ReleaseSequence
    | Transfer
    | Lookup
    | Fetch
    | Save
    | Cancel
    | ComputeMask
    | ReleaseGrammar
    | Warn
    | Exit
)
