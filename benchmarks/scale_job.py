"""The job of the scale benchmark. A sample holds its own number, so that every read can be checked."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import featcache as fc

PER_LOG = 5000
SAMPLE_BYTES = 80  # in a shard, with its checksums and index entries
TYPES = [f"type{number}" for number in range(70)]


def key(number: int) -> str:
    """Sixteen random-looking hex digits, like a nuPlan token."""
    return f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}"


def kind(number: int) -> str:
    """Neighbours differ, so that a filter leaves no long runs of rows."""
    return TYPES[number * 2654435761 % 2**32 % len(TYPES)]


def samples(log: int | str) -> Iterator[fc.Sample]:
    numbers = range(int(log) * PER_LOG, (int(log) + 1) * PER_LOG)
    for number, x in zip(numbers, np.random.default_rng(int(log)).random((PER_LOG, 8), np.float32)):
        yield fc.Sample(key=key(number), data={"number": number, "x": x}, tags={"type": kind(number)})
