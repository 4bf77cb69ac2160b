"""Keeps as many workers busy as fit, until all work is committed."""

from __future__ import annotations

import itertools
import queue
import signal
import time
from collections import Counter
from collections.abc import Callable

from featcache.causes import Failure, death_of, label
from featcache.errors import StorageError
from featcache.pool import signals
from featcache.pool.backlog import WorkSource
from featcache.pool.crew import Failures, Limits, Member, Notices, Totals
from featcache.pool.dispatch import Dispatcher
from featcache.pool.faults.deaths import Deaths
from featcache.pool.faults.remains import Remains
from featcache.pool.faults.stalls import Stalls
from featcache.pool.memory.guard import MemoryGuard
from featcache.pool.memory.policy import Use
from featcache.pool.process import Exited, Process, Said, Signalled, Woken
from featcache.pool.processes import Pool
from featcache.progress import Status, say
from featcache.units import show_text
from featcache.worker.protocol import (
    CommitNow,
    Committed,
    Counted,
    Cut,
    Drew,
    DrewOnce,
    Failed,
    Fatal,
    FromWorker,
    GaveBack,
    Idle,
    Leaving,
    Returned,
    SetupFailed,
    Stage,
    Stop,
    Unrepeatable,
    WorkerConfig,
    Writing,
)

COMMIT_SECONDS = 180.0  # the most work that a killed node loses
_TALLY_SECONDS = 0.1  # between two estimates of the fraction that is done
_STOP_SECONDS = 5.0  # for a worker to answer a Stop,
_UPLOAD_SECONDS = 120.0  # and to finish a commit that is under way
_DYING_SECONDS = 30.0  # after which a killed worker counts as gone: on a dead mount, the kernel may never let it go


class Supervisor:
    """`watch` is called often, and may use all that is public here. `receive` gets what workers return beside
    their commits. With `splits`, an input is cut into parts when workers are free.
    """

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
        splits: bool = False,
    ) -> None:
        self.commit_seconds = COMMIT_SECONDS
        self._pool = pool
        self._config = config
        self._source = source
        self._limits = limits
        self._watch = watch
        self._receive = receive
        self._crew: dict[Process, Member] = {}
        self._dispatcher = Dispatcher(source, self._crew.values(), splits=splits)
        self._room = 0  # in memory, for more workers
        self._fraction = 0.0
        self._tallied_at = 0.0
        self._is_abandoned = False
        self._started = 0
        store = config.purpose.store if isinstance(config.purpose, Writing) else None
        self._stalls = Stalls(source, store, limits.timeout, self.stop)
        self._remains = Remains(pool, config, source, limits.workers)
        self._notices = Notices(tells_faults=not quiet)
        self._deaths = Deaths(source, self._crew.values(), limits.workers, self._notices, self.stop)
        self._next_tick = 0.0
        self._stopped_at: float | None = None
        self._error: BaseException | None = None
        self.memory = MemoryGuard(pool, limits, self._notices, self.stop)
        self.failures = Failures()
        self.departed = Totals()
        self.draws: Counter[Drew | DrewOnce] = Counter()  # by how many workers
        self.setup_seconds: float | None = None

    def run(self) -> None:
        if self._expects_work:
            self._pool.prepare()
        self._pool.drive(self._supervise)
        self._watch(self)
        if self._error:
            raise self._error

    def _supervise(self) -> None:
        events = self._pool.events
        while self._crew or self._remains or self._expects_work:
            if time.monotonic() >= self._next_tick:
                self._tick()
                if not (self._crew or self._remains or self._expects_work):
                    break
            try:
                event = events.get(timeout=max(0, self._next_tick - time.monotonic()))
            except queue.Empty:
                continue
            if isinstance(event, Signalled):
                self._on_signal(event.number)
            elif isinstance(event, Woken):
                self._tick_at_once()
            elif event.process in self._remains.salvagers:
                self._on_salvager(self._remains.salvagers[event.process], event)
            elif event.process not in self._crew:
                continue
            elif isinstance(event, Exited):
                self._on_exit(self._crew.pop(event.process), event.status)
            else:
                self._on_message(self._crew[event.process], event.message)

    def stop(self, error: BaseException | None = None) -> None:
        """Have the workers commit what they have, and then raise the first error that was given."""
        if not self._is_abandoned:
            self._error = self._error or error
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()
            self._tick_at_once()
            for process in self._crew:
                process.send(Stop())

    def abandon(self) -> None:
        """Kill the workers, with all that they have not committed. `run` then returns."""
        for member in self._everyone:
            member.kill()
        self._is_abandoned = True
        self.stop()

    def wake(self) -> None:
        """From any thread: have `watch` called, and the source looked at, now."""
        self._pool.events.put(Woken())

    def recall(self, share: float) -> None:
        """Ask each busy worker for a share of what it has left. One for which that does not pay keeps it all.

        What comes back is given back to the source, and stays there until `watch` has been called again.
        """
        self._dispatcher.recall_for_others(share)

    def commit_now(self) -> None:
        for member in self._crew.values():
            if member.units:
                member.process.send(CommitNow())
        self._remains.salvage_if_due(0)

    @property
    def has_remains(self) -> bool:
        """Whether something that a dead worker computed is yet to be committed."""
        return bool(self._remains)

    @property
    def members(self) -> list[Member]:
        return list(self._crew.values())

    @property
    def free(self) -> int:
        """How many more workers could be working: those without a task, and those that there is room to start."""
        return self._unfed + max(0, min(self._room, self._deaths.wanted - len(self._crew)))

    @property
    def has_cut(self) -> bool:
        """Whether any worker has given away a part of an input."""
        return self._dispatcher.has_cut

    @property
    def status(self) -> Status:
        totals = self.departed
        for member in self._crew.values():
            totals = totals.plus(member.slot)
        now = time.monotonic()
        if now > self._tallied_at + _TALLY_SECONDS or not self._crew:
            self._tallied_at = now
            tasks = [member.under_way for member in self._crew.values() if member.is_busy]
            self._fraction = self._source.tally.fraction(totals.computed + totals.skipped + totals.failed, tasks)
        workers = len(self._crew)
        return Status(totals.computed, totals.skipped, totals.failed, self._fraction, workers, self.memory.total)

    @property
    def _everyone(self) -> list[Member]:
        return [*self._crew.values(), *self._remains.salvagers.values()]

    @property
    def _expects_work(self) -> bool:
        return self._stopped_at is None and (len(self._source) > 0 or self._source.is_open)

    @property
    def _unfed(self) -> int:
        staying = [member for member in self._crew.values() if not (member.use.leaving or member.is_killed)]
        return sum(member.is_idle or member.use.setup is None for member in staying)

    def _tick_at_once(self) -> None:
        self._next_tick = 0.0

    def _tick(self) -> None:
        now = time.monotonic()
        self._room = self.memory.enforce(list(self._crew.values()), now)
        for member in () if self._pool.is_inline else self._everyone:
            self._check_time(member, now)
        self._watch(self)
        self._dispatcher.is_holding = False
        is_stopping = self._stopped_at is not None
        lacks_room = not is_stopping and self._hire()
        self._tend_remains()
        self._dispatcher.ask_for_count(self._deaths.wanted)
        pause = min(self.memory.seconds_to_fill(len(self._crew)), 0.05 if lacks_room or is_stopping else 0.25)
        self._next_tick = time.monotonic() + max(0.01, pause)
        self._feed()

    def _tend_remains(self) -> None:
        crew = self._crew.values()
        batch_limit = self._deaths.blame.batch_limit(
            self.departed.computed + sum(member.slot.computed for member in crew)
        )
        for member in crew:
            member.slot.careful = self._remains.calls_for_care
            member.slot.batch_limit = batch_limit
        if self._is_abandoned or isinstance(self._error, StorageError):
            self._remains.drop()
        is_at_end = self._stopped_at is not None or not (len(self._source) or any(member.is_busy for member in crew))
        self._remains.salvage_if_due(0 if is_at_end else self.commit_seconds)

    def _hire(self) -> bool:
        """Start the workers that there is room and work for. Returns whether there is work for more."""
        staying = [member for member in self._crew.values() if not member.use.leaving]
        room = self._room
        lacking = min(self._deaths.wanted - len(self._crew), len(self._source) - self._unfed)
        for _ in range(min(room, lacking)):
            taken = {member.number for member in self._crew.values()}
            number = next(number for number in itertools.count() if number not in taken)
            now = time.monotonic()
            process = self._pool.start(self._config, number, self._started, self.memory.policy.max_samples)
            self._started += 1
            self._room -= 1
            self._crew[process] = Member(process, number, Use(now), committed_at=now)
        if lacking > room and len(staying) == len(self._crew):
            self.memory.explain_shortage(len(staying), self._limits.workers)
        return lacking > room

    def _feed(self) -> None:
        if self._stopped_at is not None:
            return
        self._dispatcher.feed(self._deaths.wanted)
        if not len(self._source) and (free := self.free):
            is_anyone_ready = any(member.is_idle for member in self._crew.values())
            self._dispatcher.recall_for_own(free, 0.0 if is_anyone_ready else self.setup_seconds or 0.0)

    def _check_time(self, member: Member, now: float) -> None:
        slot = member.slot
        is_salvager = member.process not in self._crew
        if member.is_killed:
            if now > member.killed_at + _DYING_SECONDS:
                self._pool.events.put(Exited(member.process, -9))
        elif self._stopped_at is None:
            if now > member.committed_at + self.commit_seconds:
                member.committed_at = now
                member.process.send(CommitNow())
            self._stalls.look(member, now)
        elif slot.stage <= Stage.SETUP and not is_salvager:
            member.kill()
        elif now >= self._stopped_at + (_UPLOAD_SECONDS if slot.committing or is_salvager else _STOP_SECONDS):
            text = "A worker did not stop in time, and was killed. The next run computes what it had not committed."
            self._notices.once("stuck", text)
            member.kill()
        else:
            self._stalls.look_at_storage(member, now)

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
        elif isinstance(message, GaveBack):
            self._dispatcher.on_gave_back(member, message)
            self._tick_at_once()
        elif isinstance(message, Cut):
            self._dispatcher.on_cut(member, message)
            self._tick_at_once()
        elif isinstance(message, Counted):
            self._dispatcher.on_counted(member, message)
        elif isinstance(message, Unrepeatable):
            self._dispatcher.splits = False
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
        member.idle_since = time.monotonic()
        if member.last_task:
            self._source.tally.note_finished(member.last_task.portions)
            self._feed()
            return
        member.use.setup = time.monotonic() - member.use.born
        self.setup_seconds = member.use.setup
        self._deaths.note_setup()
        self._tick_at_once()  # it is measured before it gets any work

    def _on_committed(self, member: Member, committed: Committed) -> None:
        self._source.settle(member.advance(committed.finished, committed.reached, self._source.work))
        member.commits += 1
        member.committed_at = time.monotonic()
        self._deaths.note_commit()
        self._remains.note_commit()
        self._stalls.note_commit()

    def _on_failed(self, failed: Failed) -> None:
        if self.failures.add(failed):
            name = label(Failure(*failed))
            self._notices.fault(f"Failed: {show_text(name)}: {show_text(failed.cause.line)}", failed.cause.kind)

    def _on_exit(self, member: Member, status: int) -> None:
        slot = member.slot
        self.departed = self.departed.plus(slot)
        if member.last_task and not (member.is_idle or member.is_dismissed):
            self._source.tally.note_finished(member.last_task.portions.between(0, member.under_way.at))
        self.memory.note_departure(member)
        self._stalls.forget(member)
        self._tick_at_once()
        is_at_rest = slot.stage in (Stage.IDLE, Stage.WRITE) and not slot.committing
        member.has_retired = member.use.leaving and status == 0 and is_at_rest
        self._remains.take_over(member)
        for other in self._crew.values():
            if other.slot.unsaved and self._remains.calls_for_care:  # so that its next journal is whole
                other.slot.careful = True
                other.process.send(CommitNow())
        is_innocent = member.is_killed and member.offence is None
        if self._stopped_at is None and not member.has_retired and not is_innocent:
            self._deaths.on_death(member, member.offence or death_of(status))
        self._source.give_back(member.units)

    def _on_salvager(self, member: Member, event: Said | Exited) -> None:
        if isinstance(event, Exited):
            if not (member.has_retired or member.is_killed):
                self._deaths.on_fruitless_death(death_of(event.status))
            self._stalls.forget(member)
            self._remains.on_exit(event.process, may_retry=self._stopped_at is None)
            self._tick_at_once()
        elif isinstance(event.message, Leaving):
            member.has_retired = True
            self._deaths.note_commit()
        elif isinstance(event.message, Fatal):
            self.stop(event.message.error)
