"""Writes answers in OpenAI's two formats, whole or as chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ekiden.api.openai.request_parsing import Order
from ekiden.frontend.async_llm import AsyncLLM
from ekiden.frontend.detokenizer import locate_tokens
from ekiden.frontend.output_processor import Delta, OutputProcessor
from ekiden.frontend.tool_parser import CallPart
from ekiden.protocol.requests import Logprob

Json = dict[str, Any]

# A reply with more tokens and alternatives is written on a thread, so that other streams flow on.
_INLINE_ENTRIES = 4096
_LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is what OpenAI sends


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, frontend: AsyncLLM, order: Order, generation: OutputProcessor) -> None:
        self._tokenizer = frontend.tokenizer
        self._order = order
        self._generation = generation
        self._params = order.jobs[0].params  # the same for every prompt
        self._prompt_tokens = sum(len(job.request.prompt) for job in order.jobs)
        self._streamed_tokens = 0
        self._head = {
            "id": f"{self.id_prefix}-{order.jobs[0].request.id}",  # as on the status page
            "object": self.chunk_object if order.stream else self.whole_object,
            "created": int(time.time()),
            "model": frontend.model,
        }

    def is_large(self, deltas: Sequence[Delta]) -> bool:
        tokens = sum(len(delta.tokens) for delta in deltas)
        if self._order.echo:
            jobs = self._order.jobs
            tokens += sum(len(jobs[delta.job].request.prompt) for delta in deltas if delta.first)
        return tokens * ((self._params.logprobs or 0) + 1) > _INLINE_ENTRIES

    def summary(self, answers: Sequence[Delta]) -> Json:
        """A whole reply or, with no answers, the chunk that ends a stream with its usage."""
        usage = self._usage(self._generation.completion_tokens)
        return self._body(answers) | {"usage": usage}

    def chunks(self, delta: Delta) -> list[Json]:
        self._streamed_tokens += len(delta.tokens)
        chunk = self._body([delta])
        if self._order.continuous_usage:
            chunk["usage"] = self._usage(self._streamed_tokens)
        elif self._order.include_usage:
            chunk["usage"] = None
        return [chunk]

    def _body(self, deltas: Sequence[Delta]) -> Json:
        return {**self._head, "choices": [self._choice(delta) for delta in deltas]}

    def _choice(self, delta: Delta) -> Json:
        choice = {
            "index": delta.job * self._params.n + delta.choice,
            **self._content(delta),
            "finish_reason": "tool_calls" if delta.called else delta.finish,
        }
        if delta.finish is not None:
            choice["stop_reason"] = delta.stop_reason
        if self._order.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _usage(self, completion_tokens: int) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._generation.cached_tokens)},
        }

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """The fields of a choice that differ between the formats."""


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, frontend: AsyncLLM, order: Order, generation: OutputProcessor) -> None:
        super().__init__(frontend, order, generation)
        self._echoes: dict[int, str] = {}
        self._echoed_scores: dict[int, Json] = {}

    def _content(self, delta: Delta) -> Json:
        echo = self._echo(delta.job) if self._order.echo else ""
        content: Json = {
            "text": echo + delta.text if delta.first else delta.text,
            "logprobs": None if self._params.logprobs is None else self._logprobs(delta, echo),
        }
        if self._order.return_token_ids and delta.first:
            content["prompt_token_ids"] = self._order.jobs[delta.job].request.prompt
        return content

    def _echo(self, place: int) -> str:
        if place not in self._echoes:
            job = self._order.jobs[place]
            skip = self._params.skip_special_tokens
            self._echoes[place] = job.text or self._tokenizer.decode(job.request.prompt, skip)
        return self._echoes[place]

    def _logprobs(self, delta: Delta, echo: str) -> Json:
        offsets = [len(echo) + offset for offset in delta.offsets]
        own = self._columns(delta.tokens, delta.logprobs, offsets)
        if not (self._order.echo and delta.first):
            return own
        if delta.job not in self._echoed_scores:
            prompt = self._order.jobs[delta.job].request.prompt
            known = self._generation.prompt_logprobs[delta.job]
            # Nothing predicts the first token, and an export scores none.
            scores = [*[None] * (len(prompt) - len(known)), *known]
            offsets = locate_tokens(self._tokenizer, prompt, echo)
            self._echoed_scores[delta.job] = self._columns(prompt, scores, offsets)
        return {name: column + own[name] for name, column in self._echoed_scores[delta.job].items()}

    def _columns(
        self, tokens: Sequence[int], scores: Sequence[Logprob | None], offsets: list[int]
    ) -> Json:
        return {
            "tokens": [self._tokenizer.label(token) for token in tokens],
            "token_logprobs": [score and _finite(score.value) for score in scores],
            "top_logprobs": [
                score and self._alternatives(token, score)
                for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _alternatives(self, chosen: int, score: Logprob) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token, value in (*score.top, (chosen, score.value)):
            alternatives.setdefault(self._tokenizer.label(token), _finite(value))
        return alternatives


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def chunks(self, delta: Delta) -> list[Json]:
        if not delta.first:
            return super().chunks(delta)
        # The role comes alone: the `openai` client counts a first chunk's log probabilities twice.
        role, rest = Delta(delta.job, delta.choice, first=True), replace(delta, first=False)
        return super().chunks(role) + super().chunks(rest)

    def _body(self, deltas: Sequence[Delta]) -> Json:
        body = super()._body(deltas)
        if self._order.return_token_ids and deltas and deltas[0].first:
            body["prompt_token_ids"] = self._order.jobs[0].request.prompt
        return body

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant"} if delta.first else {}
        message["content"] = delta.text or (None if delta.calls else "")
        if delta.reasoning:  # clients look for it under one name or the other
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._call(part) for part in delta.calls]
        return {
            "delta" if self._order.stream else "message": message,
            "logprobs": None if self._params.logprobs is None else self._logprobs(delta),
        }

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._order.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return call | {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "content": [
                self._entry(token, score.value)
                | {"top_logprobs": [self._entry(*alternative) for alternative in score.top]}
                for token, score in zip(delta.tokens, delta.logprobs, strict=True)
            ]
        }

    def _entry(self, token: int, value: float) -> Json:
        return {
            "token": self._tokenizer.label(token),
            "logprob": _finite(value),
            "bytes": list(self._tokenizer.piece(token)),
        }


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
