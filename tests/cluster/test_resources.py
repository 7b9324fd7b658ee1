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
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_are_respected(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (1, 4096)


def test_a_container_without_limits_gets_the_whole_host(tmp_path):
    whole = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert usable_cores(tmp_path) == whole
    assert free_memory(tmp_path) > 2**20
