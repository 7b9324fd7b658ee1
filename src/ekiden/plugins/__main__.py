"""Check a connector or a store, for real, against the contract that engines rely on."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any

from ekiden.errors import EkidenError
from ekiden.kv_transfer import registry
from ekiden.plugins import _connector_contract, _store_contract
from ekiden.plugins._harness import ContractError, Harness


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ekiden.plugins", description=__doc__)
    parser.add_argument("subject", metavar="NAME_OR_URL", help="as for --connector or --kv-store")
    subject: str = parser.parse_args().subject
    try:
        if "://" in subject:
            registry.check([], [subject])
            return _run(_store_contract.CHECKS, lambda: closing(registry.open_store(subject)))
        registry.check([subject], [])
        return _run(_connector_contract.CHECKS, partial(Harness, subject))
    except EkidenError as error:
        print("error:", error, file=sys.stderr)
        return 1


def _run(
    checks: list[Callable[[Any], None]], opening: Callable[[], AbstractContextManager[Any]]
) -> int:
    failures = 0
    with opening() as subject:
        for check in checks:
            name = check.__name__.replace("_", " ")
            try:
                check(subject)
                print(f"ok      {name}", flush=True)
            except Exception as error:
                failures += 1
                why = error if isinstance(error, ContractError) else traceback.format_exc()
                print(f"FAILED  {name}: {why}", flush=True)
    print(f"{len(checks) - failures} passed, {failures} failed", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    os._exit(main())  # as an engine does, whatever threads a library has left
