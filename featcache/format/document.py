"""The container of plans, receipts and the manifest's footer: JSON and named arrays, compressed and checksummed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from featcache.errors import CorruptError
from featcache.format import forms
from featcache.format.chunks import record
from featcache.format.chunks.chunk_file import Damage, checksum, intact, view_of
from featcache.format.chunks.codec import Codec, decompress
from featcache.format.chunks.values import MAX_RECORD, flatten

if TYPE_CHECKING:
    import pyarrow as pa

Texts = dict[str, NDArray[Any]]  # many strings as two arrays: their UTF-8 end to end, and their lengths
TEXTS: forms.Form = {"utf8": forms.column("uint8"), "lengths": forms.column("uint32")}


def dump(facts: Mapping[str, object], columns: Mapping[str, object]) -> bytes:
    raw = record.encode(*flatten({"facts": json.dumps(facts), "columns": columns}, "the document"))
    raw += bytes(-len(raw) % 4)
    # Shuffling helps columns of numbers and hurts text.
    packed = min(Codec("zstd").compress(raw), Codec("zstd", shuffle=4).compress(raw), key=len)
    return packed + checksum(packed)


def load(data: bytes, facts_form: Any, columns_form: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A document's facts and columns, which have these `forms`."""
    if not intact(data):
        raise Damage("fails its checksum")
    value = record.decode(decompress(data, MAX_RECORD + 2 * record.PREFIX))
    facts = json.loads(value["facts"])
    columns = value["columns"]
    forms.expect([facts, columns], (facts_form, columns_form))
    return facts, columns


@contextmanager
def parsing(file: str, fix: str) -> Iterator[None]:
    """Turns whatever goes wrong in reading a document into an error that names the file."""
    try:
        yield
    except (Damage, *record.MALFORMED) as error:
        raise CorruptError(
            f"{file} is damaged: it {error if isinstance(error, Damage) else 'is malformed'}. {fix}"
        ) from error


def digest(*parts: object) -> str:
    """A name for some content: JSON-able values and contiguous arrays."""
    hasher = hashlib.sha256()
    for part in parts:
        data = view_of(part if isinstance(part, np.ndarray) else json.dumps(part, sort_keys=True).encode())
        hasher.update(b"%d:" % data.nbytes)
        hasher.update(data)
    return hasher.hexdigest()[:24]


def utf8(text: str) -> bytes:
    # A file's name need not be valid Unicode, and Parquet's strings must be.
    return text.encode("utf-8", "backslashreplace")


def pack_texts(texts: Sequence[str]) -> Texts:
    joined = "".join(texts)
    parts: Iterable[Sized] = texts if joined.isascii() else map(utf8, texts)
    return {
        "utf8": np.frombuffer(utf8(joined), np.uint8),
        "lengths": np.fromiter(map(len, parts), np.uint32, len(texts)),
    }


def check_texts(texts: Texts, count: int) -> None:
    if len(texts["lengths"]) != count or texts["lengths"].sum(dtype=np.int64) != texts["utf8"].nbytes:
        raise Damage("holds the wrong number of names")
    if texts["utf8"].max(initial=0) > 127:
        arrow_texts(texts).validate(full=True)


def unpack_texts(texts: Texts) -> list[str]:
    data = texts["utf8"].tobytes()
    ends = np.cumsum(texts["lengths"], dtype=np.int64).tolist()
    return [data[start:end].decode() for start, end in zip([0, *ends], ends)]


def arrow_texts(*columns: Texts) -> pa.LargeStringArray:
    """The strings of several columns, end to end, with no Python object for any."""
    import pyarrow as pa

    lengths = np.concatenate([np.zeros(1, np.int64), *(column["lengths"] for column in columns)])
    data = np.concatenate([np.zeros(0, np.uint8), *(column["utf8"] for column in columns)])
    return pa.LargeStringArray.from_buffers(len(lengths) - 1, pa.py_buffer(np.cumsum(lengths)), pa.py_buffer(data))
