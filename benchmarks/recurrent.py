"""Ekiden's runner against transformers, in turns, on recurrent models of about 130M parameters.

    python -m benchmarks.recurrent [--llama-cpp SOURCE --llama-bench PROGRAM]

The weights are random, and stored as bfloat16. transformers runs in float32 unless told
otherwise, since bfloat16 is much slower on a processor without instructions for it.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.steps import Timer
from tests.support import tiny_models

PROMPT, CONTEXT, STEPS = 512, 32, 16
_SHARED = {"hidden_size": 768, "tie_word_embeddings": True, "dtype": "bfloat16"}
MODELS = {
    "mamba2": {
        **_SHARED,
        "num_hidden_layers": 24,
        "num_heads": 24,
        "head_dim": 64,
        "state_size": 128,
        "chunk_size": 64,
    },
    "granitemoehybrid": {
        **_SHARED,
        "num_hidden_layers": 10,
        "layer_types": ["linear_attention"] * 5 + ["full_attention"] + ["linear_attention"] * 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 24,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_chunk_size": 64,
        "num_local_experts": 8,
        "intermediate_size": 256,
        "shared_intermediate_size": 512,
    },
}

Rates = tuple[float, float]  # tokens a second, in prefill and in decode


def time_ekiden(timer: Timer) -> Rates:
    return timer.prefill(PROMPT), timer.decode(1, CONTEXT, STEPS)


@torch.inference_mode()
def time_transformers(model: torch.nn.Module) -> Rates:
    def generate(prompt: int, count: int) -> list[float]:
        """Return when each token came, counted from the call."""
        times, began = [], time.perf_counter()

        def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter() - began)
            return scores

        tokens = torch.randint(3, 49152, (1, prompt))
        model.generate(tokens, max_new_tokens=count, min_new_tokens=count, logits_processor=[note])
        return times

    decode = generate(CONTEXT, STEPS + 1)
    return PROMPT / generate(PROMPT, 1)[0], STEPS / (decode[-1] - decode[0])


def time_llama_cpp(program: Path, gguf: Path, threads: int) -> Rates:
    options = f"-t {threads} -p {PROMPT} -n {STEPS} -r 1 -o json".split()
    output = subprocess.run([program, "-m", gguf, *options], capture_output=True, check=True)
    prefill, decode = json.loads(output.stdout)
    return prefill["avg_ts"], decode["avg_ts"]


def convert(source: Path, python: str, folder: Path, gguf: Path) -> bool:
    copy = shutil.copytree(folder, gguf.with_name("checkpoint"))
    config = (copy / "config.json").read_text()  # the converter knows only the published names
    config = config.replace("linear_attention", "mamba").replace("full_attention", "attention")
    (copy / "config.json").write_text(config)
    command = [python, source / "convert_hf_to_gguf.py", copy, "--outtype", "f16"]
    result = subprocess.run([*command, "--outfile", gguf], capture_output=True, text=True)
    if result.returncode:
        print("llama.cpp cannot convert it:", result.stderr.strip().splitlines()[-1])
    return result.returncode == 0


def compare(family: str, arguments: argparse.Namespace, gguf: Path) -> None:
    folder = tiny_models.cached(family, **MODELS[family])
    timer = Timer(folder, arguments.threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=arguments.transformers_dtype)
    print(f"{family}, {model.num_parameters() / 1e6:.0f}M parameters")
    peers = {
        "Ekiden": lambda: time_ekiden(timer),
        "transformers": lambda: time_transformers(model),
    }
    if arguments.llama_cpp and convert(arguments.llama_cpp, arguments.python, folder, gguf):
        peers["llama.cpp, F16"] = lambda: time_llama_cpp(
            arguments.llama_bench, gguf, arguments.threads
        )
    turns = [[peer() for peer in peers.values()] for _ in range(arguments.turns)]
    medians = [
        [statistics.median(rates) for rates in zip(*own, strict=True)]
        for own in zip(*turns, strict=True)
    ]
    for name, (prefill, decode) in zip(peers, medians, strict=True):
        print(f"  {name:24} prefill {prefill:5.0f}  decode {decode:5.1f} tokens/s")
    prefill, decode = (medians[0][i] / medians[1][i] for i in range(2))
    print(f"  {'Ekiden / transformers':24} prefill {prefill:4.1f}x  decode {decode:4.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=MODELS, help="default: each")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--transformers-dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--llama-cpp", type=Path, help="its source folder, for the converter")
    parser.add_argument("--llama-bench", type=Path, default="llama-bench")
    parser.add_argument("--python", default=sys.executable, help="runs the converter")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for family in [arguments.family] if arguments.family else MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(family, arguments, Path(scratch) / "model.gguf")


if __name__ == "__main__":
    main()
