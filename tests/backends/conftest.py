from pkgutil import resolve_name

import pytest

from tests.support import interpreter
from tests.support.disk_cache import weights_cache  # noqa: F401


@pytest.fixture(params=["cpu", "cuda"])
def make(request):
    """Each back end's class in turn."""
    if request.param == "cuda":
        pytest.importorskip("triton")
        interpreter.tune()
    return resolve_name(f"ekiden.backends.{request.param}.device:{request.param.title()}Device")
