import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from ekiden.engine.timed_runner import TimedRunner
from ekiden.errors import EkidenError
from ekiden.protocol.forward_batch import (
    BlockCopy,
    BlockTable,
    ForwardBatch,
    PromptLogprobs,
    SamplingMetadata,
    SequenceChunk,
    SequenceOutput,
)
from ekiden.protocol.requests import Sampling
from tests.support import tiny_models
from tests.support.runner_harness import RunnerHarness, make_runner, random_tokens

TOKENS = random_tokens(20)
GREEDY = SamplingMetadata(Sampling(temperature=0, logprobs=2), 0, (), ())


def tables(*blocks):
    return (BlockTable(0, blocks),)


@pytest.fixture
def harness():
    return RunnerHarness(tiny_models.cached("llama"))


def test_each_chunk_gets_only_what_it_asked_for(harness):
    expected = harness.prompt_logprobs((*TOKENS, 7))
    chunks = (
        SequenceChunk(TOKENS, 0, tables(0, 1)),
        SequenceChunk(TOKENS, 0, tables(2, 3), GREEDY, PromptLogprobs(5, TOKENS[6:9], 2)),
        SequenceChunk(TOKENS, 0, tables(4, 5), GREEDY, PromptLogprobs(19, (7,), 2)),
    )
    silent, apart, together = harness.runner.run(ForwardBatch(chunks))
    assert silent == SequenceOutput()
    assert apart.prompt_logprobs == tuple(expected[5:8])
    assert together.prompt_logprobs == (expected[19],)
    for result in (apart, together):
        assert (*result.tokens, result.logprobs[0].value) == expected[19].top[0]


def test_more_sequences_than_one_pass_takes_are_all_answered():
    harness = RunnerHarness(tiny_models.cached("llama"), tokens=16 * 150)
    chunks = tuple(
        SequenceChunk(random_tokens(5, seed), 0, tables(seed), GREEDY) for seed in range(150)
    )
    alone = tuple(harness.runner.run(ForwardBatch((chunk,)))[0] for chunk in chunks)
    assert harness.runner.run(ForwardBatch(chunks)) == alone


def test_copies_run_in_order_around_the_pass(harness):
    (expected,) = harness.runner.run(
        ForwardBatch((SequenceChunk(TOKENS[:9], 0, tables(9), GREEDY),))
    )
    harness.runner.run(
        ForwardBatch((SequenceChunk(TOKENS[:8], 0, tables(0)),), after=(BlockCopy(0, 0, 1),))
    )
    assert (
        harness.runner.run(
            ForwardBatch((), before=(BlockCopy(0, 1, 2),), after=(BlockCopy(0, 2, 3),))
        )
        == ()
    )
    last = SequenceChunk(TOKENS[8:9], 8, tables(5), GREEDY)
    assert harness.runner.run(
        ForwardBatch((last,), before=(BlockCopy(0, 3, 4), BlockCopy(0, 4, 5)))
    ) == (expected,)


def test_the_callers_lists_are_neither_changed_nor_kept(harness):
    class Watched(list):  # a plain list takes no weak reference
        pass

    lists = [Watched([0, 1]), Watched(TOKENS[:17]), Watched([5, 5])]
    sampling = Sampling(repetition_penalty=1.2, frequency_penalty=0.5, logit_bias=((7, 100.0),))
    metadata = SamplingMetadata(sampling, 0, lists[1], lists[2], num_draft_tokens=2)
    chunk = SequenceChunk((*TOKENS[:18], 7, 7), 0, (BlockTable(0, lists[0]),), metadata)
    assert harness.runner.run(ForwardBatch((chunk,)))[0].tokens == (7, 7, 7)
    assert lists == [[0, 1], list(TOKENS[:17]), [5, 5]]
    references = [weakref.ref(each) for each in lists]
    del lists, metadata, chunk
    assert [reference() for reference in references] == [None] * 3


def test_warming_up_leaves_the_pools_as_they_were():
    harness = RunnerHarness(tiny_models.cached("granitemoehybrid"))
    TimedRunner(harness.runner, None)
    assert all((pool == 0xFF).all() for pool in harness.pools)


def test_a_step_may_run_on_another_thread(harness):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(harness.prompt_logprobs, TOKENS).result() == harness.prompt_logprobs(
            TOKENS
        )


def test_far_more_threads_than_cores_give_the_same_bits(harness):
    crowded, tokens = RunnerHarness(tiny_models.cached("llama"), threads=48), random_tokens(300)
    assert crowded.prompt_logprobs(tokens) == harness.prompt_logprobs(tokens)


def test_worker_threads_end_with_their_runner():
    before = set(threading.enumerate())
    harness = RunnerHarness(tiny_models.cached("llama"), threads=3)
    harness.prompt_logprobs(TOKENS)
    workers = [t for t in set(threading.enumerate()) - before if t.name == "ekiden-kernels"]
    assert len(workers) == 2
    del harness
    gc.collect()
    for worker in workers:
        worker.join(10)
        assert not worker.is_alive()


@pytest.mark.parametrize(
    "chunk",
    [
        SequenceChunk((49152,), 0, tables(0)),
        SequenceChunk((-1,), 0, tables(0)),
        SequenceChunk((), 0, tables(0)),
        SequenceChunk(TOKENS, 0, tables(0)),
        SequenceChunk(TOKENS, 0, tables(0, 10**6)),
        SequenceChunk((1,), 20, (BlockTable(1, (0,)),)),
    ],
)
def test_a_chunk_that_would_read_out_of_bounds_is_refused(harness, chunk):
    with pytest.raises(ValueError, match=r"chunk|pool"):
        harness.runner.run(ForwardBatch((chunk,)))


@pytest.mark.parametrize(
    ("family", "wanted", "length"),
    [("llama", None, 4096), ("llama", 99, 99), ("mamba", None, 32768), ("mamba", 10**6, 10**6)],
)
def test_the_length_limit_is_the_users_or_the_models(family, wanted, length):
    assert (
        make_runner(tiny_models.cached(family), max_model_len=wanted).spec.max_model_len == length
    )


def test_a_length_beyond_the_models_is_refused():
    with pytest.raises(EkidenError, match="at most 4,096"):
        make_runner(tiny_models.cached("llama"), max_model_len=4097)
