"""Where things lie in a cache's folder, and which format it has."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress

from featcache.errors import CacheError, CorruptError, UsageError
from featcache.storage import Store
from featcache.storage.local import TEMPORARY
from featcache.units import show_some

FORMAT = 2
MANIFEST_FORMAT = 1  # what a manifest says of itself: it and the shards are as in version 1
MARKER, MANIFEST = "cache.json", "manifest.parquet"
PLANS, SHARDS, RECEIPTS, MANIFESTS, PROGRESS = "plans", "shards", "receipts", "manifests", "progress"
PROVENANCE = "provenance"
SCANS = "scans"  # what was found in sources of rows, so that they need not be read again
SUMMARY = "receipts.summary"
CLAIMS = "claims"  # of elastic nodes: empty files, which are only hints
COPY_NOTES = "copied"  # of a copy, which has these in place of plans and receipts
ID = re.compile(r"[0-9a-f]{24}")
RUN = 8  # an id's first characters, which tell the run that made it
OPENING = "0000"  # a receipt that only begins revisions has as its id: the run, this, and a digest of its content
_IGNORED = (".DS_Store", "lost+found")


def new_id(run: str = "") -> str:
    return run + os.urandom(12).hex()[len(run) :]


def manifest_path(digest: str) -> str:
    return f"{MANIFESTS}/{digest}.parquet"


def check_format(store: Store, version: int, newest: int = FORMAT) -> None:
    if version > newest:
        raise CacheError(
            f"{store.url} is a cache of format version {version}, newer than this featcache reads (up to {newest}). "
            "Upgrade featcache."
        )


def is_cache(store: Store) -> bool:
    return version_of(store) > 0


def version_of(store: Store) -> int:
    """The format of a folder that is marked as a cache, and else 0. A newer one is an error."""
    try:
        version: int = json.loads(store.read(MARKER, 0, 4096))["featcache_format"]
        check_format(store, version)
    except FileNotFoundError:
        return 0
    except (ValueError, LookupError, TypeError):
        raise CorruptError(
            f"{store.where(MARKER)} is damaged, or is not featcache's. If {store.url} is a cache, "
            f"write {json.dumps({'featcache_format': FORMAT})} into that file."
        ) from None
    return max(version, 1)


def copy_in(store: Store) -> str | None:
    """If `fc.copy` made this cache, the digest of the view that it copied. Otherwise None."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        return str(json.loads(store.read(MARKER, 0, 4096))["copy"])
    return None


def unfinished_copy(store: Store) -> CacheError:
    return CacheError(f"{store.url} is a copy that has not finished. Run the same copy again to finish it.")


def require_cache(store: Store) -> None:
    if is_cache(store):
        return
    try:
        store.stat("")
    except FileNotFoundError:
        problem = "does not exist"
    else:
        problem = f"is not a cache: it has no {MARKER}"
    raise CacheError(f"{store.url} {problem}. Check the path, or make a cache there with `featcache build`.")


def strangers(names: list[str]) -> list[str]:
    """The entries that keep a folder from counting as empty."""
    return [name for name in names if not name.startswith((TEMPORARY, "._")) and name not in _IGNORED]


def check_out(store: Store) -> int:
    """The format of the cache at a build's `--out`, or 0 if the folder is empty. It must be one of the two."""
    if store.is_local and os.path.isfile(store.url):
        raise UsageError(f"--out {store.url} is a file. Give a new or empty folder.")
    # Listed first, so that a node which makes the cache at this moment is not taken for a stranger.
    names = [entry.name for entry in store.entries()]
    others = strangers(names)
    try:
        marked = version_of(store)
    except CorruptError:
        if PLANS in names:
            raise
        marked = 0
    if others and not marked:
        raise UsageError(
            f"--out {store.url} is not a cache, and is not empty: it holds {show_some(others)}. "
            "Give a new or empty folder. Nothing was changed."
        )
    if marked and PLANS not in names and copy_in(store):
        raise UsageError(
            f"--out {store.url} is a copy, which knows nothing of its job, so no build can go on with it. Build into "
            "the original or a new folder, or read this one with fc.open. Nothing was changed."
        )
    return marked


def create(store: Store, *, copy: str | None = None) -> None:
    facts = {"featcache_format": FORMAT, **({"copy": copy} if copy else {})}
    store.write(MARKER, json.dumps(facts).encode() + b"\n")
