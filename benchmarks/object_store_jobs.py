"""The jobs of `object_store`. Workers import this file, so it stays light."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np

from benchmarks.peers.workloads import Sample, Workload, vector

COST = 0.01  # seconds of CPU time for each sample of the build


def costly(number: int) -> Iterator[Sample]:
    for index in range(number * 50, (number + 1) * 50):
        end = time.thread_time() + COST
        sample = vector(np.random.default_rng(index))
        while time.thread_time() < end:
            pass
        yield sample


def stored(workload: Workload, number: int) -> Iterator[Sample]:
    yield from workload.read(number)
