"""When to copy recurrent state, so that a later request can resume from it.

A state is as large as the KV cache of hundreds of tokens, so snapshots are sparse. They are taken
at the last block boundary of a prompt, at the last one of an answer, and at the block where a
prompt diverges from an earlier one.
"""

from collections import OrderedDict

from ekiden.core.context import Context
from ekiden.core.handoff.stores import Stores
from ekiden.core.sequence import Phase, SequenceState
from ekiden.core.steps import Chunk, Step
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
        self._positions: dict[SequenceState, tuple[int, ...]] = {}  # within the prompt
        self._latest: dict[SequenceState, Key] = {}  # within the answer
        # A model with no attention keeps no other record of earlier prompts' blocks.
        self._seen: OrderedDict[Key, None] = OrderedDict()

    def positions(self, sequence: SequenceState) -> tuple[int, ...]:
        """Where the chunks of its prompt must end, so that the state there can be copied."""
        return self._positions.get(sequence, ())

    def choose_positions(self, sequence: SequenceState) -> None:
        if not self._groups or sequence in self._positions:
            return
        count, hashes = sequence.prefill_end // self._size, sequence.block_hashes
        shared = next((i for i in range(count) if hashes[i] not in self._seen), count)
        self._positions[sequence] = (shared * self._size, count * self._size)
        for index in reversed(range(count)):
            self._seen[hashes[index]] = None
            self._seen.move_to_end(hashes[index])
        while len(self._seen) > MAX_REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)

    def add_copies(self, step: Step) -> None:
        for sequence, chunk in step.chunks.items() if self._groups else ():
            if copies := self._copies(sequence, chunk, step.holder):
                step.snapshots[sequence] = copies

    def publish(self, sequence: SequenceState, position: int, copies: list[BlockCopy]) -> None:
        in_answer = position > len(sequence.request.prompt)
        in_answer &= position not in self.positions(sequence)
        if in_answer and sequence.phase is Phase.CLOSED:  # the executor may have skipped it
            return
        key = self._key(sequence, position)
        fresh = [self._block_pool.publish(copy.group, copy.target, key) for copy in copies]
        if not in_answer:
            self._save(key)
        elif any(fresh):
            if sequence in self._latest:
                for group in self._groups:
                    self._block_pool.forget(group, self._latest[sequence])
            self._latest[sequence] = key

    def forget(self, sequence: SequenceState) -> None:
        self._positions.pop(sequence, None)
        if key := self._latest.pop(sequence, None):
            self._save(key)

    def _copies(self, sequence: SequenceState, chunk: Chunk, step: Holder) -> list[BlockCopy]:
        # Nobody knows where an answer will end, so each of its boundaries replaces the one before.
        in_answer = chunk.sample and chunk.end % self._size == 0
        if not (in_answer or chunk.end in self.positions(sequence)):
            return []
        pool, missing = self._block_pool, self._groups
        if chunk.end <= len(sequence.tokens):  # otherwise the key depends on a pending token
            key = self._key(sequence, chunk.end)
            missing = [group for group in missing if pool.find(group, key) is None]
        if not all(pool.available(group) for group in missing):
            return []
        return [
            BlockCopy(group, sequence.tables.state_block(group), *pool.allocate(step, group, 1))
            for group in missing
        ]

    def _key(self, sequence: SequenceState, position: int) -> Key:
        return sequence.block_hashes[position // self._size - 1]

    def _save(self, key: Key) -> None:
        found = ((group, self._block_pool.find(group, key)) for group in self._groups)
        self._stores.save([Entry(group, key, block) for group, block in found if block is not None])
