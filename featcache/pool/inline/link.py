"""What joins an inline worker to its supervisor, in place of pipes. Nothing is pickled."""

from __future__ import annotations

import queue

from featcache.pool.process import Event, Exited, Process, Said
from featcache.worker.channel import Channel
from featcache.worker.protocol import FromWorker, Slot, Stop, ToWorker


class InlineProcess(Process):
    """The supervisor's end. It has no process id, so nothing can measure it or signal it."""

    def __init__(self, slot: Slot, scratch: str, events: queue.SimpleQueue[Event]) -> None:
        self.pid = 0
        self.slot = slot
        self.scratch = scratch
        self._events = events
        self._mail = queue.SimpleQueue()

    def kill(self) -> None:
        self.send(Stop())

    def ended(self, status: int) -> None:
        self._mail.put(Exited(self, status))
        self._events.put(Exited(self, status))

    def workers_end(self) -> InlineChannel:
        return InlineChannel(self, self._mail, self._events)


class InlineChannel(Channel[FromWorker, ToWorker]):
    def __init__(
        self, process: Process, mail: queue.SimpleQueue[ToWorker | Exited], events: queue.SimpleQueue[Event]
    ) -> None:
        self._process = process
        self._mail = mail
        self._events = events

    def send(self, message: FromWorker) -> None:
        self._events.put(Said(self._process, message))

    def receive(self) -> ToWorker | None:
        message = self._mail.get()
        return None if isinstance(message, Exited) else message
