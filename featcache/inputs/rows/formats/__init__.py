"""The kinds of file that hold rows, and a reader for each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from featcache.inputs.filesystem import public
from featcache.inputs.reading import open_bytes
from featcache.inputs.rows.formats.reader import RowReader
from featcache.inputs.rows.formats.streams import as_utf8, unpacked

ARCHIVES = ("tar", "zip")
KINDS = "JSON Lines (.jsonl), CSV (.csv, .tsv), Parquet, tar and zip"
_BY_SUFFIX = {"ndjson": "jsonl", "pq": "parquet", "tgz": "tar", "tbz2": "tar", "txz": "tar"} | {
    kind: kind for kind in ("jsonl", "json", "csv", "tsv", "parquet", *ARCHIVES)
}
_SUFFIX = re.compile(r"\.(\w+?)(\.(gz|bz2|xz|zstd?))?$")


def kind_of_file(path: str) -> str | None:
    """By its name. None for a file that holds no rows."""
    suffix = _SUFFIX.search(public(path).lower())
    return _BY_SUFFIX.get(suffix[1]) if suffix else None


@contextmanager
def open_rows(path: str, header: str | None) -> Iterator[RowReader[Any]]:
    """Without the `header` that a scan has found, it is opened for a scan."""
    from featcache.inputs.rows.formats import archives, lines, tables

    kind, name = kind_of_file(path), public(path)
    with open_bytes(path) as raw:
        file = unpacked(raw)
        if kind == "parquet":
            yield tables.ParquetReader(file)
        elif kind == "tar":
            yield archives.TarReader(file, name, is_scanning=header is None)
        elif kind == "zip":
            yield archives.ZipReader(file, name)
        elif kind in ("csv", "tsv"):
            yield lines.CsvReader(as_utf8(file), name, "," if kind == "csv" else "\t", header)
        else:
            yield lines.JsonLinesReader(as_utf8(file), name, may_be_one_document=kind == "json" and header is None)
