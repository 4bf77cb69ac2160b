"""What the map features know of one scenario, and the rules that they share."""

from __future__ import annotations

import cmath
import math
from collections.abc import Container
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import featcache as fc
from featcache.recipes.nuplan.log import LIGHTS, Log, Route

if TYPE_CHECKING:
    from featcache.recipes.nuplan.maps.city import City
    from featcache.recipes.nuplan.maps.shapes import Points, Rows

GREEN, RED, UNKNOWN = map(LIGHTS.index, ("green", "red", "unknown"))


class MapScene:
    """The ego at the `anchor` frame, on its map. The route is that of the scenario's own `frame`, as in the devkit."""

    def __init__(self, city: City, log: Log, frame: int, anchor: int) -> None:
        self.city = city
        self.log = log
        self.anchor = anchor
        self.route = log.route(frame)
        x, y, self.heading = log.ego[anchor, :3].tolist()
        if not math.isfinite(x + y + self.heading):
            raise fc.Error("The log has an ego pose that is missing, NULL or not finite. Copy the log again.")
        self.axle = complex(x, y)
        self.turn = cmath.exp(-1j * self.heading)  # takes a vector from the map's frame to the ego's

    def local(self, points: Points) -> Points:
        """A new array of the points in the rear axle's frame."""
        found = points - self.axle
        found *= self.turn
        return found

    @cached_property
    def lights(self) -> list[tuple[int, int]]:
        return self.log.lights(self.anchor)

    def one_hot_lights(self, lanes: Rows) -> NDArray[np.float32]:
        """(lanes, 4), the devkit's way: red beats green, and yellow is unknown."""
        states = {lane: shown for shown in (GREEN, RED) for lane, state in self.lights if state == shown}
        return np.eye(len(LIGHTS), dtype=np.float32)[self.lights_of(lanes, states)]

    def lights_of(self, lanes: Rows, states: dict[int, int]) -> NDArray[np.int8]:
        if not states:
            return np.full(len(lanes), UNKNOWN, np.int8)
        return np.array([states.get(lane, UNKNOWN) for lane in self.city.lanes.ids[lanes].tolist()], np.int8)


def pruned(route: Route, present: Container[int | str]) -> Route:
    """The route's first unbroken run of blocks that are present."""
    run = []
    for block in route:
        if block in present:
            run.append(block)
        elif run:
            break
    return tuple(run)


def pairs(points: Points, dtype: Any = np.float64) -> NDArray[Any]:
    """With a last axis of x and y."""
    return np.ascontiguousarray(points).view(np.float64).reshape(*points.shape, 2).astype(dtype, copy=False)


def runs(starts: Rows, counts: Rows) -> Rows:
    """The ranges of these lengths from these starts, one after the other."""
    found: Rows = np.repeat(starts - (counts.cumsum() - counts), counts)
    found += np.arange(len(found))
    return found


def check_radius(name: str, radius: float) -> None:
    if not 0 < radius < math.inf:
        raise fc.UsageError(f"{name} should be a number of metres above 0; got {radius}.")
