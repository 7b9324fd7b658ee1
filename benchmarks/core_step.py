"""The core's own time for one decode step, as the batch, context, queue and pool grow."""

import random
import statistics
import time
from collections import deque

from ekiden.core.context import CoreConfig
from ekiden.core.engine_core import EngineCore
from ekiden.kv_cache.layout import Group, Kind, Layout
from ekiden.protocol.events import Received
from ekiden.protocol.forward_batch import SequenceOutput
from ekiden.protocol.messages import Submit
from ekiden.protocol.requests import Generate, Request, Sampling
from ekiden.protocol.scheduler_output import SchedulerOutput, StepDone
from ekiden.protocol.tickets import Fingerprint

STEPS = 64
RUNS = 7
# Batch, tokens of context (half prompt, half output), waiting requests, blocks.
CASES = [
    (64, 128, 100, 40960),
    (64, 8192, 100, 40960),
    (16, 128, 100, 4096),
    (16, 128, 1000, 4096),
    (16, 128, 100, 40960),
    (128, 128, 100, 4096),
]


def microseconds_per_step(batch: int, context: int, waiting: int, blocks: int) -> float:
    core = EngineCore(
        CoreConfig(
            boot="boot",
            address="here",
            cluster_key=b"key",
            endpoints={},
            fingerprint=Fingerprint("", "", 16, ""),
            layout=Layout((Group(Kind.FULL, 1),), 16, ""),
            pool_blocks=(blocks,),
            vocab_size=1000,
            max_model_len=16384,
            max_num_seqs=batch,
            max_num_batched_tokens=2**20,
            max_waiting=10**4,
            prefix_caching=True,
            lease_seconds=30,
            transfer_timeout_seconds=10,
        )
    )
    rng = random.Random(0)
    for number in range(batch + waiting):
        prompt, output = (tuple(rng.choices(range(1000), k=context // 2)) for _ in range(2))
        goal = Generate(Sampling(), max_tokens=context // 2 + 1000, output=output)
        core.handle(Received("client", Submit(Request(str(number), prompt, goal))), 0)
    outputs = (SequenceOutput((1,)),) * batch
    in_flight: deque[SchedulerOutput] = deque()

    def step() -> None:
        in_flight.extend(c for c in core.plan(0) if isinstance(c, SchedulerOutput))
        core.handle(StepDone(in_flight.popleft().id, outputs), 0)

    step()  # the prefill
    start = time.process_time()
    for _ in range(STEPS):
        step()
    return (time.process_time() - start) / STEPS * 1e6


def main() -> None:
    runs = [[microseconds_per_step(*case) for case in CASES] for _ in range(RUNS)]
    print("| Batch | Context | Waiting | Blocks | µs a step | µs a sequence |")
    print("|---|---|---|---|---|---|")
    for case, times in zip(CASES, zip(*runs, strict=True), strict=True):
        median, cells = statistics.median(times), " | ".join(f"{value:,}" for value in case)
        print(f"| {cells} | {median:.0f} | {median / case[0]:.1f} |")


if __name__ == "__main__":
    main()
