"""Reads a worker's profile: measured, from a running server, or stated, in a JSON file."""

import json
import math
from difflib import get_close_matches
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from ekiden.errors import EkidenError
from ekiden.http_client import ApiClient
from ekiden.protocol.costs import Costs
from ekiden.protocol.status import WorkerProfile
from ekiden.text_files import read_text

MAX_FILE_BYTES = 2**20
MAX_COST_SECONDS = 60


class _Worker(Struct):
    profile: WorkerProfile | None = None


class _Status(Struct):
    workers: list[_Worker]


def fetch_profile(url: str, api_key: str | None) -> WorkerProfile:
    """That of the server's first worker. It gets more exact as the worker serves traffic."""
    workers = ApiClient(url, api_key).read("/status", _Status).workers
    if profile := next((worker.profile for worker in workers if worker.profile), None):
        return _checked(profile, url)
    raise EkidenError(f"No worker of {url} has a profile. Is one ready, and of this release?")


def read_profile(path: Path) -> WorkerProfile:
    try:
        fields = json.loads(read_text(path, MAX_FILE_BYTES))
        if isinstance(fields, dict):
            _refuse_unknown(fields, WorkerProfile, path)
            _refuse_unknown(fields.get("costs"), Costs, path)
        return _checked(msgspec.convert(fields, WorkerProfile, strict=False), path)
    except json.JSONDecodeError as error:
        raise EkidenError(f"{path} is not a worker profile, nor JSON: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise EkidenError(f"{path} is not a worker profile: {error}.") from None


def _refuse_unknown(fields: object, struct: type[Struct], path: Path) -> None:
    """A misspelt cost would otherwise be zero."""
    known = struct.__struct_fields__
    for name in fields if isinstance(fields, dict) else ():
        if name not in known:
            choices = ", ".join(get_close_matches(name, known, 1) or known)
            raise EkidenError(f"{path} has an unknown field {name[:40]!r}. Try: {choices}.")


def _checked(profile: WorkerProfile, source: object) -> WorkerProfile:
    for name, seconds in asdict(profile.costs).items():
        if not (math.isfinite(seconds) and 0 <= seconds <= MAX_COST_SECONDS):
            raise EkidenError(
                f"In {source}, costs.{name} is {seconds:g}, "
                f"but must be 0 to {MAX_COST_SECONDS} seconds."
            )
    if not profile.costs.decode(1, 0):
        raise EkidenError(f"In {source}, a step takes no time. Give costs.step or costs.token.")
    return profile
