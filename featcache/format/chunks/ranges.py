"""A file of which only some parts were read."""

from __future__ import annotations

import io


class Ranges(io.RawIOBase):
    """Some ranges of a file, by their starts, for pyarrow to seek in. With the footer in hand it needs no more."""

    def __init__(self, ranges: dict[int, bytes]) -> None:
        self._ranges = ranges
        self._at = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: 1 << 60}[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._ranges.get(self._at, b"")[:size]
        self._at += len(data)
        return data
