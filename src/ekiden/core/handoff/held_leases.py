"""Tickets that this engine has received. Each is checked on arrival and released exactly once."""

from dataclasses import dataclass
from functools import partial

from ekiden.core.context import Context
from ekiden.core.sequence import Sequence
from ekiden.protocol.events import Warn
from ekiden.protocol.messages import OpId, Release, Renew
from ekiden.protocol.tickets import Ticket, difference, digest_tokens, is_authentic

RENEWALS_PER_TERM = 3
MAX_WARNINGS = 64


@dataclass(eq=False)
class Debt:
    ticket: Ticket
    paid: bool = False


class Debts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._warned: set[str] = set()

    def incur(self, ticket: Ticket, sequence: Sequence | None) -> Debt | None:
        """Return a debt that is renewed until paid, or None if the ticket is of no use."""
        if not is_authentic(ticket, self._context.config.cluster_key):
            # No release either: its address is a stranger's word.
            self._context.totals.handoffs["forged"] += 1
            self._warn("A ticket was not signed with this worker's cluster key. Recomputing.")
            return None
        debt = Debt(ticket)
        if objection := self._objection(ticket, sequence):
            self.close(debt, objection)
            return None
        self._schedule_renewal(debt)
        return debt

    def pay(self, debt: Debt, op: OpId | None = None) -> None:
        if not debt.paid:
            debt.paid = True
            self._context.timers.cancel(debt)
            self._context.send(debt.ticket.address, Release(debt.ticket.lease, op))

    def close(self, debt: Debt, outcome: str) -> None:
        self.pay(debt)
        # A hand-off has one complete ticket. Its parts count only when they spoil it.
        if debt.ticket.complete or outcome not in ("loaded", "unneeded"):
            self._context.totals.handoffs[outcome] += 1

    def _objection(self, ticket: Ticket, sequence: Sequence | None) -> str | None:
        config = self._context.config
        if sequence is None:
            return "unneeded"
        if field := difference(config.fingerprint, ticket.fingerprint):
            self._warn(f"A prefiller differs from this worker in {field}. Recomputing.")
            return "mismatched"
        fits = (
            ticket.tokens == sequence.target if ticket.complete else ticket.tokens < sequence.target
        )
        tokens, salt = sequence.tokens[: ticket.tokens], sequence.request.cache_salt
        if not fits or ticket.digest != digest_tokens(tokens, salt, config.cluster_key):
            return "other_tokens"
        return None

    def _schedule_renewal(self, debt: Debt) -> None:
        seconds = debt.ticket.lease_ms / 1000 / RENEWALS_PER_TERM
        self._context.timers.set(debt, seconds, partial(self._renew, debt))

    def _renew(self, debt: Debt) -> None:
        self._context.send(debt.ticket.address, Renew(debt.ticket.lease))
        self._schedule_renewal(debt)

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            self._context.commands.append(Warn(text))
