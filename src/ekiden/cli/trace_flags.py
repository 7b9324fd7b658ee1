"""The flags that choose a trace, shape it, and set its latency targets."""

import argparse
from typing import TYPE_CHECKING, Annotated

from msgspec import Struct

from ekiden.config.flags import flag, flags_of, meta, read_flags
from ekiden.errors import EkidenError

if TYPE_CHECKING:
    from ekiden.bench.traces import TraceRequest

MAX_PROMPTS = 100_000
MIN_RATE = 0.001
DEFAULT_TARGETS = {"ttft": 3.0, "gap": 0.15}  # seconds


class TraceFlags(Struct, frozen=True):
    skip_prompts: Annotated[int, meta("N", "leave out the trace's first N requests", 0, 10**9)] = 0
    num_prompts: Annotated[
        int | None,
        meta("N", "requests in a run (default: the file's, or 50 random ones)", 1, MAX_PROMPTS),
    ] = None
    time_scale: Annotated[
        float | None, meta("X", "multiply the trace's times: 2 is half the rate", 1e-6, 10**6)
    ] = None
    length_scale: Annotated[
        float | None, meta("X", "multiply the trace's prompt and answer lengths", 1e-6, 1000)
    ] = None
    target_ttft_ms: Annotated[
        float | None, meta("MS", "longest wait for a first token (traces: 3000)", 0.001, 10**9)
    ] = None
    target_itl_ms: Annotated[
        float | None, meta("MS", "longest gap between later tokens (traces: 150)", 0.001, 10**9)
    ] = None


def add_trace_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--trace", metavar="FILE", help="an Azure CSV or Mooncake JSON Lines trace")
    parser.add_argument(
        "--request-rate",
        action="extend",
        nargs="+",
        type=float,
        metavar="R",
        help="mean arrivals a second, with a run for each (default: the trace's, or all at once)",
    )
    for declared in flags_of(TraceFlags).values():
        declared.add_to(parser)


def check_trace_flags(arguments: argparse.Namespace) -> TraceFlags:
    flags = read_flags(TraceFlags, vars(arguments))
    for rate in arguments.request_rate or ():
        if not rate >= MIN_RATE:
            raise EkidenError(f"--request-rate is {rate:g}, but must be at least {MIN_RATE}.")
    for name in ("skip_prompts", "time_scale", "length_scale"):
        if arguments.trace is None and getattr(arguments, name) is not None:
            raise EkidenError(f"{flag(name)} shapes a trace: drop it, or give --trace.")
    if flags.time_scale and arguments.request_rate:
        raise EkidenError("--time-scale and --request-rate both set the pace. Give one of them.")
    return flags


def load_trace(arguments: argparse.Namespace) -> list["TraceRequest"]:
    """The trace, sliced and scaled, at the lowest --request-rate. `with_rate` gives the others."""
    from ekiden.bench import traces  # late, as `ekiden --help` should not wait for numpy

    flags = check_trace_flags(arguments)
    if not arguments.trace:
        raise EkidenError("Give a trace with --trace FILE.")
    whole = traces.read_trace(arguments.trace)
    if flags.skip_prompts >= len(whole):
        raise EkidenError(
            f"--skip-prompts is {flags.skip_prompts:,}, but {arguments.trace} "
            f"has only {len(whole):,} requests."
        )
    if not flags.num_prompts and len(whole) - flags.skip_prompts > MAX_PROMPTS:
        raise EkidenError(
            f"{arguments.trace} has {len(whole):,} requests, but a run takes at most "
            f"{MAX_PROMPTS:,}. Choose some with --num-prompts."
        )
    requests = traces.slice_trace(whole, flags.skip_prompts, flags.num_prompts)
    requests = traces.scale_lengths(requests, flags.length_scale or 1)
    if arguments.request_rate:
        return traces.with_rate(requests, min(arguments.request_rate))
    return traces.scale_time(requests, flags.time_scale or 1)


def given_targets(arguments: argparse.Namespace) -> dict[str, float]:
    """The targets that have a flag, in seconds, under the keys of DEFAULT_TARGETS."""
    flags = read_flags(TraceFlags, vars(arguments))
    given = {"ttft": flags.target_ttft_ms, "gap": flags.target_itl_ms}
    return {name: milliseconds / 1000 for name, milliseconds in given.items() if milliseconds}
