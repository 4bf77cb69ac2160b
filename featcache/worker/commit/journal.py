"""A copy, in the worker's scratch folder, of what it has not committed. If it dies, another process commits that.

There is one file for each commit, with a record for each step of the outbox. A record is written with one call, so it
outlives the process; it need not outlive the machine, and is never synced.
"""

from __future__ import annotations

import enum
import os
import pickle
import struct
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter, thread_time
from typing import Any, NamedTuple, Optional

from featcache.errors import StorageError
from featcache.format.chunks.chunk_file import crc32c
from featcache.format.receipt import Entry
from featcache.worker.protocol import Slot

# Until a worker has died, a journal is kept only while it costs next to nothing.
_FREE_SECONDS = 0.005
_FREE_SHARE = 0.005  # of the worker's time
_FREE_BYTES = 16 << 20
MAX_BYTES = 128 << 20  # after a death: at this size, the worker commits
_HEAD = struct.Struct(f"<QB{len(Entry._fields)}q")  # the size of the pickle that follows, a Step, and an Entry
_CHECKSUM = struct.Struct("<I")  # of both
_NO_ENTRY = (0,) * len(Entry._fields)


class Step(enum.IntEnum):
    ROW = 0
    TAGS = 1
    LEFT_OUT = 2
    CLOSED = 3
    FAILED = 4
    STAGED = 5  # a folder that a death would leave behind
    END = 6  # the file has all of its commit, so the next file goes on from it


class Saved(NamedTuple):
    """What the journals of a dead worker hold."""

    files: list[tuple[str, int]]  # each one's path, and how many of its bytes count
    records: int
    finished: int  # as in `Committed`
    reached: Optional[Entry]


def _path(scratch: str, commit: int) -> str:
    return os.path.join(scratch, f"journal-{commit}")


class Journal:
    def __init__(self, scratch: str, slot: Slot, *, is_wanted: bool) -> None:
        self.is_kept = is_wanted  # whether it has all that is in the next commit
        self.size = 0
        self._is_wanted = is_wanted
        self._scratch = scratch
        self._slot = slot
        self._commit = 0
        self._file: int | None = None
        self._born = perf_counter()
        self._spent = 0.0

    def note(self, kind: Step, entry: tuple[int, ...] = _NO_ENTRY, details: object = None) -> None:
        """Append a record. Call it only while the journal `is_kept`."""
        before = thread_time()  # by the clock, one wait for a core would use up the allowance
        allowed = _FREE_SECONDS + _FREE_SHARE * (perf_counter() - self._born)
        is_free = self._spent < allowed and self.size < _FREE_BYTES
        self.is_kept = (is_free or bool(self._slot.careful)) and self._append(kind, entry, details)
        self._slot.unsaved = not self.is_kept
        self._spent += thread_time() - before

    def _append(self, kind: Step, entry: tuple[int, ...], details: object) -> bool:
        try:
            if self._file is None:
                flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
                self._file = os.open(_path(self._scratch, self._commit), flags, 0o600)
            data = pickle.dumps(details, 5)
            record = _HEAD.pack(len(data), kind, *entry) + data
            record += _CHECKSUM.pack(crc32c(record))
            self.size += len(record)
            return os.write(self._file, record) == len(record)
        except (OSError, pickle.PicklingError, AttributeError, TypeError):  # the build does not depend on it
            return False

    def turn(self) -> str:
        """A commit begins. Returns the file that is of no use once it has ended."""
        if self._file is not None:
            if self.is_kept:
                self._append(Step.END, _NO_ENTRY, None)
            with suppress(OSError):
                os.close(self._file)
        self._file = None
        self._commit += 1
        self.size = 0
        self.is_kept = self._is_wanted
        self._slot.unsaved = False
        return _path(self._scratch, self._commit - 1)


def _heads(path: str) -> Iterator[tuple[Step, Entry, int]]:
    """The step and the entry of each whole record, and the offset at which it ends."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            length, kind, *entry = _HEAD.unpack(head)
            if file.tell() + length + _CHECKSUM.size > size:
                return
            yield Step(kind), Entry(*entry), file.seek(length + _CHECKSUM.size, os.SEEK_CUR)


def find_saved(scratch: str, commit: int, *, resumes_midway: bool) -> Saved | None:
    """From the first commit that is not known to have ended, up to the last step that a worker can go on from."""
    saved = None
    whole: list[tuple[str, int]] = []
    records = finished = 0
    while True:
        path = _path(scratch, commit + len(whole))
        for kind, entry, end in _heads(path):
            records += 1
            if kind in (Step.CLOSED, Step.FAILED):
                finished += 1
                saved = Saved([*whole, (path, end)], records, finished, None)
            elif kind in (Step.ROW, Step.LEFT_OUT) and resumes_midway:
                saved = Saved([*whole, (path, end)], records, finished, entry)
            elif kind == Step.END:
                whole.append((path, end))
                break
        else:
            return saved


def read_journal(path: str, end: int) -> Iterator[tuple[Step, Entry, Any]]:
    damaged = StorageError(f"{path}, which held a dead worker's samples, is damaged. Run the same command again.")
    try:
        with open(path, "rb") as file:
            while file.tell() < end:
                head = file.read(_HEAD.size)
                length, kind, *entry = _HEAD.unpack(head)
                data = file.read(min(length, end))
                if file.read(_CHECKSUM.size) != _CHECKSUM.pack(crc32c(head + data)):
                    raise damaged
                yield Step(kind), Entry(*entry), pickle.loads(data)
    except (OSError, struct.error):
        raise damaged from None
