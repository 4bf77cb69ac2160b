"""Carries messages between the supervisor and one worker."""

from __future__ import annotations

import contextlib
import pickle
import threading
from typing import IO, Callable, Generic, TypeVar

from featcache.worker.protocol import FromWorker, ToWorker

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Channel(Generic[Sent, Received]):
    """One private pipe each way, so a killed process can leave no lock held and no other's message cut."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes], dumps: Callable[[Sent], bytes] = pickle.dumps) -> None:
        self._reader = reader
        self._writer = writer
        self._dumps = dumps
        self._lock = threading.Lock()

    def send(self, message: Sent) -> None:
        """The other side's death is found by `receive`, so here it is no error."""
        data = self._dumps(message)
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._writer.write(len(data).to_bytes(8, "little") + data)
            self._writer.flush()

    def receive(self) -> Received | None:
        """None once the other side is gone."""
        try:
            size = int.from_bytes(self._reader.read(8), "little")
            data = self._reader.read(size)
        except (OSError, ValueError):
            return None
        return pickle.loads(data) if size and len(data) == size else None

    def close(self) -> None:
        with self._lock:
            for file in (self._writer, self._reader):
                with contextlib.suppress(OSError):
                    file.close()


WorkerChannel = Channel[FromWorker, ToWorker]  # the worker's end
