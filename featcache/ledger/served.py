"""The rows that the current manifest serves. Of two that hold one sample, a ledger keeps the one that is served."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.errors import CorruptError
from featcache.format import layout
from featcache.ledger.receipts.table import ID_TYPE, Ids, Receipts
from featcache.ledger.spans import Ints, Spans, joined
from featcache.storage import Store

if TYPE_CHECKING:
    import pyarrow.parquet as pq

    from featcache.format.manifest import Footer, Runs


class Stretches(NamedTuple):
    """Of the rows of all receipts, numbered through."""

    starts: Ints
    ends: Ints
    rows: Ints  # the first of each in the manifest

    @property
    def spans(self) -> Spans:
        return Spans.of(self.starts, self.ends)


NOTHING = Stretches(joined([]), joined([]), joined([]))


def hex_ids(packed: NDArray[np.uint8]) -> Ids:
    return np.frombuffer(packed.tobytes().hex().encode(), ID_TYPE)


def packed_ids(ids: Ids) -> NDArray[np.uint8]:
    return np.frombuffer(bytes.fromhex(ids.tobytes().decode()), np.uint8).reshape(-1, 12)


def _stretches(ids: Ids, runs: Runs, receipts: Receipts) -> Stretches:
    numbers, is_known = receipts.places_of(ids[runs.shards])
    starts = receipts.row_bounds[numbers] + runs.offsets[is_known]
    ends = np.minimum(starts + np.diff(runs.starts)[is_known], receipts.row_bounds[numbers + 1])
    return Stretches(starts, ends, runs.starts[:-1][is_known])


@dataclass(frozen=True, eq=False)
class Served:
    footer: Footer
    metadata: pq.FileMetaData

    @cached_property
    def shards(self) -> Ids:
        return hex_ids(self.footer.shard_ids)

    @property
    def receipt_ids(self) -> Ids:
        """Those of its shards and of its tags."""
        retagged = self.footer.tag_rows
        return np.union1d(self.shards, hex_ids(retagged.receipt_ids)) if retagged else self.shards

    def rows_of(self, producer: str, receipts: Receipts) -> Stretches:
        runs = next((runs for runs in self.footer.runs if producer in runs.producers), None)
        return _stretches(self.shards, runs, receipts) if runs else NOTHING

    def replaced_tags(self, receipts: Receipts) -> Stretches:
        """The rows that its keys and tags are from, if those are not all its shards' own."""
        retagged = self.footer.tag_rows
        return _stretches(hex_ids(retagged.receipt_ids), retagged.runs, receipts) if retagged else NOTHING

    def tag_rows(self, receipts: Receipts) -> Stretches:
        """The rows that its keys and tags are known to be from."""
        if self.footer.runs and self.footer.digest == self.footer.digest_with(()):
            return _stretches(self.shards, self.footer.runs[0], receipts)
        return self.replaced_tags(receipts)


def read_served(store: Store) -> Served | None:
    """None if there is no sound manifest. Read it before the receipts, so that they cover it."""
    with suppress(FileNotFoundError, CorruptError):
        store.stat(layout.MANIFEST)
        from featcache.format.manifest import read_footer  # pyarrow is slow to import, and workers need none of it

        return Served(*read_footer(store, layout.MANIFEST))
    return None


def digest_of(served: Served | None) -> str | None:
    return served.footer.digest if served else None
