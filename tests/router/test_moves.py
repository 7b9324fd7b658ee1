"""KV cache goes where it is needed: moved streams, copied prefixes, and changes of role."""

from itertools import pairwise
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from ekiden.protocol.costs import Targets
from ekiden.protocol.events import Settled, Transfer
from ekiden.protocol.messages import Handover, Submit
from ekiden.router.events import Stop
from tests.support.core_harness import BLOCK, DENSE, HYBRID, LAYOUTS, RECURRENT, generate, prompt
from tests.support.routed_harness import COSTS, RoutedHarness

every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
SLOW_LINK = replace(COSTS, byte=1e-4)  # over which a move starts with a pre-copy


def draining_stream(layout, **settings):
    rig, request = RoutedHarness(layout, ["D1"], **settings), generate("a", prompt(50), 40)
    rig.ask(request)
    rig.step(11)
    rig.join("D2")
    return rig, request


@every_layout
@pytest.mark.parametrize("costs", [COSTS, SLOW_LINK], ids=["direct", "pre-copy"])
@pytest.mark.parametrize("caching", [True, False], ids=["cached", "uncached"])
def test_a_moved_stream_keeps_its_bits_recomputes_under_a_block_and_barely_pauses(
    layout, costs, caching
):
    rig, request = draining_stream(layout, costs=costs, prefix_caching=caching)
    rig.drain("D1")
    rig.finish()
    rig.assert_exact(request)
    assert rig.router.decisions["stream_moved"] == 1
    assert rig.nodes["D2"].status.generated_tokens > 20
    assert sum(len(chunk.tokens) for batch in rig.batches for chunk in batch.chunks) < 90 + BLOCK
    assert max(b - a for a, b in pairwise(rig.token_rounds["a", 0])) < 3
    rig.assert_nothing_held()


def test_a_stream_goes_on_during_the_pre_copy_and_only_the_rest_moves_in_its_pause():
    rig, request = draining_stream(DENSE, costs=SLOW_LINK)
    rig.hold(Transfer)
    rig.drain("D1")
    before = len(rig.delivered)
    rig.step(3)
    assert (len(rig.delivered), rig.seen(Handover)) == (before + 3, [])
    rig.hold()
    rig.finish()
    rig.assert_exact(request)
    first, second = (len(transfer.spans[0].local) for transfer in rig.seen(Transfer))
    assert first >= 50 // BLOCK
    assert second <= 3


@every_layout
def test_a_move_whose_transfer_fails_costs_a_recompute(layout):
    rig, request = draining_stream(layout, costs=replace(COSTS, byte=0))
    rig.hold(Transfer)
    rig.drain("D1")
    rig.step(2)
    name, transfer = rig.take(Transfer)
    rig.tell(name, Settled(transfer.op, False))
    rig.finish()
    rig.assert_exact(request)
    assert rig.computed()["D2"] == 50
    rig.assert_nothing_held()


@pytest.mark.parametrize("costs", [COSTS, SLOW_LINK], ids=["direct", "pre-copy"])
@pytest.mark.parametrize("rounds", [0, 1, 2])
@pytest.mark.parametrize("mishap", ["D1", "D2", "abort"])
def test_a_move_that_is_interrupted_strands_nothing(costs, rounds, mishap):
    rig, request = draining_stream(HYBRID, costs=costs)
    rig.hold(Transfer)
    rig.drain("D1")
    rig.step(rounds)
    if mishap == "abort":
        rig.route(Stop("a"))
    else:
        rig.lose(mishap)
    rig.hold()
    rig.finish()
    if mishap != "abort":
        rig.assert_exact(request)
    rig.assert_nothing_held()


def test_streams_spread_to_a_worker_that_joins_and_then_stay():
    rig = RoutedHarness(DENSE, ["D1"])
    requests = [generate(str(i), prompt(9, i), 150) for i in range(12)]
    rig.ask(*requests)
    rig.step(30)
    rig.join("D2")
    rig.step(60)
    moved = rig.router.decisions["stream_moved"]
    assert 3 <= rig.nodes["D2"].status.requests.running == moved <= 6
    rig.finish()
    rig.assert_exact(*requests)


@every_layout
def test_the_next_turn_of_a_chat_reuses_what_the_decode_worker_wrote(layout):
    rig, first = RoutedHarness(layout, ["P", "D1", "D2"]), generate("1", prompt(40), 120)
    rig.ask(first)
    rig.finish()
    before = sum(rig.computed().values())
    second = generate("2", (*first.prompt, *rig.answer(first)[0], *prompt(30, 1)))
    rig.ask(second)
    rig.finish()
    rig.assert_exact(second)
    assert sum(rig.computed().values()) - before <= 30 + BLOCK
    rig.assert_nothing_held()


@every_layout
def test_requests_that_share_a_cached_prefix_spread_and_copy_it(layout):
    workers = ["D1", "D2", "D3", "D4"]
    rig, shared = RoutedHarness(layout, workers, max_num_seqs=8), prompt(400)
    rig.ask(generate("first", (*shared, 1), 1))
    rig.finish()
    requests = [generate(str(i), shared + prompt(3, i), 30) for i in range(24)]
    rig.ask(*requests)
    rig.step(6)
    counts = [rig.nodes[name].status.requests for name in workers]
    assert all(count.running >= 3 and not count.waiting for count in counts)
    rig.finish()
    rig.assert_exact(*requests)
    assert sum(rig.computed().values()) <= 401 + 24 * 3
    if layout is not RECURRENT:  # where each sequence needs a state of its own
        assert [rig.loaded(name) for name in workers] == [0, 400, 400, 400]
    rig.assert_nothing_held()


def test_a_prefix_is_computed_again_where_a_copy_would_be_slower():
    rig = RoutedHarness(DENSE, ["D1", "D2"], max_num_seqs=1, costs=replace(COSTS, byte=1e-3))
    rig.ask(generate("first", prompt(100), 1))
    rig.finish()
    rig.ask(*(generate(str(i), prompt(100), 90) for i in range(2)))
    rig.finish()
    assert (rig.computed()["D2"], rig.loaded("D2")) == (100, 0)


@pytest.mark.parametrize("layout", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_new_prefix_that_a_burst_shares_is_moved_and_held_once(layout):
    rig = RoutedHarness(layout, ["P", "D"], handoff_from=0, max_num_seqs=32, blocks=2048)
    requests = [generate(str(i), prompt(400) + prompt(3, i), 60) for i in range(32)]
    rig.ask(*requests)
    held = 0
    while rig.router.requests:
        rig.step()
        held = max(held, rig.nodes["D"].status.pools[0].blocks.held)
    rig.assert_exact(*requests)
    assert rig.loaded("D") <= 400 + 32 * 3
    assert held <= (400 + 32 * 64) // BLOCK


def test_the_choices_of_a_request_share_its_prompt_after_a_failover():
    rig = RoutedHarness(DENSE, ["D1"], max_num_seqs=32, blocks=4096)
    request = generate("a", prompt(400), 20, choices=tuple(range(32)))
    rig.ask(request)
    while len(rig.delivered) < 3 * 32:
        rig.step()
    rig.join("D2")
    rig.lose("D1")
    held = 0
    while rig.router.requests:
        rig.step()
        held = max(held, rig.nodes["D2"].status.blocks.held)
    rig.assert_exact(request)
    assert held <= (400 + 32 * 24) // BLOCK
    assert rig.computed()["D2"] <= 400 + 32 * 8


def test_roles_follow_a_load_that_shifts_from_prompts_to_answers():
    rig = RoutedHarness(DENSE, ["W1", "W2", "W3", "W4"], Targets(0.2, 0.04), max_num_seqs=8)
    requests = []

    def prefill_workers_after(count, tokens_in, tokens_out, rounds_apart):
        for _ in range(count):
            name = str(len(requests))
            requests.append(generate(name, prompt(tokens_in), tokens_out, cache_salt=name))
            rig.ask(requests[-1])
            rig.step(rounds_apart)
        return sum(worker.role == "prefill" for worker in rig.router.workers.values())

    assert prefill_workers_after(15, 150, 2, 10) == 3
    assert prefill_workers_after(80, 4, 60, 2) == 0
    assert prefill_workers_after(25, 150, 2, 10) == 3
    rig.finish()
    rig.assert_exact(*requests)
    rig.assert_nothing_held()


def test_the_prefill_for_a_stream_that_failed_over_is_not_taken_for_a_late_prompt():
    rig = RoutedHarness(DENSE, ["P", "D1"], Targets(ttft_seconds=0.3), handoff_from=0)
    stream = generate("stream", prompt(20), 100)
    rig.ask(stream)
    rig.step(50)
    rig.join("D2")
    rig.tell = spy = Mock(wraps=rig.tell)
    rig.lose("D1")
    rig.finish()
    rig.assert_exact(stream)
    told = [event for call in spy.call_args_list if call.args[0] == "P" for event in call.args[1:]]
    (export,) = (e.message for e in told if isinstance(getattr(e, "message", None), Submit))
    assert export.waited_seconds == 0


def test_a_stream_that_fits_nowhere_else_keeps_no_other_on_a_draining_worker():
    rig = RoutedHarness(DENSE, ["D1"])
    requests = [generate("short", prompt(9), 40), generate("long", prompt(9, 1), 200)]
    rig.ask(*requests)
    rig.step(5)
    rig.join("D2", max_model_len=100)
    rig.drain("D1")
    rig.finish()
    rig.assert_exact(*requests)
    assert rig.router.decisions["stream_moved"] == 1
