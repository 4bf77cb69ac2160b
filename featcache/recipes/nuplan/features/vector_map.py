"""The devkit's VectorMapFeatureBuilder: the centrelines' segments around the ego, and the graph that joins them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import featcache as fc
from featcache.recipes.nuplan.features.scene import MapScene, check_radius, pairs, pruned, runs

if TYPE_CHECKING:
    from featcache.recipes.nuplan.log import Route
    from featcache.recipes.nuplan.maps.city import City
    from featcache.recipes.nuplan.maps.shapes import Points, Rows

_FEWEST_VERTICES = 3  # of a trimmed centreline that is kept
_JOINED = 0.3  # metres between two ends, below which an edge joins them
_OFF_AND_ON_ROUTE = np.array([[0, 1], [1, 0]], np.float32)
Edges = NDArray[np.int64]  # (E, 2) segment numbers: from, to


@dataclass(frozen=True)
class VectorMapSettings:
    radius: float
    scales: tuple[int, ...] | None

    def __post_init__(self) -> None:
        check_radius("vector_map_radius", self.radius)
        if self.scales is not None and min(self.scales, default=0) < 1:
            raise fc.UsageError(f"vector_map_scales should be numbers of hops from 1 up, or none; got {self.scales}.")

    def compute(self, scene: MapScene) -> dict[str, Any]:
        city = scene.city
        lanes, starts, counts = _trimmed(city, scene.axle, self.radius)
        if not len(lanes):
            raise fc.Skip("vector_map is not valid")
        edges = _edges(city, lanes, starts, counts)
        connections = {1: edges} if self.scales is None else _hops(edges, counts.sum(), self.scales)
        if not len(next(iter(connections.values()))):
            raise fc.Skip("vector_map is not valid")

        vertices = runs(starts, counts)
        ends = city.centres.points[np.column_stack([vertices, vertices + 1])]
        blocks = city.lane_blocks[lanes].tolist()
        route = set(pruned(scene.route, set(blocks)))
        on_route = _OFF_AND_ON_ROUTE[[int(block in route) for block in blocks]]
        segments = np.arange(len(vertices), dtype=np.int64)
        bounds = [0, *counts.cumsum().tolist()]
        return {
            "coords": [pairs(scene.local(ends), np.float32)],
            "lane_groupings": [[segments[start:stop] for start, stop in zip(bounds, bounds[1:])]],
            "multi_scale_connections": [connections],
            "on_route_status": [on_route.repeat(counts, axis=0)],
            "traffic_light_data": [scene.one_hot_lights(lanes).repeat(counts, axis=0)],
            "_lane_coord_dim": 2,
            "_on_route_status_encoding_dim": 2,
        }


def _is_within(offsets: Points, radius: float) -> NDArray[np.bool_]:
    return offsets.real**2 + offsets.imag**2 <= radius**2


def _trimmed(city: City, centre: complex, radius: float) -> tuple[Rows, Rows, Rows]:
    """The lanes that are kept, each one's first vertex in the circle, and its segments up to its last one there."""
    lanes = city.lanes.near(centre, radius)
    starts, counts = city.centres.starts(lanes), city.centres.counts[lanes]
    city.require(counts > 0, city.lanes, lanes, "centreline for the lane")
    vertices = runs(starts, counts)
    inside = np.flatnonzero(_is_within(city.centres.points[vertices] - centre, radius))
    stops = inside.searchsorted(counts.cumsum())  # lane i has inside[firsts[i]:stops[i]]
    firsts = np.concatenate([[0], stops])[:-1]
    reached = firsts < stops
    first, last = vertices[inside[firsts[reached]]], vertices[inside[stops[reached] - 1]]
    kept = last - first + 1 >= _FEWEST_VERTICES
    return lanes[reached][kept], first[kept], (last - first)[kept]


def _edges(city: City, lanes: Rows, starts: Rows, counts: Rows) -> Edges:
    """Those within lanes; then, for each connector, the one from its predecessor and the one to its successor."""
    firsts = counts.cumsum() - counts
    inner = runs(firsts, counts - 1)
    own = np.arange(len(lanes))
    joins = np.column_stack([city.predecessors[lanes], lanes, lanes, city.successors[lanes]]).reshape(-1, 2)
    places = lanes.searchsorted(joins).clip(max=own[-1])
    before, after = places[(lanes[places] == joins).all(axis=1)].T
    points = city.centres.points
    meet = np.abs(points[(starts + counts)[before]] - points[starts[after]]) < _JOINED
    edges = np.empty((len(inner) + meet.sum(), 2), np.int64)
    edges[:, 0] = np.concatenate([inner, (firsts + counts - 1)[before[meet]]])
    edges[:, 1] = np.concatenate([inner + 1, firsts[after[meet]]])
    return edges


def _hops(edges: Edges, segments: int, scales: tuple[int, ...]) -> dict[int, Edges]:
    """For each scale, the pairs that many edges apart: by source, and then in the order of discovery."""
    # The devkit orders sources by their first appearance in `edges`. As no lane is one segment, that is their order.
    order = edges[:, 0].argsort(kind="stable")
    sources, neighbours = edges[order, 0], edges[order, 1]
    degrees = np.bincount(sources, minlength=segments)
    firsts = degrees.cumsum() - degrees
    targets = neighbours
    found = {1: np.column_stack([sources, targets])}
    for scale in range(2, max(scales) + 1):
        counts = degrees[targets]
        sources, targets = sources.repeat(counts), neighbours[runs(firsts[targets], counts)]
        distinct = np.unique(sources * segments + targets, return_index=True)[1]
        if len(distinct) < len(sources):
            distinct.sort()
            sources, targets = sources[distinct], targets[distinct]
        found[scale] = np.column_stack([sources, targets])
    return {scale: found[scale] for scale in scales}


def sees_route(city: City, route: Route, axles: Points, radius: float) -> NDArray[np.bool_]:
    """For each position of the rear axle, whether a vector map of that radius has a lane of the route."""
    sees = np.zeros(len(axles), bool)
    lanes = city.lanes_of(dict.fromkeys(route))
    city.require(city.centres.counts[lanes] > 0, city.lanes, lanes, "centreline for the lane")
    for lane, line in zip(lanes.tolist(), city.centres.lines(lanes)):
        reach = radius + np.abs(line - line[0]).max() + 1  # with a metre to spare for rounding
        undecided = np.flatnonzero(~sees & (np.abs(axles - line[0]) < reach))
        if len(undecided):
            inside = _is_within(line - axles[undecided, None], radius)
            spanned = len(line) - inside[:, ::-1].argmax(axis=1) - inside.argmax(axis=1)
            kept = undecided[inside.any(axis=1) & (spanned >= _FEWEST_VERTICES)]
            sees[kept] = city.lanes.is_near(lane, axles[kept], radius)
    return sees
