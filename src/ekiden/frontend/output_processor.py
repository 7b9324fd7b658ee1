"""Follows submitted jobs, and turns the engines' outputs into pieces of text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ekiden.frontend.detokenizer import Detokenizer, StopStrings
from ekiden.frontend.input_processor import ProcessedRequest
from ekiden.frontend.output_queue import OutputQueue
from ekiden.frontend.tokenizer import Tokenizer
from ekiden.frontend.tool_parser import CallPart, ToolParser
from ekiden.protocol.requests import Export, Exported, Finish, Logprob, Output
from ekiden.protocol.tickets import Ticket


@dataclass(slots=True)
class Delta:
    """The next part of one answer. Joined, an answer's deltas are one delta too."""

    job: int
    choice: int
    first: bool
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token, in the answer's text
    logprobs: list[Logprob] = field(default_factory=list)
    finish: Finish | None = None
    stop_reason: str | int | None = None  # the stop string or the `stop_token_ids` entry
    # In chat, these are taken out of `text`.
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    called: bool = False  # the answer has ended, with whole calls

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.logprobs += later.logprobs
        self.finish, self.stop_reason = later.finish, later.stop_reason
        self.reasoning += later.reasoning
        self.called = later.called
        for part in later.calls:
            if part.name is None:
                self.calls[-1].arguments += part.arguments
            else:
                self.calls.append(part)


class ChoiceState:
    """One choice. It goes token by token, so the way outputs were batched changes nothing."""

    def __init__(self, tokenizer: Tokenizer, job: ProcessedRequest, place: int) -> None:
        self._params = params = job.params
        self._job = place
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, job.shape.markers)
        self._splitter = ToolParser(job.shape) if job.shape.markers else None
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._tokens = self._characters = 0
        self._started = self.finished = False

    def take(self, output: Output) -> Delta:
        delta = Delta(self._job, output.choice, first=not self._started)
        self._started = True
        if self._params.max_tokens == 0:
            delta.finish = "length"
        else:
            self._take_tokens(output, delta)
        self.finished = delta.finish is not None
        if self._splitter is not None:
            parts = self._splitter.add(delta.text, last=self.finished)
            delta.reasoning, delta.text, delta.calls = parts.reasoning, parts.content, parts.calls
            delta.called = delta.finish == "stop" and self._splitter.called
        return delta

    def _take_tokens(self, output: Output, delta: Delta) -> None:
        params = self._params
        stop_token_at = len(output.tokens) - 1 if output.finish == "stop" else None
        for index, token in enumerate(output.tokens):
            self._tokens += 1
            delta.tokens.append(token)
            delta.offsets.append(self._characters)
            if index == stop_token_at and token in (params.stop_token_ids or ()):
                delta.stop_reason = token
            if index != stop_token_at or params.include_stop_str_in_output:
                self._write(self._detokenizer.add(token), delta)
            if self._stops.matched is not None:
                break
        if params.logprobs is not None:
            delta.logprobs += output.logprobs[: len(delta.tokens)]
        if output.finish is not None and self._stops.matched is None:
            self._write(self._detokenizer.flush(), delta)
            delta.text += self._stops.flush()
            delta.finish = output.finish
        if self._stops.matched is not None:
            delta.finish, delta.stop_reason = "stop", self._stops.matched

    def _write(self, text: str, delta: Delta) -> None:
        self._characters += len(text)
        delta.text += self._stops.add(text, may_stop=self._tokens > self._params.min_tokens)


class OutputProcessor:
    """The answers to some jobs, as they come. Close it to abort whatever still runs."""

    def __init__(
        self, stream: OutputQueue, tokenizer: Tokenizer, jobs: Sequence[ProcessedRequest]
    ) -> None:
        self.jobs = jobs
        self.completion_tokens = 0
        # These three have an entry for each job, filled in before its first delta is read.
        self.cached_tokens = [0] * len(jobs)
        self.prompt_logprobs: list[Sequence[Logprob]] = [()] * len(jobs)
        self.tickets: list[Ticket | None] = [None] * len(jobs)

        self._stream = stream
        self._places = {job.request.id: place for place, job in enumerate(jobs)}
        self._answers = [
            [ChoiceState(tokenizer, job, place) for _ in range(job.params.n)]
            for place, job in enumerate(jobs)
        ]
        self._unfinished = sum(job.params.n for job in jobs)
        # A prompt's scores come with its first choice, which the other choices may overtake.
        self._early: dict[int, list[Output]] = {
            place: []
            for place, job in enumerate(jobs)
            if not isinstance(job.request.goal, Export) and job.request.goal.prompt_logprobs
        }

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    async def read(self) -> list[Delta]:
        """All that is waiting: at least one delta, or none once every answer has finished."""
        deltas: list[Delta] = []
        while not deltas and not self.finished and (events := await self._stream.read()):
            for event in events:
                place = self._places[event.id]
                if isinstance(event, Exported):
                    deltas += self._take_export(place, event)
                else:
                    deltas += self._take_outputs(place, self._in_order(place, event))
        return deltas

    async def collect(self) -> list[Delta]:
        """Whole answers, by job and then by choice."""
        answers: dict[tuple[int, int], Delta] = {}
        while deltas := await self.read():
            for delta in deltas:
                if delta.first:
                    answers[delta.job, delta.choice] = delta
                else:
                    answers[delta.job, delta.choice].extend(delta)
        return [answers[key] for key in sorted(answers)]

    def close(self) -> None:
        self._stream.close()

    def _in_order(self, place: int, output: Output) -> list[Output]:
        if place not in self._early:
            return [output]
        if output.choice != 0:
            self._early[place].append(output)
            return []
        self.prompt_logprobs[place] = output.prompt_logprobs
        return [output, *self._early.pop(place)]

    def _take_outputs(self, place: int, outputs: list[Output]) -> list[Delta]:
        deltas = []
        for output in outputs:
            answer = self._answers[place][output.choice]
            if answer.finished:  # the engine ran on past a stop string
                continue
            if output.choice == 0 and output.position == 0:
                self.cached_tokens[place] = output.cached_tokens
            deltas.append(delta := answer.take(output))
            self.completion_tokens += len(delta.tokens)
            if answer.finished:
                self._unfinished -= 1
                if output.finish is None:
                    self._stream.stop(output.id, output.choice)
        return deltas

    def _take_export(self, place: int, exported: Exported) -> list[Delta]:
        if not exported.final:
            return []
        self.tickets[place] = exported.ticket
        self.cached_tokens[place] = exported.cached_tokens
        choices = range(self.jobs[place].params.n)
        self._unfinished -= len(choices)
        return [Delta(place, choice, first=True, finish="length") for choice in choices]
