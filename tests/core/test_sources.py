"""Several sources for one request: stores, the peer, and the planner that divides the work."""

import random

import pytest

from ekiden.core.handoff.load_plan import LoadPlan, Segment, make_plan
from ekiden.core.handoff.stores import REFRESH_SECONDS
from ekiden.kv_cache.layout import Kind
from ekiden.kv_cache.prefix_cache import tail
from ekiden.protocol.events import Cancel, Fetch, Found, Lookup, Save, Settled, Transfer
from ekiden.protocol.messages import Abort, Claim, Submit
from tests.support.core_harness import BLOCK, DENSE, HYBRID, LAYOUTS, CoreHarness, generate, prompt

STORES = ("memory", "file")

every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


class StoreRig(CoreHarness):
    def __init__(self, layout, **stocked):
        """Each keyword stocks a store with a prompt of that many whole blocks."""
        super().__init__(layout)
        self.stored = {name: {} for name in STORES}
        for store, count in stocked.items():
            self.start("earlier", stores=(store,))
            self.send("earlier", Submit(generate("old", prompt(count * BLOCK + 1), max_tokens=1)))
        self.history.clear()
        self.prefiller, self.decoder = self.start("P"), self.start("D", stores=STORES)

    def carry_out(self, name, command):
        pools = self.nodes[name].model.pools
        match command:
            case Lookup(op, store, keys):
                self.tell(name, Found(op, tuple(key in self.stored[store] for key in keys)))
            case Fetch(op, store, entries):
                for e in entries:
                    pools[e.group][e.block] = self.stored[store][e.group, e.key].copy()
                self.tell(name, Settled(op, True))
            case Save(op, stores, entries):
                for store in stores:
                    for e in entries:
                        self.stored[store].setdefault((e.group, e.key), pools[e.group][e.block][:])
                self.tell(name, Settled(op, True))
            case _:
                super().carry_out(name, command)

    def submit_with_ticket(self, length):
        request = generate("a", prompt(length), ticket=self.export("P", prompt(length)))
        self.send("D", Submit(request))
        return request

    def assert_served(self, request, **loaded):
        self.assert_exact(request)
        assert self.decoder.status.prompt_tokens.loaded == loaded
        assert self.decoder.status.prompt_tokens.computed == len(request.prompt) - sum(
            loaded.values()
        )
        self.assert_nothing_held()


@every_layout
def test_a_peer_that_is_not_chosen_starts_nothing_and_its_lease_is_released(layout):
    rig = StoreRig(layout, file=5)
    request = rig.submit_with_ticket(5 * BLOCK + 1)
    rig.assert_served(request, file=5 * BLOCK)
    assert not rig.seen(Claim | Transfer)
    assert rig.prefiller.status.leases_ended == {"released": 1}


@every_layout
def test_a_store_that_is_not_chosen_starts_nothing(layout):
    rig = StoreRig(layout, memory=5, file=5)
    rig.assert_served(rig.submit_with_ticket(5 * BLOCK + 1), memory=5 * BLOCK)
    assert {fetch.store for fetch in rig.seen(Fetch)} == {"memory"}


@pytest.mark.parametrize("layout", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_each_token_comes_once_from_the_nearest_source_that_has_it(layout):
    rig = StoreRig(layout, memory=2, file=5)
    request = rig.submit_with_ticket(8 * BLOCK + 3)
    rig.assert_served(request, memory=2 * BLOCK, file=3 * BLOCK, tcp=3 * BLOCK + 2)
    filled = [e.block for fetch in rig.seen(Fetch) for e in fetch.entries if e.group == 0]
    filled += [block for transfer in rig.seen(Transfer) for block in transfer.spans[0].local]
    assert len(filled) == len(set(filled)) == 9


@every_layout
@pytest.mark.parametrize("fault", ["fails", "is slow"])
def test_each_source_gives_way_to_the_next_and_the_last_to_a_recompute(layout, fault):
    for failures, loaded in enumerate(["memory", "file", "tcp", None]):
        rig, late = StoreRig(layout, memory=5, file=5), []
        rig.hold(Fetch, Transfer)
        request = rig.submit_with_ticket(5 * BLOCK + 1)
        for _ in range(failures):
            _, read = rig.take(Fetch | Transfer)
            if fault == "fails":
                rig.tell("D", Settled(read.op, False))
                rig.settle()
            else:
                late.append(read)
                rig.wait(10.1)
        rig.hold()
        for read in late:
            assert read.op in [cancel.op for cancel in rig.seen(Cancel)]
            rig.carry_out("D", read)
        rig.assert_served(request, **{loaded: 5 * BLOCK} if loaded else {})


def test_a_store_that_never_answers_delays_a_request_by_a_second_at_most():
    rig = StoreRig(DENSE, file=5)
    rig.withhold = lambda command: isinstance(command, Lookup) and command.store == "memory"
    request = rig.submit_with_ticket(5 * BLOCK + 1)
    rig.wait(1.01)
    rig.hold()
    rig.assert_served(request, file=5 * BLOCK)


def test_blocks_are_saved_only_once_they_have_arrived_and_only_to_nearer_stores():
    rig = StoreRig(DENSE, file=2)
    rig.hold(Transfer)
    request = rig.submit_with_ticket(5 * BLOCK + 1)
    assert [(save.stores, len(save.entries)) for save in rig.seen(Save)] == [(("memory",), 2)]
    rig.hold()
    assert (rig.seen(Save)[1].stores, len(rig.seen(Save)[1].entries)) == (STORES, 3)
    rig.assert_served(request, file=2 * BLOCK, tcp=3 * BLOCK)


def test_what_a_connector_brings_is_saved_to_a_store_of_the_same_name():
    rig = StoreRig(DENSE)
    rig.prefiller = rig.start("P", endpoints={"memory": b"P"})
    rig.decoder = rig.start("D", endpoints={"memory": b"D"}, stores=STORES)
    rig.assert_served(rig.submit_with_ticket(5 * BLOCK + 1), memory=5 * BLOCK)
    assert [len(rig.stored[store]) for store in STORES] == [6, 6]  # one is the answer's


@every_layout
def test_a_prefix_in_use_is_kept_in_the_stores_and_no_request_waits_for_that(layout):
    rig = StoreRig(layout)

    def ask(name):
        rig.history.clear()
        request = generate(name, prompt(5 * BLOCK + 1), max_tokens=1)
        rig.send("D", Submit(request))
        rig.assert_exact(request)

    ask("first")
    ask("soon after")
    assert not rig.seen(Lookup | Save)
    rig.wait(REFRESH_SECONDS)
    rig.hold(Lookup)
    ask("while the stores are silent")
    rig.wait(REFRESH_SECONDS)
    assert [cancel.source for cancel in rig.seen(Cancel)] == list(STORES)
    rig.hold()
    rig.stored["file"].clear()
    ask("after one has lost it")
    assert [lookup.store for lookup in rig.seen(Lookup)] == list(STORES)
    assert [save.stores for save in rig.seen(Save)] == [("file",)]
    rig.assert_nothing_held()
    rig.decoder = rig.start("D", stores=("file",))
    ask("after a restart")
    assert rig.decoder.status.prompt_tokens.loaded == {"file": 5 * BLOCK}


def test_a_hang_up_with_a_load_and_a_save_pending_strands_nothing():
    rig = StoreRig(DENSE, file=2)
    rig.hold(Transfer, Save)
    rig.submit_with_ticket(5 * BLOCK + 1)
    rig.send("D", Abort("a", None))
    assert rig.decoder.status.blocks.held == 5
    assert rig.prefiller.status.leases == 0
    rig.hold()
    rig.assert_nothing_held()


def nothing(*_):
    return False


def test_a_plan_ends_at_the_last_snapshot_that_attention_reaches():
    attention = {(group, index) for group in (0, 1) for index in range(6)}
    offers = {"memory": attention | {(2, 7)}, "file": {(1, 2), (1, 3), (2, 3)}}
    plan = make_plan(HYBRID, nothing, offers, 0, 10 * BLOCK, nothing)
    assert plan == LoadPlan(
        0, (Segment("memory", 0, 4), Segment("file", 4, 4, tail=True)), 4 * BLOCK, False
    )
    assert make_plan(HYBRID, nothing, offers, 4 * BLOCK, 10 * BLOCK, nothing) is None


@every_layout
def test_any_plan_has_no_gap_or_overlap_and_asks_only_for_what_was_offered(layout):
    full = [number for number, group in enumerate(layout.groups) if group.kind is Kind.FULL]
    pairs, plans = [(g, i) for g in range(len(layout.groups)) for i in range(10)], 0
    for seed in range(300):
        rng = random.Random(seed)
        offers = {store: {pair for pair in pairs if rng.random() < 0.75} for store in STORES}
        here, target, peer = rng.randrange(3), rng.randrange(1, 10 * BLOCK), rng.random() < 0.3
        plan = make_plan(
            layout, lambda _, i, n=here: i < n, offers, 0, target, lambda _, pays=peer: pays
        )
        if plan is None:
            assert not peer
            continue
        plans, reached = plans + 1, plan.cached
        for segment in plan.segments:
            if segment.tail:
                assert segment.stop * BLOCK == plan.position
                wanted = {(g, i) for g, indices in tail(layout, segment.stop) for i in indices}
            else:
                assert reached == segment.start < segment.stop
                reached = segment.stop
                wanted = {(g, i) for g in full for i in range(segment.start, segment.stop)}
            assert wanted <= offers[segment.store]
        assert plan.position == target if plan.peer else 0 < plan.position <= target
        assert plan.peer or not full or reached * BLOCK == plan.position
    assert plans > 150


def test_a_preempted_request_loads_what_it_lost_from_a_store():
    rig = StoreRig(DENSE)
    engine = rig.start("D", blocks=20, stores=("file",))
    requests = [generate(str(i), prompt(24, i), 50) for i in range(2)]
    rig.send("D", *map(Submit, requests))
    rig.assert_exact(*requests)
    assert engine.status.preemptions == 1
    assert engine.status.prompt_tokens.loaded["file"] >= 24
    rig.assert_nothing_held()
