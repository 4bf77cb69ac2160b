"""The `nuplan-cache` job: the devkit's cache, or NAVSIM's, converted without recomputing."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Optional

import featcache as fc
from featcache.format.plan import Plan
from featcache.inputs.reading import is_url, store_at
from featcache.job.release1.errata import Erratum
from featcache.progress import say
from featcache.recipes.common.dataset_files import read
from featcache.recipes.nuplan.filters.thinning import UNTAGGED
from featcache.recipes.nuplan.old_cache import pickles

_PROBED = 8  # this many logs, types in each and samples in each of those tell which features a cache has


@dataclass
class NuPlanCache(fc.Job):
    """The nuPlan devkit's cache, <log>/<type>/<token>/<feature>.gz, or NAVSIM's. Give its folder, or log folders.

    Each log is one input. Samples are keyed by token and tagged with log and type. NAVSIM's tree has no <type>, and
    its samples get the type `unknown`.
    """

    names: Optional[list[str]] = field(
        default=None, metadata={"help": "The features to convert. By default, those found in a few of the samples."}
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
        first = _first_sample(path, 3)
        if first is None:
            return []
        log = _log_of(first)
        levels = log.count("/") - path.rstrip("/").count("/")
        if levels < 0:  # a type's folder
            return []
        if levels == 0:
            if not _is_log(log):
                kind = _name(_parent(first))
                say(
                    f"{_name(log)} is not named like a nuPlan log. It is taken for one, and {kind} for a type in it. "
                    f"If this is NAVSIM's cache and {kind} is a log, give its folder the log's own name."
                )
            return [path]
        folders = [child for child in _children(path) if _name(child) != "metadata" and _is_folder(child)]
        if levels == 2:  # a folder of NAVSIM's caches
            return [log for cache in folders for log in self.expand(cache)]
        return folders

    def _erratum(self, plan: Plan, inputs: Sequence[object]) -> Erratum | None:
        first = _first_sample(str(inputs[0]), 1) if inputs else None
        is_navsims = first is not None and _is_log(_parent(first))
        if not is_navsims or not len(plan) or any(map(_is_log, plan.names.to_pylist())):
            return None
        return Erratum(
            f"The first release took {plan.name(0)} for a log, and the logs in NAVSIM's cache for scenario types, so "
            "the samples' tags are wrong.",
            mended_by="prune",
        )

    def setup(self) -> None:
        self._found: dict[str, list[str]] = {}

    def samples(self, log: str) -> Iterator[fc.Sample]:
        children = _children(log)
        if _is_log(log) and any(map(_is_token, children)):
            for folder in children:
                if _is_token(folder) or _is_folder(folder):
                    yield fc.Sample(_name(folder), folder, {"log": _name(log), "type": UNTAGGED})
            return
        seen = set()
        for kind in reversed(children):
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
        wanted = self.names or self._usual(_parent(_log_of(folder)))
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
                    for child in _children(log)[:_PROBED]:
                        folders = [child] if _is_token(child) else _children(child)[:_PROBED]
                        names.update(name for folder in folders for name in _features(folder))
            self._found[root] = sorted(names)
        return self._found[root]


def _name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _parent(path: str) -> str:
    return path.rstrip("/").rpartition("/")[0]


def _is_token(path: str) -> bool:
    return re.fullmatch("[0-9a-f]{16}", _name(path)) is not None


def _is_log(path: str) -> bool:
    """Whether it is named as nuPlan's logs are, 2021.05.12.19.36.12_veh-35_00005_00204, and as no type is."""
    return re.match(r"\d{4}(\.\d\d){5}_veh-", _name(path)) is not None


def _log_of(sample: str) -> str:
    """The folder of a sample's log. By their depth alone, NAVSIM's logs could not be told from the devkit's types."""
    holder = _parent(sample)
    return holder if _is_log(holder) else _parent(holder)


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


def _first_sample(path: str, levels: int) -> str | None:
    """The first sample's folder, if one lies within so many levels below `path`."""
    with suppress(PermissionError):  # such as lost+found
        for child in _children(path) if levels else []:
            if found := child if _is_token(child) else _first_sample(child, levels - 1):
                return found
    return None
