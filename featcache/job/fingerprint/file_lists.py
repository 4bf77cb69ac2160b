"""The stamp of a list of files. It has a mark for each file, so that a later run can name those that changed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

from crc32c import crc32c

from featcache.job.describe.paths import common_folder

_PIECE = 16 << 10  # bytes
_PIECES = 5
_MARK = re.compile(r"([0-9a-f]{8})([0-9a-f]{8})")  # of a file's name, and of its content


def stamp_of_many(paths: Sequence[str]) -> str:
    return "#" + "".join(name + _content_mark(path) for name, path in zip(_name_marks(paths), paths))


def changed_among(paths: Sequence[str], before: str, now: str) -> list[str]:
    """`now` is their stamp. A file that is new to the list, or gone, has not changed."""
    earlier = set(_MARK.findall(before))
    names = {name for name, _ in earlier}
    changed = [path for path, mark in zip(paths, _MARK.findall(now)) if mark[0] in names and mark not in earlier]
    return list(filter(os.path.isfile, changed))


def _name_marks(paths: Sequence[str]) -> list[str]:
    """Without the folder that holds them all, which may move."""
    whole = list(map(os.path.abspath, paths))
    start = len(common_folder(whole))
    return [f"{crc32c(path[start:].encode('utf-8', 'surrogatepass')):08x}" for path in whole]


def _content_mark(path: str) -> str:
    """By its size and five pieces. A mask or a raster is often blank at both ends."""
    checksum = 0
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        starts = [(size - _PIECE) * step // (_PIECES - 1) for step in range(_PIECES)]
        checksum = crc32c(b"%d " % size)
        for start in starts if size > _PIECE * _PIECES else range(0, size, _PIECE):
            file.seek(start)
            checksum = crc32c(file.read(_PIECE), checksum)
    return f"{checksum:08x}"
