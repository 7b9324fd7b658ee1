import json
import socket
import time
from contextlib import contextmanager

import pytest

from ekiden.bench.client import BenchClient
from ekiden.cli.main import main
from tests.support.mocks import BaseHandler, serving


@contextmanager
def other_server(context=10_000, most_tokens=1000, running_usage=False):
    """A server with other habits than ours, whose chunks hold four tokens. Yields (url, bodies)."""
    bodies = []

    class Handler(BaseHandler):
        def do_GET(self):
            self.reply(200, b'{"data": [{"id": "other"}]}')

        def do_POST(self):
            body = self.read_json()
            bodies.append(body | {"key": self.headers["Authorization"]})
            if len(body["prompt"]) > context:
                return self.reply(400, b'{"error": {"message": "Too \\u001b[31mlong."}}')
            self.reply(200, b": a comment\r\n\r\n")
            count = min(body["max_tokens"], most_tokens)
            for sent in range(0, count, 4):
                time.sleep(0.004)
                usage = {"prompt_tokens": len(body["prompt"])}
                usage["completion_tokens"] = min(sent + 4, count)
                self.event({"choices": [{"text": "x"}], "usage": usage if running_usage else None})
            self.event({"choices": [], "usage": usage})

        def event(self, chunk):
            self.wfile.write(f"data:{json.dumps(chunk)}\r\n\r\n".encode())

    with serving(Handler) as url:
        yield url, bodies


@pytest.mark.slow
def test_ekiden_is_measured_with_prompts_that_no_cache_holds(lone, capsys):
    before = lone.worker()["prompt_tokens"]
    assert main(["bench", "--url", lone.url, "--workload", "prefill", "--turns", "1"]) == 0
    after = lone.worker()["prompt_tokens"]
    assert (after["computed"] - before["computed"], after["cached"]) == (32 + 512, before["cached"])
    assert "first token, ms" in capsys.readouterr().out


def test_two_servers_are_compared_on_all_five_workloads(capsys):
    with other_server() as (first, bodies), other_server() as (second, _):
        urls = ["--url", first, "--url", f"{second}/v1/"]
        assert main(["bench", *urls, "--turns", "1", "--json", "--api-key", "k"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert len({row["workload"] for row in results}) == 5
    assert all(row["ratio"] == row["medians"][0] / row["medians"][1] for row in results)
    assert [(len(body["prompt"]), body["max_tokens"]) for body in bodies][1:] == [
        (32, 128),
        (512, 1),
        *[(32, 64)] * 16,
        (4096, 32),
        *[(32, 256)] * 4,
        (1024, 1),
    ]
    assert len({tuple(body["prompt"][:16]) for body in bodies}) == len(bodies)
    assert {(body["model"], body["key"]) for body in bodies} == {("other", "Bearer k")}


def test_servers_take_turns_to_go_first_and_the_median_is_reported(capsys):
    with other_server() as (first, _), other_server() as (second, _):
        main(["bench", "--url", first, "--url", second, "--workload", "prefill", "--json"])
    out, err = capsys.readouterr()
    order = [line.split()[-1] for line in err.splitlines()]
    assert order == [first, second, second, first, first, second]
    row = json.loads(out)["results"][0]
    assert row["medians"] == [sorted(samples)[1] for samples in row["samples"]]


@pytest.mark.parametrize(("running_usage", "later_tokens"), [(True, 28), (False, 31)])
def test_tokens_are_counted_from_usage_and_not_from_chunks(running_usage, later_tokens):
    with other_server(running_usage=running_usage) as (url, _):
        timing = BenchClient(url, None, None, 100).complete(8, 32)
    assert len(timing.arrivals) == 8
    assert timing.tokens_per_second == later_tokens / (timing.arrivals[-1] - timing.arrivals[0])


def test_a_failed_workload_is_reported_and_the_others_go_on(capsys):
    with other_server(context=1000, most_tokens=100) as (url, _):
        workloads = ["--workload", "long", "--workload", "decode", "--workload", "batch"]
        assert main(["bench", "--url", url, "--turns", "1", *workloads]) == 1
    table = capsys.readouterr().out
    assert f"long failed on A. {url} answered 400: Too  [31mlong." in table
    assert "wrote 100, not 32 and 128" in table
    assert "batch failed" not in table


def test_an_unreachable_server_or_a_bad_url_is_one_line(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["bench", "--url", f"http://127.0.0.1:{unused.getsockname()[1]}"]) == 1
    assert main(["bench", "--url", "127.0.0.1:port"]) == 1
    refused, malformed = capsys.readouterr().err.splitlines()
    assert "Is it running?" in refused
    assert "is not a URL" in malformed
