"""Nothing that was released may go. Additions pass."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.compatibility.checkpoints import DATA
from tests.compatibility.surface import KINDS

SLOW = ("variables", "speech")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts each server once, on first use."""
    with ExitStack() as stack:
        yield cache(lambda setup: stack.enter_context(setup(tmp_path_factory.mktemp("surface"))))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.slow if kind in SLOW else ()) for kind in KINDS]
)
def test_nothing_released_is_gone(kind, start):
    observe, setup = KINDS[kind]
    released = set((DATA / "surface" / f"{kind}.txt").read_text().splitlines())
    gone = released - set(observe(start(setup)))
    assert not gone, "Released, but gone or changed:\n" + "\n".join(sorted(gone))
