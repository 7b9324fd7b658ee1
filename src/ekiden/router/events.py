"""What a driver tells the router, and what the router asks of it in return."""

from msgspec import Struct

from ekiden.protocol.events import Disconnected, Received, Send, Warn
from ekiden.protocol.requests import Exported, Failed, Output, Request
from ekiden.protocol.status import EngineInfo
from ekiden.protocol.tickets import Ticket


class Connected(Struct, frozen=True):
    link: str
    role: str
    info: EngineInfo


class Start(Struct, frozen=True):
    request: Request


class Stop(Struct, frozen=True):
    """The client wants no more of one choice, or of any."""

    id: str
    choice: int | None = None


class Pause(Struct, frozen=True):
    """The client has stopped reading, or (with `paused` false) has caught up."""

    id: str
    paused: bool


class Discard(Struct, frozen=True):
    """A ticket came with a request that was refused, and its lease must still end."""

    ticket: Ticket


class Deliver(Struct, frozen=True):
    """For the client, under the client's request id."""

    message: Output | Exported | Failed


class Hangup(Struct, frozen=True):
    """Close the link to a worker that has gone silent. The router has already written it off."""

    link: str


RouterEvent = Connected | Disconnected | Received | Start | Stop | Pause | Discard
RouterCommand = Send | Deliver | Hangup | Warn
