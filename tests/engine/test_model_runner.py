import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ekiden.config.options import Options
from ekiden.engine.model_runner import Runner
from ekiden.errors import EkidenError
from ekiden.protocol.requests import Sampling
from ekiden.protocol.step import Copy, Draw, Score, Slice, SliceResult, Step, Table
from tests.support import tiny_models
from tests.support.runner_harness import Rig, random_tokens

TOKENS = random_tokens(20)
GREEDY = Draw(Sampling(temperature=0, logprobs=2), 0, (), ())


def tables(*blocks):
    return (Table(0, blocks),)


@pytest.fixture
def rig():
    return Rig(tiny_models.cached("llama"))


def test_each_slice_gets_only_what_it_asked_for(rig):
    expected = rig.score((*TOKENS, 7))
    slices = (
        Slice(TOKENS, 0, tables(0, 1)),
        Slice(TOKENS, 0, tables(2, 3), GREEDY, Score(5, TOKENS[6:9], 2)),
        Slice(TOKENS, 0, tables(4, 5), GREEDY, Score(19, (7,), 2)),
    )
    silent, apart, together = rig.runner.run(Step(slices))
    assert silent == SliceResult()
    assert apart.scores == tuple(expected[5:8])
    assert together.scores == (expected[19],)
    for result in (apart, together):
        assert (result.token, result.logprob.value) == expected[19].top[0]


def test_more_sequences_than_one_pass_takes_are_all_answered():
    rig = Rig(tiny_models.cached("llama"), tokens=16 * 150)
    slices = tuple(Slice(random_tokens(5, seed), 0, tables(seed), GREEDY) for seed in range(150))
    alone = tuple(rig.runner.run(Step((piece,)))[0] for piece in slices)
    assert rig.runner.run(Step(slices)) == alone


def test_copies_run_in_order_around_the_pass(rig):
    (expected,) = rig.runner.run(Step((Slice(TOKENS[:9], 0, tables(9), GREEDY),)))
    rig.runner.run(Step((Slice(TOKENS[:8], 0, tables(0)),), after=(Copy(0, 0, 1),)))
    assert rig.runner.run(Step((), before=(Copy(0, 1, 2),), after=(Copy(0, 2, 3),))) == ()
    last = Slice(TOKENS[8:9], 8, tables(5), GREEDY)
    assert rig.runner.run(Step((last,), before=(Copy(0, 3, 4), Copy(0, 4, 5)))) == (expected,)


def test_warming_up_leaves_the_pools_as_they_were():
    rig = Rig(tiny_models.cached("granitemoehybrid"))
    rig.runner.warm_up()
    assert all((pool == 0xFF).all() for pool in rig.pools)


def test_a_step_may_run_on_another_thread(rig):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rig.score, TOKENS).result() == rig.score(TOKENS)


def test_far_more_threads_than_cores_give_the_same_bits(rig):
    crowded, tokens = Rig(tiny_models.cached("llama"), threads=48), random_tokens(300)
    assert crowded.score(tokens) == rig.score(tokens)


def test_helper_threads_end_with_their_runner():
    before = set(threading.enumerate())
    rig = Rig(tiny_models.cached("llama"), threads=3)
    rig.score(TOKENS)
    helpers = [t for t in set(threading.enumerate()) - before if t.name == "ekiden-kernels"]
    assert len(helpers) == 2
    del rig
    gc.collect()
    for helper in helpers:
        helper.join(10)
        assert not helper.is_alive()


@pytest.mark.parametrize(
    "piece",
    [
        Slice((49152,), 0, tables(0)),
        Slice((-1,), 0, tables(0)),
        Slice((), 0, tables(0)),
        Slice(TOKENS, 0, tables(0)),
        Slice(TOKENS, 0, tables(0, 10**6)),
        Slice((1,), 20, (Table(1, (0,)),)),
    ],
)
def test_a_step_that_would_send_a_kernel_astray_is_refused(rig, piece):
    with pytest.raises(ValueError, match=r"slice|pool"):
        rig.runner.run(Step((piece,)))


@pytest.mark.parametrize(
    ("family", "wanted", "length"),
    [("llama", None, 4096), ("llama", 99, 99), ("mamba", None, 32768), ("mamba", 10**6, 10**6)],
)
def test_the_length_limit_is_the_users_or_the_models(family, wanted, length):
    assert Runner(tiny_models.cached(family), Options(max_model_len=wanted)).max_model_len == length


def test_a_length_beyond_the_models_is_refused():
    with pytest.raises(EkidenError, match="at most 4,096"):
        Runner(tiny_models.cached("llama"), Options(max_model_len=4097))
