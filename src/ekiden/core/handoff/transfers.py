"""Transfers in flight. Each holds its destination until the connector says it has settled."""

from ekiden.core.context import Context
from ekiden.protocol.events import Cancel, Fetch, Transfer

MAX_QUARANTINE_SHARE = 0.25


class Transfers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._wanted: dict[int, Transfer | Fetch] = {}
        self._abandoned: dict[int, Transfer | Fetch] = {}
        self.quarantined = [0] * len(context.config.layout.groups)  # blocks, by group

    def __len__(self) -> int:
        return len(self._wanted) + len(self._abandoned)

    @property
    def quarantine_is_full(self) -> bool:
        totals = self._context.config.pool_blocks
        pools = zip(self.quarantined, totals, strict=True)
        return any(count > MAX_QUARANTINE_SHARE * total for count, total in pools)

    def start(self, transfer: Transfer | Fetch) -> None:
        self._wanted[transfer.op] = transfer
        for group, block in destinations(transfer):
            self._context.block_pool.hold(("transfer", transfer.op), group, (block,))
        self._context.emit(transfer)

    def abandon(self, op: int) -> None:
        """A cancel is not a fence: bytes may still land, so the blocks stay out of the pool."""
        if transfer := self._wanted.pop(op, None):
            self._abandoned[op] = transfer
            for group, _ in destinations(transfer):
                self.quarantined[group] += 1
            self._context.block_pool.hand_over(("transfer", op), ("quarantine", op))
            self._context.emit(Cancel(op, source(transfer)))

    def settle(self, op: int) -> bool:
        """End a transfer's hold, and say whether it is still wanted."""
        if transfer := self._abandoned.pop(op, None):
            for group, _ in destinations(transfer):
                self.quarantined[group] -= 1
            self._context.block_pool.drop_all(("quarantine", op))
        self._context.block_pool.drop_all(("transfer", op))
        return self._wanted.pop(op, None) is not None


def source(transfer: Transfer | Fetch) -> str:
    return transfer.store if isinstance(transfer, Fetch) else transfer.connector


def destinations(transfer: Transfer | Fetch) -> list[tuple[int, int]]:
    """The (group, block) pairs that it writes."""
    if isinstance(transfer, Fetch):
        return [(entry.group, entry.block) for entry in transfer.entries]
    return [(span.group, block) for span in transfer.spans for block in span.local]
