"""A folder on a disk or in an object store, behind a few calls."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from featcache.errors import UsageError
from featcache.storage.local import LocalStore
from featcache.storage.store import FileInfo, Store

__all__ = ["FileInfo", "LocalStore", "Store", "is_remote", "open_store", "options_for_out"]

_URL = re.compile(r"(?!file://|local://)[A-Za-z][A-Za-z0-9+.-]+(://|::)")


def is_remote(location: str) -> bool:
    return bool(_URL.match(location))


def options_for_out(cache: str, out: str, options: Mapping[str, object] | None) -> Mapping[str, object] | None:
    """A command's options are its cache's, unless that is local: one kind of store refuses another's."""
    is_same_kind = not is_remote(cache) or cache.partition(":")[0] == out.partition(":")[0]
    return options if is_same_kind else None


def open_store(location: str | os.PathLike[str], storage_options: Mapping[str, object] | None = None) -> Store:
    """The store for a path or an fsspec URL. Nothing is read or created yet."""
    if not isinstance(location, (str, os.PathLike)) or not os.fspath(location):
        raise UsageError(f"A cache is named by a path or a URL; got {location!r}.")
    location = os.fspath(location)
    if is_remote(location):
        from featcache.storage.remote import RemoteStore

        return RemoteStore(location, storage_options)
    return LocalStore(re.sub(r"^(file|local)://", "", location))
