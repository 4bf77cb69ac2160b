"""Which worker each of the job's subprocesses belongs to, also when its parent is gone."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

import psutil

from featcache.environment import WORKER_PID
from featcache.pool.memory import pages

_DUTY = 0.05  # of the supervisor's time, at most, goes to looking for new processes
_LOOKS = 3  # at a new process, which may not yet have started its program, before it counts as a stranger
_SMALL = 16 << 20
_ERRORS = (psutil.Error, OSError)


class Subprocesses:
    """It lists the machine's process ids, which is cheap, and looks only at those that are new."""

    def __init__(self) -> None:
        self.owners: dict[int, int] = {}  # each one's worker, which may be gone
        self._strangers = set(psutil.pids())
        self._looks: dict[int, int] = {}
        self._next_search = 0.0
        self._ancestors = {1}  # one of them adopts an orphan
        with contextlib.suppress(*_ERRORS):
            self._ancestors.update(parent.pid for parent in psutil.Process().parents())
        self._ancestors.add(os.getpid())

    def update(self, workers: Collection[int]) -> None:
        if time.monotonic() < self._next_search:
            return
        before = time.thread_time()
        pids = set(psutil.pids())
        self._strangers &= pids
        self.owners = {pid: worker for pid, worker in self.owners.items() if pid in pids}
        looks, self._looks = self._looks, {}
        for pid in sorted(pids.difference(self._strangers, self.owners, workers)):
            if worker := self._owner(pid, workers):
                self.owners[pid] = worker
            elif looks.get(pid, 0) + 1 < _LOOKS:
                self._looks[pid] = looks.get(pid, 0) + 1
            else:
                self._strangers.add(pid)
        self._next_search = time.monotonic() + min(0.25, (time.thread_time() - before) / _DUTY)

    def _owner(self, pid: int, workers: Collection[int]) -> int | None:
        """A worker leads a process group. What has left that is known by its parent, or else by its variables."""
        with contextlib.suppress(*_ERRORS):
            if (group := _group(pid)) in workers:
                return group
            process = psutil.Process(pid)
            parent = process.ppid()
            if parent in workers:
                return parent
            if parent not in self._ancestors:
                return self.owners.get(parent)
            named = process.environ().get(WORKER_PID)
            return next((worker for worker in workers if str(worker) == named), None)
        return None

    def has_left(self, pid: int) -> bool:
        """Whether it is outside its worker's process group, and so does not end with the worker."""
        return _group(pid) != self.owners[pid]

    def kill(self, worker: int) -> None:
        """Those of a worker that is ended for its memory. A small one is spared: it may be writing to a mount."""
        for pid in [pid for pid, owner in self.owners.items() if owner == worker]:
            with contextlib.suppress(*_ERRORS):
                if pages.held(pid) > _SMALL:
                    del self.owners[pid]
                    self._strangers.add(pid)
                    psutil.Process(pid).kill()


def _group(pid: int) -> int | None:
    with contextlib.suppress(AttributeError, OSError):  # Windows has no process groups
        return os.getpgid(pid)
    return None
