"""What a worker has computed and not yet committed, and the commit: first the shards, then their receipts."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import NoReturn, Optional

import numpy as np
from numpy.typing import NDArray

from featcache.causes import Cause
from featcache.format import document
from featcache.format.encoding.columns import Columns
from featcache.format.layout import MARKER, SHARDS, new_id
from featcache.format.receipt import ALL_PRODUCERS, LISTING, Entry, Outcome, Receipt, table
from featcache.format.shard_writer import Features, LayoutHints, ShardWriter
from featcache.job.blocks import Tags
from featcache.storage.local import explain, writing
from featcache.worker.commit.early_sync import EarlySync
from featcache.worker.commit.journal import MAX_BYTES, Journal, Step
from featcache.worker.listing import ListedSample, public_tags
from featcache.worker.mode import Surroundings
from featcache.worker.protocol import MAX_ROWS, Committed, Work, Writing

_MAX_CAUSES = 1000  # in one receipt
_ONE_PRODUCER = (0,)
_HEAD_BYTES = 128  # about what a record takes for each of its features, beside the array


@dataclass
class _Shard:
    id: str
    writer: Optional[ShardWriter]  # None for rows that are only tags
    sync: Optional[EarlySync] = None  # likewise
    keys: list[str] = field(default_factory=list)
    tags: list[Tags] = field(default_factory=list)
    entries: list[int] = field(default_factory=list)  # for each of its receipt's spans
    positions: list[int] = field(default_factory=list)
    first_rows: list[int] = field(default_factory=list)
    last_entry: int = -1  # what a row must have to go on with the last span
    next_position: int = 0

    def add_row(self, entry: int, sample: ListedSample) -> None:
        if entry != self.last_entry or sample.position != self.next_position:
            self.entries.append(entry)
            self.positions.append(sample.position)
            self.first_rows.append(len(self.keys))
            self.last_entry = entry
        self.next_position = sample.position + 1
        self.keys.append(sample.key)
        self.tags.append(sample.tags)

    def add_rows(self, entry: int, samples: Sequence[ListedSample]) -> None:
        """Of one input, in the order of their positions."""
        first, *rest = samples
        self.add_row(entry, first)
        if samples[-1].position - first.position == len(rest):
            self.next_position += len(rest)
            self.keys += [sample.key for sample in rest]
            self.tags += [sample.tags for sample in rest]
        else:
            for sample in rest:
                self.add_row(entry, sample)

    def public_tags(self) -> list[Tags]:
        names = dict.fromkeys(chain.from_iterable(self.tags))
        return self.tags if public_tags(names) is names else list(map(public_tags, self.tags))

    def spans(self) -> NDArray[np.int64]:
        counts = np.diff(self.first_rows, append=len(self.keys))
        return np.column_stack([self.entries, self.positions, counts]).astype(np.int64, copy=False)


def _entry(work: Work, last: ListedSample | None, closed: bool = False) -> tuple[int, ...]:
    """As an `Entry`, which is too slow to make for each input."""
    listed, listing, pairing = (last.position + 1, last.listing, last.pairing) if last else (0, 0, 0)
    return work.revision, work.origin, work.size, work.change_token, listed, listing, closed, pairing, work.retags


class _Commit:
    """All that one commit makes durable."""

    def __init__(self) -> None:
        self.shards: dict[tuple[int, ...], _Shard] = {}  # by the producers that their samples lacked
        self.names: list[str] = []
        self.entries: list[tuple[int, ...]] = []
        self.outcomes: list[Outcome] = []
        self.causes: dict[Cause, int] = {}
        self.failed_keys: list[str] = []
        self.unfinished: Work | None = None  # the last of `names`, while it has no entry yet,
        self.last: ListedSample | None = None  # and how far it has come
        self.finished = 0

    def reach(self, work: Work, last: ListedSample | None) -> int:
        """Record how far an input has come. Returns its entry's number."""
        if self.unfinished is not work:
            if self.unfinished:
                self.make_entry()
            self.unfinished = work
            self.names.append(work.name)
        self.last = last
        return len(self.entries)

    def make_entry(self) -> None:
        assert self.unfinished
        self.entries.append(_entry(self.unfinished, self.last))
        self.unfinished = self.last = None

    def finish(self, work: Work, last: ListedSample | None, *, closed: bool) -> int:
        """Returns the number of entries."""
        if self.unfinished is not work:
            self.reach(work, last)
        self.entries.append(_entry(work, last, closed))
        self.unfinished = self.last = None
        self.finished += 1
        return len(self.entries)

    def note(self, entry: int, position: int, producer: int, cause: Cause, *, failed: bool, key: str = "") -> None:
        self.outcomes.append(
            Outcome(entry, position, producer, failed, self.causes.setdefault(cause, len(self.causes)))
        )
        if failed:
            self.failed_keys.append(key)

    @property
    def is_full(self) -> bool:
        return len(self.entries) > MAX_ROWS or len(self.outcomes) > MAX_ROWS or len(self.causes) > _MAX_CAUSES


class Outbox:
    """One commit runs beside the computing, so an upload overlaps it. Any thread may ask for one."""

    def __init__(self, around: Surroundings, target: Writing) -> None:
        self._around = around
        self._target = target
        self._store = target.store
        self._shard_size = target.shard_size
        self._producers = around.greeting.config.producers
        pack = getattr(around.stages.job, "pack", None)
        self._hints = [LayoutHints(id_, pack if name is None else False) for name, id_ in self._producers.items()]
        self._next = _Commit()
        self._journal = Journal(around.greeting.scratch, around.slot, is_wanted=not target.journals)
        self._committing: threading.Thread | None = None
        self._lock = threading.RLock()

    def add(self, work: Work, sample: ListedSample, producers: tuple[int, ...], features: Sequence[Features]) -> None:
        with self._lock:
            try:
                shard = self._next.shards.get(producers)
                if shard is None or (writer := shard.writer) is None or not writer.fits(features):
                    shard, writer = self._open(producers)
                writer.add(features)
            except OSError as error:
                self._abort(error)
            shard.add_row(self._next.reach(work, sample), sample)
            if self._journal.is_kept:
                self._note(Step.ROW, work, sample, producers, features)
            is_full = writer.size >= self._shard_size or len(shard.keys) >= MAX_ROWS
            if is_full or (self._journal.size >= MAX_BYTES and self._around.slot.careful):
                self.commit()
            elif shard.sync and writer.size >= shard.sync.due:
                shard.sync.start(writer.size)

    def add_columns(self, work: Work, samples: Sequence[ListedSample], columns: Columns) -> None:
        """As `add` for each of some samples of a job with one producer, but all at once as soon as a shard allows."""
        size = columns.size + len(samples) * len(columns.features) * _HEAD_BYTES
        with self._lock:
            for row, sample in enumerate(samples):
                shard = None if self._journal.is_kept else self._next.shards.get(_ONE_PRODUCER)
                writer = shard.writer if shard and len(shard.keys) + len(samples) < MAX_ROWS else None
                if shard and writer and writer.size + size < self._shard_size and writer.takes(columns):
                    try:
                        writer.add_columns(columns.starting_at(row))
                    except OSError as error:
                        self._abort(error)
                    shard.add_rows(self._next.reach(work, samples[-1]), samples[row:])
                    if shard.sync and writer.size >= shard.sync.due:
                        shard.sync.start(writer.size)
                    return
                self.add(work, sample, _ONE_PRODUCER, [columns.sample(row)])

    def _abort(self, error: OSError) -> NoReturn:
        self._around.abort(explain(error, error.filename or self._store.where(SHARDS)))

    def _note(self, kind: Step, work: Work, sample: ListedSample | None, *rest: object) -> None:
        key, tags = (sample.key, public_tags(sample.tags)) if sample else ("", {})
        self._journal.note(kind, _entry(work, sample), (work.name, key, tags, *rest))

    def begin(self, work: Work) -> None:
        """A new revision, of which nothing is done yet."""
        with self._lock:
            self._next.reach(work, None)

    def add_tags(self, work: Work, sample: ListedSample) -> None:
        with self._lock:
            if () not in self._next.shards:
                self._next.shards[()] = _Shard(new_id(self._target.run), None)
            rows = self._next.shards[()]
            rows.add_row(self._next.reach(work, sample), sample)
            if self._journal.is_kept:
                self._note(Step.TAGS, work, sample)
            if len(rows.keys) >= MAX_ROWS:
                self.commit()

    def _open(self, producers: tuple[int, ...]) -> tuple[_Shard, ShardWriter]:
        if producers in self._next.shards:
            self.commit()
        self._check_mount()
        name = new_id(self._target.run)
        folder = self._store.stage(f"{SHARDS}/{name}", self._around.greeting.scratch)
        if self._journal.is_kept:
            self._journal.note(Step.STAGED, details=folder)
        writer = ShardWriter(folder, [self._hints[producer] for producer in producers], self._target.codec)
        shard = self._next.shards[producers] = _Shard(name, writer, EarlySync(self._store, folder))
        return shard, writer

    def _check_mount(self) -> None:
        """A lost mount leaves an empty folder, in which writing would succeed."""
        if self._store.is_local and not os.path.exists(self._store.where(MARKER)):
            raise explain(FileNotFoundError(errno.ENOENT, "the cache is gone"), self._store.url)

    def leave_out(self, work: Work, sample: ListedSample, producer: int, cause: Cause, *, failed: bool) -> None:
        """A sample that failed, or else was skipped."""
        with self._lock:
            entry = self._next.reach(work, sample)
            self._next.note(entry, sample.position, producer, cause, failed=failed, key=sample.key)
            if self._journal.is_kept:
                self._note(Step.LEFT_OUT, work, sample, producer, cause, failed)
            if self._next.is_full:
                self.commit()

    def close(self, work: Work, last: ListedSample | None) -> None:
        """An input that was listed to its end."""
        with self._lock:
            if self._journal.is_kept:
                self._note(Step.CLOSED, work, last)
            if self._next.finish(work, last, closed=True) > MAX_ROWS:
                self.commit()

    def pause(self, work: Work, last: ListedSample | None) -> None:
        """An input of which this run wants no more. A commit must follow before any other step."""
        with self._lock:
            if self._next.finish(work, last, closed=False) > MAX_ROWS:
                self.commit()

    def fail(self, work: Work, cause: Cause) -> None:
        with self._lock:
            if self._next.unfinished is not work:
                self._next.reach(work, None)
            self._next.note(len(self._next.entries), LISTING, ALL_PRODUCERS, cause, failed=True)
            if self._journal.is_kept:
                self._note(Step.FAILED, work, None, cause)
            self._next.finish(work, self._next.last, closed=False)
            if self._next.is_full:
                self.commit()

    def seal(self) -> None:
        """Commit for the last time."""
        self._lock.acquire()  # for good
        self.commit(wait=True)

    def commit(self, *, wait: bool = False) -> None:
        with self._lock:
            self._join()
            if self._next.names:
                self._start(self._next)
                self._next = _Commit()
            if wait:
                self._join()

    def _start(self, commit: _Commit) -> None:
        is_midway = commit.unfinished is not None
        if is_midway:
            commit.make_entry()
        committed = Committed(commit.finished, Entry(*commit.entries[-1]) if is_midway else None)
        shards = list(commit.shards.values())
        name = shards[0].id if shards else new_id(self._target.run)
        slot = self._around.slot
        slot.commit_id = name.encode()
        slot.commit_size = sum(shard.writer.size for shard in shards if shard.writer)
        slot.committing = True
        details = commit, name, committed, self._journal.turn()
        self._committing = threading.Thread(target=self._write, args=details, daemon=True)
        self._committing.start()

    def _join(self) -> None:
        if self._committing:
            self._committing.join()

    def _write(self, commit: _Commit, name: str, committed: Committed, journal: str) -> None:
        try:
            self._check_mount()
            if not commit.shards:
                self._receipt(commit, name, with_outcomes=True).write(self._store)
            for number, shard in enumerate(commit.shards.values()):
                self._write_shard(shard, self._receipt(commit, shard.id, with_outcomes=number == 0))
        except BaseException as error:
            self._around.abort(error)
        self._around.channel.send(committed)
        with suppress(OSError):
            os.remove(journal)
        self._around.slot.committing = False

    def _receipt(self, commit: _Commit, name: str, *, with_outcomes: bool) -> Receipt:
        receipt = Receipt(name, list(self._producers.values()), self._target.context)
        receipt.names = document.pack_texts(commit.names)
        receipt.entries = table(commit.entries, len(Entry._fields))
        if with_outcomes:
            receipt.outcomes = table(commit.outcomes, len(Outcome._fields))
            receipt.causes = list(commit.causes)
            receipt.failed_keys = commit.failed_keys
        return receipt

    def _write_shard(self, shard: _Shard, receipt: Receipt) -> None:
        if shard.sync:
            shard.sync.finish()
        if shard.writer:
            with writing(os.path.dirname(shard.writer.folder)):
                receipt.arrays = shard.writer.close()
            self._store.publish(shard.writer.folder, f"{SHARDS}/{shard.id}")
        receipt.spans = shard.spans()
        receipt.write(self._store, shard.keys, shard.public_tags())
