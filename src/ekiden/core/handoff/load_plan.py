"""Divides a missing prefix among the stores and the peer. Each block goes to one source."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass

from ekiden.kv_cache.layout import Kind, Layout
from ekiden.kv_cache.prefix_cache import Has, full_run, last_tail


@dataclass(frozen=True)
class Leg:
    """One store's share: blocks [start, stop) of the full-attention groups, or the tail there."""

    store: str
    start: int
    stop: int
    tail: bool = False


@dataclass(frozen=True)
class Plan:
    cached: int  # full-attention blocks that are here already
    legs: tuple[Leg, ...]
    position: int  # where the sequence stands when all is loaded
    peer: bool  # after the legs, a peer supplies all the rest


def make_plan(
    layout: Layout,
    local: Has,
    offers: Mapping[str, Set[tuple[int, int]]],
    resumable: int,
    target: int,
    peer_pays: Callable[[int], bool],
) -> Plan | None:
    """Plan the way to `target`, or return None if nothing beats going on from `resumable`.

    `offers` is nearest first. `peer_pays` says whether to ask the peer for what follows a position.
    """
    size, limit = layout.block_size, target // layout.block_size
    stores = {store: _has(offer) for store, offer in offers.items()}
    cached = 0
    legs: list[Leg] = []
    if any(group.kind is Kind.FULL for group in layout.groups):
        cached = full_run(layout, local, 0, limit)
        legs = _cover(layout, stores, cached, limit)
        limit = legs[-1].stop if legs else cached
    tails = {store: last_tail(layout, has, limit) for store, has in stores.items()}
    count = max(tails.values(), default=0)
    reach = max(count * size, resumable)
    if reach < target and peer_pays(reach):
        return Plan(cached, tuple(legs), target, peer=True)
    if reach == resumable:
        return None
    legs = [Leg(leg.store, leg.start, min(leg.stop, count)) for leg in legs if leg.start < count]
    if any(group.kind is not Kind.FULL for group in layout.groups):
        nearest = next(store for store in tails if tails[store] == count)
        legs.append(Leg(nearest, count, count, tail=True))
    return Plan(min(cached, count), tuple(legs), reach, peer=False)


def _cover(layout: Layout, stores: Mapping[str, Has], start: int, limit: int) -> list[Leg]:
    legs: list[Leg] = []
    while True:
        runs = (Leg(s, start, full_run(layout, has, start, limit)) for s, has in stores.items())
        leg = next((leg for leg in runs if leg.stop > start), None)
        if leg is None:
            return legs
        legs.append(leg)
        start = leg.stop


def _has(offer: Set[tuple[int, int]]) -> Has:
    return lambda group, index: (group, index) in offer
