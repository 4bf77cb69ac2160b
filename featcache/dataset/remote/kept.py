"""What a `cache_dir` holds of one chunk file: the chunks that were read, or a copy of all of it."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

from featcache.dataset.local.files import LocalFiles
from featcache.errors import Error
from featcache.format.chunks.chunk_file import Chunk, ChunkFile, Damage
from featcache.storage import Store
from featcache.storage.copies.disk_cache import DiskCache
from featcache.storage.copies.whole import WholeCopy
from featcache.storage.descriptors import Absent

_NEARLY_ALL = 0.9


class KeptFile:
    __slots__ = ("cache", "file", "local", "pieces", "store", "whole")

    def __init__(self, cache: DiskCache, store: Store, file: ChunkFile) -> None:
        # A path holds its shard's id, which no other content has. So a cache rebuilt under this URL gets no old copy.
        identity = (store.url, *file)
        self.cache = cache
        self.store = store
        self.file = file
        self.pieces = cache.file(identity, file.rows, file.size)
        self.whole = WholeCopy(cache.folder, identity, file.size)
        self.local: LocalFiles | None = None  # the whole copy, while reading it succeeds

    def read(self, row: int) -> Chunk:
        """A verified chunk. Raises Absent: a copy that is damaged or evicted costs a request, and is no error."""
        if local := self.local:
            try:
                return local.read(0, row)
            except (Damage, Error):
                self.local = None
        try:
            return self.pieces.read(row)
        except Absent:
            local = self._open_whole()
        try:
            chunk = local.read(0, row)
        except (Damage, Error):
            raise Absent from None
        self.local = local
        return chunk

    def get(self, row: int) -> NDArray[np.uint8] | None:
        try:
            return np.frombuffer(self.read(row), np.uint8)  # type: ignore[call-overload, no-any-return, unused-ignore]
        except Absent:
            return None

    def is_nearly_all_there(self) -> bool:
        try:
            return self.whole.is_there() or os.path.getsize(self.pieces.path) >= self.file.size * _NEARLY_ALL
        except OSError:
            return False

    def _open_whole(self) -> LocalFiles:
        if not self.whole.is_there():
            raise Absent
        path, extent = self.whole.path, (self.file.size, self.file.rows)
        local = LocalFiles(1, lambda _: path, lambda _: extent)
        try:
            local.check(0)
        except Damage:  # without its index it serves nothing, and would keep a sound copy from being fetched
            self.cache.discard(self.whole.path)
            raise Absent from None
        except (OSError, Error):
            raise Absent from None
        self.whole.touch()
        return local
