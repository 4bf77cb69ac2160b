"""What a worker has computed and not yet committed, and the commit: first the shards, then their receipts."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Sequence
from typing import Any, Callable

from featcache.causes import Cause
from featcache.format import document
from featcache.format.layout import MARKER, SHARDS, new_id
from featcache.format.receipt import LISTING, Entry, Outcome, Receipt, table
from featcache.format.shard_writer import Features, LayoutHints, ShardWriter
from featcache.job.stages import Stages, Tags
from featcache.storage import Store
from featcache.storage.local import explain, writing
from featcache.worker.protocol import COMMITTING, Channel, Terms, Work

MAX_ROWS = 32_768  # of a shard. It bounds a worker's keys in memory, and the index that a reader checks on first use.


class _Shard:
    def __init__(self, name: str, writer: ShardWriter) -> None:
        self.id, self.writer = name, writer
        self.keys: list[str] = []
        self.tags: list[Tags] = []
        self.spans: list[list[int]] = []


class _Load:
    """All that one commit makes durable."""

    def __init__(self) -> None:
        self.shards: dict[tuple[int, ...], _Shard] = {}  # by the producers that their samples lacked
        self.names: list[str] = []
        self.entries: list[tuple[int, ...]] = []
        self.outcomes: list[tuple[int, ...]] = []
        self.causes: dict[Cause, int] = {}
        self.failed_keys: list[str] = []
        self.work: Work | None = None  # the one that the last entry is of, while it is unfinished
        self.finished = 0

    def reach(self, work: Work, listed: int, listing: int, closed: int = 0) -> int:
        """Record how far an input has come. Returns its entry."""
        entry = (*work.stamp, listed, listing, closed)
        if self.work is work:
            self.entries[-1] = entry
        else:
            self.work = work
            self.names.append(work.name)
            self.entries.append(entry)
        return len(self.entries) - 1

    def note(self, entry: int, position: int, producer: int, key: str | None, cause: Cause) -> None:
        number = self.causes.setdefault(cause, len(self.causes))
        self.outcomes.append((entry, position, producer, key is not None, number))
        if key is not None:
            self.failed_keys.append(key)


class Outbox:
    """One commit runs beside the computing, so an upload overlaps it. Any thread may ask for one."""

    def __init__(
        self,
        store: Store,
        terms: Terms,
        stages: Stages,
        scratch: str,
        slot: memoryview,
        channel: Channel,
        abort: Callable[[BaseException], Any],
    ) -> None:
        self._store, self._terms, self._scratch = store, terms, scratch
        self._slot, self._channel, self._abort = slot, channel, abort
        pack = getattr(stages.job, "pack", None)
        self._hints = [
            LayoutHints(producer, pack if name is None else False) for name, producer in terms.producers.items()
        ]
        self._load = _Load()
        self._committing: threading.Thread | None = None
        self.lock = threading.RLock()

    def add(
        self,
        work: Work,
        position: int,
        listing: int,
        key: str,
        tags: Tags,
        producers: tuple[int, ...],
        sample: Sequence[Features],
    ) -> None:
        with self.lock:
            try:
                shard = self._load.shards.get(producers)
                if shard is None or not shard.writer.fits(sample):
                    shard = self._open(producers)
                shard.writer.add(sample)
            except OSError as error:
                self._abort(explain(error, error.filename or self._store.where(SHARDS)))
                raise
            entry, spans = self._load.reach(work, position + 1, listing), shard.spans
            if spans and (last := spans[-1])[0] == entry and last[1] + last[2] == position:
                last[2] += 1
            else:
                spans.append([entry, position, 1])
            shard.keys.append(key)
            shard.tags.append(tags)
            if shard.writer.size >= self._terms.shard_size or len(shard.keys) >= MAX_ROWS:
                self.commit()

    def _open(self, producers: tuple[int, ...]) -> _Shard:
        if producers in self._load.shards:
            self.commit()
        self._check_mount()
        name = new_id(self._terms.run)
        folder = self._store.stage(f"{SHARDS}/{name}", self._scratch)
        writer = ShardWriter(folder, [self._hints[producer] for producer in producers], self._terms.codec)
        shard = self._load.shards[producers] = _Shard(name, writer)
        return shard

    def _check_mount(self) -> None:
        """A lost mount leaves an empty folder, in which writing would succeed."""
        if self._store.is_local and not os.path.exists(self._store.where(MARKER)):
            raise explain(FileNotFoundError(errno.ENOENT, "the cache is gone"), self._store.url)

    def leave_out(self, work: Work, position: int, listing: int, key: str | None, producer: int, cause: Cause) -> None:
        """A sample that failed or, without a key, was skipped."""
        with self.lock:
            self._load.note(self._load.reach(work, position + 1, listing), position, producer, key, cause)
            self._bound()

    def close(self, work: Work, listed: int, listing: int) -> None:
        with self.lock:
            self._load.reach(work, listed, listing, 1)
            self._finish()

    def fail(self, work: Work, cause: Cause) -> None:
        with self.lock:
            load = self._load
            load.note(len(load.entries) - 1 if load.work is work else load.reach(work, 0, 0), LISTING, -1, "", cause)
            self._finish()

    def _finish(self) -> None:
        self._load.work = None
        self._load.finished += 1
        self._bound()

    def _bound(self) -> None:
        load = self._load
        if len(load.entries) > MAX_ROWS or len(load.outcomes) > MAX_ROWS or len(load.causes) > 1000:
            self.commit()

    def commit(self, *, wait: bool = False) -> None:
        with self.lock:
            self._join()
            if self._load.entries:
                self._slot[COMMITTING] = 1
                self._committing = threading.Thread(target=self._write, args=[self._load], daemon=True)
                self._load = _Load()
                self._committing.start()
            if wait:
                self._join()

    def _join(self) -> None:
        if self._committing:
            self._committing.join()

    def _write(self, load: _Load) -> None:
        try:
            self._check_mount()
            for number, shard in enumerate(list(load.shards.values()) or [None]):
                self._write_one(load, shard, with_outcomes=number == 0)
        except BaseException as error:
            self._abort(error)
        self._channel.send("committed", load.finished, load.work and Entry(*load.entries[-1]))
        self._slot[COMMITTING] = 0

    def _write_one(self, load: _Load, shard: _Shard | None, *, with_outcomes: bool) -> None:
        terms = self._terms
        names, entries = document.pack_texts(load.names), table(load.entries, len(Entry._fields))
        ids = list(terms.producers.values())
        receipt = Receipt(shard.id if shard else new_id(terms.run), ids, terms.context, names, entries)
        if with_outcomes:
            receipt.outcomes = table(load.outcomes, len(Outcome._fields))
            receipt.causes, receipt.failed_keys = list(load.causes), load.failed_keys
        if shard is None:
            receipt.write(self._store)
            return
        with writing(os.path.dirname(shard.writer.folder)):
            receipt.arrays, receipt.spans = shard.writer.close(), table(shard.spans, 3)
        self._store.publish(shard.writer.folder, f"{SHARDS}/{shard.id}")
        receipt.write(self._store, shard.keys, shard.tags)
