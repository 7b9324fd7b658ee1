"""What connectors and stores are given, and what they promise. All of this is public."""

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
    advertised_host: str  # by which peers reach that
    cluster_key: bytes = field(repr=False)
    report: Callable[[Settled | Stuck], None]  # may be called from any thread


class Connector(Protocol):
    """Moves bytes and sees no request. Nothing blocks but `close`."""

    endpoint: bytes  # what a peer's connector needs in order to read our pools

    def start(self, transfer: Transfer) -> None:
        """Read from a peer. `Settled` is reported once, when our memory is safe from it."""

    def cancel(self, op: int) -> None:
        """Ask a transfer to stop. It may go on writing until it has settled."""

    def close(self) -> None: ...


class Store(Protocol):
    """Keeps bytes under keys, for as long as it likes. It is made from its URL.

    Several threads call it at once. A call may block, but must end, and raises if the store is
    down or full. A later call must try again. Keys are 64 hexadecimal digits.
    """

    def has(self, keys: Sequence[str]) -> Sequence[bool]: ...

    def get(self, keys: Sequence[str]) -> Sequence[bytes | None]: ...

    def put(self, entries: Mapping[str, bytes]) -> None:
        """A key's value never changes, so a store that has the key may keep either."""

    def delete(self, keys: Sequence[str]) -> None: ...

    def close(self) -> None: ...
