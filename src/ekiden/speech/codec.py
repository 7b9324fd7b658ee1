"""A neural codec's decoder from transformers: frames of codes to samples."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ekiden.errors import EkidenError
from ekiden.speech import windows
from ekiden.speech.config import Codec
from ekiden.speech.messages import Chunk, VoiceInfo
from ekiden.speech.windows import Frames, Samples

# Model type: the field of its configuration that counts its codebooks.
_CODEBOOKS = {"mimi": "num_quantizers", "dac": "n_codebooks"}


class CodecDecoder:
    def __init__(self, folder: Path, codec: Codec, threads: int) -> None:
        torch.set_num_threads(threads)
        self._codec = codec
        self._model = _load(folder)
        self._size = _check_codes(codec, self._model.config)
        self.info = self._measure()

    def frames(self, chunk: Chunk) -> Frames:
        return np.array(chunk.codes, np.int64).T

    def decode(self, frames: Frames) -> Samples:
        with torch.inference_mode():
            codes = torch.from_numpy(np.ascontiguousarray(frames[None]))
            return np.asarray(self._model.decode(audio_codes=codes).audio_values).reshape(-1)

    def _random_frames(self, count: int) -> Frames:
        shape = (len(self._codec.first_tokens), count)
        return np.random.default_rng(0).integers(self._size, size=shape)

    def _measure(self) -> VoiceInfo:
        shorter, longer = (len(self.decode(self._random_frames(count))) for count in (4, 5))
        hop, rate, size = (
            longer - shorter,
            self._model.config.sampling_rate,
            self._codec.chunk_frames,
        )
        left, right = self._context(hop)
        right = max(right, -((shorter - 4 * hop) // hop))  # covers what each call leaves off
        started = time.perf_counter()
        self.decode(self._random_frames(left + size + right))
        cost = (time.perf_counter() - started) / (size * hop / rate)
        return VoiceInfo(rate, hop, left, right, cost, codebook_size=self._size)

    def _context(self, hop: int) -> tuple[int, int]:
        """Too little context is silent damage, a click at each join, so it is checked here."""
        left, right = self._codec.left_context_frames, self._codec.right_context_frames
        if (
            left is not None
            and right is not None
            and (not self._codec.exact or self._probe(max(left, right), hop).is_enough(left, right))
        ):
            return left, right
        least = self._probe(windows.MAX_MEASURED_CONTEXT, hop).least_context()
        if least is None:
            raise EkidenError(
                f"codec.decoder needs more than {windows.MAX_MEASURED_CONTEXT} frames of context "
                "for chunks to sound as the whole does. Set codec.left_context_frames and "
                "codec.right_context_frames higher, or set them with codec.exact = false."
            )
        for side, given, needed in (("left", left, least[0]), ("right", right, least[1])):
            if given is not None and given < needed:
                raise EkidenError(
                    f"codec.{side}_context_frames is {given}, but this decoder needs {needed} for "
                    "chunks to sound as the whole does. Raise it, leave it out, or set "
                    "codec.exact = false."
                )
        return least[0] if left is None else left, least[1] if right is None else right

    def _probe(self, context: int, hop: int) -> windows.ContextProbe:
        return windows.ContextProbe(
            self.decode, self._random_frames(windows.probe_length(context)), hop
        )


def _load(folder: Path) -> Any:
    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type not in _CODEBOOKS:
            raise EkidenError(f"it is a {config.model_type} model, not {' or '.join(_CODEBOOKS)}.")
        model, report = transformers.AutoModel.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):  # they would be filled at random
            raise EkidenError(f"it lacks the weight {missing[0]}.")
    except Exception as error:  # transformers and safetensors raise many kinds
        cause = str(error).partition("\n")[0][:200]
        raise EkidenError(f"codec.decoder, {folder}, cannot be used: {cause}") from None
    return model.eval()


def _check_codes(codec: Codec, config: Any) -> int:
    """Return how many codes each codebook has."""
    codebooks, size = getattr(config, _CODEBOOKS[config.model_type]), int(config.codebook_size)
    if len(codec.first_tokens) > codebooks:
        raise EkidenError(
            f"codec.first_tokens lists {len(codec.first_tokens)} codebooks, "
            f"but the decoder has {codebooks}."
        )
    if (codec.codebook_size or 0) > size:
        raise EkidenError(
            f"codec.codebook_size is {codec.codebook_size:,}, but the decoder's is {size:,}."
        )
    return codec.codebook_size or size
