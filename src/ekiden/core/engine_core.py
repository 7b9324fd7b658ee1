"""The core's three calls, and the start and end of a request."""

from ekiden.core.answers import append_tokens
from ekiden.core.context import Context, CoreConfig
from ekiden.core.grammar_masks import GrammarMasks
from ekiden.core.handoff.granted_leases import GrantedLeases
from ekiden.core.handoff.kv_loader import KVLoader
from ekiden.core.handoff.stores import Stores
from ekiden.core.lifecycle import Cause, Phase
from ekiden.core.scheduler import ScheduledStep, Scheduler
from ekiden.core.sequence import RequestQueues, SequenceState
from ekiden.core.snapshots import Snapshots
from ekiden.core.validation import validate_request
from ekiden.kv_cache.sizing import longest_sequence
from ekiden.protocol import messages
from ekiden.protocol.events import (
    Command,
    Disconnected,
    Event,
    Found,
    MaskReady,
    Received,
    Settled,
    StepDone,
    Stuck,
)
from ekiden.protocol.forward_batch import SequenceChunk, SequenceOutput
from ekiden.protocol.requests import Export, Exported, Failed, Finish, Generate, Output
from ekiden.protocol.status import (
    BlockCounts,
    EngineStatus,
    PoolStatus,
    PromptTokens,
    RequestCounts,
)


class EngineCore:
    """Tell it what happened with `handle`, then ask what to do with `plan`."""

    def __init__(self, config: CoreConfig) -> None:
        self.cache_tokens = longest_sequence(
            config.layout, config.pool_blocks, config.max_model_len
        )
        self._context = context = Context(config)
        self.block_pool = context.block_pool
        self._queues = RequestQueues(context)
        self._leases = GrantedLeases(context)
        self._stores = Stores(context, self._queues)
        self._loader = KVLoader(context, self._queues, self._stores)
        self._snapshots = Snapshots(context, self._stores)
        self._masks = GrammarMasks(context)
        self._scheduler = Scheduler(
            context, self._queues, self._loader, self._snapshots, self._masks
        )
        self._requests: dict[tuple[str, str], dict[int, SequenceState]] = {}  # open choices
        self._batch: ScheduledStep | None = None  # the step that is being computed

    def handle(self, event: Event, now: float) -> None:
        self._context.timers.advance(now)
        match event:
            case StepDone(results):
                self._apply(results)
            case Received(link, message):
                self._receive(link, message)
            case Settled(op, ok):
                self._stores.saved(op)
                self._loader.settled(op, ok)
            case Found(op, present):
                self._stores.found(op, present)
            case MaskReady():
                self._take_mask(event)
            case Stuck(op):
                self._loader.stuck(op)
            case Disconnected(link):
                for _, request in [name for name in self._requests if name[0] == link]:
                    self._abort(link, request, None)
                self._leases.revoke_link(link)
                self._loader.unreachable(link)

    def plan(self, now: float) -> list[Command]:
        context = self._context
        context.timers.advance(now)
        if self._batch is not None:
            self._scheduler.admit(None)
        while self._batch is None and (self._queues.running or self._queues.waiting):
            if self._masks.awaited:
                break
            # A save holds blocks only for a memory copy: to sit out is cheaper than preemption.
            batch = self._scheduler.choose(may_preempt=not self._stores.saving)
            if batch.slices or batch.before:
                self._batch = batch
                context.commands.append(batch.step())
            for sequence in batch.ready:
                self._close(sequence, "length")
            if not batch.ready:
                break
        if not self._queues.waiting or self._queues.active or self._batch is not None:
            context.timers.cancel("stall")
        elif "stall" not in context.timers:
            context.timers.set("stall", context.config.transfer_timeout_seconds, self._unstall)
        commands, context.commands = context.commands, []
        return commands

    def next_deadline(self) -> float | None:
        return self._context.timers.next_deadline()

    def status(self) -> EngineStatus:
        totals = self._context.totals
        pools = tuple(
            PoolStatus(group.kind.value, group.block_bytes, self.block_pool.counts(number))
            for number, group in enumerate(self._context.config.layout.groups)
        )
        columns = zip(
            *((p.blocks.total, p.blocks.free, p.blocks.cached, p.blocks.held) for p in pools),
            strict=True,
        )
        return EngineStatus(
            requests=RequestCounts(self._queues.active, self._queues.queued),
            blocks=BlockCounts(*map(sum, columns)),
            pools=pools,
            leases=len(self._leases),
            prompt_tokens=PromptTokens(totals.computed, totals.cached, dict(totals.loaded)),
            generated_tokens=totals.generated,
            drafted_tokens=dict(totals.drafted),
            preemptions=totals.preemptions,
            handoffs=dict(totals.handoffs),
            leases_ended=dict(totals.leases_ended),
            loaded_bytes=totals.loaded_bytes,
            quarantined_blocks=sum(self._loader.transfers.quarantined),
        )

    def _receive(self, link: str, message: messages.Message) -> None:
        match message:
            case messages.Submit():
                self._submit(link, message)
            case messages.Offer(request, ticket):
                choices = self._requests.get((link, request), {})
                self._loader.offer(next(iter(choices.values()), None), ticket)
            case messages.Abort(request, choice):
                self._abort(link, request, choice)
            case messages.Ping(serial):
                self._context.send(link, messages.Pong(serial, self.status()))
            case messages.Claim():
                self._leases.claim(link, message)
            case messages.Renew(lease):
                self._leases.renew(lease)
            case messages.Release():
                self._leases.release(link, message)
            case messages.Granted():
                self._loader.granted(message)
            case messages.Confirmed(op):
                self._loader.confirmed(op)
            case messages.Denied(op):
                self._loader.denied(op)

    def _submit(self, link: str, submit: messages.Submit) -> None:
        context, request = self._context, submit.request
        if (link, request.id) in self._requests:
            return
        failure = None
        if problem := validate_request(request, context.config.vocab_size, self.cache_tokens):
            failure = Failed(request.id, "invalid", problem)
        elif self._queues.queued >= context.config.max_waiting:
            failure = Failed(request.id, "overloaded", "The worker's queue is full.")
        if failure:
            self._loader.offer(None, request.ticket)
            context.send(link, failure)
            return
        goal = request.goal
        choices = goal.choices if isinstance(goal, Generate) else (0,)
        first, *others = sequences = [SequenceState(context, link, request, c) for c in choices]
        self._requests[link, request.id] = dict(zip(choices, sequences, strict=True))
        first.siblings = others
        if isinstance(goal, Generate) and goal.prompt_logprobs:
            first.scores = []
        self._loader.expect(first, submit.remote_from)
        self._queues.enqueue(first)
        self._stores.look_up(first)

    def _apply(self, results: tuple[SequenceOutput, ...]) -> None:
        assert self._batch is not None
        batch, self._batch = self._batch, None
        for (sequence, chunk), result in zip(batch.slices.items(), results, strict=True):
            if copies := batch.snapshots.get(sequence):
                self._snapshots.publish(sequence, chunk.start + len(chunk.tokens), copies)
            if sequence.phase is Phase.RUNNING:
                self._advance(sequence, chunk, result)
        self.block_pool.drop_all(batch.holder)

    def _advance(
        self, sequence: SequenceState, chunk: SequenceChunk, result: SequenceOutput
    ) -> None:
        context, request = self._context, sequence.request
        end = chunk.start + len(chunk.tokens)
        if sequence.scores is not None:
            sequence.scores += result.prompt_logprobs
        output = None
        if sequence.goal is not None and chunk.sample is not None:
            output = append_tokens(sequence, sequence.goal, result)
            end = len(sequence.tokens) - 1  # what wrong guesses wrote lies beyond this
            context.totals.generated += len(output.tokens)
            if guessed := chunk.sample.num_draft_tokens:
                right = len(result.tokens) - 1
                sequence.proposer.learn(guessed, right)
                context.totals.drafted.update(right=right, wrong=guessed - right)
        sequence.num_computed_tokens = end
        context.totals.computed += max(min(end, len(request.prompt)) - chunk.start, 0)
        sequence.counted = max(sequence.counted, end)
        if context.config.prefix_caching:
            self._stores.save(sequence.tables.publish(sequence.block_hashes, chunk.start, end))
        sequence.tables.trim(end)
        if output and output.finish:
            self._close(sequence, output)
        elif output:
            context.send(sequence.link, output)
            self._masks.advance(sequence)
        elif isinstance(request.goal, Export):
            self._export(sequence, request.goal, chunk.start)

    def _export(self, sequence: SequenceState, goal: Export, before: int) -> None:
        finished = (
            sequence.num_computed_tokens
            - sequence.num_computed_tokens % self._context.config.layout.block_size
        )
        if sequence.num_computed_tokens == sequence.prefill_end:
            self._close(sequence, "length")
        elif (
            goal.in_parts and finished > before and (part := self._leases.grant(sequence, finished))
        ):
            self._context.send(sequence.link, Exported(sequence.request.id, part, final=False))

    def _take_mask(self, masked: MaskReady) -> None:
        if (sequence := self._masks.take(masked)) and not masked.grammar_bitmask:
            text = (
                f"The answer's grammar failed after {sequence.num_output_tokens:,} tokens: {masked.problem}. "
                "Correct or simplify it."
            )
            self._fail(sequence, Failed(sequence.request.id, "invalid", text))

    def _fail(self, sequence: SequenceState, failure: Failed) -> None:
        for choice in list(self._requests[sequence.link, sequence.request.id].values()):
            self._close(choice, failure)

    def _abort(self, link: str, request: str, choice: int | None) -> None:
        for sequence in list(self._requests.get((link, request), {}).values()):
            if choice in (None, sequence.choice):
                self._close(sequence, "abort")
        if choice is None:
            self._leases.revoke_request(link, request)

    def _unstall(self) -> None:
        """Nothing runs, yet the head of the queue has no room: leases or quarantine have it."""
        if self._leases:
            self._leases.revoke_oldest()
        elif self._queues.waiting and not self._queues.active:
            head = next(iter(self._queues.waiting))
            failure = Failed(head.request.id, "unavailable", "Stuck transfers fill the cache.")
            self._fail(head, failure)

    def _close(self, sequence: SequenceState, ending: Output | Failed | Finish) -> None:
        """The only way out: sends the last word, pays debts, cancels loads, and drops holds."""
        if not self._queues.move(sequence, Cause.CLOSE):
            return
        request, choices = sequence.request, self._requests[sequence.link, sequence.request.id]
        del choices[sequence.choice]
        if not choices:
            del self._requests[sequence.link, request.id]
        if not isinstance(ending, str):
            last: messages.Message = ending
        elif sequence.goal is not None:
            last = Output(
                request.id, sequence.choice, sequence.num_output_tokens, (), finish=ending
            )
        else:
            ticket = (
                None if ending == "abort" else self._leases.grant(sequence, sequence.prefill_end)
            )
            last = Exported(request.id, ticket, cached_tokens=sequence.cached or 0)
        if not (choices and isinstance(last, Failed)):  # a failure speaks for the whole request
            self._context.send(sequence.link, last)
        self._loader.forget(sequence, "aborted")
        self._stores.stop_asking(sequence)
        self._masks.forget(sequence)
        if sequence.latest_snapshot is not None:
            self._snapshots.save(sequence.latest_snapshot)
        if orphans := [other for other in sequence.siblings if other.phase is Phase.QUEUED]:
            orphans[0].siblings = orphans[1:]
            self._queues.enqueue(orphans[0], first=True)
        # The compute thread may be writing these blocks at this moment.
        batch = self._batch
        sequence.tables.clear(batch.holder if batch and sequence in batch.slices else None)
