"""Check every checksum of a cache, and give up the rows that fail."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from featcache.errors import CorruptError, UsageError
from featcache.format import layout, manifest, receipt
from featcache.format.chunks.chunk_file import RESIDUE, ChunkFile, Damage, parse_index
from featcache.format.copy_note import note_path
from featcache.format.manifest import ROW_GROUP, Footer
from featcache.format.plan import current_plan
from featcache.format.provenance import read_provenance
from featcache.format.provenance.reader import list_provenance
from featcache.format.receipt import Receipt
from featcache.format.shard import GROUP, Array
from featcache.ledger.ledger import ledger_of
from featcache.ledger.served import read_served
from featcache.ledger.spans import Ints, Spans, groups_of, joined, unrolled
from featcache.machine import usable_cores
from featcache.storage import Store

_BLOCK = 8 << 20  # bytes that one read takes


class Target(NamedTuple):
    shard: str
    array: Array
    file: ChunkFile


class DamagedRows(NamedTuple):
    target: Target
    problem: str
    rows: Ints
    keys: list[str]


@dataclass
class Findings:
    files: int = 0
    size: int = 0
    damaged: list[DamagedRows] = field(default_factory=list)
    # Files that hold no sample's data: each with its problem, and what mends it.
    others: list[tuple[str, Callable[[], None]]] = field(default_factory=list)


class Verification:
    """It covers the rows that the manifest serves, and those that the next one would."""

    def __init__(self, store: Store) -> None:
        layout.require_cache(store)
        self._store = store
        self.findings = Findings()
        self._receipts: dict[str, Receipt] = {}
        self._footer: Footer | None = None
        self._used: dict[Target, list[tuple[Ints, Ints]]] = defaultdict(list)
        self._threads = max(4, usable_cores()) if store.is_local else 16
        self.is_copy = layout.copy_in(store) is not None
        self._add_manifest()
        if not self.is_copy:
            self._add_build()
        elif self._footer is None and not self.findings.others:
            raise layout.unfinished_copy(store)
        self.findings.files = len(self._used)
        self.findings.size = sum(target.file.size for target in self._used)

    def _add_build(self) -> None:
        try:
            names = receipt.list_receipts(self._store)
        except UsageError:  # a web server lists nothing
            if self._footer is None and not self.findings.others:
                raise
        else:
            self._add_receipts(names)
            self._check_provenance()

    def _add_manifest(self) -> None:
        store, path = self._store, layout.MANIFEST
        try:
            self._footer = footer = manifest.check_manifest(store, path)
            path = layout.manifest_path(footer.digest)
            manifest.check_manifest(store, path)
        except (FileNotFoundError, CorruptError) as error:
            if isinstance(error, CorruptError) or self._footer:
                problem = f"{store.where(path)} is {'damaged' if isinstance(error, CorruptError) else 'missing'}"
                self.findings.others.append((problem, partial(store.remove, [layout.MANIFEST])))
            return
        for runs in footer.runs:
            for shard, own in groups_of(runs.shards):
                firsts = runs.offsets[own].astype(np.int64)
                for array, file in footer.files(shard):
                    if array.producer in runs.producers:
                        target = Target(footer.shard_ids[shard].tobytes().hex(), array, file)
                        self._used[target].append((firsts, firsts + runs.starts[own + 1] - runs.starts[own]))

    def _add_receipts(self, names: list[str]) -> None:
        store = self._store

        def read(name: str) -> None:
            try:
                found = receipt.read_receipt(store, name)
                receipt.read_rows(store, found, found.tags)
                self._receipts[name] = found
            except CorruptError:
                path = receipt.path_of(name)
                self.findings.others.append((f"{store.where(path)} is damaged", partial(store.remove, [path])))

        with ThreadPoolExecutor(self._threads) as threads:
            list(threads.map(read, names))
        sound = [self._receipts[name] for name in sorted(self._receipts)]
        ledger = ledger_of(current_plan(store), sound, served=read_served(store))
        for producer, pieces in zip(ledger.plan.producers, ledger.pieces):
            for number, own in groups_of(pieces.receipts):
                shard = ledger.receipts.ids[number].decode()
                for array, file in self._receipts[shard].files():
                    if array.producer == producer.id:
                        ends = pieces.rows[own] + pieces.ends[own] - pieces.starts[own]
                        self._used[Target(shard, array, file)].append((pieces.rows[own], ends))

    def _check_provenance(self) -> None:
        for path in list_provenance(self._store):
            try:
                read_provenance(self._store, path)
            except CorruptError:
                problem = f"{self._store.where(path)} is damaged"
                self.findings.others.append((problem, partial(self._store.remove, [path])))

    def run(self, advance: Callable[[int], object]) -> Findings:
        """`advance` is told of the bytes that were checked."""
        threads = ThreadPoolExecutor(self._threads)
        try:
            self.findings.damaged = list(filter(None, threads.map(partial(self._check, advance), self._used)))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return self.findings

    def _check(self, advance: Callable[[int], object], target: Target) -> DamagedRows | None:
        shard, array, file = target
        try:
            bad, problem = joined(list(self._bad_rows(file, advance))), "fails its checksum"
        except (Damage, FileNotFoundError) as error:
            bad, problem = np.arange(file.rows), str(error) if isinstance(error, Damage) else "is missing"
        firsts, ends = (joined(list(column)) for column in zip(*self._used[target]))
        bad = bad[Spans.of(firsts, ends).holds(bad)]
        if len(bad):
            return DamagedRows(target, problem, bad, self._keys(target, bad))
        self._check_metadata(f"{layout.SHARDS}/{shard}/{array.name}/zarr.json", array.metadata(file.rows))
        self._check_metadata(f"{layout.SHARDS}/{shard}/zarr.json", GROUP)
        return None

    def _bad_rows(self, file: ChunkFile, advance: Callable[[int], object]) -> Iterator[list[int]]:
        if (size := self._store.stat(file.path).size) != file.size:
            raise Damage("is cut off" if size < file.size else "has grown")
        starts, lengths = parse_index(file, self._store.read(file.path, file.index_start, file.size)).T
        advance(file.size - file.index_start)
        for rows in np.split(np.arange(file.rows), np.flatnonzero(np.diff(starts // _BLOCK)) + 1):
            first, end = int(starts[rows].min()), int((starts + lengths)[rows].max())
            data = memoryview(self._store.read(file.path, first, end))
            chunks = zip(rows.tolist(), (starts[rows] - first).tolist(), lengths[rows].tolist())
            yield [row for row, at, length in chunks if crc32c(data[at : at + length]) != RESIDUE]
            advance(end - first)

    def _check_metadata(self, path: str, expected: bytes) -> None:
        """featcache never reads these, but other Zarr readers do."""
        try:
            intact = json.loads(self._store.read(path, 0, 1 << 20)) == json.loads(expected)
        except (FileNotFoundError, ValueError):
            intact = False
        if not intact:
            problem = f"{self._store.where(path)} is damaged or missing"
            self.findings.others.append((problem, partial(self._store.write, path, expected)))

    def _keys(self, target: Target, rows: Ints) -> list[str]:
        if target.shard in self._receipts:
            keys = receipt.read_rows(self._store, self._receipts[target.shard], {})["key"].to_pylist()
            return [keys[row] for row in rows.tolist()]
        footer, metadata = manifest.read_footer(self._store, layout.MANIFEST)
        runs = next(runs for runs in footer.runs if target.array.producer in runs.producers)
        own = np.flatnonzero((footer.shard_ids == list(bytes.fromhex(target.shard))).all(1)[runs.shards])
        lengths = np.diff(runs.starts)[own]
        places = unrolled(runs.starts[own], lengths)[
            np.isin(unrolled(runs.offsets[own].astype(np.int64), lengths), rows)
        ]
        read = partial(manifest.read_group, partial(self._store.read, layout.MANIFEST), metadata, names=["key"])
        found = (read(group)["key"].take(places[own] % ROW_GROUP) for group, own in groups_of(places // ROW_GROUP))
        return [key for column in found for key in column.to_pylist()]

    def repair(self) -> None:
        for _, mend in self.findings.others:
            mend()
        if self.is_copy:
            self._store.remove({note_path(damage.target.shard) for damage in self.findings.damaged})
            return
        voids = [
            (damage.target.shard, damage.target.array.producer, first, end)
            for damage in self.findings.damaged
            for first, end in np.transpose(Spans.of(damage.rows, damage.rows + 1)).tolist()
        ]
        if voids:
            Receipt(layout.new_id(), [], voids=voids).write(self._store)
