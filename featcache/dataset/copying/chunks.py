"""Many samples' chunks as they are stored, each verified: with one read where they lie close together."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.dataset.chain import Ints
from featcache.dataset.copying.pieces import Lot
from featcache.dataset.local.files import LocalFiles, file_of
from featcache.dataset.source import Source
from featcache.format.chunks.chunk_file import CHECKSUM, RESIDUE, Buffer, ChunkFile, Damage, crc32c, parse_index

BLOCK = 4 << 20  # bytes that a thread holds at once
REMOTE_BLOCK = 16 << 20
_MANY = 64  # chunks of one file, from which one read pays
_SPARSEST = 4  # that read may pass over this many rows for each that is wanted
_LONGEST = 16_384  # bytes of a chunk that is checked together with others
_SMALL = 4096  # bytes of a chunk, below which the call for its checksum costs more than the checksum
_kept = threading.local()  # each thread's buffer of zeros for `are_intact`; a new one would cost more than the check


class Chunks(NamedTuple):
    buffers: list[Buffer]  # end to end, the chunks in order. One may hold several.
    lengths: Ints


class ChunkReader:
    """For any number of threads."""

    def __init__(self) -> None:
        self._index = lru_cache(64)(_read_index)
        self._local = cache(lambda source, array: LocalFiles.of_array(source.store, source.footer, array))
        self._file = lru_cache(16_384)(lambda source, shard, array: file_of(source.footer, shard, array))

    def read(self, lots: Sequence[Lot], number: int, count: int) -> Chunks:
        """The chunks of the `count` samples in these lots, from each lot's array of that `number`."""
        buffers: dict[int, Buffer] = {}  # by the place of the first chunk in each
        lengths = np.zeros(count, np.int64)
        for lot in lots:
            is_left = np.ones(len(lot.places), bool)
            for own in _crowded(lot.shards):
                near = lot.at(own)
                if found := self._read_near(near, number):
                    lengths[near.places] = found.lengths
                    buffers.update(zip(near.places[: len(found.buffers)].tolist(), found.buffers))
                    is_left[own] = False
            if is_left.any():
                left = lot.at(is_left)
                chunks = self._read_each(left, number)
                lengths[left.places] = list(map(len, chunks))
                buffers.update(zip(left.places.tolist(), chunks))
        return Chunks([buffers[place] for place in sorted(buffers)], lengths)

    def _read_near(self, lot: Lot, number: int) -> Chunks | None:
        """One shard's chunks in one read. None if they lie far apart, or on any fault, which `_read_each` reports."""
        if np.ptp(lot.shard_rows) > _SPARSEST * len(lot.places):
            return None
        source = lot.reader.source
        file = self._file(source, lot.shards.item(0), lot.arrays[number])
        with suppress(Damage, FileNotFoundError):
            starts, lengths = self._index(source, file).take(lot.shard_rows, axis=0).T.copy()
            first, end = int(starts.min()), int((starts + lengths).max())
            data = memoryview(source.store.read(file.path, first, end))
            if (np.diff(starts) == lengths[:-1]).all() and (np.diff(lot.places) == 1).all():
                return Chunks([data], lengths) if are_intact(data, lengths) else None
            chunks = [data[at : at + length] for at, length in zip((starts - first).tolist(), lengths.tolist())]
            if len(data) == end - first and set(map(crc32c, chunks)) == {RESIDUE}:
                return Chunks(list(chunks), lengths)
        return None

    def _read_each(self, lot: Lot, number: int) -> Sequence[Buffer]:
        source = lot.reader.source
        files = [self._file(source, shard, lot.arrays[number]) for shard in lot.shards.tolist()]
        wanted = list(zip(files, lot.shard_rows.tolist()))
        chunks = []
        try:
            if not source.is_direct:
                return source.remote.read_many(wanted)
            read = self._local(source, lot.arrays[number]).read
            for shard, row in zip(lot.shards.tolist(), lot.shard_rows.tolist()):
                chunks.append(read(shard, row))
            return chunks
        except Damage as damage:
            named = (at for at, (file, row) in enumerate(wanted) if damage.file == file and damage.row in (None, row))
            at = next(named, len(chunks))
            raise lot.reader.corrupt(lot.rows.item(at), files[at], damage) from None


def _crowded(shards: NDArray[np.uint32]) -> list[Ints | slice]:
    """For each shard that occurs often, where it does."""
    if (shards[1:] >= shards[:-1]).all():
        bounds = [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(shards)]
        return [slice(start, end) for start, end in zip(bounds, bounds[1:]) if end - start >= _MANY]
    order = np.argsort(shards, kind="stable")
    return [order[own] for own in _crowded(shards[order])]


def _read_index(source: Source, file: ChunkFile) -> Ints:
    return parse_index(file, source.store.read(file.path, file.index_start, file.size))


@cache
def _checksums_of_zeros() -> NDArray[np.uint32]:
    """Entry n is the checksum of n zero bytes."""
    zeros = memoryview(bytes(_LONGEST))
    return np.array([crc32c(zeros[:count]) for count in range(_LONGEST)], np.uint32)


def are_intact(data: memoryview, lengths: Ints) -> bool:
    """Whether these are sound chunks of those lengths, end to end."""
    ends = np.cumsum(lengths)
    if len(data) != ends[-1] or lengths.min() < CHECKSUM:
        return False
    if len(data) >= _SMALL * len(lengths) or lengths.max() > _LONGEST:
        return all(crc32c(data[end - length : end]) == RESIDUE for end, length in zip(ends.tolist(), lengths.tolist()))
    # The CRC of sound chunks end to end depends only on their lengths. So it must equal that of chunks of zeros.
    if len(getattr(_kept, "zeros", ())) < len(data):
        _kept.zeros = np.zeros(2 * len(data), np.uint8)
    model = _kept.zeros[: len(data)]
    words = np.ndarray(len(model) - CHECKSUM + 1, "<u4", model.data, 0, (1,))  # one begins at each byte
    ends -= CHECKSUM
    words[ends] = _checksums_of_zeros()[lengths - CHECKSUM]
    expected = crc32c(model)
    words[ends] = 0
    return crc32c(data) == expected
