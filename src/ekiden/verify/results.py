"""Runs a check, and classifies its result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ekiden.errors import EkidenError

Verdict = Literal["ok", "broken", "unchecked"]


class BrokenError(Exception):
    """Evidence against a promise, which no other client's traffic could have caused."""


class LostError(EkidenError):
    """A request got a server error, or no answer. Once, that may be chance."""


@dataclass(frozen=True, slots=True)
class CheckResult:
    verdict: Verdict
    subject: str
    detail: str = ""


def check(subject: str, test: Callable[[], str | None]) -> CheckResult:
    """A test that cannot be carried out, as on a full queue, is `unchecked`."""
    try:
        return CheckResult("ok", subject, test() or "")
    except BrokenError as error:
        return CheckResult("broken", subject, str(error))
    except EkidenError as error:
        return CheckResult("unchecked", subject, str(error))


def retry_if_lost(test: Callable[[], str | None], control: Callable[[], object]) -> str | None:
    """Tell a server that is in trouble from one that loses just this kind of request."""
    with suppress(LostError):
        return test()
    control()
    try:
        return test()
    except LostError as error:
        control()
        raise BrokenError(f"It failed twice, while other requests were served. {error}") from None
