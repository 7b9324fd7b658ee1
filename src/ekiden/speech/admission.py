"""Whether one more listener can be fed in real time."""

from collections.abc import Collection

from ekiden.errors import OverloadedError
from ekiden.speech.config import MAX_STREAMS, Pipeline
from ekiden.speech.events import Open
from ekiden.speech.streams import ChunkStream

USABLE_SHARE = 0.8  # of the stage's time; the rest absorbs uneven passes and new streams' starts
_HALF_LIFE_SECONDS = 30.0  # of audio
_PRIOR_SECONDS = 5.0  # the weight of the measurement at start-up


class Admission:
    """Tracks each voice's real-time factor, as a moving average under the present load."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._max_listeners = pipeline.max_listeners
        self._totals: dict[str, tuple[float, float]] = {}  # decaying sums of (compute, audio)

    def assume(self, voice: str, cost: float) -> None:
        self._totals.setdefault(voice, (cost * _PRIOR_SECONDS, _PRIOR_SECONDS))

    def observe(self, voice: str, compute_seconds: float, audio_seconds: float) -> None:
        kept = 0.5 ** (audio_seconds / _HALF_LIFE_SECONDS)
        compute, audio = self._totals[voice]
        self._totals[voice] = (kept * compute + compute_seconds, kept * audio + audio_seconds)

    def cost(self, voice: str) -> float:
        compute, audio = self._totals[voice]
        return compute / audio

    def check(self, new: Open, streams: Collection[ChunkStream], now: float) -> None:
        if len(streams) >= MAX_STREAMS:
            raise OverloadedError(f"{MAX_STREAMS} answers are being spoken. Try again shortly.")
        live = [stream for stream in streams if stream.opened.live]
        # A lone listener always gets in, or a slow machine could never speak at all.
        if new.live and live and not self._fits(new, live, now):
            raise OverloadedError(
                f"The server cannot feed another listener in real time: it has {len(live)}. "
                "Try again shortly."
            )

    def _fits(self, new: Open, live: list[ChunkStream], now: float) -> bool:
        if self._max_listeners is not None:
            return len(live) < self._max_listeners
        if new.from_model and any(stream.starved(now) for stream in live):
            return False
        voices = [new.voice, *(stream.opened.voice for stream in live)]
        return sum(map(self.cost, voices)) <= USABLE_SHARE
