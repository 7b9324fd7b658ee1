"""What a real router, over real cores and a clock that the test moves, says of each request."""

import pytest

from ekiden.protocol.events import Disconnected, Received, Send, Transfer
from ekiden.protocol.scheduler_output import SchedulerOutput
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
        trace = self.router.requests[request.id].trace
        self.route()
        return trace

    def after(self, seconds, kind):
        """Let time pass, and then carry out the first withheld command of a kind."""
        self.now += seconds
        self.carry_out(*self.take(kind))
        self.settle()
        self.route()


def stage_times(span):
    ends = [at for _, at in span.events[1:]] + [span.ended]
    pairs = zip(span.events, ends, strict=True)
    return [(stage, since, until) for (stage, since), until in pairs if until > since]


def test_each_stage_lasts_as_long_as_it_took_whatever_the_workers_clocks_say():
    cluster = Deployment("P", "D", max_steps_in_flight=1)
    cluster.nodes["P"].clock_offset, cluster.nodes["D"].clock_offset = 1000, 5000
    cluster.hold(SchedulerOutput, Transfer)
    cluster.begin(generate("ahead", prompt(30, 1), max_tokens=1))
    cluster.now = 1
    trace = cluster.begin(generate("ours", prompt(30), max_tokens=1))
    for seconds, kind in [
        (2, SchedulerOutput),
        (1, Transfer),
        (0, SchedulerOutput),
        (3, SchedulerOutput),
        (2, Transfer),
        (5, SchedulerOutput),
    ]:
        if (seconds, kind) == (0, SchedulerOutput):  # the other request's token, behind our prefill
            cluster.pending.reverse()
        cluster.after(seconds, kind)
    decode, prefill = trace.spans
    assert stage_times(prefill) == [("queue", 1, 3), ("prefill", 3, 7)]
    assert stage_times(decode) == [("wait", 1, 7), ("transfer", 7, 9), ("decode", 9, 14)]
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
    cluster = Deployment(*workers)
    cluster.begin(generate("earlier", prompt(30)))
    trace = cluster.begin(request_)
    assert (trace.route, trace.failed_over_from, trace.preempted) == (route, [], False)
    assert not cluster.router.requests


def test_a_transfer_that_times_out_is_shown_with_its_recompute():
    cluster = Deployment("P", "D")
    cluster.hold(Transfer)
    trace = cluster.begin(generate("a", prompt(30)))
    cluster.wait(11)
    cluster.route()
    stages = [stage for stage, _ in trace.spans[0].events]
    assert stages == ["queue", "wait", "transfer", "queue", "prefill", "decode"]
    assert (trace.route, trace.preempted) == ("recomputed", False)
    assert stage_times(trace.spans[0])[0] == ("transfer", 0, pytest.approx(10, abs=0.01))


def test_a_failover_adds_a_span_and_names_the_lost_worker():
    cluster = Deployment("P", "D")
    cluster.hold(SchedulerOutput)
    trace = cluster.begin(generate("a", prompt(5)))
    cluster.after(1, SchedulerOutput)
    cluster.now, cluster.pending = 3, []
    cluster.route(Disconnected("D"))
    assert (trace.route, trace.failed_over_from) == ("short_prompt", ["D"])
    assert stage_times(trace.spans[0]) == [("prefill", 0, 1), ("decode", 1, 3)]
    assert (trace.spans[1].worker, trace.spans[1].events[-1]) == ("P", ("prefill", 3))


def test_a_preempted_request_is_marked():
    cluster = Deployment("D", blocks=8)
    cluster.hold(SchedulerOutput)
    traces = [cluster.begin(generate(str(i), prompt(12, i), max_tokens=16)) for i in range(2)]
    cluster.hold()
    cluster.route()
    assert [trace.preempted for trace in traces] == [False, True]


def test_a_hand_off_in_many_parts_is_recorded_in_bounded_space():
    cluster = Deployment("P", "D", max_num_batched_tokens=4)
    cluster.hold(SchedulerOutput)
    trace = cluster.begin(generate("a", prompt(200), max_tokens=1))
    while cluster.router.requests:
        cluster.after(1, SchedulerOutput)
    stages = [stage for stage, _ in trace.spans[0].events]
    assert (len(stages), stages[-2:]) == (MAX_EVENTS, ["several", "decode"])
