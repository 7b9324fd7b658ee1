import json
import random
import time
from itertools import combinations, takewhile
from xml.etree import ElementTree

import pytest

from ekiden.bench.arrivals import OpenLoop
from ekiden.bench.client import BenchClient, Timing
from ekiden.bench.replay import Replay
from ekiden.bench.traces import (
    TraceRequest,
    make_prompts,
    mean_rate,
    read_trace,
    scale_lengths,
    slice_trace,
    with_rate,
)
from ekiden.cli.main import main
from ekiden.errors import EkidenError
from ekiden.http_client import StatusError
from tests.bench.test_bench import other_server
from tests.support import tiny_models
from tests.support.mocks import BaseHandler, serving
from tests.support.servers import Server

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEADER + "2023-11-16 23:59:59.5000000,1200,7\n2023-11-17 00:00:01.2500000,30,1\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "trace.txt"


def shared_length(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def mooncake(*rows):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", ",,\r\n") + ",,,,\r\n",
        "My trace\n\n" + CLEAN.replace(",", "\t"),
        HEADER + "2024-05-12 02:00:01.25+02:00,30,0\n2024-05-11 23:59:59.500000+00:00,1200,7",
        " timestamp ;Context Tokens;generated_tokens\n"
        "16.11.2023 23:59:59,5;1.200;7,0\n17.11.2023 00:00:01,25;30;1,0",
        HEADER + '"11/16/23 11:59:59.5 PM","1,200",7.0\n11/17/23 12:00:01.25 AM,30,1.0',
        HEADER + "01/02/2024 10:00:00.0,1200.000,7\n01/02/2024 10:00:01.75,30.000,1",
        HEADER + '"Nov 16, 2023 23:59:59.5",1200,7\n17-Nov-2023 00:00:01.25,30,1',
        HEADER + "45246.5,1200,7\n45246.50002025463,30,1",
        CLEAN.replace(",30,", ",3.00E+01,"),
        mooncake((1750, 30, 1), (0.0, 1200.0, 7, [])),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(file, text, encoding):
    file.write_bytes(text.encode(encoding))
    assert read_trace(file) == [TraceRequest(0, 1200, 7), TraceRequest(1.75, 30, 1)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "line 1: this is not a trace"),
        (HEADER, "no request"),
        ("TIMESTAMP,ContextTokens\n", "line 1: .* no column GeneratedTokens"),
        (CLEAN.replace(",30,", ",-3,"), "line 3: ContextTokens is '-3'"),
        (CLEAN.replace(",30,", ",2.5,"), "line 3: ContextTokens .* whole number"),
        (CLEAN.replace(",30,1", ",30"), "line 3: GeneratedTokens is missing"),
        (CLEAN.replace("1200", "1,200"), "line 2: there are more cells"),
        (CLEAN.replace("1200", "1.20E+03"), "line 2: ContextTokens .* rounded"),
        (CLEAN.replace("11-17", "13-17"), "line 3: TIMESTAMP .* not a date"),
        (HEADER + "15:46.7,1,1", "line 2: TIMESTAMP .* cut off its date or hour"),
        (HEADER + "11/16/2023 18:15,1,1", "line 2: TIMESTAMP .* cut off its seconds"),
        (HEADER + "11/16/2023 18:15:46,1,1\n" * 2, "whole seconds"),
        (HEADER + "45246.76096,1,1", "rounded"),
        (HEADER + "1/2/2024 1:00:00,1,1\n2/2/2024 1:00:00,1,1", "day or the month"),
        (HEADER + "1/2/2024 1:00:00,1.000,1", "thousands or for decimals"),
        (mooncake((0, 1, 1)) + '{"timestamp": 1', "line 2: this is not a whole JSON object"),
        (mooncake((float("nan"), 1, 1)), "line 1: timestamp"),
        (mooncake((0, 10**9, 1)), "line 1: input_length"),
        (mooncake((0, 1, True)), "line 1: output_length"),
        (mooncake((0, 1, 1, ["a"])), "line 1: hash_ids"),
    ],
)
def test_a_broken_trace_is_reported_by_line_and_field(file, text, complaint):
    file.write_text(text)
    with pytest.raises(EkidenError, match=f"trace.txt, .*{complaint}"):
        read_trace(file)


def test_hash_ids_read_the_same_as_floats_as_text_and_in_a_csv(file):
    in_csv = 'timestamp,input_length,output_length,hash_ids\n0,600,1,"[4, 5]"'
    for text in (in_csv, *(mooncake((0, 600, 1, ids)) for ids in ([4, 5], [4.0, 5.0], ["4", "5"]))):
        file.write_text(text)
        assert read_trace(file) == [TraceRequest(0, 600, 1, (4, 5))]


def test_a_slice_at_another_rate_keeps_its_bursts():
    requests = [TraceRequest(at, 1, 1) for at in (0, 5, 5, 6, 9, 50)]
    stretched = with_rate(slice_trace(requests, 1, 4), 0.25)
    assert [request.at for request in stretched] == [0, 0, 3, 12]
    assert mean_rate(stretched) == 0.25
    with pytest.raises(EkidenError, match="all arrive at once"):
        with_rate(requests[1:3], 1)


@pytest.mark.parametrize("factor", [1, 0.25, 0.013, 1.7])
def test_prompts_share_the_prefixes_that_their_hash_ids_do_and_no_more(factor):
    generator, nodes, requests = random.Random(0), {}, []
    for _ in range(20):
        path = tuple(generator.choices("ab", k=generator.randrange(5)))
        ids = tuple(nodes.setdefault(path[: i + 1], len(nodes)) for i in range(len(path)))
        requests.append(TraceRequest(0, generator.randrange(1, 2500), 1, ids))
    requests = scale_lengths(requests, factor)
    prompts = list(make_prompts(requests, 200_000, seed=1))
    assert prompts == list(make_prompts(requests, 200_000, seed=1))
    assert [len(prompt) for prompt in prompts] == [request.prompt_tokens for request in requests]
    for (a, first), (b, second) in combinations(zip(requests, prompts, strict=True), 2):
        blocks = shared_length(a.hash_ids, b.hash_ids)
        shared = min(round(blocks * 512 * factor), len(first), len(second))
        assert shared_length(first, second) == shared
    others = make_prompts(requests, 200_000, seed=2)
    assert not {prompt[0] for prompt in prompts} & {prompt[0] for prompt in others}


def test_prompts_use_the_vocabulary_above_its_special_ids():
    (prompt,) = make_prompts([TraceRequest(0, 1000, 1)], 16, seed=0)
    assert set(prompt) == set(range(4, 16))


def test_each_miss_is_counted_once_under_its_cause():
    outcomes = [
        Timing(0, [0.5, 0.6]),
        Timing(0, [2, 3]),
        Timing(0, [0.5, 0.51, 0.9]),
        StatusError("", 429),
        StatusError("", 400),
    ]
    replay = Replay([TraceRequest(0, 1, 1)] * 5, {"ttft": 1, "gap": 0.2}, print)
    names = [figure.name for figure in replay.workload().figures]
    figures = dict(zip(names, replay.figures(outcomes, seconds=2), strict=True))
    assert (figures["goodput"], figures["within targets"]) == (0.5, 20)
    for cause in ("late first token", "long gap", "refused with 429", "failed"):
        assert figures[cause] == 1
    assert figures["p99 worst gap"] == 1000


def test_a_replay_forces_lengths_and_counts_a_request_that_is_too_long(file, tmp_path, capsys):
    file.write_text(mooncake((0, 2, 2), (10, 600, 8, [1, 2]), (20, 700, 4, [1, 3]), (30, 5000, 2)))
    plot = tmp_path / "rates.svg"
    flags = f"--skip-prompts 1 --length-scale 0.5 --request-rate inf 50 --plot {plot} --json"
    with other_server(context=1000) as (url, bodies):
        command = ["bench", "--url", url, "--trace", str(file), "--target-itl-ms", "60000"]
        assert main(command + flags.split()) == 0
    first, second = (sorted(bodies[i : i + 3], key=lambda b: len(b["prompt"])) for i in (1, 4))
    assert [(len(b["prompt"]), b["max_tokens"]) for b in first] == [(300, 4), (350, 2), (2500, 1)]
    assert first[0]["prompt"][:256] == first[1]["prompt"][:256] != second[0]["prompt"][:256]
    results = json.loads(capsys.readouterr().out)["results"]
    assert {row["workload"]: row["medians"] for row in results if row["figure"] == "failed"} == {
        "trace, all at once": [1],
        "trace, 50 a second": [1],
    }
    assert "long gap, requests" in "".join(ElementTree.parse(plot).getroot().itertext())


def test_hanging_up_ends_a_request_that_has_no_answer_yet():
    class Silent(BaseHandler):
        def do_POST(self):
            self.read_json()
            self.rfile.read(1)

    with serving(Silent) as url:
        client, loop = BenchClient(url, None, "any", 100), OpenLoop()
        loop.send(0, "Request 1", lambda timing: client.complete(4, 4, timing))
        for _ in range(1000):
            client.hang_up()
            if loop.sent[0].future.done():
                break
            time.sleep(0.01)
        assert isinstance(loop.sent[0].future.exception(0), EkidenError)


@pytest.mark.parametrize(
    "flags",
    [
        "--skip-prompts 2",
        "--length-scale 0",
        "--time-scale 2 --request-rate 1",
        "--target-ttft-ms nan",
        "--target-itl-ms -1",
        "--input-len 5",
        "--goodput gap:5 --target-itl-ms 6",
    ],
)
def test_a_bad_flag_is_named_before_any_request(file, capsys, flags):
    file.write_text(CLEAN)
    with other_server() as (url, bodies):
        assert main(["bench", "--url", url, "--trace", str(file), *flags.split()]) == 1
    assert flags.split()[0] in capsys.readouterr().err
    assert not bodies


@pytest.mark.slow
def test_ekiden_reuses_a_trace_s_shared_prefix_and_refuses_what_is_too_long(file, capsys):
    file.write_text(mooncake((0, 600, 24, [7, 8]), (1000, 640, 16, [7, 9]), (1000, 9000, 8)))
    flags = "--length-scale 0.125 --vocab-size 200 --goodput e2el:1e6 --json"
    with Server("--max-model-len", 256, model=tiny_models.cached("llama")) as server:
        assert main(["bench", "--url", server.url, "--trace", str(file), *flags.split()]) == 0
        assert server.worker()["prompt_tokens"]["cached"] == 64
    out, err = capsys.readouterr()
    figures = {row["figure"]: row["medians"][0] for row in json.loads(out)["results"]}
    assert (round(figures["within targets"]), figures["failed"]) == (67, 1)
    assert "1 of 3 requests are too long for the context of 256 tokens" in err
