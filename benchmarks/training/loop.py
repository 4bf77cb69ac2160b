"""One epoch of a training loop whose step is a sleep, as if a GPU did it. `waiting` runs each in a new process."""

from __future__ import annotations

import os
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.adapters import Adapter
from benchmarks.peers.workloads import digest

STEP = 0.02  # seconds
FIELD = "ego_past"  # Its first value tells the vector samples apart.


class Epoch(NamedTuple):
    """In seconds."""

    first: float  # from before the dataset is opened to the first batch
    waited: float  # for all batches, the first included
    stepped: float

    @property
    def share(self) -> float:
        return self.waited / (self.waited + self.stepped)


def train(adapter: Adapter, launched: float, workers: int, url: str | None, local: Path) -> Epoch:
    """From `url`, or else from the adapter's folder. All that a library keeps goes into the empty folder `local`."""
    from benchmarks.peers.batches import unpad

    tempfile.tempdir = os.environ["TMPDIR"] = str(local)
    adapter.load()
    for module in ("featcache.torch", "s3fs") if adapter.module == "featcache" else ("boto3",):
        import_module(module)
    start = time.perf_counter()
    if url:
        loader = adapter.bucket_loader(url, local / "copies", workers)
    else:
        adapter.open()
        loader = adapter.loader(workers, endless=False)
    marks, arrivals, stepped = [], [], 0.0
    for batch in loader:
        arrivals.append(time.perf_counter())
        marks += batch[FIELD][:, 0, 0].tolist()
        time.sleep(STEP)
        end = time.perf_counter()
        stepped += end - arrivals[-1]

    workload = adapter.workload
    if sorted(marks) != sorted(float(sample[FIELD][0, 0]) for sample in workload.samples()):
        raise AssertionError(f"{adapter.name} did not give every sample once")
    if not {digest(sample) for sample in unpad(workload, batch)} <= set(workload.digests()):
        raise AssertionError(f"{adapter.name} gave a wrong batch")
    return Epoch(arrivals[0] - start, end - start - stepped, stepped)
