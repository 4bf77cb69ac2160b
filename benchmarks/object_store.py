"""Reads from and builds to an S3 server on loopback, behind a proxy that adds 20 ms to each request."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import featcache as fc
from benchmarks.bucket import bucket
from benchmarks.peers import records, workloads
from benchmarks.peers.workloads import Sample, Workload, digest, vector
from benchmarks.report import (
    ROOT,
    Target,
    arguments,
    comparisons,
    interleave,
    log,
    seconds,
    table,
    targets,
    work_folder,
)
from tests.storage.proxy import Proxy

LATENCY = 0.02
BATCH = 64
COST = 0.01  # seconds of CPU time for each sample of the build
URL = "s3://bucket/vector"


def costly(number: int) -> Iterator[Sample]:
    for index in range(number * 50, (number + 1) * 50):
        end = time.thread_time() + COST
        sample = vector(np.random.default_rng(index))
        while time.thread_time() < end:
            pass
        yield sample


def bare_s3fs(endpoint: str) -> Any:
    import s3fs

    return s3fs.S3FileSystem(
        endpoint_url=endpoint, skip_instance_cache=True, config_kwargs={"max_pool_connections": 128}
    )


def batches(count: int, seed: int) -> list[list[int]]:
    order = random.Random(seed).sample(range(count), count)
    return [order[first : first + BATCH] for first in range(0, count, BATCH)]


def shuffled(dataset: fc.Dataset, seed: int) -> Iterator[Sample]:
    for batch in batches(len(dataset), seed):
        yield from dataset.__getitems__(batch)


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

    datasets = {"local": fc.open(folder / name), "warm": fc.open(f"s3://bucket/{name}", cache_dir=folder / "kept")}
    if list(map(digest, datasets["warm"])) != list(map(digest, datasets["local"])):
        raise AssertionError("the bucket gave other samples than the disk")
    rate = interleave({name: partial(trial, dataset) for name, dataset in datasets.items()}, rounds)
    measure = f"{name} samples a second from a warm `cache_dir`: the same cache on the local disk"
    return Target(measure, rate["local"], rate["warm"], rate["warm"] / rate["local"], at_least=0.8)


def build_speed(folder: Path, inputs: int, rounds: int) -> Target:
    """One worker, since the server and the proxy need a core too."""
    count, listed = inputs * 50, folder / "inputs.jsonl"
    listed.write_text("".join(f"{number}\n" for number in range(inputs)))

    def trial(parent: str) -> float:
        out = f"{parent}/build-{os.urandom(4).hex()}"
        command = [sys.executable, "-m", "featcache", "build", "benchmarks.object_store:costly", "--out", out]
        command += ["--inputs", f"@{listed}", "--workers", "1", "--shard-size", "16M"]
        took = seconds(lambda: subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True))
        if digest(fc.open(out)[count - 1]) != digest(vector(np.random.default_rng(count - 1))):
            raise AssertionError(f"{out} holds a wrong sample")
        return count / took

    rate = interleave({"local": partial(trial, str(folder)), "s3": partial(trial, "s3://bucket")}, rounds)
    measure = f"samples a second, a whole `featcache build` of {count:,} of 10 ms, in 16 MB shards: to the local disk"
    return Target(measure, rate["local"], rate["s3"], rate["s3"] / rate["local"], at_least=0.9)


def featcache_epoch(cache_dir: Path | None, seed: int) -> Iterable[Sample]:
    yield from shuffled(fc.open(URL, cache_dir=cache_dir), seed)


def litdata_epoch(cache_dir: Path, seed: int) -> Iterable[Sample]:
    import litdata

    # With the endpoint among its options, it never asks a cloud's metadata service for credentials.
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    yield from litdata.StreamingDataset(
        "s3://bucket/litdata",
        str(cache_dir),
        shuffle=True,
        seed=seed,
        transform=lambda record: records.decode(bytes(record)),  # it gives a view of a chunk that it later unmaps
        storage_options=options,
    )


def time_epoch(epoch: Iterable[Sample], workload: Workload) -> tuple[float, float]:
    """Seconds to the first batch, and to the last."""
    start, samples, first = time.perf_counter(), [], 0.0
    for sample in epoch:
        samples.append(sample)
        if len(samples) == BATCH:
            first = time.perf_counter() - start
    took = time.perf_counter() - start
    if sorted(map(digest, samples)) != sorted(workload.digests()):
        raise AssertionError("an epoch gave other samples than were stored")
    return first, took


def time_litdata(cache_dir: Path, seed: int, workload: Workload) -> tuple[float, float]:
    import boto3  # noqa: F401
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for an endpoint without TLS
    return time_epoch(litdata_epoch(cache_dir, seed), workload)


def write_litdata(workload: Workload, folder: Path) -> None:
    from benchmarks.peers.adapters import LitData

    os.dup2(2, 1)  # it prints
    LitData(workload, folder).write()


def epochs(proxy: Proxy, direct: Any, workload: Workload, folder: Path) -> Iterator[list[object]]:
    def row(name: str, order: str, times: tuple[float, float]) -> list[object]:
        requests = proxy.requests()
        size = sum(request.received for request in requests) / 1e6
        return [name, order, f"{len(requests):,}", size, times[0], len(workload) / times[1]]

    shutil.rmtree(folder / "temporary")  # the chunk indexes that earlier reads kept
    (folder / "temporary").mkdir()
    proxy.requests()
    for seed, (name, cache_dir) in enumerate(
        [("no `cache_dir`", None), ("empty `cache_dir`", folder / "kept"), ("warm `cache_dir`", folder / "kept")]
    ):
        yield row(f"featcache, {name}", "all samples", time_epoch(featcache_epoch(cache_dir, seed), workload))
    if importlib.util.find_spec("litdata") is None:
        log("litData is not installed, and is left out. `make bench` installs it.")
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # its builder forks
        apart.submit(write_litdata, workload, folder / "litdata").result()
        direct.put(str(folder / "litdata"), "bucket/litdata", recursive=True)
        for seed, name in enumerate(["empty cache", "warm cache"]):
            times = apart.submit(time_litdata, folder / "litdata-kept", seed, workload).result()
            yield row(f"litData, {name}", "64 MB chunks, then within each", times)


def stored(workload: Workload, number: int) -> Iterator[Sample]:
    yield from workload.read(number)


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    with work_folder("object_store") as folder, bucket(folder) as (endpoint, proxy):
        (folder / "temporary").mkdir()
        os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
        tempfile.tempdir = str(folder / "temporary")
        proxy.set(latency=LATENCY)

        log("storing")
        workload, direct = workloads.make("vector", folder / "blocks", 4 if quick else 64, 64), bare_s3fs(endpoint)
        for one in (workload, workloads.make("tiny", folder / "tiny-blocks", 1 if quick else 8, 512)):
            fc.build(partial(stored, one), folder / one.name, inputs=list(range(one.inputs)), shard_size="64M")
            direct.put(str(folder / one.name), f"bucket/{one.name}", recursive=True)
        log("reading")
        measured = [batch_speed(proxy, 1 if quick else 7)]
        rows = list(epochs(proxy, direct, workload, folder))
        measured += [warm_speed(name, folder, 3 if quick else 15) for name in ("vector", "tiny")]
        log("building")
        measured.append(build_speed(folder, 2 if quick else 80, 1))
    print(
        f"SeaweedFS on loopback, with {LATENCY * 1e3:.0f} ms added to each request. Samples are the vector workload's "
        "(50 KB in 8 fields), but for the row of tiny ones (136 bytes in 2).\n"
    )
    comparisons(measured)
    targets(measured)
    header = ["reader", "shuffles", "requests", "MB", "s to the first batch", "samples a second"]
    table(header, rows, f"One shuffled epoch of {len(workload):,} samples in one process, opening included")


if __name__ == "__main__":
    main()
