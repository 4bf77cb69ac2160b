"""Streams a cache into one Zarr group, for `featcache export`."""

from __future__ import annotations

import contextlib
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr
from numpy.typing import NDArray
from tqdm import tqdm
from zarr.abc.buffer import Buffer
from zarr.storage import MemoryStore

import featcache as fc
from featcache.format.chunks.values import Path
from featcache.format.schema import NUMERIC, Schema
from featcache.format.tags import EXACT_IN_FLOAT
from featcache.progress import say
from featcache.storage import Store, open_store, options_for_out

BATCH_BYTES = 32 << 20
BATCH_ROWS = 16_384
METADATA = "zarr.json"


@dataclass(frozen=True)
class Column:
    """A leaf that has one dtype and one shape in all samples. Text has the dtype "str"."""

    path: Path
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Exported:
    samples: int
    arrays: list[str]
    left_out: dict[str, str]  # each other leaf, and why


def write_group(cache: str, out: str, options: Mapping[str, object] | None) -> Exported:
    """Write the fixed-shape features, keys and tags of `cache` to `out`, where nothing may be yet."""
    dataset = fc.open(cache, storage_options=options)
    store = open_store(out, options_for_out(cache, out, options))
    _check_free(store)
    columns, left_out = _choose(dataset.schema)
    if columns:
        features = list(dict.fromkeys(column.path[0] for column in columns))
        dataset = fc.open(cache, features=features, storage_options=options)
    writer = _ZarrWriter(store, len(dataset), _batch_rows(dataset.schema if columns else {}, columns))
    try:
        _fill(writer, dataset, columns, left_out)
        writer.finish()
    except BaseException:
        with contextlib.suppress(fc.Error):
            store.remove([""])
        raise
    return Exported(len(dataset), list(writer.arrays), left_out)


def _check_free(store: Store) -> None:
    with contextlib.suppress(FileNotFoundError):
        store.stat("")
        raise fc.UsageError(f"{store.url} exists, and export overwrites nothing. Remove it, or give another path.")


def _dotted(path: Path) -> str:
    return "".join("[]" if step is None else f".{step}" for step in path)[1:]


def _choose(schema: Schema) -> tuple[list[Column], dict[str, str]]:
    columns, left_out = [], {}
    for path, leaf in schema.items():
        if None in path:
            left_out[_dotted(path)] = "it lies in a list or tuple"
        elif leaf.kind in ("mixed", NUMERIC) or leaf.dtype == "mixed":
            left_out[_dotted(path)] = "its type varies"
        elif leaf.kind == "str":
            columns.append(Column(path, "str", ()))
        elif leaf.kind in ("bytes", "none") or (leaf.kind == "int" and leaf.low):
            left_out[_dotted(path)] = "only arrays, text and numbers of up to 64 bits are exported"
        elif leaf.low is None or leaf.low != leaf.high:
            left_out[_dotted(path)] = "its shape varies" + (f" from {leaf.low} to {leaf.high}" if leaf.low else "")
        elif 0 in leaf.low:
            left_out[_dotted(path)] = "it is always empty"
        else:
            columns.append(Column(path, "float32" if leaf.dtype == "bfloat16" else leaf.dtype, leaf.low))
    return columns, left_out


def _batch_rows(schema: Schema, columns: list[Column]) -> int:
    """Samples to read at a time, and to a chunk. A nested feature is read whole, its ragged leaves too."""
    features = {column.path[0] for column in columns}
    size = sum(128 + 4 * math.prod(leaf.high or ()) for path, leaf in schema.items() if path[0] in features)
    return max(1, min(BATCH_ROWS, BATCH_BYTES // max(size, 1)))


def _fill(writer: _ZarrWriter, dataset: fc.Dataset, columns: list[Column], left_out: dict[str, str]) -> None:
    table = dataset.tags
    tags = {writer.add(name, _tag_dtype(table[name]), ()): table[name] for name in ("key", "input")}
    leaves = {writer.add(_dotted(column.path), column.dtype, column.shape, "feature"): column for column in columns}
    for name in table.column_names:
        if name not in ("key", "input"):
            tags[writer.add(name, _tag_dtype(table[name]), (), "tag")] = table[name]
            _warn_if_rounded(name, table[name])
    with tqdm(total=len(dataset), unit=" samples", disable=None, leave=False) as bar:
        for start in range(0, len(dataset), writer.rows):
            rows = range(start, min(start + writer.rows, len(dataset)))
            for name, tag in tags.items():
                values = tag.slice(start, len(rows)).to_pylist()
                dtype = _tag_dtype(tag)
                writer.write(name, start, _as_array([v or "" for v in values] if dtype == "str" else values, dtype))
            batch = dataset.__getitems__(rows) if leaves else []
            for name, column in list(leaves.items()):
                try:
                    values = batch
                    for step in column.path:
                        values = [value[step] for value in values]
                except (KeyError, TypeError, IndexError):  # the schema does not say which leaves every sample has
                    left_out[_dotted(column.path)] = "some samples lack it"
                    writer.drop(name)
                    del leaves[name]
                else:
                    writer.write(name, start, _as_array(values, column.dtype))
            bar.update(len(rows))


def _tag_dtype(column: pa.ChunkedArray) -> str:
    if pa.types.is_boolean(column.type) and not column.null_count:
        return "bool"
    if pa.types.is_integer(column.type) and not column.null_count:
        return "int64"
    return "float64" if pa.types.is_primitive(column.type) else "str"  # a missing number is NaN, as in xarray


def _warn_if_rounded(name: str, column: pa.ChunkedArray) -> None:
    becomes_float = pa.types.is_integer(column.type) and column.null_count
    if becomes_float and any(abs(extreme or 0) > EXACT_IN_FLOAT for extreme in pc.min_max(column).as_py().values()):
        say(
            f"Warning: some samples lack the tag {name!r}, so it is exported as float64, which rounds its values "
            f"beyond 2^53. For the exact values, use featcache.open(CACHE).tag({name!r})."
        )


def _as_array(values: list[Any], dtype: str) -> NDArray[Any]:
    if dtype == "str":  # Zarr's text is UTF-8, which has no lone surrogates
        return np.array([value.encode(errors="backslashreplace").decode() for value in values], object)
    return np.asarray(values, dtype)


class _ZarrWriter:
    """zarr encodes into memory, and each chunk moves on to the store at once.

    The metadata goes last, because Zarr reads a missing chunk as zeros: until then, nothing there opens.
    """

    def __init__(self, store: Store, length: int, rows: int) -> None:
        self.store = store
        self.length = length
        self.rows = max(1, min(rows, length))  # of a chunk
        self.files: dict[str, Buffer] = {}
        self.root = zarr.create_group(MemoryStore(self.files), attributes={"coordinates": "key"})
        self.arrays: dict[str, zarr.Array[Any]] = {}
        self.taken = {"sample", METADATA}  # in lower case, since some disks ignore it

    def add(self, wanted: str, dtype: str, shape: tuple[int, ...], kind: str = "") -> str:
        """A new array, under the wanted name unless that is taken or cannot be a file's name."""
        name = re.sub(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]', "_", wanted[:60])
        while not name or name.startswith((".", "__")) or self.taken & {n.lower() for n in _axes(name, shape)}:
            name = f"{kind}.{name}"
        self.taken |= {n.lower() for n in _axes(name, shape)}
        self.arrays[name] = self.root.create_array(
            name,
            shape=(self.length, *shape),
            chunks=(self.rows, *shape),
            dtype=str if dtype == "str" else dtype,
            dimension_names=("sample", *_axes(name, shape)[1:]),
            chunk_key_encoding={"name": "default", "separator": "."},  # else each chunk lies in folders of its own
            attributes={} if name == wanted else {"long_name": wanted},
            config={"write_empty_chunks": True},
        )
        return name

    def write(self, name: str, start: int, values: NDArray[Any]) -> None:
        self.arrays[name][start : start + len(values)] = values
        self._move([path for path in self.files if path.rpartition("/")[2] != METADATA])

    def drop(self, name: str) -> None:
        del self.arrays[name], self.root[name]
        self.store.remove([name])

    def finish(self) -> None:
        with warnings.catch_warnings():
            # zarr warns that the format does not define this yet, and xarray warns where it is absent.
            warnings.filterwarnings("ignore", "Consolidated metadata")
            zarr.consolidate_metadata(self.root.store)
        self._move(sorted(self.files, key=lambda path: path == METADATA))

    def _move(self, paths: list[str]) -> None:
        for path in paths:
            self.store.write(path, self.files.pop(path).to_bytes())


def _axes(name: str, shape: tuple[int, ...]) -> list[str]:
    """An array's name, then those of its dimensions after `sample`. In xarray they share one namespace."""
    return [name, *(f"{name}_{axis}" for axis in range(len(shape)))]
