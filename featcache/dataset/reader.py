"""From a row of the manifest to a sample: find its chunks, read them, decode them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from numpy.typing import NDArray

from featcache.dataset.local_chunks import LocalFile
from featcache.dataset.source import Source
from featcache.errors import CorruptError, Error, UsageError
from featcache.format.chunk_file import CHECKSUM, ChunkFile, Damage
from featcache.format.codec import decompress
from featcache.format.shard import Array
from featcache.units import show_some

Sample = dict[str, Any]
_MAX_SHARDS = 16_384  # whose descriptions are kept as Python objects


class _Stored(NamedTuple):
    """One array of one shard, ready to read."""

    read: Callable[[int], Any]  # from a local disk
    decode: Callable[[Any, Sample], None]
    array: Array
    file: ChunkFile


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
        stored = self[shard] = [
            _Stored(LocalFile(self._source.store, file).read, self._decoders[array], array, file)
            for array, file in self._source.footer.files(shard)
            if array in self._decoders
        ]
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
        self._direct = source.is_direct
        self._trim = features is not None or len(footer.runs) > 1
        wanted = {footer.features[name] for name in self.features}
        self._tables = [
            (runs.starts.data, runs.shards.data, runs.offsets.data, _Shards(source, producers, self.features, tensors))
            for runs in footer.runs
            if (producers := wanted.intersection(runs.producers))
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, self._arguments

    def read(self, row: int) -> Sample:
        if not self._direct:
            return self.read_many([row])[0]
        sample: Sample = {}
        for starts, numbers, offsets, shards in self._tables:
            run = bisect_right(starts, row) - 1
            at = offsets[run] + row - starts[run]
            for read, decode, _, file in shards[numbers[run]]:
                try:
                    decode(read(at), sample)
                except Damage as damage:
                    raise self._corrupt(row, file, damage) from None
        return {name: sample[name] for name in self.features if name in sample} if self._trim else sample

    def read_many(self, rows: Sequence[int]) -> list[Sample]:
        if self._direct:
            return [self.read(row) for row in rows]
        samples = self.read_into(rows, {}, range(len(rows)))
        return [{name: sample[name] for name in self.features if name in sample} for sample in samples]

    def read_into(self, rows: Sequence[int], stacks: dict[str, NDArray[Any]], places: Sequence[int]) -> list[Sample]:
        """Read a batch. A feature in `stacks` that has a typed array goes straight to its place there, as `...`."""
        wanted = [
            (number, stored, at)
            for starts, numbers, offsets, shards in self._tables
            for number, row in enumerate(rows)
            for run in (bisect_right(starts, row) - 1,)
            for at in (offsets[run] + row - starts[run],)
            for stored in shards[numbers[run]]
        ]
        try:
            chunks = None if self._direct else iter(self.source.remote.read_many([(s.file, at) for _, s, at in wanted]))
        except Damage as damage:
            number, stored, _ = next(w for w in wanted if w[1].file == damage.file and damage.row in (None, w[2]))
            raise self._corrupt(rows[number], stored.file, damage) from None
        samples: list[Sample] = [{} for _ in rows]
        flat = {
            name: (stack.data.cast("B"), stack.nbytes // len(stack)) for name, stack in stacks.items() if stack.size
        }
        for number, (read, decode, array, file), at in wanted:
            try:
                chunk: Any = next(chunks) if chunks else read(at)
                if array.feature not in flat or array.kind == "record":
                    decode(chunk, samples[number])
                    continue
                (memory, size), place = flat[array.feature], places[number]
                if array.codec.name != "none":
                    decompress(chunk, size, stacks[array.feature][place : place + 1])
                elif len(chunk) == size + CHECKSUM:
                    memory[place * size : (place + 1) * size] = memoryview(chunk)[:size]
                else:
                    raise Damage("holds a chunk of the wrong size")
                samples[number][array.feature] = ...
            except Damage as damage:
                raise self._corrupt(rows[number], file, damage) from None
        return samples

    def _corrupt(self, row: int, file: ChunkFile, damage: Damage) -> CorruptError:
        store = self.source.store
        try:
            name = repr(self.source.key(row))
        except Error:
            name = f"number {row}"
        return CorruptError(
            f"Cannot read the sample {name}: {store.where(file.path)} {damage}. Restore that file, or run "
            f"`featcache verify {store.url} --repair` and build again to recompute what was lost."
        )
