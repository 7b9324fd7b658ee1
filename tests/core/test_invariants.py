"""The core's checks on itself."""

import ast
from pathlib import Path

import pytest

from ekiden import core
from ekiden.core.context import Context, InvariantError
from ekiden.core.sequence import TRANSITIONS, Cause, Phase, SequenceState
from ekiden.protocol.messages import Submit
from ekiden.protocol.scheduler_output import SchedulerOutput, StepDone
from tests.support.core_harness import CLIENT, CoreHarness, generate, prompt


@pytest.mark.parametrize("phase", Phase)
def test_every_transition_that_is_not_in_the_table_raises(phase):
    config = CoreHarness().start("E").config
    sequence = SequenceState(Context(config), CLIENT, generate("a", prompt(3)), 0)
    sequence.phase = phase
    for cause in (cause for cause in Cause if (phase, cause) not in TRANSITIONS):
        with pytest.raises(InvariantError, match=f"{cause.name} is illegal for a {phase.name}"):
            sequence.transition(cause)


def test_an_idle_engine_notices_a_block_that_is_still_held():
    rig = CoreHarness()
    rig.start("E").core.block_pool.allocate(("forgotten", 1), 0, 1)
    with pytest.raises(InvariantError, match=r"held by .*forgotten"):
        rig.send("E", Submit(generate("a", prompt(5))))


def test_steps_must_finish_in_order():
    rig = CoreHarness()
    rig.start("E", max_num_batched_tokens=4)
    rig.hold(SchedulerOutput)
    rig.send("E", Submit(generate("a", prompt(20))))
    _, second = rig.seen(SchedulerOutput)
    with pytest.raises(InvariantError, match="out of turn"):
        rig.tell("E", StepDone(second.id, ()))


def test_no_part_of_the_core_assigns_to_a_sequence_or_to_another_part():
    """Besides `self`, only records that a part keeps for itself are assigned to."""
    own_records = {"chunk", "step", "usage", "held", "load", "peer", "reservation"}
    found = []
    for path in Path(core.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                owner = ast.unparse(node.value)
                in_own_table = owner.startswith("self._") and isinstance(node.value, ast.Subscript)
                if owner not in {"self", *own_records} and not in_own_table:
                    found.append(f"{path.name}:{node.lineno} {ast.unparse(node)}")
    assert found == []
