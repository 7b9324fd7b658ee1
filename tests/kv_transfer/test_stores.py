"""The limits of the memory and disk stores, and what the disk store leaves alone."""

import hashlib
import os
import random
import shutil
import stat
import subprocess
import sys
import time

import pytest

from ekiden.errors import EkidenError
from ekiden.kv_transfer.registry import open_store
from tests.support.servers import wait_for

VALUE = bytes(8192)

WRITER = """
import hashlib, itertools, sys
from ekiden.kv_transfer.registry import open_store
store = open_store(sys.argv[1])
for number in itertools.count(int(sys.argv[2])):
    key = hashlib.sha256(b"%d" % number).hexdigest()
    store.put({key: key.encode() * 4096})
"""


def key(number):
    return hashlib.sha256(b"%d" % number).hexdigest()


@pytest.mark.parametrize("kind", ["memory", "file"])
def test_a_store_stays_under_its_size_and_keeps_what_is_used(kind, tmp_path):
    store = open_store(("memory://" if kind == "memory" else tmp_path.as_uri()) + "?size=80KiB")
    for number in range(30):
        store.put({key(number): VALUE})
        time.sleep(0.005)  # file times are coarse
        assert store.has([key(0)]) == [True]
    kept = [n for n, value in enumerate(store.get([key(n) for n in range(30)])) if value]
    assert 8 <= len(kept) <= 10
    assert kept == [0, *range(31 - len(kept), 30)]
    with pytest.raises(ValueError, match="under one entry"):
        store.put({key(99): VALUE * 11})
    assert store.has([key(0)]) == [True]


def test_eviction_leaves_other_files_and_ours_are_private(tmp_path):
    store = open_store(f"{tmp_path.as_uri()}?size=32KiB")
    (ours,) = tmp_path.iterdir()
    others = [tmp_path / f"{key(100)}.kv", tmp_path / "notes", ours / "notes"]
    for file in others:
        file.write_bytes(VALUE * 9)
    (ours / f"{key(101)}.kv").symlink_to(others[1])
    for number in range(12):
        store.put({key(number): VALUE})
    assert [file.read_bytes() for file in others] == [VALUE * 9] * 3
    assert (ours / f"{key(101)}.kv").is_symlink()
    made = [ours, *(file for file in ours.iterdir() if file.stat().st_size < 9 * len(VALUE))]
    assert {stat.S_IMODE(file.stat().st_mode) & 0o077 for file in made} == {0}


def test_the_folder_may_be_deleted_while_it_is_in_use(tmp_path):
    store = open_store((tmp_path / "a b").as_uri())
    store.put({key(0): VALUE})
    shutil.rmtree(tmp_path / "a b")
    assert (store.has([key(0)]), store.get([key(0)])) == ([False], [None])
    store.put({key(0): VALUE})
    assert store.get([key(0)]) == [VALUE]


def test_a_smaller_size_takes_effect_at_the_next_save(tmp_path):
    open_store(tmp_path.as_uri()).put({key(number): VALUE for number in range(20)})
    open_store(f"{tmp_path.as_uri()}?size=32KiB").put({key(20): VALUE})
    assert len(list(tmp_path.glob("*/*.kv"))) <= 4


def test_a_place_that_is_not_ours_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "ekiden-kv-1").symlink_to(tmp_path / "elsewhere")
    for place in (tmp_path, tmp_path / "file"):
        with pytest.raises(EkidenError, match="Choose another folder"):
            open_store(place.as_uri())


@pytest.mark.slow
def test_writers_that_are_killed_leave_whole_entries_within_the_size(tmp_path):
    url, rng = f"{tmp_path.as_uri()}?size=4MiB", random.Random(0)
    for turn in range(3):
        before = set(tmp_path.glob("*/*.kv"))
        writers = [
            subprocess.Popen([sys.executable, "-c", WRITER, url, str(10**6 * turn + 5 * number)])
            for number in range(3)
        ]
        try:
            wait_for(lambda before=before: set(tmp_path.glob("*/*.kv")) - before, "a save")
            time.sleep(0.1 + rng.random() / 10)
            assert [writer.poll() for writer in writers] == [None] * 3
        finally:
            for writer in writers:
                writer.kill()
                writer.wait()
        files = list(tmp_path.glob("*/*.kv"))
        assert all(file.read_bytes() == file.stem.encode() * 4096 for file in files)
        assert 0 < sum(map(os.path.getsize, tmp_path.glob("*/*"))) <= 4 * 2**20 + 8
