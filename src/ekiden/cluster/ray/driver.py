"""Ray's driver. It lives until its standard input closes, and its actors end when it does."""

import asyncio
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
import ray

from ekiden.cluster.ray.actor_handle import ActorHandle
from ekiden.cluster.ray.messages import Connected, Plan, Refused, Report, Start
from ekiden.cluster.ray.resources import WorkerResources, choose
from ekiden.errors import EkidenError
from ekiden.ipc import addresses
from ekiden.ipc.child_process import take_output

DIAL_SECONDS = 5.0
FREE_SECONDS = 3.0  # Ray takes a moment to see that a server which just stopped has let go
STOP_SECONDS = 8.0
CHECK_SECONDS = 2.0
MAX_ERROR_CHARACTERS = 2000


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    plan = msgspec.json.decode(line, type=Plan)
    to_parent = take_output()

    def report(message: Report) -> None:
        if isinstance(message, Refused):
            message = Refused(message.name, message.error[:MAX_ERROR_CHARACTERS])
        with suppress(BrokenPipeError):
            os.write(to_parent, b"\n" + msgspec.json.encode(message) + b"\n")

    try:
        asyncio.run(_run(plan, report))
    except EkidenError as error:
        report(Refused(None, str(error)))
    except BaseException:
        logging.exception("Ray's driver has failed.")
        os._exit(1)
    os._exit(0)


async def _run(plan: Plan, report: Callable[[Report], None]) -> None:
    loop, joined = asyncio.get_running_loop(), threading.Event()
    orders: asyncio.Queue[Start | None] = asyncio.Queue()

    def read_orders() -> None:
        for line in sys.stdin.buffer:
            loop.call_soon_threadsafe(orders.put_nowait, msgspec.json.decode(line, type=Start))
        if joined.is_set():
            loop.call_soon_threadsafe(orders.put_nowait, None)
            time.sleep(STOP_SECONDS)
        os._exit(0)  # even if a call into Ray is stuck

    threading.Thread(target=read_orders, daemon=True).start()
    _join(plan.address)
    needs = _measure(plan)
    joined.set()
    threading.Thread(target=_exit_with_cluster, daemon=True).start()
    keepers = {name: ActorHandle(name, plan, needs, report) for name in plan.workers}
    report(Connected(needs))
    async with asyncio.TaskGroup() as group:
        while order := await orders.get():
            keepers[order.name].start(group)
        await asyncio.gather(*(keeper.stop() for keeper in keepers.values()))


def _join(address: str) -> None:
    if address != "auto":
        try:  # Ray itself would go on trying for minutes
            socket.create_connection(addresses.split(address), DIAL_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise EkidenError(
                f"Cannot reach a Ray cluster at {address} ({error}). Start one with "
                "`ray start --head`, and give --ray-address the address that it prints."
            ) from None
    try:
        with _silence():
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many unrelated types
        reason = " ".join(str(error.__cause__ or error).split())
        raise EkidenError(
            f"Cannot join the Ray cluster at {address}. This host must be one of its nodes, "
            f"with the same Python and Ray. Ray says: {reason}"
        ) from None


def _measure(plan: Plan) -> WorkerResources:
    options, deadline = next(iter(plan.workers.values())), time.monotonic() + FREE_SECONDS
    while True:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        try:
            return choose(options, len(plan.workers), nodes, ray.available_resources())
        except EkidenError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def _exit_with_cluster() -> None:
    """A driver that has lost its node or its cluster stays up, but can never place anything."""
    here = ray.get_runtime_context().get_node_id()
    with suppress(Exception):  # raised once Ray has given up on the head, or found a new one
        while any(node["Alive"] and node["NodeID"] == here for node in ray.nodes()):
            time.sleep(CHECK_SECONDS)
    print("This host is no longer a node of the Ray cluster.", file=sys.stderr, flush=True)
    os._exit(1)


@contextmanager
def _silence() -> Iterator[None]:
    """Ray's native code logs each failed attempt to connect."""
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


if __name__ == "__main__":
    main()
