import pytest

from tests.support.servers import Server


@pytest.fixture(scope="session")
def guarded():
    """A decode worker with a key, its own name, a short queue and room for about 700 tokens."""
    flags = ("--role", "decode", "--served-model-name", "relay's model", "--max-queued-requests", 3)
    with Server(*flags, "--kv-cache-memory-bytes", "16M", api_key="sk-test-secret") as server:
        yield server
        assert "Traceback" not in server.output, server.output


@pytest.fixture(params=["lone", "split"])
def server(request):
    """Each route in turn. Nothing may be held afterwards."""
    server = request.getfixturevalue(request.param)
    yield server
    server.wait_idle()
