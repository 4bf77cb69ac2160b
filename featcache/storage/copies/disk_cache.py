"""Copies of remote bytes on a local disk, shared by all processes of a machine and kept within a size.

Each remote file has one *cached file*, with a table of (offset, length), an entry per slot, followed by the
records in the order they came. A record ends in a crc32c that is seeded with its file and slot. So a reader takes
no lock and trusts nothing: after a kill, an eviction or any damage, a record is either right or absent. The crc32c
cannot move to the table: a chunk ends in its own, so all chunks of one length have the same, and a stale entry
would pass for another row's chunk.

Writers take turns. They book their bytes in a tally first, and make room by removing the files unused for longest.
Copies of whole files, which `whole.py` describes, share the tally and the room.
"""

from __future__ import annotations

import errno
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
from typing import BinaryIO, NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from featcache.errors import UsageError
from featcache.storage.copies.whole import UNFINISHED, WholeCopy, write_at
from featcache.storage.descriptors import BINARY, Absent, Descriptor, Holder, read_at, read_into

try:
    from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, flock

    HAS_FLOCK = True
except ImportError:
    HAS_FLOCK = False

log = logging.getLogger(__name__)

PRIVATE_SIZE = 2 << 30  # the chunk indexes of 40 million samples of three arrays
CLAIM_SECONDS = 2.0  # how long others wait for the process that said it would fill a file
_STALE_LOCK_SECONDS = 10.0
_INDEX_GRACE_SECONDS = 600.0  # a lost index costs a request for every sample of its file, so data goes first
_GRACE_SECONDS = {"index": _INDEX_GRACE_SECONDS, "data": 0.0, "part": -float("inf")}  # a killed fetcher's goes first
_BLOCK = 4096  # bytes: the disk's unit
_NAME = 128  # bytes: a file's share of its folder
_CHECKSUM = 4  # bytes
_OVERHEAD = 3 * _BLOCK  # the folders and the tally
_TALLY = "ledger"  # its file, under the name that other releases on the machine lock too
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(data|index|part)")
_ENTRY = struct.Struct("<qq")
_unpack = _ENTRY.unpack
_RESIDUE = crc32c(bytes(4))  # of any bytes followed by their crc32c, under any seed


class _OnDisk(NamedTuple):
    """A cached file as eviction sees it. They sort in the order in which they are removed."""

    last_used: float
    cost: int
    path: str


class CachedFile(Holder):
    """The local copies of `slots` pieces of one immutable thing, none longer than `longest` bytes."""

    __slots__ = ("_longest", "_seed", "path", "slots")

    def __init__(self, folder: str, identity: object, slots: int, longest: int, is_index: bool) -> None:
        super().__init__()
        digest = hashlib.blake2b(repr((1, identity, slots)).encode(), digest_size=20).digest()
        self.path = os.path.join(folder, f"{digest[:16].hex()}.{'index' if is_index else 'data'}")
        self.slots = slots
        self._seed = int.from_bytes(digest[16:], "little")
        self._longest = longest + _CHECKSUM

    def read(self, slot: int) -> NDArray[np.uint8]:
        """A writable copy of a piece. Raises Absent."""
        held = self.descriptor
        try:
            descriptor = held or Descriptor(self.path)
            offset, length = _unpack(read_at(descriptor.number, 16, slot * 16))
            if _CHECKSUM <= length <= self._longest:
                record = np.empty(length, np.uint8)
                whole = read_into(descriptor.number, (record,), offset) == length
                if whole and crc32c(record, self._seed ^ slot) == _RESIDUE:  # type: ignore[arg-type]
                    if not held:
                        self._mark_used(descriptor)
                    return record[:-_CHECKSUM]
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
        """Whether a process made this file a moment ago, and has yet to fill it."""
        try:
            status = os.stat(self.path)
        except OSError:
            return False
        return status.st_size <= self.slots * _ENTRY.size and abs(time.time() - status.st_mtime) < CLAIM_SECONDS

    def withdraw_claim(self) -> None:
        if self.is_claimed():
            with suppress(OSError):
                os.utime(self.path, (0, 0))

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
                file.write(_ENTRY.pack(offset, len(data) + _CHECKSUM))
                offset += len(data) + _CHECKSUM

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
        with self._harmless(), self._tally() as tally:
            used = self._used(tally)
            self.size = size or (used + shutil.disk_usage(folder).free) // 2
            _record(tally, self._evict(self.size) if used > self.size else used)

    @classmethod
    def at(cls, cache_dir: str, size: int | None) -> DiskCache:
        folder = os.path.join(os.path.abspath(os.path.expanduser(cache_dir)), "featcache")
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            advice = "Give a folder that you can write to."
            raise UsageError(f"Cannot use {cache_dir} as cache_dir: {error.strerror}. {advice}") from None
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

    def file(self, identity: object, slots: int, longest: int, *, is_index: bool = False) -> CachedFile:
        return CachedFile(self.folder, identity, slots, longest, is_index)

    def put(self, pieces: dict[CachedFile, list[tuple[int, bytes]]]) -> set[CachedFile]:
        """Keep (slot, bytes) in each file, as far as there is room. Returns the files that took theirs."""
        kept = set()
        with self._harmless(), self._tally() as tally:
            for cached, wanted in pieces.items():
                absent = [piece for piece in wanted if cached.get(piece[0]) is None]  # another process may be ahead
                if not absent or self._add(tally, cached, absent):
                    kept.add(cached)
        return kept

    def claim(self, files: Sequence[CachedFile]) -> set[CachedFile]:
        """Say that this process will fill the files. Returns those that another one is filling already."""
        taken = set()
        with self._harmless(), self._tally() as tally:
            for cached in files:
                if cached.is_claimed() or cached.get(0) is not None:
                    taken.add(cached)
                elif not os.path.exists(cached.path):
                    self._add(tally, cached, [])
        return taken

    def room(self) -> int:
        """The bytes that it may hold, or fewer where the disk has less."""
        with self._harmless(), self._tally() as tally:
            return min(self.size, self._used(tally) + shutil.disk_usage(self.folder).free)
        return 0

    def begin(self, copy: WholeCopy) -> int | None:
        """A descriptor to fill, with its room booked. None if another process is filling it, or has. Raises OSError."""
        with self._tally() as tally:
            if copy.is_there() or _is_being_filled(copy.unfinished_path):
                return None
            self._remove(tally, [copy.path, copy.unfinished_path])
            cost = cost_of(copy.length)
            used = self._used(tally)
            if used + cost > self.size:
                used = self._evict(min(self.size * 0.9, self.size - cost))
            if used + cost > self.size:
                raise OSError(errno.ENOSPC, "cache_size is too small")
            _record(tally, used + cost)
            descriptor = os.open(copy.unfinished_path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                flock(descriptor, LOCK_EX)
                os.ftruncate(descriptor, copy.length)  # a listing then finds all that was booked
            except OSError:
                os.close(descriptor)
                os.remove(copy.unfinished_path)
                _record(tally, used)
                raise
            return descriptor

    def finish(self, copy: WholeCopy, descriptor: int, pieces: CachedFile) -> None:
        """Let readers see a filled copy, in place of the pieces that they kept of the same file. Raises OSError."""
        write_at(descriptor, copy.mark, copy.length - len(copy.mark))
        with self._tally() as tally:
            if not os.path.samestat(os.fstat(descriptor), os.stat(copy.unfinished_path)):
                raise FileNotFoundError(errno.ENOENT, "the folder was emptied")
            os.rename(copy.unfinished_path, copy.path)
            self._remove(tally, [pieces.path])

    def discard(self, path: str) -> None:
        with self._harmless(), self._tally() as tally:
            self._remove(tally, [path])

    def _remove(self, tally: BinaryIO, paths: Sequence[str]) -> None:
        used = self._used(tally)
        for path in paths:
            with suppress(FileNotFoundError):
                cost = cost_of(os.path.getsize(path))
                _free(path)
                used -= cost
        _record(tally, used if used >= _OVERHEAD else self._scan()[0])

    def _add(self, tally: BinaryIO, cached: CachedFile, pieces: Sequence[tuple[int, bytes]]) -> bool:
        table = cached.slots * _ENTRY.size
        records = sum(len(data) + _CHECKSUM for _, data in pieces)
        alone = cost_of(table + records)
        if alone + _OVERHEAD > self.size:
            return False

        def growth() -> int:
            try:
                size = os.path.getsize(cached.path)
            except FileNotFoundError:
                return alone
            return cost_of(max(size, table) + records) - cost_of(size)

        used = self._used(tally)
        if used + growth() > self.size:  # a tenth at a time, since it takes a listing
            used = self._evict(min(self.size * 0.9, self.size - alone))
        if used + growth() > self.size:  # copies that are being filled hold the room
            _record(tally, used)
            return False
        _record(tally, used + growth())
        cached.append(pieces)
        return True

    def _used(self, tally: BinaryIO) -> int:
        """Never less than the truth: a writer that is killed has booked more than it wrote."""
        tally.seek(0)
        text = tally.read(12)
        if len(text) == 12 and crc32c(text) == _RESIDUE:
            return int.from_bytes(text[:8], "little")
        return self._scan()[0]

    def _scan(self) -> tuple[int, list[_OnDisk]]:
        """The bytes in use, and the cached files."""
        files = []
        with os.scandir(self.folder) as listing:
            for entry in listing:
                if match := _FILE_NAME.fullmatch(entry.name):
                    status = entry.stat()
                    last_used = status.st_mtime + _GRACE_SECONDS[match[1]]
                    files.append(_OnDisk(last_used, cost_of(status.st_size), entry.path))
        return _OVERHEAD + sum(file.cost for file in files), files

    def _evict(self, target: float) -> int:
        used, files = self._scan()
        for _, cost, path in sorted(files):
            if used <= target:
                break
            if not (path.endswith(UNFINISHED) and _is_being_filled(path)):
                _free(path)
                used -= cost
        return used

    @contextmanager
    def _tally(self) -> Iterator[BinaryIO]:
        os.makedirs(self.folder, self._mode, exist_ok=True)  # a cleaner of temporary files may have come by
        with _open(os.path.join(self.folder, _TALLY), 0) as tally, _locked(tally, self.folder):
            yield tally

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """A full or read-only disk costs speed, and is no error."""
        try:
            yield
        except OSError as error:
            if not self._warned:
                advice = "Reading goes on, but more slowly. Check that folder's free space and permissions."
                log.warning("Cannot keep local copies in %s: %s. %s", self.folder, error.strerror, advice)
            self._warned = True


def cost_of(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK + _NAME


def _free(path: str) -> None:
    with suppress(PermissionError):
        os.truncate(path, 0)  # removing alone frees nothing while a reader has the file open
    os.remove(path)


def _is_being_filled(path: str) -> bool:
    try:
        with open(path, "r+b") as file:
            flock(file, LOCK_EX | LOCK_NB)
            flock(file, LOCK_UN)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _open(path: str, buffering: int = -1) -> BinaryIO:
    return open(os.open(path, os.O_RDWR | os.O_CREAT | BINARY, 0o666), "r+b", buffering)


def _record(tally: BinaryIO, used: int) -> None:
    text = used.to_bytes(8, "little")
    tally.seek(0)
    tally.write(text + crc32c(text).to_bytes(4, "little"))


@contextmanager
def _locked(tally: BinaryIO, folder: str) -> Iterator[None]:
    if HAS_FLOCK:  # ends with its process
        flock(tally, LOCK_EX)
        try:
            yield
        finally:
            flock(tally, LOCK_UN)  # closing would not do: a child forked meanwhile has the file open too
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
