"""The GPU widens quantized weights as it loads them."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.backends.cuda.test_models import folder
from tests.support.gguf_files import convert
from tests.support.quantized_checkpoints import Gptq, quantize_model
from tests.support.runner_harness import RunnerHarness, random_tokens

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("weights_cache")]


def logprobs(path, device):
    harness = RunnerHarness(path, tokens=32, device=device, threads=1)
    return np.array([each.value for each in harness.prompt_logprobs(random_tokens(9))])


def test_act_order_gives_the_logprobs_of_its_unpacked_weights(tmp_path):
    quantized, plain = quantize_model(folder("llama"), tmp_path, Gptq(4, 32, act_order=True))
    assert np.abs(logprobs(quantized, "cuda") - logprobs(plain, "cpu")).max() < 1e-3


def test_gemma_from_a_gguf_file_has_room_for_its_large_activations(tmp_path):
    file = convert(folder("gemma3_text")).quantize(Type.Q8_0)
    file.metadata["{arch}.attention.sliding_window_pattern"] = 2
    file.tensors["blk.0.post_ffw_norm.weight"][:] = 1e5  # beyond float16, as in the real models
    path = file.write(tmp_path / "a.gguf")
    assert np.abs(logprobs(path, "cuda") - logprobs(path, "cpu")).max() < 0.5
