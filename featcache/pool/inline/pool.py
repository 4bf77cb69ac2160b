"""A pool without processes. Its workers run one after another, on the thread that made it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from featcache.errors import BuildError
from featcache.job.callers_values import Binding
from featcache.job.generators import find_generators
from featcache.job.stages import Stages
from featcache.pool import signals
from featcache.pool.inline.caller import ThreadCounts, keeping_attributes, keeping_generators, keeping_process
from featcache.pool.inline.link import InlineProcess
from featcache.pool.inline.worker import InlineWorker
from featcache.pool.process import Process, Signalled, start_thread
from featcache.pool.processes import Pool
from featcache.progress import say
from featcache.worker.protocol import Greeting, Probing, Slot, Writing
from featcache.worker.traces import kept_state

_turn = threading.RLock()  # a process has one set of global generators, so builds in several threads take turns
_LEFT_STATE = (
    "Warning: the job has already run in this process, to list or check its samples, and that changed its globals. "
    "With --workers 0, the build starts from the changed values. If the samples depend on them, use --workers 1."
)


class InlinePool(Pool):
    is_inline = True

    def __init__(self, stages: Stages, *, owns_process: bool) -> None:
        super().__init__(stages, owns_process=owns_process)
        self._waiting: queue.SimpleQueue[InlineProcess | None] = queue.SimpleQueue()
        self._worker: InlineWorker | None = None
        self._is_driving = False
        self._has_left_state = False
        self._first_error: BaseException | None = None

    def __enter__(self) -> InlinePool:
        _turn.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        _turn.release()
        self.close()
        if isinstance(error := exception[1], BuildError) and self._first_error:
            error.__cause__ = self._first_error  # for a debugger, which wants the job's frames

    def load(self, sources: dict[str, str], bindings: list[Binding]) -> None:
        """The job is here already."""

    def prepare(self) -> None:
        """Likewise."""

    def _spawn(self, serial: int, slot: Slot, scratch: str) -> Process:
        process = InlineProcess(slot, scratch, self.events)
        self._waiting.put(process)
        return process

    def drive(self, supervise: Callable[[], None]) -> None:
        errors: list[BaseException] = []

        def beside() -> None:
            try:
                supervise()
            except BaseException as error:
                errors.append(error)
                for process in list(self._running.values()):
                    process.kill()
            self._waiting.put(None)

        self._is_driving = True
        try:
            with signals.deferred(self._on_signal):
                start_thread(beside)
                while process := self._waiting.get():
                    self._serve(process)
        finally:
            self._is_driving = False
        if errors:
            raise errors[0]

    def _on_signal(self, number: int) -> None:
        """The job is interrupted as in a plain loop. And a debugger may call this handler long after the build."""
        if not self._is_driving or (self._worker and self._worker.is_in_the_job):
            raise signals.interruption(number)
        self.events.put(Signalled(number))

    def _serve(self, process: InlineProcess) -> None:
        channel = process.workers_end()
        greeting = channel.receive()
        assert isinstance(greeting, Greeting)
        purpose = greeting.config.purpose
        writes = isinstance(purpose, Writing)
        if self._has_left_state and writes:
            say(_LEFT_STATE)
            self._has_left_state = False
        job = self.stages.job
        state = kept_state(job)
        generators = find_generators()
        attributes = keeping_attributes(job, and_contents=not writes)
        try:
            with keeping_process(), keeping_generators(generators), attributes, ThreadCounts() as threads:
                worker = self._worker = InlineWorker(self.stages, channel, greeting, threads)
                worker.serve(generators)
        finally:
            self._worker = None
            process.ended(0)
        self._has_left_state |= not writes and kept_state(job) != state
        if not isinstance(purpose, Probing):
            self._first_error = self._first_error or worker.first_error
