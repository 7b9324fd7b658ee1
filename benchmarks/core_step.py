"""The core's own time for one decode step, as the batch, the queue and the pool grow."""

import random
import statistics
import time

from ekiden.core.context import CoreConfig
from ekiden.core.engine_core import EngineCore
from ekiden.kv_cache.layout import Group, Kind, Layout
from ekiden.protocol.events import Received, StepDone
from ekiden.protocol.forward_batch import ForwardBatch, SequenceOutput
from ekiden.protocol.messages import Submit
from ekiden.protocol.requests import Generate, Request, Sampling
from ekiden.protocol.tickets import Fingerprint

PROMPT_TOKENS = 128
STEPS = 200
TURNS = 5
CASES = [(16, 100, 4096), (16, 1000, 4096), (16, 100, 40960), (64, 100, 4096), (128, 100, 4096)]


def microseconds_per_step(batch: int, waiting: int, blocks: int) -> float:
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
            max_model_len=4096,
            max_num_seqs=batch,
            max_num_batched_tokens=2**16,
            max_waiting=10**4,
            prefix_caching=True,
            lease_seconds=30,
            transfer_timeout_seconds=10,
        )
    )
    rng = random.Random(0)
    for number in range(batch + waiting):
        prompt = tuple(rng.choices(range(1000), k=PROMPT_TOKENS))
        request = Request(str(number), prompt, Generate(Sampling(), max_tokens=1000))
        core.handle(Received("client", Submit(request)), 0)
    core.plan(0)
    done = StepDone((SequenceOutput((1,)),) * batch)
    start = time.perf_counter()
    for _ in range(STEPS):
        core.handle(done, 0)
        assert isinstance(core.plan(0)[-1], ForwardBatch)
    return (time.perf_counter() - start) / STEPS * 1e6


def main() -> None:
    turns = [[microseconds_per_step(*case) for case in CASES] for _ in range(TURNS)]
    print("| Batch | Waiting | Blocks | µs a step | µs a sequence |\n|---|---|---|---|---|")
    for (batch, waiting, blocks), times in zip(CASES, zip(*turns, strict=True), strict=True):
        median = statistics.median(times)
        print(f"| {batch} | {waiting:,} | {blocks:,} | {median:.0f} | {median / batch:.1f} |")


if __name__ == "__main__":
    main()
