"""`ekiden verify` against a real split deployment, sound and with a bug planted in its engines."""

import os
import re
from pathlib import Path

import pytest

from ekiden.cli.main import main
from tests.support import tiny_models
from tests.support.mocks import chat_server
from tests.support.servers import Server

pytestmark = pytest.mark.slow

SABOTAGE = Path(__file__).parents[1] / "support" / "sabotage"


@pytest.fixture(scope="module")
def bug(tmp_path_factory):
    path = tmp_path_factory.mktemp("sabotage") / "bug"
    path.touch()
    return path


def sabotaged(bug):
    paths = os.pathsep.join(filter(None, [str(SABOTAGE), os.environ.get("PYTHONPATH")]))
    flags = ("--prefill", 1, "--decode", 1, "--kv-cache-memory-bytes", "32M")
    env = {"PYTHONPATH": paths, "SABOTAGE_FILE": str(bug)}
    return Server(*flags, model=tiny_models.cached("llama"), api_key="k", env=env)


@pytest.fixture(scope="module")
def server(bug):
    with sabotaged(bug) as server:
        yield server


def verify(server, capsys, *flags):
    code = main(["verify", "--url", server.url, "--api-key", "k", *flags])
    out, err = capsys.readouterr()
    return code, out + err


def subjects(output, verdict):
    return re.findall(rf"^   {verdict} +([^.\n]+)", output, re.M)


def test_a_sound_deployment_passes_and_is_left_as_it_was_found(server, capsys):
    code, output = verify(server, capsys)
    assert code == 0, output
    assert subjects(output, "not checked") == [
        "a real failover or preemption",
        "a transfer that is cut or late",
    ]
    assert "The route was: handed off." in output
    server.wait_idle()
    assert {"loaded", "stale", "forged", "other_tokens"} <= set(server.worker("decode")["handoffs"])


def test_anothers_lease_is_not_called_stranded(server, capsys):
    prompt = list(range(100, 140))
    ticket = server.complete(prompt, kv_transfer_params={"do_remote_decode": True})
    code, output = verify(server, capsys, "--wait-seconds", "1")
    server.complete(prompt, kv_transfer_params=ticket["kv_transfer_params"])
    assert code == 0, output
    assert "prefill-0 gives everything back" in subjects(output, "not checked")


def test_a_missing_key_or_another_kind_of_server_is_not_a_pass(server, capsys):
    assert main(["verify", "--url", server.url]) == 1
    with chat_server([]) as (url, _):
        assert main(["verify", "--url", url]) == 1
    no_key, other = capsys.readouterr().err.splitlines()
    assert "Set EKIDEN_API_KEY" in no_key
    assert "Only Ekiden can be verified" in other


def test_a_tolerance_forgives_a_small_drift_and_no_more(server, bug, capsys):
    bug.write_text("drifts_after_a_cache_hit")
    codes = [verify(server, capsys, "--tolerance", value)[0] for value in ("1e-3", "1e-5")]
    bug.write_text("")
    assert codes == [0, 3]


@pytest.mark.parametrize(
    ("name", "promises", "evidence"),
    [
        ("drifts_after_a_cache_hit", "1 and 2", "from the prefix cache"),
        ("pulls_a_wrong_block", "1 and 2", "handed off with a ticket"),
        ("believes_any_ticket", "2", "a ticket for another prompt"),
        ("trips_on_a_forgery", "2", "a forged ticket"),
        ("never_streams", "1", "streamed"),
    ],
)
def test_a_broken_promise_is_found(server, bug, capsys, name, promises, evidence):
    assert_found(server, bug, capsys, name, promises, evidence)


def test_stranded_blocks_are_found(bug, capsys):
    with sabotaged(bug) as own:  # its blocks stay stranded, so no other test may share it
        assert_found(own, bug, capsys, "keeps_blocks", "3", "decode-0 gives everything back")


def assert_found(server, bug, capsys, name, promises, evidence):
    bug.write_text(name)
    timeout = "2" if name == "never_streams" else "30"  # only that bug is found by waiting
    code, output = verify(server, capsys, "--wait-seconds", "2", "--timeout-seconds", timeout)
    bug.write_text("")
    assert code == 3, output
    assert f"Broken: promise {promises}." in output
    assert evidence in subjects(output, "BROKEN")
