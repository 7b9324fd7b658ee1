"""The surface that needs no running server: Python names, `LLM` keywords, flags and variables.

Each function yields one line for each thing that a user may rely on.
"""

import inspect
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress

import ekiden
import ekiden.plugins
from tests.compatibility import checkpoints
from tests.support.servers import EKIDEN, Server, wait_for

WITH_METHODS = ("LLM", "Connector", "Store")  # the other classes are released as data
LLM_KEYWORDS = {
    "advertise_host": "127.0.0.1",
    "allowed_origins": "*",
    "api_key": "secret",
    "block_size": 32,
    "connector": ["tcp"],
    "decode": 1,
    "device": "cpu",
    "drain_seconds": 1,
    "dtype": "float32",
    "enable_prefix_caching": False,
    "enable_speculation": False,
    "engine_port": 20000,
    "host": "127.0.0.1",
    "kv_cache_memory_bytes": "16M",
    "kv_store": ["memory://?size=16MiB"],
    "lease_seconds": 1,
    "max_connections": 8,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 8,
    "max_queued_requests": 8,
    "min_remote_prefill_tokens": 0,
    "port": 0,
    "prefill": 0,
    "quantization": "int8",
    "ray_address": None,
    "role": "decode",
    "served_model_name": "name",
    "threads": 1,
    "transfer_timeout_seconds": 1,
    "worker_timeout_seconds": 1,
}


def python_names(_):
    for module in (ekiden, ekiden.plugins):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if inspect.isclass(value):
                yield from _class(path, value)


def _class(path, cls):
    if issubclass(cls, Exception):
        yield f"{path} is an exception"
        return
    for base in cls.__mro__:
        yield from (f"{path}.{name}" for name in inspect.get_annotations(base) if name[0] != "_")
    if not getattr(cls, "_is_protocol", False):
        yield from _signature(path, cls)
    if path.endswith(WITH_METHODS):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if name in ("__enter__", "__exit__"):
                yield f"{path}.{name}"
            elif name[0] != "_":
                yield from _signature(f"{path}.{name}", method)


def _signature(path, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind, name = parameter.kind, parameter.name
        if name == "self" or kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if kind != parameter.POSITIONAL_ONLY:
            yield f"{path}({name}=)"
        if kind != parameter.KEYWORD_ONLY:
            yield f"{path}({name}) at position {position}"
        if parameter.default is parameter.empty:
            required.append(name)
        else:
            yield f"{path}({name}) defaults to {parameter.default!r}"
    yield f"{path}() requires {required}"


def llm_keywords(folder):
    """A keyword is taken if `LLM` gets as far as the model, which is an empty folder."""

    def error(**keywords):
        try:
            ekiden.LLM(folder, **keywords)
        except (ekiden.EkidenError, TypeError) as error:
            return str(error)

    assert error(no_such_keyword=1) != error()
    for name, value in LLM_KEYWORDS.items():
        if error(**{name: value}) == error():
            yield f"LLM({name}={value!r})"


def flags(_):
    top = _help(*EKIDEN)
    yield from _flags("ekiden", top)
    yield from _flags("ekiden.plugins", _help(sys.executable, "-m", "ekiden.plugins"))
    for command in re.findall(r"^    (\w+)  ", top, re.MULTILINE):
        yield from _flags(f"ekiden {command}", _help(*EKIDEN, command))


def _help(*command):
    plain = os.environ | {"COLUMNS": "1000", "NO_COLOR": "1"}
    return subprocess.check_output([*command, "--help"], env=plain, text=True)


def _flags(command, text):
    entries = re.findall(r"^  (-\S.*?|[A-Z_]+)(?:$|  )(.*(?:\n {8,}.*)*)", text, re.MULTILINE)
    for invocation, description in entries:
        for name in re.findall(r"(?:^|, )(-[\w-]+|[A-Z_]+$)", invocation):
            yield f"{command} {name}"
            for choices in re.findall(r"\{(.*?)\}", invocation):
                yield from (f"{command} {name} {choice}" for choice in choices.split(","))
            for number in re.findall(r"\(default: (\d+(?:\.\d+)?)\)", description):
                yield f"{command} {name} defaults to {float(number):g}"


def variables(folder):
    """Each is shown to have an effect. EKIDEN_API_KEY is among the routes, as it needs a server."""
    model = checkpoints.build("llama", folder / "model")

    server = Server(model=model, env={"EKIDEN_CLUSTER_KEY": "too short"})
    try:
        wait_for(lambda: server.process.poll() or "Ready" in server.output, "a start", 120)
        if server.process.poll() and "EKIDEN_CLUSTER_KEY" in server.output:
            yield "EKIDEN_CLUSTER_KEY"
    finally:
        server.stop()

    with Server(model=model, env={"EKIDEN_CACHE_DIR": str(folder / "cache")}):
        if any(path.is_file() for path in (folder / "cache").rglob("*")):
            yield "EKIDEN_CACHE_DIR"

    with socket.create_server(("127.0.0.1", 0)) as redis, suppress(TimeoutError):
        url = f"redis://127.0.0.1:{redis.getsockname()[1]}"
        with Server("--kv-store", url, model=model, env={"EKIDEN_REDIS_PASSWORD": "sesame"}):
            redis.settimeout(10)
            with redis.accept()[0] as connection:
                if b"sesame" in connection.recv(4096):
                    yield "EKIDEN_REDIS_PASSWORD"
