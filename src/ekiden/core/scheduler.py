"""Chooses each step: who gets memory, who gives it back, and how many tokens each runs."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from ekiden.core.context import Context
from ekiden.core.grammar_masks import GrammarMasks
from ekiden.core.handoff.kv_loader import KVLoader
from ekiden.core.lifecycle import Cause, Phase
from ekiden.core.sequence import RequestQueues, SequenceState
from ekiden.core.snapshots import Snapshots
from ekiden.kv_cache.block_pool import Holder
from ekiden.kv_cache.layout import Kind
from ekiden.kv_cache.prefix_cache import in_pool, resume_position
from ekiden.protocol.forward_batch import (
    BlockCopy,
    ForwardBatch,
    PromptLogprobs,
    SamplingMetadata,
    SequenceChunk,
)


@dataclass
class ScheduledStep:
    """A step, with what the core must remember about it."""

    holder: Holder
    budget: int  # tokens still to be given out
    slices: dict[SequenceState, SequenceChunk] = field(default_factory=dict)
    before: list[BlockCopy] = field(default_factory=list)
    snapshots: dict[SequenceState, list[BlockCopy]] = field(default_factory=dict)
    ready: list[SequenceState] = field(default_factory=list)  # exports with nothing to compute

    def step(self) -> ForwardBatch:
        after = tuple(copy for copies in self.snapshots.values() for copy in copies)
        return ForwardBatch(tuple(self.slices.values()), tuple(self.before), after)


class Scheduler:
    def __init__(
        self,
        context: Context,
        queues: RequestQueues,
        loader: KVLoader,
        snapshots: Snapshots,
        masks: GrammarMasks,
    ) -> None:
        self._context = context
        self._config = context.config
        self._queues = queues
        self._loader = loader
        self._snapshots = snapshots
        self._masks = masks
        # A wrong guess is simply overwritten in an attention cache, but it would spoil a state.
        has_state = any(group.kind is Kind.STATE for group in self._config.layout.groups)
        self._speculation_rows = 0 if has_state else self._config.speculation_rows

    def choose(self, may_preempt: bool) -> ScheduledStep:
        """Call only between steps. Those that hold memory go before those that wait for it."""
        batch = ScheduledStep(("step", self._context.serial()), self._config.max_num_batched_tokens)
        self._make_room(may_preempt)
        # Streams before prompts, so that a long prompt cannot take a stream's turn.
        for sequence in sorted(self._queues.running, key=lambda s: s.end - s.computed > 1):
            self._add(batch, sequence)
        self.admit(batch)
        self._speculate(batch)
        for sequence, chunk in batch.slices.items():
            position = chunk.start + len(chunk.tokens)
            if copies := self._snapshots.take(sequence, position, batch.holder):
                batch.snapshots[sequence] = copies
        return batch

    def admit(self, batch: ScheduledStep | None) -> None:
        """Admit from the head of the queue. Hand-offs need no batch: they start during a step."""
        queues = self._queues
        while queues.waiting and queues.active < self._config.max_num_seqs:
            sequence = next(iter(queues.waiting))
            position = self._cached_position(sequence)
            if plan := self._loader.plan(sequence, position):
                found = self._loader.reserve(sequence, plan)
            elif batch is not None and batch.budget:
                found = self._resume(batch, sequence, position)
            else:
                found = None
            if found is None:
                return
            self._masks.ask(sequence)
            if sequence.cached is None:
                sequence.cached = position
                self._snapshots.mark(sequence)
            found = min(found, len(sequence.request.prompt))
            self._context.totals.cached += max(found - sequence.counted, 0)
            sequence.counted = max(found, sequence.counted)
            if batch is not None and sequence.phase is Phase.RUNNING:
                self._add(batch, sequence)

    def _make_room(self, may_preempt: bool) -> None:
        """Give each running sequence room for one more token, at the cost of the youngest."""
        for sequence in list(self._queues.running):
            wanted = sequence.num_computed_tokens + 1
            while sequence.phase is Phase.RUNNING and sequence.tables.grow(wanted) < wanted:
                if not may_preempt:
                    break
                self._queues.move(next(reversed(self._queues.running)), Cause.PREEMPT)
                self._context.totals.preemptions += 1

    def _cached_position(self, sequence: SequenceState) -> int:
        if not self._config.prefix_caching:
            return 0
        # The last token always runs, and so does any whose successor has no score yet.
        limit = len(sequence.tokens) - 1 if sequence.scores is None else len(sequence.scores)
        has = in_pool(self._context.block_pool, sequence.block_hashes)
        return resume_position(self._config.layout, has, limit)

    def _resume(self, batch: ScheduledStep, sequence: SequenceState, position: int) -> int | None:
        copies = sequence.tables.resume(sequence.block_hashes, position, sequence.end, batch.holder)
        if copies is None:
            return None
        batch.before += copies
        sequence.num_computed_tokens = position
        self._loader.forget(sequence, "unneeded")
        self._queues.move(sequence, Cause.ADMIT)
        return position

    def _add(self, batch: ScheduledStep, sequence: SequenceState) -> None:
        start = sequence.num_computed_tokens
        if start == sequence.end:
            batch.ready.append(sequence)
            return
        last = sequence.end - 1 if sequence.awaits_mask else sequence.end
        if not batch.budget or start == last:
            return
        stops = (
            [*sequence.snapshot_at, sequence.prefill_end]
            if sequence.siblings
            else sequence.snapshot_at
        )
        end = min([last, start + batch.budget, *(at for at in stops if at > start)])
        end = sequence.tables.grow(end)
        if end == start:
            return
        batch.budget -= end - start
        batch.slices[sequence] = _slice(sequence, start, end)
        if sequence.siblings and start == sequence.prefill_end:
            self._fork(batch, sequence)

    def _speculate(self, batch: ScheduledStep) -> None:
        """Fill a small step with guesses. It waits on the weights, so more rows cost little."""
        used = self._config.max_num_batched_tokens - batch.budget
        share = min(self._speculation_rows - used, batch.budget) // max(len(batch.slices), 1)
        if share <= 0:
            return
        for sequence, chunk in batch.slices.items():
            goal, draw, end = sequence.goal, chunk.sample, len(sequence.tokens)
            if goal is None or draw is None or chunk.prompt_logprobs or draw.grammar_bitmask:
                continue
            # The same tokens must be banned in every row.
            last = min(goal.min_tokens, goal.max_tokens) if draw.banned else goal.max_tokens
            propose = sequence.proposer.propose(min(share, last - sequence.num_output_tokens - 1))
            if propose := propose[: sequence.tables.grow(end + len(propose)) - end]:
                batch.slices[sequence] = SequenceChunk(
                    (*chunk.tokens, *propose),
                    chunk.start,
                    sequence.tables.view(),
                    replace(draw, num_draft_tokens=len(propose)),
                )

    def _fork(self, batch: ScheduledStep, parent: SequenceState) -> None:
        """Start the other choices from the parent's prefill. Any that has no room queues."""
        siblings, parent.siblings = parent.siblings, []
        for sibling in siblings:
            if sibling.phase is Phase.CLOSED:
                continue
            sibling.cached, sibling.counted = parent.cached, parent.prefill_end
            copies = None
            if self._queues.active < self._config.max_num_seqs:
                copies = sibling.tables.fork(parent.tables, parent.prefill_end, batch.holder)
            if copies is None:
                self._queues.enqueue(sibling, first=True)
                continue
            batch.before += copies
            sibling.num_computed_tokens, sibling.grammar_bitmask = (
                parent.prefill_end,
                parent.grammar_bitmask,
            )
            self._queues.move(sibling, Cause.ADMIT)
            self._add(batch, sibling)


def _slice(sequence: SequenceState, start: int, end: int) -> SequenceChunk:
    prompt, goal = sequence.request.prompt, sequence.goal
    draw = score = None
    if goal is not None and end == len(sequence.tokens):
        banned = () if sequence.grammar_bitmask else sequence.banned  # a mask has seen to them
        output = tuple(sequence.tokens[len(prompt) :])
        draw = SamplingMetadata(
            goal.sampling,
            sequence.choice,
            prompt,
            output,
            banned,
            grammar_bitmask=sequence.grammar_bitmask,
        )
    if goal is not None and sequence.scores is not None:
        first = len(sequence.scores)
        if targets := prompt[first + 1 : end + 1]:
            score = PromptLogprobs(first - start, targets, goal.sampling.logprobs or 0)
    return SequenceChunk(
        tuple(sequence.tokens[start:end]), start, sequence.tables.view(), draw, score
    )
