"""Hand-offs that go well, and tickets that must not be taken on trust."""

import pytest
from msgspec.structs import replace

from ekiden.protocol.events import Transfer, Warn
from ekiden.protocol.messages import Claim, Confirmed, Offer, Release, Renew, Reserved, Submit
from ekiden.protocol.requests import Export, Exported, Output, Request
from ekiden.protocol.scheduler_output import SchedulerOutput
from ekiden.protocol.tickets import UNREADABLE
from tests.support.core_harness import BLOCK, HYBRID, LAYOUTS, generate, pair, prompt

every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@every_layout
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 40])
def test_the_decoder_computes_only_the_last_token(layout, length):
    rig, prefiller, decoder = pair(layout)
    request = generate("a", prompt(length))
    rig.hand_off(request)
    rig.assert_exact(request)
    assert decoder.status.prompt_tokens.computed == 1
    assert prefiller.status.prompt_tokens.computed == length - 1
    rig.assert_nothing_held()


def test_a_one_token_export_makes_no_lease_and_no_ticket():
    rig, _, _ = pair()
    assert rig.export("P", prompt(1)) is None
    assert not rig.seen(SchedulerOutput)
    rig.assert_nothing_held()


def test_full_local_hit_still_releases_the_prefillers_lease():
    rig, _, decoder = pair()
    tokens = prompt(3 * BLOCK + 1)
    rig.send("D", Submit(generate("first", tokens)))
    again = generate("again", tokens, ticket=rig.export("P", tokens))
    rig.send("D", Submit(again))
    rig.assert_exact(again)
    assert not rig.seen(Transfer)
    assert decoder.status.handoffs == {"unneeded": 1}
    rig.assert_nothing_held()


def test_only_what_the_decoder_lacks_is_sent():
    rig, _, decoder = pair()
    rig.send("D", Submit(generate("first", prompt(9))))
    request = generate("longer", prompt(20))
    rig.hand_off(request)
    rig.assert_exact(request)
    assert decoder.status.prompt_tokens.loaded == {"tcp": 19 - 8}
    assert decoder.status.loaded_bytes == 3 * 100


def test_short_and_cached_prompts_stay_on_the_decoder():
    rig, _, _ = pair()
    rig.send("D", Submit(generate("short", prompt(9)), remote_from=10))
    rig.send("D", Submit(generate("mostly cached", prompt(17)), remote_from=10))
    rig.send("D", Submit(generate("long", prompt(10, variant=1)), remote_from=10))
    assert rig.seen(Reserved) == [Reserved("long")]


@every_layout
@pytest.mark.parametrize("caching", [True, False])
def test_three_choices_share_one_prefill_and_one_transfer(layout, caching):
    rig, prefiller, decoder = pair(layout, prefix_caching=caching)
    request = generate("a", prompt(15), max_tokens=8, choices=(0, 1, 2))
    rig.hand_off(request)
    rig.assert_exact(request)
    assert len({tuple(rig.answer(request, choice)[0]) for choice in range(3)}) == 3
    assert len(rig.seen(Transfer)) == 1
    assert (prefiller.status.prompt_tokens.computed, decoder.status.prompt_tokens.computed) == (
        14,
        3,
    )
    rig.assert_nothing_held()


def test_cached_tokens_are_what_nobody_computed():
    rig, _, _ = pair()
    rig.hand_off(generate("cold", prompt(14)))
    rig.start("D")
    rig.hand_off(generate("warm on the prefiller", prompt(14)))
    cached = {output.id: output.cached_tokens for output in rig.seen(Output)}
    assert cached == {"cold": 0, "warm on the prefiller": 12}


@pytest.mark.parametrize("layout", [LAYOUTS["dense"], HYBRID], ids=["dense", "hybrid"])
def test_the_decoder_pulls_finished_chunks_while_the_prefill_goes_on(layout):
    rig, _, decoder = pair(layout, max_num_batched_tokens=8)
    request = generate("a", prompt(30))
    rig.send("D", Submit(request, remote_from=0))
    rig.hold(SchedulerOutput)
    rig.send("P", Submit(Request("a", request.prompt, Export(in_parts=True))))
    loaded = []
    while not (rig.seen(Exported) and rig.seen(Exported)[-1].final):
        rig.carry_out(*rig.take(SchedulerOutput))
        rig.send("D", Offer("a", rig.seen(Exported)[-1].ticket))
        loaded.append(decoder.status.prompt_tokens.loaded["tcp"])
    rig.hold()
    assert loaded[:3] == [8, 16, 24]
    assert loaded[-1] == 29
    rig.assert_exact(request)
    rig.assert_nothing_held()


@every_layout
def test_a_ticket_used_again_after_its_blocks_served_another_is_recomputed(layout):
    rig, _, _ = pair(layout, blocks=4, prefix_caching=False)
    ticket = rig.export("P", prompt(10))
    first, retry = (generate(name, prompt(10), ticket=ticket) for name in ("first", "retry"))
    rig.send("D", Submit(first))
    rig.send("P", Submit(generate("secret", prompt(10, variant=1))))
    rig.send("D", Submit(retry))
    rig.assert_exact(first, retry)
    assert rig.nodes["D"].status.handoffs == {"loaded": 1, "stale": 1}
    rig.assert_nothing_held()


def test_an_idle_prefiller_ends_a_lease_that_nobody_came_for():
    rig, prefiller, decoder = pair()
    request = generate("late", prompt(10), ticket=rig.export("P", prompt(10)))
    rig.wait(29)
    assert prefiller.status.leases == 1
    rig.wait(2)
    rig.assert_nothing_held()
    rig.send("D", Submit(request))
    rig.assert_exact(request)
    assert decoder.status.handoffs == {"stale": 1}


@every_layout
def test_a_lease_that_ends_during_the_read_spoils_it(layout):
    rig, _, decoder = pair(layout, blocks=4, lease_seconds=1, prefix_caching=False)
    request = generate("a", prompt(10), ticket=rig.export("P", prompt(10)))
    rig.hold(Transfer, Renew)
    rig.send("D", Submit(request))
    rig.wait(2)
    rig.send("P", Submit(generate("secret", prompt(10, variant=1))))
    rig.hold()  # the renewals arrive too, late, and revive nothing
    rig.assert_exact(request)
    assert decoder.status.handoffs == {"stale": 1}
    rig.assert_nothing_held()


def test_a_read_that_is_never_confirmed_is_never_used():
    rig, _, decoder = pair()
    rig.hold(Confirmed)
    request = generate("a", prompt(10))
    rig.hand_off(request)
    assert not rig.seen(Output)
    rig.wait(11)
    rig.hold()
    rig.assert_exact(request)
    assert decoder.status.prompt_tokens.computed == 10
    assert decoder.status.handoffs == {"timed_out": 1}


@pytest.mark.parametrize(
    "other", [{"tokens": prompt(10, variant=1)}, {"tokens": prompt(12)}, {"cache_salt": "mine"}]
)
def test_a_ticket_for_other_tokens_is_released_and_ignored(other):
    rig, _, decoder = pair()
    ticket = rig.export("P", prompt(10))
    request = generate("a", **{"tokens": prompt(10)} | other, ticket=ticket)
    rig.send("D", Submit(request))
    rig.assert_exact(request)
    assert decoder.status.handoffs == {"other_tokens": 1}
    rig.assert_nothing_held()


@pytest.mark.parametrize(
    "change", [{"address": "elsewhere"}, {"tokens": 8}, {"signature": ""}, None]
)
def test_a_forged_ticket_makes_the_worker_connect_nowhere(change):
    rig, _, decoder = pair()
    ticket = rig.export("P", prompt(10))
    request = generate("a", prompt(10), ticket=replace(ticket, **change) if change else UNREADABLE)
    rig.send("D", Submit(request))
    rig.assert_exact(request)
    assert not rig.seen((Claim, Release, Renew))
    assert decoder.status.handoffs == {"forged": 1}


@pytest.mark.parametrize(("field", "value"), [("weights", "b"), ("dtype", "b"), ("block_size", 8)])
def test_workers_that_differ_recompute_with_one_warning_that_names_the_field(field, value):
    rig, prefiller, decoder = pair()
    rig.start(
        "P",
        fingerprint=replace(prefiller.config.fingerprint, **{field: value}),
        prefix_caching=False,
    )
    requests = [generate(name, prompt(10, variant)) for variant, name in enumerate("ab")]
    for request in requests:
        rig.hand_off(request)
    rig.assert_exact(*requests)
    (warning,) = rig.seen(Warn)
    assert field in warning.text
    assert decoder.status.handoffs == {"mismatched": 2}
    rig.assert_nothing_held()


def test_a_restarted_prefiller_refuses_old_tickets_and_honours_new_ones():
    rig, _, decoder = pair()
    old = generate("old", prompt(10), ticket=rig.export("P", prompt(10)))
    rig.start("P")
    new = generate("new", prompt(10, 1), ticket=rig.export("P", prompt(10, 1)))
    assert old.ticket.lease.serial == new.ticket.lease.serial
    rig.send("D", Submit(old), Submit(new))
    rig.assert_exact(old, new)
    assert decoder.status.handoffs == {"stale": 1, "loaded": 1}
    rig.assert_nothing_held()
