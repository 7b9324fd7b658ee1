"""Find the machine code of a kernel: in this process, in the cache on disk, or by compiling it.

Numba's own cache would miss edits to a callee's file, and would need Numba at every start, which
costs a second and some 100 MB for each engine.
"""

import functools
import hashlib
import importlib.metadata
import threading
from pathlib import Path
from typing import Any

from llvmlite import binding
from numpy._core._multiarray_umath import __cpu_features__

from ekiden.backends.disk_cache import DiskCache
from ekiden.errors import EkidenError

_DISK_CACHE = DiskCache("kernels-v1", max_entries=512, max_bytes=2**28)
_LOCK = threading.Lock()
_loaded: dict[str, int] = {}


def kernel_address(name: str, format: str = "float32") -> int:
    """`name` is module.function within `kernels`. `format` is that of its weights or cache."""
    symbol = f"ekiden_{name.replace('.', '_')}_{format}"
    with _LOCK:
        if symbol not in _loaded:
            engine = _engine()
            engine.add_object_file(binding.ObjectFileRef.from_data(_code(name, format, symbol)))
            engine.finalize_object()
            _loaded[symbol] = engine.get_function_address(symbol)
        return _loaded[symbol]


def _code(name: str, format: str, symbol: str) -> bytes:
    def compiled() -> bytes:
        from ekiden.backends.cpu.kernels.compiler import compile_kernel

        return compile_kernel(name, format, symbol, _machine(), _host()[2])

    return _DISK_CACHE.get_bytes(f"{symbol}-{_version()}", compiled)


@functools.cache
def _version() -> str:
    """A digest of all that shapes the machine code."""
    here = Path(__file__)
    sources = [here, here.with_name("constants.py"), here.parents[1] / "kv_layout.py"]
    sources += [here.with_name("block_layout.py"), here.parents[1] / "quantized.py"]
    sources += sorted(here.parent.glob("kernels/*.py"))
    tools = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    facts = ([path.read_bytes() for path in sources], tools, _host())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _host() -> tuple[str, str, str]:
    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    if __cpu_features__.get("ASIMDDP"):  # LLVM does not report Arm's dot products
        features["dotprod"] = True
    missing = [name for name in ("avx2", "fma", "f16c") if not features.get(name)]
    if triple.startswith("x86") and missing:
        raise EkidenError(
            f"This processor lacks {', '.join(missing).upper()}, which the CPU back end needs. "
            "In a virtual machine, pass the host's processor features through."
        )
    return triple, binding.get_host_cpu_name(), features.flatten()


def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu, features = _host()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


@functools.cache
def _engine() -> Any:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.close = lambda: None  # worker threads may still be inside the code as Python exits
    return engine
