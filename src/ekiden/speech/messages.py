"""The messages between a front end and its speech stage's process."""

from msgspec import Struct

from ekiden.speech.config import Pipeline

SAMPLE_BYTES = 4  # audio is mono float32


class Style(Struct, frozen=True):
    """How a stream is spoken. Every chunk carries it, so a slot never has to remember it."""

    voice: str
    seed: int = 0
    speed: float = 1.0


class Chunk(Struct, frozen=True, omit_defaults=True):
    """The next part of a stream: a clause, or frames of codes between their context."""

    style: Style
    offset: int  # the sum of the earlier chunks' lengths
    length: int = 0  # in characters or frames; an empty chunk is a keep-alive, or the end
    last: bool = False
    text: str = ""
    codes: tuple[tuple[int, ...], ...] = ()  # by frame, then by codebook
    lead_in: int = 0  # frames of `codes` that come before `offset`


class Pass(Struct, frozen=True):
    """Make the audio for some frames of a slot's chunk."""

    slot: int
    chunk: Chunk | None  # wholly replaces whatever the slot holds
    start: int
    frames: int | None  # at most this many; None is all of them


class StageStep(Struct, frozen=True, tag=True):
    """Answered by a `Rendered` for each pass, in order, and then by `Stepped`."""

    release: tuple[int, ...]
    passes: tuple[Pass, ...]


class StageSetup(Struct, frozen=True, tag=True):
    """The first message. Answered by `Ready`."""

    pipeline: Pipeline
    weights: dict[str, str]  # by voice
    threads: int


class VoiceInfo(Struct, frozen=True):
    sample_rate: int
    hop: int  # samples in a frame
    left: int  # frames of context
    right: int
    cost: float  # seconds of compute for a second of audio
    english: bool = False
    codebook_size: int = 0


class Ready(Struct, frozen=True, tag=True):
    pid: int
    voices: dict[str, VoiceInfo]


class Rendered(Struct, frozen=True, tag=True):
    samples: bytes = b""
    frames: int = 0
    frames_left: int = 0  # in the chunk
    seconds: float = 0.0  # that the pass took
    error: str | None = None


class Stepped(Struct, frozen=True, tag=True):
    held: tuple[int, ...]  # the slots that hold a chunk


ToStage = StageSetup | StageStep
FromStage = Ready | Rendered | Stepped
