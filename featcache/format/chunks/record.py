"""A ragged or nested value as one safetensors record.

The header's metadata holds the structure and, as fixed-width hex, the shapes. So the reader parses JSON once
for each structure, not once for each sample; the rest of the header is for other safetensors readers.
"""

from __future__ import annotations

import json
import struct
from binascii import hexlify, unhexlify
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import add
from typing import Any, Callable

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks.chunk_file import Buffer, Damage, view_of
from featcache.format.chunks.values import (
    DTYPES,
    MAX_RECORD,
    Structure,
    assembler,
    converter,
    is_leaf,
    leaves,
    too_large,
)

PREFIX = 16  # bytes before the JSON header: vlen-bytes' item count and length, then safetensors' header length
_prefix = struct.Struct("<IIQ")
_header_length: Callable[..., tuple[int, ...]] = struct.Struct("<8xQ").unpack_from
_START = b'{"__metadata__":{"structure":'
SHAPES = b',"shapes":"'
_LONG = 1 << 14  # bytes of a long structure
_MANY = 512  # about as many arrays as that has
_CODES = {"bool": "BOOL", "bfloat16": "BF16"}
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, struct.error)


def widest_first(nodes: list[Structure]) -> list[int]:
    """The order of the arrays in a record. safetensors allows no gaps, and this order aligns each without any."""
    return sorted(range(len(nodes)), key=lambda place: -DTYPES[nodes[place][1]].itemsize)


class Template:
    """How the records of one structure begin. Its arrays follow, in `order`."""

    def __init__(self, structure: Structure) -> None:
        found = leaves(structure)
        self.order = widest_first([node for _, node in found])
        self._steps = [(place, DTYPES[found[place][1][1]].itemsize) for place in self.order]
        entries = []
        taken = {"__metadata__"}
        for place, item_size in self._steps:
            path, (_, dtype, rank) = found[place]
            name = ".".join(str(step[0] if isinstance(step, tuple) else step) for step in path)
            name = name.encode("utf-8", "backslashreplace").decode()
            while name in taken:
                name += f"#{place}"
            taken.add(name)
            code = _CODES.get(dtype) or dtype[0].upper() + str(item_size * 8)
            name = json.dumps(name).replace("%", "%%")
            shape = ",".join(["%d"] * rank)
            entries.append(f',{name}:{{"dtype":"{code}","shape":[{shape}],"data_offsets":[%d,%d]}}')
        self._start = _START + json.dumps(json.dumps(structure, separators=(",", ":"))).encode() + SHAPES
        self._entries = ('"}' + "".join(entries) + "}").encode()
        self._pack_axes = struct.Struct(f">{sum(node[2] for _, node in found)}I").pack

    def head(self, shapes: Sequence[tuple[int, ...]]) -> bytes:
        """All of a record that comes before its arrays, which have these shapes in the order of the structure."""
        axes: list[int] = []
        numbers: list[int] = []
        size = 0
        for place, item_size in self._steps:
            shape = shapes[place]
            axes += shape
            numbers += shape
            numbers += (size, size := size + prod(shape) * item_size)
        return self._framed(self._pack_axes(*axes), tuple(numbers), size)

    def heads(self, axes: Sequence[Sequence[Sequence[int]]], sizes: Sequence[Sequence[int]]) -> list[bytes]:
        """`head` for many records that have some axis. Each array has a row of lengths an axis, and one of sizes."""
        stored: list[Sequence[int]] = []
        numbers: list[Sequence[int]] = []
        ends = [0] * len(sizes[0])
        for place in self.order:
            stored += axes[place]
            numbers += axes[place]
            numbers += (ends, ends := list(map(add, ends, sizes[place])))
        return list(map(self._framed, map(self._pack_axes, *stored), zip(*numbers), ends))

    def _framed(self, axes: bytes, numbers: tuple[int, ...], size: int) -> bytes:
        header = self._start + hexlify(axes) + self._entries % numbers
        header += b" " * (-len(header) % 8)
        if size + len(header) > MAX_RECORD:
            raise too_large(size + len(header))
        return _prefix.pack(1, 8 + len(header) + size, len(header)) + header


def template_of(structure: Structure, arrays: int) -> Template:
    """For a structure with that many arrays."""
    return (_template if arrays < _MANY else _long_template)(structure)


def encode(structure: Structure, arrays: list[NDArray[Any]]) -> bytes:
    """The record, framed as a Zarr vlen-bytes chunk of one item."""
    template = template_of(structure, len(arrays))
    parts: list[Any] = [template.head([array.shape for array in arrays]), *[arrays[place] for place in template.order]]
    return b"".join(parts)


def _make_parser(start: bytes, tensors: bool) -> Callable[[bytes, int, Buffer, int], object]:
    structure = json.loads(json.loads(start[len(_START) :]))
    nodes = [node for _, node in leaves(structure)]
    if not all(is_leaf(*node) for node in nodes):
        raise ValueError("an impossible leaf")
    steps = []  # for each array in the record: its place in the structure, its axes among all, and its dtype
    axis_count = 0
    for place in widest_first(nodes):
        _, dtype, rank = nodes[place]
        steps.append((place, slice(axis_count, axis_count + rank), DTYPES[dtype]))
        axis_count += rank
    converts = [(place, converter(kind, dtype, tensors)) for place, (kind, dtype, _) in enumerate(nodes)]
    needed = [(place, convert) for place, convert in converts if convert]
    # `parse` runs for every sample, so all that it needs is looked up here.
    unpack = struct.Struct(f">{axis_count}I").unpack
    digits = 8 * axis_count
    assemble = assembler(structure)
    count = len(nodes)
    view = np.ndarray

    def parse(header: bytes, at: int, buffer: Any, offset: int) -> object:
        shapes = unpack(unhexlify(header[at : at + digits]))
        values: list[Any] = [None] * count
        for place, axes, dtype in steps:
            values[place] = array = view(shapes[axes], dtype, buffer, offset)
            offset += array.nbytes
        for place, convert in needed:
            values[place] = convert(values[place])
        return assemble(iter(values))

    return parse


# Where dict keys or list lengths are data, every sample has its own structure, and these would fill the memory.
_parser = lru_cache(256)(_make_parser)
_long_parser = lru_cache(4)(_make_parser)
_template = lru_cache(256)(Template)
_long_template = lru_cache(4)(Template)


def decode(buffer: Buffer, tensors: bool = False) -> Any:
    """The value in a framed record. Its arrays are views of `buffer`, so no size in it can cause an allocation."""
    try:
        end = PREFIX + _header_length(buffer)[0]
        header = view_of(buffer)[PREFIX:end].tobytes()
        split = header.index(SHAPES)
        parse = (_parser if split < _LONG else _long_parser)(header[:split], tensors)
        return parse(header, split + len(SHAPES), buffer, end)
    except MALFORMED as error:
        raise Damage("holds a malformed record") from error


def decode_features(buffer: Buffer, tensors: bool) -> dict[str, Any]:
    """The value in a shard's record."""
    features = decode(buffer, tensors)
    if type(features) is not dict:
        raise Damage("holds a malformed record")
    return features


def start_of(buffer: Buffer) -> bytes:
    """The part of a record's header that holds its structure. `SHAPES` follows, and then their digits."""
    header = view_of(buffer)[PREFIX : PREFIX + _header_length(buffer)[0]].tobytes()
    return header[: header.index(SHAPES)]


def unpack(buffer: Buffer) -> tuple[Structure, list[NDArray[Any]]]:
    """What `encode` was given for a record that is known to be sound."""
    end = PREFIX + _header_length(buffer)[0]
    header = view_of(buffer)[PREFIX:end].tobytes()
    split = header.index(SHAPES)
    structure, nodes = (_short_structure_in if split < _LONG else structure_in)(header[:split])
    digits = header[split + len(SHAPES) :].partition(b'"')[0]
    axes = iter(struct.unpack(f">{len(digits) // 8}I", unhexlify(digits)))
    arrays: list[Any] = [None] * len(nodes)
    for place in widest_first(nodes):
        _, dtype, rank = nodes[place]
        arrays[place] = np.ndarray([next(axes) for _ in range(rank)], DTYPES[dtype], view_of(buffer), end)
        end += arrays[place].nbytes
    return structure, arrays


def structure_in(start: bytes) -> tuple[Structure, list[Structure]]:
    """The structure in the start of a header, and its leaves."""

    def as_tuples(node: Any) -> Any:
        return tuple(map(as_tuples, node)) if type(node) is list else node

    structure = as_tuples(json.loads(json.loads(start[len(_START) :])))
    return structure, [node for _, node in leaves(structure)]


_short_structure_in = lru_cache(256)(structure_in)
