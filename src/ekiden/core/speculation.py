"""Speculative decoding: n-gram drafts, and rows for the executor's draft model to fill.

A draft token is accepted only if it is the very token that the model then samples, so it changes
no answer.
"""

from array import array
from collections import Counter

from msgspec.structs import replace

from ekiden.core.context import Context
from ekiden.core.policy import Policy
from ekiden.core.sequence import Phase, SequenceState
from ekiden.core.steps import Chunk, Step
from ekiden.kv_cache.layout import Kind
from ekiden.protocol.drafting import DraftGrant
from ekiden.protocol.requests import Generate

# (tokens that must match, most tokens to draft). A longer match is likelier to go on.
_MATCHES = ((6, 11), (4, 3), (3, 2))
_MAX_MISSES = 4  # in a row. After that, only the longest match is used until a draft is accepted
_SEARCHED_TOKENS = 8192
_WIDTH = array("I").itemsize


class NgramProposer:
    """Drafts what followed the last few tokens where they appeared before."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._packed = bytearray()  # searched in C, which costs less than keeping an index
        self._misses = 0
        self._max_draft = 2  # grows while whole drafts are accepted

    def propose(self, limit: int) -> list[int]:
        for length, most in self._matches():
            if (after := self._find(length)) is not None:
                sequel = self._tokens[after : after + most]
                count = min(most, limit, self._max_draft)
                return [sequel[i % len(sequel)] for i in range(count)]  # a short loop repeats
        return []

    def is_copying(self) -> bool:
        """Whether it has the longest match, which is likelier to go on than a model's draft."""
        return self._find(_MATCHES[0][0]) is not None

    def may_propose_next(self) -> bool:
        """Whether some next token would complete a match."""
        return self._find(self._matches()[-1][0] - 1) is not None

    def learn(self, drafted: int, accepted: int) -> None:
        self._misses = 0 if accepted else self._misses + 1
        self._max_draft = 2 * drafted + 1 if accepted == drafted else max(accepted, 2)

    def _matches(self) -> tuple[tuple[int, int], ...]:
        return _MATCHES[: 1 if self._misses >= _MAX_MISSES else None]

    def _find(self, length: int) -> int | None:
        """The position after the latest earlier copy of the last `length` tokens."""
        packed, tokens = self._packed, self._tokens
        packed += array("I", tokens[len(packed) // _WIDTH :]).tobytes()
        start = max(len(tokens) - _SEARCHED_TOKENS, 0) * _WIDTH
        at = packed.rfind(packed[-length * _WIDTH :], start, -_WIDTH)
        return at // _WIDTH + length if at >= 0 and at % _WIDTH == 0 else None


class Speculation:
    def __init__(self, context: Context, policy: Policy) -> None:
        config = context.config
        self._policy = policy
        self._has_draft_model = config.has_draft_model
        self.outcomes: Counter[str] = Counter()  # "right" and "wrong" are released label values
        # A rejected draft is simply overwritten in attention's KV cache, but would spoil a state.
        has_state = any(group.kind is Kind.STATE for group in config.layout.groups)
        self._rows = 0 if has_state else min(config.speculation_rows, config.max_num_batched_tokens)
        self._proposers: dict[SequenceState, NgramProposer] = {}

    def add_drafts(self, step: Step) -> None:
        """Add draft tokens to a small batch: it is bandwidth-bound, so they are nearly free."""
        share = (self._rows - step.num_tokens) // max(len(step.chunks), 1)
        if share <= 0:
            return
        for sequence, chunk in step.chunks.items():
            goal, sample = sequence.goal, chunk.sample
            if sample is None or sample.grammar_bitmask or chunk.prompt_logprobs:
                continue
            if chunk.end > len(sequence.tokens):  # its last token is still being sampled
                continue
            assert isinstance(goal, Generate)
            # The same tokens must be banned in every row.
            last = min(goal.min_tokens, goal.max_tokens) if sample.banned else goal.max_tokens
            limit = min(share, last - sequence.num_output_tokens - 1)
            draft = self._proposer(sequence).propose(limit)
            if draft := draft[: sequence.tables.grow(chunk.end + len(draft)) - chunk.end]:
                chunk.draft_tokens = tuple(draft)
                chunk.sample = replace(sample, num_draft_tokens=len(draft))
            if self._has_draft_model:
                chunk.draft_grant = self._grant(sequence, goal, chunk, limit)
            grant = chunk.draft_grant
            step.num_tokens += grant.max_draft_tokens if grant else len(draft)

    def needs_tokens_of(self, step: Step) -> bool:
        """Whether the next step should wait for this one's tokens, to verify or to draft."""
        if step.num_tokens > self._rows:
            return False
        has_room = 2 * len(step.chunks) <= self._rows
        return any(
            chunk.draft_tokens
            or chunk.draft_grant
            or (has_room and (self._has_draft_model or self._proposer(sequence).may_propose_next()))
            for sequence, chunk in step.chunks.items()
            if chunk.sample and sequence.phase is Phase.RUNNING
        )

    def verified(self, sequence: SequenceState, chunk: Chunk, by_model: int, accepted: int) -> None:
        """If the model drafted any tokens, they took the place of the chunk's own."""
        if drafted := by_model or len(chunk.draft_tokens):
            self.outcomes.update(right=accepted, wrong=drafted - accepted)
            if not by_model:
                self._proposers[sequence].learn(drafted, accepted)

    def forget(self, sequence: SequenceState) -> None:
        self._proposers.pop(sequence, None)

    def _grant(
        self, sequence: SequenceState, goal: Generate, chunk: Chunk, limit: int
    ) -> DraftGrant | None:
        # A prefill, and a stream's first step on this worker, are not held up.
        if chunk.end - chunk.start > 1 or sequence.num_output_tokens == len(goal.output):
            return None
        if self._proposer(sequence).is_copying():
            return None
        if (rows := sequence.tables.grow(chunk.end + limit) - chunk.end) <= 0:
            return None
        seconds = self._policy.targets.step_seconds(self._policy.costs)
        return DraftGrant(rows, goal.max_tokens, seconds)

    def _proposer(self, sequence: SequenceState) -> NgramProposer:
        if sequence not in self._proposers:
            self._proposers[sequence] = NgramProposer(sequence.tokens)
        return self._proposers[sequence]
