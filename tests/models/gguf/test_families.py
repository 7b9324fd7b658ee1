import dataclasses

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ekiden.models.model import Model
from tests.support import tiny_models
from tests.support.gguf_files import convert, small_llama
from tests.support.runner_harness import RunnerHarness, random_tokens

TOKENS = random_tokens(60)
SECOND = {family: shapes[1] for family, shapes in tiny_models.SHAPES.items()}
GEMMA = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 24}
DELTA_NET = {"linear_num_value_heads": 6}
# Only settings that a GGUF file can express.
CASES = [
    ("llama", SECOND["llama"]),
    ("mistral", {"sliding_window": None, "head_dim": 32}),
    ("qwen2", {}),
    ("qwen3", SECOND["qwen3"]),
    ("qwen3_moe", SECOND["qwen3_moe"] | {"mlp_only_layers": []}),
    ("gemma3_text", SECOND["gemma3_text"] | GEMMA),
    ("mamba", SECOND["mamba"]),
    ("mamba2", {"n_groups": 2}),
    ("granitemoehybrid", {}),
    ("granitemoehybrid", SECOND["granitemoehybrid"]),
    ("qwen3_5_text", DELTA_NET),
]
WITH_BLOCKS = [("granitemoehybrid", {}), ("qwen3_5_text", DELTA_NET)]


def logprobs(path):
    return np.array([each.value for each in RunnerHarness(path, threads=1).prompt_logprobs(TOKENS)])


def quantized_and_dequantized(folder, family, shape):
    file = convert(tiny_models.cached(family, **shape)).quantize(Type.Q8_0)
    floats = {n: gguf.dequantize(*t) if type(t) is tuple else t for n, t in file.tensors.items()}
    dequantized = dataclasses.replace(file, tensors=floats)
    return file.write(folder / "a.gguf"), dequantized.write(folder / "b.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "shape"), CASES)
def test_a_converted_model_gives_the_originals_logprobs(tmp_path, family, shape):
    folder = tiny_models.cached(family, **shape)
    path = convert(folder).write(tmp_path / "a.gguf")
    assert np.abs(logprobs(path) - logprobs(folder)).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("family", "shape"), WITH_BLOCKS)
def test_quantized_experts_and_reordered_heads_keep_their_values(tmp_path, family, shape):
    paths = quantized_and_dequantized(tmp_path, family, shape)
    for packed, plain in zip(*(Model(path).linears for path in paths), strict=True):
        for ours, theirs in zip(packed.parts, plain.parts, strict=True):
            assert np.array_equal(ours.floats(), theirs.floats()), packed.name
    assert 0 < np.median(np.abs(logprobs(paths[0]) - logprobs(paths[1]))) < 0.1


def test_layers_for_multi_token_prediction_are_left_out(tmp_path):
    file = small_llama(hidden=64)
    file.metadata |= {"{arch}.block_count": 2, "{arch}.nextn_predict_layers": 1}
    file.tensors["blk.1.nextn.enorm.weight"] = np.ones(64, np.float32)
    assert len(Model(file.write(tmp_path / "a.gguf")).decoder.layers) == 1
