"""A job of made-up logs, and a plain-Python model of the cache that it builds."""

from dataclasses import dataclass

import numpy as np

import featcache as fc

KINDS = ["turn", "stop", "merge", None]


def tags_of(log, step):
    return {"log": f"log{log}", "kind": KINDS[(log + step) % 4], "speed": (log * 7 + step) % 11 / 2, "step": step}


def model(logs, steps=10):
    """A row of `tags` for each sample."""
    return [{"key": f"{log}-{n}", "input": str(log), **tags_of(log, n)} for log in logs for n in range(steps)]


@dataclass
class Logs(fc.Job):
    steps: int = 10

    def samples(self, log):
        for step in range(self.steps):
            yield fc.Sample(f"{log}-{step}", (log, step), tags_of(log, step))

    def compute(self, place):
        log, step = place
        return {"name": f"{log}-{step}", "pose": np.array(place, "f2"), "points": np.full((step % 3, 2), log)}


def names(samples):
    return [sample["name"] for sample in samples]
