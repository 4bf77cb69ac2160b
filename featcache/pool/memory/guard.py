"""Measures the workers, and carries out what the memory policy decides."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from featcache.errors import BuildError
from featcache.ledger.report import FailureBudget
from featcache.machine import usable_memory
from featcache.pool.crew import Failures, Limits, Member, Notices
from featcache.pool.memory.meter import Meter
from featcache.pool.memory.policy import Policy
from featcache.pool.processes import Pool
from featcache.progress import Status
from featcache.units import show_size
from featcache.worker.protocol import Order, Stage

_GROWTH = 4 << 30  # bytes a second that one worker can allocate
# Failures for memory, with no success, after which nothing is expected to fit.
_HOPELESS_OVER_SEVERAL_INPUTS = 12
_HOPELESS_IN_FEW_INPUTS = 64
_SEVERAL = 4
_HEADROOM = 1.25


class MemoryGuard:
    def __init__(self, pool: Pool, limits: Limits, notices: Notices, stop: Callable[[BuildError], None]) -> None:
        self.policy = Policy(limits.memory)
        self.base = 0  # bytes that would stay without any worker
        self.total = 0
        self.largest_worker = 0
        self._pool = pool
        self._most = limits.most_memory
        self._notices = notices
        self._stop = stop
        self._meter = Meter(whole=pool.owns_process, cap=limits.memory)
        self._oversized = 0  # workers that passed the cap alone
        self._has_fitted = False  # whether any sample has
        self._is_hopeless = False

    @property
    def _cap(self) -> int:
        return self.policy.cap

    def _stretch(self, newest: int) -> None:
        """Raise the cap, where allowed, for a worker of `newest` bytes that passes it before it can have leaked."""
        if newest and self._cap < self.base + newest < self._most:
            self.policy.cap = max(self._cap, min(int(_HEADROOM * (self.base + newest)), self._most, usable_memory()))

    def enforce(self, crew: Sequence[Member], now: float) -> int:
        """Retire, hold or kill whoever must give way. Returns for how many more workers there is room."""
        if self._pool.is_inline:
            return 0 if crew else 1
        living = {member.use: member for member in crew if not member.is_killed}
        self._measure(list(living.values()))
        self._stretch(max((use.size for use in living if not use.samples), default=0))
        decision = self.policy.decide(now, self.base, list(living))
        for use in decision.kill:
            self._evict(living[use], crew)
        for use in decision.retire:
            use.leaving = True
            if use.grows:
                growth = f"one went from {show_size(use.early)} to {show_size(use.size)}"
                self._notices.once("leak", f"Memory: replacing workers that keep growing ({growth}). No work is lost.")
        for use, member in living.items():
            if use.leaving:
                member.slot.order = Order.RETIRE
            else:
                member.slot.order = Order.HOLD if decision.hold else Order.GO
        return decision.room if len(living) == len(crew) else 0  # the killed still hold their memory

    def stop_if_nothing_fits(self, status: Status, failures: Failures, inputs: int, budget: FailureBudget) -> None:
        """For a build of so many `inputs`, of which no earlier run has computed a sample."""
        failed = failures.count(status.failed)
        if self._has_fitted or not 0 < failed <= self._oversized:
            return
        enough = _HOPELESS_OVER_SEVERAL_INPUTS if len(failures.inputs) >= _SEVERAL else _HOPELESS_IN_FEW_INPUTS
        if failed >= enough and not budget.covers(failed, max(inputs, failed)):
            self._is_hopeless = True  # the next worker to pass the cap shows what one needs
        if not status.workers and len(failures.inputs) >= inputs:
            self._stop(self._shortage(max(self._cap, self.base + self.largest_worker), may_be_outliers=False))

    def note_departure(self, member: Member) -> None:
        member.use.samples = member.slot.attempts
        self._has_fitted |= member.slot.computed > 0
        self.policy.note_departure(self.base, member.use)

    def explain_shortage(self, running: int, allowed: int) -> None:
        """Say why there are no more workers, if that is for good."""
        need = self.policy.need
        if need and self.policy.fitting(self.base, need) <= running:
            reason = f"each needs {show_size(need)}, and the cap is {show_size(self._cap)} (--max-memory)"
            self._notices.once("fit", f"Memory: running {running} of {allowed} workers: {reason}.", running)

    def seconds_to_fill(self, workers: int) -> float:
        """The soonest that these workers could reach the cap."""
        return (self._cap - self.total) / (_GROWTH * max(1, workers))

    def _measure(self, members: list[Member]) -> None:
        server = self._pool.server_pid
        pids = [member.process.pid for member in members if member.process.pid]
        unfed = [member.process.pid for member in members if member.is_idle and member.last_task is None]
        self.base, sizes = self._meter.measure(server, pids, exactly=unfed)
        if self.base + sum(sizes.values()) > self._cap:  # nobody is killed on an estimate
            largest = sorted(sizes, key=sizes.__getitem__)[-1:]
            self.base, sizes = self._meter.measure(server, pids, exactly=largest)
        self.total = self.base + sum(sizes.values())
        self.largest_worker = max([self.largest_worker, *sizes.values()])
        now = time.monotonic()
        for member in members:
            member.use.observe(now, sizes.get(member.process.pid, 0), member.slot.attempts)
            self._has_fitted |= member.slot.computed > 0

    def _evict(self, member: Member, crew: Sequence[Member]) -> None:
        size = member.use.size
        if self.base + size <= self._cap:
            self._kill(member)
            text = f"Memory: ended a worker at {show_size(size)} to stay under the cap. Its work is retried."
            self._notices.once("kill", text)
            return
        self._oversized += 1
        has_only_set_up = member.slot.stage <= Stage.IDLE and member.last_task is None
        if has_only_set_up or (self._is_hopeless and not self._has_fitted):
            size = self._settled_size(member, crew)
            self._stop(self._shortage(self.base + size, may_be_outliers=not has_only_set_up))
        self._kill(member, f"needed more memory than --max-memory allows ({show_size(self._cap)})")

    def _kill(self, member: Member, offence: str | None = None) -> None:
        member.kill(offence)
        self._meter.subprocesses.kill(member.process.pid)

    def _shortage(self, need: int, *, may_be_outliers: bool) -> BuildError:
        advice = " If only the first inputs are that large, pass --max-failures N to let them fail and build the rest."
        return BuildError(
            f"Not even one worker fits in {show_size(self._cap)} of memory: one needs {show_size(need)} "
            f"or more ({show_size(self.base)} of that is shared). Raise --max-memory, or use a node with more memory."
            + (advice if may_be_outliers else "")
        )

    def _settled_size(self, member: Member, crew: Sequence[Member]) -> int:
        """The build is about to end, so a worker may finish its allocation, if the machine can bear it."""
        for other in crew:
            other.slot.order = Order.HOLD
            if other is not member:
                self._kill(other)
        room = 0.7 * usable_memory()
        size = member.use.size
        grew_at = time.monotonic()
        deadline = grew_at + 5
        while time.monotonic() < min(deadline, grew_at + 0.3) and self.base + size < room:
            time.sleep(0.01)
            self._measure([member])
            if member.use.size > size + (1 << 20):
                size = member.use.size
                grew_at = time.monotonic()
        return size
