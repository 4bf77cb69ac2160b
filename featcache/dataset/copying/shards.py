"""One piece as shards: its chunks as they are where that is possible, and else its values encoded again."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from featcache.dataset import rows as view_rows
from featcache.dataset.copying.chunks import BLOCK, REMOTE_BLOCK, ChunkReader
from featcache.dataset.copying.pieces import Lot, Piece, cut, lots_of
from featcache.format import layout
from featcache.format.chunks import record
from featcache.format.chunks.chunk_file import CHECKSUM, Buffer, make_index
from featcache.format.chunks.codec import decompress
from featcache.format.chunks.values import DTYPES, leaves
from featcache.format.copy_note import CopiedShard, CopyNote, shard_name
from featcache.format.shard import GROUP, Array
from featcache.format.shard_writer import Features, LayoutHints, ShardWriter
from featcache.storage import Store
from featcache.storage.local import writing

_MOST_RUNS = 128  # of a piece. Each is an entry in the footer, which every `open` reads.


def write_piece(store: Store, piece: Piece, chunks: ChunkReader, scratch: str) -> CopyNote:
    count = len(piece.rows)
    lots = lots_of(piece.bundle.chain, view_rows.as_array(piece.rows))
    writer = _PieceWriter(store, piece, chunks, scratch)
    alike: dict[tuple[Array, ...], list[Lot]] = {}
    for lot in lots:
        alike.setdefault(tuple(array._replace(producer=piece.bundle.producer) for array in lot.arrays), []).append(lot)
    numbers = np.full(count, -1)  # of each sample's shard, if like chunks are to share one
    for number, own in enumerate(alike.values()):
        for lot in own:
            numbers[lot.places] = number
    if numbers.min() < 0 or np.count_nonzero(np.diff(numbers)) > _MOST_RUNS or any(map(_holds_more, lots)):
        shards = writer.encode(lots, count)
        return CopyNote.of(shards, np.repeat(np.arange(len(shards)), [shard.rows for shard in shards]))
    shards = []
    for number, (arrays, own) in enumerate(alike.items()):
        shard_rows = np.cumsum(numbers == number) - 1
        shards.append(writer.move(number, arrays, [lot._replace(places=shard_rows[lot.places]) for lot in own]))
    return CopyNote.of(shards, numbers)


def _holds_more(lot: Lot) -> bool:
    """Whether its chunks pack features that are not wanted."""
    packed = {array.producer for array in lot.arrays if array.feature is None}
    features = lot.reader.source.footer.features
    return any(producer in packed and name not in lot.reader.features for name, producer in features.items())


@contextmanager
def staging(store: Store, shard: str, scratch: str) -> Iterator[str]:
    """A folder to fill, which then becomes that shard."""
    path = f"{layout.SHARDS}/{shard}"
    staged = store.stage(path, scratch)
    try:
        with writing(staged):
            yield staged
        # Nothing here was costly to make, and the next copy replaces a file that a crash has cut off.
        store.publish(staged, path, durable=False)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def describe(folder: str, arrays: Sequence[Array], rows: int) -> None:
    """Write all of a shard but its chunks."""
    Path(folder, "zarr.json").write_bytes(GROUP)
    for array in arrays:
        Path(folder, array.name).mkdir()
        Path(folder, array.name, "zarr.json").write_bytes(array.metadata(rows))


class _PieceWriter:
    def __init__(self, store: Store, piece: Piece, chunks: ChunkReader, scratch: str) -> None:
        self._store = store
        self._piece = piece
        self._chunks = chunks
        self._scratch = scratch

    def _staging(self, number: int) -> AbstractContextManager[str]:
        return staging(self._store, shard_name(self._piece.name, number), self._scratch)

    def move(self, number: int, arrays: tuple[Array, ...], lots: list[Lot]) -> CopiedShard:
        """A shard of these lots' chunks."""
        count = sum(len(lot.places) for lot in lots)
        blocks = list(_blocks(lots, count))
        sizes = []
        with self._staging(number) as folder:
            describe(folder, arrays, count)
            for place, array in enumerate(arrays):
                with open(os.path.join(folder, array.file_name), "wb", buffering=1 << 18) as file:
                    lengths = []
                    for own, rows in blocks:
                        chunks = self._chunks.read(own, place, rows)
                        file.writelines(chunks.buffers)  # type: ignore[arg-type, unused-ignore]
                        lengths.append(chunks.lengths)
                    file.write(make_index(np.concatenate(lengths)))
                    sizes.append(file.tell())
        return CopiedShard(shard_name(self._piece.name, number), count, list(arrays), sizes)

    def encode(self, lots: list[Lot], count: int) -> list[CopiedShard]:
        """Shards of the samples in order, as a build would write them."""
        arrays = [array for lot in lots for array in lot.arrays]
        codec = next((name for name in ("zstd", "lz4") if any(each.codec.name == name for each in arrays)), "none")
        hints = LayoutHints(self._piece.bundle.producer, None)
        samples = (sample for own, rows in _blocks(lots, count) for sample in self._decode(own, rows))
        shards: list[CopiedShard] = []
        sample = next(samples, None)
        while sample is not None:
            with self._staging(len(shards)) as folder:
                writer = ShardWriter(folder, [hints], codec)
                rows = 0
                while sample is not None and writer.fits([sample]):
                    writer.add([sample])
                    rows += 1
                    sample = next(samples, None)
                written = writer.close()
            name = shard_name(self._piece.name, len(shards))
            shards.append(CopiedShard(name, rows, [each.array for each in written], [each.size for each in written]))
        return shards

    def _decode(self, lots: list[Lot], count: int) -> list[Features]:
        samples: list[Features] = [{} for _ in range(count)]
        for lot in lots:
            alone = lot._replace(places=np.arange(len(lot.places)))
            for number, array in enumerate(lot.arrays):
                buffers, lengths = self._chunks.read([alone], number, len(lot.places))
                data = memoryview(b"".join(buffers))  # type: ignore[arg-type, unused-ignore]
                ends = np.cumsum(lengths).tolist()
                for place, start, end in zip(lot.places.tolist(), [0, *ends], ends):
                    samples[place].update(_features_in(array, data[start:end]))
        wanted = self._piece.bundle.chain.features
        return [{name: sample[name] for name in wanted if name in sample} for sample in samples]


def _blocks(lots: list[Lot], count: int) -> Iterator[tuple[list[Lot], int]]:
    """Consecutive samples, few enough to hold: their lots, with places counted from the first, and their number."""
    is_direct = all(lot.reader.source.is_direct for lot in lots)
    for start, stop in cut(lots, count, BLOCK if is_direct else REMOTE_BLOCK):
        within = [lot.at(slice(*lot.places.searchsorted([start, stop]))) for lot in lots]
        yield [lot._replace(places=lot.places - start) for lot in within if len(lot.places)], stop - start


def _features_in(array: Array, chunk: memoryview) -> Features:
    """A chunk's values in their stored types, which a reader would not give for bfloat16."""
    content: Buffer = chunk[:-CHECKSUM] if array.codec.name == "none" else decompress(chunk, array.chunk_limit)
    if array.kind != "record":
        value = np.frombuffer(content, DTYPES[array.dtype]).reshape(array.shape)
        return {array.feature or "": ((array.kind, array.dtype, len(array.shape)), [value])}
    (_, names, structures), arrays = record.unpack(content)
    rest = iter(arrays)
    return {name: (own, [next(rest) for _ in leaves(own)]) for name, own in zip(names, structures)}
