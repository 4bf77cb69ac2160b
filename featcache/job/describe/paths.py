"""Lists whose entries are paths of files, or hold some."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import islice

_FILES = 1000
_FIELDS = 16  # of one entry
_LIKE_A_PATH = re.compile(r"(?!.*://)[^\n\0]{0,4096}\.[A-Za-z][A-Za-z0-9]{0,4}")


def files_in(items: Sequence[object]) -> list[str]:
    """Up to a thousand, spread evenly, where the items are paths or begin with one, as `(path, label)` does."""

    def path_of(item: object) -> str:
        return _as_path(item[0] if isinstance(item, tuple) and item else item)

    if len(items) < 2 or "." not in path_of(items[0]) or not os.path.isfile(path_of(items[0])):
        return []
    return list(filter(None, map(path_of, _some(items))))


def folder_in(items: Sequence[object]) -> str | None:
    """The folder that holds the items' files, as they spell it. None where they name no files.

    It does not look for them, since a machine that only trains may have the list without the files.
    """
    first = _fields(items[0]) if len(items) > 1 else []
    places = [place for place, path in enumerate(first) if _LIKE_A_PATH.fullmatch(path)]
    if not places:
        return None
    return common_folder([path for item in _some(items) for place, path in enumerate(_fields(item)) if place in places])


def common_folder(paths: list[str]) -> str:
    """With its last slash."""
    shared = os.path.commonprefix(paths)  # noqa: RUF071, since commonpath would change the spelling
    return shared[: shared.rfind(os.sep) + 1]


def _some(items: Sequence[object]) -> Sequence[object]:
    return items[:: -(-len(items) // _FILES)]


def _fields(item: object) -> list[str]:
    if isinstance(item, (dict, tuple, list)):
        return list(map(_as_path, islice(item.values() if isinstance(item, dict) else item, _FIELDS)))
    return [_as_path(item)]


def _as_path(value: object) -> str:
    return str(value) if isinstance(value, (str, os.PathLike)) else ""
