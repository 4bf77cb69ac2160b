"""Timed reads. Each library lives in a process of its own, so that none pays for another's heap or threads."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import multiprocessing
import os
import random
import resource
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers import records
from benchmarks.peers.adapters import Adapter, Bare
from benchmarks.peers.workloads import digest


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache, also the pages that this process has mapped."""
    for mapping in psutil.Process().memory_maps(grouped=False):
        if mapping.path.startswith(f"{folder}/"):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Trials:
    """The trials of one library on one workload. Each returns µs a sample."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.digests = adapter.workload.digests()
        self.random = random.Random(0)
        self.batches: Any = None

    def write(self) -> None:
        self.adapter.write()

    def check_build(self) -> None:
        """Check a result whose order may differ from the workload's."""
        adapter = type(self.adapter)(self.adapter.workload, self.adapter.folder)
        adapter.open()
        found = {self._digest(adapter[index]) for index in self.random.choices(range(len(adapter)), k=64)}
        if len(adapter) != len(self.digests) or not found <= set(self.digests):
            raise AssertionError(f"{adapter.name} built wrong or too few samples in {adapter.folder}")

    def _digest(self, value: Any) -> bytes:
        return digest(records.decode(value) if isinstance(self.adapter, Bare) else value)

    def _check(self, index: int, value: Any) -> None:
        if self._digest(value) != self.digests[index]:
            raise AssertionError(f"{self.adapter.name} gave wrong values for sample {index} in {self.adapter.folder}")

    def cold(self) -> float:
        """Read distinct random samples from an open dataset whose files have left the page cache."""
        adapter = self.adapter
        evict(adapter.folder)
        indices = self.random.sample(range(len(adapter)), min(200, len(adapter) // 8))
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        start = time.perf_counter()
        for index in indices:
            value = adapter[index]
        elapsed = time.perf_counter() - start
        self._check(index, value)
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks:
            raise AssertionError(f"{adapter.name} read nothing from disk: is {adapter.folder} in memory?")
        return elapsed / len(indices) * 1e6

    def warm_up(self) -> None:
        """Fill the page cache, open the dataset, let the library map or index what it likes, and check its values."""
        adapter = self.adapter
        for path in files(adapter.folder):
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass
        adapter.open()
        if adapter.random_access:
            if len(adapter) != len(self.digests):
                raise AssertionError(f"{adapter.name} has {len(adapter)} samples, not {len(self.digests)}")
            deadline = time.perf_counter() + 1
            for _ in adapter:
                if time.perf_counter() > deadline:
                    break
            for index in self.random.choices(range(len(adapter)), k=64):
                self._check(index, adapter[index])

    def warm(self, seconds: float) -> float:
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

    def start_loader(self, workers: int) -> None:
        """Make the loader, start its workers and check its first batches."""
        from benchmarks.peers.batches import unpad

        self.batches = self.adapter.loader(workers)
        known = set(self.digests)
        for batch in islice(self.batches, 2):
            if not all(digest(sample) in known for sample in unpad(self.adapter.workload, batch)):
                raise AssertionError(f"{self.adapter.name} gave a wrong batch from {self.adapter.folder}")

    def epoch(self) -> float:
        """A whole epoch, so that no batch is made before the clock starts or after it stops."""
        field = next(iter(self.adapter.workload.fields))
        start = time.perf_counter()
        count = sum(len(batch[field]) for batch in self.batches)
        elapsed = time.perf_counter() - start
        if count != len(self.digests):
            raise AssertionError(f"{self.adapter.name} gave an epoch of {count} samples, not {len(self.digests)}")
        return elapsed / count * 1e6

    def stop_loader(self) -> None:
        self.batches = None
        gc.collect()


_trials: Trials


def _begin() -> None:
    os.dup2(2, 1)  # What a library prints is no part of the tables.
    multiprocessing.set_start_method(None, force=True)  # A spawned process would spawn its own, unlike a user's.


def _adopt(adapter: Adapter) -> None:
    global _trials
    _trials = Trials(adapter)


def _call(method: str, *args: Any) -> Any:
    return getattr(_trials, method)(*args)


class Host:
    """A process that runs one library's trials when asked, and sleeps in between."""

    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self.pool = pool

    def adopt(self, adapter: Adapter) -> None:
        self.pool.submit(_adopt, adapter).result()

    def call(self, method: str, *args: Any) -> Any:
        return self.pool.submit(_call, method, *args).result()


@contextlib.contextmanager
def hosts(libraries: Iterable[type[Adapter]]) -> Iterator[dict[type[Adapter], Host]]:
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        yield {library: Host(stack.enter_context(ProcessPoolExecutor(1, spawn, _begin))) for library in libraries}
