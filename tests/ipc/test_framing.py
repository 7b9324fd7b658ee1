import random
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden.ipc.framing import MAX_MESSAGE_BYTES, FramingError, encode, take_messages
from ekiden.protocol.events import Received
from ekiden.protocol.messages import Message, Ping, Submit
from tests.support.core_harness import CLIENT, HYBRID, generate, pair, prompt


def real_traffic():
    rig, _, _ = pair(HYBRID)
    submit = Submit(generate("b", prompt(9), choices=(0, 1), ticket=rig.export("P", prompt(9))))
    rig.hand_off(generate("a", prompt(20, variant=1)))
    rig.send("D", submit, Ping())
    return [submit] * 8 + rig.seen(get_args(Message))


TRAFFIC = real_traffic()


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 300))
def test_messages_arrive_whole_however_the_bytes_are_cut(size):
    data, buffer, received = encode(TRAFFIC), bytearray(), []
    for start in range(0, len(data), size):
        buffer += data[start : start + size]
        received += take_messages(buffer)
    assert (received, buffer) == (TRAFFIC, b"")


def test_a_damaged_message_is_refused_or_harmless():
    rng, refused, accepted = random.Random(0), 0, 0
    rig, _, _ = pair(HYBRID)
    for _ in range(5000):
        body = bytearray(encode([rng.choice(TRAFFIC)])[4:])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(body))
            body[at : at + rng.choice((0, 1, 1, 1, 4))] = rng.randbytes(rng.choice((0, 1, 1, 1)))
        try:
            (message,) = take_messages(bytearray(len(body).to_bytes(4, "big") + body))
        except FramingError:
            refused += 1
            continue
        accepted += 1
        rig.tell("D", Received(CLIENT, message))
        rig.settle()
    assert min(refused, accepted) > 200
    rig.wait(1000)
    request = generate("afterwards", prompt(30))
    rig.hand_off(request)
    rig.assert_exact(request)


def test_an_oversized_message_is_refused_before_it_is_read():
    with pytest.raises(FramingError, match="bytes"):
        take_messages(bytearray((MAX_MESSAGE_BYTES + 1).to_bytes(4, "big")))


def test_deep_nesting_is_refused():
    body = b"\x82\xa4type\xa4Ping\xa1x" + b"\x91" * 10**6 + b"\xc0"
    with pytest.raises(FramingError):
        take_messages(bytearray(len(body).to_bytes(4, "big") + body))
