"""Keeps as many workers busy as fit, until all work is committed."""

from __future__ import annotations

import itertools
import queue
import shutil
import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from featcache.causes import Cause, death_of
from featcache.errors import BuildError
from featcache.pool import signals
from featcache.pool.backlog import WorkSource
from featcache.pool.blame import Blame
from featcache.pool.crew import Failures, GivenTask, Limits, Member, Notices, Totals
from featcache.pool.memory.guard import MemoryGuard
from featcache.pool.memory.policy import Use
from featcache.pool.process import Exited, Process, Signalled
from featcache.pool.processes import Pool
from featcache.pool.stalls import Stalls
from featcache.progress import Status, say
from featcache.units import show_duration, show_text
from featcache.worker.protocol import (
    CommitNow,
    Committed,
    Drew,
    DrewOnce,
    Failed,
    Fatal,
    FromWorker,
    Idle,
    Leaving,
    Returned,
    SetupFailed,
    Stage,
    Stop,
    Task,
    WorkerConfig,
)

COMMIT_SECONDS = 180.0  # the most work that a killed node loses
_TASK_SECONDS = 2.0
_TASK_UNITS = 4096
_STOP_SECONDS = 5.0  # for a worker to answer a Stop,
_UPLOAD_SECONDS = 120.0  # and to finish a commit that is under way
_TIMEOUTS = {Stage.SETUP: 10, Stage.LIST: 1, Stage.COMPUTE: 1, Stage.BATCH: 1}  # multiples of --timeout


class Supervisor:
    """`watch` is called often, and may call `stop`. `receive` gets the results of workers that commit none."""

    def __init__(
        self,
        pool: Pool,
        config: WorkerConfig,
        source: WorkSource,
        limits: Limits,
        watch: Callable[[Supervisor], None],
        receive: Callable[[Returned], None] | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        self._pool = pool
        self._config = config
        self._source = source
        self._limits = limits
        self._watch = watch
        self._receive = receive
        self._crew: dict[Process, Member] = {}
        self._wanted = limits.workers  # fewer once no more will set up
        self._started = 0
        self._blame = Blame()
        self._stalls = Stalls()
        self._notices = Notices(tells_faults=not quiet)
        self._failed_setups = 0  # in a row
        self._fruitless_deaths = 0  # since the last commit
        self._next_tick = 0.0
        self._stopped_at: float | None = None
        self._error: BaseException | None = None
        self.memory = MemoryGuard(pool, limits.memory, self._notices, self.stop)
        self.failures = Failures()
        self.departed = Totals()
        self.draws: Counter[Drew | DrewOnce] = Counter()  # by how many workers
        self.setup_seconds: float | None = None

    def run(self) -> None:
        if len(self._source):
            self._pool.prepare()
        events = self._pool.events
        with signals.deferred(lambda number: events.put(Signalled(number))):
            while self._crew or (len(self._source) and self._stopped_at is None):
                if time.monotonic() >= self._next_tick:
                    self._tick()
                try:
                    event = events.get(timeout=max(0, self._next_tick - time.monotonic()))
                except queue.Empty:
                    continue
                if isinstance(event, Signalled):
                    self._on_signal(event.number)
                elif isinstance(event, Exited):
                    self._on_exit(self._crew.pop(event.process), event.status)
                elif event.process in self._crew:
                    self._on_message(self._crew[event.process], event.message)
        self._watch(self)
        if self._error:
            raise self._error

    def stop(self, error: BaseException | None = None) -> None:
        """Have the workers commit what they have, and then raise the first error that was given."""
        self._error = self._error or error
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()
            self._tick_at_once()
            for process in self._crew:
                process.send(Stop())

    @property
    def status(self) -> Status:
        totals = self.departed
        under_way = 0.0
        for member in self._crew.values():
            totals = totals.plus(member.slot)
            if member.last_task and not member.is_idle:
                under_way += member.last_task.weight
        fraction = self._source.fraction_done(under_way)
        return Status(totals.computed, totals.skipped, totals.failed, fraction, len(self._crew), self.memory.total)

    def _tick_at_once(self) -> None:
        self._next_tick = 0.0

    def _tick(self) -> None:
        now = time.monotonic()
        room = self.memory.enforce(list(self._crew.values()), now)
        for member in self._crew.values():
            if not member.is_killed:
                self._check_time(member, now)
        is_stopping = self._stopped_at is not None
        lacks_room = not is_stopping and self._hire(room)
        self._watch(self)
        pause = min(self.memory.seconds_to_fill(len(self._crew)), 0.05 if lacks_room or is_stopping else 0.25)
        self._next_tick = time.monotonic() + max(0.01, pause)
        self._feed()

    def _hire(self, room: int) -> bool:
        """Start the workers that there is room and work for. Returns whether there is work for more."""
        staying = [member for member in self._crew.values() if not member.use.leaving]
        unfed = sum(member.is_idle or member.use.setup is None for member in staying)
        lacking = min(self._wanted - len(self._crew), len(self._source) - unfed)
        for _ in range(min(room, lacking)):
            taken = {member.number for member in self._crew.values()}
            number = next(number for number in itertools.count() if number not in taken)
            now = time.monotonic()
            process = self._pool.start(self._config, number, self._started, self.memory.policy.max_samples)
            self._started += 1
            self._crew[process] = Member(process, number, Use(now), committed_at=now)
        if lacking > room and len(staying) == len(self._crew):
            self.memory.explain_shortage(len(staying), self._limits.workers)
        return lacking > room

    def _feed(self) -> None:
        for member in self._crew.values():
            if not member.is_idle or member.is_killed or self._stopped_at is not None:
                continue
            member.is_idle = False
            is_new = member.last_task is None
            units = [] if member.use.leaving else self._source.take(self._task_size(member), is_new=is_new)
            member.units += units
            member.last_task = GivenTask(len(units), time.monotonic(), self._source.weigh(units))
            if units:
                member.process.send(Task([self._source.work(unit) for unit in units]))
            else:
                member.use.leaving = True
                member.process.send(Stop())

    def _task_size(self, member: Member) -> int:
        """Long enough that messages cost nothing, and short enough that the workers finish together."""
        if member.last_task is None:
            return 1
        took = max(time.monotonic() - member.last_task.started, 1e-6)
        paced = member.last_task.units * min(4, _TASK_SECONDS / took)
        return max(1, int(min(paced, _TASK_UNITS, len(self._source) / (4 * self._wanted))))

    def _check_time(self, member: Member, now: float) -> None:
        slot = member.slot
        if self._stopped_at is not None:
            if slot.stage <= Stage.SETUP:
                member.kill()
            elif now >= self._stopped_at + (_UPLOAD_SECONDS if slot.committing else _STOP_SECONDS):
                text = "A worker did not answer. What it had not committed will be computed again."
                self._notices.once("stuck", text)
                member.kill()
            return
        if now > member.committed_at + COMMIT_SECONDS:
            member.committed_at = now
            member.process.send(CommitNow())
        self._stalls.look(member, now, partial(self._input_of, member))
        multiple = _TIMEOUTS.get(Stage(slot.stage))
        if multiple is None or not self._limits.timeout:
            member.timed_step = None
        elif slot.step != member.timed_step:
            member.timed_step = slot.step
            member.timed_since = now
        elif now > member.timed_since + multiple * self._limits.timeout:
            member.kill(f"ran past --timeout ({show_duration(multiple * self._limits.timeout)})")

    def _input_of(self, member: Member) -> str:
        at = member.slot.unit - member.settled
        return self._source.work(member.units[at]).name if 0 <= at < len(member.units) else ""

    def _on_signal(self, number: int) -> None:
        if self._stopped_at is None:
            hint = " Ctrl-C again exits at once." if number == signal.SIGINT else ""
            say(f"Stopping: committing what is computed.{hint}")
        self._error = signals.interruption(number)
        self.stop()

    def _on_message(self, member: Member, message: FromWorker) -> None:
        if isinstance(message, Idle):
            self._on_idle(member)
        elif isinstance(message, Committed):
            self._on_committed(member, message)
        elif isinstance(message, Leaving):
            member.use.leaving = True
        elif isinstance(message, Failed):
            self._on_failed(message)
        elif isinstance(message, (Drew, DrewOnce)):
            self.draws[message] += 1
        elif isinstance(message, SetupFailed):
            member.setup_failure = message.cause
        elif isinstance(message, Fatal):
            self.stop(message.error)
        elif self._receive:
            self._receive(message)

    def _on_idle(self, member: Member) -> None:
        member.is_idle = True
        if member.use.setup is not None:
            self._feed()
            return
        member.use.setup = time.monotonic() - member.use.born
        self.setup_seconds = member.use.setup
        self._failed_setups = 0
        self._tick_at_once()  # it is measured before it gets any work

    def _on_committed(self, member: Member, committed: Committed) -> None:
        for _ in range(committed.finished):
            member.units.popleft()
        member.settled += committed.finished
        if committed.reached:
            member.units[0] = self._source.work(member.units[0]).advanced(committed.reached)
        member.committed_at = time.monotonic()
        self._fruitless_deaths = 0
        self.memory.note_commit()

    def _on_failed(self, failed: Failed) -> None:
        if self.failures.add(failed):
            name = failed.input if failed.key in (None, failed.input) else f"{failed.key} of {failed.input}"
            self._notices.fault(f"Failed: {show_text(name)}: {show_text(failed.cause.line)}")

    def _on_exit(self, member: Member, status: int) -> None:
        slot = member.slot
        shutil.rmtree(member.process.scratch, ignore_errors=True)
        self.departed = self.departed.plus(slot)
        self.memory.note_departure(member)
        self._stalls.forget(member)
        self._tick_at_once()
        is_at_rest = slot.stage in (Stage.IDLE, Stage.WRITE) and not slot.committing
        has_retired = member.use.leaving and status == 0 and is_at_rest
        is_innocent = member.is_killed and member.offence is None
        if self._stopped_at is None and not has_retired and not is_innocent:
            self._on_death(member, member.offence or death_of(status))
        self._source.give_back(member.units)

    def _on_death(self, member: Member, cause: str) -> None:
        slot = member.slot
        if slot.stage <= Stage.SETUP:
            self._on_failed_setup(member.setup_failure or Cause(f"The worker {cause}."))
            return
        where = ""
        at = slot.unit - member.settled
        is_explained = True
        if slot.stage == Stage.BATCH:
            member.units = deque(self._source.work(unit)._replace(singly=True) for unit in member.units)
        elif slot.stage in (Stage.LIST, Stage.COMPUTE) and 0 <= at < len(member.units):
            blame = self._blame.died_listing if slot.stage == Stage.LIST else self._blame.died_computing
            work = blame(self._source.work(member.units[at]), slot.position, cause)
            member.units[at] = work
            where = f" on {show_text(work.name)}"
        else:
            is_explained = False
        if slot.committing or not is_explained:
            self._fruitless_deaths += 1
            if self._fruitless_deaths > 2 * self._limits.workers + 8:
                self.stop(BuildError(f"Workers keep dying before they commit anything. The last one {cause}."))
        self._notices.fault(f"A worker {cause}{where}. Another takes over its work.")

    def _on_failed_setup(self, cause: Cause) -> None:
        self._failed_setups += 1
        ready = sum(member.use.setup is not None for member in self._crew.values())
        if self._failed_setups <= self._wanted + 1:
            self._notices.fault(f"A worker failed to set up: {show_text(cause.line)}")
        elif ready:
            self._wanted = ready
            self._failed_setups = 0
            say(f"Running {ready} of {self._limits.workers} workers: no more will set up. {show_text(cause.line)}")
        else:
            self.stop(BuildError(f"The job's setup fails in every worker.\n{cause.text}"))
