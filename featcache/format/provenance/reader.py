"""The provenance of many runs, from the names of their files and the content of a few."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from featcache.format.layout import PROVENANCE, RUN
from featcache.format.many_files import map_files
from featcache.format.provenance import Provenance, read_provenance
from featcache.storage import Store

# A name has the run, its rank, its start in microseconds, its kin and its variant. It may lack the middle three.
_NAME = re.compile(rf"([0-9a-f]{{{RUN}}})-(?:(\d+)-(\d+)-([0-9a-f]{{24}})-)?([0-9a-f]{{24}})\.provenance")


class _File(NamedTuple):
    path: str
    run: str
    rank: int
    started: float
    kin: str
    variant: str


def _list_files(store: Store) -> list[_File]:
    files = []
    for match in filter(None, map(_NAME.fullmatch, store.names(PROVENANCE))):
        run, rank, started, kin, variant = match.groups()
        files.append(
            _File(f"{PROVENANCE}/{match[0]}", run, int(rank or -1), int(started or 0) / 1e6, kin or variant, variant)
        )
    return sorted(files, key=lambda file: (file.started, file.run))


def list_provenance(store: Store) -> list[str]:
    return [file.path for file in _list_files(store)]


class ProvenanceReader:
    """Reads one file of each variant at most, and none twice."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._files: list[_File] = []
        self._variants: dict[str, Provenance] = {}

    def skim(self) -> None:
        """List the files, and read the oldest of each kin. Do so after listing the receipts, to cover all of them."""
        self._files = _list_files(self._store)
        self._read_first(self._files, lambda file: file.kin)

    def read(self, is_wanted: Callable[[str, int], bool] = lambda run, rank: True) -> None:
        """Read the files of some runs, or of all."""
        self._read_first([file for file in self._files if is_wanted(file.run, file.rank)], lambda file: file.variant)

    def _read_first(self, files: list[_File], group_of: Callable[[_File], str]) -> None:
        groups: dict[str, list[_File]] = {}
        for file in files:
            groups.setdefault(group_of(file), []).append(file)

        def read(group: list[_File]) -> None:
            for file in group:
                with suppress(FileNotFoundError):  # `clean` removed it just now
                    self._variants[file.variant] = read_provenance(self._store, file.path)
                    return

        unread = [group for group in groups.values() if not any(file.variant in self._variants for file in group)]
        map_files(self._store, read, unread)

    def by_path(self) -> dict[str, Provenance]:
        """For a file that was not read, another of its kin stands in."""
        kins = {file.kin: self._variants[file.variant] for file in self._files if file.variant in self._variants}
        stand_ins = {
            kin: replace(run, producers=[own._replace(verdicts=[]) for own in run.producers], is_read=False)
            for kin, run in kins.items()
        }
        found = {}
        for path, run, rank, started, kin, variant in self._files:
            if like := self._variants.get(variant) or stand_ins.get(kin):
                rank, started = (like.rank, like.started) if rank < 0 else (rank, started)
                found[path] = replace(like, run=run, rank=rank, started=started, kin=kin, variant=variant)
        return found

    def runs(self) -> list[Provenance]:
        """Oldest first."""
        return sorted(self.by_path().values(), key=lambda run: (run.plan, run.started, run.run))


def read_all_provenance(store: Store) -> list[Provenance]:
    """Oldest first. Read it after the receipts, so that it covers all of them."""
    reader = ProvenanceReader(store)
    reader.skim()
    reader.read()
    return reader.runs()
