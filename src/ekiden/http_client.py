"""The OpenAI API client of `chat`, `verify` and `bench`. Every failure is a one-line error."""

import http.client
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx
import msgspec
from msgspec import Struct

from ekiden.errors import EkidenError
from ekiden.terminal import printable

T = TypeVar("T")

TIMEOUT_SECONDS = 600  # of silence
MAX_LINE_BYTES = 2**20
MAX_REPLY_BYTES = 64 * 2**20

_BAD_KEY = "The API key is missing or wrong. Set EKIDEN_API_KEY, or give --api-key."


class StatusError(EkidenError):
    """The server answered with another status than 200."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ModelCard(Struct):
    id: str
    max_model_len: int | None = None


class _ModelList(Struct):
    data: list[ModelCard]


class ReplyDelta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: object = None


class ReplyLogprobs(Struct):
    token_logprobs: list[float | None] | None = None


class ReplyChoice(Struct):
    text: str | None = None
    delta: ReplyDelta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    logprobs: ReplyLogprobs | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class ReplyUsage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class ServerReply(Struct):
    """A completion, or a chunk of a completion or a chat. Servers omit or null any field."""

    id: str | None = None
    choices: list[ReplyChoice] | None = None
    usage: ReplyUsage | None = None
    kv_transfer_params: dict[str, Any] | None = None
    error: object = None


_decode_chunk = msgspec.json.Decoder(ServerReply).decode


class ApiClient:
    """Each request has a new connection, since some servers reset those that are kept alive."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout_seconds: float = TIMEOUT_SECONDS,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self.url = url
        self._timeout_seconds = timeout_seconds
        root = _parse_root(url)
        headers = {
            "Content-Type": "application/json",
            "Connection": "close",
            "Accept-Encoding": "identity",
        }
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise EkidenError("The API key has characters that a header cannot carry.")
            headers["Authorization"] = f"Bearer {api_key}".strip()
        self._http = httpx.Client(
            base_url=root,
            headers=headers,
            timeout=timeout_seconds,
            transport=transport,
            trust_env=False,
            verify=root.scheme == "https" and ssl.create_default_context(),  # the system's CAs
        )

    def first_model(self) -> ModelCard:
        models = self.read("/v1/models", _ModelList).data
        if not models:
            raise EkidenError(f"{self.url} lists no model. Name one with --model.")
        return models[0]

    def read(self, path: str, reply_type: type[T], body: object = None) -> T:
        with self._request(path, body) as response:
            return msgspec.json.decode(_read_body(response, MAX_REPLY_BYTES), type=reply_type)

    @contextmanager
    def stream(self, path: str, body: object) -> Iterator[Iterator[ServerReply]]:
        """The chunks of a streamed reply. Leaving the block hangs up."""
        with self._request(path, body) as response:
            yield self._chunks(response)

    def _chunks(self, response: httpx.Response) -> Iterator[ServerReply]:
        for line in self._lines(response):
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                chunk = _decode_chunk(data)
                if chunk.error is not None:
                    raise EkidenError(f"{self.url} failed in mid-answer: {_error_message(data)}")
                yield chunk

    def _lines(self, response: httpx.Response) -> Iterator[bytes]:
        """Not `iter_lines`, which has no limit, and also splits at U+2028 inside a JSON string."""
        rest = b""
        for data in response.iter_raw():
            *lines, rest = (rest + data).split(b"\n")
            yield from lines
            if len(rest) > MAX_LINE_BYTES:
                raise EkidenError(f"{self.url} sent a line of over {MAX_LINE_BYTES:,} bytes.")
        yield rest

    @contextmanager
    def _request(self, path: str, body: object) -> Iterator[httpx.Response]:
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            with self._http.stream(method, path, content=content) as response:
                if (status := response.status_code) != 200:
                    reason = _error_message(_read_body(response, MAX_LINE_BYTES))
                    if status == 401:
                        reason = _BAD_KEY
                    raise StatusError(f"{self.url} answered {status}: {reason}", status)
                yield response
        except (httpx.TimeoutException, TimeoutError):
            raise EkidenError(f"{self.url} was silent for {self._timeout_seconds:g} s.") from None
        except (httpx.HTTPError, http.client.HTTPException, OSError, UnicodeError) as error:
            cause = printable(re.sub(r"^\[Errno -?\d+\] ", "", str(error)).strip() or repr(error))
            raise EkidenError(f"No answer from {self.url} ({cause}). Is it running?") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise EkidenError(
                f"{self.url} does not speak OpenAI's API: {printable(str(error))}."
            ) from None


def _parse_root(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        # httpx percent-encodes what cannot be in a host name, where it could refuse it.
        has_host = re.fullmatch(r"[^%]+|.*:.*", url.host)
        valid = url.scheme in ("http", "https") and has_host and 0 <= (url.port or 0) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        valid = False
    if not valid:
        raise EkidenError(f"{text!r} is not a URL. Write it like http://127.0.0.1:8000.")
    root = url.raw_path.partition(b"?")[0].rstrip(b"/").removesuffix(b"/v1")
    return url.copy_with(raw_path=root + b"/", userinfo=b"", fragment=None)


def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    body = bytearray()
    for data in response.iter_raw():
        body += data
        if len(body) >= max_bytes:
            break
    return bytes(body[:max_bytes])


def _error_message(body: bytes) -> str:
    try:
        text = str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return "".join(letter if letter.isprintable() else " " for letter in text[:300])
