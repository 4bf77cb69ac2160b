"""Compressed and re-encoded files as plain ones. Seeking in those means reading, so they are best read forwards."""

from __future__ import annotations

import codecs
import io
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO

from featcache.inputs.content import GZIP
from featcache.inputs.rows.formats.reader import Unreadable
from featcache.inputs.text import UTF_8, encoding_of

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_CHUNK = 1 << 16  # bytes
_BZIP2 = tuple(b"BZh%d1AY&SY" % level for level in range(1, 10))
_XZ = b"\xfd7zXZ\0"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame to skip


def unpacked(file: BinaryIO) -> BinaryIO:
    """By its first bytes, whatever its name says."""
    start = start_of(file)
    if not start.startswith((GZIP, *_BZIP2, _XZ, *_ZSTD)):
        return file

    def chunks() -> Iterator[bytes]:
        import lzma

        file.seek(0)
        try:
            read = _decompressor(file, start)
            yield from iter(lambda: read(_CHUNK), b"")
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:  # the disk's fault, and not the file's
                raise
            if isinstance(error, EOFError) or "Truncated" in str(error):
                raise Unreadable("is cut off") from None
            raise Unreadable(f"is damaged ({error})", spoils_all=True) from None

    return io.BufferedReader(_Chunks(chunks), _CHUNK)


def _decompressor(file: BinaryIO, start: bytes) -> Callable[[int], bytes]:
    import bz2
    import gzip
    import lzma

    if start.startswith(GZIP):
        return gzip.GzipFile(fileobj=file).read1
    if start.startswith(_BZIP2):
        return bz2.BZ2File(file).read1
    if start.startswith(_XZ):
        return lzma.LZMAFile(file).read1
    import pyarrow as pa

    # pyarrow closes what it is given, and the file may be needed again.
    kept_open = _Chunks(lambda: iter(lambda: file.read(_CHUNK), b""))
    read: Callable[[int], bytes] = pa.CompressedInputStream(kept_open, "zstd").read
    return read


def as_utf8(file: BinaryIO) -> BinaryIO:
    """A text in UTF-8, whose lines end in a line feed."""
    start = start_of(file)
    encoding = encoding_of(start[:512])
    ends_in_returns = b"\r" in start[:-4] and b"\n" not in start
    if encoding == UTF_8 and not ends_in_returns:
        return file

    def chunks() -> Iterator[bytes]:
        file.seek(0)
        try:
            for text in codecs.iterdecode(iter(lambda: file.read(_CHUNK), b""), encoding, "surrogateescape"):
                yield (text.replace("\r", "\n") if ends_in_returns else text).encode("utf-8", "surrogateescape")
        except UnicodeError:
            raise Unreadable(f"starts as {encoding} text, but is cut off or mixes encodings") from None

    return io.BufferedReader(_Chunks(chunks), _CHUNK)


def start_of(file: BinaryIO, size: int = 4096) -> bytes:
    """Damage is left for whoever reads on to meet."""
    start = b""
    try:
        while len(start) < size and (more := file.read1(size - len(start))):  # type: ignore[attr-defined]
            start += more
    except Unreadable:
        pass
    file.seek(0)
    return start


class _Chunks(io.RawIOBase):
    """The bytes that a function yields. To go back, it calls the function again."""

    def __init__(self, chunks: Callable[[], Iterator[bytes]]) -> None:
        self._begin = chunks
        self._restart()

    def _restart(self) -> None:
        self._chunks = self._begin()
        self._rest = memoryview(b"")
        self._position = 0
        self._fault: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _next(self, most: int) -> memoryview:
        if self._fault:  # a generator that has raised would seem to have come to its end
            raise self._fault
        try:
            self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        except Exception as error:
            self._fault = error
            raise
        data, self._rest = self._rest[:most], self._rest[most:]
        self._position += len(data)
        return data

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer).cast("B")
        data = self._next(len(target))
        target[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            while self._next(_CHUNK):
                pass
        wanted = offset if whence == io.SEEK_SET else self._position + offset
        if wanted < self._position:
            self._restart()
        while self._position < wanted and self._next(wanted - self._position):
            pass
        return self._position
