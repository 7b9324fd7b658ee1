"""Time the runner alone, with no scheduler or HTTP: python benchmarks/steps.py [MODEL]"""

import argparse
import random
import statistics
import time
from pathlib import Path

from ekiden.config.options import DEFAULT_MODEL, make_options
from ekiden.engine.model_runner import ModelRunner
from ekiden.engine.timed_runner import TimedRunner
from ekiden.kv_cache.layout import Kind
from ekiden.models.loader.hub import fetch
from ekiden.protocol.forward_batch import BlockTable, ForwardBatch, SamplingMetadata, SequenceChunk
from ekiden.protocol.requests import Sampling

GREEDY = SamplingMetadata(Sampling(temperature=0), 0, (), ())
SEQUENCES = 16
LONGEST = 4224


class Timer:
    def __init__(
        self,
        folder: Path,
        threads: int,
        device: str = "cpu",
        longest: int = LONGEST,
        quantization: str | None = None,
    ) -> None:
        options = make_options(threads=threads, device=device, quantization=quantization)
        self.runner = ModelRunner(folder, options.model, options.cache.block_size)
        layout = self.runner.spec.layout
        self.blocks = [
            1 if g.kind is Kind.STATE else layout.blocks_for(longest) for g in layout.groups
        ]
        self.runner.allocate([count * SEQUENCES for count in self.blocks])
        TimedRunner(self.runner, None)  # warms it up

    def step(self, sequences: int, start: int, tokens: int) -> float:
        """Return the seconds that one step takes."""
        chunks = []
        for index in range(sequences):
            tables = tuple(
                BlockTable(0, tuple(range(index * n, (index + 1) * n))) for n in self.blocks
            )
            ids = tuple(random.choices(range(self.runner.spec.vocab_size), k=tokens))
            chunks.append(SequenceChunk(ids, start, tables, GREEDY))
        began = time.perf_counter()
        self.runner.run(ForwardBatch(tuple(chunks)))
        return time.perf_counter() - began

    def prefill(self, tokens: int) -> float:
        return tokens / self.step(1, 0, tokens)

    def decode(self, sequences: int, start: int, steps: int) -> float:
        return sequences * steps / sum(self.step(sequences, start + i, 1) for i in range(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    timer = Timer(fetch(arguments.model), arguments.threads)
    timer.step(SEQUENCES, 0, 64)
    workloads = {
        "prefill, 4,096 tokens": lambda: timer.prefill(4096),
        "decode at 4,096": lambda: timer.decode(1, 4096, 16),
        "prefill, 512 tokens": lambda: timer.prefill(512),
        "decode": lambda: timer.decode(1, 64, 32),
        "decode, 4 at once": lambda: timer.decode(4, 64, 16),
        "decode, 16 at once": lambda: timer.decode(16, 64, 8),
    }
    for name, workload in workloads.items():
        rates = [workload() for _ in range(arguments.turns)]
        print(f"{name:22} median {statistics.median(rates):5.0f}, best {max(rates):5.0f} tokens/s")


if __name__ == "__main__":
    main()
