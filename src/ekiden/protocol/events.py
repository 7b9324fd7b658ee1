"""What a driver tells a core (events), and what the core asks of it in return (commands)."""

from msgspec import Struct

from ekiden.protocol.messages import Message
from ekiden.protocol.steps import SliceResult, Step


class Received(Struct, frozen=True):
    link: str
    message: Message


class Disconnected(Struct, frozen=True):
    link: str


class StepDone(Struct, frozen=True):
    results: tuple[SliceResult, ...]


class Settled(Struct, frozen=True):
    """A transfer is over: local memory will not be touched again. Comes once for each."""

    op: int
    ok: bool


class Stuck(Struct, frozen=True):
    """A transfer has failed, but may still write. `Settled` follows if that ever changes."""

    op: int


class Send(Struct, frozen=True):
    """`link` names a link that we accepted, or is an address to connect to."""

    link: str
    message: Message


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


class Cancel(Struct, frozen=True):
    op: int
    connector: str


class Warn(Struct, frozen=True):
    text: str


Event = Received | Disconnected | StepDone | Settled | Stuck
Command = Send | Step | Transfer | Cancel | Warn
