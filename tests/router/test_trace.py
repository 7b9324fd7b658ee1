"""What a real router, over real cores and a clock that the test moves, says of each request."""

import pytest

from ekiden.protocol.events import Disconnected, Received, Send, Transfer
from ekiden.protocol.forward_batch import ForwardBatch
from ekiden.protocol.status import EngineInfo
from ekiden.protocol.tickets import UNREADABLE
from ekiden.router.events import Connected, Start
from ekiden.router.router import Router, RouterConfig
from ekiden.router.trace import MAX_EVENTS
from tests.support.core_harness import CLIENT, CoreHarness, generate, prompt


class Deployment(CoreHarness):
    def __init__(self, *names, **settings):
        super().__init__()
        self.router = Router(RouterConfig(min_remote_prefill_tokens=8, worker_timeout_seconds=1e6))
        self._heard = 0
        for name in names:
            fingerprint = self.start(name, **settings).config.fingerprint
            info = EngineInfo("boot", 1, fingerprint, 32, 1024, 1024)
            self.route(Connected(name, "prefill" if name == "P" else "decode", info))

    def route(self, *events):
        """Tell the router, and then pass messages both ways until there are none."""
        while True:
            for event in events:
                self.router.handle(event, self.now)
            for command in self.router.plan(self.now):
                if isinstance(command, Send):
                    self.send(command.link, command.message)
            fresh, self._heard = self.history[self._heard :], len(self.history)
            events = [Received(n, c.message) for n, c in fresh if getattr(c, "link", "") == CLIENT]
            if not events:
                return

    def begin(self, request):
        self.router.handle(Start(request), self.now)
        trace = self.router.jobs[request.id].trace
        self.route()
        return trace

    def after(self, seconds, kind):
        """Let time pass, and then carry out the first withheld command of a kind."""
        self.now += seconds
        self.carry_out(*self.take(kind))
        self.settle()
        self.route()


def spans(visit):
    ends = [at for _, at in visit.marks[1:]] + [visit.left]
    pairs = zip(visit.marks, ends, strict=True)
    return [(stage, since, until) for (stage, since), until in pairs if until > since]


def test_each_stage_lasts_as_long_as_it_took_whatever_the_workers_clocks_say():
    engine_client = Deployment("P", "D")
    engine_client.nodes["P"].clock_offset, engine_client.nodes["D"].clock_offset = 1000, 5000
    engine_client.hold(ForwardBatch, Transfer)
    engine_client.begin(generate("ahead", prompt(30, 1), max_tokens=1))
    engine_client.now = 1
    trace = engine_client.begin(generate("ours", prompt(30), max_tokens=1))
    for seconds, kind in [
        (2, ForwardBatch),
        (1, Transfer),
        (0, ForwardBatch),
        (3, ForwardBatch),
        (2, Transfer),
        (5, ForwardBatch),
    ]:
        if (seconds, kind) == (0, ForwardBatch):  # the other request's token, behind our prefill
            engine_client.pending.reverse()
        engine_client.after(seconds, kind)
    decoder, prefiller = trace.visits
    assert spans(prefiller) == [("queue", 1, 3), ("prefill", 3, 7)]
    assert spans(decoder) == [("wait", 1, 7), ("transfer", 7, 9), ("decode", 9, 14)]
    assert trace.route == "handed_off"


@pytest.mark.parametrize(
    ("workers", "request_", "route"),
    [
        ("PD", generate("a", prompt(7, 1)), "short_prompt"),
        ("PD", generate("a", prompt(8, 1)), "handed_off"),
        ("PD", generate("a", prompt(30, 1), choices=(0, 1, 2)), "handed_off"),
        ("PD", generate("a", prompt(30)), "cached"),
        ("PD", generate("a", prompt(30, 1), prompt_logprobs=True), "scored"),
        ("D", generate("a", prompt(30, 1)), "no_prefiller"),
        ("P", generate("a", prompt(30, 1)), "no_decoder"),
        ("D", generate("a", prompt(30, 1), ticket=UNREADABLE), "recomputed"),
    ],
)
def test_the_reason_for_a_route_is_recorded(workers, request_, route):
    engine_client = Deployment(*workers)
    engine_client.begin(generate("earlier", prompt(30)))
    trace = engine_client.begin(request_)
    assert (trace.route, trace.lost, trace.preempted) == (route, [], False)
    assert not engine_client.router.jobs


def test_a_transfer_that_times_out_is_shown_with_its_recompute():
    engine_client = Deployment("P", "D")
    engine_client.hold(Transfer)
    trace = engine_client.begin(generate("a", prompt(30)))
    engine_client.wait(11)
    engine_client.route()
    stages = [stage for stage, _ in trace.visits[0].marks]
    assert stages == ["queue", "wait", "transfer", "queue", "prefill", "decode"]
    assert (trace.route, trace.preempted) == ("recomputed", False)
    assert spans(trace.visits[0])[0] == ("transfer", 0, pytest.approx(10, abs=0.01))


def test_a_failover_adds_a_lane_and_names_the_lost_worker():
    engine_client = Deployment("P", "D")
    engine_client.hold(ForwardBatch)
    trace = engine_client.begin(generate("a", prompt(5)))
    engine_client.after(1, ForwardBatch)
    engine_client.now, engine_client.pending = 3, []
    engine_client.route(Disconnected("D"))
    assert (trace.route, trace.lost) == ("short_prompt", ["D"])
    assert spans(trace.visits[0]) == [("prefill", 0, 1), ("decode", 1, 3)]
    assert (trace.visits[1].worker, trace.visits[1].marks[-1]) == ("P", ("prefill", 3))


def test_a_preempted_request_is_marked():
    engine_client = Deployment("D", blocks=8)
    engine_client.hold(ForwardBatch)
    traces = [engine_client.begin(generate(str(i), prompt(12, i), max_tokens=16)) for i in range(2)]
    engine_client.hold()
    engine_client.route()
    assert [trace.preempted for trace in traces] == [False, True]


def test_a_hand_off_in_many_parts_is_recorded_in_bounded_space():
    engine_client = Deployment("P", "D", max_num_batched_tokens=4)
    engine_client.hold(ForwardBatch)
    trace = engine_client.begin(generate("a", prompt(200), max_tokens=1))
    while engine_client.router.jobs:
        engine_client.after(1, ForwardBatch)
    stages = [stage for stage, _ in trace.visits[0].marks]
    assert (len(stages), stages[-2:]) == (MAX_EVENTS, ["several", "decode"])
