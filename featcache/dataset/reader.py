"""From a row of the manifest to a sample: find its chunks, read them, decode them."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.dataset.local_chunks import LocalFile, read_table
from featcache.dataset.source import Source
from featcache.errors import CorruptError, Error, UsageError
from featcache.format.chunks.chunk_file import CHECKSUM, ChunkFile, Damage
from featcache.format.chunks.codec import decompress
from featcache.format.shard import Array
from featcache.storage.descriptors import Absent
from featcache.units import show_some

Sample = dict[str, Any]
_MAX_SHARDS = 16_384  # whose descriptions are kept as Python objects
_LARGE = 256 << 10  # bytes of a chunk, from which threads pay
_SMALL = 4096  # bytes of a chunk, up to which the calls for it cost more than one more copy of it


class _Stored(NamedTuple):
    """One array of one shard, ready to read."""

    read: Callable[[int], Any]  # from a local disk: the cache's own, or that of its `cache_dir`
    decode: Callable[[Any, Sample], None]
    array: Array
    file: ChunkFile
    local: Any  # its LocalFile, if it has one


class _Group(NamedTuple):
    """A batch's chunks in like arrays: for each, its sample's number in the batch, its array and its row there."""

    numbers: Sequence[int]
    stored: Sequence[_Stored]
    ats: Sequence[int]


class _Shards(dict[int, list[_Stored]]):
    """The wanted arrays of each shard, described when it is first read."""

    def __init__(self, source: Source, producers: set[str], features: Sequence[str], tensors: bool) -> None:
        self._source = source
        self._decoders = {
            array: array.decoder(tensors)
            for layout in source.footer.layouts
            for array in layout
            if array.producer in producers and array.feature in (None, *features)
        }

    def __missing__(self, shard: int) -> list[_Stored]:
        if len(self) >= _MAX_SHARDS:
            self.clear()
        source, stored = self._source, []
        for array, file in source.footer.files(shard):
            if array in self._decoders:
                local = LocalFile(source.store, file) if source.is_direct else None
                read = local.read if local else source.remote.kept(file)
                stored.append(_Stored(read, self._decoders[array], array, file, local))
        self[shard] = stored
        return stored


class Reader:
    def __init__(self, source: Source, features: list[str] | None, tensors: bool) -> None:
        footer = source.footer
        unknown = [name for name in features or () if name not in footer.features]
        if unknown:
            known = show_some(list(footer.features), limit=50)
            raise UsageError(f"{source.store.url} has no feature {unknown[0]!r}. It has: {known}.")
        self.source = source
        self.features = list(footer.features) if features is None else features
        self._arguments = source, features, tensors
        self._trim = features is not None or len(footer.runs) > 1
        wanted = {footer.features[name] for name in self.features}
        self._runs = [
            (runs, _Shards(source, producers, self.features, tensors))
            for runs in footer.runs
            if (producers := wanted.intersection(runs.producers))
        ]
        # One number comes out of a memoryview several times sooner than out of an array.
        self._tables = [(runs.starts.data, runs.shards.data, runs.offsets.data, shards) for runs, shards in self._runs]

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, self._arguments

    def read(self, row: int, fetch: bool = True) -> Sample:
        sample: Sample = {}
        for starts, numbers, offsets, shards in self._tables:
            run = bisect_right(starts, row) - 1
            at = offsets[run] + row - starts[run]
            for read, decode, _, file, _ in shards[numbers[run]]:
                try:
                    decode(read(at), sample)
                except Damage as damage:
                    raise self._corrupt(row, file, damage) from None
                except Absent:
                    if fetch:
                        return self._fetch_samples(np.array([row]))[0]
                    raise
        return {name: sample[name] for name in self.features if name in sample} if self._trim else sample

    def read_many(self, rows: NDArray[np.int64]) -> list[Sample]:
        with suppress(Absent):
            return [self.read(row, False) for row in rows.tolist()]
        return self._fetch_samples(rows)

    def read_into(self, rows: NDArray[np.int64], columns: dict[str, Any], places: list[int]) -> list[str]:
        """Put a batch at `places` in some lists and stacks, one for each feature. Returns those that a sample lacks."""
        groups = self._groups(rows)
        try:
            filled = self._fill(rows, groups, [None] * len(groups), columns, places)
        except Absent:
            filled = self._fill(rows, groups, self._fetch(rows, groups), columns, places)
        return [name for name in columns if filled[name] < len(rows)]

    def _groups(self, rows: NDArray[np.int64]) -> list[_Group]:
        groups, layouts = [], self.source.footer.shard_table[:, 1]
        for runs, shards in self._runs:
            run = runs.starts.searchsorted(rows, "right") - 1
            numbers, ats = runs.shards[run], rows - runs.starts[run] + runs.offsets[run]
            kinds = layouts[numbers]
            for kind in set(kinds.tolist()):
                own = np.flatnonzero(kinds == kind)
                batch, rows_there = own.tolist(), ats[own].tolist()
                arrays = zip(*map(shards.__getitem__, numbers[own].tolist()))
                groups += [_Group(batch, stored, rows_there) for stored in arrays]
        return groups

    def _fetch(self, rows: NDArray[np.int64], groups: list[_Group]) -> list[Any]:
        """Each group's chunks, with all their requests under way at once."""
        wanted = [(stored.file, at) for group in groups for stored, at in zip(group.stored, group.ats)]
        try:
            chunks = iter(self.source.remote.read_many(wanted))
        except Damage as damage:
            numbers = (number for group in groups for number in group.numbers)
            number, (file, _) = next(
                w for w in zip(numbers, wanted) if damage.file == w[1][0] and damage.row in (None, w[1][1])
            )
            raise self._corrupt(rows[number], file, damage) from None
        return [[next(chunks) for _ in group.ats] for group in groups]

    def _fetch_samples(self, rows: NDArray[np.int64]) -> list[Sample]:
        groups, samples = self._groups(rows), [dict[str, Any]() for _ in rows]
        for group, chunks in zip(groups, self._fetch(rows, groups)):
            self._decode(rows, group, chunks, group.stored[0].decode, [samples[number] for number in group.numbers])
        return [{name: sample[name] for name in self.features if name in sample} for sample in samples]

    def _fill(
        self,
        rows: NDArray[np.int64],
        groups: list[_Group],
        fetched: list[Any],
        columns: dict[str, Any],
        places: list[int],
    ) -> Counter[str]:
        filled: Counter[str] = Counter()
        for group, chunks in zip(groups, fetched):
            _, decode, array, _, local = group.stored[0]
            own = places if len(group.numbers) == len(places) else [places[number] for number in group.numbers]
            stack, size = columns.get(array.feature or ""), array.chunk_limit
            if array.kind == "record" or not isinstance(stack, np.ndarray):
                samples: list[Sample] = [{} for _ in own]
                self._decode(rows, group, chunks, decode, samples)
                for name, column in columns.items() if array.feature is None else [(array.feature, stack)]:
                    filled[name] += _spread(name, samples, column, own)
                continue
            flat = stack.reshape(len(stack), -1).view(np.uint8)
            is_small = local and array.codec.name == "none" and size <= _SMALL
            table = read_table([stored.local for stored in group.stored], group.ats, size) if is_small else None
            if table is not None:
                flat[slice(None) if len(own) == len(flat) else own] = table
            else:
                self._decode(
                    rows, group, chunks, _copy if array.codec.name == "none" else _inflate, map(flat.__getitem__, own)
                )
            filled[array.feature or ""] += len(own)
        return filled

    def _decode(
        self, rows: NDArray[np.int64], group: _Group, chunks: Any, decode: Callable[..., Any], targets: Any
    ) -> None:
        """Without `chunks`, each is read just before it is decoded, and so is still in the processor's cache."""
        turns = enumerate(list(zip(group.stored, group.ats, targets)))

        def work() -> None:
            for turn, (stored, at, target) in turns:
                try:
                    decode(chunks[turn] if chunks else stored.read(at), target)
                except Damage as damage:
                    raise self._corrupt(rows[group.numbers[turn]], stored.file, damage) from None

        helpers = _helpers(group)
        if not helpers:
            work()
            return
        with ThreadPoolExecutor(helpers) as threads:
            started = [threads.submit(work) for _ in range(helpers)]
            work()
        for future in started:
            future.result()

    def _corrupt(self, row: int, file: ChunkFile, damage: Damage) -> CorruptError:
        store = self.source.store
        try:
            name = repr(self.source.key(int(row)))
        except Error:
            name = f"number {row}"
        return CorruptError(
            f"Cannot read the sample {name}: {store.where(file.path)} {damage}. Restore that file, or run "
            f"`featcache verify {store.url} --repair` and build again to recompute what was lost."
        )


def _helpers(group: _Group) -> int:
    """Threads for large chunks, whose reading and decoding release the GIL. torch allows none in a loader's worker."""
    array, torch = group.stored[0].array, sys.modules.get("torch")
    if array.kind == "record" or array.chunk_limit < _LARGE or torch is None:
        return 0
    return int(min(torch.get_num_threads(), 4, -(-len(group.ats) // 8))) - 1


def _spread(name: str, samples: list[Sample], column: Any, places: list[int]) -> int:
    """Move one feature of some samples into its column. Returns how many had it."""
    try:
        values = [sample[name] for sample in samples]
    except KeyError:
        return 0
    if len(values) == len(column) and type(column) is list:
        column[:] = values
    else:
        for place, value in zip(places, values):
            column[place] = value
    return len(values)


def _copy(chunk: Any, row: NDArray[np.uint8]) -> None:
    if len(chunk) != len(row) + CHECKSUM:
        raise Damage("holds a chunk of the wrong size")
    row.data[:] = memoryview(chunk)[:-CHECKSUM]


def _inflate(chunk: Any, row: NDArray[np.uint8]) -> None:
    decompress(chunk, len(row), row)
