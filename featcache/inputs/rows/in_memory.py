"""The rows of lists and tables that the caller holds. Each block takes its own rows to a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from featcache.inputs.find import Inputs
from featcache.inputs.rows.formats.reader import Lane, Mark, RowReader
from featcache.inputs.rows.formats.tables import TableReader, dicts_of
from featcache.inputs.rows.keys import KeyColumn, Keying
from featcache.inputs.rows.scan import ScannedBlock, scan_rows
from featcache.inputs.rows.source import Finding, RowSource, as_inputs, blocks_of, refuse_repeated
from featcache.job.blocks import KeyedRow, MapStyleDataset, RowBlock, fresh_copies
from featcache.job.describe.describer import Describer

if TYPE_CHECKING:
    import pyarrow as pa

_NUMPY_BACKED = ("NumpyExtensionArray", "PandasArray")
Between = Callable[[int, int], Any]  # a list or an Arrow table of the rows from one number to another


class _HeldBlock(RowBlock):
    __slots__ = ("_between", "_keying", "_start", "count")

    def __init__(self, between: Between, keying: Keying, start: int, count: int) -> None:
        self._between = between
        self._keying = keying
        self._start = start
        self.count = count

    def __reduce__(self) -> tuple[object, ...]:
        own = partial(_all_of, self._between(self._start, self._start + self.count))
        return _HeldBlock, (own, self._keying, self._start, self.count)

    def rows(self, dataset: MapStyleDataset | None) -> Iterator[KeyedRow]:
        rows = self._between(self._start, self._start + self.count)
        # A job may change its row, and a list may hold one object many times.
        return self._keying.keyed(fresh_copies(rows) if isinstance(rows, list) else dicts_of(rows), self._start)


def _all_of(rows: object, start: int, end: int) -> object:
    return rows


class _ListReader(RowReader[list[object]]):
    def __init__(self, between: Between, columns: Sequence[str] | None) -> None:
        self.columns = columns
        self._between = between
        self._row = 0

    def tell(self) -> Mark:
        return Mark(self._row)

    def seek(self, mark: Mark) -> None:
        self._row = mark.offset

    def take(self, count: int, most_bytes: float) -> list[object]:
        rows: list[object] = self._between(self._row, self._row + count)
        self._row += len(rows)
        return rows

    def lanes(self, taken: list[object]) -> list[Lane]:
        text = Describer(hides_secrets=False).text
        texts = [",".join(map(text, [*row, *row.values()])) if type(row) is dict else text(row) for row in taken]
        return ["\n".join([*texts, ""]).encode("utf-8", "surrogatepass")]

    def rows(self, taken: list[object]) -> Iterator[object]:
        return iter(taken)


class HeldRows(RowSource):
    def __init__(self, reader: Callable[[], RowReader[Any]], between: Between, name: str, key: KeyColumn) -> None:
        super().__init__(key)
        self._reader = reader
        self._between = between
        self._name = name

    def inputs(self, finding: Finding) -> Inputs:
        reader = self._reader()
        self.keying.check(reader.columns, self._name)
        scan = scan_rows(reader, finding.cutting())

        def block(found: ScannedBlock) -> RowBlock:
            return _HeldBlock(self._between, self.keying, found.start, found.size)

        numbering = scan.content if self.keying.column is None else ""
        return as_inputs(blocks_of(scan, self.keying, block), self._name, numbering)


def rows_of_sequence(rows: Any, key: KeyColumn) -> HeldRows:
    def between(start: int, end: int) -> list[object]:
        return list(rows[start:end])

    return HeldRows(partial(_ListReader, between, None), between, f"The {type(rows).__name__}", key)


def rows_of_table(table: pa.Table, key: KeyColumn) -> HeldRows:
    import pyarrow as pa

    def sliced(start: int, end: int) -> pa.Table:
        return table.slice(start, end - start)

    def copied(start: int, end: int) -> pa.Table:
        """The pickle of a slice would hold all of the table's buffers."""
        return pa.Table.from_arrays(
            [pa.concat_arrays(column.chunks) for column in sliced(start, end).columns], schema=table.schema
        )

    refuse_repeated(table.column_names, "The table")
    return HeldRows(partial(TableReader, sliced, table.schema, len(table)), copied, "The table", key)


def rows_of_frame(frame: Any, key: KeyColumn) -> HeldRows:
    """A pandas DataFrame. An index that has a name counts as a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    names = [*named, *frame.columns]
    refuse_repeated(names, "The DataFrame")
    series = [*map(frame.index.get_level_values, named), *(column for _, column in frame.items())]
    # Slicing a DataFrame takes far longer than slicing its columns' arrays.
    columns = [each.to_numpy() if type(each.array).__name__ in _NUMPY_BACKED else each.array for each in series]

    def between(start: int, end: int) -> list[object]:
        return [dict(zip(names, cells)) for cells in zip(*(column[start:end].tolist() for column in columns))]

    return HeldRows(partial(_ListReader, between, names), between, "The DataFrame", key)
