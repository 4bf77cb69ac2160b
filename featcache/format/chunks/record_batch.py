"""A batch's records, decoded together: no Python object is made for one sample's field.

The records are decompressed end to end into one buffer that is used again for the next batch. If all have one
structure, their shapes are parsed at once, and each field is copied from there straight into its padded batch.
"""

from __future__ import annotations

import math
import struct
from binascii import unhexlify
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks import record
from featcache.format.chunks.chunk_file import CHECKSUM, Chunk, Damage, view_of
from featcache.format.chunks.codec import content_size, decompress_into
from featcache.format.chunks.values import DTYPES, MAX_RECORD, Structure, assembler, converter, is_leaf, leaves

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]

_ALIGN = 64  # bytes
_LONG = 2048  # bytes of a padded run, from which a call for each costs less than copying them all twice
_SHORT_MASK = 256  # below this length, rows are looked up in a table
_DIGITS = 8  # of an axis in a header
_ONE = b"00000001"


class Scratch:
    """The memory for one batch's records at a time. New pages would cost about as much as the decoding."""

    def __init__(self) -> None:
        self.data: Bytes = np.empty(0, np.uint8)
        self._view = view_of(self.data)
        self._used = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Scratch, ()

    def clear(self) -> None:
        self._used = 0

    def add(self, chunk: Chunk, is_compressed: bool) -> tuple[int, int]:
        """Put a verified chunk's record at the end. Returns its start and its end."""
        size = content_size(chunk, MAX_RECORD + record.PREFIX) if is_compressed else len(chunk) - CHECKSUM
        start = self._used
        end = start + size
        if end + _LONG > len(self._view):  # short runs are read with what lies behind them
            larger = np.empty(2 * (end + _LONG), np.uint8)
            larger[:start] = self.data[:start]
            self.data = larger
            self._view = view_of(larger)
        if is_compressed:
            decompress_into(chunk, self._view[start:end])
        else:
            self._view[start:end] = view_of(chunk)[:size]
        self._used = end + -end % _ALIGN
        return start, end


def _items(data: Bytes, width: int) -> NDArray[np.void]:
    """Overlapping items of `width` bytes, of which one begins at every byte. One index then gathers many runs."""
    return np.ndarray(len(data) - width + 1, f"V{width}", data, 0, (1,))


@lru_cache(256)
def _ramps(longest: int) -> NDArray[np.bool_]:
    """Row n begins with n times True."""
    return np.tri(longest + 1, longest, -1, np.bool_)


def mask_of(lengths: Ints, longest: int, out: NDArray[np.bool_] | None = None) -> NDArray[np.bool_]:
    """Shape (n, longest): True up to each length."""
    if longest < _SHORT_MASK:
        return _ramps(longest).take(lengths, 0, out, "clip")
    mask: NDArray[np.bool_] = np.less(np.arange(longest, dtype=np.uint32), lengths.astype(np.uint32)[:, None], out)
    return mask


def fill_with(out: NDArray[Any], filler: float) -> None:
    if filler:
        out.fill(filler)
    else:
        out.view(np.uint8).fill(0)  # Bytes are filled by memset.


class Extents(NamedTuple):
    """The shapes of a batch's arrays for one field, by axis."""

    lengths: Ints  # (rank, samples)
    shortest: list[int]
    longest: list[int]

    @classmethod
    def of(cls, arrays: Sequence[NDArray[Any]]) -> Extents:
        """They have one rank."""
        lengths = list(zip(*[array.shape for array in arrays]))
        return cls(np.array(lengths, np.int64), list(map(min, lengths)), list(map(max, lengths)))


class _Node(NamedTuple):
    """A place in a structure."""

    structure: Structure
    first: int  # the number of its first leaf


class _Blueprint:
    """What all records of one structure have in common."""

    def __init__(self, start: bytes) -> None:
        self.structure, nodes = record.structure_in(start)
        if self.structure[0] != "dict" or not all(is_leaf(*node) for node in nodes):
            raise ValueError("an impossible structure")
        assembler(self.structure)  # which checks the containers
        self.nodes = nodes
        order = record.widest_first(nodes)
        self.stored_at = np.argsort(order).tolist()  # each leaf's place among the record's arrays
        self.axes = [slice(0)] * len(nodes)  # each leaf's, among all
        self.axis_count = 0
        for leaf in order:
            self.axes[leaf] = slice(self.axis_count, self.axis_count + nodes[leaf][2])
            self.axis_count += nodes[leaf][2]
        # For each array in the record, its axes. The rest of its row is the place of a 1.
        self.factors = np.full((len(nodes), max((rank for _, _, rank in nodes), default=0)), self.axis_count)
        for row, leaf in zip(self.factors, order):
            row[: nodes[leaf][2]] = range(self.axes[leaf].start, self.axes[leaf].stop)
        self.item_sizes = np.array([DTYPES[nodes[leaf][1]].itemsize for leaf in order], float)
        structure_length = len(start) + len(record.SHAPES)
        self.split_heads = struct.Struct(f"<8xQ{structure_length}s{_DIGITS * self.axis_count}s").iter_unpack
        self.head_length = record.PREFIX + structure_length + _DIGITS * self.axis_count
        self._children: dict[int, dict[Any, _Node]] = {}

    def children(self, node: _Node) -> dict[Any, _Node]:
        """Of a dict, by key."""
        if id(node.structure) not in self._children:
            found = {}
            first = node.first
            for key, child in zip(*node.structure[1:]):
                found[key] = _Node(child, first)
                first += len(leaves(child))
            self._children[id(node.structure)] = found
        return self._children[id(node.structure)]


_blueprint = lru_cache(16)(_Blueprint)


class _Parsed(NamedTuple):
    blueprint: _Blueprint
    data: Bytes
    axes: Ints  # (axes, records)
    shortest: list[int]  # of each axis
    longest: list[int]
    starts: Ints  # (arrays, records), in `data`
    tensors: bool


def parse(data: Bytes, starts: Ints, ends: Ints, tensors: bool) -> RecordColumn | None:
    """The records at these places as one column. None if their structures differ, or if any is malformed."""
    try:
        blueprint = _blueprint(record.start_of(data[starts[0] : ends[0]]))
        width = blueprint.head_length
        # A record that is shorter than this then fails the check of its header's length.
        heads = blueprint.split_heads(_items(data, width)[starts].tobytes())
        header_lengths, structures, digits = zip(*heads)
        if structures.count(structures[0]) < len(starts) or min(header_lengths) < width - record.PREFIX:
            return None
        # Each record's axes are followed by a 1.
        numbers = np.frombuffer(unhexlify(_ONE.join((*digits, b""))), ">u4").reshape(len(starts), -1)
    except record.MALFORMED:
        return None
    axes = numbers.T.astype(np.int64, order="C")
    # In floats, no product or sum wraps round, and those that pass the check are exact.
    with np.errstate(all="ignore"):
        sizes = axes.astype(float).take(blueprint.factors, axis=0).prod(axis=1) * blueprint.item_sizes[:, None]
        array_ends = sizes.cumsum(axis=0)
        array_ends += np.array(header_lengths, float) + (starts + record.PREFIX)
    if not (array_ends[-1:] <= ends).all():
        return None
    extremes = axes.min(axis=1).tolist(), axes.max(axis=1).tolist()
    parsed = _Parsed(blueprint, data, axes, *extremes, (array_ends - sizes).astype(np.int64), tensors)
    return RecordColumn(parsed, _Node(blueprint.structure, 0))


class RecordColumn:
    """One place in the structure of a batch's records. It is good only until the scratch memory is cleared."""

    def __init__(self, parsed: _Parsed, node: _Node) -> None:
        self._parsed = parsed
        self._node = node
        self.kind: str = node.structure[0]

    def __len__(self) -> int:
        return int(self._parsed.axes.shape[1])

    def fields(self) -> dict[Any, RecordColumn]:
        """Of a dict."""
        children = self._parsed.blueprint.children(self._node)
        return {key: RecordColumn(self._parsed, child) for key, child in children.items()}

    def values(self) -> list[Any]:
        """Each sample's value, in memory of its own."""
        try:
            count = len(leaves(self._node.structure))
            columns = [self._leaf_values(self._node.first + place) for place in range(count)]
            assemble = assembler(self._node.structure)
        except record.MALFORMED as error:
            raise Damage("holds a malformed record") from error
        if assemble is next:
            return columns[0]
        return [assemble(iter(row)) for row in (zip(*columns) if columns else [()] * len(self))]

    def _leaf_values(self, leaf: int) -> list[Any]:
        kind, dtype, _ = self._parsed.blueprint.nodes[leaf]
        arrays = LeafArrays(self._parsed, leaf)
        if kind in ("bool", "int", "float"):
            return list(_items(arrays.data, arrays.dtype.itemsize)[arrays.starts].view(dtype).tolist())
        own = [array.copy() for array in arrays] if kind == "array" else list(arrays)
        convert = converter(kind, dtype, self._parsed.tensors)
        return list(map(convert, own)) if convert else own

    def arrays(self) -> LeafArrays | None:
        """Where its values are arrays with axes, or lists of numbers, which a batch holds just as they are stored."""
        if self.kind not in ("array", "numbers"):
            return None
        _, dtype, rank = self._node.structure
        return LeafArrays(self._parsed, self._node.first) if rank and dtype != "bfloat16" else None


class LeafArrays:
    """Each sample's array for one leaf."""

    def __init__(self, parsed: _Parsed, leaf: int) -> None:
        blueprint = parsed.blueprint
        self.data = parsed.data
        self.dtype: np.dtype[Any] = DTYPES[blueprint.nodes[leaf][1]]
        own = blueprint.axes[leaf]
        self.extents = Extents(parsed.axes[own], parsed.shortest[own], parsed.longest[own])
        self.starts = parsed.starts[blueprint.stored_at[leaf]]

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for shape, start in zip(self.extents.lengths.T.tolist(), self.starts.tolist()):
            yield np.ndarray(shape, self.dtype, self.data, start)

    def pad_into(self, out: NDArray[Any], axis: int | None, filler: float) -> None:
        """Fill a contiguous (samples, *longest), where no axis varies but this one, if any.

        An array is a run of bytes for each index of the axes before it.
        """
        if not out.size:
            return
        has_padding = axis is not None
        axis = axis or 0
        longest = out.shape[1 + axis]
        step = math.prod(out.shape[2 + axis :]) * out.itemsize
        width = longest * step
        lengths = self.extents.lengths[axis]
        starts = self.starts
        if (runs := math.prod(out.shape[1 : 1 + axis])) > 1:
            starts = (starts[:, None] + lengths[:, None] * np.arange(0, runs * step, step)).ravel()
            lengths = lengths.repeat(runs)
        target = out.data.cast("B")
        if width < _LONG:
            found = _items(self.data, width)[starts]
            if not has_padding:
                target[:] = found.view(np.uint8).data
                return
            fill_with(out, filler)
            np.copyto(
                np.frombuffer(target, f"V{step}"), found.view(f"V{step}"), where=mask_of(lengths, longest).ravel()
            )
            return
        blank = np.array(filler, out.dtype).tobytes() if filler else bytes(out.itemsize)
        source = view_of(self.data)
        padding = memoryview(blank * (width // out.itemsize))
        for at, start, size in zip(range(0, len(target), width), starts.tolist(), (lengths * step).tolist()):
            target[at : at + size] = source[start : start + size]
            target[at + size : at + width] = padding[size:]
