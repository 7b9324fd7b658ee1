"""A chunk stream: the log of its input, and how far its listener has got."""

from collections import deque
from dataclasses import dataclass, field

from ekiden.errors import InvalidRequestError, UnavailableError
from ekiden.speech.events import Open
from ekiden.speech.messages import Chunk, VoiceInfo

MAX_WAITING_CHUNKS = 8192
MAX_UNREAD_SECONDS = 2.0  # beyond this, no further chunk starts until the listener catches up


@dataclass(slots=True)
class ChunkStream:
    opened: Open
    voice: VoiceInfo
    waiting_since: float  # for its first pass, or for its next
    chunks: deque[Chunk] = field(default_factory=deque)  # the first may be partly spoken
    length: int = 0
    ended: bool = False

    slot: int | None = None
    last_slot: int | None = None
    loaded: bool = False  # the slot holds the first chunk
    frames_done: int = 0  # of the first chunk
    frames_left: int = 0
    passes: int = 0
    crashes: int = 0

    unread_seconds: float = 0.0
    underrun_at: float | None = None  # when the listener will have played all that was sent

    def append(self, chunk: Chunk) -> None:
        """A repeated or late chunk does nothing. A missing one is an error, never a skip."""
        if self.ended or chunk.offset < self.length:
            return
        if chunk.offset > self.length:
            raise UnavailableError("Part of the input to the speech stage was lost. Try again.")
        if len(self.chunks) >= MAX_WAITING_CHUNKS:
            raise InvalidRequestError(
                f"Over {MAX_WAITING_CHUNKS:,} chunks are waiting to be spoken. Ask for less."
            )
        if chunk.length:
            self.chunks.append(chunk)
        self.length += chunk.length
        self.ended = chunk.last

    def play(self, seconds: float, now: float) -> None:
        self.unread_seconds += seconds
        self.underrun_at = max(self.underrun_at or now, now) + seconds

    @property
    def finished(self) -> bool:
        return self.ended and not self.chunks

    @property
    def listener_behind(self) -> bool:
        return self.unread_seconds > MAX_UNREAD_SECONDS

    def starved(self, now: float) -> bool:
        """Its listener has run out of audio because the model has sent no input."""
        return not self.chunks and self.underrun_at is not None and self.underrun_at < now
