"""The base install, whose dependencies resolve differently without those of the tests."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.servers import Server

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_plain_install_hands_off_with_no_pytorch(tmp_path, monkeypatch):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-compile", source], check=True)
    assert not list(venv.glob("lib/*/site-packages/torch"))

    monkeypatch.setattr(servers, "EKIDEN", [venv / "bin/ekiden"])
    with Server("--prefill", 1, "--decode", 1, "--kv-cache-memory-bytes", "256M") as server:
        body = {
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "structured_outputs": {"choice": ["Paris", "Rome"]},
            "temperature": 0,
        }
        reply = server.http.post("/v1/chat/completions", json=body).json()
        assert reply["choices"][0]["message"]["content"] == "Paris"
        workers = {worker["role"]: worker for worker in server.status()["workers"]}
        assert workers["decode"]["prompt_tokens"]["computed"] == 1
        assert server.http.get("/").is_success  # its files are not Python, so a wheel may lack them
