"""What an engine relies on in a store. It needs 32 MiB, uses random keys, and deletes them."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ekiden.kv_transfer.base import Store
from ekiden.plugins._harness import expect


def lacks_what_it_was_never_given(store: Store) -> None:
    with _entries(store, [1, 1]) as entries:
        _holds(store, dict.fromkeys(entries))


def returns_small_and_large_values_unchanged(store: Store) -> None:
    with _entries(store, [21, 360 * 1024 + 20, 20 * 2**20 + 1]) as entries:
        for key, value in entries.items():
            store.put({key: value})
        _holds(store, {**entries})


def answers_a_long_mixed_batch_in_order(store: Store) -> None:
    with _entries(store, range(100, 356)) as entries:
        kept = dict(list(entries.items())[::3])
        store.put(kept)
        _holds(store, {key: kept.get(key) for key in reversed(entries)})


def takes_the_same_entry_twice(store: Store) -> None:
    with _entries(store, [1000, 1000]) as entries:
        store.put(dict([next(iter(entries.items()))]))
        store.put(entries)
        _holds(store, {**entries})


def takes_a_new_value_after_a_read_and_a_delete(store: Store) -> None:
    with _entries(store, [1000, 1000]) as entries:
        damaged, other = entries
        store.put(entries)
        store.get([damaged])
        store.delete([secrets.token_hex(32), damaged])
        _holds(store, {damaged: None, other: entries[other]})
        store.put({damaged: b"mended"})
        _holds(store, {damaged: b"mended"})


def serves_several_threads_at_once(store: Store) -> None:
    def work(_: int) -> None:
        with _entries(store, [50_000] * 8) as entries:
            store.put(entries)
            _holds(store, {**entries})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(24)))


@contextmanager
def _entries(store: Store, sizes: Sequence[int]) -> Iterator[dict[str, bytes]]:
    entries = {secrets.token_hex(32): os.urandom(size) for size in sizes}
    try:
        yield entries
    finally:
        store.delete(list(entries))


def _holds(store: Store, wanted: dict[str, bytes | None]) -> None:
    keys, values = list(wanted), list(wanted.values())
    expect(list(store.has(keys)) == [v is not None for v in values], "has() gave a wrong answer")
    expect(list(store.get(keys)) == values, "get() gave a wrong answer")


CHECKS: list[Callable[[Store], None]] = [
    lacks_what_it_was_never_given,
    returns_small_and_large_values_unchanged,
    answers_a_long_mixed_batch_in_order,
    takes_the_same_entry_twice,
    takes_a_new_value_after_a_read_and_a_delete,
    serves_several_threads_at_once,
]
