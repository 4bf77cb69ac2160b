"""Jobs and programs for `benchmarks.versus`. They compute next to nothing, and use only what every release has."""

from __future__ import annotations

import dataclasses
import random
import sys

import numpy as np

import featcache as fc

PER_INPUT = 1000
_SMALL = np.arange(8, dtype=np.float32)
_LARGE = np.random.default_rng(0).random((8, 1500), np.float32)
_TOKENS = list(range(1000, 1200))


def single(number):
    return {"x": _SMALL, "y": number}


class Numbered(fc.Job):
    def samples(self, number):
        return range(PER_INPUT)

    def compute(self, data):
        return {"x": _SMALL, "y": data}


class Keyed(Numbered):
    def samples(self, number):
        for place in range(PER_INPUT):
            yield fc.Sample(key=f"{number}-{place}", tags={"odd": place % 2}, data=place)


class Large(Numbered):
    def compute(self, data):
        return {f"x{place}": row for place, row in enumerate(_LARGE)}


@dataclasses.dataclass
class Tokens(Numbered):
    batch_size: int = 256

    def compute_batch(self, items):
        return [{"ids": _TOKENS[: 20 + item % 80], "mask": [1] * (20 + item % 80)} for item in items]


def build(job: str, out: str, inputs: str) -> None:
    fc.build(f"{__file__}:{job}", out, inputs=range(int(inputs)), workers=1)


def read(cache: str, count: str) -> None:
    dataset = fc.open(cache)
    for index in random.Random(0).choices(range(len(dataset)), k=int(count)):
        dataset[index]


def load(cache: str, epochs: str) -> None:
    from featcache.torch import loader

    batches = loader(fc.open(cache), 64, shuffle=True, num_workers=0)
    for _ in range(int(epochs)):
        for _ in batches:
            pass


if __name__ == "__main__":
    {"build": build, "read": read, "load": load}[sys.argv[1]](*sys.argv[2:])
