"""The flags that set `Options`."""

import argparse
import os
from collections.abc import Container
from typing import Any

from ekiden.config.options import PART_OF, Options, flag, make_options

# Heading: {field of Options: (type or choices, placeholder, help)}.
_FLAGS: dict[str, dict[str, tuple[Any, str | None, str]]] = {
    "HTTP": {
        "host": (str, "HOST", "the address to listen on"),
        "port": (int, "PORT", "the port to listen on; 0 picks a free one"),
        "api_key": (str, "KEY", "required on every route but /health (default: $EKIDEN_API_KEY)"),
        "served_model_name": (str, "NAME", "the name that clients ask for (default: MODEL)"),
        "allowed_origins": (str, "URL,...", "web pages that may call the API (CORS); * is any"),
        "max_connections": (int, "N", "most HTTP connections; idle ones make way for new ones"),
        "max_queued_requests": (int, "N", "prompts in progress beyond this many get a 429"),
        "drain_seconds": (float, "S", "how long running requests may go on after SIGTERM"),
    },
    "workers": {
        "prefill": (int, "N", "start this many prefill workers"),
        "decode": (int, "N", "start this many decode workers"),
        "role": (("prefill", "decode", "both"), None, "be one worker for an outside router"),
        "threads": (int, "N", "for each engine (default: the cores, divided among the engines)"),
        "advertise_host": (str, "HOST", "the address at which other hosts reach this worker"),
        "engine_port": (int, "PORT", "engines take two ports each from here up (default: any)"),
        "ray_address": (str, "ADDRESS", "run the workers on this Ray cluster: HOST:PORT or auto"),
        "min_remote_prefill_tokens": (
            int,
            "N",
            "with fewer uncached tokens, the decoder prefills; 0 always hands off",
        ),
        "lease_seconds": (float, "S", "how long an exported cache is kept without a renewal"),
        "transfer_timeout_seconds": (float, "S", "a slower transfer gives way to a recompute"),
        "worker_timeout_seconds": (float, "S", "a worker that is silent for this long is failed"),
    },
    "each engine": {
        "device": (("auto", "cpu", "cuda"), None, "auto is cuda, given its extra and a GPU"),
        "dtype": (("auto", "float32"), None, "auto keeps the checkpoint's precision"),
        "quantization": (("int8",), None, "round the weights at load: faster, on the CPU only"),
        "max_model_len": (int, "N", "most tokens in prompt and answer (default: the model's)"),
        "max_num_seqs": (int, "N", "most sequences that run at once"),
        "max_num_batched_tokens": (int, "N", "most tokens in one step"),
        "block_size": (int, "N", "tokens in a cache block"),
        "kv_cache_memory_bytes": (str, "SIZE", "like 512M or 4GiB (default: from free memory)"),
        "enable_prefix_caching": (bool, None, "reuse earlier prompts' cache (default: on)"),
        "enable_speculation": (bool, None, "guess tokens that repeat the context (default: on)"),
    },
    "connectors and stores": {
        "connector": (list, "NAME", "tcp, nixl, mooncake or a plug-in's; repeats (default: tcp)"),
        "kv_store": (
            list,
            "URL",
            "memory://?size=2GiB, file:///dir?size=20GiB, redis://host:port or "
            "mooncake://host:port; repeats, nearest first",
        ),
        "kv_transfer_config": (str, "JSON", "vLLM's spelling of --role and --connector"),
    },
    "speech": {
        "voice": (list, "NAME|PATH", "speak with this Piper voice; may be repeated"),
        "pipeline": (str, "FILE", "a TOML file of speech settings, or of a codec for the tokens"),
    },
}

FIELDS = (*PART_OF, "kv_transfer_config")  # which only sets other fields


def add_flags(parser: argparse.ArgumentParser, fields: Container[str]) -> None:
    defaults = Options().flat()
    for heading, flags in _FLAGS.items():
        group = parser.add_argument_group(heading)
        for name, (kind, placeholder, text) in flags.items():
            if name not in fields:
                continue
            if kind is bool:
                group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
                continue
            if kind is list:
                group.add_argument(flag(name), action="append", metavar=placeholder, help=text)
                continue
            if default := defaults.get(name):
                text += f" (default: {default})"
            accepted: dict[str, Any] = {"choices" if isinstance(kind, tuple) else "type": kind}
            group.add_argument(flag(name), metavar=placeholder, help=text, **accepted)


def read_options(arguments: argparse.Namespace, **fixed: object) -> Options:
    given = {name: getattr(arguments, name, None) for name in FIELDS} | fixed
    if given["api_key"] is None:
        given["api_key"] = os.environ.get("EKIDEN_API_KEY") or None
    return make_options(**{name: value for name, value in given.items() if value is not None})
