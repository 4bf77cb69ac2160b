"""The names of inputs: a file's path below the root, or the item itself."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray

from featcache.errors import UsageError
from featcache.inputs import left_out
from featcache.inputs.filesystem import join, parent, public
from featcache.storage import is_remote
from featcache.units import show_text

# What an input may be: whatever has a name by `item_name`.
Scalar = Union[None, bool, int, float, str, "os.PathLike[str]", np.generic]
Item = Union[Scalar, NDArray[Any], Sequence["Item"], Mapping[str, "Item"]]


def names_of(values: list[Item], are_files: Iterable[int], roots: list[str]) -> list[str]:
    prefixes = [join(public(root), "") for root in roots]
    names = (_file_name(value, prefixes) if is_file else item_name(value) for value, is_file in zip(values, are_files))
    return [name if name.isascii() else _printable(name) for name in names]


def _plain(value: Item) -> Item:
    if isinstance(value, (np.generic, np.ndarray)):
        plain: Item = value.tolist()
        return plain
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{type(value).__name__} is not JSON-able")


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True, default=_plain).encode


def item_name(item: Item) -> str:
    """A string is its own name, and anything else is named by its compact JSON, with sorted keys."""
    if isinstance(item, str):
        return str.__str__(item)  # the text itself, even of an enum
    if type(item) is int:
        return str(item)
    try:
        return _encode(item)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"The input {show_text(repr(item)[:80])} cannot be named: {error}. Inputs are paths, text, numbers, or "
            "lists and dicts of those. Give a table or a dataset as fc.rows(...), or give an id and load the "
            "object in the job."
        ) from None


def common_parents(folders: Iterable[str]) -> list[str]:
    """One for each protocol or drive."""
    groups: dict[str, list[list[str]]] = {}
    for folder in folders:
        parts = public(folder).rstrip("/").split("/")
        groups.setdefault(parts[0], []).append(parts)
    return ["/".join(os.path.commonprefix(group)) + "/" for group in groups.values()]  # noqa: RUF071


def _file_name(value: Item, prefixes: list[str]) -> str:
    if isinstance(value, tuple):
        return f"{_file_name(value[0], prefixes)}#{item_name(value[1])}"
    path = str(value)
    if path[0] != "/":
        path = public(path)
    for prefix in prefixes:
        if path.startswith(prefix):
            return path[len(prefix) :].lstrip("/") or path.rstrip("/").rpartition("/")[2]
        if path + "/" == prefix:
            return path.rpartition("/")[2]
    if not is_remote(path):  # the root and the file may be reached through different links
        real, folder = join(os.path.realpath(prefixes[0]), ""), path
        while folder != parent(folder):
            if join(os.path.realpath(folder), "") == real:
                return path[len(folder) :].lstrip("/") or path.rpartition("/")[2]
            folder = parent(folder)
    raise UsageError(f"{show_text(path)} is not below --root {prefixes[0]}. Give a root that holds all the inputs.")


def _printable(name: str) -> str:
    """Plans and manifests hold UTF-8, so the bytes of a name that is not appear as `\\xe9`."""
    try:
        return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeError:
        return name.encode("utf-8", "backslashreplace").decode()


def without_repeats(names: list[str], values: list[Item]) -> list[int] | None:
    """The rows to keep, or None for all. Two different inputs of one name are refused."""
    hashes = np.sort(np.fromiter(map(hash, names), np.int64, len(names)))  # a tenth of the memory of a set
    if (hashes[1:] != hashes[:-1]).all():
        return None
    first: dict[str, int] = {}
    for row, name in enumerate(names):
        one, other = values[first.setdefault(name, row)], values[row]
        if one is not other and (isinstance(one, str) or isinstance(other, str)) and one != other:
            shown = [repr(public(value) if isinstance(value, str) else value) for value in (one, other)]
            raise UsageError(
                f"Two different inputs would both be named {show_text(name)}: {shown[0]} and {shown[1]}. "
                "Drop one, or give them all in the same form."
            )
    if len(first) < len(names):
        example = next(name for row, name in enumerate(names) if first[name] != row)
        remark = "of an earlier input" + " (fc.rows keeps equal rows)" * isinstance(values[0], Mapping)
        left_out.note("repeat", example[:200] + "…" * (len(example) > 200), remark, len(names) - len(first))
    return list(first.values())
