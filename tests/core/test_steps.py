"""The contract with the executor: several steps in flight, each with only what changed."""

import msgspec
import pytest

from ekiden.protocol.events import Received
from ekiden.protocol.messages import Abort, Submit
from ekiden.protocol.requests import Output, Sampling
from ekiden.protocol.scheduler_output import LastSampled, SchedulerOutput
from ekiden.sim.model import answer
from tests.support.core_harness import CLIENT, DENSE, LAYOUTS, CoreHarness, generate, prompt

every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def in_flight(rig):
    return [command for _, command in rig.pending if isinstance(command, SchedulerOutput)]


@every_layout
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_steps_are_scheduled_before_the_tokens_that_they_read_are_known(layout, depth):
    rig = CoreHarness(layout)
    rig.start("E", max_steps_in_flight=depth)
    rig.hold(SchedulerOutput)
    rig.send("E", Submit(request := generate("a", prompt(3), 20)))
    inputs = [step.scheduled[0].input for step in in_flight(rig)]
    assert inputs == [prompt(3), *[LastSampled()] * (depth - 1)]
    rig.hold()
    rig.assert_exact(request)
    rig.assert_nothing_held()


def test_a_decode_step_is_no_larger_after_a_long_context():
    def largest_decode_step(length):
        rig = CoreHarness()
        rig.start("E", blocks=512, max_num_batched_tokens=1024)
        penalties = Sampling(repetition_penalty=1.1, frequency_penalty=0.5)
        rig.send("E", Submit(generate("a", prompt(length), 24, penalties)))
        return max(len(msgspec.msgpack.encode(step)) for step in rig.seen(SchedulerOutput)[1:])

    # Only the position and a block id take more bytes.
    assert largest_decode_step(1000) <= largest_decode_step(8) + 4


@every_layout
def test_the_token_after_a_stop_token_is_never_computed(layout):
    rig = CoreHarness(layout)
    rig.start("E")
    tokens, _ = answer(layout, generate("a", prompt(6), 9), 0)
    rig.send("E", Submit(request := generate("a", prompt(6), 20, stop_tokens=(tokens[5],))))
    rig.assert_exact(request)
    assert rig.seen(SchedulerOutput)[-1].scheduled
    assert not rig.batches[-1].chunks
    rig.assert_nothing_held()


def test_an_aborted_sequences_blocks_are_held_until_its_last_step_has_finished():
    rig = CoreHarness()
    engine = rig.start("E")
    rig.hold(SchedulerOutput)
    rig.send("E", Submit(generate("a", prompt(6), 20)))
    rig.send("E", Abort("a"))
    held = []
    while rig.pending:
        held.append(engine.status.blocks.held)
        rig.carry_out(*rig.take(SchedulerOutput))
    assert held == [2, 2]
    rig.assert_nothing_held()


def test_a_prompt_waits_for_the_step_in_flight_that_computes_its_prefix():
    rig = CoreHarness()
    rig.start("E")
    rig.hold(SchedulerOutput)
    rig.send("E", Submit(generate("first", prompt(21), 1)))
    rig.send("E", Submit(second := generate("second", prompt(21))))
    rig.hold()
    rig.assert_exact(second)
    assert rig.seen(Output)[-1].cached_tokens == 20


def test_a_request_that_arrives_during_a_long_step_joins_the_next():
    rig = CoreHarness(DENSE)
    rig.start("E", lookahead_seconds=0.01)
    rig.hold(SchedulerOutput)
    rig.send("E", Submit(generate("stream", prompt(1), 50)))
    for _ in range(2):
        rig.now += 1.0
        rig.carry_out(*rig.take(SchedulerOutput))
    rig.wait(0.5)
    rig.tell("E", Received(CLIENT, Submit(generate("late", prompt(5, 1)))))
    assert len(in_flight(rig)) == 1
    rig.wait(0.495)
    assert [len(step.scheduled) for step in in_flight(rig)] == [1, 2]
