"""The queries on one layer of a map."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from featcache.recipes.nuplan.maps.shapes import Points, Rows, Shapes, rectangle_around


class Layer:
    """Objects that are found by their `shapes`, and whose distances are to their `areas`."""

    def __init__(self, ids: Sequence[int], shapes: Shapes, areas: Shapes | None = None) -> None:
        self.ids = np.array(ids, np.int64)
        self.areas = shapes if areas is None else areas
        self._shapes = shapes
        self._boxes = shapes.boxes()
        self._tree = shapely.STRtree(shapely.box(*self._boxes.T))

    def near(self, point: complex, radius: float) -> Rows:
        """Those that meet the map-aligned square of that half-width, in order."""
        square = _recent_square(point, radius)
        rows: Rows = self._tree.query(square)
        rows.sort()
        meets = np.abs(self._boxes[rows] - (point.real, point.imag) * 2).max(axis=1) < radius  # its box lies inside
        unsure = ~meets
        if unsure.any():
            meets[unsure] = shapely.intersects(square, self._shapes[rows[unsure]])
        return rows.compress(meets)

    def is_near(self, row: int, points: Points, radius: float) -> NDArray[np.bool_]:
        """For each point, whether `near` would give this row."""
        found: NDArray[np.bool_] = shapely.intersects(_square(points, radius), self._shapes[np.array([row])])
        return found

    def distances(self, rows: Rows, point: complex) -> NDArray[np.float64]:
        """Zero inside, and NaN where there is no area."""
        found: NDArray[np.float64] = shapely.distance(_recent_point(point), self.areas[rows])
        return found

    def nearest(self, point: complex) -> Rows:
        """One row, or none in an empty layer."""
        west, south, east, north = np.abs(self._boxes - (point.real, point.imag) * 2).T
        within = np.hypot(np.maximum(west, east), np.maximum(south, north))  # each lies wholly within this distance
        rows = self.near(point, float(np.fmin.reduce(within, initial=1e9)))
        return rows[self.distances(rows, point).argsort(kind="stable")[:1]]

    def rectangles(self, rows: Rows) -> list[Points]:
        return [rectangle_around(area) for area in self.areas[rows]]


def _square(centre: Any, radius: float) -> Any:
    x, y = centre.real, centre.imag
    return shapely.box(x - radius, y - radius, x + radius, y + radius)


# One sample asks several layers about the same place.
_recent_square = lru_cache(4)(_square)


@lru_cache(4)
def _recent_point(point: complex) -> Any:
    return shapely.points(point.real, point.imag)
