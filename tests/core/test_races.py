"""Life-cycle races, stranded memory and full pools."""

import pytest

from ekiden.core.handoff.granted_leases import MAX_AGE_TERMS
from ekiden.protocol.events import (
    Cancel,
    Disconnected,
    Fetch,
    Found,
    Lookup,
    Save,
    Settled,
    Stuck,
    Transfer,
)
from ekiden.protocol.messages import Abort, Claim, Confirmed, Offer, Reserved, Submit
from ekiden.protocol.requests import Export, Exported, Failed, Output, Request
from ekiden.protocol.scheduler_output import SchedulerOutput
from tests.support.core_harness import CLIENT, HYBRID, CoreHarness, generate, pair, prompt


def hang_up(rig, name, how):
    if how == "abort":
        rig.send(name, Abort("a"))
    else:
        rig.tell(name, Disconnected(CLIENT))
    rig.hold()


@pytest.mark.parametrize("how", ["abort", "disconnect"])
@pytest.mark.parametrize("phase", [Claim, Transfer, Confirmed, SchedulerOutput])
def test_a_hang_up_in_each_phase_of_a_load_leaves_nothing(phase, how):
    rig, _, _ = pair(HYBRID)
    ticket = rig.export("P", prompt(10))
    rig.hold(phase)
    rig.send("D", Submit(generate("a", prompt(10), ticket=ticket, choices=(0, 1))))
    hang_up(rig, "D", how)
    assert [output.finish for output in rig.seen(Output)] == ["abort", "abort"]
    rig.assert_nothing_held()


def test_a_hang_up_in_the_queue_releases_the_ticket():
    rig, prefiller, _ = pair(max_num_seqs=1)
    ticket = rig.export("P", prompt(10))
    rig.hold(SchedulerOutput)
    rig.send(
        "D", Submit(generate("ahead", prompt(3))), Submit(generate("a", prompt(10), ticket=ticket))
    )
    rig.send("D", Abort("a"))
    assert prefiller.status.leases == 0


def test_a_ticket_that_arrives_after_the_hang_up_is_released():
    rig, _, _ = pair()
    rig.send("D", Submit(generate("a", prompt(10)), remote_from=0), Abort("a"))
    rig.send("D", Offer("a", rig.export("P", prompt(10))))
    rig.assert_nothing_held()


def test_a_hang_up_during_an_export_ends_the_leases_on_its_parts():
    rig, prefiller, _ = pair(max_num_batched_tokens=8)
    rig.hold(SchedulerOutput)
    rig.send("P", Submit(Request("a", prompt(30), Export(in_parts=True))))
    rig.carry_out(*rig.take(SchedulerOutput))
    assert prefiller.status.leases == 1
    hang_up(rig, "P", "abort")
    rig.assert_nothing_held()


def test_a_hang_up_with_a_load_and_a_save_both_pending():
    rig, _, _ = pair()
    decoder = rig.start("D", stores=("near", "far"))
    request = generate("a", prompt(14), ticket=rig.export("P", prompt(14)))
    rig.hold(Lookup, Fetch, Save, Transfer)
    rig.send("D", Submit(request))
    near, far = rig.seen(Lookup)
    rig.tell("D", Found(near.op, (False,) * 3), Found(far.op, (True, False, False)))
    rig.tell("D", Settled(rig.take(Fetch)[1].op, True))
    rig.settle()
    (save,), (transfer,) = rig.seen(Save), rig.seen(Transfer)
    assert not {entry.block for entry in save.entries} & set(transfer.spans[0].local)
    rig.send("D", Abort("a"))
    assert decoder.status.blocks.held == 1 + 3
    rig.tell("D", Settled(save.op, True), Settled(transfer.op, False))
    rig.assert_nothing_held()


def test_blocks_that_are_still_arriving_are_not_saved():
    rig, _, _ = pair()
    rig.start("D", stores=("file",))
    rig.hold(Confirmed, Save)
    rig.send("D", Submit(generate("a", prompt(14), ticket=rig.export("P", prompt(14)))))
    rig.wait(2)  # the store never answers
    assert rig.seen(Transfer)
    assert not rig.seen(Save)
    rig.hold(Save)
    assert len(rig.seen(Save)[0].entries) == 3


@pytest.mark.parametrize("events", [(Stuck, Stuck, Settled), (Settled, Settled), (Settled, Stuck)])
def test_a_transfer_that_fails_twice_is_recomputed_once(events):
    rig, _, decoder = pair(HYBRID)
    request = generate("a", prompt(10))
    rig.hold(Transfer)
    rig.hand_off(request)
    op = rig.take(Transfer)[1].op
    for kind in events:
        rig.tell("D", Stuck(op) if kind is Stuck else Settled(op, False))
        rig.settle()
    rig.assert_exact(request)
    assert decoder.status.prompt_tokens.computed == 10
    rig.assert_nothing_held()


def test_late_bytes_of_an_aborted_request_miss_its_successor():
    rig, _, _ = pair()
    decoder = rig.start("D", blocks=8)
    rig.hold(Transfer)
    rig.hand_off(generate("a", prompt(10)))
    successor = generate("b", prompt(10, variant=1), max_tokens=8)
    rig.hold(Transfer, SchedulerOutput)
    rig.send("D", Abort("a"), Submit(successor))
    rig.carry_out(*rig.take(SchedulerOutput))
    assert rig.seen(Cancel)
    assert decoder.status.quarantined_blocks == 3
    rig.carry_out(*rig.take(Transfer))  # completes after its request has closed
    rig.hold()
    rig.assert_exact(successor)
    rig.assert_nothing_held()


def test_a_full_quarantine_stops_loads_and_not_requests():
    rig, _, decoder = pair(blocks=16)
    rig.hold(Transfer)
    requests = [generate(str(variant), prompt(10, variant)) for variant in range(4)]
    for request in requests:
        rig.hand_off(request)
        rig.wait(11)
    rig.assert_exact(*requests)
    assert (len(rig.seen(Transfer)), decoder.status.quarantined_blocks) == (2, 6)
    rig.hold()
    rig.assert_nothing_held()


def test_a_request_that_quarantine_keeps_out_is_sent_elsewhere():
    rig, _, _ = pair(blocks=4)
    rig.hold(Transfer)
    rig.hand_off(generate("a", prompt(10)))
    rig.wait(21)
    assert [failed.cause for failed in rig.seen(Failed)] == ["unavailable"]


def test_a_ticket_with_a_request_that_the_decoder_refuses_is_released():
    rig, _, _ = pair()
    ticket = rig.export("P", prompt(10))
    rig.send("D", Submit(generate("a", prompt(10), max_tokens=5000, ticket=ticket)))
    assert "5,010 tokens" in rig.seen(Failed)[0].message
    rig.assert_nothing_held()


@pytest.mark.parametrize(
    ("terms", "outcome"), [(MAX_AGE_TERMS - 1, "loaded"), (MAX_AGE_TERMS + 1, "stale")]
)
def test_renewals_outlast_a_long_queue_up_to_a_maximum_age_whatever_the_clocks_say(terms, outcome):
    rig, prefiller, decoder = pair(max_num_seqs=1)
    prefiller.clock_offset, decoder.clock_offset = 1e6, 3.0
    request = generate("a", prompt(10), ticket=rig.export("P", prompt(10)))
    rig.hold(SchedulerOutput)
    rig.send("D", Submit(generate("ahead", prompt(3, variant=1))), Submit(request))
    rig.wait(30 * terms)
    rig.hold()
    rig.assert_exact(request)
    assert decoder.status.handoffs == {outcome: 1}
    rig.assert_nothing_held()


def test_leases_may_pin_only_a_share_of_the_pool():
    rig, prefiller, _ = pair(blocks=16)
    tickets = [rig.export("P", prompt(17, variant)) for variant in range(5)]
    assert [ticket is not None for ticket in tickets] == [True, True, True, False, False]
    assert prefiller.status.blocks.held == 12


def test_a_lease_gives_way_to_a_request_that_waits_for_nothing_else():
    rig = CoreHarness()
    rig.start("P", blocks=4, prefix_caching=False)
    request = generate("a", prompt(12), ticket=rig.export("P", prompt(12)))
    rig.send("P", Submit(request))  # it would renew, for ever, the lease that keeps it out
    rig.wait(11)
    rig.assert_exact(request)
    rig.assert_nothing_held()


def test_an_export_preempted_before_its_last_step_still_hands_off():
    rig, _, decoder = pair()
    prefiller = rig.start("P", blocks=5, max_num_batched_tokens=4)
    stream = generate("stream", prompt(2, variant=1), max_tokens=8)
    rig.send("P", Submit(stream), Submit(Request("x", prompt(13 + 1), Export())))
    assert prefiller.status.preemptions == 1
    request = generate("a", prompt(14), ticket=rig.seen(Exported)[0].ticket)
    rig.send("D", Submit(request))
    rig.assert_exact(stream, request)
    assert decoder.status.handoffs == {"loaded": 1}
    rig.assert_nothing_held()


@pytest.mark.parametrize("caching", [True, False])
def test_loads_of_four_and_three_blocks_both_finish_in_a_pool_of_seven(caching):
    rig, _, _ = pair()
    decoder = rig.start("D", blocks=7, prefix_caching=caching)
    prompts = prompt(4 * 4 + 1), prompt(3 * 4 + 1, variant=1)
    requests = [generate(str(len(p)), p, ticket=rig.export("P", p)) for p in prompts]
    rig.send("D", *map(Submit, requests))
    rig.assert_exact(*requests)
    assert decoder.status.handoffs == {"loaded": 2}
    rig.assert_nothing_held()


def test_a_request_preempted_after_its_load_does_not_use_its_ticket_again():
    rig, _, _ = pair()
    decoder = rig.start("D", blocks=6, prefix_caching=False)
    prompts = prompt(10), prompt(10, variant=1)
    requests = [generate(str(p[0]), p, 12, ticket=rig.export("P", p)) for p in prompts]
    rig.send("D", *map(Submit, requests))
    rig.assert_exact(*requests)
    assert decoder.status.preemptions
    assert len(rig.seen(Claim)) == 2
    rig.assert_nothing_held()


def test_a_cache_that_arrives_when_the_step_is_full_waits_for_the_next():
    rig, _, _ = pair()
    decoder = rig.start("D", max_num_batched_tokens=1)
    stream, request = generate("stream", prompt(1), 12), generate("a", prompt(10, variant=1))
    ticket = rig.export("P", request.prompt)
    rig.send("D", Submit(request, remote_from=0))
    rig.send("D", Submit(stream), Offer("a", ticket))
    rig.assert_exact(stream, request)
    assert decoder.status.prompt_tokens.computed == 2
    rig.assert_nothing_held()


def test_a_request_that_holds_memory_goes_before_a_head_that_does_not_fit():
    rig, _, _ = pair(blocks=6)
    holder, head = generate("holder", prompt(10)), generate("head", prompt(18, variant=1))
    rig.send("D", Submit(holder, remote_from=0), Submit(head))
    assert not rig.seen(Output)
    rig.send("D", Offer("holder", rig.export("P", holder.prompt)))
    rig.assert_exact(holder, head)
    rig.assert_nothing_held()


def test_tight_pools_that_admit_in_opposite_orders_do_not_deadlock():
    rig, _, _ = pair(blocks=5)
    a, b = generate("a", prompt(14)), generate("b", prompt(14, variant=1))
    ticket = rig.export("P", a.prompt)
    rig.send("D", Submit(b, remote_from=0), Submit(generate("a", a.prompt, ticket=ticket)))
    rig.send("P", Submit(Request("b", b.prompt, Export())))
    assert rig.seen(Reserved) == [Reserved("b")]
    rig.wait(11)
    rig.send("D", Offer("b", rig.seen(Exported)[-1].ticket))
    rig.assert_exact(a, b)
    rig.assert_nothing_held()
