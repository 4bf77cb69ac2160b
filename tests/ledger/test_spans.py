"""Spans against Python's sets."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from featcache.ledger.spans import Spans, among, distinct

POINTS = np.arange(32)
ranges = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


def columns(pairs):
    return np.array(pairs, np.int64).reshape(-1, 2).T


def both(pairs):
    return Spans.of(*columns(pairs)), {point for start, end in pairs for point in range(start, end)}


def members(spans):
    return set(POINTS[spans.holds(POINTS)].tolist())


@given(ranges, ranges)
def test_union_intersection_and_difference(some, others):
    (a, set_a), (b, set_b) = both(some), both(others)
    assert (members(a), members(a | b)) == (set_a, set_a | set_b)
    assert (members(a & b), members(a & ~b)) == (set_a & set_b, set_a - set_b)


@given(ranges)
def test_ranges_are_as_few_as_can_be_and_count_what_is_below(pairs):
    spans, points = both(pairs)
    edges = [point for point in range(32) if (point in points) != (point - 1 in points)]
    assert spans.bounds(0, 32) == edges
    assert spans.below(POINTS).tolist() == [sum(point < limit for point in points) for limit in POINTS]


@given(ranges, ranges)
def test_clipping_keeps_each_part_with_its_range(pairs, cut):
    spans, points = both(pairs)
    parts = [(source, point) for source, start, end in zip(*spans.clip(*columns(cut))) for point in range(start, end)]
    assert parts == [(n, point) for n, (start, end) in enumerate(cut) for point in range(start, end) if point in points]


@given(ranges)
def test_points_by_their_ranks(pairs):
    spans, points = both(pairs)
    assert spans.points_at(np.arange(spans.length)).tolist() == sorted(points)


@given(st.lists(st.integers(0, 12)), st.lists(st.integers(0, 120)), st.sampled_from([np.int64, "S", "U"]))
def test_distinct_and_among(some, others, dtype):
    values, wanted = np.array(some, np.int64).astype(dtype), np.array(others, np.int64).astype(dtype).tolist()
    assert distinct(values).tolist() == sorted(set(values.tolist()))
    assert among(values, wanted).tolist() == [number in others for number in some]
