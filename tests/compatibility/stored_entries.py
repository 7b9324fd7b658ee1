"""The requests whose KV cache a release wrote to data/stores, for later ones to load."""

import hashlib
import math
import platform
from typing import NamedTuple

import numpy as np

from tests.compatibility import checkpoints
from tests.support.servers import Server
from tests.support.tiny_models import FAMILIES

PROMPT = list(range(40, 73))  # two blocks and a token
SAMPLING = {"max_tokens": 12, "temperature": 1, "seed": 7, "logprobs": 2, "ignore_eos": True}


class Case(NamedTuple):
    family: str
    flags: tuple[str, ...] = ()
    cache_salt: str = ""


_INT8 = ("--quantization", "int8")
CASES = {family: Case(family) for family in FAMILIES} | {
    "llama-int8": Case("llama", _INT8, "tenant é"),
    "llama-float32": Case("llama", ("--dtype", "float32")),
    "granitemoehybrid-int8": Case("granitemoehybrid", _INT8, "tenant é"),
}


def serve(case, model_folder, store_folder, env=None):
    flags = ("--kv-store", store_folder.as_uri(), "--kv-cache-memory-bytes", "4M", *case.flags)
    return Server(*flags, model=checkpoints.build(case.family, model_folder), env=env)


def answer(server, cache_salt):
    (choice,) = server.complete(PROMPT, cache_salt=cache_salt, **SAMPLING)["choices"]
    logprobs = choice["logprobs"]
    top = [value for alternatives in logprobs["top_logprobs"] for value in alternatives.values()]
    return {"tokens": choice["token_ids"], "logprobs": logprobs["token_logprobs"] + top}


def host_arithmetic():
    """A digest of how this host rounds the functions that Ekiden takes from NumPy and libm."""
    digest = hashlib.sha256(platform.machine().encode())
    for dtype in (np.float32, np.float64):
        x = np.arange(1, 4096, dtype=dtype) / 128
        for values in (np.exp(-x), np.log(x), np.sin(x), np.cos(x), 10 ** (x / 8)):
            digest.update(values.tobytes())
    digest.update(repr([(math.exp(-value), math.log(value)) for value in x.tolist()]).encode())
    return digest.hexdigest()[:16]
