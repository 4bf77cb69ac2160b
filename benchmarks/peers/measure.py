"""The warm measurements of one workload. Each fills `results[measure, workload][library]` with a median."""

from __future__ import annotations

import os
import shutil
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Union

from benchmarks.peers import fresh
from benchmarks.peers.adapters import Featcache, HuggingFace, LitData, Release1, Streaming
from benchmarks.peers.floors import BareBatches
from benchmarks.peers.hosts import Hosts, Library
from benchmarks.peers.stores import OURS, Bare
from benchmarks.peers.trials import Way
from benchmarks.peers.workloads import Workload
from benchmarks.report import interleave, part

Measure = Union[Way, str]
Results = dict[tuple[Measure, str], dict[Library, float]]

STOCK_0, STOCK_2, OURS_0, OURS_2 = WAYS = [Way(loader, count) for loader in ("stock", "featcache") for count in (0, 2)]
STARTERS = (Featcache, LitData, Streaming, HuggingFace)
# By the number of workers: the rounds, and the seconds and batches that each has at least. The machine's speed drifts,
# so turns are as short as they can be. With workers, a short one would count batches that were made in advance.
ROUNDS = {0: (9, 0.1, 4), 2: (3, 0.4, 16)}
WARM_UP = 0.8  # seconds


def disk_bytes(folder: Path) -> int:
    """The blocks that a folder takes, as `du` counts them."""
    stats = (path.lstat() for path in (folder, *folder.rglob("*")))
    return sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())


def takes_part(library: Library, way: Way) -> bool:
    if library is Bare:
        return False
    if library is BareBatches:
        return way == OURS_0
    if library is Release1:
        return way.loader == "featcache"
    if way == OURS_0:  # Without workers, featcache's loader would only call a peer and its collate function.
        return library in OURS
    return way.loader == "stock" or library.random_access


@dataclass
class Bench:
    folder: Path
    hosts: Hosts
    quick: bool
    results: Results = field(default_factory=lambda: defaultdict(dict))
    spreads: list[float] = field(default_factory=list)  # of each figure for batches: its rounds' range over its median

    def _take_turns(self, libraries: Iterable[Library], rounds: int, *call: object) -> dict[Library, list[float]]:
        return self.hosts.take_turns(dict.fromkeys(libraries, call), 1 if self.quick else rounds)

    def _keep(self, measure: Measure, workload: Workload, rounds: dict[Library, list[float]]) -> None:
        self.results[measure, workload.name] = {one: statistics.median(values) for one, values in rounds.items()}

    def read(self, workload: Workload, parts: Collection[str], libraries: Collection[Library]) -> None:
        """Store the workload in each library, and measure the parts."""
        stores = self.folder / "stores"
        shutil.rmtree(stores, ignore_errors=True)
        stores.mkdir()
        with part(f"{workload.name}: writing"):
            self.hosts.adopt(libraries, workload, stores)
            self.hosts.prepare(libraries, "write")
            os.sync()
            self.hosts.prepare(libraries, "warm_up")
        stored = [library for library in libraries if library not in self.hosts.failed]
        if "size" in parts:
            real = [one for one in stored if one not in (Bare, BareBatches)]
            sizes = {one: disk_bytes(stores / one.__name__) / len(workload) for one in real}
            self.results["size", workload.name] = sizes
            if Featcache in stored:
                shards = disk_bytes(stores / Featcache.__name__ / "shards") / len(workload)
                self.results["shards", workload.name] = {Featcache: shards}
        if "single" in parts:
            indexable = [library for library in stored if library.random_access]
            self._keep("single", workload, self._take_turns(indexable, 7, "single_reads", 0.03))
        for workers in ROUNDS if "batches" in parts else ():
            with part(f"{workload.name}: batches with {workers} workers"):
                self._batches(workload, workers, stored)
        # Start-up hardly depends on the workload, and a peer's takes seconds.
        if "start" in parts and workload.name == "vector":
            for library in (library for library in stored if library in STARTERS):
                with part(f"start-up of {library.name}"):
                    trial = partial(fresh.run, fresh.start, library(workload, stores / library.__name__))
                    self.results["start", workload.name] |= interleave({library: trial}, 1 if self.quick else 3)

    def _batches(self, workload: Workload, workers: int, libraries: Collection[Library]) -> None:
        """Both loaders take turns, since their figures are compared."""
        rounds, seconds, batches = (1, 0.02, 2) if self.quick else ROUNDS[workers]
        ways = {way: [one for one in libraries if takes_part(one, way)] for way in WAYS if way.workers == workers}
        for way, own in ways.items():
            self.hosts.prepare(own, "start_loader", way, 0.04 if self.quick else WARM_UP)
        found: dict[Way, dict[Library, list[float]]] = {way: defaultdict(list) for way in ways}
        for turn, (way, own) in product(range(rounds), ways.items()):
            order = own[turn:] + own[:turn]
            for library, values in self._take_turns(order, 1, "steady_batches", way, seconds, batches).items():
                found[way][library] += values
        self.hosts.prepare(libraries, "stop_loader")
        for way, own_rounds in found.items():
            self._keep(way, workload, own_rounds)
            self.spreads += [(max(each) - min(each)) / statistics.median(each) for each in own_rounds.values()]
