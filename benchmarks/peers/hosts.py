"""Each library lives in a process of its own, so that none pays for another's heap or threads, or dies with it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import traceback
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers.adapters import Adapter
from benchmarks.peers.trials import Trials
from benchmarks.peers.workloads import Workload
from benchmarks.report import log

Library = type[Adapter]
TIMEOUT = 120  # seconds for one call
# Left alone, glibc either keeps a freed batch's memory or gives it back, depending on the heap's past. A peer that then
# faults its pages in again for each batch takes up to 70% longer. These hold every library in the better state.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}

_trials: Trials


def prepare_environment(folder: Path) -> None:
    """Keep the peers off the network and out of the home folder, and let everyone cache bytecode."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        HF_HOME=str(folder / "hf"),
        HF_HUB_OFFLINE="1",
        HF_DATASETS_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        LITDATA_DISABLE_VERSION_CHECK="1",
        LITDATA_CACHE_DIR=str(folder / "litdata"),
        AWS_EC2_METADATA_DISABLED="true",
    )


def _begin() -> None:
    os.dup2(2, 1)  # What a library prints is no part of the tables.
    multiprocessing.set_start_method(None, force=True)  # A spawned process would spawn its own, unlike a user's.
    multiprocessing.set_forkserver_preload(["torch"])


def _call(method: str, *args: Any) -> Any:
    global _trials
    if method == "adopt":
        _trials = Trials(*args)
        return None
    return getattr(_trials, method)(*args)


def _wait_until_idle() -> None:
    """After its turn, a loader's workers go on filling their queues, which would slow the library that comes next."""
    for _ in range(40):
        if psutil.cpu_percent(0.05) * (os.cpu_count() or 1) < 30:  # of one core
            return


class Hosts:
    """Processes that run a method of `Trials` when asked, and sleep in between.

    A library that raises, crashes or hangs is left out of all calls until the next workload.
    """

    def __init__(self) -> None:
        os.environ.update(KEEP_FREED_MEMORY)
        self.pools: dict[Library, ProcessPoolExecutor] = {}
        self.failed: set[Library] = set()

    def adopt(self, libraries: Iterable[Library], workload: Workload, folder: Path) -> None:
        """Turn to a workload, of which each library's copy has a folder in this one. That closes the earlier files."""
        self.failed.clear()
        for library in libraries:
            if library not in self.pools:
                self.pools[library] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin)
            self.call(library, "adopt", library(workload, folder / library.__name__))

    def call(self, library: Library, method: str, *args: Any) -> Any:
        """None if the library has failed."""
        if library in self.failed:
            return None
        try:
            return self.pools[library].submit(_call, method, *args).result(TIMEOUT)
        except Exception:
            log(f"{traceback.format_exc()}FAILED: {library.name}, in {method}")
            self.failed.add(library)
            self._end(library)
            return None

    def prepare(self, libraries: Iterable[Library], method: str, *args: Any) -> None:
        """An untimed call, in two libraries at once."""
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda library: self.call(library, method, *args), libraries))

    def take_turns(self, calls: dict[Library, tuple[Any, ...]], rounds: int) -> dict[Library, list[Any]]:
        """The results of the libraries that got through every round. Each round starts one library later."""
        order = list(calls)
        results: dict[Library, list[Any]] = {library: [] for library in order}
        for turn in range(rounds):
            for library in order[turn:] + order[:turn]:
                _wait_until_idle()
                results[library].append(self.call(library, *calls[library]))
        return {library: values for library, values in results.items() if library not in self.failed}

    def _end(self, library: Library) -> None:
        pool = self.pools.pop(library)
        for pid in list(pool._processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                host = psutil.Process(pid)
                for process in [host, *host.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
        pool.shutdown()

    def close(self) -> None:
        for pool in self.pools.values():
            pool.shutdown()
