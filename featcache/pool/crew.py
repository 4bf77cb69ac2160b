"""What the supervisor knows of each worker, and of all of them together."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from featcache.causes import Cause
from featcache.format.receipt import Entry
from featcache.pool.memory.policy import Use
from featcache.pool.process import Process
from featcache.pool.tally import Portions, UnderWay, Unit
from featcache.progress import say
from featcache.worker.protocol import REPORTED, Failed, Slot, Work

_TOLD_FAULTS = 5  # failures and deaths that are printed as they happen
_TOLD_KINDS = 10
_QUIET_SECONDS = 5.0  # between two lines on one topic


@dataclass(frozen=True)
class Limits:
    workers: int
    memory: int
    timeout: Optional[float]
    most_memory: int = 0  # `memory` is raised up to this if even one worker needs more, and the machine has it free


class GivenTask(NamedTuple):
    first: int  # how many units the worker had before it
    started: float
    portions: Portions

    @property
    def units(self) -> int:
        return len(self.portions.places)


@dataclass(eq=False)
class Member:
    """One worker, as its supervisor sees it."""

    process: Process
    number: int
    use: Use
    committed_at: float
    units: deque[Unit] = field(default_factory=deque)  # given, and not yet committed
    settled: int = 0  # how many came before those
    commits: int = 0
    last_task: Optional[GivenTask] = None
    is_idle: bool = False
    idle_since: float = 0.0
    is_dismissed: bool = False
    recalled_at: float = 0.0
    asked_to_commit_at: float = 0.0
    asked_to_count_at: float = 0.0
    has_retired: bool = False  # it has committed all that it computed, and exits on purpose
    timed_step: Optional[int] = None  # the call into the job that is being timed,
    timed_since: float = 0.0  # and when it was first seen
    is_killed: bool = False  # by the supervisor,
    offence: Optional[str] = None  # and what for, if that was the job's doing
    killed_at: float = 0.0
    setup_failure: Optional[Cause] = None

    @property
    def slot(self) -> Slot:
        return self.process.slot

    @property
    def is_busy(self) -> bool:
        """Whether it is working on a task."""
        return self.last_task is not None and not (self.is_idle or self.is_dismissed or self.is_killed)

    @property
    def unstarted(self) -> int:
        """About how many units of its task it has not begun."""
        return max(0, self.settled + len(self.units) - self.slot.unit - 1)

    @property
    def under_way(self) -> UnderWay:
        """Its last task, and how far it has come in it. It must have had one."""
        assert self.last_task
        at = self.slot.unit - self.last_task.first
        return UnderWay(self.last_task.portions, max(at, 0), self.slot.attempts - self.slot.earlier if at >= 0 else 0)

    def advance(self, finished: int, reached: Entry | None, work_of: Callable[[Unit], Work]) -> list[Unit]:
        """Take off the units that it has `finished`, and of the next what it has `reached`."""
        units = [self.units.popleft() for _ in range(finished)]
        self.settled += finished
        if reached:
            self.units[0] = work_of(self.units[0]).advanced(reached)
        return units

    def kill(self, offence: str | None = None) -> None:
        self.is_killed = True
        self.offence = offence
        self.killed_at = time.monotonic()
        self.process.kill()


@dataclass
class Totals:
    """The sums of some workers' slots."""

    computed: int = 0
    skipped: int = 0
    failed: int = 0
    warm_up_ns: int = 0
    per_input_ns: int = 0
    per_sample_ns: int = 0

    def plus(self, slot: Slot) -> Totals:
        return Totals(**{name: total + getattr(slot, name) for name, total in vars(self).items()})


class Failures:
    """The failures that workers have reported, each counted once."""

    def __init__(self) -> None:
        self.first: Cause | None = None
        self.inputs: set[str] = set()
        self._seen: set[tuple[str, str | None]] = set()

    def add(self, failed: Failed) -> bool:
        """False if it is known: a worker may die before it can commit a failure, and the next one meets it again."""
        if (failed.input, failed.key) in self._seen:
            return False
        self._seen.add((failed.input, failed.key))
        self.inputs.add(failed.input)
        self.first = self.first or failed.cause
        return True

    def count(self, counted: int) -> int:
        """The distinct failures. The workers' own `counted` includes repeats, and is used once they stop reporting."""
        return len(self._seen) if len(self._seen) < REPORTED else counted


class Notices:
    """Keeps a long build's log short."""

    def __init__(self, *, tells_faults: bool) -> None:
        self._tells_faults = tells_faults
        self._faults = 0 if tells_faults else _TOLD_FAULTS
        self._kinds: set[str] = set()
        self._states: dict[str, int] = {}
        self._quiet_until: dict[str, float] = {}

    def fault(self, text: str, kind: str = "") -> None:
        """Routine failures must not hide one of a new `kind`."""
        self._faults += 1
        is_new = self._tells_faults and kind and kind not in self._kinds and len(self._kinds) < _TOLD_KINDS
        if is_new:
            self._kinds.add(kind)
        if self._faults == _TOLD_FAULTS:
            say(f"{text} (Further faults are printed only if they have a new cause.)")
        elif self._faults < _TOLD_FAULTS or is_new:
            say(text)

    def once(self, topic: str, text: str, state: int = 0) -> None:
        """Print `text`, unless this topic was last printed with the same `state`, or only a moment ago."""
        now = time.monotonic()
        if self._states.get(topic) != state and now > self._quiet_until.get(topic, 0):
            self._states[topic] = state
            self._quiet_until[topic] = now + _QUIET_SECONDS
            say(text)
