"""Reading single samples of a cache that may have no manifest yet."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from featcache.errors import CorruptError
from featcache.format.chunks.chunk_file import ChunkFile, Damage, intact, parse_index
from featcache.format.receipt import read_rows
from featcache.format.tags import KEY_HASH
from featcache.job.blocks import Tags
from featcache.ledger.ledger import Ledger
from featcache.ledger.pieces import Pieces
from featcache.ledger.spans import Ints
from featcache.storage import Store
from featcache.units import show_command

if TYPE_CHECKING:
    import pyarrow as pa


class ReceiptRow(NamedTuple):
    receipt: int  # a place in the ledger's receipts
    row: int


def row_at(pieces: Pieces, point: int) -> ReceiptRow | None:
    piece = int(pieces.ends.searchsorted(point, "right"))
    if piece == len(pieces.ends) or pieces.starts[piece] > point:
        return None
    return ReceiptRow(pieces.receipts.item(piece), pieces.rows.item(piece) + point - pieces.starts.item(piece))


class Stored:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger
        self._table = lru_cache(8)(self._read_table)

    def _read_table(self, receipt: int) -> pa.Table:
        found = self._ledger.receipts[receipt]
        return read_rows(self._store, found, found.tags).drop_columns([KEY_HASH])

    def key_and_tags(self, row: ReceiptRow) -> tuple[str, Tags]:
        tags = self._table(row.receipt).slice(row.row, 1).to_pylist()[0]
        return tags.pop("key"), tags

    def keys(self, pieces: Pieces, place: int) -> Iterator[str]:
        """Those of one input's samples that these pieces hold, in order."""
        start, end = self._ledger.line[place : place + 2]
        own = pieces.at(np.arange(pieces.starts.searchsorted(start), pieces.starts.searchsorted(end)))
        for first, last, receipt, row in zip(*(column.tolist() for column in own)):
            yield from self._table(receipt)["key"].slice(row, last - first).to_pylist()

    def sizes(self, producer: int, receipt: int) -> Ints:
        """The stored bytes of each of a receipt's rows. A damaged file adds none, and is reported when it is read."""
        found = self._ledger.receipts[receipt]
        sizes = np.zeros(found.rows, np.int64)
        for array, file in found.files():
            if array.producer == self._ledger.plan.producers[producer].id:
                with suppress(Damage, FileNotFoundError):
                    sizes += self._index(file)[:, 1]
        return sizes

    def _index(self, file: ChunkFile) -> Ints:
        return parse_index(file, self._store.read(file.path, file.index_start, file.size))

    def features(self, producer: int, row: ReceiptRow) -> dict[str, object]:
        sample: dict[str, object] = {}
        for array, file in self._ledger.receipts[row.receipt].files():
            if array.producer != self._ledger.plan.producers[producer].id:
                continue
            try:
                start, length = self._index(file)[row.row]
                chunk = bytearray(self._store.read(file.path, int(start), int(start + length)))
                if not intact(chunk):
                    raise Damage("fails its checksum")
                array.decoder(False)(chunk, sample)
            except (Damage, FileNotFoundError) as error:
                problem = error if isinstance(error, Damage) else "is missing"
                repair = show_command("verify", self._store.url, "--repair")
                raise CorruptError(
                    f"{self._store.where(file.path)} {problem}. Run `{repair}`, "
                    "then build again to recompute what was lost."
                ) from None
        return sample
