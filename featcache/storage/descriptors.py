"""Reads at an offset, through a bounded set of open files."""

from __future__ import annotations

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

MAX_OPEN_FILES = 128  # for the whole process, however many Datasets it has
BINARY = getattr(os, "O_BINARY", 0)


class Absent(Exception):
    """The local disk has no sound copy of a piece."""


class Descriptor:
    """Closes when the last reference goes, so eviction never closes a file under another thread's read."""

    __slots__ = ("bounds", "number")

    def __init__(self, path: str) -> None:
        self.number = -1
        self.bounds: memoryview | None = None  # of the file's parts, for as long as it is open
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
        _holders[self] = None
        while len(_holders) > MAX_OPEN_FILES:
            _holders.popitem(last=False)[0].descriptor = None
        return descriptor


_holders: OrderedDict[Holder, None] = OrderedDict()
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
