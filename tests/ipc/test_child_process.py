"""Both ends of the parent-child protocol, with a small real child."""

import asyncio
import os
import signal

import psutil
import pytest
from msgspec import Struct

from ekiden.errors import EkidenError
from ekiden.ipc.child_process import ChildLostError, ChildProcess
from ekiden.ipc.restart import keep_running

CHILD = """
import os, time
from msgspec import Struct
from ekiden.errors import EkidenError
from ekiden.ipc.child_process import run_child

class Text(Struct, tag=True):
    text: str

def main(parent, message):
    print("A stray line", flush=True)
    if message.text == "refuse":
        raise EkidenError("Not that.")
    if message.text == "crash":
        os._exit(7)
    if message.text != "hang":
        parent.send(Text(str(os.getpid())))
    while message.text == "echo":
        parent.send(parent.receive())
    time.sleep(60)

run_child("The child", Text, main)
"""


class Text(Struct, tag=True):
    text: str


@pytest.fixture
def run(tmp_path):
    """Run `scenario(child)`, and stop the child afterwards."""
    (tmp_path / "child.py").write_text(CHILD)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))

    async def guarded(scenario):
        child = ChildProcess("The child", "child", Text, PYTHONPATH=path)
        try:
            return await scenario(child)
        finally:
            await child.stop()

    return lambda scenario: asyncio.run(guarded(scenario))


def test_messages_of_any_size_arrive_whole_and_in_order(run):
    messages = [Text("é\n" * size) for size in (0, 1, 2**20, 3)]

    async def scenario(child):
        await child.start(Text("echo"))
        for message in messages:
            child.send(message)
        return [await child.receive() for _ in messages]

    assert run(scenario) == messages


def test_what_a_child_prints_goes_to_standard_error(run, capfd):
    run(lambda child: child.start(Text("echo")))
    assert tuple(capfd.readouterr()) == ("", "A stray line\n")


def test_a_childs_error_at_the_start_is_raised_in_the_parent(run):
    with pytest.raises(EkidenError, match=r"^Not that\.$"):
        run(lambda child: child.start(Text("refuse")))


def test_a_crash_at_the_start_gives_its_exit_code(run):
    with pytest.raises(ChildLostError, match="The child exited with code 7 while it was starting"):
        run(lambda child: child.start(Text("crash")))


def test_a_child_that_hangs_at_the_start_is_ended(run):
    with pytest.raises(ChildLostError, match="while it was starting"):
        run(lambda child: child.start(Text("hang"), timeout_seconds=0.05))


def test_a_stuck_child_exits_by_itself_when_its_socket_closes(run):
    async def scenario(child):
        await child.start(Text("stuck"))
        return await child.stop(grace_seconds=30)

    assert run(scenario) == "exited with code 0"


def test_a_frozen_child_is_killed(run):
    async def scenario(child):
        process = psutil.Process(int((await child.start(Text("echo"))).text))
        process.suspend()
        while process.status() != psutil.STATUS_STOPPED:
            await asyncio.sleep(0.01)
        return await child.stop(grace_seconds=0.05)

    assert run(scenario) == "was killed by signal 9"


def test_a_killed_child_is_restarted_even_after_a_failed_attempt(run, caplog):
    async def scenario(child):
        setups, back = iter(["refuse", "echo"]), asyncio.Event()

        class Supervised:
            watch, kill = child.wait, child.stop

            async def restart(self):
                await child.start(Text(next(setups)))
                back.set()

        await child.start(Text("echo"))
        supervising = asyncio.create_task(keep_running("The child", Supervised()))
        child.send_signal(signal.SIGKILL)
        await back.wait()
        supervising.cancel()
        child.send(Text("Hello"))
        return await child.receive()

    assert run(scenario) == Text("Hello")
    assert caplog.messages == [
        "The child was killed by signal 9. Restarting it.",
        "Cannot restart the child: Not that.",
    ]
