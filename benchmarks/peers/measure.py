"""The measurements of one workload. Each fills `results[measure, workload][library]` with a median."""

from __future__ import annotations

import os
import shutil
import statistics
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from benchmarks.peers import fresh
from benchmarks.peers.adapters import Adapter, Bare, Featcache, FeatcacheRaw, HuggingFace, LitData, Streaming
from benchmarks.peers.trials import Host
from benchmarks.peers.workloads import Workload
from benchmarks.report import interleave, log

Library = type[Adapter]
Results = dict[tuple[str, str], dict[Library, float]]

BUILDERS = (Featcache, FeatcacheRaw, LitData, HuggingFace, Bare)
STARTERS = (Featcache, LitData, Streaming, HuggingFace)
BUILD_PASSES = 2  # A timed build stores each sample twice, so that it outlasts its start-up.


def disk_bytes(folder: Path) -> int:
    """The blocks that a folder takes, as `du` counts them."""
    stats = (path.lstat() for path in (folder, *folder.rglob("*")))
    return sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())


@dataclass
class Bench:
    folder: Path
    hosts: dict[Library, Host]
    quick: bool
    results: Results = field(default_factory=lambda: defaultdict(dict))

    def _rounds(self, full: int) -> int:
        return 1 if self.quick else full

    def _adapter(self, library: Library, workload: Workload) -> Adapter:
        return library(workload, self.folder / library.__name__)

    def _take_turns(self, libraries: Collection[Library], rounds: int, *call: object) -> dict[Library, float]:
        return interleave({one: partial(self.hosts[one].call, *call) for one in libraries}, self._rounds(rounds))

    def read(self, workload: Workload, parts: Collection[str], libraries: Collection[Library], label: str = "") -> None:
        """Store the workload in each library, and measure the parts that read it."""
        found = {}
        for library in libraries:
            self.hosts[library].adopt(self._adapter(library, workload))
            self.hosts[library].call("write")
        os.sync()
        indexable = [library for library in libraries if library.random_access]
        if "size" in parts:
            folders = {one: self._adapter(one, workload).folder for one in libraries if one is not Bare}
            found["size"] = {one: disk_bytes(folder) / len(workload) for one, folder in folders.items()}
            if Featcache in folders:
                found["shards"] = {Featcache: disk_bytes(folders[Featcache] / "shards") / len(workload)}
        for library in libraries:
            self.hosts[library].call("warm_up")
        if "warm" in parts:
            log(f"{workload.name}: warm reads{label}")
            found["warm"] = self._take_turns(indexable, 7, "warm", 0.05)
        for workers in (0, 2) if "batches" in parts else ():
            log(f"{workload.name}: batches from {workers} workers{label}")
            found[f"batches {workers}"] = self._epochs([one for one in libraries if one is not Bare], workers)
        # Start-up hardly depends on the workload, and a peer's takes seconds.
        if "start" in parts and workload.name == "vector":
            starters = [self._adapter(library, workload) for library in libraries if library in STARTERS]
            trials = {type(adapter): partial(fresh.run, fresh.start, adapter) for adapter in starters}
            found["start"] = interleave(trials, self._rounds(3))
        if "cold" in parts:
            log(f"{workload.name}: cold reads{label}")
            found["cold"] = self._take_turns(indexable, 5, "cold")
        self.results.update({(measure + label, workload.name): values for measure, values in found.items()})
        for library in libraries:
            self.hosts[library].adopt(self._adapter(library, workload))  # Lets go of the open files.
            shutil.rmtree(self._adapter(library, workload).folder)

    def _epochs(self, libraries: Collection[Library], workers: int) -> dict[Library, float]:
        for library in libraries:
            log(f"  {library.name}")
            self.hosts[library].call("start_loader", workers)
        medians = self._take_turns(libraries, 3, "epoch")
        for library in libraries:
            self.hosts[library].call("stop_loader")
        return medians

    def build(self, workload: Workload, libraries: Collection[Library], passes: int, label: str = "") -> None:
        """Whole builds in new processes. Each library's first is read back."""
        log(f"{workload.name}: builds{label}")
        workload = replace(workload, inputs=workload.stored * passes)
        bare = defaultdict(list)

        def once(library: Library) -> float:
            adapter = self._adapter(library, workload)
            times = fresh.run(fresh.build, adapter)
            if not bare[library]:
                self.hosts[library].adopt(adapter)
                self.hosts[library].call("check_build")
            bare[library].append(times["imports aside"])
            shutil.rmtree(adapter.folder)
            os.sync()
            return times["whole"]

        trials = {library: partial(once, library) for library in libraries if library in BUILDERS}
        self.results["build" + label, workload.name] = interleave(trials, self._rounds(3))
        self.results["imports aside" + label, workload.name] = {one: statistics.median(bare[one]) for one in trials}

    def grow(self, workload: Workload) -> None:
        """featcache and the machine's limit again, on the samples once and ten times over."""
        for passes in (1, 10):
            repeated = replace(workload, inputs=workload.stored * passes)
            self.read(repeated, ("cold", "warm", "batches", "start"), (Featcache, Bare), f" x{passes}")
            self.build(workload, (Featcache,), passes, f" x{passes}")
