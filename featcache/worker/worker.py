"""A worker process: it sets the job up, and runs tasks until it is told to stop."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from featcache.causes import cause_of
from featcache.environment import WORKER_PID
from featcache.errors import BuildError, Error, UsageError
from featcache.inputs.download import fsspec_defaults
from featcache.job.generators import Generator
from featcache.job.stages import Stages
from featcache.worker.channel import WorkerChannel
from featcache.worker.commit.outbox import Outbox
from featcache.worker.commit.salvage import salvage
from featcache.worker.commit.traffic import watch_traffic
from featcache.worker.computing import Computer
from featcache.worker.mode import Mode, Surroundings
from featcache.worker.modes.probing import Returner
from featcache.worker.modes.quota import LimitedComputer
from featcache.worker.parts import Todo
from featcache.worker.protocol import (
    STACK_FILE,
    STACK_SIGNAL,
    CommitNow,
    CountNow,
    Fatal,
    Greeting,
    Leaving,
    Order,
    Probing,
    Recall,
    SetupFailed,
    Slot,
    Stage,
    Stop,
    Task,
    Work,
    Writing,
)
from featcache.worker.randomness import Randomness


def serve(stages: Stages, channel: WorkerChannel, generators: list[Generator]) -> NoReturn:
    """`generators` are those that the job's import has made."""
    greeting = channel.receive()
    if not isinstance(greeting, Greeting):  # the supervisor is gone
        os._exit(0)
    worker = Worker(stages, channel, greeting)
    try:
        worker.run(generators)
    except BaseException as error:
        worker.abort(error)


def _mode(around: Surroundings, todo: Todo) -> Mode:
    purpose = around.greeting.config.purpose
    if isinstance(purpose, Writing) and purpose.spare_failures is not None:
        return LimitedComputer(around, Outbox(around, purpose), todo, purpose.spare_failures)
    if isinstance(purpose, Writing):
        return Computer(around, Outbox(around, purpose), todo)
    if isinstance(purpose, Probing):
        return Computer(around, Returner(around, purpose), todo)
    from featcache.worker.modes.list_only import Lister  # few builds list alone

    return Lister(around)


class Worker:
    """In a process of its own. `pool/inline` has one that shares the caller's."""

    def __init__(self, stages: Stages, channel: WorkerChannel, greeting: Greeting) -> None:
        self._stages = stages
        self._channel = channel
        self._config = greeting.config
        self._slot = Slot.open(os.path.join(greeting.scratch, "slot"))
        self._inbox: queue.SimpleQueue[Iterator[Work] | Stop] = queue.SimpleQueue()
        self._todo = Todo(channel)
        self._exit_status = 0
        self._randomness = Randomness(self._config.seeding, self._slot, lists_cheaply=stages.lists_cheaply)
        self._around = Surroundings(
            stages, greeting, self._slot, channel, self._randomness, self._leave, self.abort, self._caught
        )
        self._mode: Mode | None = None  # until it is set up
        os.environ["FEATCACHE_WORKER"] = str(self._config.first_number + greeting.number)

    def _take_process(self) -> None:
        os.environ[WORKER_PID] = str(os.getpid())
        if STACK_SIGNAL:
            stack = os.open(
                os.path.join(self._around.greeting.scratch, STACK_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND
            )
            faulthandler.register(STACK_SIGNAL, stack)
        signal.signal(signal.SIGINT, lambda *_: None)  # the supervisor has it too, and says when to stop
        signal.signal(signal.SIGTERM, self._terminated)
        if hasattr(os, "register_at_fork"):  # a process that the job forks must never commit this one's samples
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        purpose = self._config.purpose
        uploads = isinstance(purpose, Writing) and not purpose.store.is_local
        if uploads or self._config.urls:
            watch_traffic(self._slot, uploads=uploads)

    def run(self, generators: list[Generator]) -> NoReturn:
        self._take_process()
        threading.Thread(target=self._listen, daemon=True).start()
        purpose = self._config.purpose
        with fsspec_defaults(self._config.storage_options, self._config.urls):
            self._stages.order(list(self._config.producers))
            if isinstance(purpose, Writing) and purpose.journals:
                salvage(self._around, purpose)
                self._channel.send(Leaving())
                self._exit(0)
            self._randomness.before_setup()
            self._set_up()
            self._randomness.after_setup(generators, self._config.seeding.first_stream + self._around.greeting.serial)
            mode = self._mode = _mode(self._around, self._todo)
            while True:
                self._slot.stage = Stage.IDLE
                self._todo.say_idle()
                message = self._inbox.get()
                if isinstance(message, Stop):
                    self._stop()
                mode.run(message)
                self._tell_draws()
                for drew in self._randomness.drawn_once():
                    self._channel.send(drew)

    def _set_up(self) -> None:
        self._slot.stage = Stage.SETUP
        try:
            self._stages.job.setup()
        except UsageError as error:
            self.abort(error)
        except BaseException as error:
            self._on_failed_setup(error)

    def _on_failed_setup(self, error: BaseException) -> NoReturn:
        self._channel.send(SetupFailed(cause_of(error)))
        self._exit(1)

    def _caught(self, error: BaseException) -> None:
        """Here, whatever the job raises is a failure."""

    def _listen(self) -> None:
        """In a thread, so that what is computed can be committed while the job is busy with the next sample."""
        try:
            while message := self._channel.receive():
                if isinstance(message, Task):
                    self._inbox.put(self._todo.fill(message.works))
                elif isinstance(message, Recall):
                    self._todo.answer(message)
                elif isinstance(message, CountNow):
                    self._todo.request = self._todo.request or message
                elif isinstance(message, Stop):
                    self._on_stop()
                elif isinstance(message, CommitNow) and self._mode:
                    self._mode.commit(final=False)
        except BaseException as error:
            self.abort(error)
        self._on_hangup()

    def _on_stop(self) -> None:
        self._stop()

    def _on_hangup(self) -> None:
        os._exit(1)  # the supervisor is gone

    def _terminated(self, number: int, _frame: object) -> None:
        self._exit_status = 128 + number
        if self._slot.stage not in (Stage.IDLE, Stage.WRITE):  # there, this very thread may be in the midst of a write
            self._stop()
        self._slot.order = Order.RETIRE
        self._inbox.put(Stop())

    def _tell_draws(self) -> None:
        for drew in self._randomness.newly_drawn():
            self._channel.send(drew)

    def _leave(self) -> NoReturn:
        self._tell_draws()
        self._slot.stage = Stage.WRITE
        if not self._exit_status:
            self._channel.send(Leaving())
        self._stop()

    def _stop(self) -> NoReturn:
        if self._mode:
            self._mode.commit(final=True)
        self._exit(self._exit_status)

    def abort(self, error: BaseException) -> NoReturn:
        """For a fault that is not one sample's, and so ends the build."""
        is_ours = isinstance(error, Error) and type(error).__module__ == Error.__module__
        self._channel.send(Fatal(error if is_ours else BuildError(f"A worker failed.\n{cause_of(error).text}")))
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(status)
