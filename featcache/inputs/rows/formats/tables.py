"""The rows of Arrow tables and Parquet files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from featcache.errors import Error
from featcache.inputs.rows.formats.reader import Lane, Mark, RowReader, Unreadable
from featcache.job.blocks import Deferred

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 4096


class TableReader(RowReader["pa.Table"]):
    """`between` gives a table's rows from one number to another."""

    def __init__(self, between: Callable[[int, int], pa.Table], schema: pa.Schema, length: int) -> None:
        self.header = ascii([(field.name, str(field.type)) for field in schema])
        self.columns = schema.names
        self._between = between
        self._length = length
        self._row = 0

    def tell(self) -> Mark:
        return Mark(self._row)

    def seek(self, mark: Mark) -> None:
        self._row = mark.offset

    def take(self, count: int, most_bytes: float) -> pa.Table:
        table = self._between(self._row, min(self._row + count, self._length))
        self._row += len(table)
        return table

    def lanes(self, taken: pa.Table) -> list[Lane]:
        by_column = (zip(*map(_lanes, filter(len, column.chunks))) for column in taken.columns)
        return [b"".join(pieces) for lanes in by_column for pieces in lanes]

    def rows(self, taken: pa.Table) -> Iterator[object]:
        return dicts_of(taken)


def dicts_of(table: pa.Table) -> Iterator[object]:
    """A value that Python has no form for, such as the year 20,000, fails only its own row."""
    try:
        rows: list[object] = table.to_pylist()
    except (ValueError, OverflowError) as error:
        if len(table) == 1:
            fault = Error(f"The row has a value that Python cannot hold ({error}). Correct it, or cast its column.")
            return iter([Deferred.failing(fault)])
        return (row for at in range(len(table)) for row in dicts_of(table.slice(at, 1)))
    return iter(rows)


def _lanes(array: pa.Array) -> list[Lane]:
    """Its values alone: not the padding of its buffers, nor what lies under its nulls or outside its slice."""
    import pyarrow as pa

    if isinstance(array, pa.ExtensionArray):
        return _lanes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _lanes(array.dictionary_decode())
    kind = array.type
    if pa.types.is_null(kind):
        return [bytes(len(array))]
    if str(kind) in ("string_view", "binary_view"):
        return _lanes(array.cast(pa.large_binary()))
    valid: Lane = b"\1" * len(array)
    if array.null_count:
        valid = _numbers(array.is_valid().cast(pa.uint8()))
        array = array.drop_null()
    if pa.types.is_boolean(kind):
        return [valid, _numbers(array.cast(pa.uint8()))]
    if pa.types.is_struct(kind):
        return [valid, *(lane for field in array.flatten() for lane in _lanes(field))]
    if pa.types.is_fixed_size_list(kind):
        return [valid, *_lanes(array.flatten())]
    is_text = str(kind) in ("string", "binary", "large_string", "large_binary")
    if is_text or isinstance(array, (pa.ListArray, pa.LargeListArray)):
        offsets = np.zeros(1, np.int64)
        if len(array):
            dtype = np.dtype(np.int64 if str(kind).startswith("large_") else np.int32)
            offsets = np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)
        lengths = (offsets[1:] - offsets[:-1]).tobytes()
        start, end = int(offsets[0]), int(offsets[-1])
        if is_text:
            return [valid, lengths, _bytes_of(array.buffers()[2], start, end)]
        return [valid, lengths, *_lanes(array.values[start:end])]
    if pa.types.is_nested(kind) or pa.types.is_run_end_encoded(kind):
        return [valid, "".join(f"{value!a}\0" for value in array.to_pylist()).encode()]
    return [valid, _numbers(array)]


def _numbers(array: pa.Array) -> Lane:
    width = array.type.bit_width // 8
    return _bytes_of(array.buffers()[1], array.offset * width, (array.offset + len(array)) * width)


def _bytes_of(buffer: pa.Buffer, start: int, end: int) -> Lane:
    return memoryview(buffer).cast("B")[start:end] if end > start else b""


@contextmanager
def _decoding() -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise Unreadable(f"is cut off, damaged or no Parquet ({str(error).splitlines()[0]})") from None


class ParquetReader(TableReader):
    """It holds a few batches at a time, however large a row group is. It enters the file at a row group's start."""

    def __init__(self, file: BinaryIO) -> None:
        import pyarrow.parquet as pq

        with _decoding():
            self._file = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        metadata = self._file.metadata
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        self._row_bytes = max(1.0, sum(group.total_byte_size for group in groups) / max(1, metadata.num_rows))
        self._schema = self._file.schema_arrow
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch | None = None
        self._batch_start = self._batch_end = 0
        super().__init__(self._read, self._schema, metadata.num_rows)

    def take(self, count: int, most_bytes: float) -> pa.Table:
        return super().take(int(min(count, 1 + most_bytes / self._row_bytes)), most_bytes)

    def _read(self, start: int, end: int) -> pa.Table:
        import pyarrow as pa

        pieces = []
        with self.noting_damage(), _decoding():
            while start < end and not self.damage:
                pieces.append(self._batch_with(start).slice(start - self._batch_start, end - start))
                start += len(pieces[-1])
        return pa.Table.from_batches(pieces, self._schema)

    def _batch_with(self, row: int) -> pa.RecordBatch:
        group = int(self._starts.searchsorted(row, "right")) - 1
        first = int(self._starts[group])
        if self._batch is None or not first <= self._batch_start <= row:
            size = int(min(_BATCH_ROWS, 1 + _BATCH_BYTES / self._row_bytes))
            self._batches = self._file.iter_batches(size, [group], use_threads=False)
            self._batch_start = self._batch_end = first
        while self._batch_end <= row:
            self._batch = next(self._batches, None)
            if self._batch is None:
                raise Unreadable("has fewer rows than its footer says")
            self._batch_start, self._batch_end = self._batch_end, self._batch_end + len(self._batch)
        return self._batch
