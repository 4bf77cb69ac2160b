"""One asynchronous face for all fsspec filesystems, and what S3, GCS and HTTP each need besides."""

from __future__ import annotations

import asyncio
import importlib
import logging
import os
import posixpath
import re
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote

import fsspec
import fsspec.asyn
from fsspec import AbstractFileSystem

from featcache.errors import UsageError
from featcache.storage.encodings import encodings_in, is_named_for
from featcache.storage.local import TEMPORARY
from featcache.storage.retry import GaveUp, Retrier, answer_of
from featcache.units import show_text

if TYPE_CHECKING:
    import aiohttp

Details = dict[str, Any]  # fsspec's facts about a file: its name, size and type, and whatever else its store tells

CONNECTIONS = 128
PART = 5 << 20  # bytes of an upload that are sent together; S3 takes no less
PARTS_AT_ONCE = 2
SILENCE = 30.0  # seconds without a byte, after which a request to GCS or a web server is repeated
_UNCACHED = {"skip_instance_cache": True, "use_listings_cache": False}  # a cached listing hides other nodes' files

log = logging.getLogger(__name__)
_SILENT = logging.NullHandler()
_alive: weakref.WeakValueDictionary[int, AbstractFileSystem] = weakref.WeakValueDictionary()
_inherited: list[AbstractFileSystem] = []


def _after_fork() -> None:
    # Collecting a parent's filesystem would wait for its dead event loop, and then close the parent's connections.
    _inherited.extend(_alive.values())
    fsspec.asyn.reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Backend:
    """Any fsspec filesystem. Its coroutines run on fsspec's event loop, and take full names from `name`."""

    needs: tuple[str, str] | None = None  # a module, and the extra that installs it
    can_write = can_list = True
    notices_cuts = False  # whether a reply is short only where the file ends
    credentials = "the credentials in the URL or in storage_options"

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self.retry = Retrier()
        self.fs = self._connect(url, {**options, **_UNCACHED})
        _alive[id(self.fs)] = self.fs
        # The asynchronous filesystems are object stores. The others have real folders, and few are safe in threads.
        layers = self.fs, getattr(self.fs, "fs", None) or self.fs  # a wrapper may only pass for asynchronous
        self.is_flat = all(isinstance(fs, fsspec.asyn.AsyncFileSystem) and fs.async_impl for fs in layers)
        self._thread = ThreadPoolExecutor(1, "featcache-storage")

    def _connect(self, url: str, options: dict[str, object]) -> AbstractFileSystem:
        filesystem, self._root = fsspec.core.url_to_fs(url, **options)
        return filesystem

    def name(self, url: str, path: str) -> str:
        return posixpath.join(self._root, path) if path else str(self._root)

    async def call(self, method: str, *args: object, **kwargs: object) -> Any:
        if self.is_flat:
            return await getattr(self.fs, f"_{method}")(*args, **kwargs)
        work = partial(getattr(self.fs, method), *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def lacks_bucket(self, name: str) -> bool:
        return False

    async def read(self, name: str, start: int, end: int | None) -> bytes:
        if start < 0:  # not every filesystem takes a negative start
            start = max(0, (await self.info(name))["size"] + start)
        return bytes(await self.call("cat_file", name, start=start, end=end))

    async def save(self, name: str, file: BinaryIO) -> str | None:
        """Write a whole file as it is sent, and return its Content-Encoding."""
        file.write(await self.read(name, 0, None))
        return None

    async def info(self, name: str) -> Details:
        return dict(await self.call("info", name))

    async def listing(self, name: str, recursive: bool, begin: str = "") -> list[Details]:
        """It may leave out the entries that do not `begin` so."""
        if recursive:
            found = await self.call("find", name, detail=True)
            return [{**info, "name": path} for path, info in found.items()]  # a wrapper may rename the keys alone
        return list(await self.call("ls", name, detail=True))

    async def write(self, name: str, data: bytes) -> None:
        await self._create(name, lambda target: self.call("pipe_file", target, data))

    async def upload(self, name: str, local: str) -> None:
        await self._create(name, partial(self.call, "put_file", local))

    async def _create(self, name: str, fill: Callable[[str], Awaitable[object]]) -> None:
        folder, base = posixpath.split(name)
        if not self.is_flat:
            await self.call("makedirs", folder, exist_ok=True)
        if self.is_flat or type(self.fs).mv is AbstractFileSystem.mv:  # that one copies, and renames nothing
            await fill(name)
        else:
            temporary = posixpath.join(folder, f"{TEMPORARY}{base}-{os.urandom(6).hex()}")
            await fill(temporary)
            await self.call("mv", temporary, name)

    async def remove_folders(self, name: str) -> None:
        """What is left of `name` once its files are gone."""
        if not self.is_flat:
            for folder in sorted({name, *await self.call("find", name, withdirs=True)}, reverse=True):
                with suppress(OSError):
                    await self.call("rmdir", folder)

    async def copy(self, source: str, name: str) -> None:
        if self.is_flat:
            await self.call("cp_file", source, name)
        else:
            await self.write(name, await self.read(source, 0, None))


class _Buckets(Backend):
    """A store whose filesystem serves any URL, and reads a tail in one request."""

    def name(self, url: str, path: str) -> str:
        root = url.partition("://")[2].rstrip("/")
        return f"{root}/{path}" if path else root

    async def read(self, name: str, start: int, end: int | None) -> bytes:
        is_whole = start == 0 and end is None
        return bytes(await self.call("cat_file", name, start=None if is_whole else start, end=end))

    async def lacks_bucket(self, name: str) -> bool:
        try:
            await self.retry(partial(self._ask_for_bucket, name.partition("/")[0]))
        except FileNotFoundError:
            return True
        except GaveUp:
            raise
        except Exception:  # a right to a bucket's objects need not be a right to ask about the bucket
            return False
        return False

    async def _ask_for_bucket(self, bucket: str) -> None:
        raise NotImplementedError


class S3(_Buckets):
    needs = ("s3fs", "s3")
    notices_cuts = True
    _has_warned = False
    credentials = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or storage_options (anon, for public data)"

    def _connect(self, url: str, options: dict[str, Any]) -> AbstractFileSystem:
        given = {**fsspec.config.conf.get("s3", {}), **options}.get("config_kwargs") or {}
        config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}, **given}
        filesystem = fsspec.filesystem("s3", **{**options, "config_kwargs": config})
        # Retries in botocore, in s3fs and here would multiply. Ours alone stay, and wrap each request, so that one
        # failed part does not repeat a whole upload.
        filesystem.retries = 1
        send, retry = filesystem._call_s3, self.retry
        filesystem._call_s3 = lambda *args, **kwargs: retry(partial(send, *args, **kwargs))
        return filesystem

    async def _ask_for_bucket(self, bucket: str) -> None:
        await self.call("call_s3", "head_bucket", Bucket=bucket)

    async def read(self, name: str, start: int, end: int | None) -> bytes:
        data, header = await self._get(name, {"Range": _range(start, end)} if start or end is not None else {})
        packed = [encoding for encoding in encodings_in(header) if not is_named_for(name, encoding)]
        if packed and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"s3://{show_text(name)} is stored with Content-Encoding: {packed[0]}. As with `aws s3 cp`, such a "
                "file arrives whole but still compressed: the job must unpack it."
            )
        return data

    async def save(self, name: str, file: BinaryIO) -> str | None:
        data, header = await self._get(name, {})
        file.write(data)
        return header

    async def _get(self, name: str, span: dict[str, str]) -> tuple[bytes, str | None]:
        # `cat_file` would ask for the size of a whole file first.
        bucket, key, _ = self.fs.split_path(name)
        reply = await self.call("call_s3", "get_object", Bucket=bucket, Key=key, **span, **self.fs.req_kw)
        try:
            return bytes(await reply["Body"].read()), reply.get("ContentEncoding")
        finally:
            reply["Body"].close()

    async def listing(self, name: str, recursive: bool, begin: str = "") -> list[Details]:
        if recursive:
            return await super().listing(name, recursive)
        # For an empty folder, `ls` would list its parent too, which may be huge or another team's.
        bucket, key, _ = self.fs.split_path(name)
        query = {"Bucket": bucket, "Prefix": (key and f"{key}/") + begin, "Delimiter": "/", **self.fs.req_kw}
        found = []
        while True:
            page = await self.call("call_s3", "list_objects_v2", **query)
            for item in page.get("Contents", ()):
                found.append({**item, "name": f"{bucket}/{item['Key']}", "size": item["Size"]})
            found += [{"name": f"{bucket}/{item['Prefix']}"} for item in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def upload(self, name: str, local: str) -> None:
        part = max(PART, os.path.getsize(local) // 9_999)  # S3 takes 10,000 parts
        try:
            await self.call("put_file", local, name, chunksize=part, max_concurrency=PARTS_AT_ONCE)
        except FileNotFoundError as error:
            if answer_of(error)[1] == "NoSuchUpload":
                raise ConnectionError("the reply that completed an upload was lost") from None
            raise


class Gcs(_Buckets):
    needs = ("gcsfs", "gcs")
    credentials = "GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default login`, or storage_options"

    def _connect(self, url: str, options: dict[str, object]) -> AbstractFileSystem:
        if os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default"):
            options.setdefault("token", "anon")  # as Google's own clients do
        if "session_kwargs" not in options:  # older releases wait for ever
            options = {"requests_timeout": _timeouts(), **fsspec.config.conf.get("gs", {}), **options}
        # Where logging is not set up, it would print a traceback before each error of ours.
        logging.getLogger("gcsfs").addHandler(_SILENT)
        # The class that gcsfs registers also speaks gRPC, which does not survive a fork.
        return importlib.import_module("gcsfs.core").GCSFileSystem(**options)

    async def _ask_for_bucket(self, bucket: str) -> None:
        await self.call("call", "GET", "b/{}", bucket)

    async def save(self, name: str, file: BinaryIO) -> str | None:
        # gcsfs would have the reply unpacked, and then hold it all in memory.
        from gcsfs.retry import validate_response

        session = await self.fs._set_session()
        options = {"params": self.fs._get_params({}), "headers": self.fs._get_headers(None)}
        url = self.fs.url(name)
        async with session.get(url, timeout=self.fs.requests_timeout, auto_decompress=False, **options) as reply:
            if reply.status >= 400:
                validate_response(reply.status, await reply.read(), name)
            return await _save_reply(reply, file)

    async def write(self, name: str, data: bytes) -> None:
        if not data.endswith(b"\r"):
            await self.call("pipe_file", name, data)
            return
        # gcsfs would put a bare line feed and a MIME boundary after it, and a server may take both for the line's end.
        from gcsfs.core import initiate_upload, upload_chunk

        bucket, _, key = name.partition("/")
        location = await initiate_upload(self.fs, bucket, key)
        await upload_chunk(self.fs, location, data, 0, len(data), "application/octet-stream")

    async def upload(self, name: str, local: str) -> None:
        if os.path.getsize(local) < PART:  # gcsfs sends these as it sends bytes
            await self.write(name, Path(local).read_bytes())
        else:
            await self.call("put_file", local, name, chunksize=PART)


class Http(Backend):
    """Our own requests on fsspec's session: its reads miss a server that ignores Range, and its `info` hides a 503."""

    needs = ("aiohttp", "http")
    can_write = can_list = False

    def _connect(self, url: str, options: dict[str, Any]) -> AbstractFileSystem:
        options["client_kwargs"] = {"timeout": _timeouts(), **options.get("client_kwargs", {})}
        return fsspec.filesystem(url.partition(":")[0].lower(), **options)

    def name(self, url: str, path: str) -> str:
        root, mark, query = url.partition("?")
        return f"{root.rstrip('/')}/{quote(path)}{mark}{query}" if path else url

    async def _get(self, name: str, span: str | None, *, unpack: bool = True) -> aiohttp.ClientResponse:
        options = {**self.fs.kwargs, "auto_decompress": unpack}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            options["headers"]["Range"] = span
        session: aiohttp.ClientSession = await self.fs.set_session()
        reply = await session.get(self.fs.encode_url(name), **options)
        if reply.status in (404, 410):
            reply.release()
            raise FileNotFoundError
        reply.raise_for_status()
        return reply

    async def read(self, name: str, start: int, end: int | None) -> bytes:
        try:
            reply = await self._get(name, _range(start, end) if start or end is not None else None)
        except Exception as error:
            if start >= 0 or answer_of(error)[0] not in (400, 416, 501):
                raise
            # Some servers know ranges, but not those that count from the end.
            return await self.read(name, max(0, (await self.info(name))["size"] + start), None)
        async with reply:
            if reply.status == 206:
                return bytes(await reply.read())
            kept = bytearray()  # the whole file is coming: keep what was asked for
            position = 0
            async for block in reply.content.iter_any():
                kept += block[max(0, start - position) :]
                position += len(block)
                if start < 0:
                    del kept[:start]
                elif end is not None and position >= end:
                    return bytes(kept[: end - start])
            return bytes(kept)

    async def save(self, name: str, file: BinaryIO) -> str | None:
        async with await self._get(name, None, unpack=False) as reply:
            return await _save_reply(reply, file)

    async def info(self, name: str) -> Details:
        try:  # a signed URL is good for GET alone
            reply = await self._get(name, _range(0, 1), unpack=False)
        except Exception as error:
            if answer_of(error)[0] != 416:
                raise
            reply = await self._get(name, None, unpack=False)
        async with reply:
            total = re.search(r"/(\d+)$", reply.headers.get("Content-Range", ""))
            size = int(total[1]) if total else reply.content_length
            stamps = {field: reply.headers.get(field) for field in ("ETag", "Last-Modified")}
            encoding = reply.headers.get("Content-Encoding")
        if size is None:  # then it is counted, as `read` gives it
            async with await self._get(name, None) as reply:
                return {"type": "file", "size": sum([len(block) async for block in reply.content.iter_any()]), **stamps}
        return {"type": "file", "size": size, "contentEncoding": encoding, **stamps}


async def _save_reply(reply: aiohttp.ClientResponse, file: BinaryIO) -> str | None:
    async for block in reply.content.iter_any():
        file.write(block)
    return reply.headers.get("Content-Encoding")


def _timeouts() -> aiohttp.ClientTimeout:
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=SILENCE)


def _range(start: int, end: int | None) -> str:
    return f"bytes={start}" if start < 0 else f"bytes={start}-{'' if end is None else end - 1}"


_KINDS: dict[str, type[Backend]] = {"s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "http": Http, "https": Http}


def kind_of(url: str, shown: str) -> type[Backend]:
    """The backend for a URL, if its library is installed. `shown` is the URL without its secrets."""
    protocols = re.findall(r"(?:^|::)([A-Za-z][A-Za-z0-9+.-]*)(?=://|::)", shown)
    for protocol in protocols:
        needs = _KINDS.get(protocol, Backend).needs
        try:
            if needs:
                importlib.import_module(needs[0])
            else:
                fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            if needs is None:
                raise UsageError(f"{shown} needs another library: {error}") from None
            module, extra = needs
            raise UsageError(f'{shown} needs {module}. In featcache\'s folder, run: pip install ".[{extra}]"') from None
        except ValueError:
            known = "Give a folder, or a URL with s3://, gs://, http(s):// or another protocol that fsspec knows"
            raise UsageError(f"{shown} has the unknown protocol {protocol!r}. {known}.") from None
    kind = _KINDS.get(protocols[0], Backend) if len(protocols) == 1 else Backend
    if issubclass(kind, _Buckets) and (url != shown or not re.match(r"\w+://[^/]", url)):
        raise UsageError(f"Write {shown} as {protocols[0]}://BUCKET/FOLDER. For credentials, use {kind.credentials}.")
    return kind
