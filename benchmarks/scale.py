"""A cache of 20 million samples beside one of 200 thousand: building, indexing, opening, sampling and loading.

Both are built by `featcache build`. Each read is timed in a new process, with the files in the page cache. Needs Linux.
"""

from __future__ import annotations

import multiprocessing
import re
import statistics
import sys
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, NamedTuple

import psutil

import featcache as fc
from benchmarks.memory import MB, tree_pss
from benchmarks.report import ROOT, Target, arguments, limit, log, seconds, table, targets, work_folder
from benchmarks.scale_job import PER_LOG, SAMPLE_BYTES, TYPES, key, kind

Figures = dict[str, Any]
HALF = TYPES[:35]
JOINED = "open two caches, join them and read a sample, ms"
WORKERS = [f"{view}, {method}" for view in ("whole cache", "filtered view") for method in ("fork", "spawn")]


class Usage(NamedTuple):
    seconds: float
    own: float  # peak resident MB of the process itself
    tree: float  # peak PSS in MB, with its workers


def featcache(*words: object) -> Usage:
    """Run a command to its end, and watch its memory."""
    command = [sys.executable, "-m", "featcache", *map(str, words)]
    start, own, tree = time.perf_counter(), 0, 0
    with psutil.Popen(command, cwd=ROOT, stdout=sys.stderr) as process:
        while process.poll() is None:
            if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                own = int(peak[1]) * 1024
            tree = max(tree, tree_pss(process)[0])
            time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"featcache {words[0]} ended with status {process.returncode}")
    return Usage(time.perf_counter() - start, own / MB, tree / MB)


def build(cache: Path, logs: list[int]) -> tuple[Usage, Usage]:
    """Build as two nodes, one after the other, so that indexing is a step of its own. Gives both steps' usage."""
    listing = cache.with_suffix(".txt")
    listing.write_text("".join(f"{number}\n" for number in logs))
    job = ["benchmarks.scale_job:samples", "--out", cache, "--inputs", f"@{listing}"]
    flags = ["--workers", 2, "--shard-size", PER_LOG * SAMPLE_BYTES, "--num-nodes", 2]
    times, owns, trees = zip(*(featcache("build", *job, *flags, "--node-rank", rank) for rank in (0, 1)))
    return Usage(sum(times), max(owns), max(trees)), featcache("index", cache)


def fresh(probe: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(probe, *args).result()


def check(good: bool, what: str) -> None:
    if not good:
        raise AssertionError(f"{what} is wrong")


def opening(cache: Path, other: Path, logs: list[int]) -> tuple[float, int, int]:
    """The seconds to the first sample, and the files that `open` reads and the folders that it lists."""
    fc.open(other)[0]  # This does every import.
    events: list[str] = []
    sys.addaudithook(lambda event, _: events.append(event))
    start = time.perf_counter()
    dataset = fc.open(cache)
    during = list(events)
    sample = dataset[len(logs) // 2 * PER_LOG + 7]
    elapsed = time.perf_counter() - start
    check(len(dataset) == len(logs) * PER_LOG and sample["number"] == logs[len(logs) // 2] * PER_LOG + 7, "The sample")
    return elapsed, during.count("open"), during.count("os.listdir") + during.count("os.scandir")


def searching(cache: Path, other: Path, number: int) -> tuple[float, float]:
    """The seconds of a filter and of the first lookup by key, each in a newly opened Dataset."""
    fc.open(other).filter(type=HALF)
    start = time.perf_counter()
    view = fc.open(cache).filter(type=HALF)
    middle = time.perf_counter()
    sample = fc.open(cache)[key(number)]
    end = time.perf_counter()
    check(sample["number"] == number, "The lookup")
    check(all(kind(found["number"]) in HALF for found in view[:: len(view) // 100]), "The filter")
    return middle - start, end - middle


def sampling(cache: Path) -> tuple[float, float, float]:
    """The seconds to an epoch's first index on one of 8 ranks, ours and DistributedSampler's; and our MB."""
    from torch.utils.data import DistributedSampler

    from featcache.torch import Sampler

    dataset = fc.open(cache)

    def first(sampler: Any) -> float:
        return seconds(lambda: next(iter(sampler(dataset, rank=3, num_replicas=8))))

    ours, theirs = (statistics.median(first(sampler) for _ in range(3)) for sampler in (Sampler, DistributedSampler))
    tracemalloc.start()
    first(Sampler)
    return ours, theirs, tracemalloc.get_traced_memory()[1] / MB


def loading(cache: Path, case: str, reads: int) -> float:
    """The private MB of the larger of two loader workers, after so many random reads each."""
    from featcache.torch import Sampler, loader

    view, method = case.split(", ")
    dataset = fc.open(cache) if view == "whole cache" else fc.open(cache).filter(type=HALF)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    batches = loader(dataset, 250, sampler=Sampler(dataset, num_samples=2 * reads), **options)
    check(sum(len(batch["number"]) for batch in batches) == 2 * reads, "The epoch's length")
    return max(psutil.Process(worker.pid).memory_full_info().uss for worker in multiprocessing.active_children()) / MB


def joining(cache: Path, other: Path) -> float:
    """The seconds to open two caches with the same keys, join them and read a sample."""

    def joined(first: Path) -> fc.Dataset:
        return fc.join([fc.open(first, features="x"), fc.open(f"{first}-numbers")])

    joined(other)[0]  # This does every import.
    start = time.perf_counter()
    both = joined(cache)
    sample = both[len(both) // 2]
    elapsed = time.perf_counter() - start
    check(key(sample["number"]) == both.key(len(both) // 2) and len(sample["x"]) == 8, "The joined sample")
    return elapsed


def copy_numbers(cache: Path) -> None:
    fc.copy(fc.open(cache, features="number"), f"{cache}-numbers")


def measure(cache: Path, other: Path, inputs: int, reads: int) -> Figures:
    """Every eleventh log is held back, and appended at the end."""
    grown = list(range(inputs + inputs // 10))
    logs = [number for number in grown if number % 11 != 5]
    log(f"{len(logs) * PER_LOG:,} samples")
    built, indexed = build(cache, logs)
    times, files, listings = zip(*(fresh(opening, cache, other, logs) for _ in range(3)))
    filtered, found = fresh(searching, cache, other, logs[-1] * PER_LOG)
    ours, theirs, held = fresh(sampling, cache)
    copy_numbers(cache)
    figures = {
        "samples": f"{len(logs) * PER_LOG:,}",
        "shards": f"{len(list((cache / 'shards').iterdir())):,}",
        "build, s": built.seconds,
        "a node's own process, peak MB": built.own,
        "a node with its 2 workers, peak PSS in MB": built.tree,
        "index, s": indexed.seconds,
        "index, peak MB": max(indexed.own, indexed.tree),
        "open and the first sample, ms": statistics.median(times) * 1000,
        "files read by open": max(files),
        "folders listed by open": max(listings),
        "filter on a tag, s": filtered,
        "first lookup by key, s": found,
        JOINED: fresh(joining, cache, other) * 1000,
        "Sampler's first index, ms": ours * 1000,
        "DistributedSampler's first index, ms": theirs * 1000,
        "Sampler's first index, peak MB": held,
        **{f"a loader worker's private MB: {case}": fresh(loading, cache, case, reads) for case in WORKERS},
    }
    log("10% more")
    build(cache, grown)
    again = statistics.median(fresh(opening, cache, other, grown)[0] for _ in range(3))
    return {**figures, "open and the first sample after appending 10%, ms": again * 1000}


def judge(small: Figures, large: Figures) -> list[Target]:
    def within(name: str, most: float, above: float = 0) -> Target:
        return limit(name, large[name], float(above + most))

    def sooner(measure: str, theirs: float, name: str, factor: float) -> Target:
        return Target(measure, theirs, large[name], theirs / large[name], factor)

    check((large["files read by open"], large["folders listed by open"]) == (1, 0), "What open reads")
    opened, first, own = "open and the first sample, ms", "Sampler's first index, ms", "a node's own process, peak MB"
    return [
        within(opened, 50),
        within(JOINED, 50),
        within("open and the first sample after appending 10%, ms", 500),
        sooner("ms to the first index, against DistributedSampler", large[f"Distributed{first}"], first, 100),
        within("Sampler's first index, peak MB", 10),
        *(within(name, 50, above=small[name]) for name in large if name.startswith("a loader worker")),
        within("filter on a tag, s", 1),
        within("first lookup by key, s", 1),
        within("index, s", 60),
        within("index, peak MB", 2048),
        Target(f"{own}, against the small cache", small[own], large[own], large[own] / small[own], None, 1.5),
    ]


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    sizes, reads = ((10, 200), 10_000) if quick else ((40, 4000), 100_000)
    with work_folder("scale") as folder:
        build(folder / "other", [0, 1])
        copy_numbers(folder / "other")
        small, large = (measure(folder / f"cache{size}", folder / "other", size, reads) for size in sizes)
    targets(judge(small, large))
    print(f"A loader worker has made {reads:,} random reads. The filter keeps half of the samples.\n")
    table(["measure", "small cache", "large cache"], ([name, small[name], large[name]] for name in large))


if __name__ == "__main__":
    main()
