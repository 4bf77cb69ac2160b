"""One array's files in a remote cache, numbered as the shards are. Whole copies are read as a local cache's files."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from featcache.dataset.local.files import LocalFiles, file_of
from featcache.dataset.source import Source
from featcache.errors import Error
from featcache.format.chunks.chunk_file import Chunk, ChunkFile, Damage
from featcache.format.shard import Array

_MAX_SHARDS = 16_384  # whose descriptions are kept as Python objects
_TRUST_SECONDS = 2.0  # that a whole copy has not been evicted since it was seen


class RemoteFiles(LocalFiles):
    def __init__(self, source: Source, array: Array) -> None:
        super().__init__(len(source.footer.shard_ids), self._copy_path, self._copy_extent)
        self._source = source
        self._array = array
        self._described: dict[int, tuple[ChunkFile, Callable[[int], Chunk]]] = {}
        self._whole: set[int] = set()
        self._trusted_until = 0.0

    def describe(self, shard: int) -> tuple[ChunkFile, Callable[[int], Chunk]]:
        """A shard's file, and what reads a row from the `cache_dir` or raises Absent."""
        if found := self._described.get(shard):
            return found
        if len(self._described) >= _MAX_SHARDS:
            self._described.clear()
        file = file_of(self._source.footer, shard, self._array)
        self._described[shard] = found = file, self._source.remote.kept(file)
        return found

    def read_kept(self, shard: int, row: int) -> Chunk:
        """Raises Absent."""
        return (self._described.get(shard) or self.describe(shard))[1](row)

    def are_whole(self, shards: Sequence[int]) -> bool:
        """Whether the `cache_dir` has whole copies of all these shards' files, which LocalFiles' methods then read."""
        if self._source.disk_cache[0] is None:
            return False
        if (now := time.monotonic()) > self._trusted_until:
            self._whole = set()
            self._trusted_until = now + _TRUST_SECONDS
        for shard in set(shards) - self._whole:
            if not self._source.remote.kept_file(self.describe(shard)[0]).whole.is_there():
                return False
            self._whole.add(shard)
        return True

    def read(self, shard: int, row: int) -> Chunk:
        """From the whole copy. If that turns out to be damaged or gone, the chunk is asked for."""
        try:
            return LocalFiles.read(self, shard, row)
        except (Damage, Error):
            self._whole.discard(shard)
        return self._source.remote.read_many([(self.describe(shard)[0], row)])[0]

    def _copy_path(self, shard: int) -> str:
        return self._source.remote.kept_file(self.describe(shard)[0]).whole.path

    def _copy_extent(self, shard: int) -> tuple[int, int]:
        file, _ = self.describe(shard)
        return file.size, file.rows
