"""An executor's record of its sequences, from which it rebuilds each step in full."""

from array import array
from collections.abc import Callable, Sequence

from ekiden.protocol.forward_batch import (
    BlockTable,
    ForwardBatch,
    SamplingMetadata,
    SequenceChunk,
    SequenceOutput,
)
from ekiden.protocol.requests import Sampling, Tokens
from ekiden.protocol.scheduler_output import (
    LastSampled,
    NewSequence,
    ScheduledSequence,
    SchedulerOutput,
    StepDone,
)

Forward = Callable[[ForwardBatch], Sequence[SequenceOutput]]


def sampler_prompt(prompt: Tokens, sampling: Sampling | None) -> Sequence[int]:
    """A repetition penalty reads the whole prompt at every step, so give it machine integers."""
    return array("q", prompt) if sampling and sampling.repetition_penalty != 1 else prompt


class _Record:
    def __init__(self, new: NewSequence, groups: int) -> None:
        self.new = new
        self._prompt = sampler_prompt(new.prompt, new.sampling)
        self.output = list(new.output)
        self._first = [0] * groups
        self._blocks: list[list[int]] = [[] for _ in range(groups)]

    def chunk(self, scheduled: ScheduledSequence) -> SequenceChunk | None:
        """The chunk shares this record's lists, so it is valid only until the next step."""
        new, tokens, metadata = self.new, scheduled.input, None
        for change in scheduled.new_blocks:
            blocks = self._blocks[change.group]
            del blocks[: change.first - self._first[change.group]]
            blocks += change.blocks
            self._first[change.group] = change.first
        if isinstance(tokens, LastSampled):
            if self.output[-1] in new.stop_tokens:
                return None
            tokens = (self.output[-1],)
        if sample := scheduled.sample:
            assert new.sampling is not None
            metadata = SamplingMetadata(
                new.sampling,
                new.choice,
                self._prompt,
                self.output,
                sample.banned,
                sample.num_draft_tokens,
                sample.grammar_bitmask,
            )
        tables = tuple(map(BlockTable, self._first, self._blocks))
        return SequenceChunk(tokens, scheduled.start, tables, metadata, scheduled.prompt_logprobs)


class PersistentBatch:
    def __init__(self, groups: int) -> None:
        self._groups = groups
        self._records: dict[int, _Record] = {}

    def __len__(self) -> int:
        return len(self._records)

    def run(self, step: SchedulerOutput, forward: Forward) -> StepDone:
        batch, ids = self.begin(step)
        return self.finish(step, ids, forward(batch))

    def begin(self, step: SchedulerOutput) -> tuple[ForwardBatch, list[int]]:
        """Return what to compute, and whose each chunk is. The step before must have finished."""
        for new in step.new:
            assert new.id not in self._records, "a sequence was sent twice"
            self._records[new.id] = _Record(new, self._groups)
        chunks = {
            scheduled.id: chunk
            for scheduled in step.scheduled
            if (chunk := self._records[scheduled.id].chunk(scheduled))
        }
        return ForwardBatch(tuple(chunks.values()), step.before, step.after), list(chunks)

    def finish(
        self, step: SchedulerOutput, ids: Sequence[int], outputs: Sequence[SequenceOutput]
    ) -> StepDone:
        by_id, skipped = dict(zip(ids, outputs, strict=True)), SequenceOutput()
        for name, output in by_id.items():
            self._records[name].output += output.tokens
        return StepDone(step.id, tuple(by_id.get(each.id, skipped) for each in step.scheduled))

    def release(self, sequence: int) -> None:
        del self._records[sequence]
