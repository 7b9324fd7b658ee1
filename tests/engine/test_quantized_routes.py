"""Promise 1 with quantized weights: preemption, the prefix cache and hand-offs change no bit."""

import gguf
import pytest
from gguf import GGMLQuantizationType as Type

from tests.engine.test_exactness import check_every_route
from tests.support import tiny_models
from tests.support.disk_cache import weights_cache  # noqa: F401
from tests.support.gguf_files import convert
from tests.support.quantized_checkpoints import Fp8, Gptq, quantize_model
from tests.support.runner_harness import model_spec

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("weights_cache")]

LENGTHS = (1, 16, 17, 120)


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_a_gguf_file_of_mixed_types(tmp_path, family):
    file = convert(tiny_models.cached(family))
    floats = dict(file.tensors)
    file.quantize(Type.Q4_0)
    for name, values in floats.items():
        if "attn_v" in name:
            file.tensors[name] = gguf.quantize(values, Type.Q8_0), Type.Q8_0
        elif "ffn_up" in name:
            file.tensors[name] = values.astype("float16")
    check_every_route(file.write(tmp_path / "a.gguf"), LENGTHS)


@pytest.mark.parametrize("format", [Gptq(4, 32, act_order=True), Fp8()], ids=repr)
def test_quantized_safetensors(tmp_path, format):
    quantized, _ = quantize_model(tiny_models.cached("llama"), tmp_path, format)
    assert model_spec(quantized).fingerprint.dtype.endswith("+quantized")
    check_every_route(quantized, LENGTHS)


def test_int4():
    check_every_route(tiny_models.cached("qwen3_moe"), LENGTHS, quantization="int4")
