"""Write this folder's files with each format's own library, which the tests do not need.

Each holds one module, `m`. Its metadata has the quantization_config, and a digest of the float32
weights as the same library unpacks them. Made with autoawq 0.2.7, auto-gptq 0.7.1,
compressed-tensors 0.21.0 and transformers 5.27.1:

    pip install --no-deps --target FOLDER autoawq auto-gptq compressed-tensors accelerate loguru
    PYTHONPATH=FOLDER python tests/models/data/quantized/make.py
"""

import hashlib
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

OUTPUTS, INPUTS = 32, 256


def save(name, config, tensors, weights):
    digest = hashlib.sha256((weights.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()
    facts = {"config": config, "shape": list(weights.shape), "digest": digest}
    tensors = {f"m.{key}": value.contiguous() for key, value in tensors.items()}
    save_file(
        tensors, Path(__file__).with_name(f"{name}.safetensors"), {"facts": json.dumps(facts)}
    )


def skip_initializers(*packages):
    """These packages import model code that no longer matches transformers."""
    for name in packages:
        root = importlib.util.find_spec(name).submodule_search_locations
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__, sys.modules[name].__spec__ = root, None


def on_a_grid(bits, groups):
    """A layer whose weights are exactly representable, its scales and its zero points."""
    scales = (torch.rand(OUTPUTS, int(groups.max()) + 1) / 50 + 0.01).half().float()
    zeros = torch.randint(1, 2**bits, scales.shape).float()
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    codes = torch.randint(2**bits, (OUTPUTS, INPUTS))
    layer.weight.data = scales[:, groups] * (codes - zeros[:, groups])
    return layer, scales, zeros


def awq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros = on_a_grid(4, torch.arange(INPUTS) // 64)
    packed = WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T)
    weights = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64).T
    assert torch.equal(weights, layer.weight)
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    save("awq", config, packed.state_dict(), weights)


def gptq(bits, group_size, act_order):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    inputs = torch.randperm(INPUTS) if act_order else torch.arange(INPUTS)
    groups = inputs // (INPUTS if group_size == -1 else group_size)
    layer, scales, zeros = on_a_grid(bits, groups)
    packed = QuantLinear(bits, group_size, INPUTS, OUTPUTS, False, weight_dtype=torch.float32)
    packed.autogptq_cuda_available = False
    packed.pack(layer, scales, zeros, groups.int())
    weights = packed(torch.eye(INPUTS)).T
    assert torch.equal(weights, layer.weight)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False}
    tensors = packed.state_dict() | {"scales": packed.scales.half()}
    save(f"gptq-{bits}", config | {"desc_act": act_order}, tensors, weights)


def compressed(name, format, **settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    args = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    shape = {"tensor": (1,), "channel": (OUTPUTS, 1), "block": (OUTPUTS // 16, INPUTS // 128)}
    shape = shape.get(args.strategy) or (OUTPUTS, INPUTS // args.group_size)
    scales = ((torch.rand(shape) + 1) * 2.0 ** (1 - args.num_bits)).bfloat16().float()
    if format.startswith("mxfp4"):
        scales = 2.0 ** torch.randint(-3, 1, shape)
    state = {"weight": torch.randn(OUTPUTS, INPUTS), "weight_scale": scales}
    if not args.symmetric:
        half = 2 ** (args.num_bits - 1)
        state["weight_zero_point"] = torch.randint(-half, half, shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    weights = compressor.decompress(tensors, scheme)["weight"]
    if tensors["weight_scale"].is_floating_point():
        tensors["weight_scale"] = tensors["weight_scale"].bfloat16()
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    save(f"compressed-{name}", config, tensors, weights)


def fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = (torch.randn(OUTPUTS, INPUTS) * 10.0 ** torch.randint(-3, 3, (INPUTS,))).clamp(
        -448, 448
    )
    codes, scales = codes.to(torch.float8_e4m3fn), torch.rand(OUTPUTS // 8, INPUTS // 128)
    weights = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    config = {"quant_method": "fp8", "weight_block_size": [8, 128]}
    save("fp8", config, {"weight": codes, "weight_scale_inv": scales}, weights)


def mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 8, INPUTS // 32, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, blocks.shape[:-1], dtype=torch.uint8)
    weights = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    tensors = {"weight_blocks": blocks, "weight_scales": scales}
    save("mxfp4", {"quant_method": "mxfp4"}, tensors, weights)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    skip_initializers("awq", "awq.modules", "awq.modules.linear", "awq.utils")
    skip_initializers("auto_gptq", "auto_gptq.nn_modules")
    awq()
    gptq(4, 32, act_order=True)
    gptq(8, -1, act_order=False)
    grouped = {"strategy": "group", "group_size": 128}
    compressed("w4a16", "pack-quantized", num_bits=4, **grouped)
    compressed("w4a16-asym", "pack-quantized", num_bits=4, symmetric=False, **grouped)
    compressed("w8a16-asym", "pack-quantized", num_bits=8, symmetric=False, strategy="channel")
    compressed("w4a8", "int-quantized", num_bits=4, **grouped)
    compressed("w8a8", "int-quantized", num_bits=8, strategy="channel")
    compressed("w8a8-asym", "int-quantized", num_bits=8, symmetric=False, strategy="tensor")
    floats = {"num_bits": 8, "type": "float"}
    compressed("fp8-tensor", "float-quantized", strategy="tensor", **floats)
    compressed(
        "fp8-block", "float-quantized", strategy="block", block_structure=[16, 128], **floats
    )
    fp4 = {"num_bits": 4, "type": "float", "scale_dtype": torch.uint8}
    compressed("mxfp4", "mxfp4-pack-quantized", strategy="group", group_size=32, **fp4)
    fp8()
    mxfp4()
