"""Transfers in flight. Each holds its destination until the connector says it has settled."""

from ekiden.core.context import Context
from ekiden.protocol.events import Cancel, Transfer

MAX_QUARANTINE_SHARE = 0.25


class Transfers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._wanted: dict[int, Transfer] = {}
        self._abandoned: dict[int, Transfer] = {}
        self.quarantined = [0] * len(context.config.layout.groups)  # blocks, by group

    @property
    def quarantine_is_full(self) -> bool:
        totals = self._context.config.pool_blocks
        pools = zip(self.quarantined, totals, strict=True)
        return any(count > MAX_QUARANTINE_SHARE * total for count, total in pools)

    def start(self, transfer: Transfer) -> None:
        self._wanted[transfer.op] = transfer
        for span in transfer.spans:
            self._context.ledger.hold(("transfer", transfer.op), span.group, span.local)
        self._context.commands.append(transfer)

    def abandon(self, op: int) -> None:
        """A cancel is not a fence: bytes may still land, so the blocks stay out of the pool."""
        if transfer := self._wanted.pop(op, None):
            self._abandoned[op] = transfer
            for span in transfer.spans:
                self.quarantined[span.group] += len(span.local)
            self._context.ledger.hand_over(("transfer", op), ("quarantine", op))
            self._context.commands.append(Cancel(op, transfer.connector))

    def settle(self, op: int) -> Transfer | None:
        """End a transfer's hold, and return it if it is still wanted."""
        if transfer := self._abandoned.pop(op, None):
            for span in transfer.spans:
                self.quarantined[span.group] -= len(span.local)
            self._context.ledger.drop_all(("quarantine", op))
        self._context.ledger.drop_all(("transfer", op))
        return self._wanted.pop(op, None)
