"""Leases that peers granted us. Each ticket is checked on arrival and released exactly once."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from ekiden.core.context import Context
from ekiden.core.sequence import SequenceState
from ekiden.protocol.events import Warn
from ekiden.protocol.messages import OpId, Release, Renew
from ekiden.protocol.tickets import Ticket, difference, digest_tokens, is_authentic

RENEWALS_PER_TERM = 3
MAX_WARNINGS = 64


@dataclass(eq=False)
class HeldLease:
    serial: int
    ticket: Ticket
    released: bool = False


class HeldLeases:
    def __init__(self, context: Context) -> None:
        self.outcomes: Counter[str] = Counter()  # of hand-offs
        self._context = context
        self._warned: set[str] = set()

    def acquire(
        self, ticket: Ticket, sequence: SequenceState | None, until: int
    ) -> HeldLease | None:
        """Return a lease that is renewed until released, or None if the ticket is of no use."""
        if not is_authentic(ticket, self._context.config.cluster_key):
            # No release either: the address in an unsigned ticket cannot be trusted.
            self.outcomes["forged"] += 1
            self._warn("A ticket was not signed with this worker's cluster key. Recomputing.")
            return None
        held = HeldLease(self._context.serial(), ticket)
        if rejection := self._rejection(ticket, sequence, until):
            self.close(held, rejection)
            return None
        self._schedule_renewal(held)
        return held

    def release(self, held: HeldLease, op: OpId | None = None) -> None:
        if not held.released:
            held.released = True
            self._context.timers.cancel(("renew", held.serial))
            self._context.send(held.ticket.address, Release(held.ticket.lease, op))

    def close(self, held: HeldLease, outcome: str) -> None:
        self.release(held)
        # A hand-off has one complete ticket. A partial one counts only if it makes it fail.
        if held.ticket.complete or outcome not in ("loaded", "unneeded"):
            self.outcomes[outcome] += 1

    def _rejection(self, ticket: Ticket, sequence: SequenceState | None, until: int) -> str | None:
        config = self._context.config
        if sequence is None:
            return "unneeded"
        if field := difference(config.fingerprint, ticket.fingerprint):
            self._warn(f"A prefill worker differs from this one in {field}. Recomputing.")
            return "mismatched"
        fits = ticket.tokens == until if ticket.complete else ticket.tokens < until
        identity, key = sequence.identity, config.cluster_key
        if not fits or ticket.digest != digest_tokens(identity, ticket.tokens, key):
            return "other_tokens"
        return None

    def _schedule_renewal(self, held: HeldLease) -> None:
        seconds = held.ticket.lease_ms / 1000 / RENEWALS_PER_TERM
        self._context.timers.set(("renew", held.serial), seconds, partial(self._renew, held))

    def _renew(self, held: HeldLease) -> None:
        self._context.send(held.ticket.address, Renew(held.ticket.lease))
        self._schedule_renewal(held)

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            self._context.emit(Warn(text))
