"""The CPU sampler's cost for one token, in this thread's CPU time.

python benchmarks/sampling.py
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ekiden.backends.cpu import sampler
from ekiden.backends.interface import Array
from ekiden.protocol.forward_batch import SamplingMetadata
from ekiden.protocol.persistent_batch import sampler_prompt
from ekiden.protocol.requests import Sampling

CASES = {
    "greedy": Sampling(temperature=0),
    "temperature 0.7": Sampling(temperature=0.7),
    "top_p 0.9, temperature 0.7": Sampling(temperature=0.7, top_p=0.9),
    "top_p 0.95": Sampling(top_p=0.95),
    "top_p 0.8, top_k 20": Sampling(temperature=0.7, top_p=0.8, top_k=20),
    "greedy, repetition 1.1": Sampling(temperature=0, repetition_penalty=1.1),
    "top_p 0.95, repetition 1.1": Sampling(top_p=0.95, repetition_penalty=1.1),
}


def peaked(rng: np.random.Generator, size: int) -> Array:
    """Like a trained model's: a wide tail, and some dozens of tokens with most of the mass."""
    logits = rng.normal(0, 2.5, size)
    logits[rng.choice(size, 50, replace=False)] = 20 - 2 * np.log(np.arange(1, 51))
    return logits.astype(np.float32)


def flat(rng: np.random.Generator, size: int) -> Array:
    """Like an untrained model's: the top-p set is most of the vocabulary."""
    return rng.standard_normal(size, np.float32)


def median_ms(rows: Sequence[Array], metadata: SamplingMetadata) -> float:
    times = []
    for logits in rows:
        start = time.thread_time()
        sampler.sample(logits, metadata)
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab-size", type=int, default=152_000)
    parser.add_argument("--prompt-tokens", type=int, default=32_000)
    parser.add_argument("--output-tokens", type=int, default=500)
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    rng, size = np.random.default_rng(0), options.vocab_size
    prompt = tuple(rng.integers(size, size=options.prompt_tokens).tolist())
    output = rng.integers(size, size=options.output_tokens).tolist()
    kinds = [[make(rng, size) for _ in range(8)] * 10 for make in (peaked, flat)]
    times = defaultdict(list)
    for _ in range(options.turns):
        for name, sampling in CASES.items():
            metadata = SamplingMetadata(sampling, 0, sampler_prompt(prompt, sampling), output)
            times[name].append([median_ms(rows, metadata) for rows in kinds])
    print("ms for each token, in the best turn and in the median one")
    print(f"{'':30}{'peaked':>12}{'flat':>12}")
    for name, turns in times.items():
        cells = (f"{min(ms):7.2f} {statistics.median(ms):.2f}" for ms in zip(*turns, strict=True))
        print(f"{name:30}" + "".join(cells))


if __name__ == "__main__":
    main()
