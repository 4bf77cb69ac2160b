"""`fc.rows`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featcache.errors import UsageError
from featcache.format import layout
from featcache.inputs.filesystem import is_pattern, public
from featcache.inputs.paths_or_items import names_a_folder
from featcache.inputs.rows import datasets, in_memory
from featcache.inputs.rows.files import FileRows
from featcache.inputs.rows.formats import kind_of_file
from featcache.inputs.rows.keys import KeyColumn
from featcache.inputs.rows.source import RowSource
from featcache.job.blocks import RowInputs
from featcache.storage import is_remote, open_store
from featcache.units import show_some

_PROBES = 200  # entries that decide whether a list is one of folders


def rows(source: object, key: str | int | None = None) -> GivenRows:
    """Each row of `source` as an input of `fc.build`, in order, equal rows included.

    `source` is files (a path, a URL, a glob, a folder or a list of files) of JSON Lines, CSV, Parquet, tar or zip; a
    list, a DataFrame or an Arrow table; a map-style dataset; or a cache from `fc.open`. `key` names the column that
    has the samples' keys. Without it they are `<file name>/<row>` or `<row>`, and a cache's samples keep theirs.
    """
    if isinstance(source, RowInputs):
        raise UsageError("fc.rows was given the result of fc.rows. Pass that to fc.build as it is.")
    if not (key is None or isinstance(key, str) or type(key) is int):
        raise UsageError(f"key is {key!r}. Give a column's name. To make keys of your own, return an fc.Sample.")
    if isinstance(source, Iterator) and not hasattr(source, "__getitem__"):
        raise UsageError(
            "fc.rows needs rows that it can read again, and got an iterator. Give a list, such as "
            "sorted(folder.glob(...))."
        )
    if isinstance(source, (str, os.PathLike)):
        source = [source]
    elif not (isinstance(source, (list, tuple)) and source and all(map(_names_rows, source))):
        _refuse_folders(source)
        _held_source(source, key)  # what is wrong with it shows here, and not in the build
        return GivenRows(source, key)
    return GivenRows(None, key, [os.fspath(word) for word in source])


def _names_rows(entry: object) -> bool:
    return isinstance(entry, (str, os.PathLike)) and kind_of_file(os.fspath(entry)) is not None


def _refuse_folders(source: object) -> None:
    """Either may be meant: the tables in them, or their names, as with a list of classes."""
    first = source[:_PROBES] if isinstance(source, (list, tuple)) else []
    texts = [os.fspath(entry) for entry in first if isinstance(entry, (str, os.PathLike))]
    folders = [text for text in texts if names_a_folder(text)]
    paths = [text for text in texts if text in folders or kind_of_file(text)]
    if folders and 2 * len(paths) >= len(first):
        pattern = public(folders[0]).rstrip("/") + "/**/*.jsonl"
        raise UsageError(
            f"fc.rows was given a list of folders ({show_some(list(map(public, folders)), limit=3)}). To read the rows "
            f"in them, give a glob for each, such as {pattern!r}. If the names themselves are the rows, put each "
            "in a dict, such as {'name': ...}."
        )


@dataclass(frozen=True, eq=False, repr=False)
class GivenRows(RowInputs):
    """It has read nothing yet, so it pickles as its source does."""

    held: object
    key: KeyColumn
    words: Sequence[str] = ()

    def __repr__(self) -> str:
        source = show_some(list(map(public, self.words))) or f"a {type(self.held).__name__}"
        return f"<featcache.rows of {source}>"

    def source(self, storage_options: Mapping[str, object] | None) -> RowSource:
        if isinstance(self.held, RowSource):  # fc.cache makes its own
            return self.held
        if len(self.words) == 1 and _is_cache(self.words[0], storage_options):
            from featcache.dataset.dataset import open

            return _held_source(open(self.words[0], storage_options=storage_options), self.key)
        return FileRows(self.words, self.key) if self.words else _held_source(self.held, self.key)


def _is_cache(word: str, storage_options: Mapping[str, object] | None) -> bool:
    if kind_of_file(word) or is_pattern(word) or "{" in word or word.startswith("@") or word == "-":
        return False
    may_be_one = is_remote(word) or os.path.isdir(os.path.expanduser(word))
    return may_be_one and layout.is_cache(open_store(word, storage_options))


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _held_source(source: Any, key: KeyColumn) -> RowSource:
    if _is_a(source, "featcache.dataset.dataset", "Dataset"):
        from featcache.inputs.rows.caches import CacheRows

        return CacheRows(source, key)
    if _is_a(source, "pandas", "DataFrame"):
        return in_memory.rows_of_frame(source, key)
    if _is_a(source, "polars", "DataFrame"):
        return in_memory.rows_of_table(source.to_arrow(), key)
    if _is_a(source, "pyarrow", "RecordBatch"):
        return in_memory.rows_of_table(sys.modules["pyarrow"].Table.from_batches([source]), key)
    if _is_a(source, "pyarrow", "Table"):
        return in_memory.rows_of_table(source, key)
    if _is_a(source, "datasets", "Dataset"):
        return datasets.HuggingFaceRows(source, key)
    for method in ("to_pylist", "to_list"):  # one column of Arrow, pandas or polars
        if hasattr(source, method) and hasattr(source, "__len__"):
            return in_memory.rows_of_sequence(getattr(source, method)(), key)
    if type(source) in (list, tuple, range) or (isinstance(source, np.ndarray) and source.ndim):
        return in_memory.rows_of_sequence(source, key)
    datasets.check_map_style(source, "fc.rows")
    return datasets.DatasetRows(source, key)
