"""Chunks from an object store or a slow mount: a batch's requests at once, through a cache on the local disk."""

from __future__ import annotations

import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks.chunk_file import ENTRY, ChunkFile, Damage, intact, parse_index
from featcache.storage import Store
from featcache.storage.descriptors import Absent
from featcache.storage.disk_cache import DiskCache, Shelf

PAGE_ROWS = 256  # an index is kept in pages, so finding one chunk reads 4 KB
LONGEST_REQUEST = 4 << 20  # bytes; beyond it, several connections are faster than one
INDEX_MEMORY = 16 << 20  # bytes of indexes that a process holds when no disk takes them
INDEXES_AT_ONCE = 32 << 20  # bytes

Wanted = tuple[ChunkFile, int]


class _Span(NamedTuple):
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
        self._shelves: dict[ChunkFile, Shelf] = {}
        self._index_shelves: dict[ChunkFile, Shelf] = {}
        self._held_indexes: OrderedDict[ChunkFile, NDArray[np.int64]] = OrderedDict()

    def kept(self, file: ChunkFile) -> Callable[[int], NDArray[np.uint8]]:
        """Reads a row's chunk from the local disk alone, as `read_many` would give it, or raises Absent."""
        return self._shelf(file).read if self._cache else _nothing

    def read_many(self, wanted: Sequence[Wanted]) -> list[NDArray[np.uint8]]:
        """The chunk of each (file, row): writable, on its own, with its checksum verified and still attached."""
        chunks: list[NDArray[np.uint8]] = []
        absent = []
        for file, row in wanted:
            chunk = (self._shelves.get(file) or self._shelf(file)).get(row) if self._cache else None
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
        shelf = self._cache.shelf((self._store.where(path), start, end), 1, end - start)
        if (kept := shelf.get(0)) is not None:
            return kept.tobytes()
        data = self._store.read(path, start, end)
        if len(data) == end - start:
            self._cache.put({shelf: [(0, data)]})
        return data

    def _shelf(self, file: ChunkFile) -> Shelf:
        # A path holds its shard's random id, so a cache rebuilt under the same URL shares no shelf with the old one.
        assert self._cache
        shelf = self._cache.shelf((self._store.url, *file), file.rows, file.size)
        return self._shelves.setdefault(file, shelf)

    def _index_shelf(self, file: ChunkFile) -> Shelf:
        assert self._index_cache
        if file not in self._index_shelves:
            identity, pages = (self._store.url, *file, "index"), -(-file.rows // PAGE_ROWS)
            self._index_shelves[file] = self._index_cache.shelf(identity, pages, PAGE_ROWS * ENTRY, is_index=True)
        return self._index_shelves[file]

    def _fetch(self, wanted: list[Wanted]) -> dict[Wanted, bytes]:
        spans = self._locate(wanted)
        chunks = dict(zip(wanted, self._download(spans)))
        pieces = defaultdict(list)
        for span in spans:
            if not intact(chunks[span.file, span.row]):  # the fault may have been the network's
                (again,) = self._download([span])
                if not intact(again):
                    raise Damage("fails its checksum", span.file, span.row)
                chunks[span.file, span.row] = again
            if self._cache:
                pieces[self._shelves[span.file]].append((span.row, chunks[span.file, span.row]))
        if self._cache:
            self._cache.put(pieces)
        return chunks

    def _download(self, spans: list[_Span]) -> list[bytes]:
        """The bytes of each span, with one request for spans that touch."""
        runs: list[list[_Span]] = []
        for span in sorted(spans):
            run = runs[-1] if runs else None
            if run and run[-1].file == span.file and run[-1].end == span.start <= run[0].start + LONGEST_REQUEST:
                run.append(span)
            else:
                runs.append([span])
        try:
            replies = self._store.read_ranges([(run[0].file.path, run[0].start, run[-1].end) for run in runs])
        except FileNotFoundError as error:
            lost = next(span for span in spans if self._store.where(span.file.path) == error.filename)
            raise Damage("is missing", lost.file, lost.row) from None
        found = {}
        for run, reply in zip(runs, replies):
            for span in run:
                found[span] = reply[span.start - run[0].start : span.end - run[0].start]
                if len(found[span]) != span.end - span.start:
                    raise Damage("is cut off", span.file, span.row)
        return [found[span] for span in spans]

    def _locate(self, wanted: list[Wanted]) -> list[_Span]:
        spans = {item: self._look_up(*item) for item in wanted}
        unknown: dict[ChunkFile, list[int]] = defaultdict(list)
        for (file, row), span in spans.items():
            if span is None:
                unknown[file].append(row)
        # The workers of a machine start together, and want the same indexes. Each is fetched by the first to ask.
        taken = self._index_cache.claim(list(map(self._index_shelf, unknown))) if unknown and self._index_cache else ()
        awaited = {file: unknown.pop(file) for file in list(unknown) if taken and self._index_shelf(file) in taken}
        spans.update(self._fetch_indexes(unknown))
        if awaited:
            assert self._index_cache
            while any(self._index_shelf(file).is_claimed() for file in awaited):
                time.sleep(0.005)
            self._index_cache.put({})  # waits for a writer that is half-way
            spans.update({(file, row): self._look_up(file, row) for file, rows in awaited.items() for row in rows})
            left = {file: rows for file, rows in awaited.items() if not all(spans[file, row] for row in rows)}
            spans.update(self._fetch_indexes(left))
        return [span for span in spans.values() if span]

    def _look_up(self, file: ChunkFile, row: int) -> _Span | None:
        index = self._held_indexes.get(file)
        if index is not None:
            return _span(file, row, index[row])
        page = self._index_shelf(file).get(row // PAGE_ROWS) if self._index_cache else None
        return None if page is None else _span(file, row, page.view("<i8").reshape(-1, 2)[row % PAGE_ROWS])

    def _fetch_indexes(self, rows: dict[ChunkFile, list[int]]) -> dict[Wanted, _Span]:
        spans = {}
        tails = [_Span(file, file.index_start, file.size, rows[file][0]) for file in rows]
        step = max(1, INDEXES_AT_ONCE // max((tail.end - tail.start for tail in tails), default=1))
        for first in range(0, len(tails), step):
            group = tails[first : first + step]
            indexes = {tail.file: self._parse(tail, data) for tail, data in zip(group, self._download(group))}
            self._keep(indexes)
            for file, index in indexes.items():
                spans.update({(file, row): _span(file, row, index[row]) for row in rows[file]})
        return spans

    def _parse(self, tail: _Span, data: bytes) -> NDArray[np.int64]:
        try:
            return parse_index(tail.file, data if intact(data) else self._download([tail])[0])
        except Damage as damage:
            raise Damage(str(damage), tail.file, tail.row) from None

    def _keep(self, indexes: dict[ChunkFile, NDArray[np.int64]]) -> None:
        kept = set()
        if self._index_cache:
            kept = self._index_cache.put({self._index_shelf(file): _pages(index) for file, index in indexes.items()})
        held = self._held_indexes
        held.update({file: index for file, index in indexes.items() if self._index_shelves.get(file) not in kept})
        excess = sum(file.rows for file in list(held)) * ENTRY - INDEX_MEMORY
        while excess > 0 and len(held) > 1:
            excess -= held.popitem(last=False)[1].nbytes


def _nothing(row: int) -> NDArray[np.uint8]:
    raise Absent


def _span(file: ChunkFile, row: int, entry: NDArray[np.int64]) -> _Span:
    offset, length = entry.tolist()
    return _Span(file, offset, offset + length, row)


def _pages(index: NDArray[np.int64]) -> list[tuple[int, bytes]]:
    return [
        (first // PAGE_ROWS, index[first : first + PAGE_ROWS].tobytes()) for first in range(0, len(index), PAGE_ROWS)
    ]
