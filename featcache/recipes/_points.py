"""Operations on lidar points: (N, C) float32, of which the first three columns are x, y and z in metres."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from featcache.recipes._geometry import Array


def points_in_boxes(points: Array, boxes: Array, margin: float) -> list[Array]:
    """For each box (x, y, z, length, width, height, heading), the rows of the points in it, in order.

    `margin` widens a box on its four upright sides, as in OpenPCDet. A point on the top or the bottom is inside.
    """
    if not len(boxes):
        return []
    all_x, inside = np.ascontiguousarray(points[:, 0]), []
    for x, y, z, length, width, height, heading in boxes.tolist():
        cos, sin, half_length, half_width = (
            math.cos(heading),
            math.sin(heading),
            length / 2 + margin,
            width / 2 + margin,
        )
        # Two comparisons rule out most of the scan. The extra centimetre covers their rounding to float32.
        reach_x = abs(cos) * half_length + abs(sin) * half_width + 0.01
        reach_y = abs(sin) * half_length + abs(cos) * half_width + 0.01
        rows = np.flatnonzero((all_x > x - reach_x) & (all_x < x + reach_x))
        rows = rows[np.abs(points[:, 1][rows] - y) < reach_y]
        dx, dy, dz = (points[rows, :3] - np.array([x, y, z])).T
        within = (np.abs(cos * dx + sin * dy) < half_length) & (np.abs(cos * dy - sin * dx) < half_width)
        inside.append(rows[within & (np.abs(dz) <= height / 2)])
    return inside


def in_range(points: Array, limits: Sequence[float], axes: int = 3) -> Array:
    """Which points have min <= value < max on the first `axes` axes. `limits` is three minima, then three maxima."""
    keep = np.ones(len(points), bool)
    for axis in range(axes):
        keep &= (points[:, axis] >= limits[axis]) & (points[:, axis] < limits[axis + 3])
    return keep


def make_pillars(
    points: Array, limits: Sequence[float], size: float, max_points: int, max_pillars: int
) -> dict[str, Array]:
    """Group points that lie within `limits` by square cells seen from above, as PointPillars does.

    The first `max_pillars` cells that the scan meets are kept, in that order, each with its first `max_points` points.
    """
    low = np.array(limits[:2], np.float32)
    grid = np.ceil(np.round((np.array(limits[3:5]) - limits[:2]) / size, 6)).astype(np.int64)
    # Rounding can lift a point just below the maximum into the cell beyond the grid.
    cells = np.minimum(((points[:, :2] - low) / np.float32(size)).astype(np.int64), grid - 1)
    cell = cells[:, 0] * grid[1] + cells[:, 1]
    order = np.argsort(cell, kind="stable")
    starts = np.flatnonzero(np.diff(cell[order], prepend=-1))
    kept = np.argsort(order[starts])[:max_pillars]
    starts, counts = starts[kept], np.minimum(np.diff(starts, append=len(order))[kept], max_points)
    pillar, slot = np.nonzero(np.arange(max_points) < counts[:, None])
    pillars = np.zeros((len(kept), max_points, points.shape[1]), np.float32)
    pillars[pillar, slot] = points[order[starts[pillar] + slot]]
    return {
        "pillars": pillars,
        "pillar_coords": cells[order[starts]].astype(np.int32),
        "pillar_counts": counts.astype(np.int32),
    }
