"""What dead workers had computed and not committed. It is gathered, so that many deaths make one shard."""

from __future__ import annotations

import shutil
import time
from typing import NamedTuple

from featcache.pool.backlog import WorkSource
from featcache.pool.crew import Member
from featcache.pool.memory.policy import ENDLESS, Use
from featcache.pool.process import Process
from featcache.pool.processes import Pool
from featcache.pool.tally import Unit
from featcache.worker.commit.journal import MAX_BYTES, Saved, find_saved
from featcache.worker.protocol import MAX_ROWS, WorkerConfig, Writing

_CALM_COMMITS = 8  # commits for each worker without a death, after which journals are again kept only while cheap


class _Remnant(NamedTuple):
    saved: Saved
    units: list[Unit]  # that it finishes
    scratch: str
    since: float  # the last commit of its worker


class Remains:
    def __init__(self, pool: Pool, config: WorkerConfig, source: WorkSource, workers: int) -> None:
        self.salvagers: dict[Process, Member] = {}
        self._pool = pool
        self._config = config
        self._source = source
        self._workers = workers
        self._waiting: list[_Remnant] = []
        self._taken: dict[Process, list[_Remnant]] = {}
        self._commits_until_calm = 0

    def __bool__(self) -> bool:
        return bool(self._waiting or self.salvagers)

    @property
    def calls_for_care(self) -> bool:
        """Whether workers have died of late, so that journals are worth what they cost."""
        return self._commits_until_calm > 0

    def note_commit(self) -> None:
        self._commits_until_calm -= 1

    def take_over(self, member: Member) -> None:
        """Keep what a departed worker's journal holds. `member.units` is left with the work that is still to do."""
        scratch = member.process.scratch
        saved = None
        if member.units and not member.has_retired:
            self._commits_until_calm = _CALM_COMMITS * self._workers
            saved = find_saved(scratch, member.commits, resumes_midway=self._pool.stages.lists_cheaply)
        if saved:
            units = member.advance(saved.finished, saved.reached, self._source.work)
            self._waiting.append(_Remnant(saved, units, scratch, member.committed_at))
        else:
            shutil.rmtree(scratch, ignore_errors=True)

    def salvage_if_due(self, longest_wait: float) -> None:
        """Have all that waits committed, if it fills a shard or has waited so many seconds."""
        if not self._waiting or len(self.salvagers) >= self._workers:
            return
        now = time.monotonic()
        files = [file for remnant in self._waiting for file in remnant.saved.files]
        records = sum(remnant.saved.records for remnant in self._waiting)
        is_full = records >= MAX_ROWS or sum(size for _, size in files) >= MAX_BYTES
        if is_full or now >= min(remnant.since for remnant in self._waiting) + longest_wait:
            assert isinstance(self._config.purpose, Writing)
            config = self._config._replace(purpose=self._config.purpose._replace(journals=files))
            process = self._pool.start(config, 0, 0, ENDLESS)
            self.salvagers[process] = Member(process, 0, Use(now), committed_at=now)
            self._taken[process] = self._waiting
            self._waiting = []

    def on_exit(self, process: Process, *, may_retry: bool) -> None:
        member = self.salvagers.pop(process)
        remnants = self._taken.pop(process)
        shutil.rmtree(process.scratch, ignore_errors=True)
        if member.has_retired:
            for remnant in remnants:
                shutil.rmtree(remnant.scratch, ignore_errors=True)
                self._source.settle(remnant.units)
        elif may_retry:
            self._waiting += remnants

    def drop(self) -> None:
        """What waits will be computed again by a later run."""
        self._waiting = []
