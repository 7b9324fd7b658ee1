"""The requests that the checks are made of. Each has a cache salt that no other client has."""

import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from ekiden.errors import EkidenError
from ekiden.http_client import ApiClient, ReplyChoice, ServerReply, StatusError
from ekiden.protocol.status import BlockCounts, PoolStatus, RequestCounts
from ekiden.verify.results import BrokenError, CheckResult, LostError, check, retry_if_lost

T = TypeVar("T")

ANSWER_TOKENS = 12
MIN_PROMPT_TOKENS = 8
BUSY_WAITS_SECONDS = (0.25, 0.5, 1, 2, 4)
COMPLETIONS = "/v1/completions"

_WORDS = "In a relay, each runner carries the sash for one leg and hands it on"


class WorkerView(Struct):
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
    workers: list[WorkerView]


class ActivityEntry(Struct):
    id: str
    outcome: str | None
    route: str | None


class _Activity(Struct):
    requests: list[ActivityEntry]


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    tokens: Sequence[tuple[int, float]]  # each token, with its log probability
    cached_tokens: int = 0


class Probe:
    def __init__(
        self, api: ApiClient, prompt_tokens: int, tolerance: float, warn: Callable[[str], None]
    ) -> None:
        self.api = api
        self.tolerance = tolerance
        self.lease_seconds: float | None = None  # known once a ticket has been seen
        self.model = model = _retry_while_busy(api.first_model)
        try:
            self.workers_before = self.workers()
        except EkidenError as error:
            raise EkidenError(f"Only Ekiden can be verified, by its /status. {error}") from None
        # The server's own tokenizer says which ids are safe to send.
        reply = self._post(self.body(_WORDS, max_tokens=1))
        if not reply.choices or len(vocabulary := set(reply.choices[0].prompt_token_ids or ())) < 2:
            raise EkidenError(f"{api.url} does not honour return_token_ids.")
        length = min(prompt_tokens, (model.max_model_len or 2**24) - 2 * ANSWER_TOKENS)
        if length < MIN_PROMPT_TOKENS:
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
        reply = _raise_if_lost(lambda: self._post(self.body(prompt, **fields)))
        details = reply.usage.prompt_tokens_details if reply.usage else None
        cached = (details.cached_tokens or 0) if details else 0
        return Answer(reply.id or "", _tokens_of((reply.choices or [])[:1]), cached)

    def ask_streamed(self, prompt: Sequence[int]) -> Answer:
        def read() -> Answer:
            with self.api.stream(COMPLETIONS, self.body(prompt, stream=True)) as chunks:
                return Answer(
                    "", _tokens_of([choice for each in chunks for choice in each.choices or ()])
                )

        return _raise_if_lost(lambda: _retry_while_busy(read))

    def reference(self, prompt: Sequence[int]) -> Answer:
        """With prompt logprobs there is no hand-off or cache hit, so one worker does it all."""
        return self.ask(prompt, echo=True)

    def export(self, salt: str) -> dict[str, Any]:
        """The `kv_transfer_params` with a ticket for `prompt`. Presenting it ends the lease."""
        exporting = {"do_remote_decode": True}
        reply = self._post(self.body(self.prompt, cache_salt=salt, kv_transfer_params=exporting))
        parameters = reply.kv_transfer_params or {}
        match parameters.get("tickets"):
            case [{"lease_ms": int(milliseconds)}]:
                self.lease_seconds = milliseconds / 1000
                return parameters
        raise EkidenError("The prefill worker gave no ticket, as when leases fill its KV cache.")

    def check(self, subject: str, test: Callable[[], str | None]) -> CheckResult:
        """Run a test that is also broken if its requests repeatedly go unanswered."""
        return check(subject, lambda: retry_if_lost(test, lambda: self.reference(self.prompt)))

    def compare(self, answer: Answer, expected: Answer) -> None:
        if len(answer.tokens) != len(expected.tokens):
            raise BrokenError(f"It has {len(answer.tokens)} tokens, not {len(expected.tokens)}.")
        for position, (got, wanted) in enumerate(
            zip(answer.tokens, expected.tokens, strict=True), 1
        ):
            close = abs(got[1] - wanted[1]) <= self.tolerance
            if close and got[0] != wanted[0] and self.tolerance:
                return  # a near tie, after which the two answers have nothing in common
            if not close or got[0] != wanted[0]:
                raise BrokenError(
                    f"Token {position} is {got[0]} with log probability {got[1]}, "
                    f"not {wanted[0]} with {wanted[1]}."
                )

    def workers(self) -> list[WorkerView]:
        return self.api.read("/status", _Status).workers

    def find_activity(self, reply_id: str) -> ActivityEntry | None:
        """One of our requests on the status page, unless others have pushed it off."""
        requests = self.api.read("/activity", _Activity).requests
        return next((request for request in requests if reply_id.endswith(request.id)), None)

    def _post(self, body: object) -> ServerReply:
        return _retry_while_busy(lambda: self.api.read(COMPLETIONS, ServerReply, body))


def new_salt() -> str:
    return f"verify-{secrets.token_hex(16)}"


def _tokens_of(choices: Sequence[ReplyChoice]) -> list[tuple[int, float]]:
    tokens: list[tuple[int, float]] = []
    for choice in choices:
        token_ids = choice.token_ids or []
        logprobs = (choice.logprobs.token_logprobs or []) if choice.logprobs else []
        own = logprobs[max(len(logprobs) - len(token_ids), 0) :]  # any before are the prompt's
        known = [logprob for logprob in own if logprob is not None]
        if len(known) != len(token_ids):
            raise EkidenError("The server left out log probabilities.")
        tokens += zip(token_ids, known, strict=True)
    if not tokens:
        raise EkidenError("The server gave no tokens.")
    return tokens


def _raise_if_lost(request: Callable[[], T]) -> T:
    try:
        return request()
    except EkidenError as error:
        if isinstance(error, StatusError) and error.status < 500:
            raise
        raise LostError(str(error)) from None


def _retry_while_busy(request: Callable[[], T]) -> T:
    for seconds in BUSY_WAITS_SECONDS:
        try:
            return request()
        except StatusError as error:
            if error.status not in (429, 503):
                raise
        time.sleep(seconds)
    return request()
