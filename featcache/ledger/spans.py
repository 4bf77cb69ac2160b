"""Sets of integers as sorted, disjoint ranges, so that their cost follows the ranges and not the samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
_END = 1 << 62


def joined(parts: Sequence[ArrayLike]) -> Ints:
    """`np.concatenate` for a list that may be empty."""
    return np.concatenate([np.zeros(0, np.int64), *parts])


def offsets(lengths: Ints | Sequence[int]) -> Ints:
    """Where each of some lengths starts when they lie end to end, and then their sum."""
    return joined([[0], np.cumsum(lengths, dtype=np.int64)])


def mask_of(places: Ints, length: int) -> Mask:
    mask = np.zeros(length, bool)
    mask[places] = True
    return mask


def unrolled(starts: Ints, lengths: Ints) -> Ints:
    """The integers of some ranges, one after another."""
    bounds = offsets(lengths)
    return np.arange(bounds[-1], dtype=np.int64) + np.repeat(starts - bounds[:-1], lengths)


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, without its import of `numpy.ma`, which takes longer than a short build's whole ledger."""
    in_order = np.sort(values)
    return np.concatenate([in_order[:1], in_order[1:][in_order[1:] != in_order[:-1]]])


def among(values: NDArray[Any], others: ArrayLike) -> Mask:
    """As `np.isin`, without its call of `np.unique`."""
    in_order = np.sort(others)
    if not (len(in_order) and len(values)):
        return np.zeros(len(values), bool)
    is_there: Mask = in_order[np.searchsorted(in_order[:-1], values)] == values
    return is_there


def groups_of(numbers: NDArray[Any]) -> Iterator[tuple[int, Ints]]:
    """Each different number, with the places that have it."""
    order = np.argsort(numbers, kind="stable")
    values, bounds = np.unique(numbers[order], return_index=True)
    return zip(values.tolist(), np.split(order, bounds[1:]))


class Spans(NamedTuple):
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, starts: Ints, ends: Ints) -> Spans:
        """The union of any ranges."""
        if (starts < ends).all() and (starts[1:] > ends[:-1]).all():  # as most often; to sort takes many copies
            return cls(np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(ends, np.int64))
        order = np.flatnonzero(starts < ends)
        order = order[np.argsort(starts[order], kind="stable")]
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        gaps = np.flatnonzero(starts[1:] > reach[:-1])
        return cls(joined([starts[:1], starts[gaps + 1]]), joined([reach[gaps], reach[-1:]]))

    @classmethod
    def between(cls, start: int, end: int) -> Spans:
        return cls.of(np.array([start], np.int64), np.array([end], np.int64))

    @classmethod
    def union(cls, parts: Iterable[Spans]) -> Spans:
        parts = list(parts)
        return cls.of(joined([part.starts for part in parts]), joined([part.ends for part in parts]))

    @property
    def length(self) -> int:
        """How many integers it has."""
        return int((self.ends - self.starts).sum())

    def clip(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
        """The parts of some ranges that lie in this set: which range each is from, its start and its end."""
        first = self.ends.searchsorted(starts, "right")
        counts = np.where(starts < ends, self.starts.searchsorted(ends, "left") - first, 0)
        source, own = np.repeat(np.arange(len(starts)), counts), unrolled(first, counts)
        return source, np.maximum(starts[source], self.starts[own]), np.minimum(ends[source], self.ends[own])

    def covers(self, starts: Ints, ends: Ints) -> bool:
        """Whether `clip` would give these ranges back as they are."""
        own = self.starts.searchsorted(starts, "right") - 1
        return bool((own >= 0).all() and (ends <= self.ends[own]).all() and (starts < ends).all())

    def __and__(self, other: Spans) -> Spans:
        return self if other.covers(*self) else Spans(*other.clip(*self)[1:])

    def __or__(self, other: Spans) -> Spans:
        if not len(other.starts):
            return self
        return Spans.of(joined([self.starts, other.starts]), joined([self.ends, other.ends]))

    def __invert__(self) -> Spans:
        return Spans(joined([[-1], self.ends]), joined([self.starts, [_END]]))

    def holds(self, points: Ints) -> NDArray[np.bool_]:
        return np.greater(self.starts.searchsorted(points, "right"), self.ends.searchsorted(points, "right"))

    def below(self, points: Ints) -> Ints:
        """How many of the set's integers are less than each point."""
        whole = self.ends.searchsorted(points, "right")
        part = np.maximum(0, points - joined([self.starts, [_END]])[whole])
        counts: Ints = offsets(self.ends - self.starts)[whole] + part
        return counts

    def counts_between(self, bounds: Ints) -> Ints:
        """How many of the set's integers lie from each bound to the next. With a ledger's line: in each input."""
        return np.diff(self.below(bounds))

    def points_at(self, ranks: Ints) -> Ints:
        """The reverse of `below`: the set's integers that have so many of the others before them."""
        before = offsets(self.ends - self.starts)
        own = before.searchsorted(ranks, "right") - 1
        points: Ints = self.starts[own] + ranks - before[own]
        return points

    def point_at(self, rank: int) -> int:
        return int(self.points_at(np.array([rank], np.int64))[0])

    def longest(self) -> Spans:
        last = np.argsort(self.ends - self.starts)[-1:]
        return Spans(self.starts[last], self.ends[last])

    def touching(self, others: Spans) -> Spans:
        """Those of the ranges, each whole, that have a point of the others."""
        has_some = others.below(self.ends) > others.below(self.starts)
        return Spans(self.starts[has_some], self.ends[has_some])

    def bridged(self, barriers: Spans) -> Spans:
        """With each gap closed that has no point of the barriers."""
        starts: Ints = self.ends[:-1]
        ends: Ints = self.starts[1:]
        is_clear = barriers.below(ends) == barriers.below(starts)
        return self | Spans(starts[is_clear], ends[is_clear])

    def bounds(self, start: int, end: int) -> list[int]:
        """Start, end, start, end... of the ranges that lie between two points, counted from the first."""
        first, last = self.starts.searchsorted((start, end))
        ranges = zip(self.starts[first:last].tolist(), self.ends[first:last].tolist())
        return [bound - start for pair in ranges for bound in pair]


NO_SPANS = Spans(joined([]), joined([]))
