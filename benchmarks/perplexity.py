"""Compare int8's perplexity with the checkpoint's own: python benchmarks/perplexity.py [MODEL]"""

import argparse
import hashlib
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from ekiden.config.options import DEFAULT_MODEL, Options
from ekiden.engine.model_runner import Runner
from ekiden.kv_cache.layout import Kind
from ekiden.models.loader.hub import fetch
from ekiden.protocol.requests import Logprob
from ekiden.protocol.step import Score, Slice, Step, Table

WINDOW = 512  # tokens scored together, with no context from before


def score(folder: Path, options: Options, windows: list[list[int]]) -> list[Logprob]:
    runner = Runner(folder, options)
    layout = runner.layout
    blocks = [1 if g.kind is Kind.STATE else layout.blocks_for(WINDOW) for g in layout.groups]
    runner.allocate(blocks)
    tables = tuple(Table(0, tuple(range(count))) for count in blocks)
    slices = (Slice(tuple(w[:-1]), 0, tables, score=Score(0, tuple(w[1:]), 1)) for w in windows)
    return [each for piece in slices for each in runner.run(Step((piece,)))[0].scores]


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
        score(folder, Options(threads=2, quantization=kind), windows[: arguments.windows])
        for kind in (None, "int8")
    )
    before, after = (math.exp(-statistics.mean(s.value for s in run)) for run in (plain, rounded))
    same = statistics.mean(a.top[0][0] == b.top[0][0] for a, b in zip(plain, rounded, strict=True))
    print(f"{len(plain):,} tokens of text {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    print(f"perplexity {before:.3f}, and {after:.3f} with int8: {after / before - 1:+.2%}")
    print(f"the likeliest token is the same at {same:.1%} of positions")


if __name__ == "__main__":
    main()
