"""One small call for each of many files: in threads where they wait for a server, and else one after another."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from featcache.storage import Store

T = TypeVar("T")
U = TypeVar("U")

_THREADS = 32
_ON_A_MOUNT = 8  # threads
_TRIALS = 9


def map_files(store: Store, call: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Threads that never wait only fight for the interpreter, so the first calls show whether a folder is a mount."""
    if not store.is_local:
        return in_threads(_THREADS, call, items)
    results = []
    waited = 0
    for item in items[:_TRIALS]:
        started, worked = time.perf_counter(), time.thread_time()
        results.append(call(item))
        waited += time.perf_counter() - started > 2 * (time.thread_time() - worked)
    rest = items[_TRIALS:]
    if 2 * waited < _TRIALS:
        return results + [call(item) for item in rest]
    step = max(1, -(-len(rest) // _ON_A_MOUNT))
    parts = [rest[first : first + step] for first in range(0, len(rest), step)]
    done = in_threads(_ON_A_MOUNT, lambda some: list(map(call, some)), parts)
    return results + [result for part in done for result in part]


def in_threads(count: int, call: Callable[[T], U], items: Sequence[T]) -> list[U]:
    from concurrent.futures import ThreadPoolExecutor  # workers, and most local builds, need none

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(call, items))
