import json
import re
import shlex
import shutil
import socket
import subprocess
import sys

import httpx
import openai
import psutil
import pytest

import ekiden
from ekiden.config.flags import flag
from ekiden.config.options import PART_OF
from tests.support.servers import EKIDEN, Server, wait_for

SMALL_CACHE = ("--kv-cache-memory-bytes", "128M")


def run(*arguments):
    command = [*EKIDEN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def one_line_error(*arguments):
    result = run("serve", *arguments)
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("ekiden: error: ")
    return line


def stream(server, max_tokens):
    chunks = server.client.completions.create(
        model=server.model,
        prompt="a",
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    next(chunks)
    return chunks


def test_the_version_is_the_packages():
    assert run("--version").stdout == f"ekiden {ekiden.__version__}\n"


def test_every_option_is_a_flag():
    usage = run("serve", "--help").stdout
    for name in PART_OF.keys() - {"model"}:
        assert flag(name) in usage


def test_the_front_end_imports_no_compute_library():
    modules = "ekiden.llm, ekiden.api.server, ekiden.cli.serve"
    code = f"import sys, {modules}; print({{'numba', 'torch', 'transformers'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_busy_port_is_reported_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} of 127.0.0.1 is in use" in one_line_error(tmp_path, "--port", port)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--port", 70000], "--port is 70000"),
        (["--prefill", 1], "--decode 1"),
        (["--kv-cache-memory-bytes", "lots"], "not a size"),
        (["--lease-seconds", "nan"], "--lease-seconds"),
        (["--target-ttft-ms", "nan"], "--target-ttft-ms"),
        (["--target-itl-ms", 0], "--target-itl-ms is 0"),
        (["--workers", 2, "--decode", 1], "--workers chooses roles"),
    ],
)
def test_a_bad_flag_is_one_line(flags, complaint):
    assert complaint in one_line_error(*flags)


def test_a_folder_that_is_no_checkpoint_is_one_line(tmp_path):
    assert "no config.json" in one_line_error(tmp_path, "--port", 0)


@pytest.mark.slow
def test_an_unknown_architecture_is_one_line(default_folder, tmp_path):
    for path in default_folder.iterdir():
        if path.name != "config.json":
            (tmp_path / path.name).symlink_to(path)
    config = {"architectures": ["RelayForCausalLM"], "model_type": "relay"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "relay" in one_line_error(tmp_path, "--port", 0).lower()


@pytest.mark.slow
def test_a_cut_off_checkpoint_is_one_line(default_folder, tmp_path):
    for path in default_folder.glob("*.json"):
        shutil.copy(path, tmp_path)
    with open(default_folder / "model.safetensors", "rb") as weights:
        (tmp_path / "model.safetensors").write_bytes(weights.read(2**20))
    line = one_line_error(tmp_path, "--port", 0, "--prefill", 1, "--decode", 1)
    assert "model.safetensors" in line


@pytest.mark.parametrize("moment", ["port bound", "engines starting"])
@pytest.mark.slow
def test_ctrl_c_during_start_up_leaves_no_process(moment):
    server = Server("--prefill", 1, "--decode", 1, *SMALL_CACHE)
    try:
        (listener, *_) = wait_for(psutil.Process(server.process.pid).net_connections, "the port")
        if moment == "engines starting":
            health = f"http://127.0.0.1:{listener.laddr.port}/health"
            assert httpx.get(health, timeout=60, trust_env=False).status_code == 503
            wait_for(server.descendants, "an engine")
        server.press_ctrl_c()
        assert server.wait_gone() == 0
        assert not re.search("Ready|Traceback", server.output), server.output
    finally:
        server.stop()


@pytest.mark.slow
def test_the_printed_commands_work_as_typed():
    name = "it's $(a) model"
    flags = ("--served-model-name", name, "--api-key", "sk-secret", *SMALL_CACHE)
    with Server(*flags, api_key="sk-secret", env={"EKIDEN_API_KEY": ""}) as server:
        (line,) = re.findall(r"^ *(curl .*)$", server.output, re.M)
        assert "sk-secret" not in server.output
        words = shlex.split(line.replace("$EKIDEN_API_KEY", "sk-secret"))
        headers = dict(words[i + 1].split(": ") for i, word in enumerate(words) if word == "-H")
        reply = httpx.post(
            words[1], headers=headers, content=words[-1], timeout=60, trust_env=False
        )
        assert reply.json()["model"] == name
        (program,) = re.findall(r"^ *(.*) chat --url", server.output, re.M)
        assert shutil.which(*shlex.split(program))


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_streams():
    with Server("--role", "decode", *SMALL_CACHE) as server:
        chunks = stream(server, 5000)
        server.press_ctrl_c()
        server.press_ctrl_c()
        with pytest.raises(openai.APIError, match="stopping"):
            list(chunks)
        assert server.wait_gone() == 0
        assert "Traceback" not in server.output, server.output


@pytest.mark.slow
def test_sigterm_refuses_new_requests_and_gives_running_ones_until_the_deadline():
    def refused():
        try:
            httpx.get(f"{server.url}/health", trust_env=False)
        except httpx.TransportError:
            return True

    with Server("--drain-seconds", 4, *SMALL_CACHE) as server, stream(server, 5000):
        short = stream(server, 12)
        server.process.terminate()
        assert list(short)[-1].usage.completion_tokens == 12
        wait_for(refused, "the port to close")
        assert server.process.poll() is None
        assert server.wait_gone() == 0
        assert "Traceback" not in server.output, server.output
