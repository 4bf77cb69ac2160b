"""Starts, feeds and watches the process that copies whole files into a `cache_dir`. `download.py` is its program.

It is no thread, since that would share the interpreter's lock with training, and hold locks while workers are forked.
Orders and replies pass through two files without names. Unlike a pipe, neither side can make the other wait.
"""

from __future__ import annotations

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from featcache.dataset.remote.kept import KeptFile
from featcache.storage.copies.disk_cache import DiskCache
from featcache.storage.copies.whole import write_at
from featcache.storage.descriptors import read_at

log = logging.getLogger(__name__)

PATIENCE = 10.0  # seconds without progress, after which nobody waits for it
_RESTARTS = 2
_LENGTH = 8  # bytes before each message
_PROGRAM = "import sys; sys.path[:] = sys.argv[4:]; from featcache.dataset.remote.download import main; main()"


class Mailbox:
    """Pickles in a file, which one process writes and another reads."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        write_at(self._descriptor, len(data).to_bytes(_LENGTH, "little") + data, self._offset)
        self._offset += _LENGTH + len(data)

    def receive(self) -> list[Any]:
        """The messages that have arrived whole since the last call."""
        messages = []
        while len(head := read_at(self._descriptor, _LENGTH, self._offset)) == _LENGTH:
            length = int.from_bytes(head, "little")
            if len(data := read_at(self._descriptor, length, self._offset + _LENGTH)) < length:
                break
            messages.append(pickle.loads(data))
            self._offset += _LENGTH + length
        return messages


class _Child:
    """It ends with this object, with this interpreter, and by itself when its parent is gone or it has no work."""

    def __init__(self, cache: DiskCache) -> None:
        orders, replies = _nameless_file(), _nameless_file()
        self.orders = Mailbox(orders.fileno())
        self.replies = Mailbox(replies.fileno())
        command = [sys.executable, "-c", _PROGRAM, str(os.getpid()), cache.folder, str(cache.size), *map(str, sys.path)]
        self.process = subprocess.Popen(
            command,
            stdin=orders,
            stdout=replies,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the parent's to answer
        )
        self.end = weakref.finalize(self, _end, os.getpid(), self.process, [orders, replies])


def _nameless_file() -> BinaryIO:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):  # orders hold `storage_options`, so not on a disk
        return open(os.memfd_create("featcache"), "r+b", 0)
    return tempfile.TemporaryFile(buffering=0)


def _end(parent: int, process: subprocess.Popen[bytes], files: list[BinaryIO]) -> None:
    if os.getpid() == parent:  # and not a worker that was forked from it
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
    for file in files:
        file.close()


class Fetcher:
    """No fault of it raises: reading goes on with single requests, after one warning."""

    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._child: _Child | None = None
        self._pending: dict[str, KeptFile] = {}  # by the copy's path
        self._deaths = 0
        self._heard_at = 0.0
        self._has_warned = False

    def order(self, files: Sequence[KeptFile]) -> None:
        """Have those that are not there yet fetched, in this order."""
        new = [kept for kept in files if kept.whole.path not in self._pending and not kept.is_nearly_all_there()]
        if not new or self._deaths > _RESTARTS:
            return
        if not self._pending:
            self._heard_at = time.monotonic()
        self._pending.update({kept.whole.path: kept for kept in new})
        self._send(new if self._child else list(self._pending.values()))

    def poll(self) -> None:
        """Take its replies, and start it again if it has ended with work left."""
        if self._child is None or not self._child.end.alive:  # the latter while the interpreter exits
            return
        code = self._child.process.poll()
        for path, problem in self._child.replies.receive():
            self._heard_at = time.monotonic()
            self._pending.pop(path, None)
            if problem:
                self._warn(problem)
        if code is None:
            return
        self._child.end()
        self._child = None
        self._deaths += code != 0
        if self._deaths > _RESTARTS:
            self._give_up(f"its process ended with the code {code}")
        elif self._pending:
            self._send(list(self._pending.values()))

    def poll_in_background(self) -> None:
        """Poll from a thread, for when no loader polls. Nothing else may call this Fetcher afterwards."""
        threading.Thread(target=_poll, args=(weakref.ref(self),), name="featcache-prefetch", daemon=True).start()

    def wait_for(self, kept: KeptFile) -> None:
        """Until it is there or has failed, for as long as fetching makes progress."""
        self.poll()
        while kept.whole.path in self._pending and time.monotonic() < self._heard_at + PATIENCE:
            time.sleep(0.005)
            self.poll()

    def close(self) -> None:
        if self._child:
            self._child.end()
        self._child = None
        self._pending.clear()

    def _send(self, files: list[KeptFile]) -> None:
        try:
            self._child = self._child or _Child(self._cache)
            self._child.orders.send([(kept.store, kept.file) for kept in files])
        except Exception as error:  # `storage_options` may hold anything, and so may the text of a failure to pickle it
            self._give_up(f"its process could not start ({getattr(error, 'strerror', None) or type(error).__name__})")

    def _give_up(self, problem: str) -> None:
        self._deaths = _RESTARTS + 1
        self._warn(problem)
        self.close()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            log.warning("Cannot prefetch into %s: %s. Reading goes on.", self._cache.folder, problem.rstrip("."))
        self._has_warned = True


def _poll(reference: weakref.ref[Fetcher]) -> None:
    with suppress(OSError):  # the interpreter's exit has closed the replies
        while (fetcher := reference()) and fetcher._child:
            fetcher.poll()
            del fetcher  # so that it can end with its Dataset
            time.sleep(0.2)
