import random

import pytest
from msgspec.structs import astuple

from ekiden.engine.cost_model import FORGET_SECONDS, CostModel
from ekiden.protocol.costs import Costs

TRUE = Costs(step=0.008, token=0.001, sample=0.0004, attention=4e-7, kv_read=2e-6)


def random_step(rng):
    streams, tokens, start = rng.randint(0, 16), rng.choice((0, 8, 60, 250)), rng.randint(0, 3000)
    streams += not tokens
    context = streams * rng.randint(10, 2000)
    pairs = context + tokens * (2 * start + tokens + 1) // 2
    return 1, streams + tokens, streams, pairs, context + (start + tokens if tokens else 0)


def seconds(costs, features):
    return sum(a * b for a, b in zip(astuple(costs), features, strict=False))


class Rig:
    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.model = CostModel([((1, 1, 1, 1, 1), 0.02), ((1, 48, 1, 1176, 48), 0.03)])

    def serve(self, count, costs, stall_rate=0.0):
        for _ in range(count):
            features = random_step(self.rng)
            taken = seconds(costs, features) * self.rng.lognormvariate(0, 0.05)
            self.now += (taken := taken + (self.rng.random() < stall_rate))
            self.model.add_step(features, taken, self.now)
            self.model.refit(self.now)

    def worst_error(self, costs):
        steps = [random_step(self.rng) for _ in range(50)]
        return max(abs(seconds(self.model.costs, s) / seconds(costs, s) - 1) for s in steps)


@pytest.mark.parametrize("seed", range(5))
def test_the_fit_finds_the_costs_from_noisy_steps_with_stalls(seed):
    rig = Rig(seed)
    rig.serve(300, TRUE, stall_rate=0.02)
    rig.serve(40, TRUE)
    assert rig.worst_error(TRUE) < 0.2
    assert min(astuple(rig.model.costs)) >= 0


def test_the_fit_follows_a_worker_that_slows_down_within_a_few_steps():
    rig, slow = Rig(0), TRUE.with_slower_steps(3)
    rig.serve(300, TRUE)
    rig.serve(12, slow)
    assert rig.worst_error(slow) < 0.3


def test_a_slow_spell_is_forgotten_by_a_worker_that_gets_no_more_work():
    rig = Rig(0)
    first = rig.model.costs
    rig.serve(50, TRUE.with_slower_steps(30))
    rig.model.refit(rig.now + FORGET_SECONDS + 1)
    assert astuple(rig.model.costs) == pytest.approx(astuple(first))


def test_transfers_are_fitted_by_size():
    model = Rig(0).model
    for size in [10**6, 10**7, 10**8] * 9:
        model.add_transfer(size, 0.003 + size * 2e-10, 0)
    costs = model.refit(1)
    assert costs.transfer + costs.byte * 5e7 == pytest.approx(0.013, rel=0.1)


def test_tokens_within_is_the_inverse_of_prefill():
    rng = random.Random(0)
    for _ in range(200):
        start, count = rng.randint(0, 10**5), rng.randint(1, 10**4)
        assert TRUE.tokens_within(TRUE.prefill(start, start + count), start) == pytest.approx(count)
