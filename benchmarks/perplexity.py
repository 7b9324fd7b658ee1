"""The perplexity of models on one text, scored as llama-perplexity scores it.

python -m benchmarks.perplexity MODEL --quantization none int8 int4
python -m benchmarks.perplexity q4_k_m.gguf q4_0.gguf --llama-perplexity path/to/llama-perplexity

The text is cut into windows of 512 tokens, and the second half of each is scored.
"""

import argparse
import hashlib
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from ekiden.cluster.resources import usable_cores
from ekiden.config.options import DEFAULT_MODEL, make_options
from ekiden.engine.model_runner import ModelRunner
from ekiden.frontend.tokenizer import Tokenizer
from ekiden.kv_cache.layout import Kind
from ekiden.models.loader.files import text_folder
from ekiden.models.loader.hub import fetch
from ekiden.protocol.forward_batch import BlockTable, ForwardBatch, PromptLogprobs, SequenceChunk

WINDOW = 512
FIRST_SCORED = WINDOW // 2


def ours(model: Path, quantization: str | None, text: str, windows: int) -> float:
    with text_folder(model) as folder:
        tokens = Tokenizer(folder).encode(text)
    if len(tokens) < windows * WINDOW:
        raise SystemExit(f"The text has only {len(tokens):,} tokens.")
    options = make_options(threads=usable_cores(), quantization=quantization)
    runner = ModelRunner(model, options.model, options.cache.block_size)
    layout = runner.spec.layout
    blocks = [1 if g.kind is Kind.STATE else layout.blocks_for(WINDOW) for g in layout.groups]
    runner.allocate(blocks)
    tables = tuple(BlockTable(0, tuple(range(count))) for count in blocks)
    values = []
    for start in range(0, windows * WINDOW, WINDOW):
        window = tuple(tokens[start : start + WINDOW])
        wanted = PromptLogprobs(FIRST_SCORED, window[FIRST_SCORED + 1 :], 0)
        chunk = SequenceChunk(window[:-1], 0, tables, prompt_logprobs=wanted)
        values += [each.value for each in runner.run(ForwardBatch((chunk,)))[0].prompt_logprobs]
    return math.exp(-statistics.mean(values))


def theirs(program: str, model: Path, text: str, windows: int) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        flags = {"-m": model, "-f": file.name, "-c": WINDOW, "--chunks": windows}
        words = [str(word) for pair in flags.items() for word in pair]
        command = [program, "--offline", "--no-escape", "-t", str(usable_cores()), *words]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="*", default=[DEFAULT_MODEL])
    parser.add_argument("--quantization", nargs="+", default=["none"])
    parser.add_argument("--llama-perplexity", metavar="PROGRAM", help="to score GGUF files too")
    parser.add_argument("--text", type=Path, help="default: the language reference in pydoc")
    parser.add_argument("--windows", type=int, default=16)
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    digest, windows = hashlib.sha256(text.encode()).hexdigest()[:12], arguments.windows
    print(f"{windows} windows of text {digest}")
    for name in arguments.model:
        for kind in arguments.quantization:
            found = ours(fetch(name), None if kind == "none" else kind, text, windows)
            line = f"{name}, quantization {kind}: {found:.4f}"
            if arguments.llama_perplexity:
                peer = theirs(arguments.llama_perplexity, fetch(name), text, windows)
                line += f", llama.cpp {peer:.4f}, {found / peer - 1:+.2%}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
