"""Short texts that stand for bytes and files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence

from crc32c import crc32c

_BLOCK = 1 << 20  # bytes under one checksum
WHOLE_FILE = 256 << 20  # bytes of a file that are read whole; of a larger one, only some blocks are


def bytes_text(data: memoryview) -> str:
    """CRC-32C is several times quicker than any hash. There is one for each block, and those are hashed."""
    sums = [crc32c(data[start : start + _BLOCK]) for start in range(0, len(data), _BLOCK)]
    return hashed(ascii([len(data), sums]))


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:24]


def file_text(path: str) -> str:
    """By content, so that a copy on another node is the same. A large file also counts by its time."""
    status = os.stat(path)
    starts: Sequence[int] = range(0, status.st_size, _BLOCK)
    time = None
    if status.st_size > WHOLE_FILE:
        starts, time = [*starts[:: len(starts) // 16], starts[-1]], int(status.st_mtime)
    sums = []
    with open(path, "rb") as file:
        for start in starts:
            file.seek(start)
            sums.append(crc32c(file.read(_BLOCK)))
    return hashed(ascii([status.st_size, time, sums]))


def opened_text(path: object) -> str:
    return file_text(path) if isinstance(path, str) and os.path.isfile(path) else "an open file"
