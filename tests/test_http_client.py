"""The API client, on httpx's own transport and on the one that `bench` uses."""

import json
from contextlib import contextmanager

import pytest

from ekiden.bench.transport import LightTransport
from ekiden.errors import EkidenError
from ekiden.http_client import MAX_LINE_BYTES, ApiClient
from tests.support.mocks import HANG, BaseHandler, chat_server, serving


@pytest.fixture(params=["httpx", "light"])
def connect(request):
    transport = LightTransport() if request.param == "light" else None
    return lambda url, **keywords: ApiClient(url, "k", transport=transport, **keywords)


@contextmanager
def sending(content):
    """A server that answers with these bytes. Yields (url, the paths and keys that it saw)."""
    seen = []

    class Handler(BaseHandler):
        def do_POST(self):
            self.read_json()
            seen.append((self.path, self.headers["Authorization"]))
            self.reply(200, content)

    with serving(Handler) as url:
        yield url, seen


def texts(client):
    with client.stream("/v1/completions", {}) as chunks:
        return [choice.text for chunk in chunks for choice in chunk.choices or ()]


def test_events_end_only_at_line_feeds_and_the_end_of_the_body(connect):
    sent = ["a\u2028b\x85", "x" * 200_000, "last"]
    lines = [json.dumps({"choices": [{"text": text}]}, ensure_ascii=False) for text in sent]
    with sending("\r\n\r\n".join(f"data: {line}" for line in lines).encode()) as (url, _):
        assert texts(connect(url)) == sent


@pytest.mark.parametrize("suffix", ["/proxy", "/proxy/", "/proxy/v1/", "/proxy/v1?a=b#c"])
def test_a_urls_path_is_kept_and_its_password_does_not_replace_the_key(connect, suffix):
    with sending(b"") as (url, seen):
        texts(connect(url.replace("//", "//user:password@") + suffix))
    assert seen == [("/proxy/v1/completions", "Bearer k")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'data: {"error": {"message": "Out of memory."}}\n', "mid-answer: Out of memory."),
        (b"data: <html>\n", "does not speak OpenAI's API"),
        (b"x" * (MAX_LINE_BYTES + 1), "a line of over"),
    ],
    ids=["error event", "not JSON", "endless line"],
)
def test_a_broken_stream_names_its_cause(connect, content, message):
    with sending(content) as (url, _), pytest.raises(EkidenError, match=message):
        texts(connect(url))


def test_a_silent_server_times_out(connect):
    with chat_server([HANG]) as (url, _), pytest.raises(EkidenError, match="was silent for"):
        texts(connect(url, timeout_seconds=0.05))


@pytest.mark.parametrize("url", ["", "localhost:8000", "http://", "http://[a", "http://a:70000"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(EkidenError, match="is not a URL"):
        ApiClient(url, None)
