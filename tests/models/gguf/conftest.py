import pytest


@pytest.fixture(autouse=True)
def _own_cache(weights_cache):
    """Throw-away files leave nothing in the usual cache."""
