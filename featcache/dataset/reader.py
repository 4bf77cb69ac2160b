"""From a row of the manifest to a sample: find its chunks, read them, decode them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.dataset.gathering import ArrayFeatures, Gathering, Sample
from featcache.dataset.local.ahead import ReadAhead
from featcache.dataset.local.files import LocalFiles, file_of
from featcache.dataset.remote.files import RemoteFiles
from featcache.dataset.source import Source
from featcache.errors import CorruptError, Error, UsageError
from featcache.format.chunks.chunk_file import Chunk, ChunkFile, Damage
from featcache.format.schema import Schema
from featcache.storage.descriptors import Absent
from featcache.units import show_command, show_some


class _OpenArray(NamedTuple):
    """One array, in all the shards that have it."""

    read: Callable[[int, int], Chunk]  # by shard and row, from a local disk: the cache's own, or its `cache_dir`'s
    decode: Callable[[Chunk, Sample], None]
    features: ArrayFeatures
    files: LocalFiles


class _Reads(NamedTuple):
    """A batch's chunks in one array. The lists have an entry a chunk."""

    stored: _OpenArray
    numbers: list[int]  # its sample's number in the batch, rising
    shards: list[int]
    shard_rows: list[int]


class Reader:
    transforms = ()  # Only a Join has any: those of its sides.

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
        self._ahead = ReadAhead()
        self._was_local = source.is_direct  # whether the last batch was read from a local disk
        self._trim = features is not None or len(footer.runs) > 1
        # Each table of runs that has a wanted feature, with the wanted arrays of every layout.
        self._runs = [(runs, arrays) for runs in footer.runs if any(arrays := self._open_layouts(runs.producers))]
        # One number comes out of a memoryview several times sooner than out of an array.
        self._layouts = footer.shard_layouts.data
        self._tables = [(runs.starts.data, runs.shards.data, runs.offsets.data, arrays) for runs, arrays in self._runs]

    def _open_layouts(self, producers: list[str]) -> list[list[_OpenArray]]:
        source, _, tensors = self._arguments
        store, footer = source.store, source.footer
        opened = {}
        for array in dict.fromkeys(array for layout in footer.layouts for array in layout):
            own = (name for name in self.features if footer.features[name] == array.producer)
            names = tuple(own) if array.feature is None else tuple(filter(array.feature.__eq__, own))
            if names and array.producer in producers:
                files = LocalFiles.of_array(store, footer, array) if source.is_direct else RemoteFiles(source, array)
                read = files.read_kept if isinstance(files, RemoteFiles) else files.read
                decode = array.decoder(tensors)
                opened[array] = _OpenArray(read, decode, ArrayFeatures(array, names, tensors, decode), files)
        return [[opened[array] for array in layout if array in opened] for layout in footer.layouts]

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

    def read(self, row: int) -> Sample:
        sample: Sample = {}
        for starts, shards, offsets, by_layout in self._tables:
            run = bisect_right(starts, row) - 1
            shard = shards[run]
            at = offsets[run] + row - starts[run]
            for read, decode, features, _ in by_layout[self._layouts[shard]]:
                try:
                    decode(read(shard, at), sample)
                except Damage as damage:
                    raise self.corrupt(row, file_of(self.source.footer, shard, features.array), damage) from None
                except Absent:
                    return self.read_many(np.array([row]))[0]
        return self._trimmed(sample) if self._trim else sample

    def _trimmed(self, sample: Sample) -> Sample:
        return {name: sample[name] for name in self.features if name in sample}

    def read_many(self, rows: NDArray[np.int64]) -> list[Sample]:
        samples: list[Sample] = [{} for _ in range(len(rows))]

        def take(reads: _Reads, chunks: Iterator[Chunk], _: bool) -> None:
            decode = reads.stored.decode
            for number, chunk in zip(reads.numbers, chunks):
                decode(chunk, samples[number])

        self._read_batch(rows, take)
        return list(map(self._trimmed, samples)) if self._trim else samples

    def read_into(self, rows: NDArray[np.int64], batch: Gathering, places: list[int]) -> None:
        """Put these rows at some rising places in a batch."""

        def take(reads: _Reads, chunks: Iterator[Chunk], are_unread: bool) -> None:
            _, _, features, files = reads.stored
            own = places if len(reads.numbers) == len(places) else [places[number] for number in reads.numbers]
            table = None
            is_plain = features.array.codec.name == "none" and batch.stacks(features)
            if is_plain and are_unread:
                table = files.read_table(reads.shards, reads.shard_rows, features.array.chunk_limit)
            if table is None:
                batch.put(features, own, chunks)
            else:
                batch.put_table(features, own, table)

        self._read_batch(rows, take)

    @property
    def is_cold(self) -> bool:
        return self._was_local and self._ahead.is_cold

    def expect(self, rows: NDArray[np.int64]) -> None:
        """Where the disk is cold, begin the reads of the batch after the next."""
        if self.is_cold and self._is_local(planned := self._plan_reads(rows)):
            self._ahead.expect(rows.tobytes(), _local_chunks(planned))

    def _is_local(self, planned: list[_Reads]) -> bool:
        """Whether all lies in whole files on a local disk: the cache's own, or copies in its `cache_dir`."""
        return self.source.is_direct or all(_remote(reads).are_whole(reads.shards) for reads in planned)

    def _read_batch(self, rows: NDArray[np.int64], take: Callable[[_Reads, Iterator[Chunk], bool], None]) -> None:
        """Give `take` each array's verified chunks, and tell it whether they are read only as it asks for them."""
        planned = self._plan_reads(rows)
        self._was_local = is_local = self._is_local(planned)
        if is_local:
            reading = self._ahead.reading(rows.tobytes(), partial(_local_chunks, planned))
        else:
            reading = nullcontext(self._remote_chunks(planned))  # type: ignore[assignment]
        with reading as coming:
            for reads in planned:
                shards = iter(reads.shards)
                if coming is None:
                    chunks: Iterator[Chunk] = map(reads.stored.files.read, shards, reads.shard_rows)
                else:
                    chunks = (chunk for _, chunk in zip(shards, coming))
                try:
                    take(reads, chunks, coming is None)
                except Damage as damage:
                    taken = len(reads.shards) - len(list(shards))
                    raise self._blame(rows, planned, reads, taken - 1, damage) from None

    def _plan_reads(self, rows: NDArray[np.int64]) -> list[_Reads]:
        planned = []
        for runs, by_layout in self._runs:
            shards, shard_rows = runs.locate(rows)
            if len(by_layout) == 1 and len(rows):
                lists = list(range(len(rows))), shards.tolist(), shard_rows.tolist()
                planned += [_Reads(stored, *lists) for stored in by_layout[0]]
                continue
            layouts = self.source.footer.shard_layouts[shards]
            for layout in set(layouts.tolist()):
                own = np.flatnonzero(layouts == layout)
                lists = own.tolist(), shards[own].tolist(), shard_rows[own].tolist()
                planned += [_Reads(stored, *lists) for stored in by_layout[layout]]
        return planned

    def _remote_chunks(self, planned: list[_Reads]) -> Iterator[Chunk]:
        """Local copies one by one, and from the first that is absent, all the rest with their requests at once."""
        found = [
            (_remote(reads).describe(shard), row)
            for reads in planned
            for shard, row in zip(reads.shards, reads.shard_rows)
        ]
        for done, ((_, read), row) in enumerate(found):
            try:
                chunk = read(row)
            except Absent:
                yield from self.source.remote.read_many([(file, row) for (file, _), row in islice(found, done, None)])
                return
            yield chunk

    def _blame(self, rows: NDArray[np.int64], planned: list[_Reads], reads: _Reads, turn: int, damage: Damage) -> Error:
        """The error for the file that `damage` names, or else for the chunk of `reads` at the index `turn`."""
        footer = self.source.footer
        for other in planned if damage.file else ():
            for number, shard, row in zip(other.numbers, other.shards, other.shard_rows):
                if damage.row in (None, row) and damage.file == file_of(footer, shard, other.stored.features.array):
                    return self.corrupt(rows[number], damage.file, damage)
        file = file_of(footer, reads.shards[turn], reads.stored.features.array)
        return self.corrupt(rows[reads.numbers[turn]], file, damage)

    def corrupt(self, row: int, file: ChunkFile, damage: Damage) -> CorruptError:
        store = self.source.store
        try:
            name = repr(self.source.key(int(row)))
        except Error:
            name = f"number {row}"
        return CorruptError(
            f"Cannot read the sample {name}: {store.where(file.path)} {damage}. Restore that file, or run "
            f"`{show_command('verify', store.url, '--repair')}` and build again. If the cache is a copy, copy it "
            "again."
        )


def _remote(reads: _Reads) -> RemoteFiles:
    assert isinstance(reads.stored.files, RemoteFiles)
    return reads.stored.files


def _local_chunks(planned: list[_Reads]) -> list[tuple[LocalFiles, int, int]]:
    return [(reads.stored.files, shard, row) for reads in planned for shard, row in zip(reads.shards, reads.shard_rows)]
