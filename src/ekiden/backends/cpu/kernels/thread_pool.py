"""The thread pool. The main thread publishes each record in shared state, and all claim its tasks.

There is no barrier: the main thread waits only for tasks already claimed. A worker that is asleep
or descheduled therefore costs its share of the speed, and no more.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ekiden.backends.cpu import constants
from ekiden.backends.cpu.constants import (
    CURRENT,
    FINISHED,
    MOST,
    SLEEPERS,
    TASKS,
    THREADS,
    UNCLAIMED,
)
from ekiden.backends.cpu.kernels.simd import (
    I32,
    I64,
    Floats,
    Ints,
    address,
    as_ints,
    call,
    inline,
    primitive,
)

_SPINS = 200  # before a waiting thread starts to offer its core to others
_WAITS_BEFORE_SLEEP = (
    _SPINS + 2000
)  # before a worker sleeps: about a millisecond, to bridge two steps

_atomic_load = primitive(types.int64, None)(lambda b, word: b.load_atomic(word, "acquire", 8))
_atomic_add = primitive(types.int64, None, types.int64)(
    lambda b, word, amount: b.atomic_rmw("add", word, amount, "acq_rel")
)
_compare_and_swap = primitive(types.boolean, None, types.int64, types.int64)(
    lambda b, word, old, new: b.extract_value(b.cmpxchg(word, old, new, "acq_rel", "acquire"), 1)
)
_relax = primitive(types.void)(lambda b: call(b, "ekiden_relax", ir.VoidType()))
_yield = primitive(types.void)(lambda b: call(b, "sched_yield", I32))
_read = primitive(types.int64, types.int32, None, types.int64)(
    lambda b, *arguments: call(b, "read", I64, *arguments)
)
_write = primitive(types.int64, types.int32, None, types.int64)(
    lambda b, *arguments: call(b, "write", I64, *arguments)
)


@primitive(types.void, None, types.int64, types.int64, None)
def _run_tasks(builder: Any, record: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [record.type, *(value.type for value in arguments)])
    kernel = builder.load(builder.gep(record, [I64(constants.KERNEL)]))
    builder.call(builder.inttoptr(kernel, kind.as_pointer()), [record, *arguments])


@inline
def _wait(waited: int) -> int:
    if waited < _SPINS:
        _relax()
    else:
        _yield()
    return waited + 1


@inline
def _work(shared: Ints, scratch: Floats) -> bool:
    """Claim and perform some tasks: guided self-scheduling, so that threads finish together."""
    left = _atomic_load(shared + UNCLAIMED)
    if left == 0:
        return False
    taken = min((left - 1) // (2 * shared[THREADS]) + 1, _atomic_load(shared + MOST))
    if _compare_and_swap(shared + UNCLAIMED, left, left - taken):
        # Read only after the claim: the record cannot change until these tasks finish.
        first = shared[TASKS] - left
        _run_tasks(as_ints(shared[CURRENT]), first, first + taken, scratch)
        _atomic_add(shared + FINISHED, taken)
    return True


def run_main(task: int, scratch: Floats, shared: Ints, graph: Ints, records: int) -> None:
    for index in range(records):
        record = graph + index * constants.RECORD_WORDS
        count, grain = as_ints(record[constants.COUNT])[0], record[constants.GRAIN]
        tasks = (count + grain - 1) // grain * record[constants.TIMES]
        if tasks <= 1 or shared[THREADS] == 1:
            _run_tasks(record, 0, tasks, scratch)
            continue
        shared[CURRENT], shared[TASKS], shared[FINISHED] = address(record), tasks, 0
        shared[MOST] = record[constants.CLAIM]
        _atomic_add(shared + UNCLAIMED, tasks)
        sleepers = _atomic_load(shared + SLEEPERS)
        if sleepers > 0:
            woken = _write(shared[constants.WAKE_WRITE], scratch, sleepers)
            _atomic_add(shared + SLEEPERS, -max(woken, 0))
        while _work(shared, scratch):
            pass
        waited = 0
        while _atomic_load(shared + FINISHED) < tasks:
            waited = _wait(waited)


def run_worker(task: int, scratch: Floats, shared: Ints) -> None:
    """Work, and sleep on a pipe when there is none. Return when the pipe is closed."""
    while True:
        _atomic_add(shared + SLEEPERS, 1)
        received = -1
        while received < 0:  # a signal interrupted the read
            received = _read(shared[constants.WAKE_READ], scratch, 1)
        if received == 0:
            return
        waited = 0
        while waited < _WAITS_BEFORE_SLEEP:
            waited = 0 if _work(shared, scratch) else _wait(waited)
