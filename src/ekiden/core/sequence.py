"""One choice of one request, and the lines in which such sequences wait or run."""

from collections import OrderedDict
from functools import cached_property

from ekiden.core.context import Context
from ekiden.core.lifecycle import TRANSITIONS, Cause, Phase
from ekiden.core.ngram_proposer import NgramProposer
from ekiden.kv_cache.block_pool import Key
from ekiden.kv_cache.block_table import BlockTables
from ekiden.kv_cache.prefix_cache import BlockHashes
from ekiden.protocol.messages import Origin, Progress, RequestStage
from ekiden.protocol.requests import Generate, Logprob, Request, Tokens

_STAGES: dict[Phase, RequestStage] = {
    Phase.PREEMPTED: "queue",
    Phase.RESERVED: "wait",
    Phase.LOADING: "transfer",
    Phase.RUNNING: "prefill",
}


class SequenceState:
    def __init__(self, context: Context, link: str, request: Request, choice: int) -> None:
        config = context.config
        self.serial = context.serial()
        self.link = link
        self.request = request
        self.choice = choice
        self.goal = request.goal if isinstance(request.goal, Generate) else None  # None exports
        self._fingerprint = config.fingerprint
        self._given = self.goal.output if self.goal else ()
        # The edge of the prefill, for every model and route: all that we were given but one token.
        self.prefill_end = len(request.prompt) + len(self._given) - 1
        self.tables = BlockTables(config.layout, context.block_pool, ("sequence", self.serial))
        self.phase = Phase.QUEUED
        self.arrived = context.timers.now
        self.origin: Origin = "local"
        self.num_computed_tokens = 0  # positions before this are valid in every group
        self.counted = 0  # prompt tokens before this are in the engine's totals
        self.cached: int | None = None  # what the first admission found
        self.siblings: list[
            SequenceState
        ] = []  # other choices, which fork from this one at `target`
        self.scores: list[Logprob] | None = None  # of the prompt, until they are sent
        self.offers: dict[str, set[tuple[int, int]]] = {}  # each store's (group, index) pairs
        self.snapshot_at: tuple[int, ...] = ()
        self.latest_snapshot: Key | None = None  # of the answer
        self.grammar_bitmask = b""  # its grammar's mask for the next token, once that has come

    # Made on first use, so that a queued request's many choices do not each copy its prompt.

    @cached_property
    def tokens(self) -> list[int]:
        return [*self.request.prompt, *self._given]

    @cached_property
    def keys(self) -> BlockHashes:
        return BlockHashes(self.tokens, self._fingerprint, self.request.cache_salt)

    @cached_property
    def proposer(self) -> NgramProposer:
        return NgramProposer(self.tokens)

    @property
    def end(self) -> int:
        """The position before which everything known is to be computed."""
        return len(self.tokens) if self.goal else self.prefill_end

    @property
    def awaits_mask(self) -> bool:
        return self.goal is not None and self.goal.grammar is not None and not self.grammar_bitmask

    @property
    def banned(self) -> Tokens:
        goal = self.goal
        return goal.stop_tokens if goal and self.num_output_tokens < goal.min_tokens else ()

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


class RequestQueues:
    """Every change of phase goes through `move`, which keeps the lines in step with it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.asking: dict[SequenceState, None] = {}
        self.waiting: OrderedDict[SequenceState, None] = OrderedDict()
        self.reserved: dict[SequenceState, None] = {}
        self.running: dict[SequenceState, None] = {}  # oldest first

    @property
    def active(self) -> int:
        return len(self.reserved) + len(self.running)

    @property
    def queued(self) -> int:
        return len(self.asking) + len(self.waiting)

    def enqueue(self, sequence: SequenceState, first: bool = False) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not first)

    def move(self, sequence: SequenceState, cause: Cause) -> bool:
        phase = TRANSITIONS.get((sequence.phase, cause))
        if phase is None:
            return False
        sequence.phase = phase
        for line in (self.asking, self.waiting, self.reserved, self.running):
            line.pop(sequence, None)
        if phase is Phase.RUNNING:
            self.running[sequence] = None
        elif phase in (Phase.RESERVED, Phase.LOADING):
            self.reserved[sequence] = None
        elif phase is Phase.LOOKUP:
            self.asking[sequence] = None
        elif phase is Phase.QUEUED:
            self.enqueue(sequence)
        elif phase is Phase.PREEMPTED:
            sequence.tables.clear()
            sequence.num_computed_tokens = 0
            self.enqueue(sequence, first=True)
        self._report(sequence)
        return True

    def _report(self, sequence: SequenceState) -> None:
        """A request's first choice speaks for the others, which fork from it."""
        stage, goal = _STAGES.get(sequence.phase), sequence.goal
        if stage is None or (goal and sequence.choice != goal.choices[0]):
            return
        if stage == "prefill" and goal and sequence.num_computed_tokens >= sequence.prefill_end:
            stage = "decode"
        age = self._context.timers.now - sequence.arrived
        progress = Progress(
            sequence.request.id, stage, age, sequence.num_computed_tokens, sequence.origin
        )
        self._context.send(sequence.link, progress)
