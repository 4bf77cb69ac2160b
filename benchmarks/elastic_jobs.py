"""Jobs that sleep, so that many nodes fit one machine. The environment says which node this is, and how slow."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

import featcache as fc

SECONDS = 0.1  # for each sample, on a node that is not slow


def sample(number: int) -> dict[str, int]:
    time.sleep(SECONDS * float(os.environ["SLOWNESS"]))
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(f"{number}\n")
    return {"number": number, "node": int(os.environ["NUMBER"])}


def generator(span: list[int]) -> Iterator[dict[str, int]]:
    for number in range(*span):
        yield sample(number)


class Listed(fc.Job):
    def samples(self, span: list[int]) -> Iterator[int]:
        yield from range(*span)

    def compute(self, number: int) -> dict[str, int]:
        return sample(number)
