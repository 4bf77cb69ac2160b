"""Keeps as many workers busy as fit, until the backlog is committed."""

from __future__ import annotations

import itertools
import queue
import shutil
import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Optional

from featcache.causes import Cause, death_of
from featcache.errors import BuildError
from featcache.format.receipt import Entry
from featcache.machine import usable_memory
from featcache.pool import signals
from featcache.pool.backlog import Backlog, Unit
from featcache.pool.memory_policy import Policy, Use
from featcache.pool.meter import Meter
from featcache.pool.processes import Pool, Process
from featcache.progress import Status, say
from featcache.units import show_duration, show_size, show_text
from featcache.worker import protocol as slots
from featcache.worker.protocol import COMMITTING, COMPUTED, FAILED, ORDER, SKIPPED, STAGE, Terms

COMMIT_SECONDS = 180.0  # the most work that a killed node loses
_TASK_SECONDS, _TASK_UNITS = 2.0, 4096
_STOP_SECONDS, _UPLOAD_SECONDS = 5.0, 120.0
_GROWTH = 4 << 30  # bytes a second that one worker can allocate
_CLOCKS = (slots.WARM_UP, slots.FIRSTS, slots.OTHERS)
_TOLD = 5  # failures and deaths that are printed as they happen


@dataclass(frozen=True)
class Limits:
    workers: int
    memory: int
    timeout: Optional[float]


@dataclass(eq=False)
class _Worker:
    process: Process
    number: int
    use: Use
    committed_at: float
    units: deque[Unit] = field(default_factory=deque)  # given, and not yet committed
    settled: int = 0  # how many came before those
    task: tuple[int, float, float] = (0, 0.0, 0.0)  # the last one's units, start and weight
    idle: bool = False
    step: tuple[int, float] = (-1, 0.0)  # and since when
    fault: Optional[str] = None  # why the supervisor killed it; empty where that is not the job's doing
    unready: Optional[Cause] = None


class Supervisor:
    """`watch` is called often, and may call `stop`. `listed` receives the results of workers that only list."""

    def __init__(
        self,
        pool: Pool,
        terms: Terms,
        backlog: Backlog,
        limits: Limits,
        watch: Callable[[Supervisor], None],
        listed: Callable[..., None] | None = None,
    ) -> None:
        self._pool, self._terms, self._backlog, self._limits = pool, terms, backlog, limits
        self._watch, self._listed = watch, listed
        self._crew: dict[Process, _Worker] = {}
        self._wanted = limits.workers
        self._meter = Meter(whole=pool.clean)
        self.policy = Policy(limits.memory)
        self.base = self.memory = self.peak = 0  # bytes: without the workers, now, and of the largest worker
        self.failed_inputs: set[str] = set()
        self._failed: set[tuple[str, str | None]] = set()
        self.first_failure: Cause | None = None
        self.setup_seconds: float | None = None
        self.seconds = [0.0] * len(_CLOCKS)  # of the workers that are gone
        self._past = [0, 0, 0]  # samples computed, skipped and failed by workers that are gone
        self._bad_setups = self._fruitless = self._oversized = self._told = 0  # each but the last, in a row
        self._said: dict[str, tuple[Any, float]] = {}
        self._next_tick = 0.0
        self._stopped_at: float | None = None
        self._error: BaseException | None = None

    def run(self) -> None:
        with signals.deferred(lambda number: self._pool.events.put((None, ("signal", number)))):
            while self._crew or (self._backlog and self._stopped_at is None):
                if time.monotonic() >= self._next_tick:
                    self._tick()
                    self._feed()
                try:
                    process, message = self._pool.events.get(timeout=max(0, self._next_tick - time.monotonic()))
                except queue.Empty:
                    continue
                getattr(self, f"_on_{message[0]}")(process and self._crew.get(process), *message[1:])
        self._watch(self)
        if self._error:
            raise self._error

    def stop(self, error: BaseException | None = None) -> None:
        """Have the workers commit what they have, and then raise the first error that was given."""
        self._error = self._error or error
        if self._stopped_at is None:
            self._stopped_at, self._next_tick = time.monotonic(), 0
            for worker in self._crew.values():
                worker.process.send("stop")

    @property
    def status(self) -> Status:
        crew, backlog = self._crew.values(), self._backlog
        counts = [
            past + sum(w.process.slot[at] for w in crew) for past, at in zip(self._past, (COMPUTED, SKIPPED, FAILED))
        ]
        left = backlog.left + sum(worker.task[2] for worker in crew if not worker.idle)
        return Status(
            counts[0], counts[1], counts[2], max(0.0, 1 - left / (backlog.total or 1)), len(crew), self.memory
        )

    def _feed(self) -> None:
        for worker in self._crew.values():
            if not worker.idle or worker.fault is not None or self._stopped_at is not None:
                continue
            worker.idle = False
            # Long enough that messages cost nothing, and short enough that the workers finish together.
            before, since, _ = worker.task
            now = time.monotonic()
            paced = before * min(4, _TASK_SECONDS / max(now - since, 1e-6))
            count = max(1, int(min(paced, _TASK_UNITS, len(self._backlog) / (4 * self._wanted))))
            units = [] if worker.use.leaving else self._backlog.take(count, is_new=not before)
            if not units:
                worker.use.leaving, worker.task = True, (before, now, 0)
                worker.process.send("stop")
                continue
            worker.units += units
            worker.task = len(units), now, self._backlog.weigh(units)
            worker.process.send("task", [self._backlog.work(unit) for unit in units])

    def _on_signal(self, _: None, number: int) -> None:
        if self._stopped_at is None:
            say("Stopping: committing what is computed." + " Ctrl-C again exits at once." * (number == signal.SIGINT))
        self._error = signals.interruption(number)
        self.stop()

    def _on_idle(self, worker: _Worker) -> None:
        worker.idle = True
        if worker.use.setup is not None:
            self._feed()
            return
        self.setup_seconds = worker.use.setup = time.monotonic() - worker.use.born
        self._bad_setups = self._next_tick = 0  # it is measured before it gets any work

    def _on_committed(self, worker: _Worker, finished: int, entry: Entry | None) -> None:
        for _ in range(finished):
            worker.units.popleft()
        worker.settled += finished
        if entry:
            worker.units[0] = self._backlog.advanced(worker.units[0], entry)
        worker.committed_at, self._fruitless, self._oversized = time.monotonic(), 0, 0

    def _on_leaving(self, worker: _Worker) -> None:
        worker.use.leaving = True

    def _on_listed(self, _: _Worker, *results: Any) -> None:
        assert self._listed
        self._listed(*results)

    def _on_failed(self, _: _Worker, name: str, key: str | None, cause: Cause) -> None:
        if (name, key) in self._failed:  # once more, after a worker died before it could commit that
            return
        self._failed.add((name, key))
        self.failed_inputs.add(name)
        self.first_failure = self.first_failure or cause
        self._tell(f"Failed: {show_text(name if key in (None, name) else f'{key} of {name}')}: {show_text(cause.line)}")

    def _on_unready(self, worker: _Worker, cause: Cause) -> None:
        worker.unready = cause

    def _on_fatal(self, _: _Worker, error: BaseException) -> None:
        self.stop(error)

    def _on_exit(self, worker: _Worker, status: int) -> None:
        slot = worker.process.slot
        del self._crew[worker.process]
        shutil.rmtree(worker.process.scratch, ignore_errors=True)
        self._past = [past + slot[at] for past, at in zip(self._past, (COMPUTED, SKIPPED, FAILED))]
        self.seconds = [sum_ + slot[at] / 1e9 for sum_, at in zip(self.seconds, _CLOCKS)]
        self._next_tick = 0
        retired = worker.use.leaving and status == 0 and slot[STAGE] in (slots.IDLE, slots.WRITE)
        retired = retired and not slot[COMMITTING]
        worker.use.samples = slots.attempts(slot)
        self.policy.note_departure(self.base, worker.use)
        if self._stopped_at is None and not retired and worker.fault != "":
            self._blame(worker, worker.fault or death_of(status))
        self._backlog.give_back(worker.units)

    def _blame(self, worker: _Worker, cause: str) -> None:
        slot, backlog = worker.process.slot, self._backlog
        stage, at = slot[STAGE], slot[slots.UNIT] - worker.settled
        if stage <= slots.SETUP:
            self._blame_setup(worker.unready or Cause(f"The worker {cause}."))
            return
        where = ""
        if stage == slots.BATCH:
            worker.units = deque(backlog.work(unit)._replace(singly=True) for unit in worker.units)
        elif stage in (slots.LIST, slots.COMPUTE) and 0 <= at < len(worker.units):
            work = backlog.blamed(worker.units[at], slot[slots.POSITION], cause, listing=stage == slots.LIST)
            worker.units[at], where = work, f" on {show_text(work.name)}"
        if slot[COMMITTING] or not (where or stage == slots.BATCH):
            self._fruitless += 1
            if self._fruitless > 2 * self._limits.workers + 8:
                self.stop(BuildError(f"Workers keep dying before they commit anything. The last one {cause}."))
        self._tell(f"A worker {cause}{where}. Another takes over its work.")

    def _blame_setup(self, cause: Cause) -> None:
        self._bad_setups += 1
        ready = sum(worker.use.setup is not None for worker in self._crew.values())
        if self._bad_setups <= self._wanted + 1:
            self._tell(f"A worker failed to set up: {show_text(cause.line)}")
        elif ready:
            self._wanted, self._bad_setups = ready, 0
            say(f"Running {ready} of {self._limits.workers} workers: no more will set up. {show_text(cause.line)}")
        else:
            self.stop(BuildError(f"The job's setup fails in every worker.\n{cause.text}"))

    def _tell(self, text: str) -> None:
        self._told += 1
        if self._told <= _TOLD:
            say(text + (" (Further faults are only counted.)" if self._told == _TOLD else ""))

    def _tick(self) -> None:
        now = time.monotonic()
        living = {worker.use: worker for worker in self._crew.values() if worker.fault is None}
        self._measure(list(living.values()))
        verdict = self.policy.decide(now, self.base, list(living))
        for use in verdict.kill:
            self._evict(living[use])
        for use in verdict.retire:
            use.leaving = True
            if use.grows:
                self._say(
                    "leak",
                    0,
                    f"Memory: replacing workers that keep growing ({show_size(use.early)} to {show_size(use.size)}).",
                )
        for worker in living.values():
            worker.process.slot[ORDER] = (
                slots.RETIRE if worker.use.leaving else slots.HOLD if verdict.hold else slots.GO
            )
            self._check_time(worker, now)
        lacking = (
            0 if self._stopped_at is not None else self._hire(verdict.room if len(living) == len(self._crew) else 0)
        )
        self._watch(self)
        headroom = self._limits.memory - self.memory
        pause = headroom / (_GROWTH * max(1, len(self._crew)))
        self._next_tick = time.monotonic() + max(0.01, min(pause, 0.05 if lacking or self._stopped_at else 0.25))

    def _measure(self, workers: list[_Worker]) -> None:
        pids = [worker.process.pid for worker in workers if worker.process.pid]
        fresh = [worker.process.pid for worker in workers if worker.idle and not worker.task[0]]
        self.base, sizes = self._meter.measure(self._pool.host_pid, pids, fresh)
        if self.base + sum(sizes.values()) > self._limits.memory:  # nobody is killed on an estimate
            self.base, sizes = self._meter.measure(self._pool.host_pid, pids, sorted(sizes, key=sizes.__getitem__)[-1:])
        self.memory, now = self.base + sum(sizes.values()), time.monotonic()
        self.peak = max(self.peak, *sizes.values(), 0)
        for worker in workers:
            slot = worker.process.slot
            worker.use.observe(now, sizes.get(worker.process.pid, 0), slots.attempts(slot))

    def _hire(self, room: int) -> int:
        """Start what fits. Returns how many more there is work for."""
        staying = [worker for worker in self._crew.values() if not worker.use.leaving]
        unfed = sum(worker.idle or worker.use.setup is None for worker in staying)
        lacking = min(self._wanted - len(self._crew), len(self._backlog) - unfed)
        for _ in range(min(room, lacking)):
            taken = {worker.number for worker in self._crew.values()}
            number, now = next(n for n in itertools.count() if n not in taken), time.monotonic()
            process = self._pool.start(self._terms, number, self.policy.life)
            self._crew[process] = _Worker(process, number, Use(now), now)
        fitting = self.policy.fitting(self.base, self.policy.need)
        if lacking > room and self.policy.need and fitting <= len(staying) == len(self._crew):
            need, cap = show_size(self.policy.need), show_size(self._limits.memory)
            text = f"running {len(staying)} of {self._limits.workers} workers: each needs {need}, and the cap is {cap}"
            self._say("fit", len(staying), f"Memory: {text} (--max-memory).")
        return max(0, lacking - room)

    def _say(self, topic: str, state: Any, text: str) -> None:
        known, at = self._said.get(topic, (None, -1e9))
        if known != state and time.monotonic() > at + 5:
            self._said[topic] = state, time.monotonic()
            say(text)

    def _evict(self, worker: _Worker) -> None:
        cap, size = self._limits.memory, worker.use.size
        if self.base + size <= cap:
            self._kill(worker, "")
            self._say(
                "kill", 0, f"Memory: ended a worker at {show_size(size)} to stay under the cap. Its work is retried."
            )
            return
        self._oversized += worker.use.samples <= 1  # with more, it may be a leak, and the next one's life is shorter
        if self._oversized >= 4 or (worker.process.slot[STAGE] <= slots.IDLE and not worker.task[0]):
            size = self._settled_size(worker)
            self.stop(
                BuildError(
                    f"Not even one worker fits in {show_size(cap)} of memory: one needs {show_size(size + self.base)} "
                    f"or more ({show_size(self.base)} of that is shared). Raise --max-memory, or give the node more."
                )
            )
        self._kill(worker, f"needed more memory than --max-memory allows ({show_size(cap)})")

    def _settled_size(self, worker: _Worker) -> int:
        """The build is about to end, so a worker may finish its allocation, if the machine can bear it."""
        for other in self._crew.values():
            other.process.slot[ORDER] = slots.HOLD
            if other is not worker:
                self._kill(other, "")
        room, size, grew = 0.7 * usable_memory(), worker.use.size, time.monotonic()
        deadline = grew + 5
        while time.monotonic() < min(deadline, grew + 0.3) and self.base + size < room:
            time.sleep(0.01)
            self._measure([worker])
            if worker.use.size > size + (1 << 20):
                size, grew = worker.use.size, time.monotonic()
        return size

    def _kill(self, worker: _Worker, fault: str) -> None:
        worker.fault = fault
        worker.process.kill()

    def _check_time(self, worker: _Worker, now: float) -> None:
        slot, timeout = worker.process.slot, self._limits.timeout
        if self._stopped_at is not None:
            grace = 0 if slot[STAGE] <= slots.SETUP else _UPLOAD_SECONDS if slot[COMMITTING] else _STOP_SECONDS
            if now >= self._stopped_at + grace:
                if grace and worker.fault is None:
                    self._say("stuck", 0, "A worker did not answer. What it had not committed will be computed again.")
                self._kill(worker, "")
            return
        if now > worker.committed_at + COMMIT_SECONDS:
            worker.committed_at = now
            worker.process.send("commit")
        if slot[slots.STEP] != worker.step[0]:
            worker.step = slot[slots.STEP], now
        patience = {slots.SETUP: 10, slots.LIST: 1, slots.COMPUTE: 1, slots.BATCH: 1}.get(slot[STAGE])
        if patience is None:
            worker.step = -1, now
        elif timeout and now > worker.step[1] + patience * timeout:
            self._kill(worker, f"ran past --timeout ({show_duration(patience * timeout)})")
