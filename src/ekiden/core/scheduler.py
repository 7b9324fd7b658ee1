"""Chooses each step: who gets memory, who gives it back, and how many tokens each runs."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from ekiden.core.context import Context
from ekiden.core.grammar_masks import Constraints
from ekiden.core.handoff.kv_loader import Loads
from ekiden.core.lifecycle import Cause, Phase
from ekiden.core.sequence import Lines, Sequence
from ekiden.core.snapshots import Snapshots
from ekiden.kv_cache.block_pool import Holder
from ekiden.kv_cache.layout import Kind
from ekiden.kv_cache.prefix_cache import in_ledger, resume_position
from ekiden.protocol.step import Copy, Draw, Score, Slice, Step


@dataclass
class Batch:
    """A step, with what the core must remember about it."""

    holder: Holder
    budget: int  # tokens still to be given out
    slices: dict[Sequence, Slice] = field(default_factory=dict)
    before: list[Copy] = field(default_factory=list)
    snapshots: dict[Sequence, list[Copy]] = field(default_factory=dict)
    ready: list[Sequence] = field(default_factory=list)  # exports with nothing to compute

    def step(self) -> Step:
        after = tuple(copy for copies in self.snapshots.values() for copy in copies)
        return Step(tuple(self.slices.values()), tuple(self.before), after)


class Scheduler:
    def __init__(
        self,
        context: Context,
        lines: Lines,
        loads: Loads,
        snapshots: Snapshots,
        constraints: Constraints,
    ) -> None:
        self._context = context
        self._config = context.config
        self._lines = lines
        self._loads = loads
        self._snapshots = snapshots
        self._constraints = constraints
        # A wrong guess is simply overwritten in an attention cache, but it would spoil a state.
        has_state = any(group.kind is Kind.STATE for group in self._config.layout.groups)
        self._speculation_rows = 0 if has_state else self._config.speculation_rows

    def choose(self, may_preempt: bool) -> Batch:
        """Call only between steps. Those that hold memory go before those that wait for it."""
        batch = Batch(("step", self._context.serial()), self._config.max_num_batched_tokens)
        self._make_room(may_preempt)
        # Streams before prompts, so that a long prompt cannot take a stream's turn.
        for sequence in sorted(self._lines.running, key=lambda s: s.end - s.computed > 1):
            self._add(batch, sequence)
        self.admit(batch)
        self._speculate(batch)
        for sequence, piece in batch.slices.items():
            position = piece.start + len(piece.tokens)
            if copies := self._snapshots.take(sequence, position, batch.holder):
                batch.snapshots[sequence] = copies
        return batch

    def admit(self, batch: Batch | None) -> None:
        """Admit from the head of the queue. Hand-offs need no batch: they start during a step."""
        lines = self._lines
        while lines.waiting and lines.active < self._config.max_num_seqs:
            sequence = next(iter(lines.waiting))
            position = self._cached_position(sequence)
            if plan := self._loads.plan(sequence, position):
                found = self._loads.reserve(sequence, plan)
            elif batch is not None and batch.budget:
                found = self._resume(batch, sequence, position)
            else:
                found = None
            if found is None:
                return
            self._constraints.ask(sequence)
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
        for sequence in list(self._lines.running):
            wanted = sequence.computed + 1
            while sequence.phase is Phase.RUNNING and sequence.tables.grow(wanted) < wanted:
                if not may_preempt:
                    break
                self._lines.move(next(reversed(self._lines.running)), Cause.GIVE_BACK)
                self._context.totals.preemptions += 1

    def _cached_position(self, sequence: Sequence) -> int:
        if not self._config.prefix_caching:
            return 0
        # The last token always runs, and so does any whose successor has no score yet.
        limit = len(sequence.tokens) - 1 if sequence.scores is None else len(sequence.scores)
        has = in_ledger(self._context.ledger, sequence.keys)
        return resume_position(self._config.layout, has, limit)

    def _resume(self, batch: Batch, sequence: Sequence, position: int) -> int | None:
        copies = sequence.tables.resume(sequence.keys, position, sequence.end, batch.holder)
        if copies is None:
            return None
        batch.before += copies
        sequence.computed = position
        self._loads.forget(sequence, "unneeded")
        self._lines.move(sequence, Cause.ADMIT)
        return position

    def _add(self, batch: Batch, sequence: Sequence) -> None:
        start = sequence.computed
        if start == sequence.end:
            batch.ready.append(sequence)
            return
        last = sequence.end - 1 if sequence.awaits_mask else sequence.end
        if not batch.budget or start == last:
            return
        stops = (
            [*sequence.snapshot_at, sequence.target] if sequence.siblings else sequence.snapshot_at
        )
        end = min([last, start + batch.budget, *(at for at in stops if at > start)])
        end = sequence.tables.grow(end)
        if end == start:
            return
        batch.budget -= end - start
        batch.slices[sequence] = _slice(sequence, start, end)
        if sequence.siblings and start == sequence.target:
            self._fork(batch, sequence)

    def _speculate(self, batch: Batch) -> None:
        """Fill a small step with guesses. It waits on the weights, so more rows cost little."""
        used = self._config.max_num_batched_tokens - batch.budget
        share = min(self._speculation_rows - used, batch.budget) // max(len(batch.slices), 1)
        if share <= 0:
            return
        for sequence, piece in batch.slices.items():
            goal, draw, end = sequence.goal, piece.draw, len(sequence.tokens)
            if goal is None or draw is None or piece.score or draw.allowed:
                continue
            # The same tokens must be banned in every row.
            last = min(goal.min_tokens, goal.max_tokens) if draw.banned else goal.max_tokens
            guess = sequence.drafter.guess(min(share, last - sequence.written - 1))
            if guess := guess[: sequence.tables.grow(end + len(guess)) - end]:
                batch.slices[sequence] = Slice(
                    (*piece.tokens, *guess),
                    piece.start,
                    sequence.tables.view(),
                    replace(draw, drafts=len(guess)),
                )

    def _fork(self, batch: Batch, parent: Sequence) -> None:
        """Start the other choices from the parent's prefill. Any that has no room queues."""
        siblings, parent.siblings = parent.siblings, []
        for sibling in siblings:
            if sibling.phase is Phase.CLOSED:
                continue
            sibling.cached, sibling.counted = parent.cached, parent.target
            copies = None
            if self._lines.active < self._config.max_num_seqs:
                copies = sibling.tables.fork(parent.tables, parent.target, batch.holder)
            if copies is None:
                self._lines.enqueue(sibling, first=True)
                continue
            batch.before += copies
            sibling.computed, sibling.allowed = parent.target, parent.allowed
            self._lines.move(sibling, Cause.ADMIT)
            self._add(batch, sibling)


def _slice(sequence: Sequence, start: int, end: int) -> Slice:
    prompt, goal = sequence.request.prompt, sequence.goal
    draw = score = None
    if goal is not None and end == len(sequence.tokens):
        banned = () if sequence.allowed else sequence.banned  # a mask has seen to them
        output = tuple(sequence.tokens[len(prompt) :])
        draw = Draw(
            goal.sampling, sequence.choice, prompt, output, banned, allowed=sequence.allowed
        )
    if goal is not None and sequence.scores is not None:
        first = len(sequence.scores)
        if targets := prompt[first + 1 : end + 1]:
            score = Score(first - start, targets, goal.sampling.logprobs or 0)
    return Slice(tuple(sequence.tokens[start:end]), start, sequence.tables.view(), draw, score)
