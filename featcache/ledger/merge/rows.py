"""A ledger's samples as a manifest's rows, written a row group at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featcache.causes import file_of
from featcache.errors import BuildError
from featcache.format import layout, manifest
from featcache.format.chunks.chunk_file import Damage
from featcache.format.encoding import kernels
from featcache.format.manifest import ROW_GROUP, Footer
from featcache.format.many_files import map_files
from featcache.format.receipt import read_rows
from featcache.format.tags import KEY_HASH, arrow_numbers, arrow_type, numpy_numbers
from featcache.ledger.ledger import Ledger
from featcache.ledger.served import NOTHING
from featcache.ledger.spans import Ints, Spans, distinct, groups_of, joined, offsets, unrolled
from featcache.storage import Store
from featcache.units import show_text

_HASHES = 1 << 18  # that are read at once, in the search for a repeated key
_SERVED_GROUPS = 3  # that one new group may draw on; more would make reordered inputs cost the square


def write_rows(store: Store, ledger: Ledger, footer: Footer, file: str, scratch: str) -> None:
    """Write a ledger's manifest to a local file."""
    with open(os.path.join(scratch, "hashes"), "w+b") as hashes:
        manifest.write_manifest(file, footer, _groups(store, ledger, footer, hashes))
        repeated = _repeated(hashes, footer.rows)
    if len(repeated):
        _refuse_repeats(file, repeated)


class _ServedRows:
    """The keys and tags that the current manifest has already, which spares reading a receipt for each shard."""

    def __init__(self, store: Store, ledger: Ledger, tags: dict[str, str]) -> None:
        self._store = store
        self._served = served = ledger.served
        self._tags = tags
        self._loaded: dict[int, pa.Table] = {}
        stretches = NOTHING
        if served and all(served.footer.tags.get(name, kind) == kind for name, kind in tags.items()):
            stretches = served.tag_rows(ledger.receipts)
        self._starts, self._ends, self._rows = (column[np.argsort(stretches.starts)] for column in stretches)

    def take(self, through: Ints) -> Iterator[tuple[Ints, pa.Table]]:
        """Some of these rows of the receipts, each time with their places among them."""
        own = self._starts.searchsorted(through, "right") - 1
        places = np.flatnonzero((own >= 0) & (through < joined([self._ends, [0]])[own]))
        rows = self._rows[own[places]] + through[places] - self._starts[own[places]]
        groups = sorted(groups_of(rows // ROW_GROUP), key=lambda group: -len(group[1]))[:_SERVED_GROUPS]
        self._loaded = {number: self._loaded[number] for number, _ in groups if number in self._loaded}
        for number, some in groups:
            try:
                if number not in self._loaded:
                    self._loaded[number] = self._read(number)
            except Damage:  # the receipts have it all
                continue
            yield places[some], kernels.take(self._loaded[number], arrow_numbers(rows[some] % ROW_GROUP))

    def _read(self, group: int) -> pa.Table:
        assert self._served
        footer = self._served.footer
        read = partial(self._store.read, layout.manifest_path(footer.digest))
        names = ["key", KEY_HASH, *(name for name in self._tags if name in footer.tags)]
        table = manifest.read_group(read, self._served.metadata, group, names)
        columns = dict(zip(table.column_names, table.columns))
        lacking = {name: pa.nulls(len(table), arrow_type(kind)) for name, kind in self._tags.items()}
        return pa.table({"key": columns["key"], KEY_HASH: columns[KEY_HASH]} | lacking | columns)


def _groups(store: Store, ledger: Ledger, footer: Footer, hashes: IO[bytes]) -> Iterator[pa.Table]:
    """A receipt's rows are in memory from the first group that needs them to the last."""
    receipts = ledger.receipts
    pieces = ledger.tag_pieces.within(ledger.built)
    rows = offsets(pieces.ends - pieces.starts)
    inputs = ledger.line.searchsorted(pieces.starts, "right") - 1
    last_use = np.zeros(len(receipts), np.int64)
    last_use[pieces.receipts] = rows[1:]
    columns = manifest.arrow_schema(footer.tags)
    served = _ServedRows(store, ledger, footer.tags)
    loaded: dict[int, pa.Table] = {}
    for start in range(0, footer.rows, ROW_GROUP):
        end = start + ROW_GROUP
        near = slice(rows.searchsorted(start, "right") - 1, min(rows.searchsorted(end), len(rows) - 1))
        _, firsts, ends = Spans.between(start, end).clip(rows[:-1][near], rows[1:][near])
        owners = np.repeat(pieces.receipts[near], ends - firsts)
        at = unrolled(pieces.rows[near] + firsts - rows[:-1][near], ends - firsts)

        parts = list(served.take(receipts.row_bounds[owners] + at))
        is_left = np.ones(len(at), bool)
        is_left[joined([places for places, _ in parts])] = False
        left = np.flatnonzero(is_left)
        needed = {number: left[own] for number, own in groups_of(owners[left])}
        new = [number for number in needed if number not in loaded]
        loaded.update(zip(new, map_files(store, lambda n: read_rows(store, receipts[n], footer.tags), new)))
        parts += [(own, kernels.take(loaded[number], arrow_numbers(at[own]))) for number, own in needed.items()]

        order = np.argsort(joined([places for places, _ in parts]), kind="stable").astype(np.int64)
        table = kernels.take(pa.concat_tables(part for _, part in parts), arrow_numbers(order))
        names = kernels.take(ledger.plan.names, arrow_numbers(np.repeat(inputs[near], ends - firsts)))
        hashes.write(numpy_numbers(table[KEY_HASH], np.uint64).data)
        named = dict(zip(table.column_names, table.columns), input=kernels.cast(names, pa.string()))
        yield pa.Table.from_arrays([named[name] for name in columns.names], schema=columns)
        loaded = {number: kept for number, kept in loaded.items() if last_use[number] > end}


def _repeated(file: IO[bytes], count: int) -> Ints:
    """The rows of some of the hashes that occur twice. Each pass sorts the hashes of one remainder."""

    def blocks() -> Iterator[Ints]:
        file.seek(0)
        while block := file.read(8 * _HASHES):
            yield np.frombuffer(block, np.int64)

    passes = min(32, 1 << (count // (2 * _HASHES)).bit_length())
    found = []
    for remainder in range(passes):
        part = joined([block[block & (passes - 1) == remainder] for block in blocks()])
        part.sort()
        found.append(distinct(part[1:][part[1:] == part[:-1]])[:4])
    twice = joined(found)[:4]  # so few that a block's first 64 rows with these hashes must have one of them twice
    if not len(twice):
        return twice
    return joined([np.flatnonzero(np.isin(block, twice))[:64] + n * _HASHES for n, block in enumerate(blocks())])


def _origin(name: str, called: str = "") -> str:
    """A block of rows has the name of its first row, which need not be the one that is meant."""
    file = file_of(name)
    return show_text(f"{file} (row {name.rpartition('/')[2]} or a later one)" if file else called + name)


def _refuse_repeats(file: str, rows: Ints) -> None:
    """Raises if two of these rows have the same key, and not only the same hash."""
    seen: dict[str, str] = {}
    with pq.ParquetFile(file) as written:
        for group in np.unique(rows // ROW_GROUP).tolist():
            table = written.reader.read_row_group(group, column_indices=[0, 1])
            for row in table.take(arrow_numbers(rows[rows // ROW_GROUP == group] % ROW_GROUP)).to_pylist():
                if row["key"] in seen:
                    raise BuildError(
                        f"Two samples have the key {row['key']!r}: one from {_origin(seen[row['key']], 'the input ')} "
                        f"and one from {_origin(row['input'])}. A key must be unique in the cache: put the input's "
                        "name in it, or leave one of the inputs out and pass --prune. With fc.rows, an input is a "
                        "block of rows: take the keys from another column, or remove the repeated rows."
                    )
                seen[row["key"]] = row["input"]
