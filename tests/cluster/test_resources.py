import os

import pytest

from ekiden.cluster.resources import free_memory, usable_cores


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "4096"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4096",
        },
        {
            "self": "0::/system.slice/ekiden.service",
            "system.slice/cpu.max": "100000 100000",
            "system.slice/memory.max": "8192",
            "system.slice/ekiden.service/cpu.max": "max 100000",
            "system.slice/ekiden.service/memory.max": "4096",
        },
        {
            "self": "4:memory:/job:7\n2:cpu,cpuacct:/job\n0::/",
            "cpu/job/cpu.cfs_quota_us": "100000",
            "cpu/job/cpu.cfs_period_us": "100000",
            "memory/job:7/memory.limit_in_bytes": "4096",
        },
    ],
    ids=["container, v2", "container, v1", "service, v2", "service, v1"],
)
def test_a_cgroups_limits_are_respected(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    places = (tmp_path, tmp_path / "self")
    assert (usable_cores(*places), free_memory(*places)) == (1, 4096)


def test_affinity_is_respected(tmp_path):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores(tmp_path) == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_container_without_limits_gets_the_whole_host(tmp_path):
    whole = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert usable_cores(tmp_path) == whole
    assert free_memory(tmp_path) > 2**20
