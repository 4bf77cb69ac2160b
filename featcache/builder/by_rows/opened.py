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


def first_unwatched(opened: Sequence[Sequence[str]], watched: Sequence[Sequence[str]]) -> str | None:
    """`opened` has the files of each of some items, and `watched` only some of each group, so any like those counts.

    That does not hold for a file that all the items read, as they do a table of labels.
    """
    groups = [(_folder_of(group), {os.path.splitext(file)[1].lower() for file in group}) for group in watched if group]
    for file in filter(os.path.isfile, dict.fromkeys(file for own in opened for file in own)):
        suffix, folder = os.path.splitext(file)[1].lower(), _folder_of([file])
        if len(opened) > 1 and all(file in own for own in opened):
            alike = (each for group in watched for each in group if os.path.basename(each) == os.path.basename(file))
            is_watched = any(_folder_of([each]) == folder for each in alike)
        else:
            is_watched = any(suffix in suffixes and folder.startswith(top) for top, suffixes in groups)
        if not is_watched:
            return file
    return None


def _folder_of(files: Sequence[str]) -> str:
    return os.path.join(os.path.commonpath(list(map(os.path.realpath, set(map(os.path.dirname, files))))), "")
