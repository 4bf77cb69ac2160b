"""Chunks from an object store or a slow mount: a batch's requests at once, through a cache on the local disk."""

from __future__ import annotations

import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.dataset.remote.kept import KeptFile
from featcache.format.chunks.chunk_file import ENTRY, Chunk, ChunkFile, Damage, intact, parse_index
from featcache.storage import Store
from featcache.storage.copies.disk_cache import CachedFile, DiskCache
from featcache.storage.descriptors import Absent

PAGE_ROWS = 256  # an index is kept in pages, so finding one chunk reads 4 KB
LONGEST_REQUEST = 4 << 20  # bytes; beyond it, several connections are faster than one
INDEX_MEMORY = 16 << 20  # bytes of indexes that a process holds when no disk takes them
INDEXES_AT_ONCE = 32 << 20  # bytes

Wanted = tuple[ChunkFile, int]


class _Part(NamedTuple):
    """The bytes of a chunk, or of a file's index. Damage to them is reported for `row`."""

    file: ChunkFile
    start: int
    end: int
    row: int


class RemoteChunks:
    """Holds no lock and no connection of its own, so it may be used from threads and after a fork."""

    def __init__(self, store: Store, cache_dir: str | None, cache_size: int | None) -> None:
        self._store = store
        self._cache = DiskCache.at(cache_dir, cache_size) if cache_dir is not None else None
        self._index_cache = self._cache or DiskCache.private()
        self._kept_files: dict[ChunkFile, KeptFile] = {}
        self._cached_indexes: dict[ChunkFile, CachedFile] = {}
        self._held_indexes: OrderedDict[ChunkFile, NDArray[np.int64]] = OrderedDict()

    def kept(self, file: ChunkFile) -> Callable[[int], Chunk]:
        """Reads a row's chunk from the local disk alone, as `read_many` would give it, or raises Absent."""
        return self.kept_file(file).read if self._cache else _nothing

    def read_many(self, wanted: Sequence[Wanted]) -> list[NDArray[np.uint8]]:
        """The chunk of each (file, row): writable, on its own, with its checksum verified and still attached."""
        chunks: list[NDArray[np.uint8]] = []
        absent = []
        for file, row in wanted:
            chunk = self.kept_file(file).get(row) if self._cache else None
            if chunk is None:
                absent.append(len(chunks))
            chunks.append(chunk)  # type: ignore[arg-type]
        if absent:
            fetched = self._fetch(list(dict.fromkeys(wanted[place] for place in absent)))
            for place in absent:
                chunks[place] = np.frombuffer(fetched[wanted[place]], np.uint8).copy()
        return chunks

    def read_range(self, path: str, start: int, end: int) -> bytes:
        """Part of a file that never changes."""
        if self._cache is None or end <= start:
            return self._store.read(path, start, end)
        cached = self._cache.file((self._store.where(path), start, end), 1, end - start)
        if (kept := cached.get(0)) is not None:
            return kept.tobytes()
        data = self._store.read(path, start, end)
        if len(data) == end - start:
            self._cache.put({cached: [(0, data)]})
        return data

    def kept_file(self, file: ChunkFile) -> KeptFile:
        assert self._cache
        return self._kept_files.get(file) or self._kept_files.setdefault(file, KeptFile(self._cache, self._store, file))

    def _cached_index(self, file: ChunkFile) -> CachedFile:
        assert self._index_cache
        if file not in self._cached_indexes:
            identity = (self._store.url, *file, "index")
            pages = -(-file.rows // PAGE_ROWS)
            self._cached_indexes[file] = self._index_cache.file(identity, pages, PAGE_ROWS * ENTRY, is_index=True)
        return self._cached_indexes[file]

    def _fetch(self, wanted: list[Wanted]) -> dict[Wanted, bytes]:
        parts = self._locate(wanted)
        chunks = dict(zip(wanted, self._download(parts)))
        pieces = defaultdict(list)
        for part in parts:
            if not intact(chunks[part.file, part.row]):  # the fault may have been the network's
                (again,) = self._download([part])
                if not intact(again):
                    raise Damage("fails its checksum", part.file, part.row)
                chunks[part.file, part.row] = again
            if self._cache:
                pieces[self.kept_file(part.file).pieces].append((part.row, chunks[part.file, part.row]))
        if self._cache:
            self._cache.put(pieces)
        return chunks

    def _download(self, parts: list[_Part]) -> list[bytes]:
        """The bytes of each part, with one request for parts that touch."""
        runs: list[list[_Part]] = []
        for part in sorted(parts):
            if runs and _continues(runs[-1], part):
                runs[-1].append(part)
            else:
                runs.append([part])
        try:
            replies = self._store.read_ranges([(run[0].file.path, run[0].start, run[-1].end) for run in runs])
        except FileNotFoundError as error:
            lost = next(part for part in parts if self._store.where(part.file.path) == error.filename)
            raise Damage("is missing", lost.file, lost.row) from None
        found = {}
        for run, reply in zip(runs, replies):
            for part in run:
                found[part] = reply[part.start - run[0].start : part.end - run[0].start]
                if len(found[part]) != part.end - part.start:
                    raise Damage("is cut off", part.file, part.row)
        return [found[part] for part in parts]

    def _locate(self, wanted: list[Wanted]) -> list[_Part]:
        parts = {item: self._look_up(*item) for item in wanted}
        unknown: dict[ChunkFile, list[int]] = defaultdict(list)
        for (file, row), part in parts.items():
            if part is None:
                unknown[file].append(row)
        awaited = {file: unknown.pop(file) for file in self._claimed_by_others(list(unknown))}
        try:
            parts.update(self._fetch_indexes(unknown))
        except BaseException:
            for file in unknown if self._index_cache else ():  # or the next read would wait for this one
                self._cached_index(file).withdraw_claim()
            raise
        if awaited:
            self._wait_for(list(awaited))
            parts.update({(file, row): self._look_up(file, row) for file, rows in awaited.items() for row in rows})
            left = {file: rows for file, rows in awaited.items() if not all(parts[file, row] for row in rows)}
            parts.update(self._fetch_indexes(left))
        return [part for part in parts.values() if part]

    def _claimed_by_others(self, files: list[ChunkFile]) -> list[ChunkFile]:
        """The workers of a machine start together, and want the same indexes. Each is fetched by the first to ask."""
        if not files or not self._index_cache:
            return []
        taken = self._index_cache.claim([self._cached_index(file) for file in files])
        return [file for file in files if self._cached_index(file) in taken]

    def _wait_for(self, files: list[ChunkFile]) -> None:
        assert self._index_cache
        while any(self._cached_index(file).is_claimed() for file in files):
            time.sleep(0.005)
        self._index_cache.put({})  # waits for a writer that is half-way

    def _look_up(self, file: ChunkFile, row: int) -> _Part | None:
        index = self._held_indexes.get(file)
        if index is not None:
            return _part(file, row, index[row])
        page = self._cached_index(file).get(row // PAGE_ROWS) if self._index_cache else None
        return None if page is None else _part(file, row, page.view("<i8").reshape(-1, 2)[row % PAGE_ROWS])

    def _fetch_indexes(self, rows: dict[ChunkFile, list[int]]) -> dict[Wanted, _Part]:
        parts = {}
        tails = [_Part(file, file.index_start, file.size, rows[file][0]) for file in rows]
        step = max(1, INDEXES_AT_ONCE // max((tail.end - tail.start for tail in tails), default=1))
        for first in range(0, len(tails), step):
            batch = tails[first : first + step]
            indexes = {tail.file: self._parse(tail, data) for tail, data in zip(batch, self._download(batch))}
            self._keep(indexes)
            for file, index in indexes.items():
                parts.update({(file, row): _part(file, row, index[row]) for row in rows[file]})
        return parts

    def _parse(self, tail: _Part, data: bytes) -> NDArray[np.int64]:
        try:
            return parse_index(tail.file, data if intact(data) else self._download([tail])[0])
        except Damage as damage:
            raise Damage(str(damage), tail.file, tail.row) from None

    def _keep(self, indexes: dict[ChunkFile, NDArray[np.int64]]) -> None:
        kept = set()
        if self._index_cache:
            kept = self._index_cache.put({self._cached_index(file): _pages(index) for file, index in indexes.items()})
        held = self._held_indexes
        held.update({file: index for file, index in indexes.items() if self._cached_indexes.get(file) not in kept})
        excess = sum(file.rows for file in list(held)) * ENTRY - INDEX_MEMORY
        while excess > 0 and len(held) > 1:
            excess -= held.popitem(last=False)[1].nbytes


def _continues(run: list[_Part], part: _Part) -> bool:
    """Whether one request for the run can take this part too."""
    touches = run[-1].file == part.file and run[-1].end == part.start
    return touches and part.start - run[0].start <= LONGEST_REQUEST


def _nothing(row: int) -> NDArray[np.uint8]:
    raise Absent


def _part(file: ChunkFile, row: int, entry: NDArray[np.int64]) -> _Part:
    offset, length = entry.tolist()
    return _Part(file, offset, offset + length, row)


def _pages(index: NDArray[np.int64]) -> list[tuple[int, bytes]]:
    return [
        (first // PAGE_ROWS, index[first : first + PAGE_ROWS].tobytes()) for first in range(0, len(index), PAGE_ROWS)
    ]
