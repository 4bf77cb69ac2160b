"""The samples that every library stores, kept as pickled blocks so that all builds start from the same cheap input."""

from __future__ import annotations

import hashlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

Sample = dict[str, Any]

# The samples of each workload at full size, and how many of them make one input of a build.
SIZES = {"tiny": (32_768, 512), "vector": (4_096, 64), "raster": (1_024, 8), "nuplan": (4_096, 32)}

# The vector workload's fields: the range of the first axis, and the other axes.
TRACKS = {
    "agents_past": ((8, 40), (21, 8)),
    "agents_future": ((8, 40), (40, 3)),
    "lanes": ((40, 120), (20, 2)),
    "boundaries": ((20, 60), (20, 2)),
    "crossings": ((1, 12), (20, 2)),
    "route": ((4, 24), (20, 2)),
    "ego_past": ((15, 22), (8,)),
    "ego_future": ((60, 81), (3,)),
}


def tiny(random: np.random.Generator) -> Sample:
    return {"x": random.standard_normal(32, np.float32), "label": int(random.integers(1000))}


def vector(random: np.random.Generator) -> Sample:
    """Eight ragged float32 fields, 50 KB in all: random walks, of which half end early and go on as zeros."""
    sample = {}
    for name, (counts, shape) in TRACKS.items():
        steps = random.standard_normal((random.integers(*counts), *shape), np.float32)
        sample[name] = walks = steps.cumsum(axis=len(shape) - 1)
        if len(shape) == 2:
            ends = random.integers(1, 2 * shape[0], len(walks))
            walks[np.arange(shape[0]) >= ends[:, None]] = 0
    return sample


def raster(random: np.random.Generator) -> Sample:
    """float32[4, 224, 224]: twenty small boxes in each layer, on zeros."""
    layers = np.zeros((4, 224, 224), np.float32)
    for layer in layers:
        for top, left, height, width in random.integers((0, 0, 3, 3), (210, 210, 20, 20), (20, 4)):
            layer[top : top + height, left : left + width] = random.random()
    return {"raster": layers}


def nuplan(folder: Path, count: int) -> Iterator[Sample]:
    """What the `nuplan` recipe makes of generated logs, as flat dicts of arrays, which every peer can store."""
    import featcache as fc
    from benchmarks.report import ROOT

    logs, cache = folder / "logs", folder / "recipe"
    command = [sys.executable, ROOT / "jobs/make_nuplan_logs.py", logs, "--agents", "100"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    fc.build("nuplan", cache, inputs=str(logs))
    return (dict(_leaves(sample)) for sample in islice(cycle(fc.open(cache)), count))


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(part, f"{name}_{key}".lstrip("_"))
    else:
        yield name, value[0] if isinstance(value, list) else value  # the devkit's batch of one


def digest(sample: Sample) -> bytes:
    """Of a sample's names, dtypes, shapes and values. A Python int counts as an int64."""
    state = hashlib.sha1()
    for name in sorted(sample):
        array = np.asarray(sample[name])
        state.update(f"{name} {array.dtype} {array.shape}".encode())
        state.update(array.tobytes())
    return state.digest()


@dataclass(frozen=True)
class Workload:
    """`inputs` blocks of `block` samples. Inputs beyond the `stored` blocks start again from the first."""

    name: str
    folder: str
    block: int
    stored: int
    inputs: int
    # For each field: its dtype, and its shape, with None for an axis that varies.
    fields: dict[str, tuple[str, tuple[int | None, ...]]]
    sample_bytes: int
    # The input that kills its worker ("kill") or raises ("raise") the first time that it is read. Reads are logged.
    fault: tuple[str, int] | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return self.inputs * self.block

    @property
    def gigabytes(self) -> float:
        return len(self) * self.sample_bytes / 1e9

    @cached_property
    def fixed(self) -> bool:
        return all(None not in shape for _, shape in self.fields.values())

    def read(self, number: int) -> list[Sample]:
        """The samples of one input."""
        if self.fault:
            self._misbehave(number, *self.fault)
        with Path(self.folder, f"{number % self.stored}.pickle").open("rb") as file:
            return pickle.load(file)

    def samples(self) -> Iterator[Sample]:
        for number in range(self.inputs):
            yield from self.read(number)

    def digests(self) -> list[bytes]:
        """The digest of each sample, in order."""
        return list(islice(cycle(pickle.loads(Path(self.folder, "digests").read_bytes())), len(self)))

    def repeated(self, samples: int) -> Workload:
        """The same blocks over and over, up to about so many samples."""
        return replace(self, inputs=max(2, samples // self.block))

    def _misbehave(self, number: int, how: str, culprit: int) -> None:
        with Path(self.folder, "reads").open("a") as reads:
            print(number, file=reads)
        struck = Path(self.folder, "struck")
        if number == culprit and not struck.exists():
            struck.touch()
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError(f"input {number} is bad")


def make(name: str, folder: Path, inputs: int, block: int) -> Workload:
    """Write a workload's blocks, and its samples' digests, into a new folder."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    if name == "nuplan":
        samples: Iterable[Sample] = nuplan(folder, inputs * block)
    else:
        one = {"tiny": tiny, "vector": vector, "raster": raster}[name]
        samples = (one(random) for _ in range(inputs * block))
    digests, size = [], 0
    fields: dict[str, tuple[str, tuple[int | None, ...]]] = {}
    for number in range(inputs):
        some = list(islice(samples, block))
        (folder / f"{number}.pickle").write_bytes(pickle.dumps(some, protocol=5))
        for sample in some:
            digests.append(digest(sample))
            for key, value in sample.items():
                array = np.asarray(value)
                size += array.nbytes
                dtype, shape = fields.get(key) or (array.dtype.name, array.shape)
                fields[key] = dtype, tuple(old if old == new else None for old, new in zip(shape, array.shape))
    (folder / "digests").write_bytes(pickle.dumps(digests))
    return Workload(name, str(folder), block, inputs, inputs, fields, size // len(digests))
