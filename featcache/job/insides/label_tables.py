"""The labels that a dataset's rows have in a dict, or in a pandas table's index. It may hold other splits' too."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from featcache.job.describe.objects import SCALARS
from featcache.job.insides.datasets import spread

# How a row's name may be written as a key.
_FORMS: list[Callable[[Any], object]] = [
    lambda name: name,
    os.path.basename,
    lambda name: Path(name).stem,
    Path,
    lambda name: "/".join(name.split("/")[-2:]),
    lambda name: "/".join(name.split("/")[-3:]),
]


def entries_by_index(table: object, length: int) -> list[object]:
    """Those of some rows, spread evenly, or nothing."""
    return _entries(table, spread(range(length), length)) if isinstance(table, dict) else []


def entries_by_name(table: object, names: list[object]) -> list[object]:
    """One for each name, or nothing."""
    for form in _FORMS if isinstance(names[0], str) else _FORMS[:1]:
        with suppress(Exception):  # any object may resist, and then tells nothing
            if _entries(table, [form(names[0])]) and (found := _entries(table, list(map(form, names)))):
                return found
    return []


def _entries(table: Any, keys: list[object]) -> list[object]:
    """One that lacks some keys, or holds arrays or objects, is more likely a memo of the items."""
    if not isinstance(table, dict):
        entries: list[object] = table.loc[keys].to_numpy().tolist()
    else:
        entries = [table[key] for key in keys] if all(key in table for key in keys) else []
    return entries if all(map(_is_label, entries)) else []


def _is_label(value: object) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_label, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*SCALARS, os.PathLike, np.generic))
