"""A ledger's samples as a manifest, written a row group at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from featcache.errors import BuildError
from featcache.format import manifest, schema
from featcache.format.manifest import ROW_GROUP, Footer, Runs
from featcache.format.receipt import read_rows
from featcache.format.schema import Schema
from featcache.format.shard import Array
from featcache.format.tags import KEY_HASH, arrow_numbers, common_type, numpy_numbers, tag_names
from featcache.ledger.ledger import Ledger, Pieces
from featcache.ledger.spans import Ints, Spans, groups_of, joined, offsets, unrolled
from featcache.storage import Store
from featcache.units import show_text

_HASHES = 1 << 18  # that are read at once, in the search for a repeated key


class Merge:
    def __init__(self, store: Store, ledger: Ledger, unfinished: int) -> None:
        self._store, self._ledger = store, ledger
        by_producer = [pieces.within(ledger.built) for pieces in ledger.pieces]
        self._pieces = ledger.tag_pieces.within(ledger.built)
        self._rows = offsets(self._pieces.ends - self._pieces.starts)
        self._places = ledger.line.searchsorted(self._pieces.starts, "right") - 1
        self.footer = self._footer(by_producer, unfinished)
        retagged = [ledger.receipts[n].id for n in self._tag_receipts() if ledger.receipts[n].has_only_tags]
        self.footer_bytes = self.footer.dump(retagged)

    def _tag_receipts(self) -> list[int]:
        """In the order of their first samples."""
        firsts = np.sort(np.unique(self._pieces.receipts, return_index=True)[1])
        return list(self._pieces.receipts[firsts].tolist())

    def _footer(self, by_producer: list[Pieces], unfinished: int) -> Footer:
        ledger, ids = self._ledger, [producer.id for producer in self._ledger.plan.producers]
        every = joined([pieces.receipts for pieces in by_producer])
        used = every[np.sort(np.unique(every, return_index=True)[1])]  # in the order of their first samples
        numbers = np.zeros(len(ledger.receipts), np.uint32)
        numbers[used] = np.arange(len(used))
        serves = [set(np.unique(pieces.receipts).tolist()) for pieces in by_producer]
        layouts: dict[tuple[Array, ...], int] = {}
        schemas: dict[str, Schema] = {producer: {} for producer in ids}
        table = []
        for number in used.tolist():
            receipt, wanted = ledger.receipts[number], {name for name, own in zip(ids, serves) if number in own}
            arrays = [written for written in receipt.arrays if written.array.producer in wanted]
            layout = layouts.setdefault(tuple(written.array for written in arrays), len(layouts))
            table.append([receipt.rows, layout, *(written.size for written in arrays)])
            for written in arrays:
                schema.merge(schemas[written.array.producer], written.schema.items())
        width = max(map(len, table), default=2)
        shard_ids = np.frombuffer(bytes.fromhex("".join(ledger.receipts[number].id for number in used)), np.uint8)
        return Footer(
            rows=int(self._rows[-1]),
            features={path[0]: producer for producer, leaves in schemas.items() for path in leaves},
            schema={path: leaf for leaves in schemas.values() for path, leaf in leaves.items()},
            tags=self._tag_types(self._tag_receipts()),
            unfinished=unfinished,
            layouts=[list(layout) for layout in layouts],
            shard_ids=shard_ids.reshape(-1, 12),
            shard_table=np.array([row + [0] * (width - len(row)) for row in table], np.int64).reshape(-1, width),
            runs=_runs(ids, by_producer, numbers),
        )

    def _tag_types(self, numbers: list[int]) -> dict[str, str]:
        """The type of each tag of these receipts."""
        receipts = [self._ledger.receipts[number] for number in numbers]

        def served(name: str, place: int) -> pa.ChunkedArray:
            own = self._pieces.at(self._pieces.receipts == numbers[place])
            column = read_rows(self._store, receipts[place], {name: receipts[place].tags[name]})[name]
            return column.take(arrow_numbers(unrolled(own.rows, own.ends - own.starts)))

        return {
            name: common_type(name, [receipt.tags.get(name) for receipt in receipts], partial(served, name))
            for name in tag_names(receipt.tags for receipt in receipts)
        }

    def write(self, file: str, scratch: str) -> None:
        with open(os.path.join(scratch, "hashes"), "w+b") as hashes:
            manifest.write_manifest(file, self.footer_bytes, self.footer.tags, self._groups(hashes))
            repeated = _repeated(hashes, self.footer.rows)
        if len(repeated):
            _refuse_repeats(file, repeated)

    def _groups(self, hashes: IO[bytes]) -> Iterator[pa.Table]:
        """A receipt's rows are in memory from the first group that needs them to the last."""
        pieces, rows, ledger = self._pieces, self._rows, self._ledger
        last_use = np.zeros(len(ledger.receipts), np.int64)
        last_use[pieces.receipts] = rows[1:]
        columns = manifest.arrow_schema(self.footer.tags)
        loaded: dict[int, pa.Table] = {}
        with ThreadPoolExecutor(2 if self._store.is_local else 16) as threads:
            for start in range(0, self.footer.rows, ROW_GROUP):
                end = start + ROW_GROUP
                near = slice(rows.searchsorted(start, "right") - 1, min(rows.searchsorted(end), len(rows) - 1))
                _, firsts, ends = Spans(np.array([start]), np.array([end])).clip(rows[:-1][near], rows[1:][near])
                owners = np.repeat(pieces.receipts[near], ends - firsts)
                at = unrolled(pieces.rows[near] + firsts - rows[:-1][near], ends - firsts)
                needed = dict(groups_of(owners))
                new = [number for number in needed if number not in loaded]
                tables = threads.map(lambda n: read_rows(self._store, ledger.receipts[n], self.footer.tags), new)
                loaded.update(zip(new, tables))
                table = pa.concat_tables(loaded[n].take(arrow_numbers(at[own])) for n, own in needed.items())
                order = joined(list(needed.values()))
                table = table.take(arrow_numbers(np.argsort(order, kind="stable").astype(np.int64)))
                names = ledger.plan.names.take(arrow_numbers(np.repeat(self._places[near], ends - firsts)))
                hashes.write(numpy_numbers(table[KEY_HASH], np.uint64).data)
                named = dict(zip(table.column_names, table.columns), input=names.cast(pa.string()))
                yield pa.Table.from_arrays([named[name] for name in columns.names], schema=columns)
                loaded = {number: kept for number, kept in loaded.items() if last_use[number] > end}


def _runs(ids: list[str], by_producer: list[Pieces], numbers: NDArray[np.uint32]) -> list[Runs]:
    """Producers that were computed together lie together, and share one table."""
    found: list[Runs] = []
    for producer, (starts, ends, receipts, rows) in zip(ids, by_producer):
        lengths = ends - starts
        new = np.ones(len(starts), bool)
        new[1:] = (receipts[1:] != receipts[:-1]) | (rows[1:] != rows[:-1] + lengths[:-1])
        bounds = offsets(lengths)
        runs = Runs(
            [producer], joined([bounds[:-1][new], bounds[-1:]]), numbers[receipts[new]], rows[new].astype(np.uint32)
        )
        twin = next((known for known in found if _lie_together(known, runs)), None)
        if twin:
            twin.producers.append(producer)
        else:
            found.append(runs)
    return found


def _lie_together(one: Runs, other: Runs) -> bool:
    pairs = (one.starts, other.starts), (one.shards, other.shards), (one.offsets, other.offsets)
    return all(np.array_equal(*pair) for pair in pairs)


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
        found.append(np.unique(part[1:][part[1:] == part[:-1]])[:4])
    twice = joined(found)
    if not len(twice):
        return twice
    return joined([np.flatnonzero(np.isin(block, twice))[:64] + n * _HASHES for n, block in enumerate(blocks())])


def _refuse_repeats(file: str, rows: Ints) -> None:
    """Unless it was only the hashes that were equal."""
    seen: dict[str, str] = {}
    with pq.ParquetFile(file) as written:
        for group in np.unique(rows // ROW_GROUP).tolist():
            table = written.reader.read_row_group(group, column_indices=[0, 1])
            for row in table.take(arrow_numbers(rows[rows // ROW_GROUP == group] % ROW_GROUP)).to_pylist():
                if row["key"] in seen:
                    raise BuildError(
                        f"Two samples have the key {row['key']!r}: one from the input {show_text(seen[row['key']])} "
                        f"and one from {show_text(row['input'])}. A key must be unique in the cache: put the input's "
                        "name in it, or drop one of the inputs with --prune."
                    )
                seen[row["key"]] = row["input"]
