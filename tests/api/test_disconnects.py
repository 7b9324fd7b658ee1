import pytest

from tests.support.servers import wait_for

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def total(server, read):
    return sum(read(worker) for worker in server.status()["workers"])


def generated(server):
    return total(server, lambda worker: worker["generated_tokens"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_while_decoding_aborts_every_choice(server, stream):
    before = generated(server)
    with server.abandon({"prompt": ["a b", "c d"], "n": 2, "stream": stream} | ENDLESS):
        wait_for(lambda: generated(server) > before + 8, "tokens")
    server.wait_idle()
    assert generated(server) < before + ENDLESS["max_tokens"]


@pytest.mark.parametrize("missing_bytes", [0, 10])
@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_hang_up_before_any_work_leaves_nothing(server, missing_bytes, padding):
    with server.abandon({"prompt": "a b c", "user": "x" * padding} | ENDLESS, missing_bytes):
        pass
    assert server.complete("a", max_tokens=1)["usage"]["completion_tokens"] == 1
    server.wait_idle()
    assert "Traceback" not in server.output
