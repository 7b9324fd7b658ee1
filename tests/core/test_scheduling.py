"""One engine: batching, chunks, the prefix cache across groups, and refusals."""

import math

import pytest

from ekiden.protocol.events import Settled, Transfer
from ekiden.protocol.messages import Abort, Submit
from ekiden.protocol.requests import Failed, Output, Sampling
from ekiden.protocol.scheduler_output import SchedulerOutput
from ekiden.sim.model import VOCAB_SIZE, answer
from tests.support.core_harness import (
    BLOCK,
    HYBRID,
    LAYOUTS,
    RECURRENT,
    WINDOWED,
    CoreHarness,
    generate,
    pair,
    prompt,
)

every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def lone(layout=LAYOUTS["dense"], **settings):
    rig = CoreHarness(layout)
    return rig, rig.start("E", **settings)


def reused(rig, name, tokens, **fields):
    """Serve a request, check its answer, and return how many tokens came from the cache."""
    request = generate(name, tokens, **fields)
    rig.send("E", Submit(request))
    rig.assert_exact(request)
    rig.assert_nothing_held()
    return rig.seen(Output)[-1].cached_tokens


def test_a_long_prompt_runs_in_chunks_beside_a_stream_that_misses_no_step():
    rig, _ = lone(max_num_batched_tokens=8)
    stream, long = generate("stream", prompt(1), 6), generate("long", prompt(30, 1), 1)
    rig.send("E", Submit(stream), Submit(long))
    rig.assert_exact(stream, long)
    sizes = [[len(chunk.tokens) for chunk in step.chunks] for step in rig.batches]
    assert sizes == [[1, 7], [1, 7], [1, 7], [1, 7], [1, 2], [1]]


@every_layout
def test_a_repeated_prompt_reuses_all_its_whole_blocks(layout):
    rig, _ = lone(layout)
    assert [reused(rig, name, prompt(23)) for name in "ab"] == [0, 20]


@every_layout
def test_the_next_turn_of_a_chat_reuses_the_last_answer_too(layout):
    rig, _ = lone(layout)
    reused(rig, "first", prompt(10), max_tokens=16)
    said, _ = rig.answer(generate("first", ()))
    assert reused(rig, "second", (*prompt(10), *said, *prompt(5, 1))) == 24


@every_layout
def test_a_shared_system_prompt_is_reused_once_prompts_have_forked_there(layout):
    rig, _ = lone(layout)
    found = [reused(rig, str(user), prompt(17) + prompt(9, user)) for user in (1, 2, 3)]
    has_state = layout in (RECURRENT, HYBRID)
    # The attention groups have the second one's prefix, but no snapshot was taken there yet.
    assert found == [0, 0 if has_state else 16, 16]


def test_a_long_answer_keeps_one_snapshot():
    rig, engine = lone(RECURRENT)
    reused(rig, "a", prompt(10), max_tokens=100)
    assert engine.status.blocks.cached == 2  # the other is the prompt's


def test_a_salt_keeps_one_users_prefix_from_another():
    rig, _ = lone()
    salts = ["", "mine", "yours", "mine"]
    found = [reused(rig, str(i), prompt(10), cache_salt=salt) for i, salt in enumerate(salts)]
    assert found == [0, 0, 0, 8]


def test_nothing_is_kept_with_caching_off():
    rig, engine = lone(HYBRID, prefix_caching=False)
    assert [reused(rig, name, prompt(23)) for name in "ab"] == [0, 0]
    assert engine.status.blocks.cached == 0


def test_eviction_takes_the_end_of_a_prefix_first():
    rig, _ = lone(blocks=6)
    reused(rig, "a", prompt(17), max_tokens=1)
    reused(rig, "b", prompt(13, variant=1), max_tokens=1)
    assert reused(rig, "again", prompt(17), max_tokens=1) == 8


@pytest.mark.parametrize("layout", [RECURRENT, HYBRID], ids=["recurrent", "hybrid"])
def test_whole_blocks_plus_one_token_are_exported_again_with_no_compute(layout):
    rig, _, decoder = pair(layout)
    tokens = prompt(3 * BLOCK + 1)
    tickets = [rig.export("P", tokens), rig.export("P", tokens)]
    assert len(rig.seen(SchedulerOutput)) == 1
    for name, ticket in zip("ab", tickets, strict=True):
        decoder = rig.start("D")
        request = generate(name, tokens, ticket=ticket)
        rig.send("D", Submit(request))
        rig.assert_exact(request)
        assert decoder.status.prompt_tokens.computed == 1
    rig.assert_nothing_held()


def test_a_load_that_fails_in_one_group_rewinds_them_all():
    rig, _, decoder = pair(HYBRID)
    rig.send("D", Submit(generate("earlier", prompt(9), 1)))
    request = generate("a", prompt(22))
    rig.hold(Transfer)
    rig.hand_off(request)
    _, transfer = rig.take(Transfer)
    rig.copy("D", Transfer(transfer.op, "tcp", transfer.endpoint, transfer.spans[:2]))
    rig.tell("D", Settled(transfer.op, False))
    rig.settle()
    rig.assert_exact(request)
    assert decoder.status.prompt_tokens.computed == 9 + 22 - 8
    rig.assert_nothing_held()


def test_a_windows_use_of_the_cache_stays_flat():
    rig, engine = lone(WINDOWED)
    rig.hold(SchedulerOutput)
    request, held = generate("a", prompt(6), max_tokens=60), set()
    rig.send("E", Submit(request))
    while rig.pending:
        held.add(engine.status.blocks.held)
        rig.carry_out(*rig.take(SchedulerOutput))
    rig.assert_exact(request)
    assert held == {2, 3}


@pytest.mark.parametrize(("layout", "sent"), [(RECURRENT, 1000), (WINDOWED, 200)])
@pytest.mark.parametrize("length", [10, 50, 402])
def test_state_and_windows_send_the_same_bytes_for_any_prompt(layout, sent, length):
    rig, _, decoder = pair(layout, blocks=3)
    request = generate("a", prompt(length))
    rig.hand_off(request)
    rig.assert_exact(request)
    assert decoder.status.loaded_bytes == sent


@every_layout
def test_a_prompts_logprobs_are_right_though_it_is_cached_chunked_and_offered_a_ticket(layout):
    rig, _, _ = pair(layout, max_num_batched_tokens=5)
    rig.send("D", Submit(generate("warm", prompt(18))))
    request = generate("a", prompt(18), prompt_logprobs=True, ticket=rig.export("P", prompt(18)))
    rig.send("D", Submit(request))
    logprobs = [asked for output in rig.seen(Output) for asked in output.prompt_logprobs]
    assert logprobs == answer(layout, request, 0)[1][:17]
    rig.assert_nothing_held()


def test_stop_tokens_end_an_answer_but_not_before_min_tokens():
    rig, _ = lone()
    stops = tuple(range(1, VOCAB_SIZE))
    request = generate("a", prompt(5), 50, min_tokens=7, stop_tokens=stops)
    rig.send("E", Submit(request))
    tokens, _ = rig.answer(request)
    assert tokens[:7] == [0] * 7
    assert tokens[-1] in stops
    assert rig.seen(Output)[-1].finish == "stop"


def test_the_other_choices_go_on_when_the_first_is_aborted_before_they_fork():
    rig, _ = lone(HYBRID, max_num_batched_tokens=4)
    rig.hold(SchedulerOutput)
    rig.send("E", Submit(generate("a", prompt(10), choices=(0, 1, 2))))
    rig.send("E", Abort("a", 0))
    rig.hold()
    rig.assert_exact(generate("a", prompt(10), choices=(1, 2)))
    rig.assert_nothing_held()


@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": ()},
        {"tokens": (VOCAB_SIZE,)},
        {"tokens": (-1,)},
        {"tokens": prompt(30)},
        {"max_tokens": 0},
        {"stop_tokens": (VOCAB_SIZE,)},
        {"choices": ()},
        {"choices": (1, 1)},
        {"output": (1,), "choices": (0, 1)},
        {"sampling": Sampling(temperature=math.nan)},
        {"sampling": Sampling(logit_bias=((-1, 1.0),))},
        {"sampling": Sampling(logprobs=10**6)},
    ],
    ids=str,
)
def test_what_can_never_be_served_is_refused_at_once_and_harms_nobody(fields):
    rig, _ = lone(blocks=8)
    good = generate("good", prompt(5))
    rig.send("E", Submit(generate("bad", **{"tokens": prompt(5)} | fields)), Submit(good))
    assert [(failed.id, failed.cause) for failed in rig.seen(Failed)] == [("bad", "invalid")]
    rig.assert_exact(good)


def test_the_queue_is_bounded():
    rig, _ = lone(max_waiting=3)
    rig.send("E", *(Submit(generate(str(i), prompt(5))) for i in range(5)))
    assert [(f.id, f.cause) for f in rig.seen(Failed)] == [("3", "overloaded"), ("4", "overloaded")]
