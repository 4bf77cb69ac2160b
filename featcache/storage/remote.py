"""A folder in an object store, on a web server or behind any other fsspec URL."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import fsspec.asyn

from featcache.errors import Error, StorageError, UsageError
from featcache.storage import retry
from featcache.storage.backends import CONNECTIONS, PART, Backend, Details, kind_of
from featcache.storage.encodings import encodings_in
from featcache.storage.local import explain
from featcache.storage.secrets import public_url, redact
from featcache.storage.store import FileInfo, Store

T = TypeVar("T")
U = TypeVar("U")

_SETTINGS = ("AWS_", "FSSPEC_", "GOOGLE_", "STORAGE_EMULATOR_")
_TIMES = ("LastModified", "updated", "Last-Modified", "last_modified", "mtime", "modified", "modify", "created")
# A client takes a tenth of a second to make and holds many sockets, so stores with the same settings share one.
_shared: dict[str, Backend] = {}
_SHARED_LIMIT = 8
_SHORTEST_TOKEN = 300.0  # seconds. Credentials that are refused sooner than this after a renewal have not expired.


class RemoteStore(Store):
    is_local = False

    def __init__(self, url: str, storage_options: Mapping[str, object] | None = None) -> None:
        if not isinstance(storage_options or {}, Mapping):
            raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
        self._kind = kind_of(url, public_url(url))
        self.url = re.sub(r"(?<=[^/:])/+$", "", public_url(url))
        self._secret_url = url
        self._options = dict(storage_options or {})
        self._has_bucket = False
        self._link: tuple[int, Backend] | None = None

    def __repr__(self) -> str:
        return f"RemoteStore({self.url!r})"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_link": None}

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        return self._run("read", path, lambda backend: self._read(backend, path, start, end))

    def read_ranges(self, ranges: Sequence[tuple[str, int, int | None]]) -> list[bytes]:
        async def one(backend: Backend, span: tuple[str, int, int | None]) -> bytes:
            try:
                return await self._read(backend, *span)
            except FileNotFoundError:
                raise self._missing(span[0]) from None

        named = ranges[0][0] if len({path for path, _, _ in ranges}) == 1 else ""
        return self._run("read", named, lambda backend: _each(partial(one, backend), ranges, CONNECTIONS))

    def save(self, path: str, file: BinaryIO) -> list[str]:
        async def attempt(backend: Backend) -> list[str]:
            file.seek(0)
            file.truncate()
            return encodings_in(await backend.save(self._name(backend, path), file))

        return self._run("read", path, lambda backend: backend.retry(partial(attempt, backend)))

    def write(self, path: str, data: bytes) -> None:
        self._change(path, lambda backend: backend.retry(partial(backend.write, self._name(backend, path), data)))

    def stage(self, path: str, scratch: str) -> str:
        self._require_writable()
        try:
            os.makedirs(scratch, exist_ok=True)
            return tempfile.mkdtemp(prefix="staged-", dir=scratch)
        except OSError as error:
            advice = "Set TMPDIR to a writable folder with room."
            raise StorageError(f"Cannot use {scratch} for uploads: {error.strerror}. {advice}") from None

    def publish(self, staged: str, path: str, *, durable: bool = True) -> None:
        async def upload(backend: Backend, file: Path) -> None:
            name = self._name(backend, f"{path}/{file.relative_to(staged).as_posix()}".lstrip("/"))
            await backend.retry(partial(backend.upload, name, str(file)))

        async def upload_all(backend: Backend) -> None:
            # Either lane holds at most four parts in memory.
            lanes = [(large, 2), (small, 32)]
            await _each(lambda lane: _each(partial(upload, backend), *lane), lanes, 2)

        files = [file for file in Path(staged).rglob("*") if file.is_file()]
        large = [file for file in files if file.stat().st_size > PART // 8]
        small = [file for file in files if file not in large]
        try:
            self._change(path, upload_all)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def copy(self, source: str, path: str) -> None:
        def work(backend: Backend) -> Awaitable[None]:
            return backend.retry(partial(backend.copy, self._name(backend, source), self._name(backend, path)))

        self._require_writable()
        self._run("copy", source, work)

    def stat(self, path: str) -> FileInfo:
        info = self._run("read", path, lambda backend: backend.retry(partial(backend.info, self._name(backend, path))))
        return _entry(self.where(path).rpartition("/")[2], info)

    def entries(self, folder: str = "", *, recursive: bool = False) -> list[FileInfo]:
        return self._entries(folder, recursive, "")

    def names(self, folder: str, prefix: str = "") -> list[str]:
        return [entry.name for entry in self._entries(folder, False, prefix) if entry.name.startswith(prefix)]

    def _entries(self, folder: str, recursive: bool, begin: str) -> list[FileInfo]:
        async def work(backend: Backend) -> list[FileInfo]:
            name = self._name(backend, folder.rstrip("/"))
            infos = await backend.retry(partial(backend.listing, name, recursive, begin))
            if not infos:
                raise FileNotFoundError  # some stores list a missing bucket as empty
            prefix = f"{name.strip('/')}/".lstrip("/")
            found = {}
            for info in infos:
                inner = info["name"].lstrip("/")
                is_marker = inner.endswith("/")  # an empty object that some tools make for a folder
                if inner.startswith(prefix) and inner != prefix and not (recursive and is_marker):
                    entry = _entry(
                        inner[len(prefix) :].rstrip("/"), {**info, "type": "directory"} if is_marker else info
                    )
                    found[entry.name, entry.is_folder] = entry
            return sorted(found.values())

        if not self._kind.can_list:
            raise UsageError(f"{self.where(folder)} cannot be listed over HTTP. Use its s3:// or gs:// URL, or a copy.")
        try:
            return self._run("list", folder, work)
        except FileNotFoundError:
            return []

    def unmark(self, paths: Sequence[str]) -> None:
        def work(backend: Backend) -> Awaitable[object]:
            return _each(partial(_delete, backend), [self._name(backend, path) for path in paths], 16)

        if paths:
            self._change("", work, "delete from")

    def remove(self, paths: Iterable[str]) -> None:
        async def one(backend: Backend, path: str) -> None:
            # fsspec's `rm` would take the name for a glob, and remove an emptied bucket.
            name = self._name(backend, path)
            files = await backend.retry(partial(backend.listing, name, True))
            await _each(partial(_delete, backend), [info["name"] for info in files], 8)
            await backend.remove_folders(name)

        doomed = list(paths)
        if doomed:
            self._change("", lambda backend: _each(partial(one, backend), doomed, 16), "delete from")

    async def _read(self, backend: Backend, path: str, start: int, end: int | None) -> bytes:
        name = self._name(backend, path)
        wanted = None if end is None else end - start  # bytes; None for all the rest
        if start < 0:
            wanted = -start

        async def attempt() -> bytes:
            try:
                data = await backend.read(name, start, None if start < 0 else end)
            except Exception as error:
                if retry.answer_of(error)[0] != 416:  # the range starts beyond the file's end
                    raise
                data = b""
            if wanted is not None and len(data) > wanted:  # the server ignored the range
                return data[start:] if start < 0 else data[start:end]
            short = wanted is not None and len(data) < wanted and start >= 0 and not backend.notices_cuts
            if short and (await backend.info(name))["size"] > start + len(data):
                raise ConnectionError("the reply was cut off")
            return data

        if wanted is not None and wanted <= 0:  # HTTP has no empty range
            return b""
        return await backend.retry(attempt)

    def _name(self, backend: Backend, path: str) -> str:
        return backend.name(self._secret_url, path)

    def _missing(self, path: str) -> FileNotFoundError:
        return _Missing(errno.ENOENT, os.strerror(errno.ENOENT), self.where(path))

    def _require_writable(self) -> None:
        if not self._kind.can_write:
            raise UsageError(f"{self.url} can only be read, as it is on a web server. Give a folder, s3:// or gs://.")

    async def _require_bucket(self, backend: Backend) -> None:
        if not self._has_bucket and await backend.lacks_bucket(self._name(backend, "")):
            bucket = self._name(backend, "").partition("/")[0]
            raise StorageError(f"The bucket {bucket!r} of {self.url} does not exist. Check its name, or create it.")
        self._has_bucket = True

    def _change(self, path: str, work: Callable[[Backend], Awaitable[object]], verb: str = "write") -> None:
        async def checked(backend: Backend) -> None:
            await self._require_bucket(backend)  # some servers would create it
            try:
                await work(backend)
            except FileNotFoundError as error:
                raise OSError(retry.describe(error)) from None

        self._require_writable()
        self._run(verb, path, checked)

    def _backend(self) -> Backend:
        link = self._link
        if link is None or link[0] != os.getpid():
            settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
            scope = self._secret_url if self._kind is Backend else self._kind.__name__
            key = repr((os.getpid(), scope, self._options, settings))
            backend = _shared.get(key) or _shared.setdefault(key, self._kind(self._secret_url, self._options))
            for old in list(_shared)[:-_SHARED_LIMIT]:
                _shared.pop(old, None)
            backend.retry.reached |= self._has_bucket
            link = self._link = (os.getpid(), backend)
        return link[1]

    def _run(self, verb: str, path: str, work: Callable[[Backend], Awaitable[T]]) -> T:
        """Run `work` on the event loop, and turn whatever it raises into an error that holds no secret."""

        async def checked(backend: Backend) -> T:
            try:
                result = await work(backend)
            except FileNotFoundError:
                await self._require_bucket(backend)
                raise
            self._has_bucket = True
            return result

        failure: Exception
        try:
            return self._with_fresh_credentials(checked)
        except _Missing as error:
            failure = FileNotFoundError(error.errno, error.strerror, error.filename)
        except Error as error:
            failure = type(error)(*error.args)
        except Exception as error:
            if isinstance(error, FileNotFoundError) and self._link:
                failure = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.where(path))
            else:
                failure = self._explain(error, verb, path)
                self._link = None
                _shared.clear()  # the next call reads the credentials again, and connects anew
        raise failure  # out here, no exception of another library is chained to it

    def _with_fresh_credentials(self, work: Callable[[Backend], Coroutine[object, object, T]]) -> T:
        """A client reads a credentials file only once. So where S3 turns them down, a new client does all again."""
        renewed_at = -math.inf
        while True:
            backend = self._backend()
            future = asyncio.run_coroutine_threadsafe(work(backend), fsspec.asyn.get_loop())
            try:
                return future.result()
            except Exception as error:
                if not retry.may_have_expired(error) or time.monotonic() < renewed_at + _SHORTEST_TOKEN:
                    raise
            finally:
                future.cancel()  # after Ctrl-C
            renewed_at = time.monotonic()
            self._link = None
            for key, shared in list(_shared.items()):
                if shared is backend:  # and not the one that another thread has just made
                    _shared.pop(key, None)

    def _explain(self, error: Exception, verb: str, path: str) -> Error:
        if lack := retry.lack_of_descriptors(error):
            return explain(lack, self.where(path))
        what = f"Cannot {verb} {self.where(path)}"
        cause = redact(retry.describe(error), self._secret_url, self._options)[:500]
        if retry.lacks_credentials(error):
            return StorageError(f"{what}: no credentials were found ({cause}). Use {self._kind.credentials}.")
        if retry.is_refusal(error):
            return StorageError(f"{what}: access was refused ({cause}). Check {self._kind.credentials}.")
        if isinstance(error, retry.GaveUp):
            return StorageError(f"{what}: {cause}. Check the endpoint and the network, and try again.")
        if isinstance(error, TypeError) and self._options:
            return UsageError(f"{what}: {cause}. Check storage_options.")
        return StorageError(f"{what}: {cause}.")


class _Missing(FileNotFoundError):
    """Names the one missing file among those of many requests."""


async def _delete(backend: Backend, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        await backend.retry(partial(backend.call, "rm_file", name))


async def _each(work: Callable[[U], Awaitable[T]], items: Sequence[U], limit: int) -> list[T]:
    """`work` on every item, `limit` at a time. The first exception cancels the rest."""
    results: dict[int, T] = {}
    queue = enumerate(items)

    async def lane() -> None:
        for number, item in queue:
            results[number] = await work(item)

    lanes = [asyncio.ensure_future(lane()) for _ in range(min(limit, len(items)))]
    try:
        await asyncio.gather(*lanes)
    except BaseException:
        for task in lanes:
            task.cancel()
        await asyncio.gather(*lanes, return_exceptions=True)
        raise
    return [results[number] for number in range(len(items))]


def _entry(name: str, info: Details) -> FileInfo:
    is_folder = info.get("type") == "directory"
    modified = next((_seconds(info[field]) for field in _TIMES if info.get(field)), 0.0)
    # GCS changes an object's ETag with its metadata too; its checksum follows the content alone.
    tag = next(
        (str(info[field]) for field in ("ETag", "md5Hash", "crc32c", "etag", "blob_id") if info.get(field)), None
    )
    size = 0 if is_folder else int(info.get("size") or 0)
    is_encoded = bool(encodings_in(info.get("contentEncoding")))
    return FileInfo(name, size, modified, tag.strip('"') if tag else repr(modified), is_folder, is_encoded)


def _seconds(moment: str | float | datetime) -> float:
    """Seconds since the epoch, from a number, a datetime, or a date as HTTP, FTP or ISO 8601 writes it."""
    if isinstance(moment, str):
        digits = re.match(r"(\d{4})-?(\d\d)-?(\d\d)[T ]?(\d\d):?(\d\d):?(\d\d)", moment)
        try:
            if digits:
                moment = datetime.strptime("".join(digits.groups()), "%Y%m%d%H%M%S")
            else:
                moment = parsedate_to_datetime(moment)
        except (TypeError, ValueError):
            return 0.0
    if isinstance(moment, datetime):
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    return float(moment)
