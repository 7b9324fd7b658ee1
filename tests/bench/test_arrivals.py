import json
import math
import statistics
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from ekiden.bench.arrivals import Traffic, poisson_offsets, read_targets
from ekiden.bench.client import Timing
from ekiden.cli.main import main
from tests.support.mocks import chat_server

LINES = [
    '{"prompt": "Été\u2028à Hakone", "max_tokens": 3, "note": "ignored"}',
    '{"messages": [{"role": "user", "content": "Hi"}]}',
    '{"prompt": [5, 6, 7], "max_tokens": 2.0}',
    '"Only text"',
]
REQUESTS = [
    ("/v1/chat/completions", [{"role": "user", "content": "Hi"}], 64),
    ("/v1/completions", "Only text", 64),
    ("/v1/completions", "Été\u2028à Hakone", 3),
    ("/v1/completions", [5, 6, 7], 2),
]


def bench(url, *flags):
    return main(["bench", "--url", url, *map(str, flags)])


def medians(capsys):
    results = json.loads(capsys.readouterr().out)["results"]
    return {(row["workload"], row["figure"]): row["medians"][0] for row in results}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "prompts.jsonl"


@pytest.fixture
def mock():
    with chat_server(["a"] * 8, refuse=lambda body: body.get("prompt") == "bad") as pair:
        yield pair


@pytest.mark.parametrize(
    ("encoding", "before", "between", "after"),
    [
        ("utf-8", "", "\n", "\n"),
        ("utf-8", "", "\n", ""),
        ("utf-8-sig", "", "\n", "\n"),
        ("utf-8", "", "\r\n", "\r\n"),
        ("utf-8", "", "\r", "\r"),
        ("utf-8", "\n\n", "\n \t\n\n", "\n\n"),
        ("utf-8-sig", "\r\n", " \r\n\r\n\ufeff", "\r\n"),
        ("utf-16", "", "\r\n", "\r\n"),
    ],
)
def test_a_prompts_file_reads_the_same_however_it_was_saved(
    mock, file, encoding, before, between, after
):
    url, bodies = mock
    file.write_bytes((before + between.join(LINES) + after).encode(encoding))
    assert bench(url, "--prompts", file) == 0
    sent = [(b["path"], b.get("prompt") or b["messages"], b["max_tokens"]) for b in bodies[1:]]
    assert sorted(sent, key=repr) == REQUESTS


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"prompt": "cut', "not JSON"),
        (b'{"text": "a"}', "either a prompt or messages"),
        (b'{"prompt": ""}', "not empty"),
        (b'{"prompt": [1, true]}', "token ids"),
        (b'{"messages": "Hi"}', "messages must be a list"),
        (b'{"prompt": "a", "max_tokens": NaN}', "max_tokens must be a whole number"),
        (b'{"prompt": "a", "max_tokens": 1.5}', "max_tokens must be a whole number"),
        (b"\x1a", "not JSON"),
        (b'{"prompt": "\\ud800"}', "half of a character"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b"7", "neither an object nor a string"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_line_is_reported_by_number_before_any_request(
    mock, file, capsys, line, complaint
):
    url, bodies = mock
    file.write_bytes(b'\xef\xbb\xbf"fine"\r\n\r\n' + line + b'\r\n"fine"\r\n')
    assert bench(url, "--prompts", file) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert f"{file}, line 3: " in error
    assert complaint in error
    assert not bodies


def test_a_refused_prompt_counts_against_goodput_and_no_pass_shares_a_cache(mock, file, capsys):
    url, bodies = mock
    file.write_text('"good"\n\n"bad"\n')
    assert bench(url, "--prompts", file, "--num-prompts", 4, "--goodput", "e2el:1e9", "--json") == 0
    out, err = capsys.readouterr()
    figures = {row["figure"]: row["medians"][0] for row in json.loads(out)["results"]}
    assert (figures["within targets"], figures["failed"]) == (50, 2)
    assert "2 of 4 requests failed. Line 3: " in err
    assert len({body["cache_salt"] for body in bodies[1:]}) == 2


def test_arrivals_are_a_poisson_process_that_the_seed_fixes():
    offsets = list(poisson_offsets(4, 20_000, seed=1))
    gaps = [later - earlier for earlier, later in pairwise(offsets)]
    assert statistics.mean(gaps) == pytest.approx(1 / 4, rel=0.03)
    assert statistics.median(gaps) == pytest.approx(math.log(2) / 4, rel=0.03)
    assert offsets[:9] == list(poisson_offsets(4, 9, seed=1)) != list(poisson_offsets(4, 9, seed=2))
    assert set(poisson_offsets(math.inf, 9, seed=1)) == {0}


def test_goodput_counts_the_requests_that_meet_every_target():
    timings = [
        Timing(0, [0.1, 0.15, 0.2], completion_tokens=3),
        Timing(0, [0.1], completion_tokens=1),  # has no pace to miss
        Timing(0, [0.6, 0.65, 0.7], completion_tokens=3),  # starts late
        Timing(0, [0.1, 0.3, 0.5], completion_tokens=3),  # goes slowly
    ]
    targets = read_targets(["ttft:500", "tpot:100"])
    traffic = Traffic(
        count=5, prompts=[], tokens_in=1, tokens_out=3, targets=targets, seed=0, say=print
    )
    names = [figure.name for figure in traffic.at(1).figures]
    assert dict(zip(names, traffic.figures(timings, seconds=2), strict=True)) == pytest.approx(
        {
            "goodput": 1,
            "within targets": 40,
            "served": 2,
            "output": 5,
            "p50 first token": 100,
            "p99 first token": 600,
            "p50 per token": 50,
            "p99 per token": 200,
            "failed": 1,
        }
    )


@pytest.mark.slow
def test_a_sweep_of_ekiden_is_plotted(lone, tmp_path, capsys):
    plot, sizes = tmp_path / "rates.svg", ("--num-prompts", 2, "--input-len", 8, "--output-len", 3)
    flags = ("--request-rate", 20, 40, "--goodput", "ttft:0.0001", "--plot", plot, "--json")
    assert bench(lone.url, *sizes, *flags) == 0
    figures = medians(capsys)
    assert figures["40 a second", "goodput"] == figures["40 a second", "failed"] == 0
    assert figures["40 a second", "output"] == pytest.approx(3 * figures["40 a second", "served"])
    lines = ElementTree.parse(plot).findall(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [2] * (len(figures) // 2)


@pytest.mark.parametrize(
    "flags",
    [
        ("--request-rate", "nan"),
        ("--request-rate", 0),
        ("--goodput", "speed:5"),
        ("--goodput", "ttft"),
        ("--num-prompts", 0),
        ("--plot", "rates.png"),
    ],
)
def test_a_bad_flag_is_named_before_any_request(mock, capsys, flags):
    url, bodies = mock
    assert bench(url, *flags) == 1
    assert flags[0] in capsys.readouterr().err
    assert not bodies
