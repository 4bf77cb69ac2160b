"""Reads from and builds to an S3 server on loopback, behind a proxy that adds 20 ms to each request."""

from __future__ import annotations

import importlib.util
import math
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil

import featcache as fc
from benchmarks import object_store_epochs as epochs
from benchmarks.bucket import bucket
from benchmarks.object_store_epochs import BATCH, Epoch
from benchmarks.object_store_jobs import stored
from benchmarks.peers import workloads
from benchmarks.peers.workloads import Workload, digest, vector
from benchmarks.report import (
    ROOT,
    Target,
    arguments,
    comparisons,
    interleave,
    limit,
    log,
    part,
    seconds,
    table,
    targets,
    work_folder,
)
from tests.storage.proxy import Proxy

LATENCY = 0.02
WINDOW = 4
STORED_BYTES = 39_700  # of a vector sample, compressed
HAS_LITDATA = importlib.util.find_spec("litdata") is not None
URL = "s3://bucket/vector"

Result = TypeVar("Result")


def bare_s3fs(endpoint: str) -> Any:
    import s3fs

    return s3fs.S3FileSystem(
        endpoint_url=endpoint, skip_instance_cache=True, config_kwargs={"max_pool_connections": 128}
    )


def batches(count: int, seed: int) -> list[list[int]]:
    order = random.Random(seed).sample(range(count), count)
    return [order[first : first + BATCH] for first in range(0, count, BATCH)]


def batch_speed(proxy: Proxy, rounds: int) -> Target:
    dataset, bare = fc.open(URL), bare_s3fs(proxy.url)
    some = batches(len(dataset), 0)[:8]
    for batch in some:  # the steady state: the chunk indexes are here
        dataset.__getitems__(batch)
    calls = []
    for batch in some:
        proxy.requests()
        dataset.__getitems__(batch)
        spans = [(r.target[1:], *map(int, r.range[6:].split("-"))) for r in proxy.requests()]
        calls.append(list(map(list, zip(*((path, start, last + 1) for path, start, last in spans)))))

    def with_s3fs() -> None:
        for paths, starts, ends in calls:
            replies = bare.cat_ranges(paths, starts, ends, batch_size=128)
            if [len(reply) for reply in replies] != [end - start for start, end in zip(starts, ends)]:
                raise AssertionError("s3fs gave short replies")

    trials = {"s3fs": with_s3fs, "featcache": lambda: [dataset.__getitems__(batch) for batch in some]}
    with_s3fs()
    took = interleave({name: partial(seconds, trial) for name, trial in trials.items()}, rounds)
    base, ours = (took[name] / len(some) * 1e3 for name in trials)
    measure = f"ms for a shuffled batch of {BATCH}: bare s3fs making the same requests at once, and decoding nothing"
    return Target(measure, base, ours, ours / base, at_most=1.3)


def warm_speed(name: str, folder: Path, rounds: int) -> Target:
    def trial(dataset: fc.Dataset) -> float:
        order = batches(len(dataset), random.randrange(1000))
        start = time.perf_counter()
        for batch in order:
            dataset.__getitems__(batch)
        return len(dataset) / (time.perf_counter() - start)

    others = set(psutil.Process().children())
    warm = fc.open(f"s3://bucket/{name}", cache_dir=folder / f"kept-{name}", prefetch=True)
    datasets = {"local": fc.open(folder / name), "warm": warm}
    while set(psutil.Process().children()) - others:
        time.sleep(0.1)  # its fetcher ends when all is there
    if list(map(digest, datasets["warm"])) != list(map(digest, datasets["local"])):
        raise AssertionError("the bucket gave other samples than the disk")
    rate = interleave({name: partial(trial, dataset) for name, dataset in datasets.items()}, rounds)
    measure = f"{name} samples a second from a prefetched `cache_dir`: the same cache on the local disk"
    return Target(measure, rate["local"], rate["warm"], rate["warm"] / rate["local"], at_least=0.8)


def build_speed(folder: Path, inputs: int, rounds: int) -> Target:
    """One worker, since the server and the proxy need a core too."""
    count, listed = inputs * 50, folder / "inputs.jsonl"
    listed.write_text("".join(f"{number}\n" for number in range(inputs)))

    def trial(parent: str) -> float:
        out = f"{parent}/build-{os.urandom(4).hex()}"
        command = [sys.executable, "-m", "featcache", "build", "benchmarks.object_store_jobs:costly", "--out", out]
        command += ["--inputs", f"@{listed}", "--workers", "1", "--shard-size", "16M"]
        took = seconds(lambda: subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True))
        if digest(fc.open(out)[count - 1]) != digest(vector(np.random.default_rng(count - 1))):
            raise AssertionError(f"{out} holds a wrong sample")
        return count / took

    rate = interleave({"local": partial(trial, str(folder)), "s3": partial(trial, "s3://bucket")}, rounds)
    measure = f"samples a second, a whole `featcache build` of {count:,} of 10 ms, in 16 MB shards: to the local disk"
    return Target(measure, rate["local"], rate["s3"], rate["s3"] / rate["local"], at_least=0.9)


class Run(NamedTuple):
    """One epoch, and what the proxy saw of it."""

    epoch: Epoch
    requests: int
    megabytes: float

    def row(self, reader: str, order: str | None) -> list[object]:
        samples = len(self.epoch.checksums)
        pace = [self.epoch.first, samples / self.epoch.seconds] if samples else [None, None]
        return [reader, order, f"{samples:,}" if samples else None, f"{self.requests:,}", self.rate, *pace]

    @property
    def rate(self) -> float:
        return self.megabytes / self.epoch.seconds


def apart(function: Callable[..., Result], *arguments: object, **options: object) -> Result:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([epochs.__name__, *["litdata"] * HAS_LITDATA])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments, **options).result()


class Reading:
    """Runs epochs over the large cache, each into the same local folder, and checks their values."""

    def __init__(self, proxy: Proxy, workload: Workload, folder: Path) -> None:
        self.proxy = proxy
        self.folder = folder
        blocks = [list(map(epochs.checksum, workload.read(number))) for number in range(workload.stored)]
        self.checksums = Counter(each for number in range(workload.inputs) for each in blocks[number % len(blocks)])

    def empty(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        os.sync()  # or the next reader would share the machine with the last one's writes

    def __call__(self, function: Callable[..., Epoch], *arguments: object, warm: bool = False, **options: Any) -> Run:
        if not warm:
            self.empty()
        self.proxy.requests()
        epoch = apart(function, self.folder, *arguments, **options)
        requests = self.proxy.requests()
        wanted = options.get("samples") or sum(self.checksums.values())
        is_right = len(epoch.checksums) == wanted and not Counter(epoch.checksums) - self.checksums
        if not is_right and function is not epochs.bare_download:
            raise AssertionError("an epoch gave other samples than were stored")
        return Run(epoch, len(requests), sum(request.received for request in requests) / 1e6)


def first_epochs(read: Reading, quick: bool) -> tuple[list[list[object]], list[Target]]:
    """A fully shuffled epoch into an empty `cache_dir`, and litData's, each with its best number of workers."""
    single = read(epochs.featcache, 0, samples=256 if quick else 2048, prefetch=False)
    rows = [single.row("featcache, `prefetch=False`", "all samples")]
    ours = {workers: read(epochs.featcache, workers) for workers in (0, 2)}
    rows += [run.row(f"featcache, {workers} workers", "all samples") for workers, run in ours.items()]
    rows.append(read(epochs.featcache, 0, warm=True).row("featcache, 0 workers, second epoch", "all samples"))
    best = min(ours.values(), key=lambda run: run.epoch.seconds)
    before, now = (run.requests / len(run.epoch.checksums) for run in (single, best))
    measured = [Target("requests a sample in a first epoch: `prefetch=False`", before, now, now / before, at_most=0.1)]
    if not HAS_LITDATA:
        log("Skipped: litData is not installed. `make bench` installs it.")
        return rows, measured
    theirs = {setting: read(epochs.litdata, *setting) for setting in ((0, 8), (2, 4))}
    for (workers, ahead), run in theirs.items():
        rows.append(run.row(f"litData, {workers} workers, `max_pre_download={ahead}`", "chunks, and within each"))
    base, took = min(run.epoch.seconds for run in theirs.values()), best.epoch.seconds
    return rows, [*measured, Target("s for a first epoch: litData's fastest", base, took, took / base, at_most=1)]


def first_batch(read: Reading, sizes: dict[str, int], workers: int, rounds: int) -> Target:
    def ours() -> float:
        read.empty()
        return apart(epochs.first_batch, read.folder, workers)

    trials = {"s3fs": partial(apart, epochs.bare_first_batch, sizes, workers), "featcache": ours}
    bare, took = interleave(trials, rounds).values()
    measure = f"s to an epoch's first batch with {workers} workers, median of {rounds}"
    return Target(f"{measure}: bare s3fs connecting and making the same requests", bare, took, took / bare)


def streaming(read: Reading, sizes: dict[str, int], rounds: int) -> tuple[list[list[object]], list[Target], Target]:
    total, size = sum(sizes.values()) / 1e6, int(2.5 * WINDOW * max(sizes.values()))
    pairs = [
        (read(epochs.bare_download, sizes), read(epochs.featcache, 0, window=WINDOW, cache_size=size))
        for _ in range(rounds)
    ]
    bare, ours = (sorted(runs, key=lambda run: run.epoch.seconds)[rounds // 2] for runs in zip(*pairs))
    rows = [
        ours.row(f"featcache, 0 workers, `cache_size` of {size / 1e6:,.0f} MB", f"`window={WINDOW}`"),
        bare.row("bare s3fs, writing the same shards to the disk", None),
    ]
    base, rate, steady = total / bare.epoch.seconds, total / ours.epoch.seconds, total / 2 / ours.epoch.middle
    rates = [
        Target("MB of the cache a second, streamed by windows: a bare download", base, rate, rate / base, at_least=0.7),
        Target("the same in the middle half of the epoch", base, steady, steady / base, at_least=0.7),
    ]
    most = max(run.epoch.most_bytes for _, run in pairs)
    return rows, rates, limit("MB in `cache_dir` while streaming", most / 1e6, size / 1e6)


def upload(direct: Any, folder: Path, name: str) -> dict[str, int]:
    """Move a folder into the bucket. Returns the sizes of its shards' files."""
    sizes = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        target = f"bucket/{name}/{path.relative_to(folder).as_posix()}"
        direct.put_file(str(path), target)
        if "/shards/" in target and path.name != "zarr.json":
            sizes[target] = path.stat().st_size
        path.unlink()
    return sizes


def small_caches(proxy: Proxy, direct: Any, vectors: Workload, folder: Path, quick: bool) -> list[Target]:
    for one in (vectors, workloads.make("tiny", folder / "tiny-blocks", 1 if quick else 8, 512)):
        fc.build(partial(stored, one), folder / one.name, inputs=list(range(one.inputs)), shard_size="64M")
        direct.put(str(folder / one.name), f"bucket/{one.name}", recursive=True)
    measured = [batch_speed(proxy, 1 if quick else 5)]
    return measured + [warm_speed(name, folder, 3 if quick else 11) for name in ("vector", "tiny")]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--megabytes", type=int, help="the large cache's size; by default 2,050")
    options = parser.parse_args()
    quick = options.quick
    megabytes = options.megabytes or (40 if quick else 2050)
    rows: list[list[object]] = []
    measured: list[Target] = []
    compared: list[Target] = []  # which the manual shows too
    with work_folder("object_store") as folder, bucket(folder) as (endpoint, proxy):
        (folder / "temporary").mkdir()
        os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
        proxy.set(latency=LATENCY)
        direct = bare_s3fs(endpoint)
        vectors = workloads.make("vector", folder / "blocks", 4 if quick else 64, 64)

        log("storing")
        large = replace(vectors, inputs=math.ceil(megabytes * 1e6 / STORED_BYTES / vectors.block))
        shard_size = min(64 << 20, (megabytes << 20) // 16)
        fc.build(partial(stored, large), folder / "large", inputs=list(range(large.inputs)), shard_size=shard_size)
        sizes = upload(direct, folder / "large", "large")
        if HAS_LITDATA:
            apart(epochs.write_litdata, large, folder / "litdata")
            upload(direct, folder / "litdata", "litdata")
        os.sync()  # so that no reader pays for these writes
        read = Reading(proxy, large, folder / "local")
        with part("first epochs"):
            rows, measured = first_epochs(read, quick)
        with part("streaming"):
            more_rows, compared, room = streaming(read, sizes, 1 if quick else 3)
            rows += more_rows
            measured.append(room)
        with part("the first batch"):
            for workers in (0, 2):
                compared.append(first := first_batch(read, sizes, workers, 1 if quick else 7))
                measured.append(limit(f"s to an epoch's first batch with {workers} workers", first.featcache, 0.5))
        shutil.rmtree(folder / "local", ignore_errors=True)

        tempfile.tempdir = str(folder / "temporary")
        with part("small caches"):
            compared += small_caches(proxy, direct, vectors, folder, quick)
        with part("building"):
            compared.append(build_speed(folder, 2 if quick else 60, 1))
    print(
        f"SeaweedFS on loopback, behind a proxy that adds {LATENCY * 1e3:.0f} ms to each request. Both share the cores "
        "with the readers, so the CPU bounds every rate. Samples are the vector workload's (50 KB in 8 fields), but "
        "for the row of tiny ones (136 bytes in 2).\n\n"
        f"The epochs read {sum(sizes.values()) / 1e9:.2f} GB in {len(sizes)} shards, in batches of {BATCH}, into an "
        "empty local folder. Opening is timed, and imports are not. Each sample is decoded, and its checksum compared "
        "with that of the original. litData stores the same samples uncompressed, in chunks of 64 MB. The last two "
        "rows are medians of three, and the others single runs.\n"
    )
    header = ["reader", "shuffles", "samples", "requests", "MB a second", "s to the first batch", "samples a second"]
    table(header, rows, "One epoch from the bucket")
    comparisons(compared, "Beside bare s3fs and the local disk")
    targets(measured + compared)


if __name__ == "__main__":
    main()
