"""A map's geometries in metres. A point is the complex number x + iy.

Projecting is most of the cost of opening a map, so each geometry is projected when a sample first needs it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray

from featcache.recipes.nuplan.maps.geopackage import GeoPackage

Points = NDArray[np.complex128]
Rows = NDArray[np.intp]
Geometries = NDArray[np.object_]  # None stands for a NULL or an empty one


def read_geometries(package: GeoPackage, layer: str) -> Geometries:
    """Not yet projected."""
    try:
        geometries: Geometries = shapely.from_wkb(np.array(package.wkb(layer), object))
    except (shapely.errors.GEOSException, NotImplementedError) as error:
        raise package.damaged(f"a geometry in {layer} cannot be read ({str(error).strip()})") from None
    single = (shapely.get_type_id(geometries) >= 4) & (shapely.get_num_geometries(geometries) == 1)  # a collection
    geometries[single] = shapely.get_geometry(geometries[single], 0)
    geometries[shapely.is_empty(geometries)] = None
    return geometries


class Projection:
    def __init__(self, package: GeoPackage) -> None:
        self._unprojectable = package.damaged(f"it has a point that cannot be projected to {package.projection}")
        try:
            self._transformer = pyproj.Transformer.from_crs(package.crs, package.projection, always_xy=True)
        except pyproj.exceptions.ProjError as error:
            raise package.damaged(f"its coordinates cannot be projected ({error})") from None

    def __call__(self, coordinates: NDArray[np.float64]) -> NDArray[np.float64]:
        """(N, 2) in metres."""
        metres = np.column_stack(self._transformer.transform(coordinates[:, 0], coordinates[:, 1]))
        if not np.isfinite(metres).all():
            raise self._unprojectable.with_traceback(None)
        return metres


class Shapes:
    """Geometries that come out projected, and without Z."""

    def __init__(self, geometries: Geometries, project: Projection) -> None:
        self._geometries = geometries
        self._project = project
        self._projected = np.full(len(geometries), None, object)
        self._done = np.zeros(len(geometries), bool)

    def __getitem__(self, rows: Rows) -> Geometries:
        new = rows[~self._done[rows]]
        if len(new):
            self._projected[new] = shapely.transform(self._geometries[new], self._project)
            self._done[new] = True
        return self._projected[rows]

    def boxes(self) -> NDArray[np.float64]:
        """(N, 4): west, south, east and north of a box that holds each with room to spare, or NaN."""
        present = ~shapely.is_missing(self._geometries)
        bounds = shapely.bounds(self._geometries[present])
        corners = self._project(bounds[:, [0, 1, 0, 3, 2, 1, 2, 3]].reshape(-1, 2)).reshape(-1, 4, 2)
        low, high = corners.min(axis=1), corners.max(axis=1)
        spare = 0.1 + 0.01 * (high - low).max(axis=1, keepdims=True)  # a projection bends a box's sides a little
        boxes = np.full((len(present), 4), np.nan)
        boxes[present] = np.hstack([low - spare, high + spare])
        return boxes


class Polylines:
    """Lines whose projected vertices lie in one array, `points`."""

    def __init__(self, geometries: Geometries, project: Projection) -> None:
        kinds = [shapely.GeometryType.LINESTRING, shapely.GeometryType.LINEARRING]
        usable = np.isin(shapely.get_type_id(geometries), kinds) & (shapely.length(geometries) > 0)
        self.counts: Rows = np.where(usable, shapely.get_num_points(geometries), 0).astype(np.intp)  # 0 if unusable
        self.points: Points = np.empty(self.counts.sum(), np.complex128)
        self._geometries = geometries
        self._project = project
        self._starts = np.where(usable, -1, 0).astype(np.intp)
        self._filled = 0

    def starts(self, rows: Rows) -> Rows:
        """Where these lines begin in `points`."""
        new = rows[self._starts[rows] < 0]
        if len(new):
            new = np.unique(new)
            points = _as_points(self._project(shapely.get_coordinates(self._geometries[new])))
            self.points[self._filled : self._filled + len(points)] = points
            self._starts[new] = self._filled + self.counts[new].cumsum() - self.counts[new]
            self._filled += len(points)
        return self._starts[rows]

    def lines(self, rows: Rows) -> list[Points]:
        spans = zip(self.starts(rows).tolist(), self.counts[rows].tolist())
        return [self.points[start : start + count] for start, count in spans]


def _as_points(coordinates: NDArray[np.float64]) -> Points:
    return coordinates.view(np.complex128)[:, 0]


def rectangle_around(polygon: Any) -> Points:
    """Five corners, or fewer around a flat polygon. Their order is the installed shapely's, as it is in planTF."""
    return _as_points(shapely.get_coordinates(shapely.minimum_rotated_rectangle(polygon)))


def corner_order() -> str:
    """What tells apart the versions of shapely and GEOS that give other rectangles, or the same in another order."""
    ring = [(0, 0), (9, 1), (10, 5), (5, 5.5), (-1, 3)]
    corners = np.concatenate([rectangle_around(shapely.Polygon(ring[::way]))[:2] for way in (1, -1)])
    return " ".join(f"{round(corner.real)},{round(corner.imag)}" for corner in corners)
