"""Request traces: when each request arrives, how long it is, and which prefixes it shares."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ekiden.bench.trace_columns import MAX_TOKENS
from ekiden.bench.trace_files import read_rows
from ekiden.errors import EkidenError

MOONCAKE_BLOCK_TOKENS = 512
_MAX_TOKEN_ID = 2**18  # bounds the table of ids in `make_prompts`


@dataclass(frozen=True, slots=True)
class TraceRequest:
    at: float  # seconds from the first request
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()  # one for each block of the prompt; equal ids are equal tokens
    block_tokens: float = MOONCAKE_BLOCK_TOKENS  # may have a fraction once lengths are scaled


def read_trace(path: str | Path) -> list[TraceRequest]:
    """Read Azure's CSV or Mooncake's JSON Lines, and sort it by time."""
    rows = sorted(read_rows(Path(path)), key=lambda row: row[0])
    start = rows[0][0]
    return [
        TraceRequest((microseconds - start) / 1e6, prompt_tokens, output_tokens, hash_ids)
        for microseconds, prompt_tokens, output_tokens, hash_ids in rows
    ]


def slice_trace(
    requests: Sequence[TraceRequest], skip: int = 0, count: int | None = None
) -> list[TraceRequest]:
    """At most `count` requests after the first `skip`, with times from the first that is kept."""
    kept = requests[skip:][:count]
    return [replace(request, at=request.at - kept[0].at) for request in kept]


def scale_time(requests: Sequence[TraceRequest], factor: float) -> list[TraceRequest]:
    return [replace(request, at=request.at * factor) for request in requests]


def scale_lengths(requests: Sequence[TraceRequest], factor: float) -> list[TraceRequest]:
    """Prompts, answers and shared prefixes all scale. No length falls below 1."""
    scaled = [
        replace(
            request,
            prompt_tokens=max(1, round(request.prompt_tokens * factor)),
            output_tokens=max(1, round(request.output_tokens * factor)),
            block_tokens=request.block_tokens * factor,
        )
        for request in requests
    ]
    if any(max(request.prompt_tokens, request.output_tokens) > MAX_TOKENS for request in scaled):
        raise EkidenError(
            f"A length scale of {factor:g} passes the limit of {MAX_TOKENS:,} tokens."
        )
    return scaled


def mean_rate(requests: Sequence[TraceRequest]) -> float:
    """Requests a second: one over the mean gap. It is infinite if all arrive at once."""
    seconds = requests[-1].at - requests[0].at
    return (len(requests) - 1) / seconds if seconds else float("inf")


def with_rate(requests: Sequence[TraceRequest], per_second: float) -> list[TraceRequest]:
    """Stretch time evenly to this mean rate, which keeps the bursts."""
    if len(requests) < 2 or per_second == float("inf"):
        return scale_time(requests, 0)
    if requests[0].at == requests[-1].at:
        raise EkidenError(
            f"These {len(requests):,} requests all arrive at once, so they cannot be stretched "
            f"to {per_second:g} a second. Take more of the trace."
        )
    return scale_time(requests, mean_rate(requests) / per_second)


def make_prompts(
    requests: Iterable[TraceRequest], vocab_size: int, seed: int
) -> Iterator[tuple[int, ...]]:
    """Random token ids, which are equal where `hash_ids` are and independent everywhere else.

    A token is a hash of its position and its block's key, so no block has to be remembered.
    """
    # Low ids are often special. The table lets all prompts share one int object for each id.
    lowest = min(1000, vocab_size // 4)
    token_ids = np.arange(lowest, min(vocab_size, _MAX_TOKEN_ID)).astype(object)
    shared_salt, own_salt = np.frombuffer(hashlib.sha256(b"%d" % seed).digest()[:16], "<u8")
    for number, request in enumerate(requests):
        length = request.prompt_tokens
        # What no hash id covers is one last block, keyed by the request's place in the trace.
        keys = np.array([*request.hash_ids, number], np.uint64)
        keys[:-1] ^= shared_salt
        keys[-1] ^= own_salt
        edges = np.rint(np.arange(len(keys) + 1) * request.block_tokens).clip(max=length)
        edges[-1] = length
        states = np.repeat(_mix(keys), np.diff(edges).astype(np.intp))
        states += np.arange(length, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        choices = (_mix(states) >> np.uint64(32)) * np.uint64(len(token_ids)) >> np.uint64(32)
        yield tuple(token_ids[choices.astype(np.intp)].tolist())


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
