"""Workers on a real Ray cluster of two nodes. The server runs on the head."""

import base64
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ekiden.speech.config import Pipeline, Piper
from ekiden.speech.weights import find_weights
from tests.support import tiny_models
from tests.support.ray_cluster import ray_cluster, unavailable
from tests.support.servers import Server, is_alive, wait_for
from tests.support.speech import VOICE, read_audio, stage_of, wait_silent

PROMPT = list(range(100, 160))
LONG = {"max_tokens": 1500, "seed": 3, "temperature": 1, "logprobs": 1, "ignore_eos": True}
SMALL = ("--kv-cache-memory-bytes", "16M", "--worker-timeout-seconds", 1)


@pytest.fixture(scope="module")
def cluster():
    if reason := unavailable():
        pytest.skip(reason)
    with ray_cluster() as cluster:
        cluster.start(cluster.head, "--num-cpus=3")
        yield cluster


@pytest.fixture
def two_nodes(cluster):
    cluster.start(cluster.other, "--num-cpus=3")
    yield cluster
    cluster.remove_other()


@pytest.fixture(scope="module")
def expected():
    with Server(*SMALL, model=tiny_models.cached("llama")) as lone:
        return lone.complete(PROMPT, **LONG)["choices"]


def serve(cluster, *flags, model=None, host=None, env=None):
    flags = ("--ray-address", cluster.address, *SMALL, *flags)
    model = model or tiny_models.cached("llama")
    return Server(*flags, model=model, host=host or cluster.head, env=cluster.env | (env or {}))


def ours(host):
    """The actors, engines and placers on a host."""
    found = []
    for process in host.processes():
        with suppress(psutil.NoSuchProcess):
            if re.search(r"ray::Ekiden|ekiden\.(engine|cluster)", " ".join(process.cmdline())):
                found.append(process)
    return found


def places(server):
    """The address of each worker's node."""
    return dict(re.findall(r"(\S+) is at (\S+):\d+\.", server.output))


def workers(server):
    return {worker["id"]: worker for worker in server.status()["workers"]}


def wait_healed(server, name, old_pid):
    wait_for(lambda: workers(server)[name]["pid"] not in (None, old_pid), lambda: server.output, 90)


def wait_cleared(*hosts):
    wait_for(lambda: not any(map(ours, hosts)), lambda: [ours(host) for host in hosts])


def complaint(server):
    """The one line of a server that gives up."""
    try:
        assert server.process.wait(60) == 1, server.output
        lines = [
            line for line in server.output.splitlines() if not re.match(r"Starting|\S+ INFO", line)
        ]
        assert len(lines) == 1, server.output
        return lines[0]
    finally:
        server.stop()


@pytest.mark.parametrize("fault", ["node killed", pytest.param("link cut", marks=pytest.mark.slow)])
def test_a_hand_off_crosses_nodes_and_the_loss_of_one_costs_no_request(two_nodes, expected, fault):
    head, other = two_nodes.head, two_nodes.other
    with serve(two_nodes, "--prefill", 1, "--decode", 2) as server, ThreadPoolExecutor() as pool:
        where = places(server)
        decoders = {where[name]: name for name in ("decode-0", "decode-1")}
        assert decoders.keys() == {head.address, other.address}
        victim = decoders[other.address]

        replies = [pool.submit(server.complete, PROMPT, cache_salt=s, **LONG) for s in "ab"]
        wait_for(
            lambda: all(workers(server)[name]["generated_tokens"] for name in decoders.values()),
            "a token from each decoder",
        )
        before = workers(server)
        other.power_off() if fault == "node killed" else other.ip("link set eth0 down")
        for name in decoders.values():  # the prefiller is on another node than one of them
            assert before[name]["prompt_tokens"]["loaded"] == {"tcp": len(PROMPT) - 1}
        assert [reply.result()["choices"] for reply in replies] == [expected] * 2
        assert server.metric("ekiden_failovers_total") >= 1

        wait_healed(server, victim, before[victim]["pid"])
        assert places(server)[victim] == head.address
        server.wait_idle()
        other.ip("link set eth0 up")
        server.press_ctrl_c() if fault == "node killed" else server.process.terminate()
        assert server.wait_gone() == 0
        assert "Traceback" not in server.output, server.output
    wait_cleared(head, other)
    assert {actor["State"] for actor in two_nodes.actors()} == {"DEAD"}


def test_engines_are_replaced_and_none_outlives_a_killed_server(cluster):
    with serve(cluster, "--prefill", 1, "--decode", 1, "--engine-port", 9000) as server:
        answer, before = server.complete(PROMPT)["choices"], workers(server)
        frozen, crashed = (psutil.Process(before[n]["pid"]) for n in ("prefill-0", "decode-0"))
        frozen.suspend()
        crashed.kill()
        for name, worker in before.items():
            wait_healed(server, name, worker["pid"])
        assert not is_alive(frozen)
        assert server.complete(PROMPT)["choices"] == answer
        assert workers(server)["decode-0"]["handoffs"] == {"loaded": 1}
        assert re.findall(r"decode-0 is at \S+:(\d+)", server.output) == ["9002"] * 2

        key = os.environ["EKIDEN_CLUSTER_KEY"].encode()
        texts = [server.output.encode()]
        texts += [" ".join(process.cmdline()).encode() for process in ours(cluster.head)]
        texts += [path.read_bytes() for path in Path(cluster.folder).rglob("*") if path.is_file()]
        for spelling in (key, base64.b64encode(key)):
            assert not any(spelling in text for text in texts)

        psutil.Process(workers(server)["prefill-0"]["pid"]).suspend()  # deaf to its closed pipe
        server.descendants()
        server.process.kill()
        server.wait_gone()
    wait_cleared(cluster.head, cluster.other)


def test_an_unreachable_cluster_gets_one_line(cluster):
    server = serve(cluster, "--ray-address", f"{cluster.head.address}:1")
    assert "Cannot reach a Ray cluster at 192.0.2.1:1" in complaint(server)


@pytest.mark.slow
def test_too_small_a_cluster_gets_one_line(cluster):
    server = serve(cluster, "--decode", 2, "--threads", 4)
    assert "room for 0 of 2 workers with 4 CPU each" in complaint(server)


@pytest.mark.slow
def test_a_node_without_the_model_gets_one_line(cluster):
    line = complaint(serve(cluster, model="/no/such/model"))
    assert re.search(r"on the Ray node 192.0.2.\d: There is no folder '/no/such/model'", line)
    wait_cleared(cluster.head, cluster.other)


@pytest.mark.slow
def test_a_node_checks_its_connectors_before_it_fetches_the_model(cluster):
    line = complaint(serve(cluster, "--connector", "pigeon", model="/no/such/model"))
    assert re.search(r"on the Ray node 192.0.2.\d: There is no connector called 'pigeon'", line)
    wait_cleared(cluster.head, cluster.other)


@pytest.mark.slow
def test_a_node_without_ekiden_gets_one_line(cluster, tmp_path):
    (tmp_path / "ekiden.py").write_text("raise ModuleNotFoundError('ekiden')")
    cluster.start(cluster.other, "--num-cpus=8", env={"PYTHONPATH": str(tmp_path)})
    line = complaint(serve(cluster, "--threads", 8))
    assert "on the Ray node 192.0.2.2: Ekiden is not installed" in line
    cluster.remove_other()


@pytest.mark.slow
def test_a_host_outside_the_cluster_and_a_wrong_token_get_one_line(cluster):
    # Our hosts share a disk, through which it would find the head's sockets.
    hide = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$RAY_TMPDIR" && exec "$@"', "-")
    outsider = SimpleNamespace(enter=(*cluster.other.enter, *hide))
    assert "one of" in complaint(serve(cluster, host=outsider))
    assert "token" in complaint(serve(cluster, env={"RAY_AUTH_TOKEN": "0" * 64}))


@pytest.mark.slow
def test_a_worker_reserves_a_gpu_where_there_is_one(cluster):
    cluster.start(cluster.other, "--num-cpus=1", "--num-gpus=1")  # Ray takes our word for it
    with serve(cluster) as server:
        assert places(server) == {"engine-0": cluster.other.address}
        assert psutil.Process(server.worker()["pid"]).environ()["CUDA_VISIBLE_DEVICES"] == "0"
        assert "Each worker reserves 1 CPU and 1 GPU." in server.output
        assert "unverified on hardware" in server.output
        answer = server.complete(PROMPT[:5], max_tokens=2)["choices"]
    with serve(cluster, "--device", "cuda") as server:  # through Triton's interpreter
        assert "libtriton" in Path(f"/proc/{server.worker()['pid']}/maps").read_text()
        assert server.complete(PROMPT[:5], max_tokens=2)["choices"] == answer
    line = complaint(serve(cluster, "--device", "cuda", "--decode", 2))
    assert "room for 1 of 2 workers with 1 CPU and 1 GPU each" in line
    cluster.remove_other()


@pytest.mark.slow
def test_a_frozen_actor_and_a_killed_driver_are_replaced(cluster):
    with serve(cluster) as server:
        answer = server.complete(PROMPT)["choices"]
        engine = psutil.Process(server.worker()["pid"])
        actor = engine.parent()
        for process in (actor, engine):
            process.suspend()
        wait_healed(server, "engine-0", engine.pid)
        wait_for(lambda: not (is_alive(actor) or is_alive(engine)), "the frozen ones' end")

        engine = psutil.Process(server.worker()["pid"])
        (placer,) = psutil.Process(server.process.pid).children()
        placer.kill()
        wait_healed(server, "engine-0", engine.pid)
        assert server.complete(PROMPT)["choices"] == answer
    wait_cleared(cluster.head, cluster.other)


@pytest.mark.slow
def test_a_speech_stage_runs_beside_the_front_end(cluster):
    voice = find_weights(Pipeline(piper=Piper((VOICE,))))[VOICE]  # the hosts reach no hub
    body = {"messages": [{"role": "user", "content": "Hi"}], "modalities": ["text", "audio"]}
    with serve(cluster, "--voice", voice, "--prefill", 1, "--decode", 1) as server:
        reply = server.http.post("/v1/chat/completions", json=body | {"max_tokens": 8, "seed": 0})
        audio = reply.raise_for_status().json()["choices"][0]["message"]["audio"]
        assert abs(read_audio(base64.b64decode(audio["data"]))).max() > 0.05
        assert psutil.Process(stage_of(server)["pid"]).ppid() == server.process.pid
        wait_silent(server)
    wait_cleared(cluster.head, cluster.other)


@pytest.mark.slow
def test_llm_takes_a_ray_address_and_never_imports_ray(cluster, expected):
    script = f"""
import sys
from ekiden import LLM, SamplingParams
flags = dict(ray_address="auto", prefill=1, decode=1, kv_cache_memory_bytes="16M")
with LLM(sys.argv[1], **flags) as llm:
    (result,) = llm.generate({PROMPT}, SamplingParams(seed=3, max_tokens=8), use_tqdm=False)
print(result.outputs[0].token_ids, "ray" in sys.modules)
"""
    output = cluster.python(cluster.head, "-c", script, tiny_models.cached("llama"))
    assert output.splitlines()[-1] == f"{expected[0]['token_ids'][:8]} False"
    wait_cleared(cluster.head, cluster.other)


@pytest.mark.slow
def test_the_server_joins_a_cluster_that_was_restarted(cluster):
    with serve(cluster) as server:
        answer, pid = server.complete(PROMPT)["choices"], server.worker()["pid"]
        spared = {server.process.pid, pid, *(process.pid for process in server.descendants())}
        cluster.close()
        for process in cluster.head.processes():
            if process.pid not in spared:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        cluster.start(cluster.head, "--num-cpus=3")
        wait_healed(server, "engine-0", pid)
        assert server.complete(PROMPT)["choices"] == answer
