from functools import partial

import pytest

from tests.support import interpreter
from tests.support.disk_cache import weights_cache  # noqa: F401
from tests.support.ops_harness import OpsHarness


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def make(request, tmp_path, weights_cache):  # noqa: F811
    """Makes an `OpsHarness` for each back end in turn."""
    if request.param == "cuda":
        pytest.importorskip("triton")
        interpreter.tune()
    return partial(OpsHarness, request.param, tmp_path)
