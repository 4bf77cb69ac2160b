"""Timed reads of one library, in the process that `hosts` gives it."""

from __future__ import annotations

import contextlib
import gc
import random
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers import pages, records
from benchmarks.peers.adapters import BATCH, Adapter
from benchmarks.peers.stores import Bare
from benchmarks.peers.workloads import digest


class Way(NamedTuple):
    """A way to make batches."""

    loader: str  # "stock", "featcache", or the library's "own"
    workers: int


class ColdRound(NamedTuple):
    microseconds: float  # a sample
    in_memory: float  # the share of the files that was in the page cache at its end


class Trials:
    """The trials of one library on one workload. Times are µs a sample."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.digests = adapter.workload.digests()
        self.random = random.Random(0)
        self.batches: dict[Way, Iterator[Any]] = {}

    def write(self) -> None:
        self.adapter.write()

    def _check(self, index: int, value: Any) -> None:
        if digest(records.decode(value) if isinstance(self.adapter, Bare) else value) != self.digests[index]:
            raise AssertionError(f"{self.adapter.name} gave wrong values for sample {index} in {self.adapter.folder}")

    def warm_up(self) -> None:
        """Fill the page cache, open the dataset, let the library map or index what it likes, and check its values."""
        adapter = self.adapter
        pages.load(adapter.folder)
        adapter.open()
        if adapter.random_access:
            if len(adapter) != len(self.digests):
                raise AssertionError(f"{adapter.name} has {len(adapter)} samples, not {len(self.digests)}")
            deadline = time.perf_counter() + 0.5
            for _ in adapter:
                if time.perf_counter() > deadline:
                    break
            for index in self.random.choices(range(len(adapter)), k=64):
                self._check(index, adapter[index])

    def single_reads(self, seconds: float) -> float:
        """Read random samples, one at a time, for about so long."""
        adapter, elapsed, count = self.adapter, 0.0, 0
        while elapsed < seconds:
            indices = self.random.choices(range(len(self.digests)), k=32)
            start = time.perf_counter()
            for index in indices:
                adapter[index]
            elapsed += time.perf_counter() - start
            count += len(indices)
        return elapsed / count * 1e6

    def _start(self, way: Way, loader: Any) -> None:
        """Start the workers, and check the first batches."""
        from benchmarks.peers.batches import unpad

        self.batches[way] = iter(loader)
        known = set(self.digests)
        for batch in islice(self.batches[way], max(1, way.workers)):
            if not all(digest(sample) in known for sample in unpad(self.adapter.workload, batch)):
                raise AssertionError(f"{self.adapter.name} gave a wrong batch from {self.adapter.folder}")

    def start_loader(self, way: Way, seconds: float) -> None:
        """Go through the samples twice, if that takes no longer than this, so that memory is mapped and in use."""
        make = self.adapter.stock_loader if way.loader == "stock" else self.adapter.featcache_loader
        self._start(way, make(way.workers, endless=True))
        deadline = time.perf_counter() + seconds
        for _ in islice(self.batches[way], 2 * len(self.digests) // BATCH):
            if time.perf_counter() > deadline:
                break

    def steady_batches(self, way: Way, seconds: float, at_least: int) -> float:
        """Take so many batches, and more until the time is over. Those that were made in advance do not count."""
        field, batches = next(iter(self.adapter.workload.fields)), self.batches[way]
        for _ in islice(batches, 2 * way.workers + 2):
            pass
        start, samples = time.perf_counter(), 0
        while samples < at_least * BATCH or time.perf_counter() - start < seconds:
            samples += sum(len(next(batches)[field]) for _ in range(2))  # one of each worker
        return (time.perf_counter() - start) / samples * 1e6

    def stop_loader(self) -> None:
        self.batches.clear()
        gc.collect()

    def cold_batches(self, workers: int, count: int, behind: Path, memory: int | None) -> ColdRound:
        """The library's own loader, newly opened after evicting its files and those `behind` a mount of them.

        It has so many bytes of `memory`, beyond what this process holds already.
        """
        adapter = self.adapter = type(self.adapter)(self.adapter.workload, self.adapter.folder)
        gc.collect()
        for folder in {behind, adapter.folder}:
            pages.make_cold(folder)
        with pages.limited_memory(memory) if memory else contextlib.nullcontext():
            adapter.open()
            self._start(way := Way("own", workers), adapter.loader(workers, endless=True))
            took = self.steady_batches(way, 0, count)
            self.stop_loader()
        return ColdRound(took, pages.share_in_memory(adapter.folder))
