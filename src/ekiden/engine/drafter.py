"""Fills the core's draft grants from a draft model, on the compute thread."""

import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from ekiden.engine.draft_model import DraftModel
from ekiden.engine.draft_policy import (
    FIRST_ANSWER_TOKENS,
    PROBE_STEPS,
    RECENT_ANSWERS,
    RISK_SHARE,
    Acceptance,
    StepPlan,
    StepTimes,
)
from ekiden.engine.timed_runner import TimedRunner
from ekiden.protocol.costs import Costs
from ekiden.protocol.drafting import DraftGrant
from ekiden.protocol.forward_batch import SamplingMetadata, SequenceChunk
from ekiden.protocol.requests import Tokens

MIN_CONTEXT_TOKENS = 16  # with fewer, drafts are not worth making
MIN_OUTPUT_TOKENS = 4  # by then, an answer that copies the prompt has n-gram drafts
_MAX_UNREAD = 2  # in a drafting pass: an accepted draft's last token, and the one sampled after it


@dataclass
class _Stream:
    max_tokens: int
    acceptance: Acceptance = field(default_factory=Acceptance)
    tokens: int = 0  # from steps with a grant
    saved_seconds: float = 0.0  # by drafting, less what that cost


@dataclass
class _Draft:
    """One stream's part in the running step."""

    stream: _Stream
    context: SamplingMetadata
    length: int  # of the context before the step, which appends to it
    grant: DraftGrant
    tokens: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    rows: int = 0  # the tokens that join the step: all, or all but the last
    chance: float = 1.0  # that every one of those is accepted

    def next_chance(self) -> float:
        return self.chance * self.stream.acceptance.rate

    def next_context(self) -> SamplingMetadata:
        return replace(self.context, output=(*self.context.output, *self.tokens))


class ModelDrafter:
    def __init__(self, model: DraftModel, target: TimedRunner, vocab_size: int) -> None:
        self._model = model
        self._target = target
        self._vocab_size = vocab_size  # the target's
        self._times = StepTimes()
        self._streams: dict[int, _Stream] = {}
        self._answer_lengths = deque([FIRST_ANSWER_TOKENS], maxlen=RECENT_ANSWERS)
        self._steps_since_pass = 0
        # Of the running step:
        self._drafts: dict[int, _Draft] = {}
        self._rows = 0
        self._planned_seconds = 0.0  # for the target
        self._context_seconds = 0.0  # of attention, which `StepTimes` leaves out
        self._token_seconds = 0.0  # of a token, without the model's drafts

    def propose(
        self, chunks: Mapping[int, SequenceChunk], grants: Mapping[int, DraftGrant]
    ) -> dict[int, Tokens]:
        self._drafts = {}
        self._steps_since_pass += 1
        for name, grant in grants.items():
            stream = self._streams.setdefault(name, _Stream(grant.max_tokens))
            context = chunks[name].sample
            assert context is not None
            self._drafts[name] = _Draft(stream, context, chunks[name].start + 1, grant)
        if plan := self._plan(chunks, grants):
            self._fill(plan)
            self._planned_seconds = plan.verifying_seconds
        drafts = {name: tuple(d.tokens[: d.rows]) for name, d in self._drafts.items() if d.rows}
        self._rows = sum(
            1 + len(drafts[name]) if name in drafts else len(chunk.tokens)
            for name, chunk in chunks.items()
        )
        return drafts

    def verified(self, sampled: Mapping[int, Tokens]) -> None:
        seconds = self._target.last_seconds
        # Correct the plan only for a step of a new size, as otherwise its error is noise.
        if any(d.rows for d in self._drafts.values()) and len(self._times.recent(self._rows)) < 2:
            self._charge(min(seconds - self._planned_seconds, self._planned_seconds))
        self._times.add(self._rows, max(seconds - self._context_seconds, seconds / 2))
        for name, draft in self._drafts.items():
            stream, tokens = draft.stream, sampled[name]
            stream.tokens += len(tokens)
            if draft.rows:
                stream.saved_seconds += (len(tokens) - 1) * self._token_seconds
            if draft.tokens:
                self._learn(name, draft, tokens)
            else:
                stream.acceptance.idle()

    def release(self, sequence: int, num_output_tokens: int) -> None:
        self._model.release(sequence)
        if (stream := self._streams.pop(sequence, None)) is None:
            return
        was_cut_short = stream.max_tokens <= num_output_tokens < self._typical_length()
        if not was_cut_short:
            self._answer_lengths.append(num_output_tokens)

    def _plan(
        self, chunks: Mapping[int, SequenceChunk], grants: Mapping[int, DraftGrant]
    ) -> StepPlan | None:
        costs, positions = self._target.cost_model.costs, sum(c.start for c in chunks.values())
        self._context_seconds = positions * (costs.attention + costs.kv_read)
        rows = sum(1 if name in grants else len(chunk.tokens) for name, chunk in chunks.items())
        granted = sum(grant.max_draft_tokens for grant in grants.values())
        curve = self._times.curve(rows, granted, costs.token + costs.sample)
        if curve is None:
            return None
        curve = [seconds + self._context_seconds for seconds in curve]
        plan = StepPlan(rows, curve, min(grant.step_seconds for grant in grants.values()))
        self._token_seconds = plan.token_seconds
        return plan

    def _fill(self, plan: StepPlan) -> None:
        """Draft a token for each stream in each pass, for as long as another pass should pay."""
        costs, drafts = self._model.costs(), self._drafts
        if min(map(self._allowance, drafts.values())) <= 0:
            return
        names = self._worth_a_pass(list(drafts), plan, costs)
        names = [name for name in names if self._catch_up(name, plan, costs)]
        while names := self._worth_a_pass(names, plan, costs):
            samples = self._model.sample({name: drafts[name].next_context() for name in names})
            plan.add_drafting(self._model.last_seconds)
            self._charge(self._model.last_seconds)
            self._steps_since_pass, chances = 0, {}
            for name, (token, probability) in zip(names, samples, strict=True):
                draft = drafts[name]
                draft.tokens.append(token)
                draft.probabilities.append(probability)
                if token < self._vocab_size:
                    chances[name] = draft.chance * draft.stream.acceptance.chance(probability)
            names = plan.choose(chances)
            for name in names:
                plan.add_row(chances[name])
                drafts[name].rows += 1
                drafts[name].chance = chances[name]
            names = [n for n in names if drafts[n].rows < drafts[n].grant.max_draft_tokens]
        self._charge(plan.draft_row_seconds)

    def _worth_a_pass(self, names: list[int], plan: StepPlan, costs: Costs) -> list[int]:
        chances = {name: self._drafts[name].next_chance() for name in names}
        seconds = self._pass_seconds(names, costs)
        is_probe = self._steps_since_pass > PROBE_STEPS and seconds < plan.spare_seconds
        return plan.choose(chances, 0 if is_probe else seconds)

    def _pass_seconds(self, names: list[int], costs: Costs) -> float:
        most = self._model.slot_tokens
        return costs.decode(len(names), sum(min(self._drafts[n].length, most) for n in names))

    def _charge(self, seconds: float) -> None:
        """Every stream in the step waits, whichever of them the time was spent on."""
        for draft in self._drafts.values():
            draft.stream.saved_seconds -= seconds / len(self._drafts)

    def _typical_length(self) -> float:
        return statistics.median(self._answer_lengths)

    def _allowance(self, draft: _Draft) -> float:
        """The seconds that it may still spend with no return."""
        expected = min(self._typical_length(), draft.stream.max_tokens)
        tokens = max(expected, draft.stream.tokens)
        return RISK_SHARE * tokens * self._token_seconds + draft.stream.saved_seconds

    def _catch_up(self, name: int, plan: StepPlan, costs: Costs) -> bool:
        """Read as much of its context as the step has time for. Returns whether it can draft."""
        model, draft = self._model, self._drafts[name]
        kept, unread = model.progress(name, draft.length)
        may_be_copy = (
            len(draft.context.output) < MIN_OUTPUT_TOKENS or draft.context.num_draft_tokens
        )
        if may_be_copy and not 0 < unread <= _MAX_UNREAD:
            return False
        room = model.slot_tokens - draft.grant.max_draft_tokens
        # Half of the allowance, and half of the slot, are left for what comes after.
        affordable = costs.tokens_within(self._allowance(draft) / 2, 0)
        most = int(min(affordable, room // 2, draft.length))
        # Start again if the slot is full or far behind, or if twice the context is affordable.
        if not 0 < kept <= room or unread > max(most, MIN_CONTEXT_TOKENS) or most >= 2 * kept:
            if most < min(draft.length, MIN_CONTEXT_TOKENS):
                return False
            if not model.restart(name, draft.length - most, keep=self._drafts):
                return False
            kept = unread = most
        if unread <= _MAX_UNREAD:
            return True
        start = kept - unread
        count = int(min(unread - 1, costs.tokens_within(plan.spare_seconds - costs.step, start)))
        if count > 0:
            model.read(name, draft.context, count)
            plan.add_catching_up(model.last_seconds)
            self._charge(model.last_seconds)
        return unread - count <= _MAX_UNREAD

    def _learn(self, name: int, draft: _Draft, sampled: Tokens) -> None:
        """A token that was left out of the step counts too, as the target sampled its position."""
        right = 0
        for token, probability, wanted in zip(
            draft.tokens, draft.probabilities, sampled, strict=False
        ):
            draft.stream.acceptance.add(probability, token == wanted)
            if token != wanted:
                break
            right += 1
        self._model.rewind(name, draft.length + min(right, len(sampled) - 1))
