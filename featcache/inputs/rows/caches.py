"""The samples of a cache as rows. A block follows an input of that cache, since those are rebuilt one by one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from featcache.dataset import stored
from featcache.dataset.dataset import Dataset
from featcache.dataset.joins.parents import parents_of
from featcache.errors import Error
from featcache.format import document
from featcache.format.chunks.values import flatten
from featcache.format.tags import numpy_numbers
from featcache.inputs.find import Inputs
from featcache.inputs.rows.keys import KeyColumn, Keying, key_text
from featcache.inputs.rows.memos import ScanTask
from featcache.inputs.rows.scan import MOST_ROWS, Scan, ScannedBlock, table_of
from featcache.inputs.rows.source import BlockInput, Finding, RowSource, as_inputs
from featcache.job.blocks import Deferred, KeyedRow, MapStyleDataset, RowBlock, Tags
from featcache.job.fingerprint.reach import BehindRows
from featcache.units import show_count

if TYPE_CHECKING:
    import pyarrow as pa

_SECTION = 16_384  # rows whose blocks are scanned, and remembered, together
_LARGE = 256  # samples, which may be of any size

_Labels = list[tuple[str, Tags]]  # some samples' keys and tags


class _SampleBlock(RowBlock):
    __slots__ = ("_keying", "_labels", "_start", "count")

    def __init__(self, labels: Callable[[int, int], _Labels], keying: Keying, start: int, count: int) -> None:
        self._labels = labels
        self._keying = keying
        self._start = start
        self.count = count

    def __reduce__(self) -> tuple[object, ...]:
        own = partial(_all_of, self._labels(self._start, self.count))
        return _SampleBlock, (own, self._keying, self._start, self.count)

    def rows(self, dataset: MapStyleDataset | None) -> Iterator[KeyedRow]:
        assert dataset is not None
        column = self._keying.column
        for number, (key, tags) in enumerate(self._labels(self._start, self.count), self._start):
            row: object = Deferred(partial(dataset.__getitem__, number))
            if column in tags:
                try:
                    key = key_text(tags[column], column)
                except Error as error:
                    row = Deferred.failing(error)
            elif column is not None:
                ((key, _, row),) = self._keying.keyed([row], number)
            yield key, tags, row


def _all_of(labels: _Labels, start: int, count: int) -> _Labels:
    return labels


class CacheRows(RowSource):
    """Stamped by their values, keys and tags, and not by where those lie: a copy or a repair changes no stamp."""

    def __init__(self, view: Dataset, key: KeyColumn) -> None:
        super().__init__(None if key == "key" else key)
        self.dataset = self._view = view

    def behind(self, out: str) -> BehindRows:
        transforms = enumerate(stored.transforms(self._view), 1)
        return BehindRows({f"the cache's transform{f' {n}' * (n > 1)}": each for n, each in transforms})

    def inputs(self, finding: Finding) -> Inputs:
        view = self._view
        if not len(view):
            return as_inputs([], "The cache", "")
        if not stored.transforms(view):
            self.keying.check([*view.features, *view[:1].tags.column_names[2:]], "The cache")
        names, starts = _runs(view.tag("input"))
        bounds = np.append(starts, len(view))
        firsts = np.flatnonzero(np.diff(starts // _SECTION, prepend=-1)).tolist()
        tasks = []
        for first, last in zip(firsts, [*firsts[1:], len(starts)]):
            own = bounds[first : last + 1]
            stamp = document.digest(stored.whereabouts(view, own.item(0), own.item(-1)).hex(), own)
            tasks.append(ScanTask(f"samples from {own[0] // _SECTION}", stamp, partial(_scan, view, own.tolist())))
        scans = finding.memos.scans(tasks, show_count(len(view), "sample"), is_large=len(view) > _LARGE)
        labels = _Labeller(view).between
        salt = crc32c(ascii(self.keying.column).encode())
        blocks = (
            BlockInput(name, _SampleBlock(labels, self.keying, found.start, found.size), found.checksum ^ salt)
            for name, found in zip(names, (found for scan in scans for found in scan.blocks))
        )
        found = as_inputs(blocks, "The cache", stored.numbering(view) if self.keying.column is None else "")
        return replace(found, parents=parents_of(view._chain))


def _runs(inputs: pa.ChunkedArray) -> tuple[list[str], NDArray[np.intp]]:
    """The name and the first row of each block: a run of samples of one input, or a part of a long run."""
    inputs = inputs.unify_dictionaries().combine_chunks()
    codes = numpy_numbers(inputs.indices.cast("int64"), np.int64)
    firsts = np.flatnonzero(np.diff(codes, prepend=-1))
    ends = np.append(firsts[1:], len(codes))
    long = ends - firsts > MOST_ROWS
    starts = np.unique(np.concatenate([firsts, *map(np.arange, firsts[long], ends[long], [MOST_ROWS] * long.sum())]))
    known = inputs.dictionary.to_pylist()
    names = [known[code] for code in codes[starts].tolist()]
    if len(set(names)) < len(names):
        seen: Counter[str] = Counter()
        for place, name in enumerate(names):
            seen[name] += 1
            names[place] = name if seen[name] == 1 else f"{name} (part {seen[name]})"
    return names, starts


class _Labeller:
    """Reads keys and tags a section at a time, as workers are given blocks."""

    def __init__(self, view: Dataset) -> None:
        self._view = view
        self._section = lru_cache(4)(self._read)

    def _read(self, section: int) -> pa.Table:
        start = section * _SECTION
        return self._view[start : start + _SECTION + MOST_ROWS].tags.drop_columns(["input"])

    def between(self, start: int, count: int) -> _Labels:
        rows = self._section(start // _SECTION).slice(start % _SECTION, count).to_pylist()
        return [(row.pop("key"), row) for row in rows]


def _scan(view: Dataset, bounds: list[int]) -> Scan:
    labels = iter(_Labeller(view).between(bounds[0], bounds[-1] - bounds[0]))
    samples = iter(stored.all_stored(view)[bounds[0] : bounds[-1]])
    blocks = []
    for start, end in zip(bounds, bounds[1:]):
        checksum = 0
        for _, (key, tags), sample in zip(range(start, end), labels, samples):
            structure, arrays = flatten(dict(sorted(sample.items())), key)
            # A tag that other samples bring, or widen to a float, leaves this one as it was.
            own = sorted((name, _whole(value)) for name, value in tags.items() if value is not None)
            checksum = crc32c(ascii([key, own, structure, [array.shape for array in arrays]]).encode(), checksum)
            for array in arrays:
                checksum = crc32c(array.reshape(-1).view(np.uint8).data, checksum)
        blocks.append(ScannedBlock(start, end - start, 0, 0, checksum))
    return Scan(table_of(blocks))


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value
