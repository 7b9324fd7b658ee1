"""How much of this host each engine gets."""

import math
import os
from pathlib import Path

import psutil
from msgspec.structs import replace

from ekiden.options import Options

CACHE_SHARE = 0.25  # of the memory that the weights leave free, for all engines together
MIN_CACHE_BYTES = 64 * 2**20


def resolve(options: Options, folder: Path, engines: int) -> Options:
    """Fill in the threads and cache size of each engine, where the user left them open."""
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors") if file.is_file())
    cache = max(int((free_memory() - weights) * CACHE_SHARE / engines), MIN_CACHE_BYTES)
    return replace(
        options,
        threads=options.threads or max(usable_cores() // engines, 1),
        kv_cache_memory_bytes=options.kv_cache_memory_bytes or cache,
    )


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    # Two hyperthreads share one core's vector units, so the second adds only waiting.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    quota = _numbers(cgroup, "cpu.max") or _numbers(
        cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    limit = _numbers(cgroup, "memory.max") or _numbers(cgroup, "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limit])


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in a container's limit files, or none if they set no limit."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
