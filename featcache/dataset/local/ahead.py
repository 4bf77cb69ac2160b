"""Having all of a batch's reads under way at once, and the next batch's, where reads wait for a disk.

A warm cache is only watched. When reads begin to wait, they are announced to the system first, which costs a call for
each. Where they still wait one by one, as on a mount that is slow to open a file or that ignores announcements,
threads make them.
"""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from featcache.dataset.local.files import LocalFiles
from featcache.format.chunks.chunk_file import Chunk

Wanted = Sequence[tuple[LocalFiles, int, int]]  # each chunk's files, its shard, and its row there

_CAN_ANNOUNCE = hasattr(os, "posix_fadvise")
# Batches that are announced after the last wait. Announced reads may all arrive in time though the cache is still cold,
# and only a batch without announcements shows that. Each time that one does, the next such trial is put off for longer.
_FIRST_MEMORY, _LONGEST_MEMORY = 16, 4096
_TRIAL = 2  # batches that are watched after those, of which the first may have been announced
_WATCHED = 8  # one batch in so many, while the cache is warm
_BY_CHANCE = 1  # waits that a warm batch may have too: for another thread, or for a page of memory
_SLOW = 250e-6 if _CAN_ANNOUNCE else 0  # seconds of waiting for each chunk, above which threads are quicker
_THREADS = 16
_FIRST_SPELL, _LONGEST_SPELL = 16, 1024  # batches that threads read, before one is tried without them


class _Waits(NamedTuple):
    """How this thread has waited so far."""

    blocks: int  # that were read from a disk
    sleeps: int  # which is how a network mount's reads show
    seconds: float  # off the processor, from some moment on


def _waits() -> _Waits:
    if sys.platform == "win32":
        return _Waits(0, 0, 0.0)
    import resource

    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return _Waits(usage.ru_inblock, usage.ru_nvcsw, time.perf_counter() - time.thread_time())


class _Begun(NamedTuple):
    rows: bytes
    pid: int  # a fork has none of its parent's threads
    chunks: Iterator[Chunk] | None  # from threads. Announced ones are still to be read.


class ReadAhead:
    def __init__(self) -> None:
        self._batches = 0
        self._cold_until = 1  # the first batch that is taken to be warm
        self._memory = _FIRST_MEMORY
        self._threads_until = 0
        self._spell = _FIRST_SPELL
        self._begun: deque[_Begun] = deque(maxlen=2)

    @property
    def is_cold(self) -> bool:
        return self._batches < self._cold_until

    def expect(self, rows: bytes, wanted: Wanted) -> None:
        """Begin the reads of a batch that is to come."""
        before = _waits()
        self._begun.append(_Begun(rows, os.getpid(), self._begin(wanted)))
        self._judge(before, len(wanted))

    @contextmanager
    def reading(self, rows: bytes, list_wanted: Callable[[], Wanted]) -> Iterator[Iterator[Chunk] | None]:
        """Entered round each batch. Gives its chunks if threads read them, and None if the caller is to."""
        if self._batches >= self._cold_until + _TRIAL and self._batches % _WATCHED:
            self._batches += 1
            yield None
            return
        before = _waits()
        wanted = list_wanted()
        chunks = None
        if self.is_cold:
            begun = self._take(rows)
            chunks = begun.chunks if begun else self._begin(wanted)
        yield chunks
        self._batches += 1
        if chunks is None:
            self._judge(before, len(wanted))

    def _take(self, rows: bytes) -> _Begun | None:
        for begun in list(self._begun):
            if (begun.rows, begun.pid) == (rows, os.getpid()):
                try:
                    self._begun.remove(begun)
                except ValueError:  # another thread reads the same batch
                    return None
                return begun
        return None

    def _begin(self, wanted: Wanted) -> Iterator[Chunk] | None:
        if self._batches < self._threads_until:
            threads = ThreadPoolExecutor(_THREADS)
            futures = [threads.submit(files.read, shard, row) for files, shard, row in wanted]
            threads.shutdown(wait=False)
            return (future.result() for future in futures)
        if _CAN_ANNOUNCE:
            for files, shard, row in wanted:
                files.announce(shard, row)
        return None

    def _judge(self, before: _Waits, count: int) -> None:
        """From how this thread has waited for `count` chunks, choose the way for the next batches."""
        if self._batches < self._threads_until:
            return
        blocks, sleeps, seconds = (now - then for now, then in zip(_waits(), before))
        if self.is_cold and sleeps > max(count // 2, _BY_CHANCE) and seconds > _SLOW * count:
            self._threads_until = self._batches + self._spell
            self._spell = min(2 * self._spell, _LONGEST_SPELL)
        if blocks + sleeps > _BY_CHANCE:
            if self._batches > self._cold_until + _TRIAL:
                self._memory = _FIRST_MEMORY
            elif self._batches > self._cold_until:
                self._memory = min(4 * self._memory, _LONGEST_MEMORY)
            self._cold_until = max(self._batches, self._threads_until) + self._memory
