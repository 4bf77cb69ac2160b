"""`fc.copy` of whole caches beside `cp -r`. Needs Linux.

The sources are in the page cache. Neither copy waits until the disk has taken the shards.
"""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Callable

import numpy as np

import featcache as fc
from benchmarks.memory import MB
from benchmarks.report import Target, arguments, folder_bytes, interleave, part, seconds, table, targets, work_folder
from benchmarks.scale import check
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


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    inputs, logs, rounds = (1, 40, 1) if quick else (16, 400, 3)
    builds = {
        name: ("benchmarks.views:noise", [[number, size] for number in range(inputs)])
        for name, size in {"600 KB": 600_000, "50 KB": 50_000, "2 KB": 2000}.items()
    }
    builds["16 bytes"] = ("benchmarks.views:numbers", range(logs))
    rows, goals = [], []
    for name, (job, items) in builds.items():
        with part(f"samples of {name}"), work_folder("views") as folder:
            fc.build(job, folder / "cache", inputs=items)
            took, size = copying(folder / "cache", rounds), folder_bytes(folder / "cache") / MB
            cp, ours = size / took["cp"], size / took["featcache"]
            rows.append([name, size, cp, ours])
            goals.append(Target(f"MB/s of a copy, samples of {name}, against `cp -r`", cp, ours, ours / cp, 0.5))
    table(["samples of", "cache, MB", "`cp -r`, MB/s", "`fc.copy`, MB/s"], rows)
    targets(goals)


if __name__ == "__main__":
    main()
