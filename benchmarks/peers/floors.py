"""Bare loops that do only what featcache cannot leave out, with checksums on and its default codec.

They show how much of a figure is featcache's own overhead, and whether any Python code could reach a target.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from benchmarks.peers.adapters import BATCH, Adapter, Featcache
from benchmarks.peers.workloads import Sample

RESIDUE = crc32c(crc32c(b"").to_bytes(4, "little"))  # of any bytes that are followed by their own checksum
Reading = Callable[[int], Iterable[Sample]]  # an input's samples, by its number


class _StoredArray(NamedTuple):
    is_compressed: bool
    is_padded: bool
    chunks: list[tuple[int, int, int]]  # each one's descriptor, length and offset


def _read_chunks(wanted: list[tuple[int, int, int]], is_compressed: bool, into: memoryview) -> list[int]:
    """Returns where each begins, and where the last ends."""
    from featcache.format.chunks.codec import blosc  # late, since the first release's process imports this file too

    decompress, edges = blosc().decompress, [used := 0]
    for descriptor, length, offset in wanted:
        chunk = os.pread(descriptor, length, offset)
        if crc32c(chunk) != RESIDUE:
            raise AssertionError("a chunk fails its checksum")
        if is_compressed:
            length = int.from_bytes(chunk[4:8], "little")
            decompress(chunk, into[used : used + length])
        else:
            into[used : used + length] = chunk
        edges.append(used := used + length)
    return edges


def _copies(scratch: np.ndarray, edges: list[int], slab: np.ndarray) -> Iterator[Callable[[], None]]:
    """For each field of the records in `scratch`, featcache's own copy into a padded array."""
    from featcache.format.chunks.padding import pad_into
    from featcache.format.chunks.record_batch import parse

    used = 0
    for field in parse(scratch, np.array(edges[:-1]), np.array(edges[1:]), False).fields().values():
        arrays = field.arrays()
        out = np.ndarray((BATCH, *arrays.extents.longest), arrays.dtype, slab, used)
        used += -(-out.nbytes // 64) * 64
        yield partial(pad_into, out, arrays, arrays.extents.varying, 0)


class BareBatches(Featcache):
    """Reads, checks and decompresses featcache's chunks into one buffer. It then copies each ragged field to its
    padded place, which is worked out in advance. It has no sampler, parses nothing, and makes no mask or tensor."""

    name = "bare loop over featcache's files"
    random_access = False

    def open(self) -> None:
        super().open()
        self.arrays: dict[str, _StoredArray] = {}
        self.files = []
        for path in sorted(self.folder.glob("shards/*/*/c.*")):
            about = json.loads(path.with_name("zarr.json").read_text())
            empty = _StoredArray("blosc" in json.dumps(about["codecs"]), about["data_type"] == "bytes", [])
            self.files.append(file := path.open("rb", buffering=0))
            size = 16 * about["shape"][0]
            index = np.frombuffer(os.pread(file.fileno(), size, path.stat().st_size - size - 4), "<i8").reshape(-1, 2)
            chunks = self.arrays.setdefault(path.parent.name, empty).chunks
            chunks += [(file.fileno(), length, offset) for offset, length in index.tolist()]

    def loader(self, workers: int, endless: bool) -> Iterator[dict[str, Any]]:
        scratch, *slabs = (np.empty(4 * BATCH * self.workload.sample_bytes, np.uint8) for _ in range(3))
        draw, plans = random.Random(0), []
        for number in range(len(self) // BATCH):
            for array in self.arrays.values():
                read = partial(_read_chunks, draw.sample(array.chunks, BATCH), array.is_compressed, memoryview(scratch))
                plans.append([read, *(_copies(scratch, read(), slabs[number % 2]) if array.is_padded else ())])
        for steps in cycle(zip(*[iter(plans)] * len(self.arrays))):
            for step in chain.from_iterable(steps):
                step()
            yield dict.fromkeys(self.workload.fields, range(BATCH))

    featcache_loader = loader


def _chunks(samples: Iterable[Sample], is_fixed: bool) -> Iterator[bytes]:
    """As in featcache, a chunk for each field where all shapes are fixed, and else one for the sample."""
    if not is_fixed:
        return map(b"".join, map(dict.values, samples))
    values = chain.from_iterable(map(dict.values, samples))
    return (value.to_bytes(8, "little") if type(value) is int else value.tobytes() for value in values)


def _begin_writing(folder: Path, read: Reading, is_fixed: bool) -> None:
    """In each worker. The codec and its level are those that featcache chooses."""
    from featcache.format.chunks.codec import choose, choose_level

    global _compress, _file, _is_fixed, _read
    trials = list(_chunks(islice(read(0), 8), is_fixed))
    codec = choose("lz4", trials, 4)
    _compress = bytes if codec.name == "none" else partial(codec.compress, level=choose_level(codec, trials))
    _file, _is_fixed, _read = (folder / str(os.getpid())).open("wb", buffering=1 << 18), is_fixed, read


def _write_input(number: int) -> int:
    from featcache.format.tags import hash_keys

    samples = list(_read(number))
    for chunk in map(_compress, _chunks(samples, _is_fixed)):
        _file.write(chunk)
        _file.write(crc32c(chunk).to_bytes(4, "little"))
    _file.write(hash_keys([f"{number}/{place}" for place in range(len(samples))]))
    _file.flush()
    return len(samples)


def build_barely(folder: Path, read: Reading, inputs: int, is_fixed: bool = False) -> int:
    """Returns the number of samples. The files are synced to the disk."""
    folder.mkdir()
    with multiprocessing.get_context("fork").Pool(2, _begin_writing, (folder, read, is_fixed)) as workers:
        written = workers.imap_unordered(_write_input, range(inputs), max(1, inputs // 200))
        count = sum(written)
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return count


class BareBuild(Adapter):
    """A `multiprocessing.Pool` that writes chunks and keys' hashes, but no names, shapes, index or manifest."""

    name = "a bare pool that compresses, checksums and writes"
    module = "numcodecs"

    def build(self) -> None:
        workload = self.workload
        if build_barely(self.folder, workload.read, workload.inputs, workload.fixed) != len(workload):
            raise AssertionError("the pool lost samples")
