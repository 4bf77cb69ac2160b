"""Planning, `info`, `index` and reads on a cache of 50,000 shards.

The nodes that write are simulated, in one process: they plan as real ones do, and commit copies of one real shard.
"""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import featcache as fc
from benchmarks.report import ROOT, Target, arguments, interleave, limit, log, number, part, table, targets, work_folder
from featcache.format import layout
from featcache.ledger.heartbeat import Heartbeat, Run
from tests.ledger.simulated import ROWS, Numbers, SimulatedNode

NODES = 256
FEW = 50  # shards


def grow(cache: Path, inputs: int) -> None:
    """What is missing of so many inputs, as all ranks would leave it: a shard for each. It is planned only once."""
    with mock.patch("os.fsync"):
        first = SimulatedNode(Numbers(), cache, list(range(inputs)), 0, NODES)
        owners, is_left = first.outlook.share.owners, ~first.outlook.ledger.done
        runs = [layout.new_id()[: layout.RUN] for _ in range(NODES)]
        first.compute({run: np.flatnonzero(is_left & (owners == rank)).tolist() for rank, run in enumerate(runs)})
        for rank, run in enumerate(runs):
            with Heartbeat(first.node.store, Run(run, rank, NODES)):
                pass
    (cache.parent / "inputs.json").write_text(json.dumps(list(range(inputs))))


class Timed(NamedTuple):
    what: str
    seconds: float
    peak: float  # MB
    most: float | None  # the seconds that it should stay under


def command(what: str, expected: str, most: float | None, *words: object) -> Timed:
    """One run of the command line, from the interpreter's start."""
    log(what)
    start = time.perf_counter()
    line = [sys.executable, "-m", "featcache", *map(str, words)]
    with subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    took = time.perf_counter() - start
    if status or expected not in said:
        raise AssertionError(f"{what} did not say {expected!r}:\n{said}")
    return Timed(what, took, usage.ru_maxrss / 1024, most)


def commands(cache: Path, shards: int) -> Iterator[Timed]:
    build = ["build", "tests.ledger.simulated:Numbers", "--inputs", f"@{cache.parent}/inputs.json", "--out", cache]
    build += ["--node-rank", 7, "--num-nodes", NODES]
    yield command("a node with nothing to do, before any `index`", " 0 to do", 3, *build)
    yield command("the first `index`", f"{shards * ROWS:,} samples", None, "index", cache)
    yield command("a node with nothing to do", " 0 to do", 3, *build)
    yield command("an elastic node with nothing to do", " 0 to do", 3, *build, "--elastic")
    yield command("`info`", f"in {shards:,} shards", 3, "info", cache)
    more = shards + shards // 100
    grow(cache, more)
    yield command("`index` after 1% more inputs", f"{more * ROWS:,} samples", 10, "index", cache)
    yield command("a node with nothing to do, after that", " 0 to do", 3, *build)
    dataset = fc.open(cache)
    if (dataset.key(len(dataset) - 1), dataset[-1]["label"]) != (f"{more - 1}-{ROWS - 1}", ROWS - 1):
        raise AssertionError("the last sample is wrong")


def reads(cache: Path, few: Path, count: int) -> Target:
    """Warm random reads in a process that has read as many before, across many shards and across a few."""
    grow(few, FEW)
    command("the few shards' `index`", f"{FEW * ROWS:,} samples", None, "index", few)

    def trial(dataset: fc.Dataset) -> float:
        indices = random.choices(range(len(dataset)), k=count)
        start = time.perf_counter()
        labels = [dataset[index]["label"] for index in indices]
        took = time.perf_counter() - start
        if labels != [index % ROWS for index in indices]:
            raise AssertionError("a read gave the wrong sample")
        return took / count * 1e6

    trials = {path: partial(trial, fc.open(path)) for path in (few, cache)}
    first = interleave(trials, 1)
    took = interleave(trials, 5)
    print(
        f"A warm random read of both features takes {number(took[cache])} µs across these shards, and "
        f"{number(took[few])} µs across {FEW}. Each is the median of five rounds of {count:,} reads. In the round "
        f"before them, which meets most shards for the first time, a read took {number(first[cache])} µs.\n"
    )
    return limit(f"µs for a warm random read, where {FEW} shards take {number(took[few])}", took[cache], 30)


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    shards = 1000 if quick else 50_000
    with work_folder("many_shards") as folder:
        log("writing")
        grow(folder / "cache", shards)
        title = f"{shards:,} shards of {ROWS} samples from {NODES} nodes, on the local disk"
        timed = list(commands(folder / "cache", shards))
        table(["command", "s", "peak MB"], ([one.what, one.seconds, one.peak] for one in timed), title)
        goals = [limit(f"s for {one.what}", one.seconds, one.most) for one in timed if one.most]
        with part("reads"):
            (folder / "few").mkdir()
            goals.append(reads(folder / "cache", folder / "few/cache", shards))
    targets(goals)


if __name__ == "__main__":
    main()
