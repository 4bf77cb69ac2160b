"""The files that a dataset really opens, to tell whether the guess at those to watch has found them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

_NO_DATA = (".py", ".pyc", ".so", ".lock")
_listening: list[list[str]] = []


@cache
def _listen() -> None:
    """Python cannot remove a hook. It sees what opens files through Python, as PIL, numpy and torch do."""

    def hook(event: str, arguments: tuple[object, ...]) -> None:
        if _listening and event == "open":
            path, mode = arguments[:2]
            if isinstance(path, (str, os.PathLike)) and mode == "r":
                _listening[-1].append(str(path))

    sys.addaudithook(hook)


@contextmanager
def noting_files() -> Iterator[list[str]]:
    """Gives a list, which afterwards has the data files that were opened for reading."""
    _listen()
    opened: list[str] = []
    _listening.append(opened)
    try:
        yield opened
    finally:
        _listening.pop()
    opened[:] = [
        path
        for path in opened
        if not (path.endswith(_NO_DATA) or path.startswith(("/proc/", "/sys/")) or "-packages/" in path)
        and path.isprintable()
        and os.path.isfile(path)
    ]


def first_unwatched(opened: Sequence[str], watched: Sequence[Sequence[str]]) -> str | None:
    """Of one file for each of some items. `watched` has only some files of each group, so any like those counts."""
    if len(set(opened)) < 2:  # all read the same, which is no item's own
        return None
    groups = [(_folder_of(group), {os.path.splitext(file)[1].lower() for file in group}) for group in watched if group]
    for file in filter(os.path.isfile, opened):
        suffix, own = os.path.splitext(file)[1].lower(), _folder_of([file])
        if not any(suffix in suffixes and own.startswith(folder) for folder, suffixes in groups):
            return file
    return None


def _folder_of(files: Sequence[str]) -> str:
    return os.path.join(os.path.commonpath(list(map(os.path.realpath, set(map(os.path.dirname, files))))), "")
