"""Writes one array of a shard: its file of chunks, and its metadata."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Optional

import numpy as np

from featcache.format.chunks.chunk_file import CHECKSUM, ENTRY, Buffer, crc32c, make_index
from featcache.format.chunks.codec import Codec, choose, choose_level
from featcache.format.chunks.values import DTYPES, Flat, Structure
from featcache.format.encoding.columns import Columns
from featcache.format.encoding.records import RecordEncoder, encode_features
from featcache.format.schema import Schema
from featcache.format.shard import Array

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_SMALL = 1024  # bytes of a chunk
AROUND_A_CHUNK = CHECKSUM + ENTRY  # bytes
_KEPT_OPEN = 32  # files of a shard. A job may have more features than a process may have open files.
_pack_checksum = struct.Struct("<I").pack


class Written(NamedTuple):
    """A finished array."""

    array: Array
    size: int
    schema: Schema
    raw_sizes: dict[str, int]


class _Reopening(io.RawIOBase):
    """A new file that is open only while a write lasts."""

    def __init__(self, path: str) -> None:
        self._path = path
        open(path, "wb").close()

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer) -> int:
        with open(self._path, "r+b") as file:  # "ab" would silently create a deleted file again
            file.seek(0, os.SEEK_END)
            return file.write(data)


def _create(path: str, number: int) -> BinaryIO:
    """A shard's file of that number. The first ones stay open, since on NFS each close waits for the server."""
    if number < _KEPT_OPEN:
        return open(path, "wb", buffering=1 << 18)
    return io.BufferedWriter(_Reopening(path), 1 << 14)


class ArrayWriter:
    """Writes one `feature`, or all of a producer's if that is None. Small chunks wait until `write_waiting`."""

    def __init__(
        self,
        folder: str,
        name: str,
        number: int,
        producer: str,
        feature: Optional[str],
        codec: str,
        trials: list[dict[str, Flat]],
        *,
        is_typed: bool,
    ):
        self.feature = feature
        self._records = RecordEncoder()
        self._lengths: list[int] = []  # of the chunks, without their checksums
        self.waiting: list[bytes] = []  # small chunks, which are checksummed and written together
        self._folder = folder
        self.form: tuple[Structure, tuple[int, ...]] | None = None
        self.array = Array(name, producer, feature, "record", "", (), Codec())
        element = 4
        if feature is not None and is_typed:
            structure, (first,) = trials[0][feature]
            kind, dtype, _ = structure
            self.form = (structure, first.shape)
            self.array = self.array._replace(kind=kind, dtype=dtype, shape=first.shape)
            element = DTYPES[dtype].itemsize
        chunks = list(map(self._trial, trials[:8]))
        chosen = choose(codec, chunks, element)
        self.array = self.array._replace(codec=chosen)
        self._compress = None if chosen.name == "none" else partial(chosen.compress, level=choose_level(chosen, chunks))
        self.is_plain = self.array.chunk_limit < _SMALL and not self._compress  # a chunk is its array's few bytes
        os.mkdir(os.path.join(folder, name))
        self._file = _create(os.path.join(folder, self.array.file_name), number)
        self._write: Callable[..., int] = self._file.write

    def _trial(self, features: dict[str, Flat]) -> Buffer:
        """A sample's chunk, before compression."""
        if self.feature is None:
            return encode_features(features)
        flat = features[self.feature]
        return flat[1][0] if self.form else encode_features({self.feature: flat})

    def add(self, features: dict[str, Flat]) -> int:
        """Returns the bytes by which the file grows."""
        chunk: Buffer
        if (name := self.feature) is None:
            chunk = self._records.encode(features)
        elif self.form:
            chunk = features[name][1][0]
        else:
            chunk = self._records.encode({name: features[name]})
        if self._compress:
            chunk = self._compress(chunk)
        if type(chunk) is bytes and (length := len(chunk)) < _SMALL:
            self.waiting.append(chunk)
            return length + AROUND_A_CHUNK
        if self.waiting:
            self.write_waiting()
        length = self._write(chunk)
        self._write(_pack_checksum(crc32c(chunk)))
        self._lengths.append(length)
        return length + AROUND_A_CHUNK

    def add_columns(self, columns: Columns) -> int:
        """As `add` for each of the samples."""
        chunks: Iterable[bytes]
        if self.feature is None:
            chunks = self._records.encode_columns(columns.features)
        elif self.form:
            chunks = columns.features[self.feature].data
        else:
            chunks = self._records.encode_columns({self.feature: columns.features[self.feature]})
        stored = list(map(self._compress, chunks) if self._compress else chunks)
        self.waiting += stored
        self.write_waiting()
        return sum(map(len, stored)) + len(stored) * AROUND_A_CHUNK

    def write_waiting(self) -> None:
        chunks = self.waiting
        parts = chunks * 2
        parts[::2] = chunks
        parts[1::2] = map(_pack_checksum, map(crc32c, chunks))
        self._write(b"".join(parts))
        self._lengths += map(len, chunks)
        chunks.clear()

    def close(self) -> Written:
        self.write_waiting()
        rows = len(self._lengths)
        with self._file:
            self._file.write(make_index(np.array(self._lengths, np.int64) + CHECKSUM))
        with open(os.path.join(self._folder, self.array.name, "zarr.json"), "wb") as file:
            file.write(self.array.metadata(rows))
        survey = self._records.survey()
        if self.form:
            structure, shape = self.form
            survey.add(("dict", (self.feature,), (structure,)), shape, [rows])
        size = sum(self._lengths) + rows * AROUND_A_CHUNK + CHECKSUM
        return Written(self.array, size, survey.schema, survey.sizes)
