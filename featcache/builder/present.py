"""The job as this run finds it: its fingerprints, with the files that it names, and the context of its listings."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import NamedTuple, Optional

from featcache.builder.node import Node
from featcache.format.document import digest
from featcache.format.fingerprint import Fingerprint, Kind
from featcache.inputs.find import Inputs
from featcache.job import identity
from featcache.job.fingerprint.file_lists import stamp_of_many
from featcache.job.fingerprint.reach import file_name, files_name
from featcache.job.fingerprint.values import stamp_of
from featcache.job.insides.dataset_files import LOGS
from featcache.job.release1 import identity as release1

# A change to these is no reason to list every input again.
_NOT_OF_A_LISTING = (Kind.LIBRARY, Kind.IMPORT, Kind.DEVICE, Kind.CLOCK, Kind.ASIDE)


class FileStatus(NamedTuple):
    size: int
    time: int


@dataclass(frozen=True)
class Present:
    fingerprints: list[Fingerprint]  # of each producer
    listing: str  # a digest of what the job's `samples` and `select` reach; empty for a recipe
    context: str  # of that, and of the settings that are no part of an identity
    contexts: list[str]  # under which an input counts as listed: that one, and perhaps release 1's
    former_context: Optional[str]  # release 1's for these settings, if the cache has receipts that may be its
    is_as_adopted: bool  # whether no run has had another `listing`, so that release 1's may be taken for this one
    files: dict[str, tuple[str, FileStatus | None]]  # by name, the paths that may be files

    def has_settings_of(self, context: str) -> bool:
        """Whether a listing under that context differs from this run's, if at all, only by the job's code."""
        return context == self.former_context or context.rpartition(":")[2] == self.context.rpartition(":")[2]

    def changed_files(self) -> tuple[list[str], list[str]]:
        """The names of those that have been written since this was made: the job's own output, and all others."""
        outputs: list[str] = []
        others: list[str] = []
        for name, (path, before) in self.files.items():
            if (now := _status(path)) != before:
                is_log = before and now and now.size > before.size and os.path.splitext(path)[1] in LOGS
                (outputs if is_log or not (before and before.size) else others).append(name)
        return outputs, others


def _status(path: str) -> FileStatus | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return None if os.path.isdir(path) else FileStatus(found.st_size, found.st_mtime_ns)


def present_of(node: Node, inputs: Inputs) -> Present:
    provenance = node.provenance()
    outputs = {name for run in provenance for name in run.outputs}
    out = os.path.join(node.store.url, "") if node.store else "\0"
    stamp = functools.cache(stamp_of)
    files = {}
    stamps: dict[str, str | None] = {}
    for name, text in node.reaches.paths.items():
        path = os.path.abspath(os.path.expanduser(text))
        if file_name(name) in outputs or os.path.join(path, "").startswith(out):
            continue
        files[file_name(name)] = path, _status(path)
        if os.path.exists(path) and path not in inputs.values:  # an input has its own stamp
            stamps[file_name(name)] = stamp(path)
    for name, some in node.reaches.file_lists.items():
        if os.path.abspath(some[0]) not in inputs.values:
            stamps[files_name(name)] = stamp_of_many(some)

    lists = node.reaches.listing.with_files(stamps)
    paths = node.reaches.listing.paths
    values = {
        name: value.text.partition(" ")[0] if value.kind is Kind.FOLDER else value.text  # the same on every node
        for name, value in lists.values.items()
        if value.kind not in _NOT_OF_A_LISTING and (value.kind is not Kind.PLACE or name in paths)
    }
    listing = digest(lists.code, values) if lists.code else ""
    settings = identity.settings_digest(node.stages, compared=False)
    context = f"{listing}:{settings}" if listing and node.stages.lists_cheaply else settings

    is_as_adopted = all(run.listing == listing for run in provenance)
    former = release1.context_of(node.stages) if node.cache_format else None
    contexts = [context, former] if former is not None and former != context and is_as_adopted else [context]
    fingerprints = [reach.with_files(stamps) for reach in node.reaches.producers]
    return Present(fingerprints, listing, context, contexts, former, is_as_adopted, files)
