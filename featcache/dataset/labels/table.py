"""What `with_tags` is given, a file or a table, as columns of the types that tags have."""

from __future__ import annotations

import codecs
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from json import loads
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featcache.dataset.source import column_digest
from featcache.errors import UsageError
from featcache.format import document
from featcache.format.tags import EXACT_IN_FLOAT, KEY_HASH, TYPES, arrow_type
from featcache.storage import open_store
from featcache.units import show_some, show_text

# The last two are what pandas calls an index that has no name.
_NO_TAGS = ("key", "input", KEY_HASH, "", "__index_level_0__")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_JSON_LINES = (".jsonl", ".ndjson")
_BLOCK = 16 << 20  # bytes that pyarrow parses at once, and so the longest row


@dataclass(frozen=True)
class LabelTable:
    name: str  # for messages
    on: str  # the column that says which samples a row is for
    names: pa.ChunkedArray  # its values
    columns: dict[str, pa.ChunkedArray]
    types: dict[str, str]

    @cached_property
    def digest(self) -> str:
        return document.digest([(name, column_digest(column)) for name, column in self.columns.items()])

    def names_as(self, kind: str) -> pa.Array:
        """In the type of the samples' column that they are compared with."""
        if self.names.null_count:
            raise UsageError(
                f"{self.name} has no {self.on!r} in {self.names.null_count:,} of its rows. Fill in or remove them."
            )
        return _converted(self.name, self.on, self.names, kind).combine_chunks()


def read_labels(source: object, on: str, types: Mapping[str, type | str] | None) -> LabelTable:
    if isinstance(source, (str, os.PathLike)):
        name, table = _read_file(os.fspath(source))
    else:
        name, table = "the table", _as_table(source)
    if twice := [column for column, count in Counter(table.column_names).items() if count > 1]:
        raise UsageError(f"Two columns of {name} are named {twice[0]!r}. Rename one.")
    if not isinstance(types, (Mapping, type(None))):
        raise UsageError(f"types= takes a dict such as {{'label': int}}; got {types!r}.")
    wanted = {column: _kind_named(column, kind) for column, kind in (types or {}).items()}
    for option, column in [("on", on), *(("types", column) for column in wanted)]:
        if column not in table.column_names:
            fix = " Name the column that identifies the samples, or add their keys, ds.tag('key'), as a column."
            raise UsageError(
                f"{option}= names {column!r}, but the columns of {name} are: {show_some(table.column_names, limit=30)}."
                + (fix if option == "on" else "")
            )
    given = dict(zip(table.column_names, table.columns))
    kinds = {
        column: wanted.get(column) or _kind_of(name, column, values.type)
        for column, values in given.items()
        if column == on or column not in _NO_TAGS
    }
    columns = {column: _converted(name, column, given[column], kind) for column, kind in kinds.items()}
    names = columns.pop(on)
    del kinds[on]
    if not columns:
        raise UsageError(f"There is no tag to add: {name} needs a column of labels beside {on!r}.")
    return LabelTable(name, on, names, columns, kinds)


def _kind_named(column: str, kind: type | str) -> str:
    name = getattr(kind, "__name__", kind)
    if name not in TYPES:
        raise UsageError(f"types= gives {column!r} the type {kind!r}. A tag is int, float, bool or str.")
    return str(name)


def _kind_of(name: str, column: str, given: pa.DataType) -> str:
    given = given.value_type if pa.types.is_dictionary(given) else given
    if pa.types.is_nested(given) or "binary" in str(given):
        raise UsageError(
            f"The column {column!r} of {name} holds {given}, and a tag is one number or text. Leave the column out, "
            "or build a cache of it and use fc.join."
        )
    if pa.types.is_boolean(given):
        return "bool"
    if pa.types.is_integer(given):
        return "int"
    return "float" if pa.types.is_floating(given) or pa.types.is_decimal(given) else "str"


def _converted(name: str, column: str, values: pa.ChunkedArray, kind: str) -> pa.ChunkedArray:
    try:
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if kind != "str" and "string" in str(values.type):
            values = pc.utf8_trim_whitespace(values.cast(pa.string()))
            if kind == "int":  # pandas writes 2.0 in a column of integers that has a gap
                values = pc.replace_substring_regex(values, r"^(-?\d+)\.0*$", r"\1")
        if kind != "float" and pa.types.is_floating(values.type):  # NaN is how pandas and numpy spell a gap
            values = pc.if_else(pc.is_nan(values), None, values)
        return values.cast(arrow_type(kind))
    except pa.ArrowException as error:
        raise UsageError(
            f"The column {column!r} of {name} cannot be read as {kind}: {show_text(error)}. Correct that value, or "
            "give another type in types=. A missing value is an empty cell."
        ) from None


def _as_table(source: Any) -> pa.Table:
    library = next((name for name in ("pandas", "datasets") if type(source).__module__.startswith(f"{name}.")), None)
    try:
        if isinstance(source, list):
            names = dict.fromkeys(name for row in source for name in row)
            return pa.table({name: _paths_as_text([row.get(name) for row in source]) for name in names})
        if library == "pandas":
            return pa.Table.from_pandas(source, preserve_index=any(source.index.names))
        if isinstance(source, Mapping):
            return pa.table({name: _paths_as_text(values) for name, values in source.items()})
        if library == "datasets":
            return source.with_format("arrow")[:]
        return source.to_arrow() if hasattr(source, "to_arrow") else pa.table(source)
    except (pa.ArrowException, AttributeError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(
            "with_tags takes a file's path, a DataFrame, an Arrow table, a dict of columns or a list of dicts. This "
            f"{type(source).__name__} cannot be read as a table: {show_text(error)}"
        ) from None


def _paths_as_text(values: object) -> object:
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], os.PathLike):
        return [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
    return values


def _read_file(path: str) -> tuple[str, pa.Table]:
    """Its name without any secret, and its rows."""
    store = open_store(path)
    plain = store.url.partition("?")[0].lower() if not store.is_local else store.url.lower()
    suffix = os.path.splitext(plain.removesuffix(".gz"))[1]
    if suffix not in (*_DELIMITERS, *_JSON_LINES, ".parquet"):
        raise UsageError(
            f"with_tags cannot read {store.url}: it reads only .csv, .tsv, .jsonl and .parquet files. Load it "
            "yourself, and pass the table."
        )
    try:
        data = store.read("")
    except FileNotFoundError:
        raise UsageError(f"{store.url} does not exist. Check the path.") from None
    try:
        if data.startswith(b"\x1f\x8b"):
            data = pa.input_stream(pa.py_buffer(data), compression="gzip").read()
        return store.url, _parse(store.url, data, suffix)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(
            f"Cannot read {store.url}: {show_text(error)}. Correct the file. A text file must be UTF-8."
        ) from None


def _stray_quote(data: bytes, delimiter: str) -> int | None:
    """The line of the first quote that opens a cell and is not closed at a cell's end.

    pyarrow would take the rows after it for the text of that cell.
    """
    data = data.removeprefix(codecs.BOM_UTF8)
    opening = rf'"(?<![^{delimiter}\r\n]")'
    rest = rf'[^"]*(?:""[^"]*)*" *(?=[{delimiter}\r\n]|\Z)'
    for cell in re.finditer(f"{opening}({rest})?".encode(), data):
        if cell[1] is None:
            return data.count(b"\n", 0, cell.start()) + 1
    return None


def _refuse_rounded(name: str, data: bytes, table: pa.Table) -> None:
    """pyarrow reads a column of JSON as floats if one value is a fraction or exceeds int64, and rounds its integers."""
    for column, values in zip(table.column_names, table.columns):
        if pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= EXACT_IN_FLOAT:
            for line in filter(None, map(bytes.strip, data.splitlines())):
                value = loads(line).get(column)
                if isinstance(value, int) and value != float(value):
                    raise UsageError(
                        f"The column {column!r} of {name} holds {value}, which would be rounded, since not all of its "
                        "values are 64-bit integers. Write them as text, in quotes."
                    )


def _parse(name: str, data: bytes, suffix: str) -> pa.Table:
    from pyarrow import csv, json, parquet

    if suffix == ".parquet":
        return parquet.ParquetFile(pa.BufferReader(data)).read()
    if suffix in _JSON_LINES:
        reading = json.ReadOptions(block_size=_BLOCK)
        table = json.read_json(pa.BufferReader(data), reading)
        _refuse_rounded(name, data, table)
        # pyarrow takes text that looks like a date for a time, and would spell it otherwise.
        texts = [(field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]
        if not texts:
            return table
        return json.read_json(pa.BufferReader(data), reading, json.ParseOptions(explicit_schema=pa.schema(texts)))
    reading = csv.ReadOptions(block_size=_BLOCK)
    is_european = suffix == ".csv" and re.match(rb"[^,\n]*;[^,\n]*\n", data)  # as Excel saves in many countries
    delimiter = ";" if is_european else _DELIMITERS[suffix]
    stray_line = _stray_quote(data, delimiter)
    if stray_line and suffix == ".csv":
        raise UsageError(
            f"{name}, line {stray_line}: a cell starts with a quote, but does not end with one. To keep a quote in a "
            "cell, double it and put quotes round the cell."
        )
    # Spreadsheets quote a TSV's cells as in CSV. Most other programs never do, and a quote is then plain text.
    parsing = csv.ParseOptions(delimiter=delimiter, quote_char=False if stray_line else '"', newlines_in_values=True)
    with csv.open_csv(pa.BufferReader(data), reading, parsing) as head:
        types = dict.fromkeys(head.schema.names, pa.string())
    as_text = csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True)
    return csv.read_csv(pa.BufferReader(data), reading, parsing, as_text)
