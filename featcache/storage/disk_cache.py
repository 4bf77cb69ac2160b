"""Copies of remote bytes on a local disk, shared by all processes of a machine and kept within a size.

Each remote file has a *shelf*: one local file with a table of (offset, length), an entry per slot, followed by the
records in the order they came. A record ends in a crc32c that is seeded with its shelf and slot. So a reader takes
no lock and trusts nothing: after a kill, an eviction or any damage, a record is either right or absent. The crc32c
cannot move to the table: a chunk ends in its own, so all chunks of one length have the same, and a stale entry
would pass for another row's chunk.

Writers take turns. They book their bytes in a ledger first, and make room by removing the shelves unused for longest.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import shutil
import stat
import struct
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from featcache.errors import UsageError
from featcache.storage.descriptors import BINARY, Absent, Descriptor, Holder, read_at, read_into

try:
    from fcntl import LOCK_EX, LOCK_UN, flock

    HAS_FLOCK = True
except ImportError:
    HAS_FLOCK = False

log = logging.getLogger(__name__)

PRIVATE_SIZE = 2 << 30  # the chunk indexes of 40 million samples of three arrays
CLAIM_SECONDS = 2.0  # how long others wait for the process that said it would fill a shelf
_STALE_LOCK_SECONDS = 10.0
_INDEX_GRACE_SECONDS = 600.0  # a lost index costs a request for every sample of its file, so data goes first
_BLOCK, _NAME = 4096, 128  # bytes: the disk's unit, and a file's share of its folder
_OVERHEAD = 3 * _BLOCK  # the folders and the ledger
_SHELF = re.compile(r"[0-9a-f]{32}\.(data|index)")
_ENTRY = struct.Struct("<qq")
_unpack = _ENTRY.unpack
_RESIDUE = crc32c(bytes(4))  # of any bytes followed by their crc32c, under any seed


class Shelf(Holder):
    """The local copies of `slots` pieces of one immutable thing, none longer than `longest` bytes."""

    __slots__ = ("_longest", "_seed", "path", "slots")

    def __init__(self, folder: str, identity: object, slots: int, longest: int, is_index: bool) -> None:
        super().__init__()
        digest = hashlib.blake2b(repr((1, identity, slots)).encode(), digest_size=20).digest()
        self.path = os.path.join(folder, f"{digest[:16].hex()}.{'index' if is_index else 'data'}")
        self.slots = slots
        self._seed = int.from_bytes(digest[16:], "little")
        self._longest = longest + 4

    def read(self, slot: int) -> NDArray[np.uint8]:
        """A writable copy of a piece. Raises Absent."""
        held = self.descriptor
        try:
            descriptor = held or Descriptor(self.path)
            offset, length = _unpack(read_at(descriptor.number, 16, slot * 16))
            if 4 <= length <= self._longest:
                record = np.empty(length, np.uint8)
                whole = read_into(descriptor.number, (record,), offset) == length
                if whole and crc32c(record, self._seed ^ slot) == _RESIDUE:  # type: ignore[arg-type]
                    if not held:
                        self._mark_used(descriptor)
                    return record[:-4]
        except (OSError, struct.error):
            pass
        self.descriptor = None
        if held:  # the file may have been removed and made again
            return self.read(slot)
        raise Absent

    def get(self, slot: int) -> NDArray[np.uint8] | None:
        try:
            return self.read(slot)
        except Absent:
            return None

    def is_claimed(self) -> bool:
        """Whether a process made this shelf a moment ago, and has yet to fill it."""
        try:
            status = os.stat(self.path)
        except OSError:
            return False
        return status.st_size <= self.slots * _ENTRY.size and abs(time.time() - status.st_mtime) < CLAIM_SECONDS

    def append(self, pieces: Sequence[tuple[int, bytes]]) -> None:
        with _open(self.path) as file:
            offset = max(file.seek(0, os.SEEK_END), self.slots * _ENTRY.size)
            file.truncate(offset)
            file.seek(offset)
            for slot, data in pieces:
                file.write(data)
                file.write(crc32c(data, self._seed ^ slot).to_bytes(4, "little"))
            for slot, data in pieces:
                file.seek(slot * _ENTRY.size)
                file.write(_ENTRY.pack(offset, len(data) + 4))
                offset += len(data) + 4

    def _mark_used(self, descriptor: Descriptor) -> None:
        self.hold(descriptor)
        with suppress(OSError):
            if time.time() - os.fstat(descriptor.number).st_mtime > CLAIM_SECONDS:
                os.utime(self.path)


class DiskCache:
    """`size` is in bytes; the default is half of the room that the disk has for the folder."""

    def __init__(self, folder: str, size: int | None, mode: int = 0o777) -> None:
        self.folder = folder
        self._mode = mode
        self._warned = False
        self.size = size or 0
        with self._harmless(), self._ledger() as ledger:
            used = self._used(ledger)
            self.size = size or (used + shutil.disk_usage(folder).free) // 2
            _record(ledger, self._evict(self.size) if used > self.size else used)

    @classmethod
    def at(cls, cache_dir: str, size: int | None) -> DiskCache:
        folder = os.path.join(os.path.abspath(os.path.expanduser(cache_dir)), "featcache")
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cache_dir is {cache_dir}: {error.strerror}. Give a folder you can write to.") from None
        return cls(folder, size)

    @classmethod
    def private(cls) -> DiskCache | None:
        """This user's place among the temporary files, if there is one that nobody else can write to."""
        user = os.getuid() if hasattr(os, "getuid") else None  # Windows has a temporary folder per user
        try:
            folder = os.path.join(tempfile.gettempdir(), f"featcache-indexes-{user or 0}")
            os.makedirs(folder, 0o700, exist_ok=True)
            status = os.lstat(folder)
        except OSError:
            return None
        if user is not None and (status.st_uid != user or status.st_mode & 0o077 or not stat.S_ISDIR(status.st_mode)):
            return None
        cache = cls(folder, None, 0o700)
        cache.size = min(cache.size, PRIVATE_SIZE)
        return cache

    def shelf(self, identity: object, slots: int, longest: int, *, is_index: bool = False) -> Shelf:
        return Shelf(self.folder, identity, slots, longest, is_index)

    def put(self, pieces: dict[Shelf, list[tuple[int, bytes]]]) -> set[Shelf]:
        """Keep (slot, bytes) on each shelf, as far as there is room. Returns the shelves that took theirs."""
        kept = set()
        with self._harmless(), self._ledger() as ledger:
            for shelf, wanted in pieces.items():
                absent = [piece for piece in wanted if shelf.get(piece[0]) is None]  # another process may be ahead
                if not absent or self._add(ledger, shelf, absent):
                    kept.add(shelf)
        return kept

    def claim(self, shelves: Sequence[Shelf]) -> set[Shelf]:
        """Say that this process will fill the shelves. Returns those that another one is filling already."""
        taken = set()
        with self._harmless(), self._ledger() as ledger:
            for shelf in shelves:
                if shelf.is_claimed() or shelf.get(0) is not None:
                    taken.add(shelf)
                elif not os.path.exists(shelf.path):
                    self._add(ledger, shelf, [])
        return taken

    def _add(self, ledger: BinaryIO, shelf: Shelf, pieces: Sequence[tuple[int, bytes]]) -> bool:
        table, records = shelf.slots * _ENTRY.size, sum(len(data) + 4 for _, data in pieces)
        alone = _cost(table + records)
        if alone + _OVERHEAD > self.size:
            return False

        def growth() -> int:
            try:
                size = os.path.getsize(shelf.path)
            except FileNotFoundError:
                return alone
            return _cost(max(size, table) + records) - _cost(size)

        used = self._used(ledger)
        if used + growth() > self.size:  # a tenth at a time, since it takes a listing
            used = self._evict(min(self.size * 0.9, self.size - alone))
        _record(ledger, used + growth())
        shelf.append(pieces)
        return True

    def _used(self, ledger: BinaryIO) -> int:
        """Never less than the truth: a writer that is killed has booked more than it wrote."""
        ledger.seek(0)
        text = ledger.read(12)
        return int.from_bytes(text[:8], "little") if len(text) == 12 and crc32c(text) == _RESIDUE else self._scan()[0]

    def _scan(self) -> tuple[int, list[tuple[float, int, str]]]:
        """The bytes in use, and each shelf's time of last use, cost and path."""
        shelves = []
        with os.scandir(self.folder) as listing:
            for entry in listing:
                if match := _SHELF.fullmatch(entry.name):
                    status = entry.stat()
                    grace = _INDEX_GRACE_SECONDS if match[1] == "index" else 0
                    shelves.append((status.st_mtime + grace, _cost(status.st_size), entry.path))
        return _OVERHEAD + sum(cost for _, cost, _ in shelves), shelves

    def _evict(self, target: float) -> int:
        used, shelves = self._scan()
        for _, cost, path in sorted(shelves):
            if used <= target:
                break
            with suppress(PermissionError):
                os.truncate(path, 0)  # removing alone frees nothing while a reader has the file open
            os.remove(path)
            used -= cost
        return used

    @contextmanager
    def _ledger(self) -> Iterator[BinaryIO]:
        os.makedirs(self.folder, self._mode, exist_ok=True)  # a cleaner of temporary files may have come by
        with _open(os.path.join(self.folder, "ledger"), 0) as ledger, _locked(ledger, self.folder):
            yield ledger

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """A full or read-only disk costs speed, and is no error."""
        try:
            yield
        except OSError as error:
            if not self._warned:
                log.warning("Cannot keep local copies in %s: %s. Reading goes on.", self.folder, error.strerror)
            self._warned = True


def _cost(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK + _NAME


def _open(path: str, buffering: int = -1) -> BinaryIO:
    return open(os.open(path, os.O_RDWR | os.O_CREAT | BINARY, 0o666), "r+b", buffering)


def _record(ledger: BinaryIO, used: int) -> None:
    text = used.to_bytes(8, "little")
    ledger.seek(0)
    ledger.write(text + crc32c(text).to_bytes(4, "little"))


@contextmanager
def _locked(ledger: BinaryIO, folder: str) -> Iterator[None]:
    if HAS_FLOCK:  # ends with its process
        flock(ledger, LOCK_EX)
        try:
            yield
        finally:
            flock(ledger, LOCK_UN)  # closing would not do: a child forked meanwhile has the file open too
        return
    lock = os.path.join(folder, "lock")
    while True:
        try:
            os.mkdir(lock)
            break
        except FileExistsError:
            with suppress(FileNotFoundError):
                if time.time() - os.path.getmtime(lock) > _STALE_LOCK_SECONDS:
                    os.rmdir(lock)
            time.sleep(0.002)
    try:
        yield
    finally:
        os.rmdir(lock)
