"""Sends a streamed request, and records when each chunk arrives."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import astuple

from ekiden.errors import EkidenError

if TYPE_CHECKING:
    from ekiden.http_client import ServerReply


@dataclass(slots=True)
class Timing:
    """One request. Counts come from the usage, as a chunk may hold any number of tokens."""

    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of each chunk
    first_chunk_tokens: int = 1  # assumed, unless the server reports usage as it goes
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def tokens_per_second(self) -> float:
        """After the first chunk."""
        if len(self.arrivals) < 2:
            raise EkidenError("The answer came in one chunk, so its speed cannot be measured.")
        later_tokens = self.completion_tokens - self.first_chunk_tokens
        return later_tokens / (self.arrivals[-1] - self.arrivals[0])


class BenchClient:
    def __init__(self, url: str, api_key: str | None, model: str | None, vocab_size: int) -> None:
        # Late, as `ekiden --help` imports this module and httpx is slow to import.
        from ekiden.bench.transport import LightTransport
        from ekiden.http_client import ApiClient

        self.url = url
        self.vocab_size = vocab_size
        self._transport = LightTransport()
        self._api = ApiClient(url, api_key, transport=self._transport)
        self._token_ids = range(min(1000, vocab_size // 4), vocab_size)  # low ids are often special
        self.model = model or self._api.first_model().id

    def context_tokens(self) -> int | None:
        """The model's context, if the server lists it."""
        try:
            card = self._api.first_model()
        except EkidenError:
            return None
        return card.max_model_len if card.id == self.model else None

    def hang_up(self) -> None:
        """Fail every open request, so that the server stops working on it."""
        self._transport.hang_up()

    def complete(self, tokens_in: int, tokens_out: int, timing: Timing | None = None) -> Timing:
        """Send fresh random token ids, so that no cache helps. `timing` is filled in as it runs."""
        prompt = random.choices(self._token_ids, k=tokens_in)
        return self.complete_prompt(prompt, tokens_out, timing)

    def complete_prompt(
        self, prompt: Sequence[int], tokens_out: int, timing: Timing | None = None
    ) -> Timing:
        """Fails unless the server reads the whole prompt and writes exactly `tokens_out`."""
        tokens_in = len(prompt)
        timing = self.send({"prompt": prompt, "max_tokens": tokens_out, "ignore_eos": True}, timing)
        if timing.completion_tokens != tokens_out or timing.prompt_tokens < tokens_in:
            raise EkidenError(
                f"{self.url} read {timing.prompt_tokens} tokens and wrote "
                f"{timing.completion_tokens}, not {tokens_in} and {tokens_out}. "
                "It needs a long enough context, and must honour ignore_eos."
            )
        return timing

    def send(self, fields: Mapping[str, object], timing: Timing | None = None) -> Timing:
        """Time one request, greedy unless it says otherwise. With `messages`, it is a chat."""
        body = {
            "model": self.model,
            "temperature": 0,
            **fields,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        timing = timing or Timing()
        timing.sent = time.perf_counter()
        with self._api.stream(path, body) as chunks:
            for chunk in chunks:
                _record(timing, time.perf_counter(), chunk)
        if not timing.arrivals or not timing.prompt_tokens:
            raise EkidenError(f"{self.url} did not stream an answer that ends with its usage.")
        return timing


def _record(timing: Timing, now: float, chunk: "ServerReply") -> None:
    counted = chunk.usage.completion_tokens if chunk.usage else 0
    if chunk.choices:
        choice = chunk.choices[0]
        has_output = choice.text or (choice.delta and any(astuple(choice.delta)))
        # A chunk with no text counts if it reports new tokens, or ends the answer: a token
        # may be part of a character, which servers withhold.
        if has_output or counted > timing.completion_tokens or choice.finish_reason:
            if not timing.arrivals:
                timing.first_chunk_tokens = counted or 1
            timing.arrivals.append(now)
    if chunk.usage is not None:
        timing.prompt_tokens, timing.completion_tokens = chunk.usage.prompt_tokens, counted
