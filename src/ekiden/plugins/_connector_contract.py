"""What an engine relies on in a connector."""

import random
import time
from collections.abc import Callable, Sequence

import numpy as np
import psutil

from ekiden.plugins._harness import (
    BLOCKING_SECONDS,
    PATIENCE_SECONDS,
    SHAPES,
    Harness,
    Peer,
    contents,
    everything,
    expect,
)
from ekiden.protocol.events import Settled, Span

LATE_SECONDS = 0.4  # how long to watch for what must not happen


def copies_scattered_blocks_and_touches_no_other(bench: Harness) -> None:
    (peer,), rng = bench.peers(1), random.Random(0)
    spans = [
        Span(group, *(tuple(rng.sample(range(n), n * 2 // 3)) for _ in range(2)))
        for group, (n, _) in enumerate(SHAPES)
    ]
    _copy(bench, peer, spans)


def copies_runs_single_blocks_and_nothing(bench: Harness) -> None:
    (peer,) = bench.peers(1)
    _copy(bench, peer, everything())
    _copy(bench, peer, [Span(0, (), ()), Span(1, (63,), (0,)), Span(2, (), ())])
    _copy(bench, peer, [Span(0, (), ())])


def runs_many_transfers_from_two_peers_at_once(bench: Harness) -> None:
    peers = bench.peers(2)
    bench.clear()
    ops = [bench.start(peers[b % 2].endpoint, [Span(1, (b,), (b,))]) for b in range(64)]
    expect(all(map(bench.succeeds, ops)), "a transfer failed")
    for side, peer in enumerate(peers):
        theirs = contents(peer.seed)[1]
        expect(np.array_equal(bench.pools[1][side::2], theirs[side::2]), "wrong bytes arrived")


def fails_a_bad_endpoint_or_block_and_goes_on(bench: Harness) -> None:
    (peer,) = bench.peers(1)
    for endpoint, block in ((b"", 0), (b"\xff nonsense", 0), (peer.endpoint, SHAPES[1][0])):
        op = bench.start(endpoint, [Span(1, (block,), (0,))])
        expect(not bench.succeeds(op), "an impossible transfer succeeded")
    _copy(bench, peer, everything())


def writes_nothing_after_settling_though_a_frozen_peer_resumes(bench: Harness) -> None:
    (peer,) = bench.peers(1)
    _copy(bench, peer, everything())
    peer.freeze()
    op = bench.start(peer.endpoint, everything())
    bench.settled(op, 0.1)
    bench.cancel(op)
    if not bench.settled(op, LATE_SECONDS):  # it may wait until it knows the writes are over
        peer.resume()
        expect(bench.settled(op, PATIENCE_SECONDS), "it never settled, though the peer resumed")
    bench.clear()
    peer.resume()
    time.sleep(LATE_SECONDS)
    expect(not any(pool.any() for pool in bench.pools), "bytes landed after Settled")
    _copy(bench, peer, everything())


def serves_one_peer_while_another_is_frozen(bench: Harness) -> None:
    frozen, live = bench.peers(2)
    _copy(bench, frozen, everything())
    frozen.freeze()
    op = bench.start(frozen.endpoint, [Span(2, (0,), (0,))])
    expect(bench.succeeds(bench.start(live.endpoint, [Span(1, (0,), (0,))])), "it failed")
    frozen.resume()
    expect(bench.succeeds(op), "a short pause failed a transfer")


def outlives_a_killed_peer_and_reads_its_successor(bench: Harness) -> None:
    (peer,) = bench.peers(1)
    _copy(bench, peer, everything())
    bench.clear()
    peer.freeze()
    op = bench.start(peer.endpoint, everything())
    bench.settled(op, 0.1)
    peer.kill()
    if bench.succeeds(op):  # shared memory can be read from a frozen process
        _compare(bench, peer, everything())
    successor = bench.peers(2)[-1]
    stale = bench.start(peer.endpoint, everything())
    expect(not bench.succeeds(stale), "a read of a dead peer succeeded")
    _copy(bench, successor, everything())


def holds_up_no_thread_for_a_peer_that_never_answers(bench: Harness) -> None:
    peer = bench.new_peer()
    peer.freeze()
    started = time.monotonic()
    op = bench.start(peer.endpoint, everything())
    time.sleep(0.2)
    expect(time.monotonic() - started < BLOCKING_SECONDS, "it kept the GIL while it waited")
    peer.kill()
    bench.succeeds(op)
    expect(not bench.succeeds(bench.start(peer.endpoint, everything())), "a dead peer was read")


def outlives_a_reader_that_is_killed(bench: Harness) -> None:
    reader, other = bench.peers(2)
    expect(reader.ask(bench.connector.endpoint) == "True", "a peer could not read us")
    reader.kill()
    _copy(bench, other, everything())


def does_not_spin_when_idle(bench: Harness) -> None:
    processes = [psutil.Process(), psutil.Process(bench.peers(1)[0].process.pid)]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(0.5)
    for process, earlier in zip(processes, before, strict=True):
        expect(sum(process.cpu_times()[:2]) - earlier < 0.1, "it keeps a core busy")


def settles_each_transfer_once_however_it_is_cancelled(bench: Harness) -> None:
    (peer,) = bench.peers(1)
    bench.cancel(2**40)
    for delay in (0, 0.001, 0.005, PATIENCE_SECONDS):
        op = bench.start(peer.endpoint, everything())
        bench.settled(op, delay)
        bench.cancel(op)
        bench.cancel(op)
        expect(bench.settled(op, PATIENCE_SECONDS), "a cancelled transfer never settled")
    _copy(bench, peer, everything())
    expect(2**40 not in bench.events, "it reported a transfer that was never started")
    for events in list(bench.events.values()):
        expect(not any(isinstance(e, Settled) for e in events[:-1]), "a report followed Settled")


def _copy(bench: Harness, peer: Peer, spans: Sequence[Span]) -> None:
    bench.clear()
    expect(bench.succeeds(bench.start(peer.endpoint, spans)), "a read of a live peer failed")
    _compare(bench, peer, spans)


def _compare(bench: Harness, peer: Peer, spans: Sequence[Span]) -> None:
    theirs, wanted = contents(peer.seed), [np.zeros_like(pool) for pool in bench.pools]
    for span in spans:
        wanted[span.group][list(span.local)] = theirs[span.group][list(span.remote)]
    expect(all(map(np.array_equal, bench.pools, wanted)), "the pools hold the wrong bytes")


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
