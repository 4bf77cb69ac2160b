"""From a row of the manifest to a sample: find its chunks, read them, decode them."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Callable, NamedTuple, TypeVar, Union

import numpy as np
from numpy.typing import NDArray

from featcache.dataset.cold import Coldness
from featcache.dataset.local_chunks import LocalFile, read_table
from featcache.dataset.source import Source
from featcache.errors import CorruptError, Error, UsageError
from featcache.format.chunks.chunk_file import CHECKSUM, Chunk, ChunkFile, Damage, view_of
from featcache.format.chunks.codec import decompress
from featcache.format.schema import Schema
from featcache.format.shard import Array
from featcache.storage.descriptors import Absent
from featcache.units import show_some

Sample = dict[str, Any]
Column = Union[list[Any], NDArray[Any]]  # one feature of a batch: a list, or a stack
Target = TypeVar("Target")  # what a chunk is decoded into: a sample, or a row of a stack

_MAX_SHARDS = 16_384  # whose descriptions are kept as Python objects
_LARGE = 256 << 10  # bytes of a chunk, from which threads pay
_SMALL = 4096  # bytes of a chunk, up to which the calls for it cost more than one more copy of it


class _OpenArray(NamedTuple):
    """One array of one shard, ready to read."""

    read: Callable[[int], Chunk]  # from a local disk: the cache's own, or that of its `cache_dir`
    decode: Callable[[Chunk, Sample], None]
    array: Array
    file: ChunkFile
    local: LocalFile | None  # where the cache's own file is read


class _Reads(NamedTuple):
    """A batch's chunks in arrays that are alike, which may be of many shards. Each field has an entry a chunk."""

    numbers: Sequence[int]  # its sample's number in the batch
    stored: Sequence[_OpenArray]
    shard_rows: Sequence[int]


class _Shards(dict[int, list[_OpenArray]]):
    """The wanted arrays of each shard, described when it is first read."""

    def __init__(self, source: Source, producers: set[str], features: Sequence[str], tensors: bool) -> None:
        self._source = source
        self._decoders = {
            array: array.decoder(tensors)
            for layout in source.footer.layouts
            for array in layout
            if array.producer in producers and array.feature in (None, *features)
        }

    def __missing__(self, shard: int) -> list[_OpenArray]:
        if len(self) >= _MAX_SHARDS:
            self.clear()
        source = self._source
        stored = []
        for array, file in source.footer.files(shard):
            if array in self._decoders:
                local = LocalFile(source.store, file) if source.is_direct else None
                read = local.read if local else source.remote.kept(file)
                stored.append(_OpenArray(read, self._decoders[array], array, file, local))
        self[shard] = stored
        return stored


class Reader:
    transforms = ()  # which only a join has within it

    def __init__(self, source: Source, features: list[str] | None, tensors: bool) -> None:
        footer = source.footer
        unknown = [name for name in features or () if name not in footer.features]
        if unknown:
            known = show_some(list(footer.features), limit=50)
            raise UsageError(f"{source.store.url} has no feature {unknown[0]!r}. It has: {known}.")
        self.source = source
        self.features = list(footer.features) if features is None else features
        self.digest = footer.digest
        self.tag_types = footer.tags
        self.column = source.column
        self._arguments = source, features, tensors
        self._coldness = Coldness()
        self._trim = features is not None or len(footer.runs) > 1
        wanted = {footer.features[name] for name in self.features}
        self._runs = [
            (runs, _Shards(source, producers, self.features, tensors))
            for runs in footer.runs
            if (producers := wanted.intersection(runs.producers))
        ]
        # One number comes out of a memoryview several times sooner than out of an array.
        self._tables = [(runs.starts.data, runs.shards.data, runs.offsets.data, shards) for runs, shards in self._runs]

    def __reduce__(self) -> tuple[object, ...]:
        return Reader, self._arguments

    @property
    def readers(self) -> list[Reader]:
        return [self]

    @property
    def schema(self) -> Schema:
        return {path: leaf for path, leaf in self.source.footer.schema.items() if path[0] in self.features}

    def plain(self) -> Reader:
        source, features, tensors = self._arguments
        return Reader(source, features, False) if tensors else self

    def only(self, features: Sequence[str]) -> Reader:
        """A reader of those of its features that are among these."""
        source, _, tensors = self._arguments
        kept = [name for name in self.features if name in features]
        return self if kept == self.features else Reader(source, kept, tensors)

    def read(self, row: int, fetch: bool = True) -> Sample:
        sample: Sample = {}
        for starts, numbers, offsets, shards in self._tables:
            run = bisect_right(starts, row) - 1
            at = offsets[run] + row - starts[run]
            for read, decode, _, file, _ in shards[numbers[run]]:
                try:
                    decode(read(at), sample)
                except Damage as damage:
                    raise self.corrupt(row, file, damage) from None
                except Absent:
                    if fetch:
                        return self._fetch_samples(np.array([row]))[0]
                    raise
        return {name: sample[name] for name in self.features if name in sample} if self._trim else sample

    def read_many(self, rows: NDArray[np.int64]) -> list[Sample]:
        with suppress(Absent), self._coldness as is_cold:
            if is_cold and self.source.is_direct:
                _announce(self._plan_reads(rows))
            return [self.read(row, False) for row in rows.tolist()]
        return self._fetch_samples(rows)

    def read_into(self, rows: NDArray[np.int64], columns: dict[str, Column], places: list[int]) -> list[str]:
        """Put a batch at `places` in some lists and stacks, one for each feature. Returns those that a sample lacks."""
        planned = self._plan_reads(rows)
        try:
            with self._coldness as is_cold:
                if is_cold and self.source.is_direct:
                    _announce(planned)
                filled = self._fill(rows, planned, [None] * len(planned), columns, places)
        except Absent:
            filled = self._fill(rows, planned, self._fetch(rows, planned), columns, places)
        return [name for name in columns if filled[name] < len(rows)]

    def _plan_reads(self, rows: NDArray[np.int64]) -> list[_Reads]:
        planned = []
        for runs, shards in self._runs:
            shard_numbers, shard_rows = runs.locate(rows)
            layouts = self.source.footer.shard_layouts[shard_numbers]
            for layout in set(layouts.tolist()):
                own = np.flatnonzero(layouts == layout)
                numbers, own_rows = own.tolist(), shard_rows[own].tolist()
                by_array = zip(*map(shards.__getitem__, shard_numbers[own].tolist()))
                planned += [_Reads(numbers, stored, own_rows) for stored in by_array]
        return planned

    def _fetch(self, rows: NDArray[np.int64], planned: list[_Reads]) -> list[list[NDArray[np.uint8]]]:
        """The chunks for each of `planned`, with all their requests under way at once."""
        wanted = [(stored.file, at) for reads in planned for stored, at in zip(reads.stored, reads.shard_rows)]
        try:
            chunks = iter(self.source.remote.read_many(wanted))
        except Damage as damage:
            numbers = (number for reads in planned for number in reads.numbers)
            number, file = next(
                (number, file)
                for number, (file, at) in zip(numbers, wanted)
                if damage.file == file and damage.row in (None, at)
            )
            raise self.corrupt(rows[number], file, damage) from None
        return [[next(chunks) for _ in reads.shard_rows] for reads in planned]

    def _fetch_samples(self, rows: NDArray[np.int64]) -> list[Sample]:
        planned = self._plan_reads(rows)
        samples: list[Sample] = [{} for _ in rows]
        for reads, chunks in zip(planned, self._fetch(rows, planned)):
            self._decode(rows, reads, chunks, reads.stored[0].decode, [samples[number] for number in reads.numbers])
        return [{name: sample[name] for name in self.features if name in sample} for sample in samples]

    def _fill(
        self,
        rows: NDArray[np.int64],
        planned: list[_Reads],
        fetched: Sequence[Sequence[Chunk] | None],
        columns: dict[str, Column],
        places: list[int],
    ) -> Counter[str]:
        filled: Counter[str] = Counter()
        for reads, chunks in zip(planned, fetched):
            array = reads.stored[0].array
            own = places if len(reads.numbers) == len(places) else [places[number] for number in reads.numbers]
            names = list(columns) if array.feature is None else [array.feature]
            if array.kind != "record" and isinstance(stack := columns[names[0]], np.ndarray):
                self._fill_stack(rows, reads, chunks, stack, own)
                filled[names[0]] += len(own)
                continue
            samples: list[Sample] = [{} for _ in own]
            self._decode(rows, reads, chunks, reads.stored[0].decode, samples)
            for name in names:
                filled[name] += _spread(name, samples, columns[name], own)
        return filled

    def _fill_stack(
        self,
        rows: NDArray[np.int64],
        reads: _Reads,
        chunks: Sequence[Chunk] | None,
        stack: NDArray[Any],
        places: list[int],
    ) -> None:
        """Decode the chunks of a typed array straight into their places."""
        array = reads.stored[0].array
        is_raw = array.codec.name == "none"
        flat = stack.reshape(len(stack), -1).view(np.uint8)
        if is_raw and array.chunk_limit <= _SMALL and self.source.is_direct:
            files = [stored.local for stored in reads.stored if stored.local is not None]
            table = read_table(files, reads.shard_rows, array.chunk_limit)
            if table is not None:
                flat[slice(None) if len(places) == len(flat) else places] = table
                return
        self._decode(rows, reads, chunks, _copy if is_raw else _inflate, map(flat.__getitem__, places))

    def _decode(
        self,
        rows: NDArray[np.int64],
        reads: _Reads,
        chunks: Sequence[Chunk] | None,
        decode: Callable[[Chunk, Target], None],
        targets: Iterable[Target],
    ) -> None:
        """Without `chunks`, each is read just before it is decoded, and so is still in the processor's cache."""
        turns = enumerate(list(zip(reads.stored, reads.shard_rows, targets)))

        def work() -> None:
            for turn, (stored, at, target) in turns:
                try:
                    decode(chunks[turn] if chunks else stored.read(at), target)
                except Damage as damage:
                    raise self.corrupt(rows[reads.numbers[turn]], stored.file, damage) from None

        helpers = _helpers(reads)
        if not helpers:
            work()
            return
        with ThreadPoolExecutor(helpers) as threads:
            started = [threads.submit(work) for _ in range(helpers)]
            work()
        for future in started:
            future.result()

    def corrupt(self, row: int, file: ChunkFile, damage: Damage) -> CorruptError:
        store = self.source.store
        try:
            name = repr(self.source.key(int(row)))
        except Error:
            name = f"number {row}"
        return CorruptError(
            f"Cannot read the sample {name}: {store.where(file.path)} {damage}. Restore that file, or run "
            f"`featcache verify {store.url} --repair` and build again to recompute what was lost."
        )


def _announce(planned: list[_Reads]) -> None:
    for reads in planned:
        for stored, at in zip(reads.stored, reads.shard_rows):
            if stored.local:
                stored.local.announce(at)


def _helpers(reads: _Reads) -> int:
    """Threads for large chunks, whose reading and decoding release the GIL. torch allows none in a loader's worker."""
    array = reads.stored[0].array
    torch = sys.modules.get("torch")
    if array.kind == "record" or array.chunk_limit < _LARGE or torch is None:
        return 0
    return int(min(torch.get_num_threads(), 4, -(-len(reads.shard_rows) // 8))) - 1


def _spread(name: str, samples: list[Sample], column: Column, places: list[int]) -> int:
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


def _copy(chunk: Chunk, row: NDArray[np.uint8]) -> None:
    if len(chunk) != len(row) + CHECKSUM:
        raise Damage("holds a chunk of the wrong size")
    row.data[:] = view_of(chunk)[:-CHECKSUM]


def _inflate(chunk: Chunk, row: NDArray[np.uint8]) -> None:
    decompress(chunk, len(row), row)
