"""The requests that the checks are made of. Each has a cache salt that no other client has."""

import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from ekiden.errors import EkidenError
from ekiden.http_client import Endpoint, RefusedError
from ekiden.protocol.status import BlockCounts, PoolStatus, RequestCounts
from ekiden.verify.findings import BrokenError, Finding, LostError, check, twice_if_lost

T = TypeVar("T")

ANSWER_TOKENS = 12
LEAST_PROMPT_TOKENS = 8
BUSY_WAITS_SECONDS = (0.25, 0.5, 1, 2, 4)
COMPLETIONS = "/v1/completions"

_WORDS = "In a relay, each runner carries the sash for one leg and hands it on"


class _Logprobs(Struct):
    token_logprobs: list[float | None]


class _Choice(Struct):
    token_ids: list[int]
    prompt_token_ids: list[int] = []
    logprobs: _Logprobs | None = None


class _Details(Struct):
    cached_tokens: int = 0


class _Usage(Struct):
    prompt_tokens_details: _Details


class Reply(Struct):
    id: str = ""
    choices: list[_Choice] = []
    usage: _Usage | None = None
    kv_transfer_params: dict[str, Any] | None = None
    error: object = None


class Worker(Struct):
    id: str
    pid: int | None
    healthy: bool
    requests: RequestCounts
    blocks: BlockCounts
    leases: int
    pools: list[PoolStatus] = []
    leases_ended: dict[str, int] = {}
    quarantined_blocks: int = 0


class _Status(Struct):
    workers: list[Worker]


class Listed(Struct):
    id: str
    outcome: str | None
    route: str | None


class _Activity(Struct):
    requests: list[Listed]


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    steps: Sequence[tuple[int, float]]  # each token, with its log probability
    cached_tokens: int = 0


class Probe:
    def __init__(
        self, endpoint: Endpoint, prompt_tokens: int, tolerance: float, warn: Callable[[str], None]
    ) -> None:
        self.endpoint = endpoint
        self.tolerance = tolerance
        self.lease_seconds: float | None = None  # known once a ticket has been seen
        self.model = model = _patiently(endpoint.first_model)
        try:
            self.workers_before = self.workers()
        except EkidenError as error:
            raise EkidenError(f"Only Ekiden can be verified, by its /status. {error}") from None
        # The server's own tokenizer says which ids are safe to send.
        reply = self._post(self.body(_WORDS, max_tokens=1))
        if not reply.choices or len(vocabulary := set(reply.choices[0].prompt_token_ids)) < 2:
            raise EkidenError(f"{endpoint.url} does not honour return_token_ids.")
        length = min(prompt_tokens, (model.max_model_len or 2**24) - 2 * ANSWER_TOKENS)
        if length < LEAST_PROMPT_TOKENS:
            raise EkidenError(f"A context of {model.max_model_len} tokens is too short to verify.")
        if length < prompt_tokens:
            warn(f"Prompts have {length} tokens, to fit the model's context.")
        self.prompt, self.other_prompt = (random.choices([*vocabulary], k=length) for _ in "ab")

    def body(self, prompt: Sequence[int] | str, **fields: object) -> dict[str, object]:
        return {
            "model": self.model.id,
            "prompt": prompt,
            "max_tokens": ANSWER_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": new_salt(),
            **fields,
        }

    def ask(self, prompt: Sequence[int], **fields: object) -> Answer:
        reply = _answered(lambda: self._post(self.body(prompt, **fields)))
        cached = reply.usage.prompt_tokens_details.cached_tokens if reply.usage else 0
        return Answer(reply.id, _steps(reply.choices[:1]), cached)

    def ask_streamed(self, prompt: Sequence[int]) -> Answer:
        def read() -> Answer:
            with self.endpoint.stream(COMPLETIONS, Reply, self.body(prompt, stream=True)) as chunks:
                return Answer("", _steps([choice for each in chunks for choice in each.choices]))

        return _answered(lambda: _patiently(read))

    def reference(self, prompt: Sequence[int]) -> Answer:
        """A prompt that is scored is neither handed off nor cached, so one worker computes it."""
        return self.ask(prompt, echo=True)

    def export(self, salt: str) -> dict[str, Any]:
        """The `kv_transfer_params` with a ticket for `prompt`. Its release is now ours to bring."""
        exporting = {"do_remote_decode": True}
        reply = self._post(self.body(self.prompt, cache_salt=salt, kv_transfer_params=exporting))
        parameters = reply.kv_transfer_params or {}
        match parameters.get("tickets"):
            case [{"lease_ms": int(milliseconds)}]:
                self.lease_seconds = milliseconds / 1000
                return parameters
        raise EkidenError("The prefiller gave no ticket, as when leases fill its cache.")

    def check(self, subject: str, test: Callable[[], str | None]) -> Finding:
        """For a test whose requests must be answered, and not only answered rightly."""
        return check(subject, lambda: twice_if_lost(test, lambda: self.reference(self.prompt)))

    def compare(self, answer: Answer, expected: Answer) -> None:
        if len(answer.steps) != len(expected.steps):
            raise BrokenError(f"It has {len(answer.steps)} tokens, not {len(expected.steps)}.")
        for place, (got, right) in enumerate(zip(answer.steps, expected.steps, strict=True), 1):
            close = abs(got[1] - right[1]) <= self.tolerance
            if close and got[0] != right[0] and self.tolerance:
                return  # a near tie, after which the two answers have nothing in common
            if not close or got[0] != right[0]:
                raise BrokenError(
                    f"Token {place} is {got[0]} with log probability {got[1]}, "
                    f"not {right[0]} with {right[1]}."
                )

    def workers(self) -> list[Worker]:
        return self.endpoint.read("/status", _Status).workers

    def listed(self, reply_id: str) -> Listed | None:
        """One of our requests on the status page, unless others have pushed it off."""
        requests = self.endpoint.read("/activity", _Activity).requests
        return next((request for request in requests if reply_id.endswith(request.id)), None)

    def _post(self, body: object) -> Reply:
        return _patiently(lambda: self.endpoint.read(COMPLETIONS, Reply, body))


def new_salt() -> str:
    return f"verify-{secrets.token_hex(16)}"


def _steps(choices: Sequence[_Choice]) -> list[tuple[int, float]]:
    steps: list[tuple[int, float]] = []
    for choice in choices:
        scores = choice.logprobs.token_logprobs if choice.logprobs else []
        own = scores[max(len(scores) - len(choice.token_ids), 0) :]  # those before are an echo's
        known = [score for score in own if score is not None]
        if len(known) != len(choice.token_ids):
            raise EkidenError("The server left out log probabilities.")
        steps += zip(choice.token_ids, known, strict=True)
    if not steps:
        raise EkidenError("The server gave no tokens.")
    return steps


def _answered(request: Callable[[], T]) -> T:
    try:
        return request()
    except EkidenError as error:
        if isinstance(error, RefusedError) and error.status < 500:
            raise
        raise LostError(str(error)) from None


def _patiently(request: Callable[[], T]) -> T:
    for seconds in BUSY_WAITS_SECONDS:
        try:
            return request()
        except RefusedError as error:
            if error.status not in (429, 503):
                raise
        time.sleep(seconds)
    return request()
