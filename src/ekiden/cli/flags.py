"""The flags that `serve` and `route` share, generated from the parts of `Options`."""

import argparse
import os
from collections.abc import Container

from ekiden.config.flags import flags_of
from ekiden.config.options import PART_OF, PARTS, Options, make_options

# The heading in `--help` of each part, in order.
_HEADINGS = {
    "server": "HTTP",
    "network": "addresses",
    "cluster": "workers",
    "model": "model",
    "cache": "KV cache",
    "scheduler": "scheduler",
    "transfer": "KV transfer and stores",
    "speech": "speech",
}

FIELDS = (*PART_OF, "kv_transfer_config")  # the last only sets other fields


def add_flags(parser: argparse.ArgumentParser, fields: Container[str]) -> None:
    for part, heading in _HEADINGS.items():
        group = parser.add_argument_group(heading)
        for name, flag in flags_of(PARTS[part]).items():
            if name in fields and name != "model":  # which is positional
                flag.add_to(group)
        if part == "transfer" and "kv_transfer_config" in fields:
            text = "vLLM's spelling of --role and --connector"
            group.add_argument("--kv-transfer-config", metavar="JSON", help=text)


def read_options(arguments: argparse.Namespace, **fixed: object) -> Options:
    given = {name: getattr(arguments, name, None) for name in FIELDS} | fixed
    if given["api_key"] is None:
        given["api_key"] = os.environ.get("EKIDEN_API_KEY") or None
    return make_options(**given)
