"""Tiny checkpoints whose bytes never change, since a stored entry's key covers the weights.

data/models lists each one's config and tensor shapes. The values are small integers from SHAKE-256,
scaled by powers of two, so they depend on no library's version, rounding or random numbers.
"""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import tokenizers

DATA = Path(__file__).parent / "data"
MARKERS = ["<|end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
END = 256  # the id of the first marker. The ids before it are the bytes
VOCAB_SIZE = END + len(MARKERS)
TEMPLATE = (
    "{% if tools %}Write <tool_call> to use: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ (m.content or '').split('</think>')[-1] }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% if think %}<think>{% endif %}"
    "{% endif %}"
)


def build(family, folder):
    """Write a bfloat16 checkpoint with a tokenizer of single bytes, and return its folder."""
    model = json.loads((DATA / "models" / f"{family}.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model["config"]))
    (folder / "model.safetensors").write_bytes(_safetensors(model["tensors"]))
    _tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"eos_token": MARKERS[0], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _values(name, shape):
    noise = np.frombuffer(hashlib.shake_256(name.encode()).digest(math.prod(shape)), np.int8) / 128
    if name.endswith("A_log"):  # slow decay, so that the state still holds the prompt's start
        return noise - 4
    if name.endswith("bias"):
        return noise / 8
    if len(shape) == 1:
        return 1 + noise / 8
    return noise if "embed" in name or "conv" in name else noise / 4


def _safetensors(shapes):
    """NumPy has no bfloat16, so the library cannot write this file without PyTorch."""
    header, data = {}, b""
    for name, shape in shapes.items():
        bits = (_values(name, shape).astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(bits)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += bits
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def _tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: token for token, symbol in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS[:1])
    tokenizer.add_tokens(MARKERS[1:])
    return tokenizer
