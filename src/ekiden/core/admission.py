"""Admission: a waiting sequence gets its blocks, and starts from a cached prefix or with a load."""

from itertools import chain

from ekiden.core.context import Context
from ekiden.core.grammar_masks import GrammarMasks
from ekiden.core.handoff.kv_loader import KVLoader
from ekiden.core.handoff.stores import Stores
from ekiden.core.request_queues import RequestQueues
from ekiden.core.sequence import Cause, Phase, SequenceState
from ekiden.core.snapshots import Snapshots
from ekiden.core.stats import Stats
from ekiden.core.steps import Step
from ekiden.kv_cache.layout import Kind
from ekiden.kv_cache.prefix_cache import full_run, in_pool, resume_position

MIN_SHARED_BLOCKS = 4  # for fewer, waiting for another sequence's blocks costs more than it saves


class NoRoomError(Exception):
    """The pool has too few blocks for a sequence's prompt."""


class Admission:
    def __init__(
        self,
        context: Context,
        queues: RequestQueues,
        loader: KVLoader,
        stores: Stores,
        snapshots: Snapshots,
        masks: GrammarMasks,
        stats: Stats,
    ) -> None:
        self._context = context
        self._layout = context.config.layout
        self._queues = queues
        self._loader = loader
        self._stores = stores
        self._snapshots = snapshots
        self._masks = masks
        self._stats = stats

    def may_load(self, sequence: SequenceState) -> bool:
        """A load needs no step, so it can start at any time."""
        return self._loader.has_source(sequence)

    def leader(self, sequence: SequenceState) -> SequenceState | None:
        """An active sequence that is computing or loading most of what this one lacks.

        Waiting for its blocks means that a burst's shared prefix is computed, moved and held once.
        """
        layout, size = self._layout, self._layout.block_size
        if not self._context.config.prefix_caching or sequence.prompt_logprobs is not None:
            return None
        hashes, count = sequence.block_hashes, sequence.prefill_end // size
        if count < MIN_SHARED_BLOCKS or not self._queues.active:
            return None
        has = in_pool(self._context.block_pool, hashes)
        if any(group.kind is Kind.FULL for group in layout.groups):
            cached = full_run(layout, has, 0, count)
        else:
            cached = resume_position(layout, has, sequence.prefill_end) // size
        if count - cached < MIN_SHARED_BLOCKS:
            return None
        index = max(cached + MIN_SHARED_BLOCKS, (cached + count) // 2) - 1
        for other in chain(self._queues.reserved, self._queues.running):
            pending = other.num_computed_tokens < (index + 1) * size <= other.prefill_end
            if pending and other.block_hashes[index] == hashes[index]:
                return other
        return None

    def admit(self, sequence: SequenceState, step: Step | None) -> None:
        """Start a load or, given a step, the prefill. With neither, it goes on waiting."""
        position = self._cached_position(sequence)
        if sequence.phase is Phase.PREEMPTED and self._stores.look_up_evicted(sequence, position):
            return
        if plan := self._loader.plan(sequence, position):
            in_place = self._loader.reserve(sequence, plan)
        elif step is not None:
            in_place = self._resume(step, sequence, position)
        else:
            return
        if in_place is None:
            raise NoRoomError
        self._masks.ask(sequence)
        self._snapshots.choose_positions(sequence)
        self._stats.admitted(sequence, position, in_place)

    def _cached_position(self, sequence: SequenceState) -> int:
        if not self._context.config.prefix_caching:
            return 0
        # The last token always runs, and so does any whose logits a prompt logprob still needs.
        known = sequence.prompt_logprobs
        limit = len(sequence.tokens) - 1 if known is None else len(known)
        has = in_pool(self._context.block_pool, sequence.block_hashes)
        return resume_position(self._layout, has, limit)

    def _resume(self, step: Step, sequence: SequenceState, position: int) -> int | None:
        copies = sequence.tables.resume(sequence.block_hashes, position, sequence.end, step.holder)
        if copies is None:
            return None
        step.before += copies
        sequence.start_at(position)
        self._loader.forget(sequence, "unneeded")
        self._queues.move(sequence, Cause.ADMIT)
        return position
