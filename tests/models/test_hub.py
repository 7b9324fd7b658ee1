"""Each fetch runs in its own process, since the hub's client reads its settings at import."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ekiden.errors import EkidenError
from ekiden.models.loader.hub import fetch

COMMIT, NEWER_COMMIT = "a" * 40, "b" * 40
NEEDED = {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}
FILES = sorted(NEEDED | {"pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors"})
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
GGUF_FILES = ["README.md", "m-Q4_K_M.gguf", *SPLIT]
PROGRAM = """
import sys
from ekiden.errors import EkidenError
from ekiden.models.loader.hub import fetch
assert not {"numpy", "numba"} & sys.modules.keys()
try:
    print(fetch(sys.argv[1]))
except EkidenError as error:
    print(error)
"""


def digest(path):
    return hashlib.sha1(Path(path).name.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        status, headers, body = 200, {"ETag": digest(self.path)}, {}
        files = GGUF_FILES if "-GGUF" in self.path else FILES
        if "/absent" in self.path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/gated" in self.path and "/resolve/" in self.path:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif NEWER_COMMIT in self.path or ("-GGUF" in self.path and "config.json" in self.path):
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        elif "/tree/" in self.path:
            body = [
                {
                    "type": "file",
                    "path": name,
                    "size": 4 if name.endswith(".gguf") else 2,
                    "oid": digest(name),
                }
                for name in files
            ]
        elif "/api/" in self.path:
            commit = NEWER_COMMIT if "/mirrored" in self.path else COMMIT
            body = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        data = b"GGUF" if self.path.endswith(".gguf") else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            **headers,
            "X-Repo-Commit": COMMIT,
            "Content-Length": len(data),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}
        settings["HF_HUB_DISABLE_TELEMETRY"] = "1"

        def fetch_apart(model, stderr=None, **more):
            command = [sys.executable, "-c", PROGRAM, model]
            return subprocess.check_output(
                command, env=inherited | settings | more, text=True, stderr=stderr
            ).strip()

        server.requests, server.fetch = 0, fetch_apart
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    folder = Path(hub.fetch("owner/model"))
    assert {path.name for path in folder.iterdir()} == NEEDED
    hub.requests = 0
    assert hub.fetch("owner/model") == str(folder)
    assert hub.requests == 0

    (folder / "model.safetensors").unlink()
    assert hub.fetch("owner/model") == str(folder)
    assert (folder / "model.safetensors").exists()


def test_a_mirror_whose_index_is_ahead_of_its_files_serves_the_commit_that_it_holds(hub):
    folder = Path(hub.fetch("owner/mirrored"))
    assert folder.name == COMMIT
    assert {path.name for path in folder.iterdir()} == NEEDED
    hub.requests = 0
    assert hub.fetch("owner/mirrored") == str(folder)
    assert hub.requests == 0


def test_only_the_named_quantization_is_downloaded_and_only_once(hub):
    first = Path(hub.fetch("owner/m-GGUF:q8_0"))
    snapshot = first.parents[1]
    assert first == snapshot / SPLIT[0]
    assert sorted(str(path.relative_to(snapshot)) for path in snapshot.rglob("*.*")) == SPLIT
    hub.requests = 0
    assert hub.fetch("owner/m-GGUF:Q8_0") == str(first)
    assert hub.requests == 0

    (snapshot / SPLIT[1]).unlink()
    assert hub.fetch("owner/m-GGUF:Q8_0") == str(first)
    assert (snapshot / SPLIT[1]).exists()


@pytest.mark.parametrize(
    ("model", "settings", "named"),
    [
        ("owner/absent", {}, "neither a folder nor a model"),
        ("owner/gated", {}, "is gated"),
        ("owner/model", {"HF_HUB_OFFLINE": "1"}, "the network"),
        ("owner/m-GGUF", {}, "It has Q8_0, Q4_K_M."),
        ("owner/m-GGUF:Q5_0", {}, "has no Q5_0 file. It has Q8_0, Q4_K_M."),
        ("owner/m-GGUF:Q8_0", {"HF_HUB_OFFLINE": "1"}, "the network"),
        ("owner/absent:Q8_0", {}, "neither a folder nor a model"),
    ],
)
def test_a_model_that_the_hub_withholds_gets_its_reason(hub, model, settings, named):
    assert named in hub.fetch(model, **settings)


def test_an_unreachable_hub_gets_one_message_and_no_retries(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        output = hub.fetch("owner/model", stderr=subprocess.STDOUT, HF_ENDPOINT=endpoint)
    (line,) = output.splitlines()
    assert "the network" in line


def test_a_folder_is_used_as_it_is(tmp_path):
    assert fetch(str(tmp_path)) == tmp_path


@pytest.mark.parametrize(
    "model", ["", "./absent", "/absent/model", "~absent-user/x", "a/b/c", __file__]
)
def test_a_path_that_is_no_folder_is_refused_without_asking_the_hub(model):
    with pytest.raises(EkidenError, match=r"folder|Cannot open"):
        fetch(model)
