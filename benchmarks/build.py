"""What featcache costs a build, against a pool that stores nothing, and what it saves a read, against gzip pickles."""

from __future__ import annotations

import gzip
import multiprocessing
import pickle
import random
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np

import featcache as fc
from benchmarks.peers.workloads import Sample, digest, tiny, vector
from benchmarks.report import Target, arguments, comparisons, interleave, log, seconds, targets, work_folder

WORKERS = 2
PER_INPUT = 100
COST = 0.001  # seconds of CPU time for each sample
KINDS = {"136 bytes": tiny, "50 KB": vector}


def compute(kind: str, index: int) -> Sample:
    """A sample that is made to take a millisecond of CPU time in all."""
    end = time.thread_time() + COST
    sample = KINDS[kind](np.random.default_rng(index))
    while time.thread_time() < end:
        pass
    return sample


def samples(number: int, kind: str):
    yield from map(partial(compute, kind), range(number * PER_INPUT, (number + 1) * PER_INPUT))


def discard(kind: str, number: int) -> int:
    return sum(1 for _ in samples(number, kind))


def check(read, count: int, kind: str = "50 KB") -> None:
    for index in random.Random(0).sample(range(count), 50):
        if digest(read(index)) != digest(compute(kind, index)):
            raise AssertionError(f"sample {index} came back different")


def build_speed(kind: str, cache: Path, inputs: int, rounds: int) -> Target:
    count = inputs * PER_INPUT

    def pool() -> None:
        with multiprocessing.Pool(WORKERS) as workers:
            if sum(workers.imap_unordered(partial(discard, kind), range(inputs))) != count:
                raise AssertionError("the pool lost samples")

    def build() -> float:
        shutil.rmtree(cache, ignore_errors=True)
        return seconds(lambda: fc.build(samples, cache, inputs=range(inputs), settings={"kind": kind}, workers=WORKERS))

    took = interleave({"pool": partial(seconds, pool), "featcache": build}, rounds)
    check(fc.open(cache).__getitem__, count, kind)
    measure = f"samples a second, {count:,} of 1 ms and {kind}: `multiprocessing.Pool({WORKERS})` that stores nothing"
    return Target(measure, count / took["pool"], count / took["featcache"], took["pool"] / took["featcache"], 0.9)


def read_speed(cache: Path, pickles: Path, count: int, rounds: int) -> Target:
    dataset = fc.open(cache)
    for index in range(count):
        (pickles / str(index)).mkdir(parents=True)
        with gzip.open(pickles / f"{index}/sample.gz", "wb", compresslevel=1) as file:
            pickle.dump(dataset[index], file, pickle.HIGHEST_PROTOCOL)

    def unpickle(index: int) -> Sample:
        with gzip.open(f"{pickles}/{index}/sample.gz") as file:
            return pickle.load(file)

    def trial(read) -> float:
        indices = random.sample(range(count), count)
        start = time.perf_counter()
        for index in indices:
            read(index)
        return (time.perf_counter() - start) / count * 1e6

    check(unpickle, count)
    took = interleave({"gzip": partial(trial, unpickle), "featcache": partial(trial, dataset.__getitem__)}, rounds)
    measure = "µs for a warm random read of 50 KB in 8 fields: a gzip pickle in its own directory"
    return Target(measure, took["gzip"], took["featcache"], took["gzip"] / took["featcache"], 5)


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    with work_folder("build") as folder:
        log("building")
        builds = [build_speed(kind, folder / "cache", *((10, 1) if quick else (300, 2))) for kind in KINDS]
        log("reading")
        rows = [*builds, read_speed(folder / "cache", folder / "pickles", *((200, 1) if quick else (2000, 7)))]
    comparisons(rows)
    targets(rows)


if __name__ == "__main__":
    main()
