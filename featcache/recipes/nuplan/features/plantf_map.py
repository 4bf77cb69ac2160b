"""The map in planTF's feature. It calls a lane, a lane connector or a crosswalk a polygon."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from featcache.recipes.nuplan.features.scene import UNKNOWN, MapScene, pairs

if TYPE_CHECKING:
    from featcache.recipes.nuplan.maps.city import City
    from featcache.recipes.nuplan.maps.shapes import Points, Rows

_POINTS = 20
_SHARES = np.linspace(0, 1, _POINTS + 1)  # of a line's length


class SampledPolygons:
    """Each polygon's centre, left and right line in the map's frame, worked out when a sample first needs them.

    The rows are those of the city's lanes, and then those of its crosswalks.
    """

    def __init__(self, city: City) -> None:
        self._city = city
        lanes, crosswalks = len(city.lanes.ids), len(city.crosswalks.ids)
        self.first_crosswalk = lanes
        self.types = np.arange(3, dtype=np.int8).repeat(
            [city.first_connector, lanes - city.first_connector, crosswalks]
        )
        self.speed_limits = np.concatenate([city.speed_limits, np.full(crosswalks, np.nan)])
        self.positions = np.empty((lanes + crosswalks, 3, _POINTS), np.complex128)
        self.vectors = np.empty_like(self.positions)
        self.orientations = np.empty(self.positions.shape)
        self._done = np.zeros(lanes + crosswalks, bool)

    def prepare(self, rows: Rows) -> None:
        new = rows[~self._done[rows]]
        if len(new):
            is_lane = new < self.first_crosswalk
            lines = np.empty((len(new), 3, _POINTS + 1), np.complex128)
            if is_lane.any():
                lines[is_lane] = self._lanes(new[is_lane])
            if not is_lane.all():
                lines[~is_lane] = self._crosswalks(new[~is_lane] - self.first_crosswalk)
            self.positions[new] = lines[..., :-1]
            self.vectors[new] = vectors = np.diff(lines)
            self.orientations[new] = np.angle(vectors)
            self._done[new] = True

    def _lanes(self, rows: Rows) -> Points:
        city = self._city
        sides = {"centreline": city.centres, "left boundary": city.lefts, "right boundary": city.rights}
        for name, side in sides.items():
            city.require(side.counts[rows] > 0, city.lanes, rows, f"{name} for the lane")
        return np.stack([[_by_length(line) for line in side.lines(rows)] for side in sides.values()], axis=1)

    def _crosswalks(self, rows: Rows) -> Points:
        city = self._city
        rectangles = city.crosswalks.rectangles(rows)
        city.require(np.array(list(map(len, rectangles))) == 5, city.crosswalks, rows, "polygon for the crosswalk")
        corners = np.array(rectangles)
        left, right = corners[:, [2, 1]], corners[:, [3, 0]]
        ends = np.stack([(left + right) * 0.5, left, right], axis=1)
        lines: Points = ends[..., :1] + (ends[..., 1:] - ends[..., :1]) * _SHARES
        return lines


def _by_length(line: Points) -> Points:
    """Points spread evenly along a line.

    It rounds as planTF does, since along a line that runs due west the last bit decides between π and -π.
    """
    steps = line[1:] - line[:-1]
    shares = np.sqrt(steps.real**2 + steps.imag**2)
    shares /= shares.sum()
    reached = np.zeros(len(shares))  # where each step begins
    shares[:-1].cumsum(out=reached[1:])
    at = reached.searchsorted(_SHARES, side="right") - 1
    at[0], at[-1] = 0, len(steps) - 1
    shares[shares == 0] = 1e-6
    points: Points = line[at] + steps[at] * ((_SHARES - reached[at]) / shares[at])
    return points


_sampled = lru_cache(8)(SampledPolygons)  # nuPlan has four cities


def map_part(scene: MapScene, route: Sequence[int], centre: complex, radius: float) -> dict[str, Any]:
    city = scene.city
    sampled = _sampled(city)
    crosswalks = sampled.first_crosswalk + city.crosswalks.near(centre, radius)
    rows = np.concatenate([city.lanes.near(centre, radius), crosswalks])
    sampled.prepare(rows)
    centres = scene.local(sampled.positions[rows, 0])
    valid = (np.abs(centres.real) < radius) & (np.abs(centres.imag) < radius)
    kept = valid.any(axis=1)
    rows = rows[kept]

    lanes = rows[rows < sampled.first_crosswalk]
    on_route = np.zeros(len(rows), bool)
    on_route[: len(lanes)] = (city.lane_blocks[lanes, None] == route).any(axis=1)
    lights = np.full(len(rows), UNKNOWN, np.int8)
    lights[: len(lanes)] = scene.lights_of(lanes, dict(scene.lights))
    limits = sampled.speed_limits[rows]
    has_limit = ~np.isnan(limits)
    position = pairs(scene.local(sampled.positions[rows]))
    orientation = sampled.orientations[rows] - scene.heading
    middle = _POINTS // 2
    return {
        "point_position": position,
        "point_vector": pairs(sampled.vectors[rows] * scene.turn),
        "point_orientation": orientation,
        "point_side": np.tile(np.arange(3, dtype=np.int8), (len(rows), 1)),
        "polygon_center": np.column_stack([position[:, 0, middle], orientation[:, 0, middle]]),
        "polygon_position": position[:, 0, 0].copy(),
        "polygon_orientation": orientation[:, 0, 0].copy(),
        "polygon_type": sampled.types[rows],
        "polygon_on_route": on_route,
        "polygon_tl_status": lights,
        "polygon_has_speed_limit": has_limit,
        "polygon_speed_limit": np.where(has_limit, limits, 0),
        "valid_mask": valid[kept],
    }
