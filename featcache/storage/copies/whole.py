"""The copy of a whole remote file: its bytes, and then a mark that says which file they are.

It is filled under another name, by the one process that holds that file's lock, and renamed when it is complete.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

from featcache.storage.descriptors import Descriptor, read_at

UNFINISHED = ".part"
_MARK = 16  # bytes


class WholeCopy:
    __slots__ = ("length", "mark", "path")

    def __init__(self, folder: str, identity: object, size: int) -> None:
        self.mark = hashlib.blake2b(repr(("whole", identity)).encode(), digest_size=_MARK).digest()
        self.path = os.path.join(folder, f"{self.mark.hex()}.data")  # other releases count and evict that ending too
        self.length = size + _MARK

    @property
    def unfinished_path(self) -> str:
        return os.path.splitext(self.path)[0] + UNFINISHED

    def is_there(self) -> bool:
        try:
            descriptor = Descriptor(self.path)
            return read_at(descriptor.number, _MARK, self.length - _MARK) == self.mark
        except OSError:
            return False

    def touch(self) -> None:
        """Put it last in line for eviction."""
        with suppress(OSError):
            os.utime(self.path)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]
