"""One engine's virtual connector and stores. They copy piece by piece, slowly and unreliably."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ekiden.core.handoff.transfers import destinations
from ekiden.protocol.events import (
    Cancel,
    Command,
    Fetch,
    Found,
    Lookup,
    Save,
    Settled,
    Stuck,
    Transfer,
)
from ekiden.sim.network import LATE_SECONDS, Network

if TYPE_CHECKING:
    from ekiden.sim.engine import Engine

StoreContents = dict[
    str, dict[tuple[int, bytes], list[int]]
]  # each store's blocks, by group and key

SCRIBBLE = -13
NEAR_STORE_LOSS = 0.4  # it is the smaller, or the far one would hardly ever be read


@dataclass
class _Read:
    transfer: Transfer | Fetch
    remaining: list[int]  # indices into its destinations
    ok: bool = True
    cancelled: bool = False


class Connectors:
    def __init__(
        self,
        network: Network,
        owner: "Engine",
        peers: Mapping[str, "Engine"],
        stored: StoreContents,
    ) -> None:
        self._network = network
        self._world = network.world
        self._owner = owner
        self._peers = peers
        self._stored = stored
        self._reads: dict[int, _Read] = {}

    def execute(self, command: Command) -> None:
        owner = self._owner
        self._world.note(owner.name, command)
        match command:
            case Transfer(op) | Fetch(op):
                blocks = destinations(command)
                owner.audit.begin_writing(f"transfer {op}", blocks)
                order = self._world.random.sample(range(len(blocks)), len(blocks))
                self._reads[op] = read = _Read(command, order)
                owner.later(self._network.latency(), partial(self._read, read))
            case Cancel(op) if op in self._reads:
                self._reads[op].cancelled = True
            case Lookup(op, store, keys):
                if not self._world.strikes("lost look-up", self._network.rates.lost):
                    found = Found(op, tuple(key in self._stored[store] for key in keys))
                    owner.later(self._network.latency(), partial(owner.tell, found))
            case Save():
                owner.later(self._network.latency(), partial(self._save, command))

    def _save(self, save: Save) -> None:
        self._owner.audit.check_finished((entry.group, entry.block) for entry in save.entries)
        for store in save.stores:
            rate = self._network.rates.lost if store == [*self._stored][-1] else NEAR_STORE_LOSS
            for entry in save.entries:
                if not self._world.strikes("lost save", rate):
                    cells = self._owner.model.pools[entry.group][entry.block]
                    self._stored[store].setdefault((entry.group, entry.key), cells.copy())
        self._owner.tell(Settled(save.op, True))

    def _read(self, read: _Read) -> None:
        owner, rates, transfer = self._owner, self._network.rates, read.transfer
        peer = self._peers[transfer.endpoint.decode()] if isinstance(transfer, Transfer) else owner
        again = partial(self._read, read)
        if (
            not read.remaining
            or not peer.alive
            or (not rates.late_writes and (read.cancelled or not read.ok))
        ):
            del self._reads[transfer.op]
            owner.audit.end_writing(f"transfer {transfer.op}")
            owner.tell(Settled(transfer.op, read.ok and not read.remaining))
        elif peer.frozen or self._network.wait(owner.name, peer.name):
            owner.later(0.05, again)
        elif read.ok and self._world.strikes("failed transfer", rates.transfer):
            read.ok = False
            group, block = destinations(transfer)[read.remaining[-1]]
            owner.model.pools[group][block][0] = SCRIBBLE
            owner.later(self._world.random.random() * LATE_SECONDS * rates.late_writes, again)
            if rates.late_writes:
                owner.tell(Stuck(transfer.op))
        else:
            if read.cancelled:
                self._world.fault("late write")
            index = read.remaining.pop()
            group, block = destinations(transfer)[index]
            owner.model.pools[group][block] = self._piece(transfer, index, peer).copy()
            owner.later(self._network.latency() / 2, again)

    def _piece(self, transfer: Transfer | Fetch, index: int, peer: "Engine") -> list[int]:
        if isinstance(transfer, Fetch):
            entry = transfer.entries[index]
            return self._stored[transfer.store][entry.group, entry.key]
        group, block = [(span.group, b) for span in transfer.spans for b in span.remote][index]
        pool = peer.model.pools[group]  # of whatever lives at that address now
        return pool[block % len(pool)]
