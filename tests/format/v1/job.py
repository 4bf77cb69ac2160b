"""The job that made `cache`, a cache of format version 1 that every later release must read and continue.

Change neither. It was made in this folder, with ml_dtypes installed, by:

    featcache build job.py:Pinned --out cache --inputs @first.json --workers 1
    featcache build job.py:Pinned --out cache --workers 1 --codec zstd

where first.json held `[10]`. Then `progress/` and the older manifest were deleted.
"""

from dataclasses import dataclass

import numpy as np

import featcache as fc


@dataclass
class Pinned(fc.Job):
    scale: float = 0.5

    def inputs(self):
        return [10, 20]

    def samples(self, log):
        for n in range(log, log + 3):
            tags = {"city": "Zürich" if log == 10 else "東京", "n": n, "speed": n * self.scale, "odd": n % 2 == 1}
            yield fc.Sample(f"log {log}/{n}", n, {**tags, "note": "last" if n == 22 else None})

    def compute(self, n):
        if n == 11:
            raise fc.Skip("left out on purpose")
        integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
        return {
            "arrays": {name: np.array([0, 1, n]).astype(name) for name in ["bool", *integers, "f2", "f4", "f8"]},
            "shapes": [np.array(n, "i2"), np.zeros((0, 3), "f4"), np.array([[1, 2], [3, n]], ">i4").T],
            "python": (True, -n, n / 4, -(2**70) - n, f"é{n}\udc80", b"\x00\xff", None),
            "scalars": [np.float16(n), np.uint64(n), np.bool_(True)],
            "lists": [[1, n], [0.5], [True, False], [], (), {}, ["a", 1]],
            "odd/name. 名": {7: {"7": n}},
        }

    @fc.feature(version=1)
    def pose(self, n):
        return np.array([n, n * self.scale], "f8")

    @fc.feature
    def raster(self, n):
        return np.full((40, 40), n, "u1")

    @fc.feature(version=1)
    def ramp(self, n):
        return np.arange(n, n + 512, dtype="i4")

    @fc.feature(version=1)
    def count(self, n):
        return n

    @fc.feature(version=1)
    def points(self, n):
        return np.ones((n * 10, 3), "f4")

    @fc.feature(version=1)
    def name(self, n):
        return f"sample {n}"

    @fc.feature(version=1)
    def embedding(self, n):
        import ml_dtypes

        return np.array([n, -1.5], ml_dtypes.bfloat16)

    @fc.feature(version=1)
    def tokens(self, n):
        import ml_dtypes

        return {"states": np.full(n % 3, 0.25, ml_dtypes.bfloat16)}
