"""One file with the first documents of many receipts. It is only a copy, and says nothing of which receipts exist."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from featcache.errors import CorruptError, StorageError
from featcache.format import document, forms
from featcache.format.chunks.chunk_file import Damage
from featcache.format.layout import SUMMARY
from featcache.ledger.receipts.pattern import Pattern
from featcache.ledger.receipts.table import COLUMNS, ID_TYPE, Ragged, Receipts
from featcache.ledger.spans import offsets
from featcache.storage import Store

WORTH_A_SUMMARY = 32  # receipts; fewer are as quickly read one by one
_LARGE_RECEIPT = 64 << 10  # bytes, from which the cost of a receipt is in its size and not in its request
_MOST_BYTES = 1 << 30  # uncompressed

_FACTS = {"patterns": [str]}
_COLUMNS = {
    "ids": forms.column("uint8", None, 24),
    "patterns": forms.column("int64"),
    **{
        name: {"values": forms.column(dtype, None, *shape), "counts": forms.column("int64")}
        for name, (dtype, shape) in COLUMNS.items()
    },
}


def write_summary(store: Store, receipts: Receipts) -> None:
    """Writes nothing where a summary would save readers little."""
    size = sum(column.values.nbytes for column in receipts.columns.values()) + sum(map(len, receipts.patterns))
    if (~receipts.is_summarized).sum() < WORTH_A_SUMMARY or size > min(_MOST_BYTES, _LARGE_RECEIPT * len(receipts)):
        return
    columns = {
        "ids": receipts.ids.view(np.uint8).reshape(-1, 24),
        "patterns": receipts.pattern_numbers,
        **{name: {"values": column.values, "counts": column.counts} for name, column in receipts.columns.items()},
    }
    with suppress(StorageError):  # if the disk is full or read-only, the writes that matter will say so
        store.write(SUMMARY, document.dump({"patterns": list(receipts.patterns)}, columns))
        receipts.is_summarized[:] = True


def read_summary(store: Store) -> Receipts:
    """Empty if it is missing or damaged."""
    with suppress(FileNotFoundError, CorruptError), document.parsing(SUMMARY, ""):
        facts, stored = document.load(store.read(SUMMARY), _FACTS, _COLUMNS)
        ids = np.ascontiguousarray(stored["ids"]).view(ID_TYPE).reshape(-1)
        patterns = {text: Pattern.load(text) for text in facts["patterns"]}
        columns = {name: Ragged(stored[name]["values"], offsets(stored[name]["counts"])) for name in COLUMNS}
        receipts = Receipts(ids, patterns, stored["patterns"], columns, np.ones(len(ids), bool))
        _check(receipts)
        return receipts
    return Receipts.of([])


def _check(receipts: Receipts) -> None:
    columns = receipts.columns
    widths = np.array([pattern.width for pattern in receipts.pattern_list], np.int64)
    document.check_texts(receipts.names, len(columns["entries"].values))
    if not (
        (receipts.ids[:-1] < receipts.ids[1:]).all()
        and np.array_equal(columns["numbers"].counts, widths[receipts.pattern_numbers])
        and np.array_equal(columns["name_lengths"].bounds, columns["entries"].bounds)
        and all(len(bounds) == len(receipts) + 1 and bounds[-1] == len(values) for values, bounds in columns.values())
    ):
        raise Damage("contradicts itself")
