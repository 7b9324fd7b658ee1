"""Turns a `ForwardBatch` into forward passes of one model. It keeps nothing about any request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from ekiden.backends.cuda import gpus
from ekiden.backends.interface import Array, Device, DevicePool
from ekiden.config.options import ModelOptions
from ekiden.errors import EkidenError
from ekiden.models.loader.checkpoint import Checkpoint
from ekiden.models.registry import build_model
from ekiden.protocol.forward_batch import (
    BlockTable,
    ForwardBatch,
    SamplingMetadata,
    SequenceChunk,
    SequenceOutput,
)
from ekiden.protocol.requests import Logprob, Sampling
from ekiden.protocol.tickets import Fingerprint

_DEFAULT_MODEL_LEN = 32768  # for a model with no positional limit

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass
class _Pass:
    """As much of a step as the device takes at once."""

    chunks: list[SequenceChunk] = field(default_factory=list)
    rows: int = 0
    logit_rows: list[int] = field(default_factory=list)  # the rows whose logits are wanted
    sources: list[tuple[int, int]] = field(default_factory=list)  # their (chunk, row) in the step


class ModelRunner:
    def __init__(self, folder: Path, options: ModelOptions, block_size: int) -> None:
        checkpoint = Checkpoint(folder)
        dtype = checkpoint.dtype if options.dtype == "auto" else options.dtype
        self._device = _open_device(options, block_size, dtype)
        self.default_batched_tokens = self._device.default_batched_tokens
        self._model = build_model(checkpoint, self._device)
        self.vocab_size = self._model.vocab_size
        self.max_model_len = _model_len(self._model.max_positions, options.max_model_len)
        self.layout = self._device.layout()
        content = self._device.load(checkpoint.identity(), checkpoint.digest)
        weights = checkpoint.config.digest(content)
        precision = f"{dtype}+{options.quantization}" if options.quantization else dtype
        self.fingerprint = Fingerprint(weights, precision, block_size, self.layout.digest())

    def spare_bytes(self, allowance: int | None) -> int:
        """How large a cache fits on the GPU. A host's memory is divided before engines start."""
        from ekiden.backends.cuda.device import CudaDevice

        assert isinstance(self._device, CudaDevice)
        return self._device.spare_bytes(self._model, allowance)

    def allocate(self, blocks: Sequence[int]) -> Sequence[Array | DevicePool]:
        """Return one pool for each group, as [blocks, block_bytes] bytes."""
        self._pools = self._device.allocate(blocks)
        self._device.capture(self._model)
        return self._pools

    def warm_up(self) -> None:
        """Run one token, so that the first request finds everything loaded."""
        saved = [(pool, pool[0].copy()) for pool in self._pools if isinstance(pool, np.ndarray)]
        metadata = SamplingMetadata(Sampling(top_p=0.9, logprobs=1), 0, (0,), ())
        self.run(
            ForwardBatch(
                (SequenceChunk((0,), 0, (BlockTable(0, (0,)),) * len(self._pools), metadata),)
            )
        )
        for pool, block in saved:
            pool[0] = block

    def run(self, batch: ForwardBatch) -> tuple[SequenceOutput, ...]:
        device = self._device
        for chunk in batch.chunks:
            if not chunk.tokens or min(chunk.tokens) < 0 or max(chunk.tokens) >= self.vocab_size:
                raise ValueError("a chunk is empty, or has a token outside the vocabulary")
        sampled: list[list[tuple[int, Logprob | None]]] = [[] for _ in batch.chunks]
        prompt_logprobs: list[list[Logprob]] = [[] for _ in batch.chunks]
        for copy in batch.before:
            device.copy(copy)
        for part in self._passes(batch.chunks):
            logits = device.forward(part.chunks, part.logit_rows)
            rows = [(at, batch.chunks[i], row, i) for at, (i, row) in enumerate(part.sources)]
            asked = [(i, (at, *s)) for at, chunk, row, i in rows if (s := _target_at(chunk, row))]
            _scatter(prompt_logprobs, asked, partial(device.logprobs, logits))
            # In rounds: a draft token is verified by the sample before it.
            while due := [
                (i, (at, d)) for at, p, row, i in rows if (d := _sampling_at(p, row, sampled[i]))
            ]:
                _scatter(sampled, due, partial(device.sample, logits))
        for copy in batch.after:
            device.copy(copy)
        device.synchronize()
        return tuple(map(_output, sampled, prompt_logprobs))

    def _passes(self, chunks: Sequence[SequenceChunk]) -> Iterator[_Pass]:
        """Cut a step to the device's limits, which bounds memory and changes no result."""
        max_rows, max_logit_rows = self._device.max_rows, self._device.max_logit_rows
        part = _Pass()
        for index, chunk in enumerate(chunks):
            wanted, start = _logit_rows(chunk), 0
            while start < len(chunk.tokens):
                if part.rows == max_rows or len(part.logit_rows) == max_logit_rows:
                    yield part
                    part = _Pass()
                stop = min(len(chunk.tokens), start + max_rows - part.rows)
                room = max_logit_rows - len(part.logit_rows)
                if len(wanted) > room:
                    stop = min(stop, wanted[room])
                taken = [row for row in wanted[:room] if row < stop]
                del wanted[: len(taken)]
                part.chunks.append(
                    SequenceChunk(chunk.tokens[start:stop], chunk.start + start, chunk.tables)
                )
                part.logit_rows += [part.rows + row - start for row in taken]
                part.sources += [(index, row) for row in taken]
                part.rows += stop - start
                start = stop
        if part.chunks:
            yield part


def _open_device(options: ModelOptions, block_size: int, dtype: str) -> Device:
    # Each is slow to import, and needs nothing of the other's.
    if options.device == "cuda":
        gpus.require()
        from ekiden.backends.cuda.device import CudaDevice

        return CudaDevice(block_size, dtype, options.threads or 1)
    from ekiden.backends.cpu.device import CpuDevice

    return CpuDevice(block_size, dtype, options.threads or 1, options.quantization is not None)


def _scatter(
    results: list[list[R]], asked: Sequence[tuple[int, Q]], answer: Callable[[list[Q]], list[R]]
) -> None:
    """Ask the device everything at once, and give each answer to the chunk that asked."""
    for (index, _), result in zip(asked, answer([question for _, question in asked]), strict=True):
        results[index].append(result)


def _logit_rows(chunk: SequenceChunk) -> list[int]:
    wanted, last = chunk.prompt_logprobs, len(chunk.tokens) - 1
    rows = list(range(wanted.first_row, wanted.first_row + len(wanted.targets))) if wanted else []
    return (
        sorted({*rows, *range(last - chunk.sample.num_draft_tokens, last + 1)})
        if chunk.sample
        else rows
    )


def _target_at(chunk: SequenceChunk, row: int) -> tuple[int, int] | None:
    """The target and the number of alternatives, if this row has a prompt logprob."""
    if (wanted := chunk.prompt_logprobs) and 0 <= row - wanted.first_row < len(wanted.targets):
        return wanted.targets[row - wanted.first_row], wanted.top
    return None


def _sampling_at(
    chunk: SequenceChunk, row: int, sampled: Sequence[tuple[int, Logprob | None]]
) -> SamplingMetadata | None:
    """What to sample from this row: nothing in the prompt, or after a rejected draft token."""
    metadata = chunk.sample
    if metadata is None or row != len(chunk.tokens) - 1 - metadata.num_draft_tokens + len(sampled):
        return None
    if not sampled:
        return metadata
    if sampled[-1][0] != chunk.tokens[row]:
        return None
    return replace(metadata, output=(*metadata.output, *(token for token, _ in sampled)))


def _output(
    sampled: Sequence[tuple[int, Logprob | None]], prompt_logprobs: Sequence[Logprob]
) -> SequenceOutput:
    logprobs = tuple(logprob for _, logprob in sampled if logprob is not None)
    return SequenceOutput(tuple(token for token, _ in sampled), logprobs, tuple(prompt_logprobs))


def _model_len(limit: int | None, wanted: int | None) -> int:
    if wanted is not None and limit is not None and wanted > limit:
        raise EkidenError(
            f"--max-model-len is {wanted:,}, but the model supports at most {limit:,} tokens."
        )
    return wanted or limit or _DEFAULT_MODEL_LEN
