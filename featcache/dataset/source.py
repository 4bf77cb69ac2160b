"""One cache as one manifest pins it: its footer, and its keys and tags as they are asked for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Optional

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featcache.dataset.shared import Shared, spawning
from featcache.errors import CacheError, CorruptError
from featcache.format import document, layout, manifest
from featcache.format.chunks.chunk_file import Damage
from featcache.format.manifest import ROW_GROUP, Footer, Runs
from featcache.format.tags import KEY_HASH, arrow_numbers, arrow_type, hash_keys, numpy_numbers, widen
from featcache.storage import Store
from featcache.units import show_command

if TYPE_CHECKING:
    import pyarrow.parquet as pq

    from featcache.dataset.remote.chunks import RemoteChunks
    from featcache.dataset.remote.fetcher import Fetcher

CacheDir = tuple[Optional[str], Optional[int]]  # cache_dir and cache_size
_SCANS = 8  # key lookups that scan the hashes, before sorting them starts to pay
_KEY_GROUPS = 4  # row groups of keys kept in memory


def open_newest(store: Store, disk_cache: CacheDir, prefetch: bool | None = None) -> Source:
    try:
        footer, metadata = manifest.read_footer(store, layout.MANIFEST)
    except FileNotFoundError:
        layout.require_cache(store)
        if layout.copy_in(store):
            raise layout.unfinished_copy(store) from None
        raise CacheError(
            f"{store.url} is not indexed: it has no {layout.MANIFEST}. `{show_command('info', store.url)}` shows "
            "whether a build is still running. If it ended with an error, mend the cause or allow the failures with "
            "--max-failures, and build again. Under torchrun or another launcher, each process builds only its share: "
            f"run `{show_command('index', store.url)}` when all have finished, or build with elastic=True (--elastic)."
        ) from None
    except CorruptError:
        layout.version_of(store)  # raises for a newer format, which may look like damage
        raise
    if store.is_local and _marked_since_index(store):
        layout.version_of(store)  # raises for a newer format
    source = Source(store, disk_cache, footer, prefetch)
    source.metadata = metadata
    return source


def _marked_since_index(store: Store) -> bool:
    """The footer has the format version too, so the marker is worth reading only if it was written later."""
    try:
        return store.stat(layout.MARKER).modified >= store.stat(layout.MANIFEST).modified
    except FileNotFoundError:
        return False


def _open_pinned(store: Store, disk_cache: CacheDir, digest: str, prefetch: bool | None = None) -> Source:
    try:
        footer, metadata = manifest.read_footer(store, layout.manifest_path(digest))
    except FileNotFoundError:
        raise CacheError(
            f"This Dataset was opened on {store.where(layout.manifest_path(digest))}, which is gone: the cache was "
            "moved, rebuilt or cleaned since. Open it again with fc.open."
        ) from None
    source = Source(store, disk_cache, footer, prefetch)
    source.metadata = metadata
    return source


class Source:
    def __init__(self, store: Store, disk_cache: CacheDir, footer: Footer, prefetch: bool | None = None) -> None:
        self.store = store
        self.disk_cache = disk_cache
        self.footer = footer
        self.prefetch = prefetch
        self.fetcher: Fetcher | None = None  # with `prefetch=True`; it runs for as long as this Source lives
        cache_dir, _ = disk_cache
        self.is_direct = store.is_local and cache_dir is None
        self._path = layout.manifest_path(footer.digest)
        self._keys: dict[int, pa.ChunkedArray] = {}
        self._lookups = 0
        self._remote: RemoteChunks | None = None
        self._remote_pid = 0  # the process that made it

    def __reduce__(self) -> tuple[object, ...]:
        if spawning():
            return Source, (self.store, self.disk_cache, self._shared_footer, self.prefetch)
        return _open_pinned, (self.store, self.disk_cache, self.footer.digest, self.prefetch)

    @cached_property
    def _shared_footer(self) -> Footer:
        runs = [Runs(runs.producers, *map(Shared, runs[1:])) for runs in self.footer.runs]  # type: ignore[arg-type]
        return replace(self.footer, runs=runs)

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        return _open_pinned(self.store, self.disk_cache, self.footer.digest).metadata

    @property
    def remote(self) -> RemoteChunks:
        if self._remote is None or self._remote_pid != os.getpid():
            from featcache.dataset.remote.chunks import RemoteChunks

            self._remote = RemoteChunks(self.store, *self.disk_cache)
            self._remote_pid = os.getpid()
        return self._remote

    def _row_groups(self, name: str, groups: Sequence[int], dictionary: bool = False) -> list[pa.Array]:
        def read_group(group: int) -> pa.Table:
            read = partial(
                manifest.read_group, metadata=self.metadata, group=group, names=[name], dictionary=dictionary
            )
            if not self.is_direct:
                with suppress(Damage):  # the source may have been mended since its bytes were kept
                    return read(partial(self.remote.read_range, self._path))
            return read(partial(self.store.read, self._path))

        with manifest.parsing(self.store, self._path), ThreadPoolExecutor(4 if self.store.is_local else 16) as threads:
            tables = (threads.map if len(groups) > 1 else map)(read_group, groups)
            return [chunk for table in tables for chunk in table.column(0).chunks]

    def column(
        self, name: str, rows: NDArray[np.int64] | None, kind: str | None, *, dictionary: bool
    ) -> pa.ChunkedArray:
        """A column of the manifest at some rows, or at all. Only the row groups that hold them are read.

        `kind` is a tag's type, which other caches of a `concat` may widen; here the tag may even be absent.
        """
        plain = pa.uint64() if name == KEY_HASH else pa.string()
        if kind:
            plain = arrow_type(kind)
        dictionary = dictionary and plain == pa.string() and name != "key"
        wanted = pa.dictionary(pa.int32(), plain) if dictionary else plain
        if kind and name not in self.footer.tags:
            return pa.chunked_array([pa.nulls(self.footer.rows if rows is None else len(rows), wanted)])
        needed = np.full(self.metadata.num_row_groups, rows is None)
        if rows is not None:
            needed[rows // ROW_GROUP] = True
        widened = self.footer.tags.get(name) != kind
        chunks = self._row_groups(name, np.flatnonzero(needed).tolist(), dictionary and not widened)
        if kind and widened:
            chunks = [widen(chunk, kind).cast(wanted) for chunk in chunks]
        column = pa.chunked_array(chunks, wanted)
        if rows is None:
            return column
        unread_before = np.cumsum(~needed)[rows // ROW_GROUP] * ROW_GROUP
        return take(column, rows - unread_before)

    def key(self, row: int) -> str:
        group, place = divmod(row, ROW_GROUP)
        keys = self._keys.get(group)
        if keys is None:
            keys = pa.chunked_array(self._row_groups("key", [group]))
            newest = list(self._keys.items())[1 - _KEY_GROUPS :]
            self._keys = dict([*newest, (group, keys)])  # a new dict, as other threads may be reading the old
        return str(keys[place].as_py())

    @cached_property
    def key_checksums(self) -> bytes:
        """Equal for two manifests only if they have the same keys in the same order. It reads nothing."""
        return manifest.column_checksums(self.metadata, ["key", KEY_HASH])

    @cached_property
    def is_counted(self) -> bool:
        """Whether it seems built from `inputs=range(n)`: its first keys equal their inputs, and start low."""
        key = self.key(0) if self.footer.rows else ""
        is_small = key.isdecimal() and len(key) < 20 and key == str(int(key)) and int(key) <= self.footer.rows
        if not is_small:
            return False
        keys, inputs = (pa.chunked_array(self._row_groups(name, [0])) for name in ("key", "input"))
        return bool(keys.equals(inputs))

    @cached_property
    def _hashes(self) -> NDArray[np.uint64]:
        return numpy_numbers(self.column(KEY_HASH, None, None, dictionary=False), np.uint64)

    @cached_property
    def _hash_order(self) -> NDArray[np.intp]:
        return np.argsort(self._hashes)

    def find(self, keys: Sequence[str]) -> NDArray[np.int64]:
        """Each key's row, or -1. The hashes have 64 bits, so strings are compared only where two rows share one."""
        hashes = self._hashes
        wanted = hash_keys(keys)
        self._lookups += len(keys)
        if self._lookups <= _SCANS or not len(hashes):
            return np.array([self._among(np.flatnonzero(hashes == h), key) for h, key in zip(wanted, keys)], np.int64)
        order = self._hash_order
        first = hashes.searchsorted(wanted, "left", order)
        end = hashes.searchsorted(wanted, "right", order)
        rows = np.where(end > first, order.take(first, mode="clip"), -1)
        for place in np.flatnonzero(end - first > 1).tolist():
            rows[place] = self._among(order[first[place] : end[place]], keys[place])
        return rows

    def _among(self, rows: NDArray[np.intp], key: str) -> int:
        return next((row for row in rows.tolist() if len(rows) == 1 or self.key(row) == key), -1)


def end_to_end(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """One column of several caches, end to end."""
    if len(columns) == 1:
        return columns[0]
    widest = next((column.type for column in columns if column.type == pa.large_string()), columns[0].type)
    return pa.chunked_array([chunk for column in columns for chunk in column.cast(widest).chunks], widest)


def take(column: pa.ChunkedArray, rows: NDArray[np.int64]) -> pa.ChunkedArray:
    """The column at these rows. The row -1 gives a null."""
    if column.type == pa.string() and column.nbytes >= 1 << 30:  # `take` joins the chunks, and offsets have 32 bits
        column = column.cast(pa.large_string())
    if not len(rows):
        return column[:0]
    if rows[0] >= 0 and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return column.slice(rows.item(0), len(rows))
    return column.take(arrow_numbers(rows, rows >= 0 if rows.min() < 0 else None))


def as_kind(column: pa.ChunkedArray, kind: str, *, dictionary: bool) -> pa.ChunkedArray:
    """A tag's values in one of its wider types, in the form that `Source.column` gives."""
    plain = arrow_type(kind)
    wanted = pa.dictionary(pa.int32(), plain) if dictionary and kind == "str" else plain
    if column.type == wanted:
        return column
    chunks = [widen(chunk, kind) for chunk in column.chunks]
    return pa.chunked_array(chunks if wanted == plain else [chunk.dictionary_encode() for chunk in chunks], wanted)


def column_digest(column: pa.ChunkedArray) -> str:
    """Of a column's type and values, however they lie in memory. Not for dictionaries."""
    import pyarrow.compute as pc

    parts = [numpy_numbers(column.is_valid().cast(pa.uint8()), np.uint8)]
    values = column.drop_null()
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        parts.append(numpy_numbers(pc.binary_length(values).cast(pa.int64()), np.int64))
        if parts[-1].any():
            texts = pa.concat_arrays(values.cast(pa.large_string()).chunks)
            parts.append(np.frombuffer(texts.buffers()[2], np.uint8, parts[-1].sum()))
    else:
        parts.append(numpy_numbers(values.cast(pa.int64()) if column.type == pa.bool_() else values, np.int64))
    return document.digest(str(column.type), *parts)
