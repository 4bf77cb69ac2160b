"""A whole cache that is compact already: its shards and its manifest move as they are, and keep their names."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from featcache.dataset.copying.chunks import REMOTE_BLOCK, are_intact
from featcache.dataset.copying.shards import describe, staging
from featcache.dataset.dataset import Dataset
from featcache.dataset.reader import Reader
from featcache.format import document, layout, manifest
from featcache.format.chunks.chunk_file import ChunkFile, Damage, intact, parse_index
from featcache.format.copy_note import PIECE_DIGITS, CopiedShard, CopyNote
from featcache.format.manifest import Footer
from featcache.storage import Store

# Shards that are smaller on average, by both measures, are worth merging.
_ENOUGH_ROWS = 4096
_ENOUGH_BYTES = 16 << 20
_LOCAL_BLOCK = 512 << 10  # bytes that stay in the processor's cache from their reading to their writing


def whole_reader(view: Dataset) -> Reader | None:
    """The view's reader, if the view is all of one cache whose shards are large and hold no unused rows."""
    (reader, _, labels), *others = view._chain.segments
    if others or labels or not view._is_whole or not isinstance(reader, Reader):
        return None
    footer = reader.source.footer
    shards = len(footer.shard_ids)
    if not shards or reader.features != list(footer.features):
        return None
    for runs in footer.runs:
        served = np.bincount(runs.shards, np.diff(runs.starts), shards)
        if ((served > 0) & (served < footer.shard_rows)).any():
            return None
    is_large = footer.shard_rows.mean() >= _ENOUGH_ROWS or footer.shard_sizes.sum() / shards >= _ENOUGH_BYTES
    return reader if is_large else None


class WholeCopier:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._source = reader.source
        self._block = _LOCAL_BLOCK if self._source.store.is_local else REMOTE_BLOCK
        footer = self._source.footer
        self.name = document.digest(footer.digest)
        self._shards: dict[str, list[int]] = defaultdict(list)  # several only where the source is a copy
        for number, shard in enumerate(footer.shard_ids):
            self._shards[shard.tobytes().hex()[:PIECE_DIGITS]].append(number)
        self.pieces = {piece: int(footer.shard_rows[own].sum()) for piece, own in self._shards.items()}

    def write_piece(self, piece: str, store: Store, scratch: str) -> CopyNote:
        footer = self._source.footer
        copied = []
        for shard in self._shards[piece]:
            name = footer.shard_ids[shard].tobytes().hex()
            rows = footer.shard_rows.item(shard)
            files = footer.files(shard)
            arrays = [array for array, _ in files]
            with staging(store, name, scratch) as folder:
                describe(folder, arrays, rows)
                for array, file in files:
                    with open(os.path.join(folder, array.file_name), "wb") as out:
                        try:
                            out.writelines(self._verified(file))
                        except Damage as damage:
                            row = self._row_of(shard, array.producer, damage.row or 0)
                            raise self._reader.corrupt(row, file, damage) from None
            copied.append(CopiedShard(name, rows, arrays, [file.size for _, file in files]))
        return CopyNote(copied, np.zeros((3, 0), np.uint32))

    def _verified(self, file: ChunkFile) -> Iterator[bytes]:
        """A file's bytes, a block of chunks at a time."""
        store = self._source.store
        try:
            index = store.read(file.path, file.index_start, file.size)
            starts, lengths = parse_index(file, index).T
            bounds = np.append(0, np.cumsum(lengths))
            if (starts != bounds[:-1]).any() or bounds[-1] != file.index_start:
                raise Damage("has a damaged chunk index")
            cuts = np.unique(bounds.searchsorted([*range(0, file.index_start, self._block), file.index_start])).tolist()
            for first, end in zip(cuts, cuts[1:]):
                data = store.read(file.path, bounds.item(first), bounds.item(end))
                if not are_intact(memoryview(data), lengths[first:end]):
                    own = (bounds[first : end + 1] - bounds[first]).tolist()
                    bad = next(at for at in range(end - first) if not intact(data[own[at] : own[at + 1]]))
                    raise Damage("fails its checksum", file, first + bad)
                yield data
        except FileNotFoundError:
            raise Damage("is missing") from None
        yield index

    def _row_of(self, shard: int, producer: str, shard_row: int) -> int:
        runs = next(runs for runs in self._source.footer.runs if producer in runs.producers)
        own = np.flatnonzero((runs.shards == shard) & (runs.offsets <= shard_row))
        run = own[runs.offsets[own].argmax()]
        return int(runs.starts[run] + shard_row - runs.offsets[run])

    def footer(self, notes: dict[str, CopyNote]) -> Footer:
        return self._source.footer

    def write_manifest(self, file: str, footer: Footer) -> None:
        store, path = self._source.store, layout.manifest_path(footer.digest)
        with manifest.parsing(store, path):
            try:
                with open(file, "wb") as out:
                    size = store.stat(path).size
                    out.writelines(
                        store.read(path, at, min(at + self._block, size)) for at in range(0, size, self._block)
                    )
            except FileNotFoundError:
                raise Damage("is missing") from None
            manifest.check_file(file)
