"""The rows of map-style datasets. The workers get the dataset once, and each block only says which rows."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from featcache.errors import UsageError
from featcache.format import document
from featcache.inputs.find import Inputs
from featcache.inputs.rows.formats.tables import TableReader
from featcache.inputs.rows.keys import KeyColumn, Keying
from featcache.inputs.rows.memos import ScanTask
from featcache.inputs.rows.scan import Scan, ScannedBlock, scan_rows, table_of
from featcache.inputs.rows.source import Finding, RowSource, as_inputs, blocks_of
from featcache.job.blocks import Deferred, KeyedRow, MapStyleDataset, RowBlock
from featcache.job.fingerprint.reach import BehindRows
from featcache.job.fingerprint.values import text_of
from featcache.job.insides.dataset_files import files_of
from featcache.job.insides.datasets import length_of
from featcache.job.insides.order import order_of
from featcache.units import show_count, show_size

_LARGE = 256 << 20  # bytes


def check_map_style(dataset: object, function: str) -> None:
    kinds = {cls.__name__ for cls in type(dataset).__mro__}
    name = type(dataset).__name__
    if isinstance(dataset, Mapping):
        advice = f"Give one of its parts, as in dataset[{next(iter(dataset), 'train')!r}]."
        if "DatasetDict" not in name:
            advice = "Give a list of rows or, for a dict of columns, pyarrow.table(columns)."
        raise UsageError(f"{function} cannot number the rows of a {name}. {advice}")
    if "DataLoader" in kinds:
        raise UsageError(f"{function} takes a dataset, and not a DataLoader. Give it loader.dataset.")
    # Those of litData and MosaicML are iterable, and can be indexed too.
    is_only_iterable = "IterableDataset" in kinds and "StreamingDataset" not in kinds and not _indexes_itself(dataset)
    if is_only_iterable or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise UsageError(
            f"{function} needs rows that it can read by number, through __len__ and __getitem__, and a {name} has no "
            "such rows. Give the files that it reads to fc.rows, or write a job that yields each file's samples."
        )


def _indexes_itself(dataset: object) -> bool:
    owner = next((cls for cls in type(dataset).__mro__ if "__getitem__" in vars(cls)), object)
    return not owner.__module__.startswith(("torch.", "datasets."))


class DatasetBlock(RowBlock):
    __slots__ = ("_keying", "_start", "count")

    def __init__(self, keying: Keying, found: ScannedBlock) -> None:
        self._keying = keying
        self._start = found.start
        self.count = found.size

    def rows(self, dataset: MapStyleDataset | None) -> Iterator[KeyedRow]:
        assert dataset is not None
        numbers = range(self._start, self._start + self.count)
        return self._keying.keyed((Deferred(partial(dataset.__getitem__, row)) for row in numbers), self._start)


class DatasetRows(RowSource):
    """To see an item is to compute it, so these rows have no stamps. The dataset is followed, as a job is."""

    def __init__(self, dataset: MapStyleDataset, key: KeyColumn) -> None:
        super().__init__(key)
        self.dataset = dataset
        self.original = dataset  # the caller's, where the workers are given something else

    @cached_property
    def order(self) -> str:
        return order_of(self.original).text

    def behind(self, out: str) -> BehindRows:
        # In a tuple, a number of six digits is not taken for a clock.
        values = {"dataset": self.original, "len(dataset)": (length_of(self.original),)}
        return BehindRows(values, partial(files_of, self.original, out))

    def inputs(self, finding: Finding) -> Inputs:
        length, cutting = length_of(self.original), finding.cutting()
        found = []
        start = 0
        while start < length:
            found.append(ScannedBlock(start, min(cutting.size_at("", start)[0], length - start), 0, 0, 0))
            start += found[-1].size
        blocks = blocks_of(Scan(table_of(found)), self.keying, partial(DatasetBlock, self.keying))
        return as_inputs(blocks, "The dataset", self.order if self.keying.column is None else "")


class HuggingFaceRows(RowSource):
    """Stamped by the Arrow table behind them. The job gets them decoded, formatted and transformed."""

    def __init__(self, dataset: Any, key: KeyColumn) -> None:
        super().__init__(key)
        self.dataset = self._formatted = dataset
        self._transform = dataset.format["format_kwargs"].get("transform")

    def behind(self, out: str) -> BehindRows:
        return BehindRows({"the dataset's transform": self._transform} if self._transform else {})

    def inputs(self, finding: Finding) -> Inputs:
        formatted, cutting = self._formatted, finding.cutting()
        table = formatted.with_format("arrow")
        reader = TableReader(lambda start, end: table[start:end], formatted.data.schema, len(table))
        if not self._transform:
            self.keying.check(reader.columns, "The dataset")
        files = [os.stat(file["filename"]) for file in formatted.cache_files]
        stamp = document.digest(formatted._fingerprint, [(file.st_size, file.st_ctime_ns) for file in files])
        task = ScanTask("", stamp, partial(scan_rows, reader, cutting), lambda scan: scan.follows(cutting, ""))
        size = sum(file.st_size for file in files)
        what = f"{show_count(len(table), 'row')} ({show_size(size)})"
        (scan,) = finding.memos.scans([task], what, is_large=size > _LARGE)
        options = {name: value for name, value in formatted.format["format_kwargs"].items() if name != "transform"}
        form = text_of([formatted.features.to_dict(), {**formatted.format, "format_kwargs": options}])
        blocks = blocks_of(scan._replace(header=scan.header + form), self.keying, partial(DatasetBlock, self.keying))
        return as_inputs(blocks, "The dataset", scan.content if self.keying.column is None else "")
