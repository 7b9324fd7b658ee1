"""A server as `chat`, `verify` and `bench` see it: HTTP alone, with every failure as one line."""

import http.client
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from ekiden.errors import EkidenError

T = TypeVar("T")

SILENCE_SECONDS = 600
MAX_LINE_BYTES = 2**20
MAX_REPLY_BYTES = 64 * 2**20

# Controls but tab and line feed, the marks that reorder text, and halves of characters.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class RefusedError(EkidenError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Model(Struct):
    id: str
    max_model_len: int | None = None


class _Models(Struct):
    data: list[Model]


class Endpoint:
    """Each request has a new connection, since some servers reset those that are kept alive."""

    def __init__(
        self, url: str, api_key: str | None, silence_seconds: float = SILENCE_SECONDS
    ) -> None:
        self.url = url
        self._silence_seconds = silence_seconds
        try:
            parts = urlsplit(url)
            self._address = (parts.hostname or "", parts.port)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise EkidenError(f"{url!r} is not a URL. Write it like http://127.0.0.1:8000.")
        self._secure = parts.scheme == "https"
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise EkidenError("The API key has characters that a header cannot carry.")
            self._headers["Authorization"] = f"Bearer {api_key}"

    def first_model(self) -> Model:
        models = self.read("/v1/models", _Models).data
        if not models:
            raise EkidenError(f"{self.url} lists no model. Name one with --model.")
        return models[0]

    def read(self, path: str, shape: type[T], body: object = None) -> T:
        with self._open(path, body) as response:
            return msgspec.json.decode(response.read(MAX_REPLY_BYTES), type=shape)

    @contextmanager
    def stream(self, path: str, shape: type[T], body: object) -> Iterator[Iterator[T]]:
        """The chunks of a streamed reply. Leaving the block hangs up."""
        with self._open(path, body) as response:
            yield self._chunks(response, shape)

    def _chunks(self, response: http.client.HTTPResponse, shape: type[T]) -> Iterator[T]:
        decode = msgspec.json.Decoder(shape).decode
        while line := response.readline(MAX_LINE_BYTES):
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                chunk = decode(data)
                if getattr(chunk, "error", None) is not None:
                    raise EkidenError(f"{self.url} failed in mid-answer: {_error_message(data)}")
                yield chunk

    @contextmanager
    def _open(self, path: str, body: object) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        (host, port), patience = self._address, self._silence_seconds
        try:
            with closing(kind(host, port or kind.default_port, timeout=patience)) as link:
                link.request(method, self._root + path, content, self._headers)
                with link.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(response)
                    yield response
        except TimeoutError:
            raise EkidenError(f"{self.url} was silent for {patience:g} s.") from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or repr(error)
            raise EkidenError(f"No answer from {self.url} ({cause}). Is it running?") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise EkidenError(
                f"{self.url} does not speak OpenAI's API: {printable(str(error))}."
            ) from None

    def _refusal(self, response: http.client.HTTPResponse) -> RefusedError:
        reason = _error_message(response.read(MAX_LINE_BYTES))
        if response.status == 401:
            reason = "The API key is missing or wrong. Set EKIDEN_API_KEY, or give --api-key."
        return RefusedError(f"{self.url} answered {response.status}: {reason}", response.status)


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey. It goes by character, so chunks cannot hide one."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def _error_message(body: bytes) -> str:
    try:
        text = str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return "".join(letter if letter.isprintable() else " " for letter in text[:300])
