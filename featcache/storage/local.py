"""A folder on a local or mounted disk. fsspec's local filesystem neither writes atomically nor calls fsync."""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

from featcache.errors import StorageError
from featcache.storage.mounts import Mount, mount_of, patiently, write_in_place
from featcache.storage.store import FileInfo, Store

TEMPORARY = ".tmp-"  # begins the name of a file that is not yet in its place
OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_IN_USE = (errno.EPERM, errno.ESTALE)  # from mountpoint-s3 and gcsfuse, for a file that is being replaced
_WORTH_A_SYNC = 4 << 20  # bytes
_UPLOADS = 4  # at once; each takes the mount's memory


def explain(error: OSError, path: str) -> StorageError:
    """A fault of the disk, with the way out."""
    if error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)):
        fix = "The disk is full, or over its quota. Free some space"
    elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        fix = "Check the folder's permissions"
    elif error.errno == errno.EMFILE:
        fix = "This process may open no more files. Raise `ulimit -n`, run fewer workers, or close the job's files"
    elif error.errno == errno.ENFILE:
        fix = "This machine may open no more files. End the program that holds them, or raise fs.file-max"
    else:
        fix = "Check that the folder is there and its disk is mounted"
    return StorageError(f"Cannot use {path}: {error.strerror or error}. {fix}, then run the same command again.")


def _lacks_flag(verb: str, path: str) -> StorageError:
    return StorageError(
        f"Cannot {verb} {path}: the mount does not permit it. For mountpoint-s3, mount the bucket with --allow-{verb}, "
        "or give its s3:// URL. Then run the same command again."
    )


@contextmanager
def _discarded(temporary: str) -> Iterator[str]:
    try:
        yield temporary
    finally:
        with suppress(OSError):
            os.remove(temporary)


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


@contextmanager
def opening(path: str) -> Iterator[None]:
    """Explains a lack of descriptors, and no other fault."""
    try:
        yield
    except OSError as error:
        if error.errno in OUT_OF_FILES:
            raise explain(error, path) from None
        raise


def _sync(path: str) -> None:
    is_folder = os.path.isdir(path)
    if is_folder and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)  # not every mount lets a writer back
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder.
        if not (is_folder and error.errno in (errno.EINVAL, *_UNSUPPORTED)):
            raise
    finally:
        os.close(descriptor)


def _entry(name: str, status: os.stat_result) -> FileInfo:
    return FileInfo(name, status.st_size, status.st_mtime, str(status.st_mtime_ns), stat.S_ISDIR(status.st_mode))


class LocalStore(Store):
    is_local = True
    _can_rename = True  # until the mount has refused to rename a file
    _may_overwrite = True  # until it has refused to overwrite one
    _has_renamed = False

    def __init__(self, folder: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(folder))
        self._seen = False

    @cached_property
    def _mount(self) -> Mount:
        return mount_of(self.url)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        def attempt() -> bytes:
            with open(self.where(path), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                first = file.seek(max(0, size + start) if start < 0 else start)
                return file.read(max(0, (size if end is None else min(end, size)) - first))

        with _reading(self.where(path)):
            try:
                return attempt()
            except OSError as error:
                if error.errno not in _IN_USE or not self._mount.is_fuse:
                    raise
            return patiently(attempt, _IN_USE)

    def write(self, path: str, data: bytes) -> None:
        self._put(io.BytesIO(data), path)

    def jot(self, path: str, data: bytes) -> None:
        if self._is_unlike_a_disk:
            self.write(path, data)
            return
        with writing(self.where(path)):
            self._make_folder(os.path.dirname(path))
            Path(self.where(path)).write_bytes(data)

    def mark(self, path: str) -> None:
        with writing(self.where(path)):
            self._make_folder(os.path.dirname(path))
            with suppress(FileExistsError):
                open(self.where(path), "xb").close()

    def stage(self, path: str, scratch: str) -> str:
        if self._mount.is_fuse and not self._mount.is_bucket and self._can_rename and not self._has_renamed:
            with _discarded(self._temporary(path)) as trial:  # to find out whether it can
                self.write(os.path.relpath(trial, self.url), b"")
        if self._mount.is_bucket or not self._can_rename:
            with writing(scratch):
                os.makedirs(scratch, exist_ok=True)
                return tempfile.mkdtemp(prefix="staged-", dir=scratch)
        with writing(self.where(path)):
            self._make_folder(os.path.dirname(path))
            staged = self._temporary(path)
            os.mkdir(staged)
        return staged

    def sync_early(self, staged: str) -> None:
        if os.path.basename(staged).startswith(TEMPORARY) and not self._is_unlike_a_disk:
            with writing(staged):
                for file in Path(staged).rglob("*"):
                    if file.stat().st_size > _WORTH_A_SYNC:
                        _sync(str(file))

    def publish(self, staged: str, path: str, *, durable: bool = True) -> None:
        target = self.where(path)
        with writing(target):
            files = [file.relative_to(staged).as_posix() for file in Path(staged).rglob("*") if file.is_file()]
            if os.path.basename(staged).startswith(TEMPORARY):
                self._move(staged, files, path, durable)
            else:
                self._upload(staged, files, path)
        shutil.rmtree(staged, ignore_errors=True)

    def _move(self, staged: str, files: list[str], path: str, durable: bool) -> None:
        """The whole folder at once, or else file by file. Nothing reads a shard before its receipt is written."""
        target = self.where(path)
        folders = {os.path.dirname(file) for file in files} | {""}
        for name in [*files, *sorted(folders, reverse=True)] if durable else ():
            _sync(os.path.join(staged, name))
        if not os.path.exists(target):
            with suppress(OSError):  # another process has just made it, or the mount renames no folders
                os.rename(staged, target)
        if os.path.exists(staged):
            for file in files:
                self._make_folder(os.path.dirname(f"{path}/{file}"))
                self._install(os.path.join(staged, file), f"{path}/{file}")
        if durable:
            _sync(os.path.dirname(target))

    def _upload(self, staged: str, files: list[str], path: str) -> None:
        from concurrent.futures import ThreadPoolExecutor

        def upload(file: str) -> None:
            with open(os.path.join(staged, file), "rb") as source:
                self._put(source, f"{path}/{file}")

        with ThreadPoolExecutor(_UPLOADS) as threads:
            list(threads.map(upload, files))

    def copy(self, source: str, path: str) -> None:
        temporary = self._temporary(path)
        with writing(self.where(path)):
            self._make_folder(os.path.dirname(path))
            try:
                os.link(self.where(source), temporary)
            except OSError:
                with patiently(lambda: open(self.where(source), "rb"), self._passing(_IN_USE)) as file:
                    self._put(file, path)
                return
            with _discarded(temporary):
                _sync(temporary)
                self._install(temporary, path)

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
        def passed_over(function: object, _path: str, info: tuple[object, BaseException, object]) -> None:
            """In a bucket a folder goes with its last file, and cannot be removed."""
            is_implicit = self._is_unlike_a_disk and function is os.rmdir and isinstance(info[1], PermissionError)
            if not is_implicit and not isinstance(info[1], FileNotFoundError):
                raise info[1]

        for path in map(self.where, paths):
            with writing(path), suppress(FileNotFoundError):
                try:
                    if os.path.isdir(path) and not os.path.islink(path):
                        shutil.rmtree(path, onerror=passed_over)
                    else:
                        os.remove(path)
                except PermissionError as error:
                    if error.errno == errno.EPERM and self._is_unlike_a_disk:
                        raise _lacks_flag("delete", path) from None
                    raise

    @property
    def _is_unlike_a_disk(self) -> bool:
        return self._mount.is_fuse or not self._can_rename

    def _passing(self, numbers: Collection[int]) -> Collection[int]:
        return numbers if self._is_unlike_a_disk else ()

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

    def _put(self, source: BinaryIO, path: str) -> None:
        """Make `path` hold the bytes of `source`, all or none."""
        target = self.where(path)
        refusals = (errno.EPERM, errno.EEXIST)  # of a file that is in use, too
        passing = {errno.ENOENT, errno.ESTALE, errno.ENOMEM, *(refusals if self._may_overwrite else ())}
        with writing(target):
            try:
                patiently(partial(self._try_to_put, source, path), self._passing(passing))
            except OSError as error:
                if error.errno in refusals and self._is_unlike_a_disk and os.path.exists(target):
                    self._may_overwrite = False
                    raise _lacks_flag("overwrite", target) from None
                raise

    def _try_to_put(self, source: BinaryIO, path: str) -> None:
        self._make_folder(os.path.dirname(path))
        if not self._can_rename:
            write_in_place(source, self.where(path))
            return
        with _discarded(self._temporary(path)) as temporary:
            source.seek(0)
            with open(temporary, "wb") as file:
                shutil.copyfileobj(source, file, 1 << 20)
            _sync(temporary)
            self._install(temporary, path)

    def _install(self, temporary: str, path: str) -> None:
        """Give a finished file its name."""
        try:
            os.replace(temporary, self.where(path))
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self._can_rename = False
            with open(temporary, "rb") as source:
                self._put(source, path)
        else:
            self._has_renamed = True
            _sync(os.path.dirname(self.where(path)))
