"""The interfaces of connectors and stores. `ekiden.plugins` makes all of this public."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ekiden.protocol.events import Settled, Stuck, Transfer


@dataclass(frozen=True, kw_only=True)
class Setup:
    pools: Sequence[NDArray[np.uint8]]  # for each group: [blocks, block bytes], in host memory
    host: str  # to listen on
    advertised_host: str  # the address by which peers reach `host`
    cluster_key: bytes = field(repr=False)
    report: Callable[[Settled | Stuck], None]  # may be called from any thread


class Connector(Protocol):
    """Copies KV cache blocks from a peer, and sees no request. Only `close` may block."""

    endpoint: bytes  # what a peer's connector needs in order to read our pools

    def start(self, transfer: Transfer) -> None:
        """Read from a peer. Report `Settled` once, when no more bytes can be written."""

    def cancel(self, op: int) -> None:
        """Ask a transfer to stop. It may go on writing until it has settled."""

    def close(self) -> None: ...


class Store(Protocol):
    """A key-value store for KV cache blocks, made from its URL. It may evict any entry.

    Several threads call it at once. A call may block, but must end, and raises if the store is
    down or full. A later call must try again. Keys are 64 hexadecimal digits.
    """

    def has(self, keys: Sequence[str]) -> Sequence[bool]: ...

    def get(self, keys: Sequence[str]) -> Sequence[bytes | None]: ...

    def put(self, entries: Mapping[str, bytes]) -> None:
        """A key's value never changes, so a store that has the key may keep either."""

    def delete(self, keys: Sequence[str]) -> None: ...

    def close(self) -> None: ...
