"""The kernels compile for processors that the tests may never run on, and agree with them."""

import platform
import re
import subprocess
import sys

import pytest
from llvmlite import binding

from ekiden.backends.cpu.kernels.compiler import compile_kernel
from ekiden.backends.quantized import MXFP4
from tests.support import other_processor

pytestmark = pytest.mark.slow

ELF_MACHINE_AARCH64 = 183

# Between them, these use every primitive.
KERNELS = [
    ("matmul.matmul", "bfloat16"),
    ("int8.matmul", "int8"),
    ("int8.quantize_rows", "float32"),
    ("fp8.matmul", "float8"),
    ("quantized.quantize_rows", "float32"),
    ("attention.write_kv", "float16"),
    ("recurrent.causal_conv1d", "float32"),
    ("rowwise.rms_norm", "float32"),
    ("thread_pool.run_main", "float32"),
    ("top_p.histogram", "float32"),
]


@pytest.mark.parametrize(("kernel", "format"), KERNELS)
def test_kernels_compile_for_arm(kernel, format):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(jit=True)
    code = compile_kernel(kernel, format, "entry", machine)
    assert int.from_bytes(code[18:20], "little") == ELF_MACHINE_AARCH64
    assert b"__extendhfsf2" not in code  # 16-bit floats need no help from a library
    assert b"__truncsfhf2" not in code


@pytest.mark.parametrize(("kernel", "format"), KERNELS[:2])
def test_products_use_512_bit_arithmetic_under_avx512(kernel, format):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("x86_64-linux-gnu")
    machine = target.create_target_machine("znver4", jit=True)
    machine.emit_object = lambda module: machine.emit_assembly(module).encode()
    assembly = compile_kernel(kernel, format, "entry", machine).decode()
    multiply_add = r"vfmadd\w+" if format == "bfloat16" else r"(vpmaddwd|vpdpwssd)"
    assert re.search(rf"{multiply_add}\s.*%zmm", assembly)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for an old x86")
def test_another_vector_width_and_tile_shape_give_the_same_bits():
    theirs = subprocess.check_output([sys.executable, "-m", other_processor.__name__], text=True)
    assert theirs.split() == other_processor.digests()


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        ("aarch64-linux-gnu", "+dotprod", r"sdot\s"),
        ("x86_64-linux-gnu", "+avx2,+fma,+f16c", r"vpmaddubsw\s.*%ymm"),
        ("x86_64-linux-gnu", "+avx2,+fma,+f16c,+avxvnni", r"vpdpbusd\s.*%ymm"),
        ("x86_64-linux-gnu", "+avx512bw,+avx512vl,+avx512vnni", r"vpdpbusd\s.*%zmm"),
    ],
)
def test_quantized_products_use_each_processors_dot_product(triple, features, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features, jit=True)
    machine.emit_object = lambda module: machine.emit_assembly(module).encode()
    assembly = compile_kernel("quantized.matmul", MXFP4.name, "entry", machine, features)
    assert re.search(instruction, assembly.decode())


OTHER_X86 = [("haswell", ""), ("haswell", "+avx2")]
if binding.get_host_cpu_features().get("avxvnni"):
    OTHER_X86.append(("haswell", "+avx2,+avxvnni"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for other x86 processors")
@pytest.mark.parametrize("processor", OTHER_X86, ids="".join)
def test_every_dot_product_instruction_gives_the_same_bits(processor):
    command = [sys.executable, "-m", other_processor.__name__, *processor]
    assert subprocess.check_output(command, text=True).split() == other_processor.scheme_digests()
