"""Where the samples lie: stretches of a ledger's line, and the rows of shards that hold them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from featcache.ledger.receipts.table import Receipts, as_ids
from featcache.ledger.spans import Ints, Mask, Spans, joined


class Pieces(NamedTuple):
    """Stretches of the line, and the rows of shards that hold them."""

    starts: Ints
    ends: Ints
    receipts: Ints  # places in `Ledger.receipts`
    rows: Ints  # the first of each stretch

    @property
    def spans(self) -> Spans:
        return Spans.of(self.starts, self.ends)

    def at(self, which: Ints | Mask) -> Pieces:
        if which.dtype == bool and which.all():
            return self
        return Pieces(*(column[which] for column in self))

    def plus(self, other: Pieces) -> Pieces:
        return Pieces(*map(np.concatenate, zip(self, other)))

    def within(self, spans: Spans) -> Pieces:
        if spans.covers(self.starts, self.ends):
            return self
        source, starts, ends = spans.clip(self.starts, self.ends)
        return Pieces(starts, ends, self.receipts[source], self.rows[source] + starts - self.starts[source])

    def in_rows(self, rows: Spans, receipts: Receipts) -> Pieces:
        """The parts that lie in some of the rows of all receipts, numbered through."""
        through = receipts.row_bounds[self.receipts] + self.rows
        source, firsts, ends = rows.clip(through, through + self.ends - self.starts)
        own = self.at(source)
        cut = firsts - through[source]
        return Pieces(own.starts + cut, own.starts + cut + ends - firsts, own.receipts, own.rows + cut)


def rows_of(producer: str, rows: Pieces, receipts: Receipts, all_receipts: Receipts) -> Pieces:
    """The rows that hold one producer's arrays, less those that were given up."""
    rows = rows.at(receipts.having(lambda pattern: pattern.has_arrays_of(producer))[rows.receipts])
    voids = [void for void in all_receipts.voids if void[1] == producer]
    if not voids:
        return rows
    shards, is_known = receipts.places_of(as_ids(shard for shard, *_ in voids))
    firsts, ends = np.array([void[2:] for void in voids], np.int64).reshape(-1, 2)[is_known].T
    bounds = receipts.row_bounds
    lost = Spans.of(bounds[shards] + firsts, np.minimum(bounds[shards] + ends, bounds[shards + 1]))
    return rows.in_rows(~lost, receipts)


def one_for_each_sample(pieces: Pieces, served: Pieces) -> Pieces:
    """In the line's order. Where two runs computed a sample, the row that is served stays."""
    return _without_repeats(served.plus(pieces.within(~served.spans)) if len(served.starts) else pieces)


def _without_repeats(pieces: Pieces) -> Pieces:
    """Of two that overlap, the one that starts first is kept whole."""
    pieces = pieces.at(np.argsort(pieces.starts, kind="stable"))
    covered_up_to = joined([[0], np.maximum.accumulate(pieces.ends)])[:-1]
    starts = np.maximum(pieces.starts, covered_up_to)
    return Pieces(starts, pieces.ends, pieces.receipts, pieces.rows + starts - pieces.starts).at(starts < pieces.ends)
