"""How much memory the process tree holds. Shared pages count once, as in the sum of PSS."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

import psutil

from featcache.pool.memory import pages
from featcache.pool.memory.subprocesses import Subprocesses

_DUTY = 0.02  # of the supervisor's time goes to exact readings, which walk page tables
_CALM_PAUSE = 1.0  # seconds between two of them, while all would fit twice even if nothing were shared


class _Reading:
    """What a process holds is cheap to read, and what it shares changes slowly, so only the first is read often."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.held = 0
        self.shared = 0  # of that, what is not counted as its own
        self.exact_at = 0.0

    def read(self, *, exactly: bool) -> None:
        if exactly or not self.exact_at:
            self.exact_at = time.monotonic()
            found = pages.exactly(self.pid)
            self.held = found.held
            self.shared = found.held - self._own_of(found)
        else:
            self.held = pages.held(self.pid)

    def _own_of(self, found: pages.Pages) -> int:
        return found.private

    @property
    def own(self) -> int:
        return max(0, self.held - self.shared)


class _SubprocessReading(_Reading):
    """A subprocess is also charged its part of the pages that it shares. Most are new programs, which share none."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._is_fork = True

    def read(self, *, exactly: bool) -> None:
        if self._is_fork and not pages.is_fork(self.pid):
            self._is_fork = False
            self.shared = 0
            self.exact_at = time.monotonic()
        if self._is_fork and not self.exact_at and pages.is_borrowing(self.pid, psutil.Process(self.pid).ppid()):
            return
        super().read(exactly=exactly)

    def _own_of(self, found: pages.Pages) -> int:
        return found.part


class Meter:
    """Where the build is a call in a larger program, only what that program gains from here on is counted."""

    def __init__(self, *, whole: bool, cap: int = 0) -> None:
        self._cap = cap
        self.subprocesses = Subprocesses()
        self._caller = None if whole else pages.held(os.getpid())
        self._readings: dict[int, _Reading] = {}
        self._next_exact = 0.0
        self._last_exact = 0.0

    def measure(
        self, server: int, workers: Collection[int], exactly: Collection[int] = ()
    ) -> tuple[int, dict[int, int]]:
        """The bytes that would stay without any worker, and each worker's own, with its subprocesses."""
        self.subprocesses.update(set(workers))
        owners = {
            pid: worker
            for pid, worker in self.subprocesses.owners.items()
            if worker in workers or self.subprocesses.has_left(pid)
        }
        ours = [pid for pid in (server, *workers, os.getpid() if self._caller is None else 0) if pid]
        readings = [self._readings.get(pid) or _Reading(pid) for pid in ours]
        readings += [self._readings.get(pid) or _SubprocessReading(pid) for pid in owners]
        self._read(readings, {*exactly, *(pid for pid, worker in owners.items() if worker in exactly)})

        base = max((reading.shared for pid, reading in self._readings.items() if pid not in owners), default=0)
        sizes = dict.fromkeys(workers, 0)
        for pid, reading in self._readings.items():
            if (worker := owners.get(pid, pid)) in sizes:
                sizes[worker] += reading.own
            else:
                base += reading.own
        if self._caller is not None:
            base += max(0, pages.held(os.getpid()) - self._caller)
        return base, sizes

    def _read(self, readings: list[_Reading], exactly: Collection[int]) -> None:
        """Besides those asked for, one at a time is read exactly, in turn."""
        started = time.monotonic()
        is_calm = 2 * sum(reading.held for reading in readings) < self._cap
        is_due = started >= max(self._next_exact, self._last_exact + _CALM_PAUSE * is_calm)
        due = min(readings, key=lambda reading: reading.exact_at, default=None) if is_due else None
        self._readings = {}
        for reading in readings:
            before = time.thread_time() if reading is due else 0
            with contextlib.suppress(psutil.Error, OSError):
                reading.read(exactly=reading is due or reading.pid in exactly)
                self._readings[reading.pid] = reading
            if reading is due:
                self._last_exact = started
                self._next_exact = started + (time.thread_time() - before) / _DUTY
