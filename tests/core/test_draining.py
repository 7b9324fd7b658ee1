from ekiden.protocol.events import Accepted, Exit, Received, Shutdown
from ekiden.protocol.messages import Draining, Submit
from ekiden.protocol.scheduler_output import SchedulerOutput
from tests.support.core_harness import CLIENT, CoreHarness, generate, prompt


def busy_engine():
    rig = CoreHarness()
    rig.start("E")
    rig.hold(SchedulerOutput)
    rig.tell("E", Accepted(CLIENT))
    rig.send("E", Submit(request := generate("a", prompt(5))))
    return rig, request


def test_a_draining_engine_exits_once_its_requests_have_ended():
    rig, request = busy_engine()
    rig.tell("E", Shutdown(30))
    rig.wait(5)
    assert (len(rig.seen(Draining)), rig.seen(Exit)) == (1, [])
    rig.hold()
    rig.assert_exact(request)
    assert rig.seen(Exit)


def test_a_second_signal_does_not_extend_the_deadline():
    rig, _ = busy_engine()
    rig.tell("E", Shutdown(30))
    rig.wait(20)
    rig.tell("E", Shutdown(30))
    rig.wait(11)
    assert rig.seen(Exit)


def test_a_router_that_connects_during_the_drain_is_told():
    rig = CoreHarness()
    rig.start("E")
    rig.tell("E", Shutdown(30), Accepted(CLIENT))
    assert rig.seen(Draining) == [Draining()]


def test_a_peers_drain_is_not_ours():
    rig, _ = busy_engine()
    rig.tell("E", Received("the prefill worker that we dialled", Draining()))
    assert not rig.seen(Draining)
    rig.tell("E", Received(CLIENT, Draining()))
    assert rig.seen(Draining) == [Draining()]
