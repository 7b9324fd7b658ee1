"""`ekiden plan`, against figures that can be worked out by hand."""

import json
from xml.etree import ElementTree

import pytest

from ekiden.cli.main import main
from ekiden.planner.host import Host
from ekiden.planner.layouts import layouts_of
from ekiden.sim.world import World
from tests.support import tiny_models
from tests.support.servers import Server

PROFILE = {
    "version": 1,
    "costs": {"step": 0.01, "token": 0.001, "transfer": 0.001, "byte": 1e-9},
    "pool_tokens": 100_000,
    "bytes_per_token": 1000,
    "max_model_len": 4096,
}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*flags, rows=None, profile=PROFILE, encoding="utf-8"):
        trace, stated = tmp_path / "trace.jsonl", tmp_path / "profile.json"
        keys = ("timestamp", "input_length", "output_length", "hash_ids")
        rows = rows or [(1000 * i, 500, 4) for i in range(40)]
        trace.write_text("\n".join(json.dumps(dict(zip(keys, row, strict=False))) for row in rows))
        stated.write_text(profile if isinstance(profile, str) else json.dumps(profile), encoding)
        source = () if "--url" in flags else ("--profile", stated)
        code = main(["plan", *map(str, ("--trace", trace, *source, *flags))])
        out, error = capsys.readouterr()
        if code:
            assert (code, out, error.count("\n")) == (1, "", 1)
            return error
        return json.loads(out) if "--json" in flags else out

    return run


def percents(report):
    return [result["percent"] for result in report["results"]]


@pytest.mark.parametrize(("target_ms", "percent"), [(480, 0), (800, 100)])
def test_a_prompt_meets_its_target_if_its_prefill_fits(plan, target_ms, percent):
    assert percents(plan("--fleet", "1D", "--target-ttft-ms", target_ms, "--json")) == [percent]


def test_a_step_that_is_longer_than_the_itl_target_is_a_long_gap(plan):
    (result,) = plan("--fleet", "1D", "--target-itl-ms", 8, "--json")["results"]
    assert result["misses"] == {"late first token": 0, "long gap": 40, "failed": 0}


def test_goodput_stays_near_capacity_under_overload(plan):
    rows = [(i, 500, 1) for i in range(200)]
    report = plan("--fleet", "1D", "--request-rate", 1, 4, "--json", rows=rows)
    assert percents(report)[0] == 100
    assert 1.6 < report["results"][1]["goodput"] < 2.1  # a prompt takes half a second


def test_a_second_worker_adds_capacity_unless_it_shares_the_cores(plan):
    flags = ("--fleet", "1D", "2D", "--request-rate", 3.4, "--target-ttft-ms", 1500, "--json")
    (one, two), (_, shared) = percents(plan(*flags)), percents(plan(*flags, "--shared-cores"))
    assert max(one, shared) < 75 < two == 100


def test_a_shared_prefix_costs_no_prefill(plan):
    rows = [(2000 * i, 1100, 2, [1, 2, 10 + i]) for i in range(10)]
    flags = ("--fleet", "1P1D", "--target-ttft-ms", 300, "--json")
    assert percents(plan(*flags, rows=rows)) == [90]
    assert percents(plan(*flags, rows=rows, profile=PROFILE | {"prefix_caching": False})) == [0]


def test_a_request_that_is_too_long_for_a_worker_fails_alone(plan):
    (result,) = plan("--fleet", "1D", "--json", rows=[(0, 5000, 1), (0, 9, 1)])["results"]
    assert (result["percent"], result["misses"]["failed"], result["rate"]) == (50, 1, None)


def test_the_table_names_the_smallest_fleet_that_is_enough_and_the_plot_has_each(plan, tmp_path):
    flags = ("--request-rate", 1, 3.4, 50, "--target-ttft-ms", 1500, "--jobs", 2)
    low, middle, high = plan(*flags, "--plot", tmp_path / "a.svg").splitlines()[-3:]
    assert low.endswith("--decode 1")
    assert middle.endswith("--decode 2")
    assert "no fleet" in high
    assert len(ElementTree.parse(tmp_path / "a.svg").findall(".//{*}polyline")) == 2 * 4


def test_the_layouts_of_a_fleet_all_have_its_size():
    for count in range(1, 257):
        layouts = layouts_of(count)
        assert {len(layout.roles) for layout in layouts} == {count}
        assert len(set(layouts)) == len(layouts) <= 9
        assert all(layout.decode or layout.auto for layout in layouts)


def test_an_idle_workers_cores_speed_up_the_busy_one():
    world, ended = World(0, None), []
    host = Host(world, 2)
    for seconds in (1.0, 2.8):
        host.run(seconds, lambda: ended.append(world.now))
    world.run_until(9)
    assert ended == pytest.approx([1, 2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_reads_the_same_as_windows_saves_it(plan, encoding):
    assert plan("--json", encoding=encoding) == plan("--json")


def test_a_count_may_be_in_scientific_notation(plan):
    assert plan("--json", profile=PROFILE | {"pool_tokens": 1e5}) == plan("--json")


@pytest.mark.parametrize(
    ("profile", "complaint"),
    [
        ("", "is not a worker profile"),
        ("[" * 10**5, "is not a worker profile"),
        ([], "Expected `object`"),
        ({"costs": {"step": 1}}, "missing required field `pool_tokens`"),
        (PROFILE | {"version": 2}, "version"),
        (PROFILE | {"pool_tokens": 0}, "pool_tokens"),
        (PROFILE | {"max_seqs": 9}, "unknown field 'max_seqs'. Try: max_num_seqs"),
        (PROFILE | {"costs": {"steps": 1}}, "unknown field 'steps'. Try: step"),
        (PROFILE | {"costs": {"step": -1}}, "costs.step is -1"),
        (PROFILE | {"costs": {"token": float("nan")}}, "costs.token is nan"),
        (PROFILE | {"costs": {}}, "a step takes no time"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_profile_gets_one_line_that_names_the_cause(plan, profile, complaint):
    assert complaint in plan(profile=profile)


@pytest.mark.parametrize(
    "flags",
    [
        *(("--fleet", text) for text in ("2P", "2P0D", "0W", "999D", "two")),
        ("--workers", 0),
        ("--jobs", 0),
        ("--target-itl-ms", "nan"),
        ("--plot", "a.png"),
    ],
    ids=str,
)
def test_a_bad_flag_is_named(plan, flags):
    assert flags[0] in plan(*flags)


def test_a_servers_measured_profile_can_be_saved_and_stated(plan):
    with Server("--kv-cache-memory-bytes", "16M", model=tiny_models.cached("llama")) as server:
        measured = plan("--url", server.url, "--json")
    assert 0 < measured["profile"]["costs"]["token"] < 1
    assert measured["profile"]["pool_tokens"] * measured["profile"]["bytes_per_token"] == 2**24
    assert plan("--json", profile=measured["profile"]) == measured


def test_overdue_handoffs_do_not_take_every_slot_of_an_overloaded_decode_worker(plan):
    profile = PROFILE | {"costs": {"step": 0.02, "token": 1e-5}, "max_num_seqs": 2}
    rows = [(143 * i, 64, 20) for i in range(600)]  # 7 a second, and the slots serve under 5
    flags = ("--fleet", "1P1D", "--target-ttft-ms", 500, "--json")
    assert percents(plan(*flags, rows=rows, profile=profile))[0] > 50
