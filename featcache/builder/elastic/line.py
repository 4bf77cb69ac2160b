"""A plan's work as one line, on which every input is WHOLE long. It follows from the plan alone, so nodes agree."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from featcache.ledger.spans import Mask, Spans
from featcache.pool.tally import Unit
from featcache.worker.protocol import WHOLE


def of_inputs(inputs: Mask) -> Spans:
    edges = np.flatnonzero(np.diff(inputs, prepend=False, append=False)).astype(np.int64) * WHOLE
    return Spans(edges[::2].copy(), edges[1::2].copy())


def of_units(units: Sequence[Unit]) -> Spans:
    rows = [(unit, 0, WHOLE) if isinstance(unit, int) else (unit.place, *unit.part) for unit in units]
    places, starts, ends = np.array(rows, np.int64).reshape(-1, 3).T
    return Spans.of(places * WHOLE + starts, places * WHOLE + ends)


def floor(point: int) -> int:
    """The start of the input that the point lies in."""
    return point // WHOLE * WHOLE
