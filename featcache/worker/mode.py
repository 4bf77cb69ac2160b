"""What all kinds of worker do alike with an input: fetch it, and tell of its failures."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, Protocol

from featcache.causes import Cause, cause_of
from featcache.errors import StorageError
from featcache.format.receipt import LISTING
from featcache.inputs.download import fetched
from featcache.job.stages import Stages
from featcache.worker.channel import WorkerChannel
from featcache.worker.protocol import REPORTED, WRITE, Failed, Greeting, Slot, Stage, Work
from featcache.worker.randomness import Randomness


class InputFailed(Exception):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Mode(Protocol):
    """What a worker does with its tasks."""

    def run(self, works: Iterable[Work]) -> None: ...

    def commit(self, *, final: bool) -> None:
        """From any thread. After a final commit, nothing more is added."""


class Surroundings(NamedTuple):
    """What a mode has of its process."""

    stages: Stages
    greeting: Greeting
    slot: Slot
    channel: WorkerChannel
    randomness: Randomness
    leave: Callable[[], NoReturn]  # commit, and exit on purpose
    abort: Callable[[BaseException], NoReturn]
    caught: Callable[[BaseException], None]  # for each exception of the job's; it raises one that is to end the build


class Visitor:
    def __init__(self, around: Surroundings) -> None:
        self._slot = around.slot
        self._channel = around.channel
        self._greeting = around.greeting
        self._begun = 0

    def visit(self, work: Work, use: Callable[[Work, object], None]) -> None:
        """Give `use` the input, as a local copy if it is remote."""
        slot = self._slot
        slot.earlier = slot.computed + slot.skipped + slot.failed
        slot.unit = self._begun
        self._begun += 1
        if LISTING in work.killers:
            raise InputFailed(Cause(work.killers[LISTING]))
        if not work.fetch:
            use(work, work.value)
            return
        self._slot.stage = Stage.FETCH
        with contextlib.ExitStack() as stack:
            try:
                copy = fetched(work.value, self._greeting.scratch, self._greeting.config.storage_options)
                value = stack.enter_context(copy)
            except StorageError as error:
                raise InputFailed(cause_of(error)) from None
            use(work, value)

    def report(self, work: Work, key: str | None, cause: Cause) -> None:
        self._slot.stage = WRITE
        self._slot.failed += 1
        if self._slot.failed <= REPORTED:
            self._channel.send(Failed(work.name, key, cause))
