"""Whole epochs from the bucket, for `object_store`. Each runs in a new process, whose imports are not timed."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fsspec.asyn
import numpy as np
import s3fs
from crc32c import crc32c
from torch.utils.data import DataLoader

import featcache as fc
from benchmarks.peers import records
from benchmarks.peers.workloads import Sample, Workload
from benchmarks.report import folder_bytes
from featcache.torch import Sampler, loader

URL = "s3://bucket/large"
BATCH = 64
RANGE = 8 << 20  # bytes, as `aws s3 cp` takes them
RANGES_AT_ONCE = 12
CHUNK, INDEX = 40_000, 26_000  # bytes of a sample, and of the index of a 64 MB shard


class Epoch(NamedTuple):
    first: float  # seconds to the first batch
    seconds: float
    checksums: list[int]
    most_bytes: int = 0  # in the local folder
    middle: float = 0.0  # seconds for the middle half of the batches


def checksum(sample: Sample) -> int:
    """Of all values, and cheap enough to be taken while the clock runs."""
    total = 0
    for name in sorted(sample):
        total = crc32c(np.ascontiguousarray(sample[name]), total)
    return total


def _timed(open_batches: Callable[[], Iterable[list[int]]]) -> Epoch:
    start, times, checksums = time.perf_counter(), [], []
    for batch in open_batches():
        times.append(time.perf_counter() - start)
        checksums += batch
    middle = times[3 * len(times) // 4] - times[len(times) // 4]
    return Epoch(times[0], time.perf_counter() - start, checksums, middle=middle)


def _workers(count: int) -> dict[str, Any]:
    return {"collate_fn": list, "num_workers": count, "multiprocessing_context": "fork" if count else None}


@contextlib.contextmanager
def _watched(folder: Path) -> Iterator[list[int]]:
    """The folder's size, ten times a second."""
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(folder_bytes(folder))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def featcache(
    folder: Path, workers: int, samples: int | None = None, window: int | None = None, **options: Any
) -> Epoch:
    def open_batches() -> Iterable[list[int]]:
        dataset = fc.open(URL, transform=checksum, cache_dir=folder, **options)
        sampler = Sampler(dataset, window=window, num_samples=samples)
        return loader(dataset, BATCH, sampler=sampler, **_workers(workers))

    if window is None:
        return _timed(open_batches)
    with _watched(folder) as sizes:
        epoch = _timed(open_batches)
    return epoch._replace(most_bytes=max(sizes))


def _record_checksum(record: Any) -> int:
    return checksum(records.decode(bytes(record)))  # it gives a view of a chunk that it later unmaps


def litdata(folder: Path, workers: int, ahead: int) -> Epoch:
    import boto3  # noqa: F401
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for an endpoint without TLS

    def open_batches() -> Iterable[list[int]]:
        dataset = litdata.StreamingDataset(
            "s3://bucket/litdata",
            str(folder),
            shuffle=True,
            max_cache_size="100GB",
            max_pre_download=ahead,
            transform=_record_checksum,
            # With the endpoint among its options, it never asks a cloud's metadata service for credentials.
            storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
        )
        return DataLoader(dataset, BATCH, **_workers(workers))

    return _timed(open_batches)


def write_litdata(workload: Workload, folder: Path) -> None:
    from benchmarks.peers.adapters import LitData

    os.dup2(2, 1)  # it prints
    LitData(workload, folder).build()


def bare_download(folder: Path, sizes: dict[str, int]) -> Epoch:
    """The shards' files onto the disk, with s3fs and nothing else."""
    ranges = ((number, start) for number, size in enumerate(sizes.values()) for start in range(0, size, RANGE))
    paths = list(sizes)

    async def lane(filesystem: Any, files: list[Any]) -> None:
        for number, start in ranges:
            end = min(start + RANGE, sizes[paths[number]])
            data = await filesystem._cat_file(paths[number], start=start, end=end)
            if await asyncio.to_thread(os.pwrite, files[number].fileno(), data, start) != end - start:
                raise AssertionError("s3fs gave a short reply")

    async def download() -> None:
        config = {"max_pool_connections": RANGES_AT_ONCE}
        filesystem = s3fs.S3FileSystem(asynchronous=True, skip_instance_cache=True, config_kwargs=config)
        session = await filesystem.set_session()
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context((folder / str(number)).open("wb")) for number in range(len(paths))]
            await asyncio.gather(*(lane(filesystem, files) for _ in range(RANGES_AT_ONCE)))
        await session.close()

    folder.mkdir()
    start = time.perf_counter()
    asyncio.run(download())
    return Epoch(0.0, time.perf_counter() - start, [])


def first_batch(folder: Path, workers: int) -> float:
    """Seconds until a whole epoch's loader gives its first."""
    start = time.perf_counter()
    dataset = fc.open(URL, transform=checksum, cache_dir=folder)
    batches = iter(loader(dataset, BATCH, shuffle=True, **_workers(workers)))
    next(batches)
    return time.perf_counter() - start


def _connect() -> Any:
    return s3fs.S3FileSystem(skip_instance_cache=True, config_kwargs={"max_pool_connections": BATCH})


def _bare_batch(filesystem: Any, sizes: dict[str, int], shards: list[str], seed: int) -> None:
    """The requests for these shards' indexes, and then for a batch's chunks."""
    draw = random.Random(seed)
    paths = draw.choices(list(sizes), k=BATCH)
    starts, ends = [draw.randrange(sizes[path] - CHUNK) for path in paths], [sizes[path] for path in shards]
    replies = filesystem.cat_ranges(shards, [end - INDEX for end in ends], ends, batch_size=BATCH)
    replies += filesystem.cat_ranges(paths, starts, [first + CHUNK for first in starts], batch_size=BATCH)
    if not all(isinstance(reply, bytes) and reply for reply in replies):
        raise AssertionError("a request failed")


def bare_first_batch(sizes: dict[str, int], workers: int) -> float:
    """s3fs alone making a first batch's requests. Each forked worker connects, and fetches a share of the indexes."""
    start = time.perf_counter()
    filesystem = _connect()
    filesystem.cat_file(f"{URL}/manifest.parquet", start=-(1 << 18))
    shards = list(set(random.Random(0).choices(list(sizes), k=BATCH * max(1, workers))))
    if not workers:
        _bare_batch(filesystem, sizes, shards, 0)
        return time.perf_counter() - start

    def work(number: int) -> None:
        fsspec.asyn.reset_lock()
        _bare_batch(_connect(), sizes, shards[number::workers], number)
        os._exit(0)  # and closes nothing

    processes = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(workers)]
    for process in processes:
        process.start()
    processes[0].join()
    took = time.perf_counter() - start
    for process in processes:
        process.join()
        if process.exitcode:
            raise AssertionError("a worker failed")
    return took
