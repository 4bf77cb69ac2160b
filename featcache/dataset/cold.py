"""Whether a batch's reads are likely to wait for the disk, in which case it pays to announce them all first."""

from __future__ import annotations

import os
import sys

_MEMORY = 16  # batches after the last wait. Announced reads may all arrive in time, though the cache is still cold.
_WATCHED = 8  # one batch in so many, while the cache is warm
_BY_CHANCE = 1  # a wait for another thread, or for a page of memory

if sys.platform == "linux":
    import resource

    def _waits() -> int:
        """Blocks that this thread has had read, and its sleeps, which is how a network mount's reads show."""
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return usage.ru_inblock + usage.ru_nvcsw

    def announce(descriptor: int, offset: int, length: int) -> None:
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)

else:

    def _waits() -> int:
        return 0

    def announce(descriptor: int, offset: int, length: int) -> None:
        """The reads are then made one by one."""


class Coldness:
    """Entered round each batch. To announce costs a system call a chunk, so a warm cache is only watched."""

    def __init__(self) -> None:
        self._batches = 0
        self._cold_until = 1  # the first batch that is not announced
        self._before: int | None = None

    def __enter__(self) -> bool:
        is_cold = self._batches < self._cold_until
        self._before = _waits() if is_cold or not self._batches % _WATCHED else None
        return is_cold

    def __exit__(self, *_: object) -> None:
        self._batches += 1
        if self._before is not None and _waits() > self._before + _BY_CHANCE:
            self._cold_until = self._batches + _MEMORY
