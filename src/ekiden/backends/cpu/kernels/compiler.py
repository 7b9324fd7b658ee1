"""Compile a kernel to an object file that needs neither Numba nor Python to run."""

import importlib
from typing import Any, get_type_hints

from llvmlite import binding, ir
from numba import njit, types

from ekiden.backends.cpu.constants import ARGUMENTS
from ekiden.backends.cpu.kernels import strip_kernels
from ekiden.backends.cpu.kernels.dot_products import instructions_for
from ekiden.backends.cpu.kernels.simd import I32, I64, OPTIONS, POINTERS, call
from ekiden.backends.quantized import Scheme

_POINTER = ir.IntType(8).as_pointer()


def compile_kernel(name: str, format: str, symbol: str, machine: Any, features: str = "") -> bytes:
    """`symbol` will be a C function of (record, first task, end task, scratch).

    `features` are those that `machine` was made with.
    """
    module_name, function_name = name.split(".")
    function = getattr(importlib.import_module(f"{__package__}.{module_name}"), function_name)
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    kinds = [getattr(hint, "__metadata__", [hint])[0] for hint in hints.values()]
    known: dict[Any, Any] = {int: types.int64, "count": types.int64, float: types.float64}
    known |= POINTERS
    signature = tuple(known[format if kind == "stored" else kind] for kind in kinds)
    compiled = njit(types.void(*signature), **OPTIONS)(function)

    module = binding.parse_assembly(compiled.inspect_llvm(signature))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    body = compiled.overloads[signature].fndesc.mangled_name
    module.link_in(binding.parse_assembly(str(_entry(symbol, body, kinds[2:], machine))))
    if module_name == "quantized" and format not in known:
        module.link_in(_strip_kernels(Scheme.named(format), machine, features))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    options = binding.create_pipeline_tuning_options()
    passes.run(module, binding.create_pass_builder(machine, options))
    return bytes(machine.emit_object(module))


def _strip_kernels(scheme: Scheme, machine: Any, features: str) -> Any:
    """Numba cannot compile another processor's instructions, so these are optimised here."""
    source = ir.Module()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    strip_kernels.define(source, scheme, instructions_for(features))
    module = binding.parse_assembly(str(source))
    passes = binding.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    options = binding.create_pipeline_tuning_options()
    passes.run(module, binding.create_pass_builder(machine, options))
    return module


def _entry(symbol: str, body: str, kinds: list[Any], machine: Any) -> Any:
    """Unpack the record, and call the kernel for each task."""
    module = ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64, _POINTER])
    function = ir.Function(module, kind, symbol)
    record, first, stop, scratch = function.args
    start, check, work, done = (function.append_basic_block() for _ in range(4))

    builder = ir.IRBuilder(start)
    arguments = [_argument(builder, record, index, kind) for index, kind in enumerate(kinds)]
    unused = builder.alloca(_POINTER)  # Numba's slots for a result and for an exception
    builder.branch(check)

    builder.position_at_end(check)
    task = builder.phi(I64)
    task.add_incoming(first, start)
    builder.cbranch(builder.icmp_signed("<", task, stop), work, done)

    builder.position_at_end(work)
    call(builder, body, I32, unused, unused, task, scratch, *arguments)
    task.add_incoming(builder.add(task, I64(1)), work)
    builder.branch(check)

    ir.IRBuilder(done).ret_void()
    _define_relax(module)
    return module


def _argument(builder: Any, record: Any, index: int, kind: Any) -> Any:
    word = builder.load(builder.gep(record, [I64(ARGUMENTS + index)]))
    if kind is int:
        return word
    if kind is float:
        return builder.bitcast(word, ir.DoubleType())
    pointer = builder.inttoptr(word, I64.as_pointer())
    return builder.load(pointer) if kind == "count" else pointer


def _define_relax(module: Any) -> None:
    """The hint that a thread is spinning: the one instruction that depends on the processor."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "ekiden_relax")
    builder = ir.IRBuilder(function.append_basic_block())
    if module.triple.startswith("x86_64"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif module.triple.startswith(("aarch64", "arm64")):
        call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))
    builder.ret_void()
