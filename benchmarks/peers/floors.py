"""Bare loops that do only what featcache cannot leave out, with checksums on and its default codec.

They show how much of a figure is featcache's own overhead, and whether any Python code could reach a target.
"""

from __future__ import annotations

import json
import multiprocessing
import os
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
Place = tuple[int, int, int]  # a chunk's descriptor, length and offset


class _StoredArray(NamedTuple):
    is_compressed: bool
    is_ragged: bool
    chunks: list[Place]


def _checked(wanted: Iterable[Place]) -> Iterator[bytes]:
    for descriptor, length, offset in wanted:
        chunk = os.pread(descriptor, length, offset)
        if crc32c(chunk) != RESIDUE:
            raise AssertionError("a chunk fails its checksum")
        yield chunk


def _decode_into(into: memoryview, chunks: Iterable[bytes], is_compressed: bool) -> list[int]:
    """Returns where each begins, and where the last ends."""
    from featcache.format.chunks.codec import blosc  # late, since the first release's process imports this file too

    decompress, edges = blosc().decompress, [used := 0]
    for chunk in chunks:
        content = decompress(chunk) if is_compressed else chunk[:-4]
        into[used : used + len(content)] = content
        edges.append(used := used + len(content))
    return edges


def _padded(scratch: np.ndarray, edges: np.ndarray, slab: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each field of the records in `scratch`, and the masks, by featcache's own parser and copies."""
    from featcache.format.chunks import padding, record_batch

    used = 0
    for name, field in record_batch.parse(scratch, edges[:-1], edges[1:], False).fields().items():
        arrays = field.arrays()
        longest, varying = arrays.extents.longest, arrays.extents.varying
        out = np.ndarray((BATCH, *longest), arrays.dtype, slab, used)
        used += -(-out.nbytes // 64) * 64
        padding.pad_into(out, arrays, varying, 0)
        yield name, out
        if varying:
            mask = np.empty((BATCH, longest[varying[0]]), bool)
            padding.mask_into(mask, arrays.extents, varying)
            yield f"{name}_mask", mask


class BareBatches(Featcache):
    """Makes the same batches from featcache's files, in one straight loop: it reads, checks, decompresses, and pads
    with featcache's own copies. It has no Dataset, sampler, options or handling of faults."""

    name = "bare loop over featcache's files"
    random_access = False
    announces = False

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
        from torch import from_numpy

        from featcache.format.chunks.codec import blosc

        scratch, *slabs = (np.empty(4 * BATCH * self.workload.sample_bytes, np.uint8) for _ in range(3))
        order = np.random.default_rng(0).permutation(len(self)).reshape(-1, BATCH).tolist()
        plans = [[[array.chunks[row] for row in rows] for array in self.arrays.values()] for rows in order]
        for plan, later, slab in zip(cycle(plans), cycle(plans[1:] + plans[:1]), cycle(slabs)):
            for descriptor, length, offset in chain.from_iterable(later) if self.announces else ():
                os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
            batch = {}
            for (name, array), wanted in zip(self.arrays.items(), plan):
                if array.is_ragged:
                    edges = _decode_into(memoryview(scratch), _checked(wanted), array.is_compressed)
                    batch.update(_padded(scratch, np.array(edges), slab))
                    continue
                dtype, shape = self.workload.fields[name]
                batch[name] = out = np.ndarray((BATCH, *shape), dtype, slab if array.is_compressed else None)
                if array.is_compressed:
                    for chunk, row in zip(_checked(wanted), out):
                        blosc().decompress(chunk, row)
                else:
                    table = np.frombuffer(b"".join(_checked(wanted)), np.uint8).reshape(BATCH, -1)
                    out.reshape(BATCH, -1).view(np.uint8)[:] = table[:, :-4]
            yield {name: from_numpy(out) for name, out in batch.items()}

    featcache_loader = loader


class BareColdBatches(BareBatches):
    """The same, with `posix_fadvise` for each chunk of the next batch."""

    announces = True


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
