"""A batch by feature, while readers put their chunks into it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

import numpy as np
from numpy.typing import DTypeLike, NDArray

from featcache.format.chunks import record, record_batch
from featcache.format.chunks.chunk_file import CHECKSUM, Chunk, Damage, view_of
from featcache.format.chunks.codec import decompress
from featcache.format.chunks.record_batch import RecordColumn, Scratch
from featcache.format.schema import Schema
from featcache.format.shard import Array

Sample = dict[str, Any]
Column = Union[list[Any], NDArray[Any], RecordColumn]  # one feature of a batch
Empty = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]
_LARGE = 256 << 10  # bytes of an array, from which it pays to decompress in threads
_MOST_THREADS = 4
_BYTE = np.dtype(np.uint8)


class ArrayFeatures(NamedTuple):
    """The features that a reader wants from one array."""

    array: Array
    names: tuple[str, ...]
    tensors: bool
    decode: Callable[[Chunk, Sample], None]


@dataclass
class _Records:
    """Records in the scratch memory, which may come from many arrays and caches."""

    places: list[int] = field(default_factory=list)
    edges: list[int] = field(default_factory=list)  # their starts and ends by turns


def stacking_features(schema: Schema) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and dtype of each feature that is one array of a fixed shape."""
    return {
        path[0]: (leaf.low, leaf.dtype)
        for path, leaf in schema.items()
        if len(path) == 1 and leaf.low is not None and leaf.stacks
    }


class Gathering:
    """`fixed` is from `stacking_features`. With `scratch`, records and large arrays are decoded together, in `finish`,
    whose Damage names no sample.
    """

    def __init__(
        self, count: int, fixed: Mapping[str, tuple[tuple[int, ...], str]], empty: Empty, scratch: Scratch | None
    ) -> None:
        self._count = count
        self._fixed = fixed
        self._empty = empty
        self._scratch = scratch
        self._columns: dict[str, list[Any] | NDArray[Any]] = {}
        self._filled: dict[str, int] = {}
        self._records: dict[tuple[tuple[str, ...], bool], _Records] = {}
        self._large: list[tuple[Chunk, NDArray[np.uint8]]] = []  # each with the row that it is to fill
        if scratch is not None:
            scratch.clear()

    def stacks(self, features: ArrayFeatures) -> bool:
        return features.array.kind != "record" and features.names[0] in self._fixed

    def put_table(self, features: ArrayFeatures, places: list[int], table: NDArray[np.uint8]) -> None:
        """The contents of chunks of an array that `stacks`, with rising places."""
        self._bytes_of(features.names[0], places)[slice(None) if len(places) == self._count else places] = table

    def put(self, features: ArrayFeatures, places: list[int], chunks: Iterable[Chunk]) -> None:
        """Each chunk is decoded as soon as it has been taken, and so is still in the processor's cache."""
        is_compressed = features.array.codec.name != "none"
        if self.stacks(features):
            rows = self._bytes_of(features.names[0], places)
            if is_compressed and self._scratch is not None and rows.shape[1] >= _LARGE and _threads() > 1:
                self._large += [(chunk, rows[place]) for place, chunk in zip(places, chunks)]
                return
            decode = _inflate if is_compressed else _copy
            for place, chunk in zip(places, chunks):
                decode(chunk, rows[place])
        elif features.array.kind == "record" and self._scratch is not None:
            records = self._records.setdefault((features.names, features.tensors), _Records())
            records.edges += self._scratch.add(chunks, is_compressed)
            records.places += places
        else:
            samples: list[Sample] = [{} for _ in places]
            for sample, chunk in zip(samples, chunks):
                features.decode(chunk, sample)
            self._spread(features.names, places, samples)

    def finish(self, names: Sequence[str]) -> dict[str, Column]:
        """Those of these features that every sample has."""
        if self._large:
            _inflate_in_threads(self._large)
        together: dict[str, Column] = {}
        for (own, tensors), records in self._records.items():
            fields = self._decode_records(own, tensors, records)
            together.update({name: fields[name] for name in own if name in fields})
        complete = (name for name in names if name in together or self._filled.get(name, 0) == self._count)
        return {name: together[name] if name in together else self._column(name) for name in complete}

    def column_of(self, name: str, values: list[Any]) -> Column:
        """A column of values that are not read from chunks, such as tags."""
        column = self._column(name)
        column[:] = values
        return column

    def _decode_records(self, names: tuple[str, ...], tensors: bool, records: _Records) -> dict[str, RecordColumn]:
        """The records' fields, if they are the whole batch and alike. Otherwise each is decoded alone."""
        assert self._scratch is not None
        data, places = self._scratch.data, records.places
        spans = np.array(records.edges, np.int64).reshape(-1, 2)
        if len(places) == self._count:
            in_order = spans if places == sorted(places) else spans[np.argsort(places)]
            if (column := record_batch.parse(data, in_order[:, 0], in_order[:, 1], tensors)) is not None:
                return column.fields()
        samples = [record.decode_features(data[start:end].copy(), tensors) for start, end in spans.tolist()]
        self._spread(names, places, samples)
        return {}

    def _column(self, name: str) -> list[Any] | NDArray[Any]:
        if name not in self._columns:
            if name in self._fixed:
                shape, dtype = self._fixed[name]
                self._columns[name] = self._empty((self._count, *shape), dtype)
            else:
                self._columns[name] = [None] * self._count
        return self._columns[name]

    def _bytes_of(self, name: str, places: list[int]) -> NDArray[np.uint8]:
        """A stack as rows of bytes, of which those at `places` are about to be filled."""
        self._filled[name] = self._filled.get(name, 0) + len(places)
        return np.asarray(self._column(name)).reshape(self._count, -1).view(_BYTE)

    def _spread(self, names: tuple[str, ...], places: list[int], samples: list[Sample]) -> None:
        for name in names:
            try:
                values = [sample[name] for sample in samples]
            except KeyError:
                continue
            column = self._column(name)
            for place, value in zip(places, values):
                column[place] = value
            self._filled[name] = self._filled.get(name, 0) + len(places)


def _copy(chunk: Chunk, row: NDArray[np.uint8]) -> None:
    if len(chunk) != len(row) + CHECKSUM:
        raise Damage("holds a chunk of the wrong size")
    row.data[:] = view_of(chunk)[:-CHECKSUM]


def _inflate(chunk: Chunk, row: NDArray[np.uint8]) -> None:
    decompress(chunk, len(row), row)


def _threads() -> int:
    """As many as torch may use, which is one in a loader's worker."""
    torch = sys.modules.get("torch")
    return min(int(torch.get_num_threads()), _MOST_THREADS) if torch else 1


def _inflate_in_threads(pairs: list[tuple[Chunk, NDArray[np.uint8]]]) -> None:
    """Blosc releases the GIL."""
    waiting = iter(pairs)

    def work() -> None:
        for chunk, row in waiting:
            _inflate(chunk, row)

    with ThreadPoolExecutor(_MOST_THREADS) as threads:
        helpers = [threads.submit(work) for _ in range(_threads() - 1)]
        work()
    for helper in helpers:
        helper.result()
