"""Finding and reading the files of a driving dataset, on disk or at a URL."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import featcache as fc


def files_below(path: str) -> list[str]:
    """The file `path`, or all the files below the folder `path`, sorted. Hidden folders and `._*` are left out."""
    if "://" in path:
        remote = _filesystem(path)
        found = [remote.unstrip_protocol(name) for name in remote.find(path)]
    else:
        found = list(_walk(path, set())) if os.path.isdir(path) else [path]
    return sorted(name for name in found if not os.path.basename(name).startswith("._"))


def read_if_there(path: str) -> bytes | None:
    try:
        if "://" in path:
            return bytes(_filesystem(path).cat_file(path))
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def read(path: str, what: str) -> bytes:
    """A file's bytes. `what` says what the file is, for the error if it is missing."""
    data = read_if_there(path)
    if data is None:
        raise fc.Error(f"{path} is missing: it is {what}. Copy or unpack the dataset again.")
    return data


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    # Datasets are often put together from links to folders, so follow them, each once.
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif not entry.name.startswith("."):
            if entry.is_symlink():
                target = os.path.realpath(entry.path)
                if target in seen or os.path.join(os.path.realpath(folder), "").startswith(os.path.join(target, "")):
                    continue
                seen.add(target)
            yield from _walk(entry.path, seen)


def _filesystem(url: str) -> Any:
    return _connect(url.partition("://")[0], os.getpid())


@cache
def _connect(protocol: str, process: int) -> Any:
    """One filesystem for each process, since a connection does not survive a fork."""
    import fsspec

    return fsspec.filesystem(protocol, skip_instance_cache=True, use_listings_cache=False)
