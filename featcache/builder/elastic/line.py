"""A plan's work as one line, on which every input is WHOLE long. It follows from the plan alone, so nodes agree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from featcache.ledger.spans import Ints, Mask, Spans, joined, offsets
from featcache.pool.tally import Unit
from featcache.worker.protocol import WHOLE


def stretch(start: int, end: int) -> Spans:
    return Spans.of(np.array([start], np.int64), np.array([end], np.int64))


def union(parts: Iterable[Spans]) -> Spans:
    parts = list(parts)
    return Spans.of(joined([part.starts for part in parts]), joined([part.ends for part in parts]))


def length(spans: Spans) -> int:
    return int((spans.ends - spans.starts).sum())


def longest(spans: Spans) -> Spans:
    last = np.argsort(spans.ends - spans.starts)[-1:]
    return Spans(spans.starts[last], spans.ends[last])


def of_inputs(inputs: Mask) -> Spans:
    edges = np.flatnonzero(np.diff(inputs, prepend=False, append=False)).astype(np.int64) * WHOLE
    return Spans(edges[::2].copy(), edges[1::2].copy())


def of_units(units: Sequence[Unit]) -> Spans:
    rows = [(unit, 0, WHOLE) if isinstance(unit, int) else (unit.place, *unit.part) for unit in units]
    places, starts, ends = np.array(rows, np.int64).reshape(-1, 3).T
    return Spans.of(places * WHOLE + starts, places * WHOLE + ends)


def point_at(spans: Spans, offset: int) -> int:
    """The point that has `offset` of the spans' points before it."""
    bounds = offsets(spans.ends - spans.starts)
    number = int(bounds.searchsorted(offset, "right")) - 1
    return int(spans.starts[number] + offset - bounds[number])


def floor(point: int) -> int:
    """The start of the input that the point lies in."""
    return point // WHOLE * WHOLE


def touching(spans: Spans, others: Spans) -> Spans:
    """Those of the spans, each whole, that have a point of the others."""
    has_some = others.below(spans.ends) > others.below(spans.starts)
    return Spans(spans.starts[has_some], spans.ends[has_some])


def bridged(spans: Spans, barriers: Spans) -> Spans:
    """With each gap closed that has no point of the barriers."""
    starts: Ints = spans.ends[:-1]
    ends: Ints = spans.starts[1:]
    is_clear = barriers.below(ends) == barriers.below(starts)
    return spans | Spans(starts[is_clear], ends[is_clear])
