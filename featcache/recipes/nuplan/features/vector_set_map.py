"""The devkit's VectorSetMapFeatureBuilder: the nearest lines and polygons of each layer, in arrays of a fixed size."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import featcache as fc
from featcache.recipes.nuplan.features.scene import MapScene, check_radius, pairs, pruned, runs

if TYPE_CHECKING:
    from featcache.recipes.nuplan.maps.layer import Layer
    from featcache.recipes.nuplan.maps.shapes import Points, Polylines, Rows

MAX_ELEMENTS = {  # the layers, with the limits of the devkit's Urban Driver
    "LANE": 30,
    "LEFT_BOUNDARY": 30,
    "RIGHT_BOUNDARY": 30,
    "STOP_LINE": 20,
    "CROSSWALK": 20,
    "ROUTE_LANES": 30,
}
MAX_POINTS = dict.fromkeys(MAX_ELEMENTS, 20)
_POLYGONS = ("STOP_LINE", "CROSSWALK")


@dataclass(frozen=True)
class VectorSetMapSettings:
    radius: float
    layers: tuple[str, ...]
    max_elements: Mapping[str, int]
    max_points: Mapping[str, int]
    interpolation: str | None

    def __post_init__(self) -> None:
        check_radius("vector_set_map_radius", self.radius)
        known = ", ".join(MAX_ELEMENTS)
        if "LANE" not in self.layers or not set(self.layers) <= set(MAX_ELEMENTS):  # the devkit fails without it, too
            raise fc.UsageError(f"vector_set_map_layers takes {known}, and needs LANE; got {', '.join(self.layers)}.")
        for name, limits, least in (("max_elements", self.max_elements, 1), ("max_points", self.max_points, 2)):
            if not set(limits) <= set(MAX_ELEMENTS) or min(limits.values()) < least:
                raise fc.UsageError(f"vector_set_map_{name} takes counts from {least} up for {known}; got {limits}.")
        if self.interpolation not in ("linear", "area", None):
            raise fc.UsageError(f"vector_set_map_interpolation takes linear, area or none; got {self.interpolation}.")

    def compute(self, scene: MapScene) -> dict[str, Any]:
        city = scene.city
        lanes = self._nearest_first(scene, city.lanes)
        coords, available = {}, {}
        for name in self.layers:
            layer, rows, lines = self._elements(scene, name, lanes)
            rows = rows[: self.max_elements[name]]
            starts, counts = lines.starts(rows), lines.counts[rows]
            what = "polygon of one part" if name in _POLYGONS else "line"
            city.require(counts > 0, layer, rows, f"{what} for the {name} element")
            points = np.zeros((self.max_elements[name], self.max_points[name]), np.complex128)
            mask = np.zeros(points.shape, bool)
            if name in _POLYGONS or self.interpolation is None:
                counts = np.minimum(counts, points.shape[1])
                mask[: len(rows)] = np.arange(points.shape[1]) < counts[:, None]
                points[mask] = scene.local(lines.points[runs(starts, counts)])
            else:
                resampled = _linear if self.interpolation == "linear" else _averaged
                mask[: len(rows)] = True
                points[: len(rows)] = resampled(scene, lines.points, starts, counts, points.shape[1])
            coords[name], available[name] = [pairs(points, np.float32)], [mask]
        return {
            "coords": coords,
            "traffic_light_data": {"LANE": [_lights(scene, lanes, available["LANE"][0])]},
            "availabilities": available,
            "_polyline_coord_dim": 2,
            "_traffic_light_status_dim": 4,
        }

    def _elements(self, scene: MapScene, name: str, lanes: Rows) -> tuple[Layer, Rows, Polylines]:
        city = scene.city
        if name == "STOP_LINE":
            return city.stop_lines, self._nearest_first(scene, city.stop_lines), city.stop_line_outlines
        if name == "CROSSWALK":
            return city.crosswalks, self._nearest_first(scene, city.crosswalks), city.crosswalk_outlines
        if name == "ROUTE_LANES":
            route = pruned(scene.route, city.route_blocks_near(scene.route, scene.axle, self.radius))
            return city.lanes, _by_distance(scene, city.lanes, city.lanes_of(route)), city.centres
        lines = {"LANE": city.centres, "LEFT_BOUNDARY": city.lefts, "RIGHT_BOUNDARY": city.rights}
        return city.lanes, lanes, lines[name]

    def _nearest_first(self, scene: MapScene, layer: Layer) -> Rows:
        return _by_distance(scene, layer, layer.near(scene.axle, self.radius))


def _by_distance(scene: MapScene, layer: Layer, rows: Rows) -> Rows:
    if not len(rows):
        return rows
    distances = layer.distances(rows, scene.axle)
    scene.city.require(~np.isnan(distances), layer, rows, "polygon for the lane or lane connector")
    return rows[distances.argsort(kind="stable")]


def _linear(scene: MapScene, points: Points, starts: Rows, counts: Rows, size: int) -> Points:
    """(lines, size): spread evenly over each line's vertex numbers, not over its length."""
    places = np.arange(size) * ((counts[:, None] - 1) / (size - 1))
    steps = np.minimum(places.astype(np.intp), counts[:, None] - 2)
    vertices = starts[:, None] + steps
    before = points.take(vertices)
    return scene.local(before + (points.take(vertices + 1) - before) * (places - steps))


def _averaged(scene: MapScene, points: Points, starts: Rows, counts: Rows, size: int) -> Points:
    """(lines, size): the means of `size` equal stretches of each line's vertices, rounded outwards."""
    sums = np.concatenate([[0], scene.local(points[runs(starts, counts)]).cumsum()])
    offsets = (counts.cumsum() - counts)[:, None]
    first = np.arange(size) * counts[:, None] // size
    stop = -(-np.arange(1, size + 1) * counts[:, None] // size)
    means: Points = (sums[offsets + stop] - sums[offsets + first]) / (stop - first)
    return means


def _lights(scene: MapScene, lanes: Rows, available: NDArray[np.bool_]) -> NDArray[np.float32]:
    lanes = lanes[: len(available)]
    lights = np.zeros((*available.shape, 4), np.float32)
    lights[: len(lanes)] = scene.one_hot_lights(lanes)[:, None] * available[: len(lanes), :, None]
    return lights
