"""Divides a missing prefix among the stores and the peer. Each block goes to one source."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass

from ekiden.kv_cache.layout import Kind, Layout
from ekiden.kv_cache.prefix_cache import Has, full_run, last_tail


@dataclass(frozen=True)
class Segment:
    """One store's share: blocks [start, stop) of the full-attention groups, or its tail.

    The tail is what the other groups need to resume at `stop`: a window, or a state snapshot.
    """

    store: str
    start: int
    stop: int
    tail: bool = False


@dataclass(frozen=True)
class LoadPlan:
    cached: int  # full-attention blocks that are here already
    segments: tuple[Segment, ...]
    position: int  # where the sequence stands when all is loaded
    peer: bool  # after the segments, a peer supplies all the rest


def make_plan(
    layout: Layout,
    local: Has,
    offers: Mapping[str, Set[tuple[int, int]]],
    resumable: int,
    target: int,
    peer_pays: Callable[[int], bool],
) -> LoadPlan | None:
    """Plan the way to `target`, or return None if nothing beats going on from `resumable`.

    `offers` is nearest first. `peer_pays` says whether to ask the peer for what follows a position.
    """
    size, limit = layout.block_size, target // layout.block_size
    stores = {store: _has(offer) for store, offer in offers.items()}
    cached = 0
    segments: list[Segment] = []
    if any(group.kind is Kind.FULL for group in layout.groups):
        cached = full_run(layout, local, 0, limit)
        segments = _cover(layout, stores, cached, limit)
        limit = segments[-1].stop if segments else cached
    tails = {store: last_tail(layout, has, limit) for store, has in stores.items()}
    count = max(tails.values(), default=0)
    reach = max(count * size, resumable)
    if reach < target and peer_pays(reach):
        return LoadPlan(cached, tuple(segments), target, peer=True)
    if reach == resumable:
        return None
    segments = [
        Segment(segment.store, segment.start, min(segment.stop, count))
        for segment in segments
        if segment.start < count
    ]
    if any(group.kind is not Kind.FULL for group in layout.groups):
        nearest = next(store for store in tails if tails[store] == count)
        segments.append(Segment(nearest, count, count, tail=True))
    return LoadPlan(min(cached, count), tuple(segments), reach, peer=False)


def _cover(layout: Layout, stores: Mapping[str, Has], start: int, limit: int) -> list[Segment]:
    segments: list[Segment] = []
    while True:
        runs = (Segment(s, start, full_run(layout, has, start, limit)) for s, has in stores.items())
        segment = next((segment for segment in runs if segment.stop > start), None)
        if segment is None:
            return segments
        segments.append(segment)
        start = segment.stop


def _has(offer: Set[tuple[int, int]]) -> Has:
    return lambda group, index: (group, index) in offer
