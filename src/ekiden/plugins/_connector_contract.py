"""What an engine relies on in a connector."""

import random
import time
from collections.abc import Callable, Sequence

import numpy as np
import psutil

from ekiden.plugins._harness import (
    BLOCKING_SECONDS,
    SHAPES,
    TIMEOUT_SECONDS,
    Harness,
    Peer,
    all_blocks,
    contents,
    expect,
)
from ekiden.protocol.events import Settled, Span

LATE_SECONDS = 0.4  # how long to watch for what must not happen


def copies_scattered_blocks_and_touches_no_other(harness: Harness) -> None:
    (peer,), rng = harness.peers(1), random.Random(0)
    spans = [
        Span(group, *(tuple(rng.sample(range(n), n * 2 // 3)) for _ in range(2)))
        for group, (n, _) in enumerate(SHAPES)
    ]
    _copy(harness, peer, spans)


def copies_runs_single_blocks_and_nothing(harness: Harness) -> None:
    (peer,) = harness.peers(1)
    _copy(harness, peer, all_blocks())
    _copy(harness, peer, [Span(0, (), ()), Span(1, (63,), (0,)), Span(2, (), ())])
    _copy(harness, peer, [Span(0, (), ())])


def runs_many_transfers_from_two_peers_at_once(harness: Harness) -> None:
    peers = harness.peers(2)
    harness.clear()
    ops = [harness.start(peers[b % 2].endpoint, [Span(1, (b,), (b,))]) for b in range(64)]
    expect(all(map(harness.succeeds, ops)), "a transfer failed")
    for side, peer in enumerate(peers):
        theirs = contents(peer.seed)[1]
        expect(np.array_equal(harness.pools[1][side::2], theirs[side::2]), "wrong bytes arrived")


def fails_a_bad_endpoint_or_block_and_goes_on(harness: Harness) -> None:
    (peer,) = harness.peers(1)
    for endpoint, block in ((b"", 0), (b"\xff nonsense", 0), (peer.endpoint, SHAPES[1][0])):
        op = harness.start(endpoint, [Span(1, (block,), (0,))])
        expect(not harness.succeeds(op), "an impossible transfer succeeded")
    _copy(harness, peer, all_blocks())


def writes_nothing_after_settling_though_a_frozen_peer_resumes(harness: Harness) -> None:
    (peer,) = harness.peers(1)
    _copy(harness, peer, all_blocks())
    peer.freeze()
    op = harness.start(peer.endpoint, all_blocks())
    harness.settled(op, 0.1)
    harness.cancel(op)
    if not harness.settled(op, LATE_SECONDS):  # it may wait until it knows the writes are over
        peer.resume()
        expect(harness.settled(op, TIMEOUT_SECONDS), "it never settled, though the peer resumed")
    harness.clear()
    peer.resume()
    time.sleep(LATE_SECONDS)
    expect(not any(pool.any() for pool in harness.pools), "bytes landed after Settled")
    _copy(harness, peer, all_blocks())


def serves_one_peer_while_another_is_frozen(harness: Harness) -> None:
    frozen, live = harness.peers(2)
    _copy(harness, frozen, all_blocks())
    frozen.freeze()
    op = harness.start(frozen.endpoint, [Span(2, (0,), (0,))])
    expect(harness.succeeds(harness.start(live.endpoint, [Span(1, (0,), (0,))])), "it failed")
    frozen.resume()
    expect(harness.succeeds(op), "a short pause failed a transfer")


def outlives_a_killed_peer_and_reads_its_successor(harness: Harness) -> None:
    (peer,) = harness.peers(1)
    _copy(harness, peer, all_blocks())
    harness.clear()
    peer.freeze()
    op = harness.start(peer.endpoint, all_blocks())
    harness.settled(op, 0.1)
    peer.kill()
    if harness.succeeds(op):  # shared memory can be read from a frozen process
        _compare(harness, peer, all_blocks())
    successor = harness.peers(2)[-1]
    stale = harness.start(peer.endpoint, all_blocks())
    expect(not harness.succeeds(stale), "a read of a dead peer succeeded")
    _copy(harness, successor, all_blocks())


def holds_up_no_thread_for_a_peer_that_never_answers(harness: Harness) -> None:
    peer = harness.new_peer()
    peer.freeze()
    started = time.monotonic()
    op = harness.start(peer.endpoint, all_blocks())
    time.sleep(0.2)
    expect(time.monotonic() - started < BLOCKING_SECONDS, "it kept the GIL while it waited")
    peer.kill()
    harness.succeeds(op)
    expect(not harness.succeeds(harness.start(peer.endpoint, all_blocks())), "a dead peer was read")


def outlives_a_reader_that_is_killed(harness: Harness) -> None:
    reader, other = harness.peers(2)
    expect(reader.ask(harness.connector.endpoint) == "True", "a peer could not read us")
    reader.kill()
    _copy(harness, other, all_blocks())


def does_not_spin_when_idle(harness: Harness) -> None:
    processes = [psutil.Process(), psutil.Process(harness.peers(1)[0].process.pid)]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(0.5)
    for process, earlier in zip(processes, before, strict=True):
        expect(sum(process.cpu_times()[:2]) - earlier < 0.1, "it keeps a core busy")


def settles_each_transfer_once_however_it_is_cancelled(harness: Harness) -> None:
    (peer,) = harness.peers(1)
    harness.cancel(2**40)
    for delay in (0, 0.001, 0.005, TIMEOUT_SECONDS):
        op = harness.start(peer.endpoint, all_blocks())
        harness.settled(op, delay)
        harness.cancel(op)
        harness.cancel(op)
        expect(harness.settled(op, TIMEOUT_SECONDS), "a cancelled transfer never settled")
    _copy(harness, peer, all_blocks())
    expect(2**40 not in harness.events, "it reported a transfer that was never started")
    for events in list(harness.events.values()):
        expect(not any(isinstance(e, Settled) for e in events[:-1]), "a report followed Settled")


def _copy(harness: Harness, peer: Peer, spans: Sequence[Span]) -> None:
    harness.clear()
    expect(harness.succeeds(harness.start(peer.endpoint, spans)), "a read of a live peer failed")
    _compare(harness, peer, spans)


def _compare(harness: Harness, peer: Peer, spans: Sequence[Span]) -> None:
    theirs, wanted = contents(peer.seed), [np.zeros_like(pool) for pool in harness.pools]
    for span in spans:
        wanted[span.group][list(span.local)] = theirs[span.group][list(span.remote)]
    expect(all(map(np.array_equal, harness.pools, wanted)), "the pools hold the wrong bytes")


CHECKS: list[Callable[[Harness], None]] = [
    copies_scattered_blocks_and_touches_no_other,
    copies_runs_single_blocks_and_nothing,
    runs_many_transfers_from_two_peers_at_once,
    fails_a_bad_endpoint_or_block_and_goes_on,
    writes_nothing_after_settling_though_a_frozen_peer_resumes,
    serves_one_peer_while_another_is_frozen,
    outlives_a_killed_peer_and_reads_its_successor,
    holds_up_no_thread_for_a_peer_that_never_answers,
    outlives_a_reader_that_is_killed,
    does_not_spin_when_idle,
    settles_each_transfer_once_however_it_is_cancelled,
]
