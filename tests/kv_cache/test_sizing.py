import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden.errors import EkidenError
from ekiden.kv_cache.layout import Group, Kind, Layout
from ekiden.kv_cache.prefix_cache import resume_position
from ekiden.kv_cache.sizing import longest_sequence, size_pools

sizes = st.integers(1, 10**6)
groups = st.one_of(
    st.builds(Group, st.sampled_from([Kind.FULL, Kind.STATE]), sizes),
    st.builds(Group, st.just(Kind.WINDOW), sizes, st.integers(1, 40)),
)
layouts = st.builds(
    Layout, st.lists(groups, min_size=1, max_size=3).map(tuple), st.integers(1, 16), st.just("")
)


@settings(derandomize=True, deadline=None)
@given(layouts, st.integers(3 * 10**6, 10**11), st.integers(2, 10**6))
def test_pools_use_the_budget_and_no_more(layout, budget, max_model_len):
    totals = size_pools(layout, budget, max_model_len)
    used = sum(n * group.block_bytes for n, group in zip(totals, layout.groups, strict=True))
    assert budget - min(group.block_bytes for group in layout.groups) < used <= budget
    assert 1 <= longest_sequence(layout, totals, max_model_len) <= max_model_len


def test_a_very_long_context_leaves_room_for_several_states():
    layout = Layout((Group(Kind.FULL, 10**5), Group(Kind.STATE, 10**7)), 16, "")
    attention, states = size_pools(layout, 10**9, 10**6)
    assert attention > 7000
    assert states > 16


def test_a_budget_below_one_block_names_the_flag():
    with pytest.raises(EkidenError, match=r"needs at least 4,096.*--kv-cache-memory-bytes"):
        size_pools(Layout((Group(Kind.FULL, 4096),), 16, ""), 4000, 100)


def test_attention_up_to_96_and_snapshots_at_64_and_128_resume_at_64():
    layout = Layout((Group(Kind.FULL, 1), Group(Kind.STATE, 1)), 16, "")
    cached = {*((0, index) for index in range(6)), (1, 3), (1, 7)}
    assert resume_position(layout, lambda *pair: pair in cached, 200) == 64


@settings(derandomize=True, deadline=None)
@given(
    layouts,
    st.sets(st.tuples(st.integers(0, 2), st.integers(0, 11)), max_size=8),
    st.integers(0, 12),
)
def test_the_resume_position_is_the_greatest_that_every_group_can_serve(layout, missing, count):
    def valid(blocks):
        position = blocks * layout.block_size
        return not blocks or not any(
            (number, index) in missing
            for number, group in enumerate(layout.groups)
            for index in (
                [blocks - 1] if group.kind is Kind.STATE else layout.needed(group, position)
            )
        )

    best = max(filter(valid, range(count + 1))) * layout.block_size
    assert resume_position(layout, lambda *p: p not in missing, count * layout.block_size) == best
