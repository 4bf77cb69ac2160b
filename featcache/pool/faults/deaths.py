"""What follows from a worker's death: a mark on its work, fewer workers, or the end of the build."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection

from featcache.causes import Cause
from featcache.errors import BuildError
from featcache.pool.backlog import WorkSource
from featcache.pool.crew import Member, Notices
from featcache.pool.faults.blame import Blame
from featcache.progress import say
from featcache.units import show_text
from featcache.worker.protocol import Stage


class Deaths:
    def __init__(
        self,
        source: WorkSource,
        crew: Collection[Member],
        workers: int,
        notices: Notices,
        stop: Callable[[BuildError], None],
    ) -> None:
        self.wanted = workers  # lowered if the job's setup keeps failing in further workers
        self.blame = Blame()
        self._source = source
        self._crew = crew
        self._workers = workers
        self._notices = notices
        self._stop = stop
        self._failed_setups = 0  # in a row
        self._fruitless_deaths = 0  # since the last commit

    def note_setup(self) -> None:
        self._failed_setups = 0

    def note_commit(self) -> None:
        self._fruitless_deaths = 0

    def on_death(self, member: Member, cause: str) -> None:
        slot = member.slot
        if slot.stage <= Stage.SETUP:
            self._on_failed_setup(member.setup_failure or Cause(f"The worker {cause}."))
            return
        where = ""
        at = slot.unit - member.settled
        is_explained = True
        if slot.stage == Stage.BATCH:
            member.units = deque(self.blame.died_in_batch(map(self._source.work, member.units)))
        elif slot.stage in (Stage.LIST, Stage.COMPUTE) and 0 <= at < len(member.units):
            blame = self.blame.died_listing if slot.stage == Stage.LIST else self.blame.died_computing
            work = blame(self._source.work(member.units[at]), slot.position, cause)
            member.units[at] = work
            where = f" on {show_text(work.name)}"
        else:
            is_explained = False
        if slot.committing or not is_explained:
            self.on_fruitless_death(cause)
        self._notices.fault(f"A worker {cause}{where}. Another takes over its work.")

    def on_fruitless_death(self, cause: str) -> None:
        self._fruitless_deaths += 1
        if self._fruitless_deaths > 2 * self._workers + 8:
            advice = "Check the node's memory and the cache's storage, then run the same command again."
            self._stop(BuildError(f"Workers keep dying before they commit anything. The last one {cause}. {advice}"))

    def _on_failed_setup(self, cause: Cause) -> None:
        self._failed_setups += 1
        ready = sum(member.use.setup is not None for member in self._crew)
        if self._failed_setups <= self.wanted + 1:
            self._notices.fault(f"A worker failed to set up: {show_text(cause.line)}")
        elif ready:
            self.wanted = ready
            self._failed_setups = 0
            say(f"Running {ready} of {self._workers} workers, since setup fails in others. {show_text(cause.line)}")
        else:
            self._stop(BuildError(f"The job's setup fails in every worker.\n{cause.text}"))
