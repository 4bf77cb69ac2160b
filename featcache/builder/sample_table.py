"""The table of all inputs' samples, and what a job's `select` chooses of it."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.causes import users_code
from featcache.errors import UsageError
from featcache.format import document
from featcache.format.plan import UNLISTED, Selection
from featcache.format.tags import arrow_numbers, arrow_tags, common_type, numpy_numbers, tag_names
from featcache.job.api import Job
from featcache.ledger.spans import Ints, Mask, joined
from featcache.worker.protocol import Listings, Returned, TablePart


class SampleTable:
    """Gathers what the workers list, in any order."""

    def __init__(self, names: document.Texts) -> None:
        self._names = document.arrow_texts(names)
        self._parts: list[TablePart] = []
        self.digests = np.full(len(self._names), UNLISTED, np.int64)

    def add(self, listings: Returned) -> None:
        assert isinstance(listings, Listings)
        digests = listings.digests
        if not (self.digests[list(digests)] != UNLISTED).any():  # a worker may die between sending and confirming
            self._parts += listings.parts
            self.digests[list(digests)] = list(digests.values())

    def table(self) -> tuple[pa.Table, Ints, Ints]:
        """The samples in the cache's order, with each one's input and position."""
        parts, self._parts = self._parts, []
        places, positions = joined([part.places for part in parts]), joined([part.positions for part in parts])
        order = np.lexsort((positions, places))
        order = order[self.digests[places[order]] != UNLISTED]
        rows = arrow_numbers(order.astype(np.int64))
        columns = {
            "key": document.arrow_texts(*(part.keys for part in parts)).take(rows),
            "input": self._names.take(arrow_numbers(places[order])),
        }
        for name in tag_names(part.tag_types for part in parts):  # one at a time, which halves the peak
            columns[name] = _tag_column(name, parts).take(rows)
        return pa.table({name: _narrow(column) for name, column in columns.items()}), places[order], positions[order]

    def select(self, job: Job | None) -> tuple[Selection, pa.Table]:
        """What the job chooses, and those samples' rows. Without a job it is all of them."""
        table, places, positions = self.table()
        mask = _mask(job, table) if job and len(table) else np.ones(len(table), bool)
        counts = np.bincount(places[mask], minlength=len(self.digests)).astype(np.int64)
        return Selection(counts, positions[mask].astype(np.uint32), self.digests), table.filter(arrow_numbers(mask))


def _tag_column(name: str, parts: list[TablePart]) -> pa.ChunkedArray:
    def read(place: int, kind: str | None = None) -> pa.Array:
        part = parts[place]
        return arrow_tags(part.tags, len(part.places), {name: kind or part.tag_types[name]})[name]

    kind = common_type(name, [part.tag_types.get(name) for part in parts], read)
    column = pa.chunked_array([read(place, kind) for place in range(len(parts))])
    return column.cast(pa.large_string()) if kind == "str" else column


def _narrow(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.string()) if column.type == pa.large_string() and column.nbytes < 1 << 31 else column


def _mask(job: Job, table: pa.Table) -> Mask:
    with users_code("The job's select failed."):
        mask = job.select(table)
        if isinstance(mask, pc.Expression):
            numbered = table.append_column("__row", arrow_numbers(np.arange(len(table), dtype=np.int64)))
            return np.isin(np.arange(len(table)), numpy_numbers(numbered.filter(mask)["__row"], np.int64))
    if isinstance(mask, (pa.Array, pa.ChunkedArray)) and mask.type == pa.bool_():
        mask = numpy_numbers(pc.and_kleene(mask, mask.is_valid()).cast("uint8"), np.bool_)
    chosen: Mask = np.asarray(mask)
    if chosen.dtype != bool or chosen.shape != (len(table),):
        raise UsageError(
            f"The job's select must return one bool for each of the table's {len(table):,} rows; "
            f"it returned {chosen.dtype} of shape {chosen.shape}."
        )
    return chosen
