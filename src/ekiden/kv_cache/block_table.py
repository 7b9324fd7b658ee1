"""One sequence's block tables, one for each group. Every allocation is all or nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from ekiden.kv_cache.block_pool import BlockPool, Holder
from ekiden.kv_cache.layout import Group, Kind, Layout
from ekiden.kv_cache.prefix_cache import BlockHashes
from ekiden.kv_cache.sizing import blocks_to_run
from ekiden.protocol.events import Entry
from ekiden.protocol.forward_batch import BlockCopy
from ekiden.protocol.scheduler_output import NewBlocks


class _Allocation(NamedTuple):
    """One group's table: existing blocks from index `first`, then `fresh` new ones."""

    first: int
    shared: Sequence[int]
    fresh: int
    source: int | None = None  # a block to copy into the first new one


class BlockTables:
    def __init__(self, layout: Layout, block_pool: BlockPool, holder: Holder) -> None:
        self.holder = holder
        self._layout = layout
        self._block_pool = block_pool
        self._first = [0] * len(layout.groups)
        self._blocks: list[list[int]] = [[] for _ in layout.groups]
        self._sent = [(0, 0)] * len(layout.groups)  # each table's extent, as the executor knows it
        self._changed = False
        self._attention = [
            (number, group)
            for number, group in enumerate(layout.groups)
            if group.kind is not Kind.STATE
        ]
        self._windows = [pair for pair in self._attention if pair[1].kind is Kind.WINDOW]
        self._capacity = 0  # positions before this are known to have a block in every group

    def resume(
        self, keys: BlockHashes, position: int, end: int, step: Holder
    ) -> list[BlockCopy] | None:
        """Take the cached prefix up to `position`, and room to go on towards `end`.

        Returns the copies that `step` must make first, or None if there is no room.
        """
        allocations = []
        for number, group in enumerate(self._layout.groups):
            if group.kind is not Kind.STATE:
                needed = self._layout.needed(group, position)
                allocations.append(
                    self._allocation(group, needed, self._find(number, keys, needed), end)
                )
            elif position == 0:
                allocations.append(_Allocation(0, (), 1))
            else:
                count = position // self._layout.block_size
                snapshot = self._find(number, keys, range(count - 1, count))
                # Live state is never shared, but an export with nothing to run changes none.
                allocations.append(
                    _Allocation(0, snapshot, 0)
                    if position == end
                    else _Allocation(0, (), 1, *snapshot)
                )
        return self._take(allocations, step)

    def reserve(self, keys: BlockHashes, cached: int, position: int, end: int) -> bool:
        """Take `cached` full-attention blocks, and room to load up to `position` and go on."""
        allocations = []
        for number, group in enumerate(self._layout.groups):
            if group.kind is Kind.STATE:
                allocations.append(_Allocation(0, (), 1))
                continue
            shared = self._find(number, keys, range(cached)) if group.kind is Kind.FULL else ()
            allocations.append(
                self._allocation(group, self._layout.needed(group, position), shared, end)
            )
        return self._take(allocations, self.holder) is not None

    def fork(self, parent: "BlockTables", position: int, step: Holder) -> list[BlockCopy] | None:
        """Share the parent's finished blocks, and copy those that both would go on writing."""
        allocations = []
        whole, part = divmod(position, self._layout.block_size)
        for group, first, blocks in zip(
            self._layout.groups, parent._first, parent._blocks, strict=True
        ):
            if group.kind is Kind.STATE:
                allocations.append(_Allocation(0, (), 1, blocks[0] if position else None))
            else:
                source = blocks[whole - first] if part else None
                allocations.append(_Allocation(first, blocks[: whole - first], 1, source))
        return self._take(allocations, step)

    def grow(self, end: int) -> int:
        """Make room for positions before `end`, as far as the pools allow. Returns how far."""
        if end <= self._capacity:
            return end
        size = self._layout.block_size
        for number, _ in self._attention:
            end = min(end, (self._stop(number) + self._block_pool.available(number)) * size)
        for number, _ in self._attention:
            missing = self._layout.blocks_for(end) - self._stop(number)
            if missing > 0:
                self._blocks[number] += self._block_pool.allocate(self.holder, number, missing)
                self._changed = True
        self._capacity = self._layout.blocks_for(end) * size
        return end

    def trim(self, position: int) -> None:
        """Drop the blocks that have fallen behind a window."""
        for number, group in self._windows:
            behind = self._layout.needed(group, position).start - self._first[number]
            if behind > 0:
                self._block_pool.drop(self.holder, number, self._blocks[number][:behind])
                del self._blocks[number][:behind]
                self._first[number] += behind
                self._changed = True

    def publish(
        self, keys: BlockHashes, start: int, end: int, kind: Kind | None = None
    ) -> list[Entry]:
        """Index the attention blocks that positions [start, end) completed. Returns new ones."""
        size = self._layout.block_size
        entries = [
            self.entry(keys, number, index)
            for number, group in self._attention
            if kind in (None, group.kind)
            for index in range(max(start // size, self._first[number]), end // size)
        ]
        return [e for e in entries if self._block_pool.publish(e.group, e.block, e.key)]

    def entry(self, keys: BlockHashes, number: int, index: int) -> Entry:
        """Our block for a group's key of this index. For state, that is the live one."""
        live = self._layout.groups[number].kind is Kind.STATE
        block = self._blocks[number][0 if live else index - self._first[number]]
        return Entry(number, keys[index], block)

    def covering(self, position: int, complete: bool) -> tuple[tuple[int, ...], ...]:
        """The blocks needed to go on from `position`; unless `complete`, full attention's only."""
        cover: list[tuple[int, ...]] = []
        for group, first, blocks in zip(
            self._layout.groups, self._first, self._blocks, strict=True
        ):
            needed = self._layout.needed(group, position)
            wanted = complete or group.kind is Kind.FULL
            cover.append(
                tuple(blocks[needed.start - first : needed.stop - first]) if wanted else ()
            )
        return tuple(cover)

    def state_block(self, number: int) -> int:
        return self._blocks[number][0]

    def take_changes(self) -> tuple[NewBlocks, ...]:
        """How the tables have changed since the last call, or since they were cleared."""
        if not self._changed:
            return ()
        changes, self._changed = [], False
        for number, (first, blocks) in enumerate(zip(self._first, self._blocks, strict=True)):
            if (extent := (first, first + len(blocks))) != self._sent[number]:
                fresh = blocks[max(self._sent[number][1] - first, 0) :]
                changes.append(NewBlocks(number, first, tuple(fresh)))
                self._sent[number] = extent
        return tuple(changes)

    def clear(self, heir: Holder | None = None) -> None:
        """Give up every block, or pass them all to `heir`."""
        if heir is None:
            self._block_pool.drop_all(self.holder)
        else:
            self._block_pool.hand_over(self.holder, heir)
        self._first = [0] * len(self._first)
        self._blocks = [[] for _ in self._blocks]
        self._sent = [(0, 0)] * len(self._sent)
        self._capacity = 0

    def _stop(self, number: int) -> int:
        return self._first[number] + len(self._blocks[number])

    def _find(self, number: int, keys: BlockHashes, indices: range) -> list[int]:
        found = [self._block_pool.find(number, keys[index]) for index in indices]
        blocks = [block for block in found if block is not None]
        assert len(blocks) == len(indices), "a prefix vanished between look-up and admission"
        return blocks

    def _allocation(
        self, group: Group, needed: range, shared: Sequence[int], end: int
    ) -> _Allocation:
        # The whole prompt, or a whole window: admitting on less only leads to preemption.
        count = self._layout.blocks_for(end) - needed.start
        count = min(count, blocks_to_run(self._layout, group, end))
        return _Allocation(needed.start, shared, count - len(shared))

    def _take(self, allocations: Sequence[_Allocation], step: Holder) -> list[BlockCopy] | None:
        for number, allocation in enumerate(allocations):
            read = (
                allocation.shared
                if allocation.source is None
                else (*allocation.shared, allocation.source)
            )
            if not self._block_pool.has_room(number, allocation.fresh, read):
                return None
        copies, self._changed = [], True
        for number, allocation in enumerate(allocations):
            # Hold before allocating, or the allocation could evict the very blocks that we share.
            self._block_pool.hold(self.holder, number, allocation.shared)
            self._block_pool.hold(
                step, number, () if allocation.source is None else (allocation.source,)
            )
            fresh = self._block_pool.allocate(self.holder, number, allocation.fresh)
            if allocation.source is not None:
                self._block_pool.hold(step, number, fresh[:1])
                copies.append(BlockCopy(number, allocation.source, fresh[0]))
            self._first[number], self._blocks[number] = (
                allocation.first,
                [*allocation.shared, *fresh],
            )
        return copies
