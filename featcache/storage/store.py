"""The calls that every kind of storage answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple


class FileInfo(NamedTuple):
    """A file or folder in a listing. `name` is relative to the listed folder, with forward slashes."""

    name: str
    size: int
    modified: float  # seconds since the epoch
    change_token: str  # changes with the content: the ETag, or else the modification time
    is_folder: bool
    is_encoded: bool = False  # `size` is that of a Content-Encoding, so only `save` reads it right. S3 does not tell.


class Store(ABC):
    """A folder. Paths are relative to it, with forward slashes.

    A missing file raises FileNotFoundError, and every other fault StorageError. A store pickles, and may
    be used from several threads and after a fork.
    """

    url: str  # absolute, and free of secrets
    is_local: bool

    def where(self, path: str) -> str:
        """A file's full name."""
        return f"{self.url.rstrip('/')}/{path}" if path else self.url

    @abstractmethod
    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """A file's bytes from `start` to `end`, fewer only where the file ends. A negative `start` reads its tail."""

    def read_ranges(self, ranges: Sequence[tuple[str, int, int | None]]) -> list[bytes]:
        """`read` of each (path, start, end), concurrently. A FileNotFoundError's `filename` is `where(path)`."""
        from concurrent.futures import ThreadPoolExecutor

        if len(ranges) < 2:
            return [self.read(*span) for span in ranges]
        with ThreadPoolExecutor(16) as threads:  # a network mount answers many reads in the time of one
            return list(threads.map(lambda span: self.read(*span), ranges))

    def save(self, path: str, file: BinaryIO) -> list[str]:
        """Fill `file` with a whole file, as it is sent. Returns the content encodings that are still on it."""
        file.write(self.read(path))
        return []

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Create or replace a file, atomically and durably."""

    def jot(self, path: str, data: bytes) -> None:
        """Write a file that has its own checksum, and that a crash may therefore lose or cut off."""
        self.write(path, data)

    def mark(self, path: str) -> None:
        """Create an empty file, which need not outlive the machine."""
        self.write(path, b"")

    def unmark(self, paths: Sequence[str]) -> None:
        """Delete files that are known to be no folders."""
        self.remove(paths)

    @abstractmethod
    def stage(self, path: str, scratch: str) -> str:
        """A new local folder to fill, which `publish` then makes the folder `path`. It may lie below `scratch`."""

    def sync_early(self, staged: str) -> None:  # noqa: B027
        """Where `publish` would wait for a disk, have it take the large files of a staged folder as they are so far."""

    @abstractmethod
    def publish(self, staged: str, path: str, *, durable: bool = True) -> None:
        """Put the files of a staged folder below `path`, replacing any of the same names.

        Unless they are to be `durable`, a disk may take its time, and a crash of the machine then cuts them off.
        """

    @abstractmethod
    def copy(self, source: str, path: str) -> None:
        """Atomically make `path` hold the bytes of the file `source`."""

    @abstractmethod
    def stat(self, path: str) -> FileInfo:
        """One file or folder."""

    @abstractmethod
    def entries(self, folder: str = "", *, recursive: bool = False) -> list[FileInfo]:
        """A folder's files and folders, or all the files below it, by name. A missing folder is empty."""

    @abstractmethod
    def names(self, folder: str, prefix: str = "") -> list[str]:
        """Those of a folder's entries that begin so, in order. It costs less than `entries`, on a disk and on S3."""

    @abstractmethod
    def remove(self, paths: Iterable[str]) -> None:
        """Delete files, and whole folders. Missing ones are passed over."""
