"""When to copy recurrent state, so that a later request can resume from it.

A state is as large as hundreds of tokens of attention cache, so copies are sparse: at the last
block boundary of a prompt, at the last one of an answer, and where a prompt leaves an earlier one.
"""

from collections import OrderedDict

from ekiden.core.context import Context
from ekiden.core.handoff.stores import Stores
from ekiden.core.sequence import SequenceState
from ekiden.kv_cache.block_pool import Holder, Key
from ekiden.kv_cache.layout import Kind
from ekiden.protocol.events import Entry
from ekiden.protocol.forward_batch import BlockCopy

MAX_REMEMBERED_BLOCKS = 2**16


class Snapshots:
    def __init__(self, context: Context, stores: Stores) -> None:
        config = context.config
        self._stores = stores
        self._block_pool = context.block_pool
        self._size = config.layout.block_size
        self._groups = [
            number
            for number, group in enumerate(config.layout.groups)
            if group.kind is Kind.STATE and config.prefix_caching
        ]
        # A model with no attention keeps no other trace of where earlier prompts went.
        self._seen: OrderedDict[Key, None] = OrderedDict()

    def mark(self, sequence: SequenceState) -> None:
        """Choose the positions at which a newly admitted sequence's chunks must end."""
        if not self._groups:
            return
        count = sequence.prefill_end // self._size
        shared = next(
            (i for i in range(count) if sequence.block_hashes[i] not in self._seen), count
        )
        sequence.snapshot_at = (shared * self._size, count * self._size)
        for index in reversed(range(count)):
            self._seen[sequence.block_hashes[index]] = None
            self._seen.move_to_end(sequence.block_hashes[index])
        while len(self._seen) > MAX_REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)

    def take(self, sequence: SequenceState, position: int, step: Holder) -> list[BlockCopy]:
        """The copies to make after a step that brings the sequence to `position`."""
        # Nobody knows where an answer will end, so each of its boundaries replaces the one before.
        in_answer = position == len(sequence.tokens) and position % self._size == 0
        if not self._groups or not (in_answer or position in sequence.snapshot_at):
            return []
        key, tables = sequence.block_hashes[position // self._size - 1], sequence.tables.view()
        missing = [group for group in self._groups if self._block_pool.find(group, key) is None]
        if not all(self._block_pool.available(group) for group in missing):
            return []
        return [
            BlockCopy(group, tables[group].blocks[0], *self._block_pool.allocate(step, group, 1))
            for group in missing
        ]

    def publish(self, sequence: SequenceState, position: int, copies: list[BlockCopy]) -> None:
        key = sequence.block_hashes[position // self._size - 1]
        for copy in copies:
            self._block_pool.publish(copy.group, copy.target, key)
        if position > len(sequence.request.prompt) and position not in sequence.snapshot_at:
            if sequence.latest_snapshot is not None:
                for group in self._groups:
                    self._block_pool.forget(group, sequence.latest_snapshot)
            sequence.latest_snapshot = key
        else:
            self.save(key)

    def save(self, key: Key) -> None:
        found = ((group, self._block_pool.find(group, key)) for group in self._groups)
        self._stores.save([Entry(group, key, block) for group, block in found if block is not None])
