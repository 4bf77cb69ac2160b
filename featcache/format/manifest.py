"""The manifest: a Parquet row for each sample, and a footer that says where every sample's chunks lie."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, Callable, NamedTuple, Optional

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from crc32c import crc32c
from numpy.typing import NDArray

from featcache.errors import CorruptError
from featcache.format import document, forms, schema
from featcache.format.chunks.chunk_file import ENTRY, ChunkFile, Damage
from featcache.format.chunks.ranges import Ranges
from featcache.format.encoding.kernels import shared_pool
from featcache.format.layout import ID, MANIFEST_FORMAT, SHARDS, check_format
from featcache.format.plan import on_any_node
from featcache.format.schema import Schema
from featcache.format.shard import ARRAY_FORM, Array
from featcache.format.tags import KEY_HASH, TYPES, arrow_type
from featcache.storage import LocalStore, Store
from featcache.units import show_command

ROW_GROUP = 65_536  # rows; one group of keys is what `ds.key(i)` reads
UNNUMBERED = "-"  # in place of a numbering: the keys are no row numbers, though they may look so
_FIRST_READ = 1 << 18
_FIRST_SIZE = 2  # the column of `shard_table` where the files' sizes begin
_FOOTER, _VERSION, _CHECKSUMS = b"featcache", b"featcache.format", b"featcache.checksums"
_TAG_ROWS, _PARENTS, _NUMBERING = b"featcache.tags", b"featcache.parents", b"featcache.numbering"
# Parquet's own checksums leave out its footer and its page headers, where a flipped bit can change values or crash
# the reader. So after this mark come ours, in hex: one for the whole footer, then one for each column of each group.
_MARK, _DIGITS = b"crc32c:", 8
_FACTS = {
    "rows": forms.count,
    "features": [(str, str)],
    "schema": schema.FORM,
    "tags": [(str, frozenset(TYPES))],
    "unfinished": forms.count,
    "layouts": [[ARRAY_FORM]],
    "runs": [[str]],
    "digest": ID.fullmatch,
}
_COLUMNS = {
    "shard_ids": forms.column("uint8", None, 12),
    "shard_table": forms.column("int64", None, None),
    "runs": [forms.column("uint32", 3, None)],
}


class Runs(NamedTuple):
    """Where the manifest's rows lie for some producers: runs of consecutive rows, each within one shard."""

    producers: list[str]
    starts: NDArray[np.int64]  # each run's first row in the manifest, then the number of rows
    shards: NDArray[np.uint32]  # its shard's number
    offsets: NDArray[np.uint32]  # its first row in that shard

    @classmethod
    def load(cls, producers: list[str], stored: NDArray[np.uint32]) -> Runs:
        lengths, shards, offsets = stored
        starts = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=starts[1:])
        return cls(producers, starts, shards, offsets)

    def locate(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """For each of the manifest's rows, its shard's number and its row there."""
        run = self.starts[1:].searchsorted(rows, "right")
        return self.shards[run], rows - self.starts[run] + self.offsets[run]

    def stored(self) -> NDArray[np.uint32]:
        return np.array([np.diff(self.starts), self.shards, self.offsets], np.uint32)


class TagRows(NamedTuple):
    """The receipts that the rows' keys and tags are from, where some tags were replaced. Only builds need it."""

    receipt_ids: NDArray[np.uint8]  # (receipts, 12)
    runs: Runs

    def dump(self) -> bytes:
        return document.dump({}, {"receipt_ids": self.receipt_ids, "runs": self.runs.stored()})

    @classmethod
    def load(cls, data: bytes, rows: int) -> TagRows:
        form = {"receipt_ids": forms.column("uint8", None, 12), "runs": forms.column("uint32", 3, None)}
        columns = document.load(data, {}, form)[1]
        ids, runs = columns["receipt_ids"], Runs.load([], columns["runs"])
        if runs.starts[-1] != rows or (runs.shards >= len(ids)).any():
            raise Damage("contradicts itself")
        return cls(ids, runs)


@dataclass
class Footer:
    rows: int
    features: dict[str, str]  # in order, each with its producer
    schema: Schema
    tags: dict[str, str]  # their types
    unfinished: int  # inputs left out, whole or in part, under --limit or --allow-partial
    layouts: list[list[Array]]  # the different sets of arrays that shards have
    shard_ids: NDArray[np.uint8]  # (shards, 12)
    shard_table: NDArray[np.int64]  # for each shard: its rows, its layout, and its files' sizes
    runs: list[Runs]
    digest: str = ""
    tag_rows: Optional[TagRows] = None
    numbering: str = ""  # as in the plan
    parents: str = ""  # likewise

    @property
    def shard_rows(self) -> NDArray[np.int64]:
        return self.shard_table[:, 0]

    @property
    def shard_layouts(self) -> NDArray[np.int64]:
        return self.shard_table[:, 1]

    @property
    def shard_sizes(self) -> NDArray[np.int64]:
        return self.shard_table[:, _FIRST_SIZE:]

    def files(self, shard: int) -> list[tuple[Array, ChunkFile]]:
        name = self.shard_ids[shard].tobytes().hex()
        rows, layout, *sizes = self.shard_table[shard].tolist()
        return [(array, array.file(name, size, rows)) for array, size in zip(self.layouts[layout], sizes)]

    def file_sizes(self) -> dict[str, int]:
        """Of all shards' files, by path."""
        names = [[array.file_name for array in layout] for layout in self.layouts]
        ids = self.shard_ids.tobytes().hex()
        return {
            f"{SHARDS}/{ids[24 * shard : 24 * shard + 24]}/{name}": size
            for shard, (_, layout, *sizes) in enumerate(self.shard_table.tolist())
            for name, size in zip(names[layout], sizes)
        }

    def _facts(self) -> dict[str, object]:
        return {
            "rows": self.rows,
            "features": list(self.features.items()),
            "schema": schema.to_json(self.schema),
            "tags": list(self.tags.items()),
            "unfinished": self.unfinished,
            "layouts": self.layouts,
            "runs": [runs.producers for runs in self.runs],
        }

    def digest_with(self, retagged: Sequence[str]) -> str:
        """The manifest's digest. It stands for the keys and tags too, since shards and receipts never change.

        `retagged` tells where the tags come from, if not all are from the shards' own receipts.
        """
        runs = [runs.stored() for runs in self.runs]
        numbering = [{"numbering": on_any_node(self.numbering)}] if self.numbering not in ("", UNNUMBERED) else []
        notes = [*numbering, *filter(None, [self.parents])]
        return document.digest(self._facts(), self.shard_ids, self.shard_table, *runs, *retagged, *notes)

    def dump(self) -> bytes:
        runs = [runs.stored() for runs in self.runs]
        columns = {"shard_ids": self.shard_ids, "shard_table": self.shard_table, "runs": runs}
        return document.dump(self._facts() | {"digest": self.digest}, columns)

    @classmethod
    def load(cls, data: bytes) -> Footer:
        facts, columns = document.load(data, _FACTS, _COLUMNS)
        footer = cls(
            rows=facts["rows"],
            features=dict(facts["features"]),
            schema=schema.from_json(facts["schema"]),
            tags=dict(facts["tags"]),
            unfinished=facts["unfinished"],
            layouts=[[Array.from_json(array) for array in layout] for layout in facts["layouts"]],
            shard_ids=columns["shard_ids"],
            shard_table=columns["shard_table"],
            runs=[Runs.load(producers, stored) for producers, stored in zip(facts["runs"], columns["runs"])],
            digest=facts["digest"],
        )
        if not (footer._runs_fit() and footer._shards_fit()):
            raise Damage("contradicts itself")
        return footer

    def _runs_fit(self) -> bool:
        """Whether each feature has runs that cover all rows, each within its shard."""
        for runs in self.runs:
            room = self.shard_rows[runs.shards] - runs.offsets
            if runs.starts[-1] != self.rows or (np.diff(runs.starts) > room).any():
                return False
        return set(self.features.values()) <= {producer for runs in self.runs for producer in runs.producers}

    def _shards_fit(self) -> bool:
        """Whether each shard has an id, a known layout, and files that are long enough for their indexes."""
        for number, layout in enumerate(self.layouts):
            own = self.shard_layouts == number
            sizes = self.shard_table[own, _FIRST_SIZE : _FIRST_SIZE + len(layout)]
            if sizes.shape[1] < len(layout) or (sizes // ENTRY < self.shard_rows[own, None]).any():
                return False
        return bool(
            len(self.shard_ids) == len(self.shard_table)
            and self.shard_table.min(initial=0) >= 0
            and (self.shard_layouts < len(self.layouts)).all()
        )


def arrow_schema(tags: dict[str, str]) -> pa.Schema:
    named = [(name, arrow_type(kind)) for name, kind in tags.items()]
    return pa.schema([("key", pa.string()), ("input", pa.string()), *named, (KEY_HASH, pa.uint64())])


def write_manifest(file: str, footer: Footer, groups: Iterable[pa.Table]) -> None:
    """Write a local file from tables of `ROW_GROUP` rows."""
    columns = arrow_schema(footer.tags)
    count = 0  # of checksums
    with pq.ParquetWriter(
        file,
        columns,
        compression="zstd",
        use_dictionary=["input", *(name for name, kind in footer.tags.items() if kind == "str")],
        write_statistics=False,
        write_page_checksum=True,
        store_schema=False,
        memory_pool=shared_pool(),
    ) as writer:
        for group in groups:
            # In one piece, so that equal keys give equal bytes, which `column_checksums` counts on.
            writer.write_table(group.combine_chunks(), row_group_size=ROW_GROUP)
            count += len(columns) * -(-len(group) // ROW_GROUP)
        blank = _MARK + b"0" * _DIGITS * (1 + count)
        notes = {_VERSION: b"%d" % MANIFEST_FORMAT, _FOOTER: base64.b64encode(footer.dump()), _CHECKSUMS: blank}
        if footer.tag_rows:
            notes[_TAG_ROWS] = base64.b64encode(footer.tag_rows.dump())
        if footer.numbering:
            notes[_NUMBERING] = footer.numbering.encode()
        if footer.parents:
            notes[_PARENTS] = footer.parents.encode()
        writer.add_key_value_metadata(notes)
    _fill_checksums(file)


def _fill_checksums(path: str) -> None:
    with open(path, "r+b") as file:
        metadata = pq.read_metadata(path)
        checksums = _checksums_in(file, metadata)
        start = file.seek(-8 - metadata.serialized_size, io.SEEK_END)
        tail = bytearray(file.read())
        at = tail.rindex(_MARK) + len(_MARK)
        tail[at + _DIGITS : at + _DIGITS + len(checksums)] = checksums
        tail[at : at + _DIGITS] = _hex_checksum(tail[:at], tail[at + _DIGITS :])
        file.seek(start)
        file.write(tail)


def _checksums_in(file: BinaryIO, metadata: pq.FileMetaData) -> bytes:
    """One for each column of each row group."""
    checksums = []
    for group in range(metadata.num_row_groups):
        for number in range(metadata.num_columns):
            start, end = _byte_range(metadata, group, number)
            file.seek(start)
            checksums.append(_hex_checksum(file.read(end - start)))
    return b"".join(checksums)


def _hex_checksum(*parts: bytes | bytearray) -> bytes:
    value = 0
    for part in parts:
        value = crc32c(part, value)
    return b"%08x" % value


def _byte_range(metadata: pq.FileMetaData, group: int, number: int) -> tuple[int, int]:
    """The bytes of one column of one row group."""
    column = metadata.row_group(group).column(number)
    start = column.dictionary_page_offset or column.data_page_offset
    return start, start + column.total_compressed_size


def parsing(store: Store, path: str) -> AbstractContextManager[None]:
    command = show_command("index", store.url)
    fix = f"Run `{command}` to write it again. If the cache is a copy, run the same copy again."
    return document.parsing(store.where(path), fix)


def read_footer(store: Store, path: str) -> tuple[Footer, pq.FileMetaData]:
    """One read of the file's tail, or two where the footer is long."""
    with parsing(store, path):
        wanted = _FIRST_READ
        tail = b""
        while len(tail) < wanted:  # a third read is needed only if `index` replaced the file meanwhile
            tail = store.read(path, -wanted)
            length = int.from_bytes(tail[-8:-4], "little") + 8
            is_whole_file = len(tail) < wanted
            if tail[-4:] != b"PAR1" or (is_whole_file and length > len(tail)):
                raise Damage("is cut off, or is not a Parquet file")
            wanted = length
        tail = tail[-wanted:]
        at = tail.rfind(_MARK) + len(_MARK)
        if tail[at : at + _DIGITS] != _hex_checksum(tail[:at], tail[at + _DIGITS :]):
            raise Damage("fails its checksum")
        try:
            metadata = pq.read_metadata(pa.BufferReader(tail))
        except (OSError, pa.ArrowException) as error:
            raise Damage("has an unreadable footer") from error
        notes = metadata.metadata
        check_format(store, int(notes[_VERSION]), MANIFEST_FORMAT)
        footer = Footer.load(base64.b64decode(notes[_FOOTER]))
        footer.numbering = notes.get(_NUMBERING, b"").decode()
        footer.parents = notes.get(_PARENTS, b"").decode()
        if _TAG_ROWS in notes:
            footer.tag_rows = TagRows.load(base64.b64decode(notes[_TAG_ROWS]), footer.rows)
        if (
            metadata.num_rows != footer.rows
            or metadata.num_row_groups != -(-footer.rows // ROW_GROUP)
            or metadata.schema.names != arrow_schema(footer.tags).names
        ):
            raise Damage("has other rows or columns than its footer lists")
        return footer, metadata


def read_group(
    read: Callable[[int, int], bytes],
    metadata: pq.FileMetaData,
    group: int,
    names: list[str],
    *,
    dictionary: bool = False,
) -> pa.Table:
    """Some columns of one row group, verified, from a file whose byte ranges `read` gives."""
    # By number, because pyarrow takes a dot in a name for nesting.
    numbers = [metadata.schema.names.index(name) for name in names]
    ranges = {}
    checksums = metadata.metadata[_CHECKSUMS][len(_MARK) + _DIGITS * (1 + group * metadata.num_columns) :]
    try:
        for number in numbers:
            start, end = _byte_range(metadata, group, number)
            ranges[start] = read(start, end)
            if not checksums.startswith(_hex_checksum(ranges[start]), _DIGITS * number):
                raise Damage("has a damaged column")
        file = pq.ParquetFile(
            Ranges(ranges), metadata=metadata, read_dictionary=numbers if dictionary else None, pre_buffer=False
        )
        table = file.reader.read_row_group(group, column_indices=numbers, use_threads=False)
    except FileNotFoundError:
        raise Damage("is missing") from None
    except (OSError, pa.ArrowException) as error:
        raise Damage("has a damaged column") from error
    if len(table) != min(ROW_GROUP, metadata.num_rows - group * ROW_GROUP):
        raise Damage("has a damaged column")
    return table


def column_checksums(metadata: pq.FileMetaData, names: list[str]) -> bytes:
    """The checksums of some columns, in all row groups."""
    every = np.frombuffer(metadata.metadata[_CHECKSUMS][len(_MARK) + _DIGITS :], f"S{_DIGITS}")
    return every.reshape(-1, metadata.num_columns)[:, [metadata.schema.names.index(name) for name in names]].tobytes()


def check_file(path: str) -> None:
    """Verify every checksum of a manifest in a local file, and decode no column."""
    folder, name = os.path.split(path)
    try:
        metadata = read_footer(LocalStore(folder), name)[1]
    except CorruptError:
        raise Damage("fails its checksum") from None
    with open(path, "rb") as file:
        if metadata.metadata[_CHECKSUMS][len(_MARK) + _DIGITS :] != _checksums_in(file, metadata):
            raise Damage("has a damaged column")


def check_manifest(store: Store, path: str) -> Footer:
    """Verify every checksum of a manifest."""
    footer, metadata = read_footer(store, path)
    with parsing(store, path):
        for group in range(metadata.num_row_groups):
            read_group(partial(store.read, path), metadata, group, metadata.schema.names)
    return footer
