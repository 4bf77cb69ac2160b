"""How much memory the process tree holds. Shared pages count once, as in the sum of PSS."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

import psutil

_DUTY = 0.02  # of the supervisor's time goes to exact readings, which walk page tables


class _Reading:
    """Resident size is cheap to read, and what a process shares changes slowly, so only the first is read often."""

    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self.shared_files = self.shared_heap = self.children = self.resident = 0
        self.exact_at, self.exact_size = 0.0, 0

    def read(self) -> None:
        self.resident = self.process.memory_info().rss

    def read_exactly(self) -> None:
        self.exact_at = time.monotonic()
        info = self.process.memory_full_info()
        shared = max(0, info.rss - info.uss)
        self.shared_files = min(shared, getattr(info, "shared", 0))
        self.shared_heap = shared - self.shared_files
        self.resident = self.exact_size = info.rss

    def read_children(self) -> None:
        self.children = 0
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                info = child.memory_full_info()
                self.children += getattr(info, "pss", info.uss)

    @property
    def own(self) -> int:
        return max(0, self.resident - self.shared_files - self.shared_heap) + self.children


class Meter:
    """Where the build is a call in a larger program, only what that program gains from here on is counted."""

    def __init__(self, *, whole: bool) -> None:
        self._caller = None if whole else psutil.Process().memory_info().rss
        self._readings: dict[int, _Reading] = {}
        self._next_exact = 0.0

    def measure(
        self, server: int, workers: Collection[int], exactly: Collection[int] = ()
    ) -> tuple[int, dict[int, int]]:
        """The bytes that would stay without any worker, and each worker's own."""
        pids = [pid for pid in (server, *workers, os.getpid() if self._caller is None else 0) if pid]
        known, self._readings = self._readings, {}
        due = min(pids, key=lambda pid: known[pid].exact_at if pid in known else 0, default=0)
        started = time.monotonic()
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                reading = known.get(pid) or _Reading(pid)
                reading.read()
                self._readings[pid] = reading
                if pid in exactly or not reading.exact_at:
                    reading.read_exactly()
                elif pid == due and started >= self._next_exact:
                    before = time.thread_time()
                    reading.read_exactly()
                    if pid in workers:
                        reading.read_children()
                    self._next_exact = started + (time.thread_time() - before) / _DUTY
        readings = self._readings
        base = sum(reading.own for pid, reading in readings.items() if pid not in workers)
        base += max((reading.shared_files for reading in readings.values()), default=0)
        base += max((reading.shared_heap for reading in readings.values()), default=0)
        if self._caller is not None:
            base += max(0, psutil.Process().memory_info().rss - self._caller)
        return base, {pid: readings[pid].own for pid in workers if pid in readings}
