import random
from collections import Counter

import pytest

from ekiden.core.speculation import NgramProposer
from ekiden.protocol.messages import Submit
from ekiden.protocol.persistent_batch import PersistentBatch
from ekiden.protocol.requests import Sampling
from ekiden.protocol.scheduler_output import SchedulerOutput
from ekiden.sim.drafter import VirtualDrafter
from tests.support.core_harness import LAYOUTS, CoreHarness, generate, prompt

REPETITIVE = Sampling(seed=4, logprobs=0)  # the digest model mostly repeats itself on even seeds


@pytest.mark.parametrize("name", LAYOUTS)
def test_draft_tokens_save_steps_and_change_nothing_but_are_never_made_on_recurrent_state(name):
    rig = CoreHarness(LAYOUTS[name])
    engine = rig.start("E", speculation_rows=12)
    request = generate("a", prompt(5), 120, REPETITIVE, min_tokens=60, stop_tokens=(0,))
    rig.send("E", Submit(request))
    rig.assert_exact(request)
    rig.assert_nothing_held()
    drafted, steps = engine.status.drafted_tokens, len(rig.seen(SchedulerOutput))
    if name in ("recurrent", "hybrid"):
        assert not drafted
    else:
        assert min(drafted["right"], drafted["wrong"]) > 5
        assert steps < len(rig.answer(request)[0]) - 5


@pytest.mark.parametrize("name", ["dense", "windowed"])
def test_only_the_granted_rows_that_a_draft_model_fills_count_as_draft_tokens(name):
    rig, counts = CoreHarness(LAYOUTS[name]), Counter()
    engine = rig.start("E", speculation_rows=12, has_draft_model=True)
    engine.batch = PersistentBatch(1, VirtualDrafter(rig.layout, random.Random(0), counts))
    request = generate("a", prompt(5), 120)
    rig.send("E", Submit(request))
    rig.assert_exact(request)
    rig.assert_nothing_held()
    drafted = engine.status.drafted_tokens
    rows = sum(batch.chunks[0].sample.num_draft_tokens for batch in rig.batches)
    assert drafted["right"] + drafted["wrong"] == rows >= counts["draft model's token"] > 50
    assert drafted["right"] == 120 - len(rig.batches) > 20
    assert counts["unused draft row"] > 50


def test_a_long_n_gram_match_leaves_the_draft_model_nothing_to_do():
    rig = CoreHarness()
    rig.start("E", speculation_rows=12, has_draft_model=True)
    request = generate("a", prompt(5), 200, REPETITIVE)
    rig.send("E", Submit(request))
    tokens = bytes([*request.prompt, *rig.answer(request)[0]])
    granted = Counter()
    for step in rig.seen(SchedulerOutput)[1:-1]:
        (each,) = step.scheduled
        is_copying = tokens[each.start - 5 : each.start + 1] in tokens[: each.start]
        granted[is_copying, each.draft_grant is not None] += 1
    assert set(granted) == {(True, False), (False, True)}


def test_a_full_step_takes_no_draft_tokens():
    rig = CoreHarness()
    engine = rig.start("E", blocks=256, speculation_rows=12)
    rig.send("E", *(Submit(generate(str(i), prompt(5, i), 40, REPETITIVE)) for i in range(12)))
    assert not engine.status.drafted_tokens


def test_a_draft_is_what_followed_last_time_and_grows_while_it_is_right():
    text = list(range(100, 140))
    tokens = [*text, 7, *text[:6]]
    proposer, sizes = NgramProposer(tokens), []
    for _ in range(3):
        draft = proposer.propose(limit=20)
        assert draft == text[len(tokens) - 41 :][: len(draft)]
        proposer.learn(len(draft), accepted=len(draft))
        tokens += draft
        sizes.append(len(draft))
    assert sizes == [2, 5, 11]


@pytest.mark.parametrize("tokens", [[5], [5, 5], [1, 2, 3, 4, 2, 3], list(range(50))])
def test_there_is_no_draft_without_three_tokens_that_have_appeared_before(tokens):
    assert NgramProposer(tokens).propose(limit=5) == []
