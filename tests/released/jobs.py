"""The jobs that release 1 built the stored caches with. Their code is part of the fixture: do not change it."""

from dataclasses import dataclass

import numpy as np

import featcache as fc

WIDTH = 3


def points_of(number, scale):
    return np.full((number % 5, WIDTH), number * scale, "f4")


def tens(first, scale: float = 1.0):
    for number in range(first, first + 10):
        kind = "rare" if number % 10 == 0 else "some" if number % 4 == 1 else "common"
        tags = {"kind": kind, "seconds": 1 + number * 7 % 11}
        yield fc.Sample(f"n{number}", {"id": number, "points": points_of(number, scale)}, tags)


@dataclass
class Parts(fc.Job):
    offset: int = 0
    unit: str = "m"

    def samples(self, first):
        for number in range(first, first + 3):
            yield fc.Sample(f"n{number}", number, {"odd": number % 2 == 1})

    def compute(self, number):
        return {"id": number}

    @fc.feature(settings=["offset"])
    def shifted(self, number):
        return np.array([number, number + self.offset], "i8")

    @fc.feature(version=2)
    def label(self, number):
        return f"{number} {self.unit}"
