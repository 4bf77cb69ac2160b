"""Holds a function's samples back for a moment, so that they are written in bursts.

Small ones are then written as columns. Larger ones gain too: between two samples, the job pushes the writer's code
out of the processor's caches. Nothing is at stake, since an input that such a function has not finished begins again.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from time import perf_counter

import numpy as np

from featcache.format.encoding.columns import MOST_TOGETHER
from featcache.worker.listing import ListedSample, Listing
from featcache.worker.mode import InputFailed
from featcache.worker.protocol import Slot

_MOST_BYTES = 1 << 19
_MOST_SECONDS = 0.02
_FIRST = 32  # samples of a worker are not held back, since the supervisor learns from them what it needs
_NUMBERS = frozenset({int, float, bool, type(None)})


def bursts(listing: Listing, slot: Slot) -> Iterator[list[ListedSample]]:
    """Each must be written before the next is asked for."""
    held: list[ListedSample] = []
    room = _MOST_BYTES
    due = perf_counter() + _MOST_SECONDS * (slot.computed >= _FIRST)
    samples = listing.samples()
    try:
        for sample in samples:
            held.append(sample)
            if listing.are_made:
                held += islice(samples, MOST_TOGETHER - 1)
            else:
                room = _keep(sample, room) if perf_counter() < due and not slot.order else -1
            if room < 0 or len(held) == MOST_TOGETHER:
                yield held
                held = []
                room = _MOST_BYTES
                due = perf_counter() + _MOST_SECONDS * (slot.computed >= _FIRST)
    except InputFailed:
        if held:
            yield held
        raise
    if held:
        yield held


def _keep(sample: ListedSample, room: int) -> int:
    """Copy its data, which the job may change for its next. Returns the room left, below 0 if it was not copied."""
    if type(sample.data) is not dict:
        return -1
    copy = sample.data.copy()
    for name, value in sample.data.items():
        kind = type(value)
        if kind is np.ndarray:
            room -= value.nbytes
            if room < 0:
                return -1
            copy[name] = value.copy()
        elif kind is str or kind is bytes:
            room -= len(value)
        elif kind not in _NUMBERS and not isinstance(value, np.generic):
            return -1
    sample.data = copy
    return room
