"""The memory of builds: the peak PSS of the whole process tree, sampled from outside. Needs Linux."""

from __future__ import annotations

import contextlib
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

import featcache as fc
from benchmarks.report import ROOT, Target, arguments, log, table, targets, work_folder

MB = 2**20
JOB = "benchmarks.memory_jobs:Numbers"
HEAVY_IMPORT = "from benchmarks.memory_jobs import Numbers, ballast\n\nLIBRARY = ballast({})\n"


class Run(NamedTuple):
    name: str
    peak: float  # MB
    processes: int
    seconds: float


def tree_pss(root: psutil.Process) -> tuple[int, int]:
    """The bytes of a process and its descendants, with shared pages counted once, and how many processes they are."""
    sizes = []
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes.append(process.memory_full_info().pss)
    return sum(sizes), len(sizes)


def build(name: str, folder: Path, *flags: object, job: str = JOB, **settings: float) -> Run:
    """Run `featcache build` to its end, watch its memory, and check the cache."""
    log(name)
    cache, output = folder / "cache", folder / "output"
    sets = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    command = [sys.executable, "-m", "featcache", "build", job, "--out", cache, *map(str, flags), *sets]
    start, peak, most = time.perf_counter(), 0, 0
    with output.open("w") as file, psutil.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT) as process:
        while process.poll() is None:
            size, processes = tree_pss(process)
            peak, most = max(peak, size), max(most, processes)
            time.sleep(0.02)
    run = Run(name, peak / MB, most, time.perf_counter() - start)
    if process.returncode:
        raise RuntimeError(f"{name}: the build ended with status {process.returncode}:\n{output.read_text()}")
    dataset, count = fc.open(cache), settings["count"]
    if len(dataset) != count or any(dataset[i]["value"] != i for i in random.choices(range(count), k=200)):
        raise AssertionError(f"{name}: the cache holds wrong samples")
    shutil.rmtree(cache)
    return run


def measure(folder: Path, quick: bool) -> Iterator[tuple[Run, Target | None]]:
    cap, hold, heavy, count = (768, 150, 100, 300) if quick else (2048, 500, 400, 2000)
    capped = ("--workers", 16, "--max-memory", f"{cap}M")
    for name, greed in ((f"each holding {hold} MB", {"hold": hold}), ("leaking 5 MB a sample", {"leak": 5})):
        run = build(
            f"16 workers asked for under a cap of {cap:,} MB, {name}",
            folder,
            *capped,
            count=count,
            per_input=10,
            pause=0.02,
            **greed,
        )
        yield run, Target(f"peak MB: {run.name}", f"{cap:,}", run.peak, run.peak / cap, at_most=1.1)

    (folder / "heavy.py").write_text(HEAVY_IMPORT.format(heavy))
    name, job = f"8 workers of a job whose import takes {heavy} MB", f"{folder / 'heavy.py'}:Numbers"
    run = build(name, folder, "--workers", 8, job=job, count=count, per_input=10, pause=0.03)
    if run.processes <= 8:
        raise AssertionError(f"{name}: only {run.processes} processes ran at once")
    yield run, Target(f"peak MB against 1 GB: {name}", "1,024", run.peak, run.peak / 1024, at_most=1)

    count = 10_000 if quick else 1_000_000
    yield build(f"{count:,} inputs of one sample, 2 workers", folder, "--workers", 2, count=count), None


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    with work_folder("memory") as folder:
        runs, rows = zip(*measure(folder, quick))
    targets(filter(None, rows))
    table(["build", "peak PSS (MB)", "most processes", "seconds"], runs)


if __name__ == "__main__":
    main()
