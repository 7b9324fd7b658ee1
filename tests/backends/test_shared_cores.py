"""Engines on one host lend each other idle cores, which changes no bit."""

import tempfile

import pytest

from ekiden.backends.cpu.shared_cores import SharedCores
from tests.support import tiny_models
from tests.support.runner_harness import RunnerHarness, random_tokens
from tests.support.servers import wait_for

TOKENS = random_tokens(200)


@pytest.fixture
def pair():
    with tempfile.TemporaryFile() as file:
        yield [SharedCores(file.fileno(), index, engines=2, cores=2, threads=1) for index in (0, 1)]


def test_a_core_is_borrowed_only_while_its_owner_is_idle_and_the_bits_are_the_same(pair):
    folder, (borrower, owner) = tiny_models.cached("llama"), pair
    expected = RunnerHarness(folder, threads=1).prompt_logprobs(TOKENS)
    harness = RunnerHarness(folder, threads=1, cores=borrower)
    borrower.set_busy(True)

    def speedup():
        assert harness.prompt_logprobs(TOKENS) == expected
        return borrower.take_speedup()

    assert max(speedup(), speedup()) > 1
    owner.set_busy(True)
    wait_for(lambda: borrower.borrowed[0] == 0, "the core to be given back")
    assert speedup() == 1
    owner.set_busy(False)
    assert speedup() > 1


def test_a_restarted_engine_clears_what_its_crash_left():
    with tempfile.TemporaryFile() as file:
        crashed, other = (SharedCores(file.fileno(), index, 2, 2, 1) for index in (0, 1))
        crashed.set_busy(True)
        other.set_busy(True)
        SharedCores(file.fileno(), 0, 2, 2, 1)
        assert other.counters.tolist() == [0, 0, 1, 0]
