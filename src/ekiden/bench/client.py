"""A light client that times streamed completions. It often shares its cores with the server."""

import http.client
import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from ekiden.errors import EkidenError

_SILENCE_SECONDS = 600
_MAX_READ_BYTES = 2**20


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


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
            raise EkidenError("The answer came in one chunk, so its pace cannot be measured.")
        later_tokens = self.completion_tokens - self.first_chunk_tokens
        return later_tokens / (self.arrivals[-1] - self.arrivals[0])


class Client:
    """Each request has a new connection, since some servers reset those that are kept alive."""

    def __init__(self, url: str, api_key: str | None, model: str | None, vocab_size: int) -> None:
        self.url = url
        try:
            parts = urlsplit(url)
            self._address = (parts.hostname or "", parts.port)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise EkidenError(f"{url!r} is not a URL. Write it like http://127.0.0.1:8000.")
        self._secure = parts.scheme == "https"
        self._root = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise EkidenError("The API key has characters that a header cannot carry.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._token_ids = range(min(1000, vocab_size // 4), vocab_size)  # low ids are often special
        self.model = model or self._first_model()

    def complete(self, tokens_in: int, tokens_out: int, timing: Timing | None = None) -> Timing:
        """Send fresh random token ids, so that no cache helps. `timing` is filled in as it runs."""
        body = {
            "model": self.model,
            "prompt": random.choices(self._token_ids, k=tokens_in),
            "max_tokens": tokens_out,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        timing = timing or Timing()
        timing.sent = time.perf_counter()
        with self._request("POST", "/completions", msgspec.json.encode(body)) as response:
            while line := response.readline(_MAX_READ_BYTES):
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    self._record(timing, time.perf_counter(), _decode_chunk(data))
        if not timing.arrivals or not timing.prompt_tokens:
            raise EkidenError(f"{self.url} did not stream an answer that ends with its usage.")
        if timing.completion_tokens != tokens_out or timing.prompt_tokens < tokens_in:
            raise EkidenError(
                f"{self.url} read {timing.prompt_tokens} tokens and wrote "
                f"{timing.completion_tokens}, not {tokens_in} and {tokens_out}. "
                "It needs a long enough context, and must honour ignore_eos."
            )
        return timing

    def _record(self, timing: Timing, now: float, chunk: _Chunk) -> None:
        if chunk.error is not None:
            raise EkidenError(f"{self.url} failed in mid-answer: {ascii(chunk.error)[:300]}")
        counted = chunk.usage.completion_tokens if chunk.usage else 0
        if chunk.choices:
            choice = chunk.choices[0]
            # A chunk with no text counts if it reports new tokens, or ends the answer: a token
            # may be part of a character, which servers withhold.
            if choice.text or counted > timing.completion_tokens or choice.finish_reason:
                if not timing.arrivals:
                    timing.first_chunk_tokens = counted or 1
                timing.arrivals.append(now)
        if chunk.usage is not None:
            timing.prompt_tokens, timing.completion_tokens = chunk.usage.prompt_tokens, counted

    def _first_model(self) -> str:
        with self._request("GET", "/models") as response:
            models = msgspec.json.decode(response.read(_MAX_READ_BYTES), type=_Models).data
        if not models:
            raise EkidenError(f"{self.url} lists no model. Name one with --model.")
        return models[0].id

    @contextmanager
    def _request(
        self, method: str, path: str, body: bytes | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        host, port = self._address
        try:
            with closing(kind(host, port or kind.default_port, timeout=_SILENCE_SECONDS)) as link:
                link.request(method, self._root + path, body, self._headers)
                with link.getresponse() as response:
                    if response.status != 200:
                        reason = _error_message(response.read(_MAX_READ_BYTES))
                        raise EkidenError(f"{self.url} answered {response.status}: {reason}")
                    yield response
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise EkidenError(f"No answer from {self.url} ({error!r}). Is it running?") from None
        except msgspec.DecodeError as error:
            raise EkidenError(f"{self.url} does not speak OpenAI's API: {error}.") from None


def _error_message(body: bytes) -> str:
    try:
        text = str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return "".join(letter if letter.isprintable() else " " for letter in text[:300])
