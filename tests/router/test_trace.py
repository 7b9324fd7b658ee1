"""What a real router, over real cores and a clock that the test moves, says of each request."""

import pytest

from ekiden.protocol.events import Disconnected, Received, Send, Transfer
from ekiden.protocol.status import EngineInfo
from ekiden.protocol.step import Step
from ekiden.protocol.tickets import UNREADABLE
from ekiden.router.events import Connected, Start
from ekiden.router.router import Router, RouterConfig
from ekiden.router.trace import MAX_MARKS
from tests.support.core_harness import CLIENT, Rig, generate, prompt


class Deployment(Rig):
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
        journey = self.router.jobs[request.id].journey
        self.route()
        return journey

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
    fleet = Deployment("P", "D")
    fleet.nodes["P"].clock_offset, fleet.nodes["D"].clock_offset = 1000, 5000
    fleet.hold(Step, Transfer)
    fleet.begin(generate("ahead", prompt(30, 1), max_tokens=1))
    fleet.now = 1
    journey = fleet.begin(generate("ours", prompt(30), max_tokens=1))
    for seconds, kind in [(2, Step), (1, Transfer), (0, Step), (3, Step), (2, Transfer), (5, Step)]:
        if (seconds, kind) == (0, Step):  # the other request's token, behind our prefill
            fleet.pending.reverse()
        fleet.after(seconds, kind)
    decoder, prefiller = journey.visits
    assert spans(prefiller) == [("queue", 1, 3), ("prefill", 3, 7)]
    assert spans(decoder) == [("wait", 1, 7), ("transfer", 7, 9), ("decode", 9, 14)]
    assert journey.route == "handed_off"


@pytest.mark.parametrize(
    ("workers", "request_", "route"),
    [
        ("PD", generate("a", prompt(7, 1)), "short_prompt"),
        ("PD", generate("a", prompt(8, 1)), "handed_off"),
        ("PD", generate("a", prompt(30, 1), choices=(0, 1, 2)), "handed_off"),
        ("PD", generate("a", prompt(30)), "cached"),
        ("PD", generate("a", prompt(30, 1), score_prompt=True), "scored"),
        ("D", generate("a", prompt(30, 1)), "no_prefiller"),
        ("P", generate("a", prompt(30, 1)), "no_decoder"),
        ("D", generate("a", prompt(30, 1), ticket=UNREADABLE), "recomputed"),
    ],
)
def test_the_reason_for_a_route_is_recorded(workers, request_, route):
    fleet = Deployment(*workers)
    fleet.begin(generate("earlier", prompt(30)))
    journey = fleet.begin(request_)
    assert (journey.route, journey.lost, journey.preempted) == (route, [], False)
    assert not fleet.router.jobs


def test_a_transfer_that_times_out_is_shown_with_its_recompute():
    fleet = Deployment("P", "D")
    fleet.hold(Transfer)
    journey = fleet.begin(generate("a", prompt(30)))
    fleet.wait(11)
    fleet.route()
    stages = [stage for stage, _ in journey.visits[0].marks]
    assert stages == ["queue", "wait", "transfer", "queue", "prefill", "decode"]
    assert (journey.route, journey.preempted) == ("recomputed", False)
    assert spans(journey.visits[0])[0] == ("transfer", 0, pytest.approx(10, abs=0.01))


def test_a_failover_adds_a_lane_and_names_the_lost_worker():
    fleet = Deployment("P", "D")
    fleet.hold(Step)
    journey = fleet.begin(generate("a", prompt(5)))
    fleet.after(1, Step)
    fleet.now, fleet.pending = 3, []
    fleet.route(Disconnected("D"))
    assert (journey.route, journey.lost) == ("short_prompt", ["D"])
    assert spans(journey.visits[0]) == [("prefill", 0, 1), ("decode", 1, 3)]
    assert (journey.visits[1].worker, journey.visits[1].marks[-1]) == ("P", ("prefill", 3))


def test_a_preempted_request_is_marked():
    fleet = Deployment("D", blocks=8)
    fleet.hold(Step)
    journeys = [fleet.begin(generate(str(i), prompt(12, i), max_tokens=16)) for i in range(2)]
    fleet.hold()
    fleet.route()
    assert [journey.preempted for journey in journeys] == [False, True]


def test_a_hand_off_in_many_parts_is_recorded_in_bounded_space():
    fleet = Deployment("P", "D", max_num_batched_tokens=4)
    fleet.hold(Step)
    journey = fleet.begin(generate("a", prompt(200), max_tokens=1))
    while fleet.router.jobs:
        fleet.after(1, Step)
    stages = [stage for stage, _ in journey.visits[0].marks]
    assert (len(stages), stages[-2:]) == (MAX_MARKS, ["several", "decode"])
