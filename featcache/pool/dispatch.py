"""Hands work to idle workers, and asks busy ones for some back when there is none to hand out."""

from __future__ import annotations

import time
from collections.abc import Collection

from featcache.pool.backlog import WorkSource
from featcache.pool.crew import GivenTask, Member
from featcache.pool.tally import Portions, Unit, share_left
from featcache.worker.protocol import CommitNow, Counted, CountNow, Cut, GaveBack, Recall, Stop, Task

_TASK_SECONDS = 2.0
_TASK_UNITS = 4096
_ASKING_PAUSE = 0.1  # seconds between two recalls to one worker
_LINGER = 1.0  # seconds that a worker waits for more before it commits, since each commit makes a shard
COUNTING_PAUSE = 2.0  # seconds that a task takes before its worker is asked to count, and between two such requests


class Dispatcher:
    def __init__(self, source: WorkSource, crew: Collection[Member], *, splits: bool) -> None:
        self.splits = splits
        self.has_cut = False
        self.is_holding = False  # something has come back that is meant for takers outside
        self._source = source
        self._crew = crew
        self._next_count = 0.0

    def feed(self, workers: int) -> None:
        """Each idle worker gets a task, or waits for one, or is dismissed."""
        if self.is_holding:
            return
        for member in self._crew:
            if not member.is_idle or member.is_killed:
                continue
            if member.use.leaving:
                self._dismiss(member)
            elif len(self._source):
                self._give_task(member, workers)
            elif self._source.is_open or self._givers():
                self._let_wait(member)
            else:
                self._dismiss(member)

    def _give_task(self, member: Member, workers: int) -> None:
        units = self._source.take(self._task_size(member, workers), is_new=member.last_task is None)
        if not units:  # what is left is for a new worker
            self._dismiss(member)
            return
        member.is_idle = False
        member.last_task = GivenTask(member.settled + len(member.units), time.monotonic(), Portions.of(units))
        member.units += units
        member.process.send(Task([self._source.work(unit) for unit in units]))

    def _task_size(self, member: Member, workers: int) -> int:
        """Long enough that messages cost nothing, and short enough that the workers finish together."""
        if member.last_task is None:
            return 1
        took = max(member.idle_since - member.last_task.started, 1e-6)
        paced = member.last_task.units * min(4, _TASK_SECONDS / took)
        return max(1, int(min(paced, _TASK_UNITS, len(self._source) / (4 * workers))))

    def _let_wait(self, member: Member) -> None:
        now = time.monotonic()
        is_due = self._source.is_open or now > member.idle_since + _LINGER
        if is_due and member.units and member.asked_to_commit_at < member.idle_since:
            member.asked_to_commit_at = now
            member.process.send(CommitNow())

    def _dismiss(self, member: Member) -> None:
        member.is_idle = False
        member.is_dismissed = True
        member.use.leaving = True
        member.process.send(Stop())

    def _givers(self) -> list[Member]:
        """The workers that may have something to give back."""
        return [member for member in self._crew if member.is_busy and (self.splits or member.unstarted)]

    def recall_for_own(self, free: int, delay: float) -> None:
        """Ask busy workers, in turn, for work for `free` ones, who can begin in `delay` seconds."""
        now = time.monotonic()
        givers = sorted(self._givers(), key=lambda member: member.recalled_at)[:free]
        for number, member in enumerate(givers):
            takers = len(range(number, free, len(givers)))
            if now > member.recalled_at + _ASKING_PAUSE:
                member.recalled_at = now
                member.process.send(Recall(takers / (takers + 1), takers if self.splits else 0, delay))

    def recall_for_others(self, share: float) -> None:
        for member in self._givers():
            member.process.send(Recall(share, 1 if self.splits else 0, is_for_others=True))

    def ask_for_count(self, workers: int) -> None:
        """Ask one worker to count its input's samples. Those whose progress cannot be estimated take turns."""
        now = time.monotonic()
        if not self.splits or now < self._next_count:
            return
        for member in sorted(self._crew, key=lambda member: member.asked_to_count_at):
            is_long = member.is_busy and member.last_task and now > member.last_task.started + COUNTING_PAUSE
            if is_long and self._source.tally.lacks_count(member.under_way):
                member.asked_to_count_at = now
                member.process.send(CountNow(is_alone=workers == 1))
                self._next_count = now + COUNTING_PAUSE
                return
        self._next_count = now + COUNTING_PAUSE / 8

    def on_gave_back(self, member: Member, gave: GaveBack) -> None:
        task = member.last_task
        assert task
        units = [member.units.pop() for _ in range(gave.units)]
        member.last_task = task._replace(portions=task.portions.between(0, task.units - gave.units))
        self._take_back(units[::-1], is_for_others=gave.is_for_others)

    def on_counted(self, member: Member, counted: Counted) -> None:
        at = counted.unit - member.settled
        work = member.units[at] = self._source.work(member.units[at])._replace(counted=counted.samples)
        self._source.tally.note_count(work.place, counted.samples)

    def on_cut(self, member: Member, cut: Cut) -> None:
        self.on_counted(member, Counted(cut.unit, cut.samples))
        at = cut.unit - member.settled
        kept, *rest = self._source.work(member.units[at]).cut(cut.starts)
        member.units[at] = kept
        assert member.last_task
        member.last_task.portions.shares[cut.unit - member.last_task.first] -= sum(map(share_left, rest))
        self.has_cut = True
        self._take_back([*rest], is_for_others=cut.is_for_others)

    def _take_back(self, units: list[Unit], *, is_for_others: bool) -> None:
        self._source.give_back(units)
        self.is_holding |= is_for_others
