"""A worker that shares its process with the caller: where another would exit, it unwinds."""

from __future__ import annotations

import threading
from typing import NoReturn

from featcache.causes import cause_of, is_debuggers_quit
from featcache.errors import BuildError
from featcache.job.api import Skip
from featcache.job.generators import Generator
from featcache.job.stages import Stages
from featcache.pool.inline.caller import ThreadCounts
from featcache.pool.signals import Terminated
from featcache.worker.channel import WorkerChannel
from featcache.worker.protocol import Fatal, Greeting, Leaving, Order, Stage, Stop
from featcache.worker.worker import Worker

_IN_THE_JOB = (Stage.SETUP, Stage.FETCH, Stage.LIST, Stage.COMPUTE, Stage.BATCH)
_NEEDS_A_PROCESS = (
    "The job's `samples` gave different samples when it was called again for the same input, so the build must go on "
    "in a new process. Run the same command again, or pass --workers 1 or more. What is computed is kept."
)


class _Unwinding(BaseException):
    """In place of the exit."""


def _is_interruption(error: BaseException) -> bool:
    return isinstance(error, (KeyboardInterrupt, Terminated)) or is_debuggers_quit(error)


class InlineWorker(Worker):
    def __init__(self, stages: Stages, channel: WorkerChannel, greeting: Greeting, threads: ThreadCounts) -> None:
        super().__init__(stages, channel, greeting)
        self.first_error: BaseException | None = None  # of the job's own
        self._threads = threads
        self._thread = threading.current_thread()
        self._has_failed = False

    @property
    def is_in_the_job(self) -> bool:
        """Whether the job's code is running, where an interruption leaves nothing half written."""
        return self._slot.stage in _IN_THE_JOB

    def serve(self, generators: list[Generator]) -> None:
        """Returns when what is computed is committed."""
        try:
            self.run(generators)
        except _Unwinding:
            pass
        except BaseException as error:
            self._has_failed |= self._slot.stage == Stage.WRITE or not _is_interruption(error)
            if is_debuggers_quit(error):
                error = BuildError("Stopped in the debugger. The same command goes on from what is committed.")
            self._channel.send(Fatal(error))
        self._slot.stage = Stage.WRITE
        if self._mode and not self._has_failed:
            self._mode.commit(final=True)
        self._channel.send(Leaving())

    def _take_process(self) -> None:
        """Signals are the pool's to answer, and nobody watches for stalls."""

    def _set_up(self) -> None:
        self._threads.limit()
        super()._set_up()
        self._threads.limit()  # for the libraries that it has loaded

    def _on_failed_setup(self, error: BaseException) -> NoReturn:
        self._caught(error)
        self.abort(BuildError(f"The job's setup failed.\n{cause_of(error).text}"))

    def _caught(self, error: BaseException) -> None:
        if _is_interruption(error):
            raise error
        if self.first_error is None and not isinstance(error, Skip):
            self.first_error = error

    def _on_stop(self) -> None:
        self._slot.order = Order.STOP
        self._inbox.put(Stop())

    def _on_hangup(self) -> None:
        """This worker has ended."""

    def _leave(self) -> NoReturn:
        if self._slot.order != Order.STOP:
            self._channel.send(Fatal(BuildError(_NEEDS_A_PROCESS)))
        self._stop()

    def _stop(self) -> NoReturn:
        raise _Unwinding

    def _exit(self, status: int) -> NoReturn:
        self._has_failed |= status != 0
        self._on_stop()
        raise _Unwinding if threading.current_thread() is self._thread else SystemExit
