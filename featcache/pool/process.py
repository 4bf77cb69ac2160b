"""One worker process from outside, and the events that it causes."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from typing import Callable, NamedTuple, Union

import psutil

from featcache.errors import UsageError
from featcache.pool import forkserver
from featcache.worker.channel import Channel
from featcache.worker.protocol import Fatal, FromWorker, Slot, ToWorker


class Said(NamedTuple):
    process: Process
    message: FromWorker


class Exited(NamedTuple):
    """A worker's last event, after all that it said."""

    process: Process
    status: int  # a signal's number, if negative


class Signalled(NamedTuple):
    """The supervisor's own process got a signal."""

    number: int


class Woken:
    """Another thread has news for the supervisor."""


Event = Union[Said, Exited, Signalled, Woken]


class Process:
    """One worker, from outside."""

    def __init__(
        self, channel: Channel[ToWorker, FromWorker], slot: Slot, scratch: str, events: queue.SimpleQueue[Event]
    ) -> None:
        self.pid = 0  # until it has started
        self.slot = slot
        self.scratch = scratch
        self._channel = channel
        self._events = events
        self._is_doomed = False
        self._is_gone = False
        self._mail: queue.SimpleQueue[ToWorker | Exited] = queue.SimpleQueue()
        self._reader = start_thread(self._read)
        start_thread(self._write)

    def send(self, message: ToWorker) -> None:
        """Never waits: a stuck worker must not hold up the supervisor."""
        self._mail.put(message)

    def _write(self) -> None:
        while not isinstance(message := self._mail.get(), Exited):
            try:
                self._channel.send(message)
            except Exception as error:
                advice = "Inputs are pickled, so give paths or other plain values, and open them in the job."
                self._events.put(Said(self, Fatal(UsageError(f"Cannot send an input to a worker: {error}. {advice}"))))
        self._reader.join()
        self._channel.close()

    def _read(self) -> None:
        while message := self._channel.receive():
            self._events.put(Said(self, message))

    def started(self, pid: int) -> None:
        self.pid = pid
        if self._is_doomed:
            self.kill()

    def kill(self) -> None:
        self._is_doomed = True
        if not self.pid or self._is_gone:
            return
        if hasattr(os, "killpg"):
            forkserver.kill_group(self.pid)
        else:
            with contextlib.suppress(psutil.Error):
                psutil.Process(self.pid).kill()

    def ended(self, status: int) -> None:
        self._is_gone = True
        self._reader.join(2)  # a process that the job started may hold the pipe open
        self._mail.put(Exited(self, status))
        self._events.put(Exited(self, status))


def start_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
