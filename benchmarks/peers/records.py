"""Samples as bytes, for the peers that store bytes fastest. Decoding copies nothing, so its arrays are read-only."""

from __future__ import annotations

import marshal
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.peers.workloads import Sample, Workload


def encode(sample: Sample) -> bytes:
    """A header's length, the header, then the arrays, each on an eight-byte boundary."""
    numbers, arrays, parts, offset = {}, [], [], 0
    for name, value in sample.items():
        if isinstance(value, (int, float)):
            numbers[name] = value
        else:
            arrays.append((name, value.dtype.char, value.shape, offset))
            gap = bytes(-value.nbytes % 8)
            parts += [np.ascontiguousarray(value), gap]
            offset += value.nbytes + len(gap)
    header = marshal.dumps((numbers, arrays))
    header += bytes(-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, *parts])


def decode(record: Any) -> Sample:
    start = 8 + int.from_bytes(record[:8], "little")
    sample, arrays = marshal.loads(record[8:start])
    for name, dtype, shape, offset in arrays:
        sample[name] = np.ndarray(shape, dtype, record, start + offset)
    return sample


def to_columns(workload: Workload, samples: list[Sample]) -> dict[str, list[bytes]]:
    """Binary columns for a columnar store: one for each field if all shapes are fixed, else one of whole records."""
    if workload.fixed:
        return {name: [np.asarray(sample[name]).tobytes() for sample in samples] for name in workload.fields}
    return {"record": [encode(sample) for sample in samples]}


def from_row(workload: Workload, table: Any) -> Sample:
    """The sample in an Arrow table of one row. Its bytes are copied once: a view of a mapped file has read nothing."""
    values = [column[0].as_py() for column in table.columns]
    if not workload.fixed:
        return decode(values[0])
    return {
        name: np.ndarray(shape, dtype, data) for (name, (dtype, shape)), data in zip(workload.fields.items(), values)
    }


def from_table(workload: Workload, table: Any) -> list[Sample] | dict[str, list[np.ndarray]]:
    """An Arrow table's rows as samples or, if all shapes are fixed, each field as runs of rows. Both are views."""
    if not workload.fixed:
        runs = map(_contents, table["record"].chunks)
        return [decode(data[start:end]) for data, edges in runs for start, end in zip(edges, edges[1:])]
    fields = {}
    for name, (dtype, shape) in workload.fields.items():
        # Joining small rows in Arrow costs less than making a view of each.
        chunks = [table[name].combine_chunks()] if math.prod(shape) < 1000 else table[name].chunks
        runs = map(_contents, chunks)
        fields[name] = [np.ndarray((len(edges) - 1, *shape), dtype, data, edges[0]) for data, edges in runs]
    return fields


def _contents(chunk: Any) -> tuple[memoryview, Sequence[int]]:
    """A binary Arrow array's bytes, and where in them each value starts and the last ends."""
    _, *offsets, data = chunk.buffers()
    edges = memoryview(offsets[0]).cast("i") if offsets else range(0, len(data) + 1, chunk.type.byte_width)
    return memoryview(data).cast("B"), edges[chunk.offset : chunk.offset + len(chunk) + 1]
