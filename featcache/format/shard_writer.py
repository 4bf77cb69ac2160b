"""Writes one shard into a local folder, a sample or some columns at a time."""

from __future__ import annotations

import io
import os
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, NamedTuple, Optional

import numpy as np

from featcache.format.chunks.chunk_file import CHECKSUM, ENTRY, Buffer, crc32c, make_index
from featcache.format.chunks.codec import Codec, choose
from featcache.format.chunks.values import DTYPES, Flat, Structure
from featcache.format.encoding.columns import Columns
from featcache.format.encoding.records import RecordEncoder, encode_features
from featcache.format.schema import Schema
from featcache.format.shard import GROUP, SAFE_NAME, Array

Features = dict[str, Flat]  # one producer's part of a sample
_Form = tuple[Structure, Optional[tuple[int, ...]]]  # a value's structure, and its first array's shape if it has one

TRIAL_SAMPLES, TRIAL_BYTES = 32, 4 << 20
PACK_ABOVE = 4  # features; each array costs a read, and from a cold disk or an object store that is what counts
_SMALL = 1024  # bytes of a chunk
_AROUND_A_CHUNK = CHECKSUM + ENTRY  # bytes
_MOST_WAITING = 64  # samples, whose small chunks are written together
_KEPT_OPEN = 32  # files of a shard. A job may have more features than a process may have open files.
_TYPED_KINDS = ("array", "scalar", "bool", "int", "float")
_MAX_TYPED_RANK = 30  # numpy 1 and tensorstore stop at 32 axes, and the samples are one
_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d")  # no folder has these names on Windows
_pack_checksum = struct.Struct("<I").pack


def copied(features: Features) -> Features:
    return {name: (structure, [array.copy() for array in arrays]) for name, (structure, arrays) in features.items()}


def _form_of(flat: Flat) -> _Form:
    structure, arrays = flat
    return structure, arrays[0].shape if arrays else None


class LayoutHints:
    """What one producer's features have turned out to be like. It outlives a shard, so a misfit is met only once."""

    def __init__(self, producer: str, pack: bool | None) -> None:
        self.producer = producer
        self.pack = pack
        self.ragged: set[str] = set()
        self._first: dict[str, _Form] | None = None

    def learn(self, features: Features) -> None:
        forms = {name: _form_of(flat) for name, flat in features.items()}
        if self._first is None:
            self._first = forms
            self.pack = len(forms) > PACK_ABOVE if self.pack is None else self.pack
        if forms.keys() != self._first.keys() or not forms:
            self.pack = True
        for name, (structure, shape) in forms.items():
            typed = (
                structure[0] in _TYPED_KINDS and shape is not None and 0 not in shape and len(shape) <= _MAX_TYPED_RANK
            )
            if not typed or self._first.get(name) != (structure, shape):
                self.ragged.add(name)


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

    def write(self, data: Any) -> int:
        with open(self._path, "r+b") as file:  # to append would begin anew a file that has been deleted
            file.seek(0, os.SEEK_END)
            return file.write(data)


def _create(path: str, number: int) -> BinaryIO:
    """A shard's file of that number. The first ones stay open, since on NFS each close waits for the server."""
    if number < _KEPT_OPEN:
        return open(path, "wb", buffering=1 << 18)
    return io.BufferedWriter(_Reopening(path), 1 << 14)


class _ArrayWriter:
    def __init__(
        self,
        folder: str,
        name: str,
        number: int,
        hints: LayoutHints,
        feature: Optional[str],
        codec: str,
        trials: list[Features],
    ):
        self.feature = feature
        self._records = RecordEncoder()
        self._lengths: list[int] = []
        self.waiting: list[bytes] = []  # small chunks, which are checksummed and written together
        self._folder = folder
        self.form: tuple[Structure, tuple[int, ...]] | None = None
        self.array = Array(name, hints.producer, feature, "record", "", (), Codec())
        element = 4
        if feature is not None and feature not in hints.ragged:
            structure, (first,) = trials[0][feature]
            kind, dtype, _ = structure
            self.form = (structure, first.shape)
            self.array = self.array._replace(kind=kind, dtype=dtype, shape=first.shape)
            element = DTYPES[dtype].itemsize
        self.array = self.array._replace(codec=choose(codec, list(map(self._trial, trials[:8])), element))
        self._compress = None if self.array.codec.name == "none" else self.array.codec.compress
        self.is_plain = self.array.chunk_limit < _SMALL and not self._compress  # a chunk is its array's few bytes
        os.mkdir(os.path.join(folder, name))
        self._file = _create(os.path.join(folder, self.array.file_name), number)
        self._write: Callable[..., int] = self._file.write

    def _trial(self, features: Features) -> Buffer:
        """A sample's chunk, before compression."""
        if self.feature is None:
            return encode_features(features)
        flat = features[self.feature]
        return flat[1][0] if self.form else encode_features({self.feature: flat})

    def add(self, features: Features) -> int:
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
            return length + _AROUND_A_CHUNK
        if self.waiting:
            self.write_waiting()
        length = self._write(chunk) + self._write(_pack_checksum(crc32c(chunk)))
        self._lengths.append(length)
        return length + ENTRY

    def add_columns(self, columns: Columns) -> int:
        """As `add` for each of the samples."""
        if self.feature is None:
            chunks = self._records.encode_columns(columns.features)
        elif self.form:
            chunks = list(map(np.ndarray.tobytes, columns.features[self.feature].arrays))
        else:
            chunks = self._records.encode_columns({self.feature: columns.features[self.feature]})
        if self._compress:
            chunks = list(map(self._compress, chunks))
        self.waiting += chunks
        self.write_waiting()
        return sum(map(len, chunks)) + len(chunks) * _AROUND_A_CHUNK

    def write_waiting(self) -> None:
        chunks = self.waiting
        parts = chunks * 2
        parts[::2] = chunks
        parts[1::2] = map(_pack_checksum, map(crc32c, chunks))
        self._write(b"".join(parts))
        self._lengths += [len(chunk) + CHECKSUM for chunk in chunks]
        chunks.clear()

    def close(self) -> Written:
        self.write_waiting()
        rows = len(self._lengths)
        with self._file:
            self._file.write(make_index(self._lengths))
        with open(os.path.join(self._folder, self.array.name, "zarr.json"), "wb") as file:
            file.write(self.array.metadata(rows))
        survey = self._records.survey()
        if self.form:
            structure, shape = self.form
            survey.add(("dict", (self.feature,), (structure,)), [list(shape)], [rows])
        size = sum(self._lengths) + rows * ENTRY + CHECKSUM
        return Written(self.array, size, survey.schema, survey.sizes)


class ShardWriter:
    """Holds the first samples back, decides the arrays and their codecs from them, and then streams to disk."""

    def __init__(self, folder: str, hints: Sequence[LayoutHints], codec: str) -> None:
        self.folder = folder
        self.size = 0  # bytes so far
        self._hints = hints
        self._codec = codec
        self._held: list[list[Features]] = []
        self._writers: list[tuple[int, _ArrayWriter]] = []  # each with its producer's place
        self._plain: list[tuple[int, str, list[bytes]]] = []  # of those, the plain ones, which are spared a call
        self._plain_size = 0
        self._others: list[tuple[int, _ArrayWriter]] = []
        self._unwritten = 0  # samples
        # What a sample must have, of the producers that are not packed: so many features, and these.
        self._counts: list[tuple[int, int]] = []
        self._wanted: list[tuple[int, str, Optional[Structure], tuple[int, ...]]] = []  # no structure if ragged

    def fits(self, sample: Sequence[Features]) -> bool:
        """Whether the arrays can take this sample. If not, it belongs in the next shard."""
        for place, count in self._counts:
            if len(sample[place]) != count:
                return False
        for place, name, structure, shape in self._wanted:
            flat = sample[place].get(name)
            if flat is None or (structure and (flat[0] != structure or flat[1][0].shape != shape)):
                return False
        return True

    def add(self, sample: Sequence[Features]) -> None:
        """Append a sample that fits: the features of each producer, in order."""
        if self._writers:
            size = self._plain_size
            for place, name, waiting in self._plain:
                waiting.append(sample[place][name][1][0].tobytes())
            for place, writer in self._others:
                size += writer.add(sample[place])
            self.size += size
            self._unwritten += 1
            if self._unwritten == _MOST_WAITING:
                self._unwritten = 0
                for _, writer in self._writers:
                    writer.write_waiting()
            return
        for hints, features in zip(self._hints, sample):
            hints.learn(features)
        self.size += sum(array.nbytes for part in sample for _, arrays in part.values() for array in arrays) + ENTRY
        if len(self._held) + 1 >= TRIAL_SAMPLES or self.size >= TRIAL_BYTES:
            self._held.append(list(sample))
            self._start()
        else:  # copied, because the job may fill the same buffers again
            self._held.append(list(map(copied, sample)))

    def takes(self, columns: Columns) -> bool:
        """Whether the arrays of a shard of one producer are decided, and all of these samples fit them."""
        if not self._writers or any(len(columns.features) != count for _, count in self._counts):
            return False
        for _, name, structure, shape in self._wanted:
            column = columns.features.get(name)
            if column is None or (structure and set(zip(column.structures, column.shapes)) != {(structure, shape)}):
                return False
        return True

    def add_columns(self, columns: Columns) -> None:
        """Append samples that it `takes`."""
        for _, writer in self._writers:
            self.size += writer.add_columns(columns)

    def _start(self) -> None:
        taken: set[str] = set()
        for place, hints in enumerate(self._hints):
            trials = [sample[place] for sample in self._held]
            features: list[Optional[str]] = [None] if hints.pack else list(trials[0])
            if not hints.pack:
                self._counts.append((place, len(features)))
            for feature in features:
                number = len(taken)
                name = _folder_name(feature, taken)
                self._take_on(place, _ArrayWriter(self.folder, name, number, hints, feature, self._codec, trials))
        held, self._held = self._held, []
        self.size = 0
        for sample in held:
            self.add(sample)

    def _take_on(self, place: int, writer: _ArrayWriter) -> None:
        self._writers.append((place, writer))
        if writer.feature is not None:
            structure, shape = writer.form or (None, ())
            self._wanted.append((place, writer.feature, structure, shape))
        if writer.feature is not None and writer.is_plain:
            self._plain.append((place, writer.feature, writer.waiting))
            self._plain_size += writer.array.chunk_limit + _AROUND_A_CHUNK
        else:
            self._others.append((place, writer))

    def close(self) -> list[Written]:
        if not self._writers:
            self._start()
        with open(os.path.join(self.folder, "zarr.json"), "wb") as file:
            file.write(GROUP)
        return [writer.close() for _, writer in self._writers]


def _folder_name(feature: str | None, taken: set[str]) -> str:
    """A feature's name where that is a safe folder name on every system, and else a number. Names are data."""
    name = "packed" if feature is None else feature
    number = len(taken)
    while not SAFE_NAME.fullmatch(name) or name.lower() in taken or _DEVICE.fullmatch(name.lower()):
        name = f"_{number}"
        number += 1
    taken.add(name.lower())
    return name
