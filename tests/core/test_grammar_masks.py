"""The core's part in structured output, with the test as the source of masks."""

import pytest

from ekiden.protocol.events import ComputeMask, MaskReady, ReleaseGrammar
from ekiden.protocol.messages import Abort, Submit
from ekiden.protocol.requests import Failed, Grammar, Output
from ekiden.protocol.scheduler_output import SchedulerOutput
from ekiden.sim.model import mask
from tests.support.core_harness import BLOCK, LAYOUTS, CoreHarness, generate, pair, prompt

END = 0
FORMED = {"grammar": Grammar("any", (END,)), "stop_tokens": (END,)}


def answer_questions(rig, name):
    while any(isinstance(command, ComputeMask) for _, command in rig.pending):
        _, ask = rig.take(ComputeMask)
        rig.tell(name, MaskReady(ask.sequence, mask(ask.output, ask.banned)))
        rig.settle()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("handed_off", [False, True])
def test_an_answer_waits_for_its_masks_and_nobody_waits_for_it(layout, handed_off):
    rig, _, _ = pair(LAYOUTS[layout], speculation_rows=12)
    tokens = prompt(3 * BLOCK + 1)  # once cached, only the token that needs a mask is left to run
    rig.send("D", Submit(generate("earlier", tokens)))
    rig.hold(ComputeMask)
    formed = generate("formed", prompt(9, 1) if handed_off else tokens, 9, choices=(0, 1), **FORMED)
    rig.hand_off(formed) if handed_off else rig.send("D", Submit(formed))
    rig.send("D", Submit(bystander := generate("bystander", prompt(6, 2))))
    rig.assert_exact(bystander)
    assert not [output for output in rig.seen(Output) if output.id == "formed"]

    before = len(rig.seen(SchedulerOutput))
    answer_questions(rig, "D")
    rig.assert_exact(formed)
    samples = [chunk.sample for step in rig.batches[before:] for chunk in step.chunks]
    assert {
        (metadata.grammar_bitmask == mask(tuple(metadata.output), ()), metadata.num_draft_tokens)
        for metadata in samples
    } == {(True, 0)}
    assert {c.sequence for c in rig.seen(ComputeMask)} == {
        c.sequence for c in rig.seen(ReleaseGrammar)
    }
    rig.assert_nothing_held()


def test_a_mask_that_is_late_in_mid_answer_delays_others_only_once():
    rig = CoreHarness()
    rig.start("E")
    rig.hold(ComputeMask)
    rig.send("E", Submit(generate("formed", prompt(5), 9, **FORMED)))
    rig.tell("E", MaskReady(rig.take(ComputeMask)[1].sequence, mask((), ())))
    rig.send("E", Submit(bystander := generate("bystander", prompt(6, 2), 50)))
    rig.wait(0.01)
    rig.assert_exact(bystander)
    rig.send("E", Abort("formed"))
    rig.tell("E", MaskReady(rig.take(ComputeMask)[1].sequence, b"too late"))
    rig.assert_nothing_held()


def test_a_failing_grammar_fails_its_request_once():
    rig = CoreHarness()
    rig.start("E")
    rig.hold(ComputeMask)
    rig.send("E", Submit(generate("formed", prompt(5), 9, choices=(0, 1, 2), **FORMED)))
    rig.tell("E", MaskReady(rig.take(ComputeMask)[1].sequence, problem="it is stuck"))
    (failed,) = rig.seen(Failed)
    assert (failed.cause, "it is stuck" in failed.message) == ("invalid", True)
    rig.assert_nothing_held()
