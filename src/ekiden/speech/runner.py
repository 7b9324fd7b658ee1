"""Runs the passes of a step. Between steps it keeps only what its slots hold."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ekiden.errors import EkidenError
from ekiden.ipc.child_process import MAX_MESSAGE_BYTES
from ekiden.speech.messages import (
    SAMPLE_BYTES,
    Chunk,
    Pass,
    Rendered,
    StageSetup,
    StageStep,
    Stepped,
    VoiceInfo,
)
from ekiden.speech.windows import Frames, Samples, decode_window

MAX_PASS_SAMPLES = MAX_MESSAGE_BYTES // SAMPLE_BYTES - 1024

log = logging.getLogger(__name__)


class Voice(Protocol):
    info: VoiceInfo

    def frames(self, chunk: Chunk) -> Frames:
        """All that the chunk's audio is made from, its context included."""

    def decode(self, frames: Frames) -> Samples: ...


@dataclass(frozen=True, slots=True)
class _Slot:
    voice: Voice
    frames: Frames
    start: int  # the frames to be heard; the rest are context
    stop: int


def load_voices(setup: StageSetup) -> dict[str, Voice]:
    """The imports are late, as each kind of voice needs its own extra."""
    if (codec := setup.pipeline.codec) is not None:
        from ekiden.speech.codec import CodecDecoder

        folder = Path(setup.weights[codec.voices[0]])
        return dict.fromkeys(setup.weights, CodecDecoder(folder, codec, setup.threads))
    from ekiden.speech.piper import PiperVoice

    return {name: PiperVoice(Path(path), setup.threads) for name, path in setup.weights.items()}


class StageRunner:
    """Passes run one after another, so neighbours in a step cannot change each other's audio."""

    def __init__(self, voices: Mapping[str, Voice]) -> None:
        self._voices = voices
        self._slots: dict[int, _Slot] = {}

    def run(self, step: StageStep) -> Iterator[Rendered | Stepped]:
        for slot in step.release:
            self._slots.pop(slot, None)
        for each in step.passes:
            try:
                result = self._render(each)
            except EkidenError as error:
                result = Rendered(error=str(error))
            except Exception:
                log.exception("A chunk could not be spoken.")
                result = Rendered(error="the server's log has the details.")
            yield result
        yield Stepped(tuple(self._slots))

    def _render(self, each: Pass) -> Rendered:
        started = time.perf_counter()
        if each.chunk is not None:
            self._slots.pop(each.slot, None)  # even if the new chunk fails to load
            self._slots[each.slot] = self._load(each.chunk)
        slot = self._slots[each.slot]
        info, start = slot.voice.info, slot.start + each.start
        stop = slot.stop if each.frames is None else min(start + each.frames, slot.stop)
        if stop <= start:
            return Rendered()
        if (stop - start) * info.hop > MAX_PASS_SAMPLES:
            raise EkidenError("the audio is too long for one pass. Turn async_chunks on.")
        samples = decode_window(
            slot.voice.decode, slot.frames, (start, stop), (info.left, info.right), info.hop
        )
        if not np.isfinite(samples).all():
            raise EkidenError("its decoder made samples that are not numbers.")
        seconds = time.perf_counter() - started
        return Rendered(samples.tobytes(), stop - start, slot.stop - stop, seconds)

    def _load(self, chunk: Chunk) -> _Slot:
        voice = self._voices[chunk.style.voice]
        frames = voice.frames(chunk)
        stop = chunk.lead_in + chunk.length if chunk.codes else frames.shape[1]
        return _Slot(voice, frames, chunk.lead_in, stop)
