"""Scheduling to latency targets: the length of a step, the order of prompts, and preemption."""

import itertools
import random

import pytest
from msgspec.structs import replace

from ekiden.protocol.costs import Costs, Targets
from ekiden.protocol.events import CostsMeasured, Received
from ekiden.protocol.messages import Offer, Submit
from ekiden.protocol.requests import Output
from ekiden.protocol.scheduler_output import SchedulerOutput
from tests.support.core_harness import CLIENT, DENSE, CoreHarness, generate, prompt

COSTS = Costs(step=0.01, token=0.001)


class TimedRig(CoreHarness):
    """One engine, whose steps take as long as its costs say."""

    def __init__(self, ttft=1.0, itl=0.1, costs=COSTS, **settings):
        super().__init__(DENSE)
        settings = {"blocks": 8192, "max_model_len": 16384, "max_waiting": 4096} | settings
        self.costs = costs
        self.engine = self.start(
            "E", costs=costs, targets=Targets(ttft, itl), max_steps_in_flight=1, **settings
        )
        self.first_tokens = {}  # the time of each request's, in order
        self.step_seconds = []
        self.hold(SchedulerOutput)

    def ask(self, *requests):
        self.tell("E", *(Received(CLIENT, Submit(request)) for request in requests))

    def step(self, count=1):
        for _ in range(count):
            name, step = self.take(SchedulerOutput)
            spans = [
                (c.start, len(c.input) if isinstance(c.input, tuple) else 1) for c in step.scheduled
            ]
            self.step_seconds.append(
                self.costs.step + sum(self.costs.prefill(a, a + n) for a, n in spans)
            )
            self.now += self.step_seconds[-1]
            seen = len(self.history)
            self.carry_out(name, step)
            for _, command in self.history[seen:]:
                if isinstance(getattr(command, "message", None), Output):
                    self.first_tokens.setdefault(command.message.id, self.now)

    def finish(self):
        while self.pending:
            self.step()


def request(name, length, max_tokens=1, choices=(0,), **fields):
    plain = generate(name, prompt(length), max_tokens, cache_salt=name, choices=choices)
    return replace(plain, **fields)


@pytest.mark.parametrize("itl", [0.05, 0.1, 0.4])
def test_steps_beside_a_stream_are_as_long_as_the_target_allows(itl):
    rig = TimedRig(itl=itl, costs=replace(COSTS, attention=1e-6))
    requests = [request("stream", 2, 200), request("long", 1500)]
    rig.ask(requests[0])
    rig.step()
    rig.ask(requests[1])
    rig.step(5)
    assert all(itl / 2 < seconds < itl for seconds in rig.step_seconds[2:])
    rig.finish()
    assert max(rig.step_seconds) < itl
    rig.assert_exact(*requests)


def test_steps_shrink_when_the_worker_is_measured_to_be_slower():
    rig = TimedRig()
    rig.ask(request("stream", 2, 50))
    rig.step()
    rig.ask(request("long", 1000))
    rig.step(2)
    rig.costs = COSTS.with_slower_steps(2)
    rig.tell("E", CostsMeasured(rig.costs))
    rig.step(4)
    assert max(rig.step_seconds[-3:]) < 0.1 < rig.step_seconds[-4]


def test_prefill_goes_on_when_no_step_can_meet_the_target():
    rig = TimedRig(itl=0.001)
    rig.ask(request("stream", 2, 200))
    rig.step()
    rig.ask(request("prompt", 100))
    rig.step(30)
    assert "prompt" in rig.first_tokens


def test_a_short_prompt_starts_within_two_steps_of_arriving_behind_a_long_one():
    rig = TimedRig(ttft=30)
    rig.ask(request("long", 12_000))
    rig.step(2)
    rig.ask(request("short", 40))
    rig.step(2)
    assert list(rig.first_tokens) == ["short"]


def test_a_small_call_shares_the_engine_with_a_large_one():
    rig = TimedRig(max_num_seqs=64)
    rig.ask(*(request(str(i), 16, 12, choices=(0, 1, 2, 3), call="large") for i in range(256)))
    rig.step(5)
    rig.ask(request("small", 3))
    rig.step(12)  # until a slot is free
    assert "small" in rig.first_tokens
    assert len(rig.first_tokens) < 40


def test_a_lower_priority_value_goes_first():
    rig = TimedRig(max_num_seqs=1)
    rig.ask(*(request(str(p), 50 - p, priority=p) for p in (0, 5, -3, 1)))
    rig.finish()
    assert list(rig.first_tokens) == ["-3", "0", "1", "5"]


def test_as_many_prompts_meet_the_target_as_in_the_best_order():
    for seed in range(20):
        rng, rig = random.Random(seed), TimedRig()
        lengths = [rng.randint(20, 600) for _ in range(6)]
        rig.ask(*(request(str(i), length) for i, length in enumerate(lengths)))
        rig.finish()
        # The steps' own time, and the last one's other chunks, take up to a fifth of the target.
        best = max(
            sum(end * COSTS.token < 0.8 for end in itertools.accumulate(order))
            for order in itertools.permutations(lengths)
        )
        assert sum(time <= 1 for time in rig.first_tokens.values()) >= best


def test_a_prompt_near_its_deadline_is_not_overtaken_by_a_shorter_one_that_can_wait():
    rig = TimedRig()
    rig.ask(request("long", 820))
    rig.step(3)
    rig.ask(request("short", 300))
    rig.finish()
    assert rig.first_tokens["long"] < 1 < rig.first_tokens["short"] < 1.375


def test_a_prompt_that_must_miss_its_target_yields_to_those_that_need_not():
    rig = TimedRig()
    rig.ask(request("hopeless", 2000))
    rig.step(7)
    rig.ask(request("a", 300), request("b", 300))
    rig.finish()
    assert list(rig.first_tokens) == ["a", "b", "hopeless"]


@pytest.mark.parametrize("priority", [0, 9])
def test_no_prompt_starves_under_endless_overload(priority):
    rig = TimedRig(ttft=0.2)
    rig.ask(request("long", 400, priority=priority))
    for number in range(400):
        rig.ask(request(str(number), 60))
        rig.step()
        if "long" in rig.first_tokens:
            break
    assert rig.first_tokens["long"] < 15


def test_no_stream_is_added_that_would_make_all_of_them_miss_the_target():
    rig = TimedRig(itl=0.04, max_num_seqs=64)
    requests = [request(str(i), 2, 30) for i in range(40)]
    rig.ask(*requests)
    rig.finish()
    rig.assert_exact(*requests)
    assert max(len(batch.chunks) for batch in rig.batches) == 16  # which take 26 ms


def test_a_reservation_yields_its_blocks_before_a_running_stream_does():
    rig = TimedRig(blocks=64)
    stream, reserved = request("stream", 8, 40), [request(name, 116) for name in "ab"]
    rig.ask(stream)
    rig.step()
    rig.tell("E", *(Received(CLIENT, Submit(each, remote_from=0)) for each in reserved))
    rig.step(39)
    rig.assert_exact(stream)
    assert rig.engine.status.preemptions == 1
    rig.tell("E", *(Received(CLIENT, Offer(name, None)) for name in "ab"))
    rig.finish()
    rig.assert_exact(*reserved)
    rig.assert_nothing_held()


def test_the_lowest_priority_is_preempted_first():
    rig = TimedRig(blocks=12)
    urgent, old = request("urgent", 8, 30, priority=-1), request("old", 8, 30)
    rig.ask(old)
    rig.step()
    rig.ask(urgent)
    rig.finish()
    rig.assert_exact(urgent, old)
    assert [output.id for output in rig.seen(Output) if output.finish] == ["urgent", "old"]


def test_a_late_reservation_does_not_yield_to_a_request_that_must_wait_anyway():
    rig = TimedRig(ttft=0.1, max_num_seqs=2)
    rig.ask(request("stream", 2, 60))
    rig.tell("E", Received(CLIENT, Submit(request("leader", 200), remote_from=0)))
    rig.step(20)
    follower = replace(request("leader", 201), id="follower")
    rig.tell("E", Received(CLIENT, Submit(follower, remote_from=0)))
    rig.step(5)
    assert rig.engine.status.preemptions == 0
