"""How threads share a tape. The leader posts each record on a board, and anyone claims its tasks.

Nobody waits for a thread, only for tasks already claimed. A helper that is asleep or has lost its
core therefore costs its share of the speed, and no more.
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
_PATIENCE = _SPINS + 2000  # before a helper sleeps: about a millisecond, to bridge two steps

_peek = primitive(types.int64, None)(lambda b, word: b.load_atomic(word, "acquire", 8))
_add = primitive(types.int64, None, types.int64)(
    lambda b, word, amount: b.atomic_rmw("add", word, amount, "acq_rel")
)
_replace = primitive(types.boolean, None, types.int64, types.int64)(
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
def _perform(builder: Any, record: Any, *arguments: Any) -> None:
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
def _work(board: Ints, scratch: Floats) -> bool:
    """Claim and perform some tasks: long runs at first, short ones to finish together."""
    left = _peek(board + UNCLAIMED)
    if left == 0:
        return False
    taken = min((left - 1) // (2 * board[THREADS]) + 1, _peek(board + MOST))
    if _replace(board + UNCLAIMED, left, left - taken):
        # Read only after the claim: the record cannot change until these tasks finish.
        first = board[TASKS] - left
        _perform(as_ints(board[CURRENT]), first, first + taken, scratch)
        _add(board + FINISHED, taken)
    return True


def lead(task: int, scratch: Floats, board: Ints, tape: Ints, records: int) -> None:
    for index in range(records):
        record = tape + index * constants.RECORD_WORDS
        count, grain = as_ints(record[constants.COUNT])[0], record[constants.GRAIN]
        tasks = (count + grain - 1) // grain * record[constants.TIMES]
        if tasks <= 1 or board[THREADS] == 1:
            _perform(record, 0, tasks, scratch)
            continue
        board[CURRENT], board[TASKS], board[FINISHED] = address(record), tasks, 0
        board[MOST] = record[constants.CLAIM]
        _add(board + UNCLAIMED, tasks)
        sleepers = _peek(board + SLEEPERS)
        if sleepers > 0:
            woken = _write(board[constants.WAKE_WRITE], scratch, sleepers)
            _add(board + SLEEPERS, -max(woken, 0))
        while _work(board, scratch):
            pass
        waited = 0
        while _peek(board + FINISHED) < tasks:
            waited = _wait(waited)


def assist(task: int, scratch: Floats, board: Ints) -> None:
    """Work, and sleep on a pipe when there is none. Return when the pipe is closed."""
    while True:
        _add(board + SLEEPERS, 1)
        received = -1
        while received < 0:  # a signal interrupted the read
            received = _read(board[constants.WAKE_READ], scratch, 1)
        if received == 0:
            return
        waited = 0
        while waited < _PATIENCE:
            waited = 0 if _work(board, scratch) else _wait(waited)
