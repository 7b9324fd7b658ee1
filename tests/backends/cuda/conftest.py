import pytest

from tests.support import interpreter


@pytest.fixture(autouse=True)
def _needs_triton():
    pytest.importorskip("triton")
    interpreter.tune()
