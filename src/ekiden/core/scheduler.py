"""Continuous batching: admission, preemption, and how many tokens each sequence runs in a step."""

from ekiden.core.context import Context
from ekiden.core.grammar_masks import GrammarMasks
from ekiden.core.handoff.kv_loader import KVLoader
from ekiden.core.request_queues import RequestQueues
from ekiden.core.sequence import Cause, Phase, SequenceState
from ekiden.core.snapshots import Snapshots
from ekiden.core.speculation import Speculation
from ekiden.core.stats import Stats
from ekiden.core.steps import Chunk, Step, StepsInFlight
from ekiden.kv_cache.prefix_cache import in_pool, resume_position
from ekiden.protocol.forward_batch import PromptLogprobs
from ekiden.protocol.requests import Generate
from ekiden.protocol.scheduler_output import Sample

_PLAIN_SAMPLE = Sample()


class Scheduler:
    def __init__(
        self,
        context: Context,
        queues: RequestQueues,
        in_flight: StepsInFlight,
        loader: KVLoader,
        snapshots: Snapshots,
        masks: GrammarMasks,
        speculation: Speculation,
        stats: Stats,
    ) -> None:
        self.preemptions = 0
        self._context = context
        self._config = context.config
        self._queues = queues
        self._in_flight = in_flight
        self._loader = loader
        self._snapshots = snapshots
        self._masks = masks
        self._speculation = speculation
        self._stats = stats
        # A request's other choices, which fork from its first when the prefill ends.
        self._forks: dict[SequenceState, list[SequenceState]] = {}

    def add(self, sequences: list[SequenceState], first: bool = False) -> None:
        """Queue the choices of one request."""
        if len(sequences) > 1:
            self._forks[sequences[0]] = sequences[1:]
        self._queues.enqueue(sequences[0], first)

    def forget(self, sequence: SequenceState) -> None:
        """If it closes before its other choices have forked, the next one takes its place."""
        if others := [s for s in self._forks.pop(sequence, ()) if s.phase is Phase.QUEUED]:
            self.add(others, first=True)

    def schedule(self, may_preempt: bool) -> Step | None:
        """Fill the next step, or return None if it must wait for the steps in flight."""
        if self._masks.awaited or not self._in_flight.next_is_due():
            return None
        if self._in_flight and not self._can_look_ahead():
            return None
        step = Step(self._context.serial())
        if not self._in_flight:
            self._make_room(may_preempt)
        # Decodes before prefills, so that a long prompt cannot take a stream's turn.
        for sequence in sorted(self._queues.running, key=_is_prefilling):
            self._add_chunk(step, sequence)
        self.admit(step)
        self._speculation.add_drafts(step)
        self._snapshots.add_copies(step)
        return step

    def admit(self, step: Step | None) -> None:
        """Admit from the head of the queue. A load needs no step, so it can start at any time."""
        queues = self._queues
        while queues.waiting and queues.active < self._config.max_num_seqs:
            sequence = next(iter(queues.waiting))
            position = self._cached_position(sequence)
            if plan := self._loader.plan(sequence, position):
                in_place = self._loader.reserve(sequence, plan)
            elif step and self._budget(step) and not self._is_being_computed(sequence, position):
                in_place = self._resume(step, sequence, position)
            else:
                in_place = None
            if in_place is None:
                return
            self._masks.ask(sequence)
            self._snapshots.choose_positions(sequence)
            self._stats.admitted(sequence, position, in_place)
            if step and sequence.phase is Phase.RUNNING:
                self._add_chunk(step, sequence)

    def _can_look_ahead(self) -> bool:
        """Whether every stream can join a step that is scheduled before its last token is known.

        One that could not would run only in every other step.
        """
        if any(map(self._speculation.needs_tokens_of, self._in_flight)):
            return False
        for sequence in self._queues.running:
            goal, wanted = sequence.goal, sequence.num_scheduled_tokens + 1
            if sequence.num_pending_tokens and isinstance(goal, Generate) and goal.grammar:
                return False
            # Preemption frees nothing while a step holds the blocks, so it waits for the step.
            if wanted <= self._limit(sequence) and sequence.tables.grow(wanted) < wanted:
                return False
        return True

    def _make_room(self, may_preempt: bool) -> None:
        """Give each running sequence room for one more token, by preempting the youngest."""
        for sequence in list(self._queues.running):
            wanted = sequence.num_scheduled_tokens + 1
            while sequence.phase is Phase.RUNNING and sequence.tables.grow(wanted) < wanted:
                if not may_preempt:
                    break
                self._preempt(next(reversed(self._queues.running)))

    def _preempt(self, sequence: SequenceState) -> None:
        self._in_flight.release(sequence)
        sequence.free_blocks()
        self._queues.move(sequence, Cause.PREEMPT)
        self.preemptions += 1

    def _cached_position(self, sequence: SequenceState) -> int:
        if not self._config.prefix_caching:
            return 0
        # The last token always runs, and so does any whose logits a prompt logprob still needs.
        known = sequence.prompt_logprobs
        limit = len(sequence.tokens) - 1 if known is None else len(known)
        has = in_pool(self._context.block_pool, sequence.block_hashes)
        return resume_position(self._config.layout, has, limit)

    def _is_being_computed(self, sequence: SequenceState, position: int) -> bool:
        """Whether a step in flight completes the next block of its prompt, for it to reuse."""
        size = self._config.layout.block_size
        index, boundary = position // size, position + size
        if not self._config.prefix_caching or boundary > sequence.prefill_end:
            return False
        return any(
            chunk.start < boundary <= min(chunk.end, len(other.tokens))
            and other.block_hashes[index] == sequence.block_hashes[index]
            for step in self._in_flight
            for other, chunk in step.chunks.items()
        )

    def _resume(self, step: Step, sequence: SequenceState, position: int) -> int | None:
        copies = sequence.tables.resume(sequence.block_hashes, position, sequence.end, step.holder)
        if copies is None:
            return None
        step.before += copies
        sequence.start_at(position)
        self._loader.forget(sequence, "unneeded")
        self._queues.move(sequence, Cause.ADMIT)
        return position

    def _budget(self, step: Step) -> int:
        return self._config.max_num_batched_tokens - step.num_tokens

    def _limit(self, sequence: SequenceState) -> int:
        """The position up to which it can be scheduled now."""
        goal, end = sequence.goal, sequence.end
        if not isinstance(goal, Generate):
            return end
        is_whole = end - len(sequence.request.prompt) == goal.max_tokens
        return end - 1 if is_whole or (goal.grammar and not self._masks.bitmask(sequence)) else end

    def _add_chunk(self, step: Step, sequence: SequenceState) -> None:
        start = sequence.num_scheduled_tokens
        if sequence.num_computed_tokens == sequence.end:
            step.nothing_to_compute.append(sequence)
            return
        end = min(self._limit(sequence), start + self._budget(step))
        if end > start + 1:
            stops = self._snapshots.positions(sequence)
            if sequence in self._forks:
                stops += (sequence.prefill_end,)
            end = min([end, *(stop for stop in stops if stop > start)])
        if end <= start or (end := sequence.tables.grow(end)) == start:
            return
        step.chunks[sequence] = chunk = self._chunk(sequence, start, end)
        step.num_tokens += end - start
        sequence.schedule(end, samples=chunk.sample is not None)
        if start == sequence.prefill_end and sequence in self._forks:
            self._fork(step, sequence)

    def _chunk(self, sequence: SequenceState, start: int, end: int) -> Chunk:
        chunk, goal = Chunk(start, end), sequence.goal
        if not isinstance(goal, Generate):
            return chunk
        if end == sequence.end:
            if goal.grammar:  # its mask already excludes the banned tokens
                chunk.sample = Sample(grammar_bitmask=self._masks.bitmask(sequence))
            elif goal.min_tokens:
                chunk.sample = Sample(sequence.banned(goal))
            else:
                chunk.sample = _PLAIN_SAMPLE
        if sequence.prompt_logprobs is not None:
            first = max(len(sequence.prompt_logprobs), start)
            if targets := sequence.request.prompt[first + 1 : end + 1]:
                top = goal.sampling.logprobs or 0
                chunk.prompt_logprobs = PromptLogprobs(first - start, targets, top)
        return chunk

    def _fork(self, step: Step, parent: SequenceState) -> None:
        """Start the other choices from the parent's prefill. Any that has no room queues."""
        for child in self._forks.pop(parent):
            if child.phase is Phase.CLOSED:
                continue
            self._stats.forked(parent, child)
            copies = None
            if self._queues.active < self._config.max_num_seqs:
                copies = child.tables.fork(parent.tables, parent.prefill_end, step.holder)
            if copies is None:
                self._queues.enqueue(child, first=True)
                continue
            step.before += copies
            child.start_at(parent.prefill_end)
            self._masks.fork(parent, child)
            self._queues.move(child, Cause.ADMIT)
            self._add_chunk(step, child)


def _is_prefilling(sequence: SequenceState) -> bool:
    return sequence.end - sequence.num_scheduled_tokens > 1
