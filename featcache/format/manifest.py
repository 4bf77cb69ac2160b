"""The manifest: a Parquet row for each sample, and a footer that says where every sample's chunks lie."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from featcache.format import document, schema
from featcache.format.chunk_file import ENTRY, ChunkFile, Damage
from featcache.format.layout import FORMAT, ID, check_format
from featcache.format.schema import Schema
from featcache.format.shard import Array
from featcache.format.tags import KEY_HASH, arrow_type
from featcache.storage import Store

ROW_GROUP = 65_536  # rows; one group of keys is what `ds.key(i)` reads
_FIRST_READ = 1 << 18
_FOOTER, _VERSION = b"featcache", b"featcache.format"


class Runs(NamedTuple):
    """Where the manifest's rows lie for some producers: runs of consecutive rows, each within one shard."""

    producers: list[str]
    starts: NDArray[np.int64]  # each run's first row in the manifest, then the number of rows
    shards: NDArray[np.uint32]  # its shard's number
    offsets: NDArray[np.uint32]  # its first row in that shard


@dataclass
class Footer:
    rows: int
    features: dict[str, str]  # in order, each with its producer
    schema: Schema
    tags: dict[str, str]  # their types
    unfinished: int  # inputs left out under --allow-partial
    layouts: list[list[Array]]  # the different sets of arrays that shards have
    shard_ids: NDArray[np.uint8]  # (shards, 12)
    shard_table: NDArray[np.int64]  # for each shard: its rows, its layout, and its files' sizes
    runs: list[Runs]
    digest: str = ""

    def files(self, shard: int) -> list[tuple[Array, ChunkFile]]:
        name = self.shard_ids[shard].tobytes().hex()
        rows, layout, *sizes = self.shard_table[shard].tolist()
        return [(array, array.file(name, size, rows)) for array, size in zip(self.layouts[layout], sizes)]

    def dump(self) -> bytes:
        """The footer's bytes. Sets `digest`, which covers the rows too, since shards and receipts never change."""
        facts = {
            "rows": self.rows,
            "features": list(self.features.items()),
            "schema": schema.to_json(self.schema),
            "tags": list(self.tags.items()),
            "unfinished": self.unfinished,
            "layouts": self.layouts,
            "runs": [runs.producers for runs in self.runs],
        }
        runs = [np.array([np.diff(runs.starts), runs.shards, runs.offsets], np.uint32) for runs in self.runs]
        self.digest = document.digest(facts, self.shard_ids, self.shard_table, *runs)
        columns = {"shard_ids": self.shard_ids, "shard_table": self.shard_table, "runs": runs}
        return document.dump(facts | {"digest": self.digest}, columns)

    @classmethod
    def load(cls, data: bytes) -> Footer:
        facts, columns = document.load(data)
        table, all_runs = columns["shard_table"], []
        layouts = [[Array.from_json(array) for array in layout] for layout in facts["layouts"]]
        for producers, (lengths, shards, offsets) in zip(facts["runs"], columns["runs"]):
            starts = np.zeros(len(lengths) + 1, np.int64)
            np.cumsum(lengths, out=starts[1:])
            if starts[-1] != facts["rows"] or (offsets + lengths > table[:, 0].astype(np.uint32)[shards]).any():
                raise Damage("contradicts itself")
            all_runs.append(Runs(producers, starts, shards, offsets))
        for number, layout in enumerate(layouts):
            own = table[table[:, 1] == number]
            if (own[:, 2 : 2 + len(layout)] <= own[:, :1] * ENTRY).any():
                raise Damage("contradicts itself")
        if (
            not ID.fullmatch(facts["digest"])
            or len(columns["shard_ids"]) != len(table)
            or (table[:, 1] >= len(layouts)).any()
        ):
            raise Damage("contradicts itself")
        described = dict(facts["features"]), schema.from_json(facts["schema"]), dict(facts["tags"]), facts["unfinished"]
        return cls(facts["rows"], *described, layouts, columns["shard_ids"], table, all_runs, facts["digest"])


def arrow_schema(tags: dict[str, str]) -> pa.Schema:
    named = [(name, arrow_type(kind)) for name, kind in tags.items()]
    return pa.schema([("key", pa.string()), ("input", pa.string()), *named, (KEY_HASH, pa.uint64())])


def write_manifest(file: str, footer: bytes, tags: dict[str, str], groups: Iterable[pa.Table]) -> None:
    """Write a local file from tables of `ROW_GROUP` rows."""
    with pq.ParquetWriter(
        file,
        arrow_schema(tags),
        compression="zstd",
        use_dictionary=["input", *(name for name, kind in tags.items() if kind == "str")],
        write_statistics=False,
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        for group in groups:
            writer.write_table(group, row_group_size=ROW_GROUP)
        writer.add_key_value_metadata({_VERSION: str(FORMAT), _FOOTER: base64.b64encode(footer)})


def parsing(store: Store, path: str) -> Any:
    return document.parsing(store.where(path), f"Run `featcache index {store.url}` to write it again.")


def read_footer(store: Store, path: str) -> tuple[Footer, pq.FileMetaData]:
    """One read of the file's tail, or two where the footer is long."""
    with parsing(store, path):
        wanted, tail = _FIRST_READ, b""
        while len(tail) < wanted:  # a third read is needed only if `index` replaced the file meanwhile
            tail = store.read(path, -wanted)
            length = int.from_bytes(tail[-8:-4], "little") + 8
            if tail[-4:] != b"PAR1" or length > len(tail) < wanted:
                raise Damage("is cut off, or is no Parquet file")
            wanted = length
        try:
            metadata = pq.read_metadata(pa.BufferReader(tail[-wanted:]))
        except (OSError, pa.ArrowException) as error:
            raise Damage("has an unreadable footer") from error
        check_format(store, int(metadata.metadata[_VERSION]))
        footer = Footer.load(base64.b64decode(metadata.metadata[_FOOTER]))
        if (
            metadata.num_row_groups != -(-footer.rows // ROW_GROUP)
            or metadata.schema.names != arrow_schema(footer.tags).names
        ):
            raise Damage("has other rows or columns than its footer lists")
        return footer, metadata


class _Ranges(io.RawIOBase):
    """A file for pyarrow to seek in. With the footer in hand it never needs the true length."""

    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        self._read, self._at = read, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, 1 << 60)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._read(self._at, self._at + size)
        self._at += len(data)
        return data


def read_group(
    read: Callable[[int, int], bytes],
    metadata: pq.FileMetaData,
    group: int,
    names: list[str],
    *,
    dictionary: bool = False,
) -> pa.Table:
    """Some columns of one row group, verified, from a file whose byte ranges `read` gives."""
    try:
        file = pq.ParquetFile(
            _Ranges(read),
            metadata=metadata,
            read_dictionary=names if dictionary else None,
            page_checksum_verification=True,
        )
        # By number, because pyarrow takes a dot in a name for nesting.
        numbers = [metadata.schema.names.index(name) for name in names]
        table = file.reader.read_row_group(group, column_indices=numbers, use_threads=False)
    except FileNotFoundError:
        raise Damage("is missing") from None
    except (OSError, pa.ArrowException) as error:
        raise Damage("has a damaged column") from error
    if len(table) != min(ROW_GROUP, metadata.num_rows - group * ROW_GROUP):
        raise Damage("has a damaged column")
    return table


def check_manifest(store: Store, path: str) -> Footer:
    """Verify every checksum of a manifest."""
    footer, metadata = read_footer(store, path)
    with parsing(store, path):
        for group in range(metadata.num_row_groups):
            read_group(partial(store.read, path), metadata, group, metadata.schema.names)
    return footer
