"""The figures behind /status, /metrics and the status page."""

import re

from ekiden.frontend.activity import HISTORY_SECONDS, MAX_LISTED, Activity
from ekiden.router.trace import RequestTrace


def test_status_lists_every_worker_and_accounts_for_its_blocks(tiny_split, tiny_folder):
    status = tiny_split.status()
    assert status["model"] == str(tiny_folder)
    assert {(w["id"], w["role"], w["healthy"]) for w in status["workers"]} == {
        ("prefill-0", "prefill", True),
        ("decode-0", "decode", True),
    }
    for worker in status["workers"]:
        blocks = worker["blocks"]
        assert worker["pid"] in {process.pid for process in tiny_split.descendants()}
        assert blocks["free"] + blocks["cached"] + blocks["held"] == blocks["total"] > 0
        assert set(worker["prompt_tokens"]) == {"computed", "cached", "loaded"}


def test_the_record_of_traffic_is_bounded_and_is_summed_for_the_log():
    activity = Activity(0, split=True)
    assert activity.summary(5) is None
    for now in range(1000):
        activity.begin(RequestTrace(f"stuck {now}", 1, now))
        activity.begin(trace := RequestTrace(str(now), 1, now, route="handed_off"))
        activity.second(now).output_tokens += 3
        activity.second(now).first_token.add(0.25)
        activity.end(trace, "served" if now % 5 else "aborted", now)
    described = activity.describe(1000)
    assert len(described["seconds"]) == HISTORY_SECONDS
    assert len(described["requests"]) == 2 * MAX_LISTED
    assert activity.summary(1000) == (
        "Last 10 s: 8 served (8 handed off), 2 aborted, 1,000 in progress; "
        "3.0 tokens/s, mean first token 250 ms."
    )


def test_every_metric_is_documented(tiny, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "operating.md").read_text()
    names = re.findall(r"^# TYPE (\S+)", tiny.http.get("/metrics").text, re.M)
    assert names
    assert not [name for name in names if f"`{name}`" not in manual]
