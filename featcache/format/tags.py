"""Keys and tags: what they may be, and their columns in receipts and in the manifest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import chain
from typing import TYPE_CHECKING, Any, TypedDict, Union

import numpy as np
from numpy.typing import DTypeLike, NDArray

from featcache.errors import Error, UsageError
from featcache.format import forms
from featcache.format.document import TEXTS, Texts, arrow_texts, check_texts, pack_texts, utf8
from featcache.format.encoding import kernels

if TYPE_CHECKING:
    import pyarrow as pa

MAX_KEY = 16_384  # characters
MAX_TAG = 1 << 20  # characters
KEY_HASH = "__key_hash"
# The tags of fc.cache: what an item was, and for a few items, whether it varies when read again, and a file it reads.
FORM = "item_form"
VARIES = "item_varies"
READS = "item_reads"
ITEM_TAGS = (FORM, VARIES, READS)
TYPES = ("bool", "int", "float", "str")  # each can hold the ones before it, but see `exact_type`
_DTYPES = {"bool": np.bool_, "int": np.int64, "float": np.float64}
EXACT_IN_FLOAT = 1 << 53  # up to here, a float64 holds every integer

Tag = Union[bool, int, float, str, None]


class TagColumn(TypedDict, total=False):
    values: NDArray[Any]  # the numbers, or for text each row's place in `texts`
    texts: Texts
    valid: NDArray[np.bool_]  # only where some rows lack the tag


def check_key(key: object) -> str:
    if not isinstance(key, str):
        raise Error(f"A key must be a str, not {type(key).__name__}. Write fc.Sample(key=str(...)).")
    if len(key) > MAX_KEY:
        raise Error(f"A key has {len(key):,} characters, over the limit of {MAX_KEY:,}. Give fc.Sample a shorter key.")
    return key


def default_key(name: str, suffix: str) -> str:
    """An input's name, and a suffix such as `/0`. Of a name that is too long for a key, its start and a digest."""
    if len(name) + len(suffix) > MAX_KEY:
        name = f"{name[:200]}...{blake2b(utf8(name), digest_size=16).hexdigest()}"
    return name + suffix


def is_numbered(key: str, name: str, position: int) -> bool:
    """Whether a key says only where in its input the sample was listed."""
    return key == default_key(name, f"/{position}")


def check_tags(tags: object) -> dict[str, Tag]:
    """A copy of a sample's tags, as plain Python scalars."""
    if type(tags) is not dict and not isinstance(tags, Mapping):
        raise Error(f"Tags must be a dict, not {type(tags).__name__}.")
    plain = {}
    for name, value in tags.items():
        if not isinstance(name, str) or name in ("key", "input"):
            raise Error(f"A tag cannot be named {name!r}. Use a str other than 'key' and 'input'.")
        kind = type(value)
        if not (kind is str or kind is int or kind is float or kind is bool or value is None):
            value = _plain(name, value)
            kind = type(value)
        if (kind is int and not -(1 << 63) <= value < 1 << 63) or (kind is str and len(value) > MAX_TAG):
            problem = "is past 64 bits" if kind is int else f"is longer than {MAX_TAG:,} characters"
            raise Error(f"The tag {name!r} {problem}, which is too large for a tag. Store it as a feature.")
        plain[name] = value
    return plain


def _plain(name: str, value: Any) -> Tag:
    if getattr(value, "ndim", None) == 0 and value.dtype not in ("M8[ns]", "m8[ns]"):
        value = value.item()
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, str):
        return "".join(value)
    raise Error(f"The tag {name!r} is a {type(value).__name__}. Tags are str, int, float, bool or None.")


def hash_keys(keys: Iterable[str]) -> NDArray[np.uint64]:
    begin = blake2b(digest_size=8).copy  # to make each anew takes twice as long
    digests = []
    for key in keys:
        hasher = begin()
        hasher.update(utf8(key))
        digests.append(hasher.digest())
    return np.frombuffer(b"".join(digests), "<u8")


def pack_tags(rows: Sequence[Mapping[str, Tag]]) -> tuple[dict[str, str], dict[str, TagColumn]]:
    """Each tag's type and its column. A tag that is None in every row has neither."""
    types, columns = {}, {}
    for name in dict.fromkeys(chain.from_iterable(rows)):
        values = [row.get(name) for row in rows]
        kinds = {kind.__name__ for kind in set(map(type, values))}
        column: TagColumn = {}
        if kinds == {"NoneType"}:
            continue
        kind = widest(kinds - {"NoneType"})
        if kind == "float" and "int" in kinds:
            integers = np.array([value for value in values if type(value) is int], np.int64)
            floats = np.array([value for value in values if type(value) is float], np.float64)
            kind = exact_type(name, [integers], [floats])
            if kind == "int":
                values = [None if value is None or math.isnan(value) else int(value) for value in values]  # type: ignore[arg-type]
        if None in values:
            column["valid"] = np.array([value is not None for value in values])
            values = [False if value is None else value for value in values]
        name = utf8(name).decode()
        types[name] = kind
        if kind == "str":
            codes: dict[Tag, int] = {}
            texts = values if kinds <= {"str", "NoneType"} else map(_as_text, values)
            column["values"] = np.array([codes.setdefault(text or "", len(codes)) for text in texts], np.int32)
            column["texts"] = pack_texts(list(map(str, codes)))
        else:
            column["values"] = np.array(values, _DTYPES[kind])
        columns[name] = column
    return types, columns


def _as_text(value: Tag) -> str:
    """As `widen` spells it, so that it makes no difference which samples share a shard."""
    return value if type(value) is str else str(widen(arrow_numbers(np.array([value])), "str")[0])


def widen(array: pa.Array, kind: str) -> pa.Array:
    """A tag's values in a type that is later in `TYPES`, or in the one that `exact_type` gave."""
    if kind == "int" and array.type == arrow_type("float"):
        floats = numpy_numbers(array, np.float64)
        valid = numpy_numbers(array.is_valid().cast("uint8"), np.bool_) & np.isfinite(floats)
        array = arrow_numbers(floats, valid)
    if kind == "str" and array.type == arrow_type("bool"):
        array = array.cast(arrow_type("int"))
    return kernels.cast(array, arrow_type(kind), safe=False)


def widest(types: Iterable[str]) -> str:
    return max(types, key=TYPES.index)


def tag_names(tables: Iterable[Mapping[str, str]]) -> list[str]:
    """The tags of several places, in the order in which they first appear."""
    return list(dict.fromkeys(name for types in tables for name in types))


def exact_type(name: str, integers: Iterable[NDArray[np.int64]], floats: Iterable[NDArray[np.float64]]) -> str:
    """The type of a tag that has both of these: `float`, unless that would round one of the integers.

    Then it is `int`, where a NaN stands for a missing value and the other floats are whole. Anything else is refused.
    """
    large = (
        number for some in integers for number in some[(some > EXACT_IN_FLOAT) | (some < -EXACT_IN_FLOAT)].tolist()
    )
    rounded = next((number for number in large if float(number) != number), None)
    if rounded is None:
        return "float"
    for some in floats:
        # A float past `EXACT_IN_FLOAT` may be an integer that has been rounded already.
        unfit = some[(np.abs(some) >= EXACT_IN_FLOAT) | (np.floor(some) < some)]
        if len(unfit):
            raise UsageError(
                f"The tag {name!r} holds both the integer {rounded} and the float {unfit[0]}, and as a float that "
                f"integer would become {float(rounded):.0f}. Give the tag one type, with None where it has no value, "
                "and build into a new folder."
            )
    return "int"


def common_type(name: str, kinds: Sequence[str | None], read: Callable[[int], pa.Array | pa.ChunkedArray]) -> str:
    """The type for a tag that has these types in several places. `read(place)` is asked only if values must decide."""
    kind = widest(filter(None, kinds))
    if kind != "float" or "int" not in kinds:
        return kind

    def numbers(wanted: str) -> Iterator[NDArray[Any]]:
        places = (place for place, own in enumerate(kinds) if own == wanted)
        return (numpy_numbers(read(place).drop_null(), _DTYPES[wanted]) for place in places)

    return exact_type(name, numbers("int"), numbers("float"))


def arrow_numbers(values: NDArray[Any], valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Like pyarrow.array, which takes a third of a second to import pandas wherever that is installed."""
    import pyarrow as pa

    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    mask = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [mask, pa.py_buffer(data)])


def numpy_numbers(column: pa.Array | pa.ChunkedArray, dtype: DTypeLike) -> NDArray[Any]:
    """A column of numbers without nulls, as numpy; also without pandas."""
    size = np.dtype(dtype).itemsize
    chunks = [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk)]
    parts = [np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * size) for chunk in chunks]
    return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, dtype), *parts])


def arrow_type(kind: str) -> pa.DataType:
    import pyarrow as pa

    return pa.string() if kind == "str" else pa.from_numpy_dtype(_DTYPES[kind])


def arrow_tags(columns: Mapping[str, TagColumn], rows: int, types: Mapping[str, str]) -> dict[str, pa.Array]:
    """The columns named in `types`, widened to those types; null where `columns` lacks one."""
    import pyarrow as pa

    arrays = {}
    for name, kind in types.items():
        column = columns.get(name)
        if column is None:
            arrays[name] = pa.nulls(rows, arrow_type(kind))
            continue
        values, texts = column["values"], column.get("texts")
        forms.expect([column.get("valid"), texts], (forms.maybe(forms.column("bool", rows)), forms.maybe(TEXTS)))
        array = arrow_numbers(values.reshape(rows), column.get("valid"))
        if texts:
            check_texts(texts, len(texts["lengths"]))
            array = kernels.take(arrow_texts(texts), array)
        arrays[name] = widen(array, kind)
    return arrays
