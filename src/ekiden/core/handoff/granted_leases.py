"""The prefill worker's side of a hand-off: leases on blocks, and the tickets that name them."""

import itertools
from collections import Counter
from dataclasses import dataclass
from functools import partial

from ekiden.core.context import Context
from ekiden.core.sequence import SequenceState
from ekiden.core.stats import Stats
from ekiden.kv_cache.layout import Kind
from ekiden.kv_cache.prefix_cache import in_pool, resume_position
from ekiden.protocol.events import SendGrant
from ekiden.protocol.messages import Claim, Confirmed, Denied, Granted, Release
from ekiden.protocol.requests import Request
from ekiden.protocol.tickets import TICKET_VERSION, LeaseId, Ticket, digest_tokens, sign

MAX_AGE_TERMS = 10  # renewals never keep a lease for longer than this many times --lease-seconds
MAX_POOL_SHARE = 0.75
MAX_LEASES = 4096


@dataclass(frozen=True)
class _Lease:
    link: str
    request: str
    blocks: tuple[tuple[int, ...], ...]
    latest_expiry: float


class GrantedLeases:
    def __init__(self, context: Context, stats: Stats) -> None:
        self.endings: Counter[str] = Counter()  # by cause
        self._context = context
        self._stats = stats
        self._serials = itertools.count()
        self._live: dict[int, _Lease] = {}  # oldest first
        self._by_request: dict[tuple[str, str], list[int]] = {}
        self._pinned: list[Counter[int]] = [Counter() for _ in context.config.layout.groups]

    def __len__(self) -> int:
        return len(self._live)

    def grant(
        self, sequence: SequenceState, tokens: int, complete: bool = True, name: str | None = None
    ) -> Ticket | None:
        """Lease a sequence's first `tokens` positions, unless that is nothing or too much.

        An `Abort` of `name`, which is by default the request's id, revokes the lease.
        """
        context, config = self._context, self._context.config
        blocks = sequence.tables.covering(tokens, complete)
        if not any(blocks) or not self._may_pin(sequence, blocks):
            return None
        serial, name = next(self._serials), name or sequence.request.id
        latest_expiry = context.timers.now + MAX_AGE_TERMS * config.lease_seconds
        self._live[serial] = _Lease(sequence.link, name, blocks, latest_expiry)
        self._by_request.setdefault((sequence.link, name), []).append(serial)
        for group, ids in enumerate(blocks):
            context.block_pool.hold(("lease", serial), group, ids)
            self._pinned[group].update(ids)
        lease = LeaseId(config.boot, serial)
        self.renew(lease)
        ticket = Ticket(
            version=TICKET_VERSION,
            lease=lease,
            address=config.address,
            tokens=tokens,
            complete=complete,
            digest=digest_tokens(sequence.identity, tokens, config.cluster_key),
            fingerprint=config.fingerprint,
            lease_ms=round(config.lease_seconds * 1000),
            cached_tokens=self._stats.cached_tokens(sequence),
        )
        return sign(ticket, config.cluster_key)

    def grant_cached(self, link: str, request: Request) -> Ticket | None:
        """Lease a prompt's longest cached prefix. It takes no slot, step or new block."""
        context, sequence = self._context, SequenceState(self._context, link, request, 0)
        has = in_pool(context.block_pool, sequence.block_hashes)
        position = resume_position(context.config.layout, has, sequence.prefill_end)
        if not position:
            return None
        copies = sequence.tables.resume(
            sequence.block_hashes, position, position, sequence.tables.holder
        )
        assert copies == []
        self._stats.open(sequence)
        self._stats.cached_elsewhere(sequence, position)
        ticket = self.grant(sequence, position)
        self._stats.forget(sequence)
        sequence.free_blocks()
        return ticket

    def claim(self, link: str, claim: Claim) -> None:
        config = self._context.config
        lease = self._find(claim.lease)
        if lease is None:
            self._context.send(link, Denied(claim.op))
            return
        self.renew(claim.lease)
        blocks = tuple(
            ids[claim.first_block :] if group.kind is Kind.FULL else ids
            for group, ids in zip(config.layout.groups, lease.blocks, strict=True)
        )
        self._context.emit(SendGrant(link, Granted(claim.op, blocks, config.endpoints)))

    def renew(self, name: LeaseId) -> None:
        if lease := self._find(name):
            timers = self._context.timers
            seconds = min(self._context.config.lease_seconds, lease.latest_expiry - timers.now)
            timers.set(("lease", name.serial), seconds, partial(self._end, name.serial, "expired"))

    def release(self, link: str, release: Release) -> None:
        live = self._find(release.lease) is not None
        if live:
            self._end(release.lease.serial, "released")
        if release.op is not None:
            self._context.send(link, Confirmed(release.op) if live else Denied(release.op))

    def revoke_request(self, link: str, request: str) -> None:
        for serial in list(self._by_request.get((link, request), ())):
            self._end(serial, "revoked")

    def revoke_link(self, link: str) -> None:
        for serial in [serial for serial, lease in self._live.items() if lease.link == link]:
            self._end(serial, "revoked")

    def revoke_oldest(self) -> None:
        self._end(next(iter(self._live)), "revoked")

    def _find(self, name: LeaseId) -> _Lease | None:
        return self._live.get(name.serial) if name.boot == self._context.config.boot else None

    def _may_pin(self, sequence: SequenceState, blocks: tuple[tuple[int, ...], ...]) -> bool:
        if len(self._live) >= MAX_LEASES:
            return False
        # A request that is alone may pin all it has, or the longest prompts could never leave.
        own = self._by_request.get((sequence.link, sequence.request.id), ())
        return len(own) == len(self._live) or all(
            len(pinned) + sum(block not in pinned for block in ids)
            <= MAX_POOL_SHARE * self._context.block_pool.total(group)
            for group, (pinned, ids) in enumerate(zip(self._pinned, blocks, strict=True))
        )

    def _end(self, serial: int, cause: str) -> None:
        lease = self._live.pop(serial)
        siblings = self._by_request[lease.link, lease.request]
        siblings.remove(serial)
        if not siblings:
            del self._by_request[lease.link, lease.request]
        for pinned, ids in zip(self._pinned, lease.blocks, strict=True):
            for block in ids:
                pinned[block] -= 1
                if not pinned[block]:
                    del pinned[block]
        self._context.timers.cancel(("lease", serial))
        self._context.block_pool.drop_all(("lease", serial))
        self.endings[cause] += 1
