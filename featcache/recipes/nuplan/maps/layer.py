"""The queries on one layer of a map."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from featcache.recipes.nuplan.maps.shapes import Geometries, Points, Rows, Shapes, rectangle_around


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
        rows: Rows = self._tree.query(_recent_square(point, radius))[1]
        rows.sort()
        return self.near_among(rows, point, radius)

    def near_among(self, rows: Rows, point: complex, radius: float) -> Rows:
        """Those of the rows that `near` would give."""
        if not len(rows):
            return rows
        x, y = point.real, point.imag
        west, south, east, north = (self._boxes.take(rows, axis=0) - (x, y, x, y)).T
        meets = np.maximum(np.maximum(east, north), -np.minimum(west, south)) < radius  # its box lies inside
        touches = np.maximum(np.maximum(west, south), -np.minimum(east, north)) <= radius
        unsure = (touches ^ meets).nonzero()[0]
        if len(unsure):
            meets[unsure] = shapely.intersects(_recent_square(point, radius), self._shapes[rows[unsure]])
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
@lru_cache(4)
def _recent_square(centre: complex, radius: float) -> Geometries:
    """In an array of one, which shapely takes faster than a lone geometry."""
    square: Geometries = _square(np.array([centre]), radius)
    return square


@lru_cache(4)
def _recent_point(point: complex) -> Geometries:
    found: Geometries = shapely.points([(point.real, point.imag)])
    return found
