"""A receipt: what one shard holds, and which inputs finished or failed. It is written after its shard is durable.

The file has two documents. The first is all that planning needs, and does not grow with an input's samples;
the second has their keys and tags, and only `index` reads it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.format import document, forms, schema
from featcache.format.chunks.chunk_file import ENTRY, ChunkFile, Damage
from featcache.format.document import TEXTS, Texts
from featcache.format.encoding import kernels
from featcache.format.encoding.array_writer import Written
from featcache.format.layout import ID, RECEIPTS
from featcache.format.many_files import map_files
from featcache.format.shard import ARRAY_FORM, Array
from featcache.format.tags import KEY_HASH, TYPES, Tag, arrow_numbers, arrow_tags, hash_keys, pack_tags
from featcache.storage import Store
from featcache.units import show_command

if TYPE_CHECKING:
    import pyarrow as pa

SUFFIX = ".receipt"
LISTING = -1  # in place of a sample's position: the input itself failed
ALL_PRODUCERS = -1  # in place of one producer's number
# A file's companions change only these low bits of its change token, so the rest tell whether the file has changed.
COMPANION_BITS = 32
UNKNOWN = -1  # in place of a digest
_VERSION_1_WIDTH = 7  # of an entry
_FIRST_READ = 1 << 16
_MAX_LISTED = 1 << 40
_AT_ONCE = 2048  # receipts that are held in memory at one time


class Entry(NamedTuple):
    """What a receipt says of one input. A receipt holds these as the columns of one int64 table."""

    revision: int
    origin: int  # a digest of the stamp with which the revision began; it tells apart two that share a number
    size: int  # the stamp: the input's size,
    change_token: int  # and a hash of its modification time or ETag
    listed: int  # how many samples had been listed,
    listing: int  # and a digest of those
    closed: int  # 1 where that is all of them
    pairing: int = UNKNOWN  # a digest of what they are, their tags aside
    retags: int = 0  # how often the revision's tags have been replaced


class Outcome(NamedTuple):
    """A sample that was skipped or failed, or an input that failed."""

    entry: int
    position: int
    producer: int  # its place in `Receipt.producers`, or ALL_PRODUCERS
    failed: int
    cause: int  # its place in `Receipt.causes`


FACTS: dict[str, forms.Form] = {
    "producers": [str],
    "context": str,
    "tags": forms.mapping(frozenset(TYPES)),
    "causes": [(str, str)],
    "failed_keys": [str],
    "voids": [(str, str, forms.count, forms.count)],
    "arrays": [(ARRAY_FORM, forms.count, schema.FORM, forms.mapping(forms.count))],
}
_COLUMNS = {
    "names": TEXTS,
    "entries": forms.column("int64", None, None),
    "spans": forms.column("int64", None, 3),
    "outcomes": forms.column("int64", None, len(Outcome._fields)),
}


def table(rows: Sequence[Sequence[int]], width: int) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(len(rows), width)


@dataclass
class Receipt:
    id: str  # also its shard's
    producers: list[str]  # all those of the job that wrote it, whichever this shard holds
    context: str = ""  # a digest of the settings that are no part of an identity, but may steer a listing
    names: Texts = field(default_factory=lambda: document.pack_texts([]))  # of the entries' inputs
    entries: NDArray[np.int64] = field(default_factory=lambda: table([], len(Entry._fields)))
    spans: NDArray[np.int64] = field(default_factory=lambda: table([], 3))  # the shard's rows: entry, position, count
    arrays: list[Written] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)  # their types
    outcomes: NDArray[np.int64] = field(default_factory=lambda: table([], len(Outcome._fields)))
    causes: list[tuple[str, str]] = field(default_factory=list)  # a line, and a traceback
    failed_keys: list[str] = field(default_factory=list)  # for each outcome that is a failure
    voids: list[tuple[str, str, int, int]] = field(default_factory=list)  # shard, producer, first row, end row

    @property
    def rows(self) -> int:
        return int(self.spans[:, 2].sum())

    @property
    def has_only_tags(self) -> bool:
        """Whether its rows are new tags for samples that lie in other shards."""
        return len(self.spans) > 0 and not self.arrays

    def files(self) -> Iterator[tuple[Array, ChunkFile]]:
        rows = self.rows
        return ((written.array, written.array.file(self.id, written.size, rows)) for written in self.arrays)

    def write(self, store: Store, keys: Sequence[str] = (), tags: Sequence[Mapping[str, Tag]] = ()) -> None:
        self.tags, tag_columns = pack_tags(tags)
        facts = {name: getattr(self, name) for name in FACTS}
        facts["arrays"] = arrays_to_json(self.arrays)
        head = document.dump(facts, {name: getattr(self, name) for name in _COLUMNS})
        body = document.dump({}, {"keys": document.pack_texts(keys), "hashes": hash_keys(keys), "tags": tag_columns})
        store.write(path_of(self.id), len(head).to_bytes(8, "little") + head + body)


def arrays_to_json(arrays: list[Written]) -> list[object]:
    return [(array, size, schema.to_json(leaves), sizes) for array, size, leaves, sizes in arrays]


def arrays_from_json(rows: list[Any]) -> list[Written]:
    return [Written(Array.from_json(array), size, schema.from_json(leaves), raw) for array, size, leaves, raw in rows]


def path_of(receipt: str) -> str:
    return f"{RECEIPTS}/{receipt}{SUFFIX}"


def _parsing(store: Store, receipt: str) -> AbstractContextManager[None]:
    command = show_command("verify", store.url, "--repair")
    fix = f"Run `{command}`, then build again to recompute its samples."
    return document.parsing(store.where(path_of(receipt)), fix)


def read_receipt(store: Store, receipt: str) -> Receipt:
    with _parsing(store, receipt):
        data = store.read(path_of(receipt), 0, _FIRST_READ)
        end = 8 + int.from_bytes(data[:8], "little")
        if len(data) == _FIRST_READ < end < 1 << 32:
            data += store.read(path_of(receipt), len(data), end)
        facts, columns = document.load(data[8:end], FACTS, _COLUMNS)
        facts["arrays"] = arrays_from_json(facts["arrays"])
        columns["entries"] = _widened(columns["entries"])
        found = Receipt(receipt, **facts, **columns)
        _check(found)
        return found


def _widened(entries: NDArray[np.int64]) -> NDArray[np.int64]:
    if entries.shape[1] == _VERSION_1_WIDTH:
        return np.hstack([entries, np.tile(np.array([UNKNOWN, 0], np.int64), (len(entries), 1))])
    if entries.shape[1] != len(Entry._fields):
        raise Damage("is malformed")
    return entries


def _check(receipt: Receipt) -> None:
    document.check_texts(receipt.names, len(receipt.entries))
    entries = dict(zip(Entry._fields, receipt.entries.T))
    outcomes = dict(zip(Outcome._fields, receipt.outcomes.T))
    entry, position, count = receipt.spans.T
    listed = entries["listed"]

    def within(values: NDArray[np.int64], low: int, end: int | NDArray[np.int64]) -> bool:
        return bool(((low <= values) & (values < end)).all())

    if not (
        within(listed, 0, _MAX_LISTED)
        and within(entries["revision"], 0, _MAX_LISTED)
        and within(entries["retags"], 0, _MAX_LISTED)
        and within(entry, 0, len(listed))
        and within(position, 0, listed[entry])
        and within(count, 1, listed[entry] - position + 1)
        and within(outcomes["entry"], 0, len(listed))
        and within(outcomes["position"], LISTING, listed[outcomes["entry"]])
        and within(outcomes["producer"], ALL_PRODUCERS, len(receipt.producers))
        and within(outcomes["failed"], 0, 2)
        and within(outcomes["cause"], 0, len(receipt.causes))
        and outcomes["failed"].sum() == len(receipt.failed_keys)
        and all(written.size > receipt.rows * ENTRY > 0 for written in receipt.arrays)
        and all(first <= end for _, _, first, end in receipt.voids)
    ):
        raise Damage("contradicts itself")


def list_receipts(store: Store, run: str = "") -> list[str]:
    """The sorted ids of all receipts, or of one run's."""
    names = store.names(RECEIPTS, run)
    return [name[: -len(SUFFIX)] for name in names if name.endswith(SUFFIX) and ID.fullmatch(name[: -len(SUFFIX)])]


def each_receipt(store: Store, ids: Sequence[str]) -> Iterator[Receipt]:
    """The receipts with these ids, except those that no longer exist."""

    def read(receipt: str) -> Receipt | None:
        try:
            return read_receipt(store, receipt)
        except FileNotFoundError:  # `clean` removed it just now
            return None

    for first in range(0, len(ids), _AT_ONCE):
        yield from filter(None, map_files(store, read, ids[first : first + _AT_ONCE]))


def read_receipts(store: Store) -> list[Receipt]:
    return list(each_receipt(store, list_receipts(store)))


def read_rows(store: Store, receipt: Receipt, tags: Mapping[str, str]) -> pa.Table:
    """The key, the key's hash and the given tags of each row of a receipt's shard."""
    import pyarrow as pa

    with _parsing(store, receipt.id):
        data = store.read(path_of(receipt.id))
        form = {"keys": TEXTS, "hashes": forms.column("uint64", receipt.rows), "tags": forms.mapping(dict)}
        _, columns = document.load(data[8 + int.from_bytes(data[:8], "little") :], {}, form)
        document.check_texts(columns["keys"], receipt.rows)
        keys = {
            "key": kernels.cast(document.arrow_texts(columns["keys"]), pa.string()),
            KEY_HASH: arrow_numbers(columns["hashes"]),
        }
        return pa.table(keys | arrow_tags(columns["tags"], receipt.rows, tags))
