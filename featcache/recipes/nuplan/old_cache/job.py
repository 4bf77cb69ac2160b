"""The `nuplan-cache` job: the devkit's cache, <log>/<type>/<token>/<feature>.gz, converted without recomputing."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Optional

import featcache as fc
from featcache.inputs.reading import is_url, store_at
from featcache.recipes.common.dataset_files import read
from featcache.recipes.nuplan.old_cache import pickles

_PROBED = 8  # this many logs, types in each and samples in each of those tell which features a cache has


@dataclass
class NuPlanCache(fc.Job):
    """A cache that the nuPlan devkit wrote, as <log>/<type>/<token>/<feature>.gz. Give its folder, or log folders.

    Each log is one input. Samples are keyed by token and tagged with log and type.
    """

    names: Optional[list[str]] = field(
        default=None, metadata={"help": "The features to convert. By default, all that a spread of samples has."}
    )
    trust: bool = field(
        default=False, compare=False, metadata={"help": "Load any pickled object, which lets the files run code."}
    )

    version = 1
    fetch = False

    def __post_init__(self) -> None:
        if self.names is not None:
            self.names = sorted({name.removesuffix(".gz") for name in self.names})
            if not self.names:
                raise fc.UsageError("names is empty. List the features to convert, or leave it unset for all.")

    def expand(self, path: str) -> list[str]:
        depth = _token_depth(path, 3)
        if depth == 3:
            return [log for log in _children(path) if _name(log) != "metadata" and _is_folder(log)]
        return [path] if depth == 2 else []

    def setup(self) -> None:
        self._found: dict[str, list[str]] = {}

    def samples(self, log: str) -> Iterator[fc.Sample]:
        seen = set()
        for kind in reversed(_children(log)):
            for folder in _children(kind):
                token, tags = _name(folder), {"log": _name(log), "type": _name(kind)}
                # Runs with different scenario_types file one token under several types. The devkit trains on each.
                yield fc.Sample(f"{token}/{tags['type']}" if token in seen else token, folder, tags)
                seen.add(token)

    def compute(self, folder: str) -> dict[str, Any]:
        shown = "/".join(folder.split("/")[-3:])
        present = _features(folder)
        if not present and any(path.endswith(".bin") for path in _children(folder)):
            raise fc.Error(f"{shown} has the .bin files that the devkit writes to S3. Only .gz caches are converted.")
        wanted = self.names or self._usual(folder.rsplit("/", 3)[0])
        missing = [name for name in wanted if name not in present]
        if missing or not present:
            raise fc.Error(
                f"{shown} lacks {', '.join(missing) or 'every feature'}. Choose the features with --set names=A,B."
            )
        if self.names is None and present != wanted:
            extra = ", ".join(name for name in present if name not in wanted)
            raise fc.Error(f"{shown} has {extra}, which other samples lack. Choose the features with --set names=A,B.")
        return {name: self._load(f"{folder}/{name}.gz", f"{shown}/{name}.gz") for name in wanted}

    def _load(self, path: str, shown: str) -> Any:
        try:
            return pickles.load(gzip.decompress(read(path, "a feature")), trust=self.trust)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise fc.Error(f"{shown} is cut off or damaged ({error}). Copy it again.") from None
        except fc.Error as error:
            raise fc.Error(f"{shown}: {error}") from None

    def _usual(self, root: str) -> list[str]:
        """The features of a few samples from all over the cache: the same few in every worker of every node."""
        if root not in self._found:
            logs = _children(root)
            names: set[str] = set()
            for log in logs[:: max(len(logs) // _PROBED, 1)]:
                with suppress(PermissionError):
                    for kind in _children(log)[:_PROBED]:
                        names.update(name for folder in _children(kind)[:_PROBED] for name in _features(folder))
            self._found[root] = sorted(names)
        return self._found[root]


def _name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _is_folder(path: str) -> bool:
    return store_at(path).stat("").is_folder if is_url(path) else os.path.isdir(path)


def _children(folder: str) -> list[str]:
    """Sorted paths, without hidden ones. A file has none."""
    folder = folder.rstrip("/")
    if is_url(folder):
        store = store_at(folder)
        names = [child.name for child in store.entries()]
        if not names:
            store.stat("")  # a folder that is gone must not pass for an empty one
    else:
        try:
            names = os.listdir(folder or "/")
        except NotADirectoryError:
            names = []
    return [f"{folder}/{name}" for name in sorted(names) if not name.startswith(".")]


def _features(folder: str) -> list[str]:
    return sorted(_name(path).removesuffix(".gz") for path in _children(folder) if path.endswith(".gz"))


def _token_depth(path: str, most: int) -> int | None:
    """How many levels below `path` the first sample's folder lies, if within `most`: 3 in a cache, 2 in a log."""
    with suppress(PermissionError):  # such as lost+found
        for child in _children(path) if most else []:
            if re.fullmatch("[0-9a-f]{16}", _name(child)):
                return 1
            if (depth := _token_depth(child, most - 1)) is not None:
                return depth + 1
    return None
