"""Reads an Argoverse 2 scenario's map into arrays, in city coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featcache.recipes.common.geometry import Array

LANE_TYPES = ("VEHICLE", "BIKE", "BUS")
MARK_TYPES = (
    "DASH_SOLID_YELLOW",
    "DASH_SOLID_WHITE",
    "DASHED_WHITE",
    "DASHED_YELLOW",
    "DOUBLE_SOLID_YELLOW",
    "DOUBLE_SOLID_WHITE",
    "DOUBLE_DASH_YELLOW",
    "DOUBLE_DASH_WHITE",
    "SOLID_YELLOW",
    "SOLID_WHITE",
    "SOLID_DASH_WHITE",
    "SOLID_DASH_YELLOW",
    "SOLID_BLUE",
    "NONE",
    "UNKNOWN",
)
LINES = ("left_lane_boundary", "right_lane_boundary", "centerline")  # a vertex's side is a place in this
Json = dict[str, Any]


@dataclass(frozen=True)
class RoadDetails:
    """What `map_details` adds."""

    lane_ids: Array  # (L,)
    marks: Array  # (L, 2), places in MARK_TYPES, left and right
    links: Array  # (E, 3): a lane, another, and 0 to 3 if that is its predecessor, successor, left or right neighbour
    vertices: Array  # (V, 3), of each lane's LINES as the file has them
    vertex_lanes: Array  # (V,)
    vertex_sides: Array  # (V,)
    areas: list[Array]  # (N, 3) each: the outlines of where one may drive


@dataclass(frozen=True)
class Road:
    """L lanes and C crossings, each in the order of the file."""

    boundaries: Array  # (L, 2, points, 2), left and right, evenly resampled; with details, they have heights too
    lane_types: Array  # (L,), places in LANE_TYPES
    lane_is_intersection: Array  # (L,)
    crossings: Array  # (C, 4, 3), the corners in turn
    details: RoadDetails | None


def parse_road(archive: Json, lane_points: int, *, with_details: bool) -> Road:
    lanes = list(archive["lane_segments"].values())
    axes = 3 if with_details else 2
    boundaries = [[_resample(_xyz(lane[line]), lane_points, axes) for line in LINES[:2]] for lane in lanes]
    corners = [
        _xyz([edges["edge1"][0], edges["edge1"][-1], edges["edge2"][-1], edges["edge2"][0]])
        for edges in archive.get("pedestrian_crossings", {}).values()  # as in the av2 library, a map may lack them
    ]
    return Road(
        boundaries=np.array(boundaries, float).reshape(-1, 2, lane_points, axes),
        lane_types=places_among([lane["lane_type"] for lane in lanes], LANE_TYPES, "lane_type"),
        lane_is_intersection=np.array([lane["is_intersection"] for lane in lanes], bool),
        crossings=np.array(corners, float).reshape(-1, 4, 3),
        details=_details(archive, lanes) if with_details else None,
    )


def places_among(values: Sequence[str], names: tuple[str, ...], what: str) -> Array:
    for value in values:
        if value not in names:
            raise ValueError(f"the {what} {value!r} is none of {', '.join(names)}")
    return np.array([names.index(value) for value in values], np.int64)


def _details(archive: Json, lanes: list[Json]) -> RoadDetails:
    marks = [lane[f"{side}_lane_mark_type"] for lane in lanes for side in ("left", "right")]
    lines = [lane[line] for lane in lanes for line in LINES]
    vertex_lanes, vertex_sides = np.divmod(np.repeat(np.arange(len(lines)), list(map(len, lines))), len(LINES))
    return RoadDetails(
        lane_ids=np.array([lane["id"] for lane in lanes], np.int64),
        marks=places_among(marks, MARK_TYPES, "lane mark type").reshape(-1, 2),
        links=_links(lanes),
        vertices=_xyz([point for line in lines for point in line]),
        vertex_lanes=vertex_lanes,
        vertex_sides=vertex_sides,
        areas=[_xyz(area["area_boundary"]) for area in archive["drivable_areas"].values()],
    )


def _links(lanes: list[Json]) -> Array:
    """A map is cut out of a city's, so some of the ids that its lanes name are not in it."""
    places = {lane["id"]: place for place, lane in enumerate(lanes)}
    links = []
    for place, lane in enumerate(lanes):
        kinds = lane["predecessors"], lane["successors"], [lane["left_neighbor_id"]], [lane["right_neighbor_id"]]
        for kind, others in enumerate(kinds):
            links += [(place, places[other], kind) for other in others if other in places]
    return np.array(links, np.int64).reshape(-1, 3)


def _xyz(points: list[Json]) -> Array:
    return np.array([(point["x"], point["y"], point["z"]) for point in points], float).reshape(-1, 3)


def _resample(xyz: Array, count: int, axes: int) -> Array:
    """(count, axes): points evenly spaced along a line in space."""
    along = np.concatenate([[0], np.linalg.norm(xyz[1:] - xyz[:-1], axis=1).cumsum()])
    stops = np.arange(count) * (along[-1] / (count - 1))
    return np.array([np.interp(stops, along, xyz[:, axis]) for axis in range(axes)]).T
