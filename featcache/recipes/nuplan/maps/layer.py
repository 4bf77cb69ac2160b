"""A map's geometries in metres, and the queries on them. A point is the complex number x + iy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray

from featcache.recipes.nuplan.maps.geopackage import GeoPackage

Points = NDArray[np.complex128]
Rows = NDArray[np.intp]
Geometries = NDArray[np.object_]


def projected(package: GeoPackage, layer: str) -> Geometries:
    """Without Z, with a collection of one part as that part, and with None for a NULL or an empty one."""
    table = package.tables[layer]
    try:
        transformer = pyproj.Transformer.from_crs(table.crs, package.projection, always_xy=True)
        geometries = shapely.from_wkb(np.array(table.wkb, object))
    except (pyproj.exceptions.ProjError, shapely.errors.GEOSException, NotImplementedError) as error:
        raise package.damaged(f"in {layer}, {error}") from None

    def project(degrees: NDArray[np.float64]) -> NDArray[np.float64]:
        metres = np.column_stack(transformer.transform(degrees[:, 0], degrees[:, 1]))
        if not np.isfinite(metres).all():
            raise package.damaged(f"{layer} has a point that cannot be projected to {package.projection}")
        return metres

    single = shapely.get_num_geometries(geometries) == 1
    geometries[single] = shapely.get_geometry(geometries[single], 0)
    geometries[shapely.is_empty(geometries)] = None
    found: Geometries = shapely.transform(geometries, project)
    return found


def vertices_of(geometries: Any) -> Points:
    points: Points = shapely.get_coordinates(geometries).view(np.complex128)[:, 0]
    return points


class Polylines:
    """Lines whose vertices lie in one array: line i is `points[starts[i] : starts[i] + counts[i]]`."""

    def __init__(self, points: Points, starts: Rows, counts: Rows) -> None:
        self.points = points
        self.starts = starts
        self.counts = counts  # 0 where the map has no usable line

    @staticmethod
    def of(geometries: Geometries) -> Polylines:
        kinds = [shapely.GeometryType.LINESTRING, shapely.GeometryType.LINEARRING]
        usable = np.isin(shapely.get_type_id(geometries), kinds) & (shapely.length(geometries) > 0)
        counts = np.where(usable, shapely.get_num_coordinates(geometries), 0).astype(np.intp)
        return Polylines(vertices_of(geometries[usable]), counts.cumsum() - counts, counts)

    def take(self, rows: Rows) -> Polylines:
        """The row -1 gives an unusable line."""
        return Polylines(self.points, np.append(self.starts, 0)[rows], np.append(self.counts, 0)[rows])

    def __getitem__(self, row: int) -> Points:
        return self.points[self.starts[row] : self.starts[row] + self.counts[row]]


class Layer:
    """Objects that are found by their `shapes`, and whose distances are to their `areas`."""

    def __init__(self, ids: Sequence[int], shapes: Geometries, areas: Geometries | None = None) -> None:
        self.ids = np.array(ids, np.int64)
        self.areas = shapes if areas is None else areas
        self._shapes = shapes
        self._tree = shapely.STRtree(shapes)

    def near(self, point: complex, radius: float) -> Rows:
        """Those that meet the map-aligned square of that half-width, in order."""
        rows: Rows = self._tree.query(_square(point, radius), predicate="intersects")
        rows.sort()
        return rows

    def is_near(self, row: int, points: Points, radius: float) -> NDArray[np.bool_]:
        """For each point, whether `near` would give this row."""
        found: NDArray[np.bool_] = shapely.intersects(self._shapes[row], _square(points, radius))
        return found

    def distances(self, rows: Rows, point: complex) -> NDArray[np.float64]:
        """Zero inside, and NaN where there is no area."""
        found: NDArray[np.float64] = shapely.distance(shapely.points(point.real, point.imag), self.areas[rows])
        return found

    def nearest(self, point: complex) -> Rows:
        """One row, or none in an empty layer."""
        rows: Rows = np.sort(self._tree.query_nearest(shapely.points(point.real, point.imag)))[:1]
        return rows

    @cached_property
    def outlines(self) -> Polylines:
        """Each polygon's exterior, with its closing vertex. A polygon of several parts has none."""
        return Polylines.of(shapely.get_exterior_ring(self.areas))

    def rectangle(self, row: int) -> Points:
        return rectangle_around(self.areas[row])


def _square(centre: Any, radius: float) -> Any:
    x, y = centre.real, centre.imag
    return shapely.box(x - radius, y - radius, x + radius, y + radius)


def rectangle_around(polygon: Any) -> Points:
    """Five corners, or fewer around a flat polygon. Their order is the installed shapely's, as it is in planTF."""
    return vertices_of(shapely.minimum_rotated_rectangle(polygon))


def corner_order() -> str:
    """What tells apart the versions of shapely and GEOS that give other rectangles, or the same in another order."""
    ring = [(0, 0), (9, 1), (10, 5), (5, 5.5), (-1, 3)]
    corners = np.concatenate([rectangle_around(shapely.Polygon(ring[::way]))[:2] for way in (1, -1)])
    return " ".join(f"{round(corner.real)},{round(corner.imag)}" for corner in corners)
