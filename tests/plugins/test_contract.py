"""The shipped contract, run on each of our connectors and stores, and on some that break it."""

import os
import subprocess
import sys

import pytest

from tests.support.services import (
    install_plugins,
    mooncake_master,
    need,
    private_network,
    redis_server,
)


def check(subject, **env):
    command = [sys.executable, "-m", "ekiden.plugins", subject]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def assert_passes(subject, **env):
    result = check(subject, **env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith(" passed, 0 failed\n")


@pytest.mark.slow
def test_tcp_keeps_the_contract():
    assert_passes("tcp")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nixl", "mooncake"])
def test_a_library_keeps_the_contract(name):
    need(name)
    with private_network():
        assert_passes(name)


def test_the_local_stores_keep_the_contract(tmp_path):
    assert_passes("memory://")
    assert_passes(tmp_path.as_uri())


@pytest.mark.slow
def test_redis_keeps_the_contract():
    with redis_server("--requirepass", "p@ss/word") as server:
        assert_passes(f"redis://:p%40ss%2Fword@127.0.0.1:{server.port}/3")


@pytest.mark.slow
def test_mooncake_store_keeps_the_contract():
    with private_network(), mooncake_master():
        assert_passes("mooncake://127.0.0.1:50051?size=64MiB")


def test_another_packages_store_is_found_and_judged(tmp_path):
    env = install_plugins(tmp_path)
    assert_passes("dict://", **env)
    result = check("never-deletes://", **env)
    assert result.returncode == 1
    assert "FAILED  takes a new value after a read and a delete" in result.stdout


@pytest.mark.slow
def test_a_connector_that_writes_after_settling_is_caught(tmp_path):
    result = check("hasty", **install_plugins(tmp_path))
    assert result.returncode == 1
    assert "bytes landed after Settled" in result.stdout
