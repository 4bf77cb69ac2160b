"""Has the disk take a shard while it is still being written, so that the end of a build has little to wait for."""

from __future__ import annotations

import threading

from featcache.storage import Store

STEP = 32 << 20  # bytes


class EarlySync:
    """Of one staged shard. The job's thread never waits for it."""

    def __init__(self, store: Store, folder: str) -> None:
        self.due = STEP  # the shard's size at which to `start`
        self._store = store
        self._folder = folder
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self, size: int) -> None:
        """Begin a sync in the background, unless the last one is still under way."""
        self.due = size + STEP
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._sync, daemon=True)
            self._thread.start()

    def _sync(self) -> None:
        try:
            self._store.sync_early(self._folder)
        except BaseException as error:
            self._error = error

    def finish(self) -> None:
        """Before the shard is published. Linux tells of a failed write only once, so its own sync may seem to work."""
        if self._thread:
            self._thread.join()
        if self._error:
            raise self._error
