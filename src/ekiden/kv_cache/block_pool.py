"""The KV cache's allocator. A block in use has named holders, and is reusable when none remains."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence

from ekiden.protocol.status import BlockCounts

Holder = tuple[str, int]  # what kind of thing, and its serial
Key = bytes


class _GroupPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.touched = 0  # blocks from here up were never used, so they cost no memory yet
        self.free: list[int] = []
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.holds: dict[int, int] = {}
        self.block_of: dict[Key, int] = {}
        self.key_of: dict[int, Key] = {}

    def take(self) -> int:
        if self.free:
            return self.free.pop()
        if self.touched < self.total:
            self.touched += 1
            return self.touched - 1
        block, _ = self.cached.popitem(last=False)
        del self.block_of[self.key_of.pop(block)]
        return block

    def unhold(self, block: int) -> None:
        self.holds[block] -= 1
        if self.holds[block] == 0:
            del self.holds[block]
            if block in self.key_of:
                self.cached[block] = None
            else:
                self.free.append(block)


class BlockPool:
    """One pool of blocks for each cache group, and the prefix index over them."""

    def __init__(self, totals: Sequence[int]) -> None:
        self._pools = [_GroupPool(total) for total in totals]
        self._held: dict[Holder, dict[tuple[int, int], None]] = {}

    def total(self, group: int) -> int:
        return self._pools[group].total

    def available(self, group: int) -> int:
        pool = self._pools[group]
        return pool.total - len(pool.holds)

    def has_room(self, group: int, fresh: int, shared: Iterable[int] = ()) -> bool:
        """Whether `fresh` blocks can be allocated once the `shared` ones are held too."""
        holds = self._pools[group].holds
        return fresh + sum(block not in holds for block in shared) <= self.available(group)

    def allocate(self, holder: Holder, group: int, count: int) -> list[int]:
        """Take blocks that nobody holds, evicting cached ones last. The caller checked for room."""
        blocks = [self._pools[group].take() for _ in range(count)]
        self.hold(holder, group, blocks)
        return blocks

    def hold(self, holder: Holder, group: int, blocks: Sequence[int]) -> None:
        if not blocks:
            return
        pool, held = self._pools[group], self._held.setdefault(holder, {})
        for block in blocks:
            if (group, block) not in held:
                held[group, block] = None
                pool.holds[block] = pool.holds.get(block, 0) + 1
                pool.cached.pop(block, None)

    def drop(self, holder: Holder, group: int, blocks: Iterable[int]) -> None:
        for block in blocks:
            del self._held[holder][group, block]
            self._pools[group].unhold(block)

    def drop_all(self, holder: Holder) -> None:
        # Last block first, so that eviction shortens a prefix instead of cutting off its head.
        for group, block in reversed(self._held.pop(holder, {})):
            self._pools[group].unhold(block)

    def hand_over(self, holder: Holder, heir: Holder) -> None:
        for group, block in self._held.get(holder, {}):
            self.hold(heir, group, (block,))
        self.drop_all(holder)

    def publish(self, group: int, block: int, key: Key) -> bool:
        """Index a held block that is valid and never written again, unless the key is known."""
        pool = self._pools[group]
        if key in pool.block_of or block in pool.key_of:
            return False
        pool.block_of[key] = block
        pool.key_of[block] = key
        return True

    def find(self, group: int, key: Key) -> int | None:
        return self._pools[group].block_of.get(key)

    def forget(self, group: int, key: Key) -> None:
        pool = self._pools[group]
        block = pool.block_of.pop(key, None)
        if block is not None:
            del pool.key_of[block]
            if block in pool.cached:
                del pool.cached[block]
                pool.free.append(block)

    def counts(self, group: int) -> BlockCounts:
        pool = self._pools[group]
        free = len(pool.free) + pool.total - pool.touched
        return BlockCounts(pool.total, free, len(pool.cached), len(pool.holds))

    def leak(self) -> str | None:
        """Say what is amiss, unless every block is free or cached."""
        if self._held:
            return f"blocks held by {list(self._held)}"
        for number, pool in enumerate(self._pools):
            idle = len(pool.free) + len(pool.cached)
            if pool.holds or idle != pool.touched or len(pool.cached) != len(pool.block_of):
                return f"blocks that do not add up: {self.counts(number)}"
        return None

    def holdings(self) -> Mapping[Holder, Iterable[tuple[int, int]]]:
        """Each holder's (group, block) pairs, for audits."""
        return self._held

    def is_held(self, group: int, block: int) -> bool:
        return block in self._pools[group].holds

    def is_indexed(self, group: int, block: int) -> bool:
        return block in self._pools[group].key_of
