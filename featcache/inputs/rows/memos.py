"""Scans that a cache remembers, so that a large source is read for its stamps only once, and by only one node."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Optional

from featcache.errors import CorruptError
from featcache.format import document, layout
from featcache.inputs.rows.scan import Scan
from featcache.progress import say
from featcache.storage import Store

_THREADS = 4


class ScanTask(NamedTuple):
    name: str
    stamp: str  # changes whenever the rows may have
    run: Callable[[], Scan]
    accepts: Callable[[Scan], bool] = lambda _: True

    @property
    def file(self) -> str:
        return f"{document.digest(self.name)}.scan"


@dataclass(frozen=True)
class Memos:
    store: Optional[Store]
    may_write: bool
    position: float  # from 0 to under 1: where this node begins, so that nodes which start together share the reading

    def scans(self, tasks: Sequence[ScanTask], what: str, *, is_large: bool) -> list[Scan]:
        """A small source is quicker to read again than to look up, and a file's time may miss a quick edit."""
        store = self.store if is_large else None
        found = _remembered(store, tasks) if store else {}
        left = [task for task in tasks if task.name not in found]
        if left and store:
            say(f"Reading {what} once, to see which rows are new or changed.")
            if self.may_write and not layout.is_cache(store):
                layout.create(store)
        first = int(self.position * len(left))
        left = left[first:] + left[:first]
        threads = ThreadPoolExecutor(_THREADS)
        try:
            futures = [threads.submit(contextvars.copy_context().run, self._scan, store, task) for task in left]
            found |= {task.name: future.result() for task, future in zip(left, futures)}
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [found[task.name] for task in tasks]

    def _scan(self, store: Store | None, task: ScanTask) -> Scan:
        path = f"{layout.SCANS}/{task.file}"
        with suppress(FileNotFoundError):  # another node may have come to it meanwhile
            if store and (scan := _loaded(store.read(path), task)):
                return scan
        scan = task.run()
        if store and self.may_write:
            store.write(path, scan.dump(task.stamp))
        return scan


def _remembered(store: Store, tasks: Sequence[ScanTask]) -> dict[str, Scan]:
    files = set(store.names(layout.SCANS))
    known = [task for task in tasks if task.file in files]
    contents = store.read_ranges([(f"{layout.SCANS}/{task.file}", 0, None) for task in known])
    return {task.name: scan for task, data in zip(known, contents) if (scan := _loaded(data, task))}


def _loaded(data: bytes, task: ScanTask) -> Scan | None:
    with suppress(CorruptError), document.parsing(task.file, ""):
        scan = Scan.load(data, task.stamp)
        return scan if scan and task.accepts(scan) else None
    return None
