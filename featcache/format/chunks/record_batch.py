"""A batch's records, decoded together: no Python object is made for one sample's field.

The records are decompressed end to end into one buffer that is used again for the next batch. If all have one
structure, their shapes are parsed at once, and each field is copied from there straight into its padded batch.
"""

from __future__ import annotations

from binascii import unhexlify
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from featcache.format.chunks import record
from featcache.format.chunks.chunk_file import CHECKSUM, Chunk, Damage, view_of
from featcache.format.chunks.codec import content_size, decompress_into
from featcache.format.chunks.padding import LONG_RUN, Bytes, Extents, Ints, LeafArrays, items_of
from featcache.format.chunks.values import DTYPES, MAX_RECORD, Structure, assembler, converter, is_leaf, leaves

_ALIGN = 64  # bytes
_LARGEST = MAX_RECORD + record.PREFIX
_DIGITS = 8  # of an axis in a header


class Scratch:
    """The memory for one batch's records at a time. New pages would cost about as much as the decoding."""

    def __init__(self) -> None:
        self.data: Bytes = np.empty(0, np.uint8)
        self._used = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Scratch, ()

    def clear(self) -> None:
        self._used = 0

    def add(self, chunks: Iterable[Chunk], is_compressed: bool) -> list[int]:
        """Put verified chunks' records at the end. Returns their starts and ends by turns."""
        edges: list[int] = []
        start, view = self._used, view_of(self.data)
        room = len(view) - LONG_RUN  # short runs are read with what lies behind them
        for chunk in chunks:
            size = content_size(chunk, _LARGEST) if is_compressed else len(chunk) - CHECKSUM
            end = start + size
            if end > room:
                self.data = np.empty(2 * (end + LONG_RUN), np.uint8)
                kept, view = view[:start], view_of(self.data)
                view[: len(kept)] = kept
                room = len(view) - LONG_RUN
            if is_compressed:
                decompress_into(chunk, view[start:end])
            else:
                view[start:end] = view_of(chunk)[:size]
            edges += start, end
            start = end + -end % _ALIGN
        self._used = start
        return edges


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
        # For each array in the record, a column with its axes' places. The rest of it has the place of a 1.
        self.factors = np.full((max((rank for _, _, rank in nodes), default=0), len(nodes)), self.axis_count)
        for column, leaf in zip(self.factors.T, order):
            column[: nodes[leaf][2]] = range(self.axes[leaf].start, self.axes[leaf].stop)
        self.item_sizes = np.array([DTYPES[nodes[leaf][1]].itemsize for leaf in order], float)[:, None]
        self.start = start + record.SHAPES
        self.digits_at = record.PREFIX + len(self.start)
        self.head_length = self.digits_at + _DIGITS * self.axis_count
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
    count = len(starts)
    try:
        blueprint = _blueprint(record.start_of(data[starts[0] : ends[0]]))
        width = blueprint.head_length
        # A record that is shorter than this then fails the check of its header's length.
        heads = items_of(data, width)[starts].view(np.uint8).reshape(count, width)
        if heads[:, record.PREFIX : blueprint.digits_at].tobytes() != blueprint.start * count:
            return None
        numbers = np.frombuffer(unhexlify(heads[:, blueprint.digits_at :].tobytes()), ">u4")
    except record.MALFORMED:
        return None
    header_lengths = np.ndarray(count, "<u8", heads, record.PREFIX - 8, (width,))
    axes = np.empty((blueprint.axis_count + 1, count), np.int64)
    axes[:-1] = numbers.reshape(count, blueprint.axis_count).T
    axes[-1] = 1
    # In floats, no product or sum wraps round, and those that pass the check are exact.
    edges = np.empty((len(blueprint.nodes) + 1, count))  # where each array begins, and where the last ends
    edges[0] = header_lengths
    edges[0] += starts + record.PREFIX
    with np.errstate(all="ignore"):
        np.multiply.reduce(axes.astype(float).take(blueprint.factors, 0), 0, out=edges[1:])
        edges[1:] *= blueprint.item_sizes
        np.add.accumulate(edges, 0, out=edges)
    if min(header_lengths.tolist()) < width - record.PREFIX or not all((edges[-1] <= ends).tolist()):
        return None
    extremes = np.minimum.reduce(axes, 1).tolist(), np.maximum.reduce(axes, 1).tolist()
    parsed = _Parsed(blueprint, data, axes, *extremes, edges.astype(np.int64), tensors)
    return RecordColumn(parsed, _Node(blueprint.structure, 0))


class RecordColumn:
    """One place in the structure of a batch's records. It is good only until the scratch memory is cleared."""

    __slots__ = ("_first", "_parsed", "structure")

    def __init__(self, parsed: _Parsed, node: _Node) -> None:
        self._parsed = parsed
        self.structure, self._first = node

    def __len__(self) -> int:
        return int(self._parsed.axes.shape[1])

    def fields(self) -> dict[Any, RecordColumn]:
        """Of a dict."""
        children = self._parsed.blueprint.children(_Node(self.structure, self._first))
        return {key: RecordColumn(self._parsed, child) for key, child in children.items()}

    def values(self) -> list[Any]:
        """Each sample's value, in memory of its own."""
        try:
            count = len(leaves(self.structure))
            columns = [self._leaf_values(self._first + place) for place in range(count)]
            assemble = assembler(self.structure)
        except record.MALFORMED as error:
            raise Damage("holds a malformed record") from error
        if assemble is next:
            return columns[0]
        return [assemble(iter(row)) for row in (zip(*columns) if columns else [()] * len(self))]

    def _leaf_values(self, leaf: int) -> list[Any]:
        kind, dtype, _ = self._parsed.blueprint.nodes[leaf]
        arrays = self._arrays(leaf)
        if kind in ("bool", "int", "float"):
            return list(items_of(arrays.data, arrays.dtype.itemsize)[arrays.starts].view(dtype).tolist())
        own = [array.copy() for array in arrays] if kind == "array" else list(arrays)
        convert = converter(kind, dtype, self._parsed.tensors)
        return list(map(convert, own)) if convert else own

    def arrays(self) -> LeafArrays | None:
        """Where its values are arrays with axes, or lists of numbers, which a batch holds just as they are stored."""
        if self.structure[0] not in ("array", "numbers"):
            return None
        _, dtype, rank = self.structure
        return self._arrays(self._first) if rank and dtype != "bfloat16" else None

    def _arrays(self, leaf: int) -> LeafArrays:
        blueprint, data, axes, shortest, longest, starts, _ = self._parsed
        own = blueprint.axes[leaf]
        extents = Extents(axes[own], shortest[own], longest[own])
        return LeafArrays(data, DTYPES[blueprint.nodes[leaf][1]], extents, starts[blueprint.stored_at[leaf]])
