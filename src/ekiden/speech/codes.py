"""Turns a model's tokens into chunks of codec frames, each with its context."""

from collections.abc import Iterable

from ekiden.errors import EkidenError
from ekiden.speech.config import Codec, Pipeline
from ekiden.speech.messages import Chunk, Style, VoiceInfo


def check_vocabulary(codec: Codec, codebook_size: int, vocab_size: int) -> None:
    if (last := max(codec.first_tokens) + codebook_size - 1) >= vocab_size:
        raise EkidenError(
            f"codec.first_tokens puts codes at token ids up to {last}, but the model's ids end at "
            f"{vocab_size - 1}. Check it, codec.codebook_size and the model."
        )
    if (last := max(codec.sampling.stop_token_ids, default=0)) >= vocab_size:
        raise EkidenError(
            f"codec.sampling.stop_token_ids has {last}, "
            f"but the model's ids end at {vocab_size - 1}."
        )


class CodeCutter:
    """The chunks depend on the tokens alone, and not on how they arrive."""

    def __init__(self, pipeline: Pipeline, style: Style, voice: VoiceInfo) -> None:
        assert pipeline.codec is not None
        self._pipeline = pipeline
        self._style = style
        self._voice = voice
        self._books = [range(t, t + voice.codebook_size) for t in pipeline.codec.first_tokens]
        self._frame: list[int] = []
        self._frames: list[tuple[int, ...]] = []  # the lead-in, then what is not yet cut
        self._lead_in = self._offset = self._count = 0

    def is_code(self, token: int) -> bool:
        return any(token in book for book in self._books)

    def add(self, tokens: Iterable[int], last: bool) -> list[Chunk]:
        """At least one chunk, which may be empty. A frame left unfinished at the end is dropped."""
        chunks = []
        for token in tokens:
            self._take(token)
            size = self._pipeline.window(self._count)
            if self._pipeline.async_chunks and self._uncut() >= size + self._voice.right:
                chunks.append(self._cut(size, last=False))
        if last or not chunks:
            chunks.append(self._cut(self._uncut() if last else 0, last))
        return chunks

    def _take(self, token: int) -> None:
        if token not in self._books[len(self._frame)]:
            if token not in self._books[0]:
                return  # text, a control token, or a code out of turn
            self._frame = []  # the model skipped a code: start again, or all later ones would shift
        self._frame.append(token - self._books[len(self._frame)].start)
        if len(self._frame) == len(self._books):
            self._frames.append(tuple(self._frame))
            self._frame = []

    def _uncut(self) -> int:
        return len(self._frames) - self._lead_in

    def _cut(self, size: int, last: bool) -> Chunk:
        if not size:
            return Chunk(self._style, self._offset, last=last)
        codes = tuple(self._frames)
        chunk = Chunk(self._style, self._offset, size, last, codes=codes, lead_in=self._lead_in)
        spoken = self._lead_in + size
        self._lead_in = min(spoken, self._voice.left)
        del self._frames[: spoken - self._lead_in]
        self._offset += size
        self._count += 1
        return chunk
