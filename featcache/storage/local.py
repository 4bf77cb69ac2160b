"""A folder on a local or mounted disk. fsspec's local filesystem neither writes atomically nor calls fsync."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from featcache.errors import StorageError
from featcache.storage.store import FileInfo, Store

TEMPORARY = ".tmp-"  # begins the name of a file that is not yet in its place


def explain(error: OSError, path: str) -> StorageError:
    """A fault of the disk, with the way out."""
    if error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)):
        fix = "The disk is full, or over its quota. Free some space"
    elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        fix = "Check the folder's permissions"
    elif error.errno == errno.EMFILE:
        fix = "This process may open no more files. Raise `ulimit -n`, or close those that the program leaves open"
    elif error.errno == errno.ENFILE:
        fix = "This machine may open no more files. End the program that holds them, or raise fs.file-max"
    else:
        fix = "Check that the folder is there and its disk is mounted"
    return StorageError(f"Cannot use {path}: {error.strerror or error}. {fix}, then run the same command again.")


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None
    except OSError as error:
        raise explain(error, path) from None


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain(error, path) from None


def _sync(path: str) -> None:
    is_folder = os.path.isdir(path)
    if is_folder and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder.
        if not (is_folder and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def _entry(name: str, status: os.stat_result) -> FileInfo:
    return FileInfo(name, status.st_size, status.st_mtime, str(status.st_mtime_ns), stat.S_ISDIR(status.st_mode))


class LocalStore(Store):
    is_local = True

    def __init__(self, folder: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(folder))
        self._seen = False

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        with _reading(self.where(path)), open(self.where(path), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.seek(max(0, size + start) if start < 0 else start)
            return file.read(max(0, (size if end is None else min(end, size)) - start))

    def write(self, path: str, data: bytes) -> None:
        with self._replacing(path) as temporary, open(temporary, "wb") as file:
            file.write(data)

    def stage(self, path: str, scratch: str) -> str:
        with writing(self.where(path)):
            self._make_folder(os.path.dirname(path))
            staged = self._temporary(path)
            os.mkdir(staged)
        return staged

    def publish(self, staged: str, path: str) -> None:
        target = self.where(path)
        with writing(target):
            for folder, _, names in os.walk(staged, topdown=False):
                for name in names:
                    _sync(os.path.join(folder, name))
                _sync(folder)
            if os.path.exists(target):
                for name in os.listdir(staged):
                    os.replace(os.path.join(staged, name), os.path.join(target, name))
                os.rmdir(staged)
                _sync(target)
            else:
                try:
                    os.rename(staged, target)
                except OSError:
                    if not os.path.isdir(target):
                        raise
                    self.publish(staged, path)  # another process made the folder just now
            _sync(os.path.dirname(target))

    def copy(self, source: str, path: str) -> None:
        with self._replacing(path) as temporary:
            try:
                os.link(self.where(source), temporary)
            except OSError:
                shutil.copyfile(self.where(source), temporary)

    def stat(self, path: str) -> FileInfo:
        with _reading(self.where(path)):
            return _entry(os.path.basename(self.where(path)), os.stat(self.where(path)))

    def entries(self, folder: str = "", *, recursive: bool = False) -> list[FileInfo]:
        found: list[FileInfo] = []
        waiting = [""]
        while waiting:
            prefix = waiting.pop()
            path = os.path.join(self.where(folder), prefix)
            with suppress(FileNotFoundError), _reading(path), os.scandir(path) as listing:
                for child in listing:
                    if recursive and child.is_dir(follow_symlinks=False):
                        waiting.append(f"{prefix}{child.name}/")
                        continue
                    with suppress(FileNotFoundError):  # renamed or removed since it was listed
                        found.append(_entry(prefix + child.name, child.stat()))
        return sorted(found)

    def names(self, folder: str, prefix: str = "") -> list[str]:
        with suppress(FileNotFoundError), _reading(self.where(folder)):
            return sorted(name for name in os.listdir(self.where(folder)) if name.startswith(prefix))
        return []

    def remove(self, paths: Iterable[str]) -> None:
        for path in map(self.where, paths):
            with writing(path), suppress(FileNotFoundError):
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.rmtree(path)
                else:
                    os.remove(path)

    def _make_folder(self, folder: str) -> None:
        # The root is made once at most: after a mount is lost, its empty mount point must not be filled.
        if not self._seen:
            os.makedirs(self.url, exist_ok=True)
            self._seen = True
        if folder and not os.path.isdir(self.where(folder)):
            self._make_folder(os.path.dirname(folder))
            with suppress(FileExistsError):
                os.mkdir(self.where(folder))
            _sync(os.path.dirname(self.where(folder)))

    def _temporary(self, path: str) -> str:
        folder, name = os.path.split(self.where(path))
        return os.path.join(folder, f"{TEMPORARY}{name}-{os.urandom(6).hex()}")

    @contextmanager
    def _replacing(self, path: str) -> Iterator[str]:
        temporary = self._temporary(path)
        with writing(self.where(path)):
            try:
                self._make_folder(os.path.dirname(path))
                yield temporary
                _sync(temporary)
                os.replace(temporary, self.where(path))
                _sync(os.path.dirname(temporary))
            finally:
                with suppress(OSError):
                    os.remove(temporary)
