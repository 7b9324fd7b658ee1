"""Write a Llama of 1.07B random weights, with the default model's tokenizer, for timing only."""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ekiden.config.options import DEFAULT_MODEL
from ekiden.models.loader.hub import fetch

CONFIG = LlamaConfig(
    vocab_size=49152,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    LlamaForCausalLM(CONFIG).save_pretrained(folder)
    for path in fetch(DEFAULT_MODEL).glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)


if __name__ == "__main__":
    main()
