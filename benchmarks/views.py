"""`fc.copy` of whole caches beside `cp -r`, and `fc.join` of two caches of 20 million samples. Needs Linux.

The sources are in the page cache. Neither copy waits until the disk has taken the shards.
"""

from __future__ import annotations

import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Callable

import numpy as np

import featcache as fc
from benchmarks.memory import MB
from benchmarks.report import Target, arguments, folder_bytes, interleave, log, seconds, table, targets, work_folder
from benchmarks.scale import check, fresh
from benchmarks.scale_job import PER_LOG, key

PER_INPUT = 64 << 20  # bytes


def noise(item: list[int]) -> Iterator[fc.Sample]:
    """Ragged samples of about `size` bytes, which do not compress."""
    number, size = item
    random = np.random.default_rng(number)
    for place in range(PER_INPUT // size):
        points = random.integers(0, 256, random.integers(size // 2, size * 3 // 2), np.uint8)
        yield fc.Sample(f"{number}-{place}", {"points": points, "place": place}, {"input_number": number})


def numbers(log: int) -> Iterator[fc.Sample]:
    for number in range(log * PER_LOG, (log + 1) * PER_LOG):
        yield fc.Sample(key(number), {"number": number, "twice": 2 * number})


def copying(cache: Path, rounds: int) -> dict[str, float]:
    """The seconds of each way to copy a cache."""
    out = cache.with_name("out")

    def trial(action: Callable[[], object]) -> float:
        subprocess.run(["sync", "--file-system", cache], check=True)
        elapsed = seconds(action)
        source, copied = fc.open(cache), fc.open(out)
        for index in (0, len(source) // 2, -1):
            same = all(np.array_equal(value, copied[index][name]) for name, value in source[index].items())
            check(same and source.key(index) == copied.key(index), "The copy")
        shutil.rmtree(out)
        return elapsed

    ways = {
        "cp": lambda: subprocess.run(["cp", "-r", "--reflink=never", cache, out], check=True),
        "featcache": lambda: fc.copy(fc.open(cache), out),
    }
    return interleave({name: partial(trial, action) for name, action in ways.items()}, rounds)


def joining(first: Path, second: Path, small: Path) -> float:
    """The seconds to open two caches, join them and read a sample."""
    fc.join([fc.open(small, features="points"), fc.open(small, features="place")])[0]  # This does every import.
    start = time.perf_counter()
    joined = fc.join([fc.open(first, features="number"), fc.open(second)])
    sample = joined[len(joined) // 2]
    elapsed = time.perf_counter() - start
    check(sample == {"number": len(joined) // 2, "twice": len(joined)}, "The joined sample")
    return elapsed


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    inputs, logs, rounds = (1, 40, 1) if quick else (16, 4000, 5)
    times: dict[str, dict[str, float]] = {}
    sizes = {}
    with work_folder("views") as folder:
        for name, size in {"600 KB": 600_000, "50 KB": 50_000, "2 KB": 2000}.items():
            log(f"samples of {name}")
            cache = folder / str(size)
            fc.build("benchmarks.views:noise", cache, inputs=[[number, size] for number in range(inputs)])
            times[name], sizes[name] = copying(cache, rounds), folder_bytes(cache) / MB

        log(f"{logs * PER_LOG:,} samples")
        first, second, name = folder / "first", folder / "second", "16 bytes"
        fc.build("benchmarks.views:numbers", first, inputs=range(logs))
        times[name], sizes[name] = copying(first, 1), folder_bytes(first) / MB
        fc.copy(fc.open(first, features="twice"), second)
        joined = 1000 * statistics.median(fresh(joining, first, second, folder / "600000") for _ in range(rounds))

    rates = {name: {way: sizes[name] / taken for way, taken in own.items()} for name, own in times.items()}
    measure = f"ms to open and join two caches of {logs * PER_LOG:,} samples and read one, against the limit"
    rows = [
        Target(f"MB/s of a copy, samples of {name}, against `cp -r`", cp, ours, ours / cp, 0.5)
        for name, (cp, ours) in ((name, own.values()) for name, own in rates.items())
    ]
    targets([*rows, Target(measure, 50.0, joined, joined / 50, None, 1)])
    header = ["samples of", "cache, MB", "`cp -r`, s", "`fc.copy`, s"]
    table(header, ([name, sizes[name], *own.values()] for name, own in times.items()))


if __name__ == "__main__":
    main()
