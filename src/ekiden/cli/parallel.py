"""Maps a function over a process pool, with a progress bar."""

import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def in_parallel(
    function: Callable[[T], R], items: Sequence[T], jobs: int, unit: str, items_per_task: int = 1
) -> Iterator[Iterable[R]]:
    """The results, in order. Leaving the block stops the pool."""
    with ExitStack() as stack:
        results: Iterator[R] = map(function, items)
        if jobs > 1:
            pool = multiprocessing.Pool(jobs, signal.signal, (signal.SIGINT, signal.SIG_IGN))
            results = stack.enter_context(pool).imap(function, items, items_per_task)
        yield stack.enter_context(
            tqdm(results, total=len(items), unit=unit, disable=None, leave=False)
        )
