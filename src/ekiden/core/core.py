"""The core's three calls, and the start and end of a request."""

from ekiden.cache.pools import longest_sequence
from ekiden.core.checks import objection
from ekiden.core.context import Config, Context
from ekiden.core.leases import Leases
from ekiden.core.lifecycle import Cause, Phase
from ekiden.core.loads import Loads
from ekiden.core.scheduler import Batch, Scheduler
from ekiden.core.sequence import Lines, Sequence
from ekiden.core.snapshots import Snapshots
from ekiden.core.stores import Stores
from ekiden.protocol import messages
from ekiden.protocol.events import (
    Command,
    Disconnected,
    Event,
    Found,
    Received,
    Settled,
    StepDone,
    Stuck,
)
from ekiden.protocol.requests import Exported, Failed, Finish, Generate, Output
from ekiden.protocol.status import (
    BlockCounts,
    EngineStatus,
    PoolStatus,
    PromptTokens,
    RequestCounts,
)
from ekiden.protocol.steps import Slice, SliceResult


class Core:
    """Tell it what happened with `handle`, then ask what to do with `plan`."""

    def __init__(self, config: Config) -> None:
        self.cache_tokens = longest_sequence(
            config.layout, config.pool_blocks, config.max_model_len
        )
        self._context = context = Context(config)
        self.ledger = context.ledger
        self._lines = Lines()
        self._leases = Leases(context)
        self._stores = Stores(context, self._lines)
        self._loads = Loads(context, self._lines, self._stores)
        self._snapshots = Snapshots(context, self._stores)
        self._scheduler = Scheduler(context, self._lines, self._loads, self._snapshots)
        self._requests: dict[tuple[str, str], dict[int, Sequence]] = {}  # open choices
        self._batch: Batch | None = None  # the step that is being computed

    def handle(self, event: Event, now: float) -> None:
        self._context.timers.advance(now)
        match event:
            case StepDone(results):
                self._apply(results)
            case Received(link, message):
                self._receive(link, message)
            case Settled(op, ok):
                self._stores.saved(op)
                self._loads.settled(op, ok)
            case Found(op, present):
                self._stores.found(op, present)
            case Stuck(op):
                self._loads.stuck(op)
            case Disconnected(link):
                for _, request in [name for name in self._requests if name[0] == link]:
                    self._abort(link, request, None)
                self._leases.revoke_link(link)
                self._loads.unreachable(link)

    def plan(self, now: float) -> list[Command]:
        context = self._context
        context.timers.advance(now)
        if self._batch is not None:
            self._scheduler.admit(None)
        while self._batch is None and (self._lines.running or self._lines.waiting):
            # A save holds blocks only for a memory copy: to sit out is cheaper than preemption.
            batch = self._scheduler.choose(may_preempt=not self._stores.saving)
            if batch.slices:
                self._batch = batch
                context.commands.append(batch.step())
            for sequence in batch.ready:
                self._close(sequence, "length")
            if not batch.ready:
                break
        if not self._lines.waiting or self._lines.active or self._batch is not None:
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
            PoolStatus(group.kind.value, group.block_bytes, self.ledger.counts(number))
            for number, group in enumerate(self._context.config.layout.groups)
        )
        columns = zip(
            *((p.blocks.total, p.blocks.free, p.blocks.cached, p.blocks.held) for p in pools),
            strict=True,
        )
        return EngineStatus(
            requests=RequestCounts(self._lines.active, self._lines.queued),
            blocks=BlockCounts(*map(sum, columns)),
            pools=pools,
            leases=len(self._leases),
            prompt_tokens=PromptTokens(totals.computed, totals.cached, dict(totals.loaded)),
            generated_tokens=totals.generated,
            preemptions=totals.preemptions,
            handoffs=dict(totals.handoffs),
            leases_ended=dict(totals.leases_ended),
            loaded_bytes=totals.loaded_bytes,
            quarantined_blocks=sum(self._loads.transfers.quarantined),
        )

    def _receive(self, link: str, message: messages.Message) -> None:
        match message:
            case messages.Submit():
                self._submit(link, message)
            case messages.Offer(request, ticket):
                choices = self._requests.get((link, request), {})
                self._loads.offer(next(iter(choices.values()), None), ticket)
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
                self._loads.granted(message)
            case messages.Confirmed(op):
                self._loads.confirmed(op)
            case messages.Denied(op):
                self._loads.denied(op)

    def _submit(self, link: str, submit: messages.Submit) -> None:
        context, request = self._context, submit.request
        if (link, request.id) in self._requests:
            return
        failure = None
        if problem := objection(request, context.config.vocab_size, self.cache_tokens):
            failure = Failed(request.id, "invalid", problem)
        elif self._lines.queued >= context.config.max_waiting:
            failure = Failed(request.id, "overloaded", "The worker's queue is full.")
        if failure:
            self._loads.offer(None, request.ticket)
            context.send(link, failure)
            return
        goal = request.goal
        choices = goal.choices if isinstance(goal, Generate) else (0,)
        first, *others = sequences = [Sequence(context, link, request, c) for c in choices]
        self._requests[link, request.id] = dict(zip(choices, sequences, strict=True))
        first.siblings = others
        if isinstance(goal, Generate) and goal.score_prompt:
            first.scores = []
        self._loads.expect(first, submit.remote_from)
        self._lines.enqueue(first)
        self._stores.look_up(first)

    def _apply(self, results: tuple[SliceResult, ...]) -> None:
        assert self._batch is not None
        batch, self._batch = self._batch, None
        for (sequence, piece), result in zip(batch.slices.items(), results, strict=True):
            if copies := batch.snapshots.get(sequence):
                self._snapshots.publish(sequence, piece.start + len(piece.tokens), copies)
            if sequence.phase is Phase.RUNNING:
                self._advance(sequence, piece, result)
        self.ledger.drop_all(batch.holder)

    def _advance(self, sequence: Sequence, piece: Slice, result: SliceResult) -> None:
        context, request = self._context, sequence.request
        end = sequence.computed = piece.start + len(piece.tokens)
        context.totals.computed += max(min(end, len(request.prompt)) - piece.start, 0)
        sequence.counted = max(sequence.counted, end)
        if context.config.prefix_caching:
            self._stores.save(sequence.tables.publish(sequence.keys, piece.start, end))
        sequence.tables.trim(end)
        if sequence.scores is not None:
            sequence.scores += result.scores
        if isinstance(request.goal, Generate):
            if result.token is not None:
                self._write(sequence, request.goal, result.token, result)
        elif end == sequence.target:
            self._close(sequence, "length")
        elif request.goal.in_parts:
            size = context.config.layout.block_size
            finished = end - end % size
            if finished > piece.start and (ticket := self._leases.grant(sequence, finished)):
                context.send(sequence.link, Exported(request.id, ticket, final=False))

    def _write(self, sequence: Sequence, goal: Generate, token: int, result: SliceResult) -> None:
        finish: Finish | None = None
        if token in goal.stop_tokens:
            finish = "stop"
        elif sequence.written + 1 == goal.max_tokens:
            finish = "length"
        output = Output(
            id=sequence.request.id,
            choice=sequence.choice,
            position=sequence.written,
            tokens=(token,),
            logprobs=(result.logprob,) if result.logprob else (),
            finish=finish,
            cached_tokens=sequence.cached or 0,
            prompt_logprobs=tuple(sequence.scores or ()),
        )
        sequence.scores = None
        sequence.tokens.append(token)
        self._context.totals.generated += 1
        if finish:
            self._close(sequence, output)
        else:
            self._context.send(sequence.link, output)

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
        elif self._lines.waiting and not self._lines.active:
            head = next(iter(self._lines.waiting))
            failure = Failed(head.request.id, "unavailable", "Stuck transfers fill the cache.")
            for sequence in list(self._requests[head.link, head.request.id].values()):
                self._close(sequence, failure)

    def _close(self, sequence: Sequence, ending: Output | Failed | Finish) -> None:
        """The only way out: sends the last word, pays debts, cancels loads, and drops holds."""
        if not self._lines.move(sequence, Cause.CLOSE):
            return
        request, choices = sequence.request, self._requests[sequence.link, sequence.request.id]
        del choices[sequence.choice]
        if not choices:
            del self._requests[sequence.link, request.id]
        if not isinstance(ending, str):
            last: messages.Message = ending
        elif sequence.goal is not None:
            last = Output(request.id, sequence.choice, sequence.written, (), finish=ending)
        else:
            ticket = None if ending == "abort" else self._leases.grant(sequence, sequence.target)
            last = Exported(request.id, ticket, cached_tokens=sequence.cached or 0)
        if not (choices and isinstance(last, Failed)):  # a failure speaks for the whole request
            self._context.send(sequence.link, last)
        self._loads.forget(sequence, "aborted")
        self._stores.stop_asking(sequence)
        if sequence.latest_snapshot is not None:
            self._snapshots.save(sequence.latest_snapshot)
        if orphans := [other for other in sequence.siblings if other.phase is Phase.QUEUED]:
            orphans[0].siblings = orphans[1:]
            self._lines.enqueue(orphans[0], first=True)
        # The compute thread may be writing these blocks at this moment.
        batch = self._batch
        sequence.tables.clear(batch.holder if batch and sequence in batch.slices else None)
