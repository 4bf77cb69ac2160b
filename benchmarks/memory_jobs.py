"""The jobs of the memory benchmark. Sample n holds the number n, so that a cache can be checked."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

import featcache as fc


def ballast(megabytes: float) -> np.ndarray:
    """Memory that is really in use: every page is written."""
    return np.ones(int(megabytes * 2**20), np.uint8)


@dataclass
class Numbers(fc.Job):
    count: int = 100
    per_input: int = 1
    hold: float = 0.0  # MB that each worker takes in `setup`
    leak: float = 0.0  # MB that each sample leaves behind
    pause: float = 0.0  # seconds for each sample, so that the workers overlap on any number of cores

    def inputs(self):
        return list(range(self.count // self.per_input))

    def setup(self):
        self.kept = [ballast(self.hold)]

    def samples(self, number):
        for value in range(number * self.per_input, (number + 1) * self.per_input):
            yield fc.Sample(data=value)

    def compute(self, value):
        if self.leak:
            self.kept.append(ballast(self.leak))
        if self.pause:
            time.sleep(self.pause)
        return {"value": value}
