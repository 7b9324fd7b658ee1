"""Compare int8's perplexity with the checkpoint's own: python benchmarks/perplexity.py [MODEL]"""

import argparse
import hashlib
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from ekiden.config.options import DEFAULT_MODEL, Options, make_options
from ekiden.engine.model_runner import ModelRunner
from ekiden.kv_cache.layout import Kind
from ekiden.models.loader.hub import fetch
from ekiden.protocol.forward_batch import BlockTable, ForwardBatch, PromptLogprobs, SequenceChunk
from ekiden.protocol.requests import Logprob

WINDOW = 512  # tokens scored together, with no context from before


def prompt_logprobs(folder: Path, options: Options, windows: list[list[int]]) -> list[Logprob]:
    runner = ModelRunner(folder, options.model, options.cache.block_size)
    layout = runner.spec.layout
    blocks = [1 if g.kind is Kind.STATE else layout.blocks_for(WINDOW) for g in layout.groups]
    runner.allocate(blocks)
    tables = tuple(BlockTable(0, tuple(range(count))) for count in blocks)
    chunks = (
        SequenceChunk(tuple(w[:-1]), 0, tables, prompt_logprobs=PromptLogprobs(0, tuple(w[1:]), 1))
        for w in windows
    )
    return [
        each for chunk in chunks for each in runner.run(ForwardBatch((chunk,)))[0].prompt_logprobs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, help="default: the language reference in pydoc")
    parser.add_argument("--windows", type=int, default=16, help="spread evenly over the text")
    arguments = parser.parse_args()
    folder = fetch(arguments.model)
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    step = max(len(tokens) // arguments.windows, WINDOW + 1)
    windows = [tokens[at : at + WINDOW + 1] for at in range(0, len(tokens) - WINDOW, step)]
    if not windows:
        parser.error(f"the text needs more than {WINDOW} tokens")

    plain, rounded = (
        prompt_logprobs(
            folder, make_options(threads=2, quantization=kind), windows[: arguments.windows]
        )
        for kind in (None, "int8")
    )
    before, after = (math.exp(-statistics.mean(s.value for s in run)) for run in (plain, rounded))
    same = statistics.mean(a.top[0][0] == b.top[0][0] for a, b in zip(plain, rounded, strict=True))
    print(f"{len(plain):,} tokens of text {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    print(f"perplexity {before:.3f}, and {after:.3f} with int8: {after / before - 1:+.2%}")
    print(f"the likeliest token is the same at {same:.1%} of positions")


if __name__ == "__main__":
    main()
