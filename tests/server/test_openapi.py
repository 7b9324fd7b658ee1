"""The description, CORS and the limits on connections, on a tiny model."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import jsonschema
import pytest

from tests.support import tiny_models
from tests.support.dialects import CLOCK
from tests.support.servers import Server, wait_for

ORIGIN, CONNECTIONS = "https://app.example", 8


@pytest.fixture(scope="module")
def small():
    flags = ("--allowed-origins", f'["{ORIGIN}/"]', "--max-connections", CONNECTIONS)
    sizes = ("--kv-cache-memory-bytes", "16M", "--max-model-len", 320, "--threads", 1)
    with Server(*flags, *sizes, model=tiny_models.cached("llama"), api_key="sk-test") as server:
        yield server
        assert "Traceback" not in server.output, server.output


def connect(server, sent=b""):
    url = httpx.URL(server.url)
    connection = socket.create_connection((url.host, url.port), timeout=30)
    connection.sendall(sent)
    return connection


def read_to_end(connection):
    received = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(4096):
            received += more
    return received


@pytest.fixture(scope="module", autouse=True)
def stalled(small):
    """Opened first, so that their deadline runs out while other tests work."""
    half, whole = b"GET /health HTTP/1.1\r\n", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
    with connect(small) as silent, connect(small, half) as slow, connect(small, whole) as reused:
        assert reused.recv(4096).startswith(b"HTTP/1.1 200")
        reused.sendall(half)
        yield silent, slow, reused


def test_schemathesis_finds_no_server_error_and_no_undescribed_reply(small, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{small.url}/openapi.json"]
    command += [
        "-H",
        "Authorization: Bearer sk-test",
        "--checks",
        checks + "response_schema_conformance",
    ]
    command += ["--phases", "examples,fuzzing", "--max-examples", "10", "--seed", "0"]
    command += ["--suppress-health-check", "all"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("stream", [False, True])
def test_rich_requests_and_replies_fit_the_description(small, stream):
    components = small.http.get("/openapi.json").json()["components"]

    def check(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
    chat |= {"tools": [CLOCK], "tool_choice": "required", "max_tokens": 40}
    completion = {"prompt": ["a b", "c"], "echo": True, "logprobs": 1, "max_tokens": 2}
    for name, path, body in [("Chat", "chat/", chat), ("Completion", "", completion)]:
        body |= {"stream": stream, "stream_options": {"include_usage": True}, "seed": 0}
        check(f"{name}Request", body)
        text = small.http.post(f"/v1/{path}completions", json=body).raise_for_status().text
        for event in text.split("\n\n")[:-2] if stream else [text]:
            check(name + ("Chunk" if stream else "Reply"), json.loads(event.removeprefix("data: ")))
    assert "openapi.json" in small.http.get("/docs").text


def test_only_the_listed_origins_may_call_and_by_default_none(small, lone):
    def permitted(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
        url = f"{server.url}/v1/completions"  # with no key, as a browser asks
        replies = [
            httpx.request(m, url, headers=headers, trust_env=False) for m in ("OPTIONS", "POST")
        ]
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    assert permitted(small, ORIGIN) == [ORIGIN, ORIGIN]
    assert permitted(small, "https://other.example") == permitted(lone, ORIGIN) == [None, None]


def test_a_connection_that_never_finishes_its_headers_is_closed(stalled):
    for connection in stalled:
        assert b"HTTP" not in read_to_end(connection)


def test_idle_connections_make_way_and_busy_ones_do_not(small):
    busy = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sk-test\r\n"
    busy += b"Content-Length: 9\r\nExpect: 100-continue\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(CONNECTIONS):
            stack.enter_context(connect(small))
        for _ in range(CONNECTIONS):
            assert stack.enter_context(connect(small, busy)).recv(4096).startswith(b"HTTP/1.1 100")
        refusal = read_to_end(stack.enter_context(connect(small)))
        assert refusal.startswith(b"HTTP/1.1 503")
        assert b"--max-connections" in refusal

    def healthy():
        with suppress(httpx.TransportError):
            return small.http.get("/health").status_code == 200

    wait_for(healthy, "room for a connection")
