"""Operations on lidar points: (N, C) float32, of which the first three columns are x, y and z in metres."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from featcache.recipes.common.geometry import Array

FEW_BOXES = 8  # beyond these, one pass that drops the points far from all boxes pays for itself


def points_in_boxes(points: Array, boxes: Array, margin: float) -> list[Array]:
    """For each box (x, y, z, length, width, height, heading), the rows of the points in it, in order.

    `margin` widens a box on its four upright sides, as in OpenPCDet. A point on the top or the bottom is inside.
    """
    if not len(boxes):
        return []
    shapes = []
    for x, y, z, length, width, height, heading in boxes.tolist():
        cos, sin = math.cos(heading), math.sin(heading)
        half_length, half_width = length / 2 + margin, width / 2 + margin
        # The extra centimetre covers the rounding of these bounds to float32.
        reach_x = abs(cos) * half_length + abs(sin) * half_width + 0.01
        reach_y = abs(sin) * half_length + abs(cos) * half_width + 0.01
        bounds = x - reach_x, x + reach_x, y - reach_y, y + reach_y
        shapes.append((bounds, (x, y, z), cos, sin, half_length, half_width, height / 2))
    near = _near(points, np.array([shape[0] for shape in shapes])) if len(boxes) > FEW_BOXES else None
    points = points if near is None else points.take(near, axis=0)
    all_x, all_y, inside = np.ascontiguousarray(points[:, 0]), points[:, 1], []
    for (low_x, high_x, low_y, high_y), centre, cos, sin, half_length, half_width, half_height in shapes:
        rows = ((all_x > low_x) & (all_x < high_x)).nonzero()[0]  # which rules out most of the scan
        some_y = all_y[rows]
        rows = rows[(some_y > low_y) & (some_y < high_y)]
        dx, dy, dz = points.take(rows, axis=0).T[:3] - np.array(centre)[:, None]
        within = (abs(cos * dx + sin * dy) < half_length) & (abs(cos * dy - sin * dx) < half_width)
        rows = rows[within & (abs(dz) <= half_height)]
        inside.append(rows if near is None else near[rows])
    return inside


def _near(points: Array, bounds: Array) -> Array:
    """The rows of the points that may lie in one of `bounds` (low x, high x, low y, high y), by a grid of metres.

    The grid wraps round every 256 m, so that it needs no limits: a far point may be kept, and a near one is never lost.
    """
    covered = np.zeros((256, 256), bool)
    for low_x, high_x, low_y, high_y in bounds.clip(-1e9, 1e9).astype(int).tolist():
        along_x, along_y = np.array(range(low_x, high_x + 1)[:256]), np.array(range(low_y, high_y + 1)[:256])
        covered[along_x[:, None] & 255, along_y & 255] = True
    with np.errstate(invalid="ignore"):  # NaN lands in some cell, and fails the exact test
        cell_x, cell_y = (points[:, axis].astype(np.int32) & 255 for axis in (0, 1))
    rows: Array = covered.take(cell_x << 8 | cell_y).nonzero()[0]
    return rows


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
