"""planTF's correction of a scene's route: it is joined to the ego's block, its gaps are filled and a loop is cut."""

from __future__ import annotations

import cmath
import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

import featcache as fc

if TYPE_CHECKING:
    from featcache.recipes.nuplan.features.scene import MapScene
    from featcache.recipes.nuplan.log import Route
    from featcache.recipes.nuplan.maps.city import City

_FITTING_METRES = 3
_FITTING_ANGLE = math.pi / 4
_LONGEST_BACKWARD = 15  # blocks in a path, with both its ends
_LONGEST_FORWARD = 30
_LOOP_AREA = 1  # square metres


def corrected_route(scene: MapScene) -> tuple[int, ...]:
    route = tuple(dict.fromkeys(scene.route))
    start, candidates = _start(scene, route)
    if start not in route:
        route = _joined(scene.city, route, start, candidates)
    return _mended(scene.city, route)


def _start(scene: MapScene, route: Route) -> tuple[int, frozenset[int]]:
    """The block that the ego is most likely in, and all that it may be in."""
    city = scene.city
    blocks = city.blocks_near(scene.axle, 1.0) or city.nearest_blocks(scene.axle)
    if not blocks:
        raise city.lacks("roadblock")
    fitting: dict[int, float] = {}
    anyhow = dict.fromkeys(blocks, math.inf)
    for block in blocks:
        lanes = city.lanes_of([block])
        city.require(city.centres.counts[lanes] > 0, city.lanes, lanes, "centreline for the lane")
        for line in city.centres.lines(lanes):
            offsets = line - scene.axle
            distances = np.sqrt(offsets.real**2 + offsets.imag**2)
            nearest = int(distances.argmin())
            distance = float(distances[nearest])
            anyhow[block] = min(anyhow[block], distance)
            step = min(nearest, len(line) - 2)
            angle = wrapped(cmath.phase(line[step + 1] - line[step]) - scene.heading)
            if distance < _FITTING_METRES and abs(angle) < _FITTING_ANGLE:
                fitting[block] = min(fitting.get(block, math.inf), distance)
    candidates = {block: fitting[block] for block in fitting if block in route} or fitting or anyhow
    return min(candidates, key=candidates.__getitem__), frozenset(candidates)


def wrapped(angle: float) -> float:
    return (angle + math.pi) % math.tau - math.pi


# Scenarios come in time order, so the same few routes are corrected again and again.
@lru_cache(64)
def _joined(city: City, route: Route, start: int, candidates: frozenset[int]) -> Route:
    if path := _search(city.preceding, _known(city, route[:1])[0], candidates, _LONGEST_BACKWARD):
        return (*reversed(path), *route[1:])
    if path := _search(city.following, start, route[:3], _LONGEST_FORWARD):
        return (*path, *route[route.index(path[-1]) + 1 :])
    return route


@lru_cache(64)
def _mended(city: City, route: Route) -> tuple[int, ...]:
    blocks = _known(city, route)
    whole = blocks[:1]
    for before, block in zip(blocks, blocks[1:]):
        if before not in city.preceding.get(block, ()):
            whole += _search(city.following, before, [block], _LONGEST_FORWARD)[1:-1]
        whole.append(block)
    connectors: list[int] = []
    for place, block in enumerate(whole):
        if block in city.connector_rows:
            if city.overlap(block, connectors) > _LOOP_AREA:
                return tuple(whole[:place])
            connectors.append(block)
    return tuple(whole)


def _known(city: City, route: Sequence[Any]) -> list[int]:
    for block in route:
        if block not in city.block_rows:
            cause = "is empty" if route == ("",) else f"names the roadblock {block!r}, which the map lacks"
            raise fc.Error(f"The scene's route {cause}, so planTF's builder fails on it too.")
    return list(route)


def _search(edges: Mapping[int, list[int]], start: int, goals: Collection[object], longest: int) -> list[int]:
    """The path from `start` that planTF's breadth-first search finds, or an empty one.

    That search queues a block once for every way to it, so it takes exponential time. All that it shows of the repeats
    is that the goal is the one queued first, and a block's parent the one queued last. So a level is kept in both
    orders here, with each block once.
    """
    by_first = [start]
    by_last = [start]
    parents: list[dict[int, int]] = []  # for each level after the first
    while by_first and len(parents) < longest:
        if path := [block for block in by_first if block in goals][:1]:
            for level in reversed(parents):
                path.append(level[path[-1]])
            return path[::-1]
        by_first = list(dict.fromkeys(child for block in by_first for child in edges.get(block, ())))
        level = {}
        for block in by_last:
            for child in edges.get(block, ()):
                level.pop(child, None)
                level[child] = block
        by_last = list(level)
        parents.append(level)
    return []
