"""A connector in this process, and peers for it in others, which can be frozen and killed."""

import itertools
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ekiden.kv_transfer import registry
from ekiden.kv_transfer.base import Setup
from ekiden.protocol.events import Settled, Span, Stuck, Transfer

# Blocks and their bytes: very many tiny ones, attention blocks, and large recurrent states.
SHAPES = ((5000, 24), (64, 360 * 1024), (3, 5 * 2**20 + 8))
TIMEOUT_SECONDS = 30
BLOCKING_SECONDS = 2


class ContractError(Exception):
    """The connector or store has broken the contract."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise ContractError(otherwise)


def contents(seed: int) -> list[NDArray[np.uint8]]:
    bits = np.random.SFC64(seed)
    return [bits.random_raw(n * size // 8).view(np.uint8).reshape(n, size) for n, size in SHAPES]


def all_blocks() -> tuple[Span, ...]:
    return tuple(Span(g, tuple(range(n)), tuple(range(n))) for g, (n, _) in enumerate(SHAPES))


class Peer:
    def __init__(self, name: str, key: bytes, seed: int) -> None:
        self.seed = seed
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, name, str(seed)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.endpoint = bytes.fromhex(self.ask(key))

    def ask(self, question: bytes) -> str:
        """The first question is the cluster key. Each later one is an endpoint to read."""
        print(question.hex(), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline() if self.process.stdout else ""
        expect(answer, "a peer has crashed")
        return answer.strip()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Harness:
    def __init__(self, name: str, key: bytes | None = None, seed: int = 0) -> None:
        self.pools = contents(seed)
        self.events: dict[int, list[Settled | Stuck]] = defaultdict(list)
        self._name = name
        self._key = key or secrets.token_bytes(32)
        self._changed = threading.Condition()
        self._serials = itertools.count(1)
        self._peers: list[Peer] = []
        setup = Setup(
            pools=self.pools,
            host="127.0.0.1",
            advertised_host="127.0.0.1",
            cluster_key=self._key,
            report=self._report,
        )
        self.connector = registry.open_connector(name, setup)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for peer in self._peers:
            peer.kill()
        self.connector.close()

    def peers(self, count: int) -> list[Peer]:
        """Live peers. Those of earlier checks are used again."""
        self._peers = [peer for peer in self._peers if peer.process.poll() is None]
        while len(self._peers) < count:
            self.new_peer()
        for peer in self._peers:
            peer.resume()
        return self._peers[:count]

    def new_peer(self) -> Peer:
        self._peers.append(Peer(self._name, self._key, next(self._serials)))
        return self._peers[-1]

    def start(self, endpoint: bytes, spans: Sequence[Span]) -> int:
        op, started = next(self._serials), time.monotonic()
        self.connector.start(Transfer(op, self._name, endpoint, tuple(spans)))
        expect(time.monotonic() - started < BLOCKING_SECONDS, "start() blocked")
        return op

    def cancel(self, op: int) -> None:
        started = time.monotonic()
        self.connector.cancel(op)
        expect(time.monotonic() - started < BLOCKING_SECONDS, "cancel() blocked")

    def settled(self, op: int, seconds: float) -> Settled | None:
        def find() -> Settled | None:
            return next((event for event in self.events[op] if isinstance(event, Settled)), None)

        with self._changed:
            return self._changed.wait_for(find, seconds)

    def succeeds(self, op: int) -> bool:
        """Wait for a transfer's first report, which may be `Stuck`."""
        with self._changed:
            self._changed.wait_for(lambda: self.events[op], TIMEOUT_SECONDS)
            expect(self.events[op], f"a transfer reported nothing in {TIMEOUT_SECONDS} s")
            return self.events[op][0] == Settled(op, True)

    def clear(self) -> None:
        for pool in self.pools:
            pool.fill(0)

    def _report(self, event: Settled | Stuck) -> None:
        with self._changed:
            self.events[event.op].append(event)
            self._changed.notify_all()


def _run_peer(name: str, seed: int) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # keep a library's output out of the replies
    harness = Harness(name, bytes.fromhex(sys.stdin.readline()), seed)
    print(harness.connector.endpoint.hex(), file=answers)
    for line in sys.stdin:
        endpoint = bytes.fromhex(line)
        ok = harness.succeeds(harness.start(endpoint, all_blocks()))
        for _ in range(8):  # so that it can be killed while it reads
            harness.start(endpoint, all_blocks())
        print(ok, file=answers)
    os._exit(0)


if __name__ == "__main__":
    _run_peer(sys.argv[1], int(sys.argv[2]))
