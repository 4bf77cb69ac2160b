"""Blosc compression of chunks, and the choice of it from trial samples."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks.chunk_file import CHECKSUM, Buffer, Damage, view_of

CODECS = ("lz4", "zstd", "none")
_LEVELS = {"lz4": 9, "zstd": 3}  # at 9, lz4 halves a sparse raster, which then also decodes sooner than at 5
# Levels at which dense numbers are written and read sooner, each with the growth in bytes that it may cost.
_QUICK_LZ4 = {1: 1.05, 6: 1.1}
_LEVEL_TRIAL = 1 << 18  # bytes of a chunk
_SMALLEST = {"lz4": 1024, "zstd": 256}  # bytes a sample, below which the call costs more than it saves
_Unpack = Callable[..., tuple[int, ...]]
_sizes: _Unpack = struct.Struct("<4xI4xI").unpack_from  # of a Blosc frame: its content's, and its own
_blocks: _Unpack = struct.Struct("<2xB5xI4xI").unpack_from  # its flags, its block size, and its first block's start
_FRAME_HEADER = 16  # bytes
_STORED = 2  # the flag of a frame whose content did not compress
_WORTH_A_TARGET = 64 << 10  # bytes. Below this, a copy costs less than numcodecs' check of where to decompress to.
_TRUSTED = 4 << 20  # bytes. A frame that claims more is checked before they are allocated. No block is longer.


@cache
def blosc() -> ModuleType:
    from numcodecs import blosc

    # With threads, Blosc uses one global context, which is safe neither across threads nor across a fork.
    blosc.use_threads = False
    module: ModuleType = blosc
    return module


@cache
def _takes_typesize() -> bool:
    """Older versions of numcodecs shuffle only what is a whole number of elements."""
    try:
        blosc().compress(bytes(9), b"lz4", 1, 1, 0, typesize=4)
    except TypeError:
        return False
    return True


class Codec(NamedTuple):
    name: str = "none"
    shuffle: int = 0  # the element size to byte-shuffle by, or 0

    def compress(self, raw: Buffer, level: int = 0) -> bytes:
        """A Blosc frame. Not for the codec "none", whose chunks are stored as they are."""
        # Blosc takes the element size from the buffer.
        data = np.frombuffer(raw, np.uint8)
        options = {}
        if self.shuffle and not data.size % self.shuffle:
            data = data.view(f"u{self.shuffle}")
        elif self.shuffle and _takes_typesize():  # a record that ends in a mask
            options["typesize"] = self.shuffle
        level = level or _LEVELS[self.name]
        frame: bytes = blosc().compress(data, self.name.encode(), level, int(self.shuffle > 0), 0, **options)
        return frame

    def zarr(self) -> list[dict[str, object]]:
        if self.name == "none":
            return []
        settings = {"cname": self.name, "clevel": _LEVELS[self.name], "blocksize": 0}
        shuffle = {"shuffle": "shuffle" if self.shuffle else "noshuffle", "typesize": self.shuffle or 1}
        return [{"name": "blosc", "configuration": settings | shuffle}]


def choose(name: str, trials: Sequence[Buffer], element: int) -> Codec:
    """The codec for an array whose first chunks are `trials`: each step must save enough to pay for its time."""
    raw = sum(view_of(trial).nbytes for trial in trials)
    if name == "none" or raw < _SMALLEST[name] * len(trials):
        return Codec()
    steps = [(Codec(name), 0.9)]  # each with the share of the best size so far that it must get under
    if element != 1:
        steps.append((Codec(name, element), 0.8 if name == "lz4" else 0.95))
    best, best_size = Codec(), raw
    for codec, worth in steps:
        size = sum(len(codec.compress(trial)) for trial in trials)
        if size < worth * best_size:
            best, best_size = codec, size
    return best


def choose_level(codec: Codec, trials: Sequence[Buffer]) -> int:
    """The quickest level that costs few more bytes than the full one. 0 means the full one. Readers need no level."""
    if codec.name != "lz4":
        return 0
    starts = [np.frombuffer(trial, np.uint8)[:_LEVEL_TRIAL] for trial in trials]

    def size_at(level: int) -> int:
        return sum(len(codec.compress(start, level)) for start in starts)

    full = size_at(0)
    if 4 * full < sum(map(len, starts)):  # for sparse data, the full level is the quickest too
        return 0
    return next((level for level, growth in _QUICK_LZ4.items() if size_at(level) < growth * full), 0)


def decompress(chunk: Buffer, limit: int, out: NDArray[np.generic] | None = None) -> NDArray[np.generic]:
    """The content of a chunk that still ends in its checksum: at most `limit` bytes, or exactly those of `out`."""
    size = content_size(chunk, limit)
    if out is None:
        out = np.empty(size, np.uint8)
    elif size != out.nbytes:
        raise Damage("holds a chunk of the wrong size")
    decompress_into(chunk, out.data.cast("B"))
    return out


def content_size(chunk: Buffer, limit: int) -> int:
    """How many bytes a chunk decompresses to, once it is known that they are safe to allocate."""
    try:
        size, framed = _sizes(chunk)
        if size > limit or framed != len(chunk) - CHECKSUM or (size > _TRUSTED and not _has_room(chunk, size)):
            raise Damage("holds a chunk of the wrong size")
    except struct.error as error:
        raise Damage("holds a chunk that does not decompress") from error
    return size


def decompress_into(chunk: Buffer, out: memoryview) -> None:
    """`out` has `content_size` bytes."""
    try:
        if len(out) < _WORTH_A_TARGET:
            out[:] = blosc().decompress(chunk)
        else:
            blosc().decompress(chunk, out)
    except (RuntimeError, ValueError) as error:
        raise Damage("holds a chunk that does not decompress") from error


def _has_room(chunk: Buffer, size: int) -> bool:
    """Whether a frame lists as many blocks as `size` bytes need."""
    flags, block, first = _blocks(chunk)
    if flags & _STORED:
        return size < len(chunk)
    if not 0 < block <= _TRUSTED:
        return False
    table_end = _FRAME_HEADER + 4 * -(-size // block)
    return first == table_end and first < len(chunk)
