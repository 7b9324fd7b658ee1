"""Servers shared by the whole run. A test that stops or damages one starts its own instead."""

import gc
import os

import pytest

from tests.support.servers import DEFAULT_MODEL, Server

# Workers of one run trust each other, and the user's own key file is left alone.
os.environ["EKIDEN_CLUSTER_KEY"] = "a-cluster-key-that-only-the-tests-use"
# Every machine tests the same: `auto` is the CPU, and `cuda` is Triton's interpreter.
os.environ.setdefault("TRITON_INTERPRET", "1")

SMALL_CACHE = ("--kv-cache-memory-bytes", "256M")


@pytest.fixture(scope="session")
def default_folder():
    from ekiden.models.loader.hub import fetch

    return fetch(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def tokenizer(default_folder):
    from ekiden.frontend.tokenizer import Tokenizer

    return Tokenizer(default_folder)


@pytest.fixture(scope="session")
def lone():
    with Server(*SMALL_CACHE) as server:
        yield server
        assert "Traceback" not in server.output, server.output


@pytest.fixture(scope="session")
def split():
    flags = ("--prefill", 1, "--decode", 1, "--min-remote-prefill-tokens", 0)
    with Server(*flags, *SMALL_CACHE) as server:
        yield server
        assert "Traceback" not in server.output, server.output


def pytest_collection_finish():
    gc.freeze()  # a full collection over PyTorch's objects can pause a test past what it awaits


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("EKIDEN_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped: {report.longrepr[-1]}"
    return report
