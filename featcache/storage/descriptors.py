"""Reads at an offset, through a bounded set of open files."""

from __future__ import annotations

import io
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

MAX_OPEN_FILES = 128  # for the whole process, however many Datasets it has
BINARY = getattr(os, "O_BINARY", 0)


class Absent(Exception):
    """The local disk has no sound copy of a piece."""


class Descriptor:
    """Closes when the last reference goes, so eviction never closes a file under another thread's read."""

    __slots__ = ("number",)

    def __init__(self, path: str) -> None:
        self.number = -1
        self.number = os.open(path, os.O_RDONLY | BINARY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class Holder:
    """Something that keeps a file open, until too many others have opened theirs."""

    __slots__ = ("descriptor",)

    def __init__(self) -> None:
        self.descriptor: Descriptor | None = None

    def hold(self, descriptor: Descriptor) -> Descriptor:
        self.descriptor = descriptor
        keep_open(self._let_go)
        return descriptor

    def _let_go(self) -> None:
        self.descriptor = None


def keep_open(let_go: Callable[[], object]) -> None:
    """Count a file that was just opened. `let_go` drops its descriptor, when too many others have been opened since."""
    _open_files.append(let_go)
    if len(_open_files) > MAX_OPEN_FILES:
        _open_files.popleft()()


_open_files: deque[Callable[[], object]] = deque()
_seek_lock = threading.Lock()


def _seek_and_read_into(descriptor: int, buffers: Sequence[Any], offset: int) -> int:
    with _seek_lock, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffers[0]) or 0


def _seek_and_read(descriptor: int, length: int, offset: int) -> bytes:
    buffer = bytearray(length)
    return bytes(buffer[: _seek_and_read_into(descriptor, [buffer], offset)])


read_into = getattr(os, "preadv", _seek_and_read_into)
read_at = getattr(os, "pread", _seek_and_read)
