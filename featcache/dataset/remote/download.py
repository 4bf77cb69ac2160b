"""What runs in a fetcher's process: it copies the files that it is told to, several large ranges at once.

The fetchers of a machine's ranks share the work: each passes over a file that another is filling, and comes back to it.
A reply is (the copy's path, what went wrong or ""). One without a path only shows progress.
"""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress

from featcache.dataset.remote.fetcher import Mailbox
from featcache.dataset.remote.kept import KeptFile
from featcache.errors import Error
from featcache.format.chunks.chunk_file import Damage, parse_index
from featcache.storage.copies.disk_cache import DiskCache
from featcache.storage.copies.whole import write_at
from featcache.storage.descriptors import read_at

RANGE = 8 << 20  # bytes
RANGES_AT_ONCE = 12
_TICK = 0.02  # seconds between looks at the orders, the parent and other fetchers' files
_IDLE_SECONDS = 5.0
_HOPELESS = 8  # files that fail in a row


class _Filling:
    """One file on its way."""

    def __init__(self, kept: KeptFile, descriptor: int) -> None:
        self.kept = kept
        self.descriptor = descriptor
        self.unasked = deque(range(0, kept.file.size, RANGE))
        self.running = 0
        self.fault: BaseException | None = None

    def copy(self, start: int) -> None:
        file = self.kept.file
        end = min(start + RANGE, file.size)
        data = self.kept.store.read(file.path, start, end)
        if len(data) != end - start:
            raise Damage("is cut off")
        write_at(self.descriptor, data, start)

    def check(self) -> None:
        """Its index. A chunk is checked whenever it is read."""
        file = self.kept.file
        parse_index(file, read_at(self.descriptor, file.size - file.index_start, file.index_start))


class _Downloads:
    def __init__(self, cache: DiskCache, replies: Mailbox) -> None:
        self._cache = cache
        self._replies = replies
        self._threads = ThreadPoolExecutor(RANGES_AT_ONCE)
        self.waiting: deque[KeptFile] = deque()
        self._left_to_others: list[KeptFile] = []
        self._next_look = 0.0
        self._newest: _Filling | None = None
        self._running: dict[Future[None], _Filling] = {}
        self._failures = 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._left_to_others or self._running)

    def step(self) -> None:
        if time.monotonic() >= self._next_look:
            self._look_at_others()
        while len(self._running) < RANGES_AT_ONCE and (filling := self._next_filling()):
            filling.running += 1
            self._running[self._threads.submit(filling.copy, filling.unasked.popleft())] = filling
        if not self._running:
            time.sleep(_TICK)
        for future in wait(self._running, _TICK, FIRST_COMPLETED).done:
            filling = self._running.pop(future)
            filling.running -= 1
            if fault := future.exception():
                filling.fault = fault
                filling.unasked.clear()
            if filling.running or filling.unasked:
                self._replies.send(("", ""))
            else:
                self._finish(filling)

    def _look_at_others(self) -> None:
        """Their files are tried again, since the other may have been killed."""
        self._next_look = time.monotonic() + _TICK
        if any(_grew_just_now(kept.whole.unfinished_path) for kept in self._left_to_others):
            self._replies.send(("", ""))
        for kept in reversed(self._left_to_others):
            if kept.whole.is_there():
                self._answer(kept, None)
            else:
                self.waiting.appendleft(kept)
        self._left_to_others = []

    def _next_filling(self) -> _Filling | None:
        while not (self._newest and self._newest.unasked):
            if not self.waiting:
                return None
            kept = self.waiting.popleft()
            if self._failures >= _HOPELESS:
                self._replies.send((kept.whole.path, ""))
                continue
            try:
                descriptor = self._cache.begin(kept.whole)
            except OSError as error:
                self._answer(kept, error)
                continue
            if descriptor is None:
                self._left_to_others.append(kept)
            else:
                self._newest = _Filling(kept, descriptor)
        return self._newest

    def _finish(self, filling: _Filling) -> None:
        kept, fault = filling.kept, filling.fault
        if fault is None:
            try:
                filling.check()
                self._cache.finish(kept.whole, filling.descriptor, kept.pieces)
            except (Damage, OSError) as error:
                fault = error
        if fault:
            self._cache.discard(kept.whole.unfinished_path)
        with suppress(OSError):
            os.close(filling.descriptor)
        self._answer(kept, fault)

    def _answer(self, kept: KeptFile, fault: BaseException | None) -> None:
        self._failures = self._failures + 1 if fault else 0
        self._replies.send((kept.whole.path, _describe(fault, kept) if fault else ""))


def _grew_just_now(path: str) -> bool:
    try:
        return abs(time.time() - os.path.getmtime(path)) < 1
    except OSError:
        return False


def _describe(fault: BaseException, kept: KeptFile) -> str:
    """Only a store's own errors are sure to hold no secret."""
    name = kept.store.where(kept.file.path)
    if isinstance(fault, Damage):
        return f"{name} {fault}"
    if isinstance(fault, FileNotFoundError) and fault.filename == name:
        return f"{name} is missing"
    if isinstance(fault, Error):
        return str(fault)
    return getattr(fault, "strerror", None) or type(fault).__name__


def main() -> None:
    parent, folder, size = sys.argv[1:4]
    orders, replies = Mailbox(0), Mailbox(os.dup(1))
    os.dup2(2, 1)  # a library may print
    cache = DiskCache(folder, int(size))
    downloads = _Downloads(cache, replies)
    busy_at = time.monotonic()
    while os.getppid() == int(parent) and time.monotonic() < busy_at + _IDLE_SECONDS:
        for order in orders.receive():
            downloads.waiting.extend(KeptFile(cache, store, file) for store, file in order)
        if downloads.has_work:
            busy_at = time.monotonic()
        downloads.step()
    os._exit(0)  # without waiting for requests that nobody wants
