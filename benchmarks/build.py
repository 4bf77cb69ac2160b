"""Long builds beside litData's and HF datasets', the fixed cost of one, and a 1 ms job against a bare pool."""

from __future__ import annotations

import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np

import featcache as fc
from benchmarks.peers import fresh, workloads
from benchmarks.peers.adapters import Adapter, Featcache, HuggingFace, LitData
from benchmarks.peers.floors import BareBuild, build_barely
from benchmarks.peers.hosts import Library, prepare_environment
from benchmarks.peers.workloads import Sample, Workload, digest, vector
from benchmarks.report import (
    Target,
    arguments,
    folder_bytes,
    limit,
    log,
    number,
    part,
    seconds,
    table,
    targets,
    work_folder,
)

WORKERS = 2
BUILDERS = (Featcache, HuggingFace, LitData, BareBuild)
LASTS = 20  # seconds, at least, for a timed build
MOST_BYTES = 36e9  # for the result of one build
PER_INPUT = 100
COST = 0.001  # seconds of CPU time for each sample of the costly job


class Timed(NamedTuple):
    samples: int
    seconds: float
    size: int  # bytes

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def build_once(adapter: Adapter, counts: Callable[[Timed], bool] = lambda timed: True) -> Timed:
    """A build in a new process. One that counts is read back."""
    try:
        took = fresh.run(fresh.build, adapter)
        timed = Timed(len(adapter.workload), took, folder_bytes(adapter.folder))
        if counts(timed) and not isinstance(adapter, BareBuild):
            fresh.run(fresh.check_build, adapter)
        return timed
    finally:
        shutil.rmtree(adapter.folder, ignore_errors=True)
        os.sync()


def next_length(first: Timed, latest: Timed, lasts: float) -> float:
    """The samples of a build that should last a little longer than asked, or of another trial to find that out."""
    if latest.seconds - first.seconds < lasts / 12:
        return 5 * latest.samples
    rate = (latest.samples - first.samples) / (latest.seconds - first.seconds)  # without the fixed cost
    return latest.samples + (1.15 * lasts - latest.seconds) * rate


def long_build(library: Library, workload: Workload, folder: Path, lasts: float) -> Timed:
    """Longer and longer builds, until one lasts so long or the disk has no room for a longer one."""
    room = min(MOST_BYTES, 0.7 * shutil.disk_usage(folder).free)

    def counts(timed: Timed) -> bool:
        return timed.seconds >= lasts or timed.size >= 0.9 * room

    first = latest = build_once(library(workload, folder / "built"), counts)
    while not counts(latest):
        log(f"  a trial: {latest.samples:,} samples in {latest.seconds:.1f} s")
        fitting = room / latest.size * latest.samples
        longer = workload.repeated(int(min(next_length(first, latest, lasts), fitting)))
        latest = build_once(library(longer, folder / "built"), counts)
    return latest


def beside_peers(folder: Path, quick: bool) -> list[Target]:
    found: dict[str, dict[Library, Timed]] = {}
    for name, (count, block) in workloads.SIZES.items():
        with part(name):
            workload = workloads.make(name, folder / name, 4 if quick else count // block, block)
            found[name] = {}
            for library in BUILDERS:
                if (library, name) == (BareBuild, "raster"):  # It copies each array, so for large ones it is no floor.
                    continue
                with part(f"{name}: {library.name}"):
                    found[name][library] = long_build(library, workload, folder, 0 if quick else LASTS)
            shutil.rmtree(folder / name)
    rows = [[one.name, *(own[one].rate if one in own else None for own in found.values())] for one in BUILDERS]
    table(["samples a second", *found], rows)
    builds = [timed for own in found.values() for timed in own.values()]
    lengths = [timed.seconds for timed in builds]
    print(
        f"Each figure is from one build, of as many samples as that library needed to go on for {min(lengths):.0f} to "
        f"{max(lengths):.0f} s. The largest wrote {max(timed.size for timed in builds) / 1e9:.0f} GB.\n"
    )
    goals = []
    for name, own in found.items():
        for peer, factor in ((HuggingFace, 1), (LitData, 2)):
            if peer in own and Featcache in own:
                theirs, ours = own[peer].rate, own[Featcache].rate
                goals.append(Target(f"{name} samples a second: {peer.name}", theirs, ours, ours / theirs, factor))
            if peer in own and BareBuild in own:
                theirs, bare = own[peer].rate, own[BareBuild].rate
                goals.append(Target(f"{name}: the bare pool in featcache's place", theirs, bare, bare / theirs))
    return goals


def fixed_cost(folder: Path, rounds: int) -> list[Target]:
    adapter = Featcache(workloads.make("tiny", folder / "two", WORKERS, 1), folder / "built")
    took = statistics.median(build_once(adapter).seconds for _ in range(rounds))
    start = partial(subprocess.run, [sys.executable, "-c", "import numpy, numcodecs"], check=True)
    bare = statistics.median(seconds(start) for _ in range(rounds))
    print(
        f"An `fc.build` of two small samples takes {number(took)} s, which is its fixed cost. Its workers are forked "
        f"from a new interpreter, and such a one takes {number(bare)} s to import numpy and numcodecs (medians "
        f"of {rounds}).\n"
    )
    return [limit("s for the first `fc.build` of a process, of two samples", took, 0.3)]


def compute(index: int) -> Sample:
    """A sample that is made to take a millisecond of CPU time in all."""
    end = time.thread_time() + COST
    sample = vector(np.random.default_rng(index))
    while time.thread_time() < end:
        pass
    return sample


def samples(number: int) -> Iterator[Sample]:
    yield from map(compute, range(number * PER_INPUT, (number + 1) * PER_INPUT))


def discard(number: int) -> int:
    return sum(1 for _ in samples(number))


def beside_a_pool(cache: Path, inputs: int) -> list[Target]:
    count = inputs * PER_INPUT

    def pool() -> None:
        with multiprocessing.Pool(WORKERS) as workers:
            if sum(workers.imap_unordered(discard, range(inputs))) != count:
                raise AssertionError("the pool lost samples")

    bare = count / seconds(pool)
    ours = count / seconds(partial(fc.build, samples, cache, inputs=range(inputs), workers=WORKERS))
    writing = count / seconds(partial(build_barely, cache.with_name("bare"), samples, inputs))
    dataset = fc.open(cache)
    for index in random.Random(0).sample(range(count), 50):
        if digest(dataset[index]) != digest(compute(index)):
            raise AssertionError(f"sample {index} came back different")
    print(
        f"A job that computes for 1 ms to make each vector sample is built at {number(ours)} samples a second. That is "
        f"{ours / bare:.0%} of the {number(bare)} of a `multiprocessing.Pool({WORKERS})` that stores nothing. The bare "
        f"pool that compresses, checksums and writes reaches {writing / bare:.0%} (one run of {count:,} samples "
        "each).\n"
    )
    return [Target("samples a second, 1 ms and 50 KB: a bare pool", bare, ours, ours / bare, 0.92)]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=["peers", "fixed", "pool"])
    args = parser.parse_args()
    goals = []
    with work_folder("build") as folder:
        prepare_environment(folder)
        parts = {
            "peers": partial(beside_peers, folder, args.quick),
            "fixed": partial(fixed_cost, folder, 1 if args.quick else 5),
            "pool": partial(beside_a_pool, folder / "costly", 10 if args.quick else 420),
        }
        for name in [args.only] if args.only else parts:
            with part(name):
                goals += parts[name]()
    targets(goals)


if __name__ == "__main__":
    main()
