"""Argoverse 2 motion forecasting: agents and the map around a track, in that track's frame."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np

import featcache as fc
from featcache.format.plan import Plan
from featcache.inputs.filesystem import public
from featcache.job.release1.errata import Erratum
from featcache.recipes.av2.lookalikes import oddity_of
from featcache.recipes.av2.road import Road
from featcache.recipes.av2.scenario import HISTORY, NOW, SCORED, Av2Scenario, map_path, read_scenario
from featcache.recipes.common.dataset_files import files_below, only
from featcache.recipes.common.geometry import Array, into_axes, wrap
from featcache.recipes.common.misread import misread_among


@dataclass
class Av2(fc.Job):
    """Argoverse 2 motion forecasting: one sample per scenario, keyed by its id.

    Inputs are `scenario_<id>.parquet` files with `log_map_archive_<id>.json` beside them, or any folders above them.
    Everything is in the target track's frame at the last observed step: x ahead, y left; m, rad and m/s.
    """

    targets: Literal["focal", "scored"] = field(
        default="focal", metadata={"help": "focal: a sample per scenario. scored: one per scored or focal track."}
    )
    agents: Literal["present", "history", "all"] = field(
        default="present",
        metadata={"help": "Keep the tracks seen at the last observed step (present), at any (history), or all."},
    )
    radius: float = field(default=150.0, metadata={"help": "Keep lanes and crossings within this many metres."})
    lane_points: int = field(default=10, metadata={"help": "Evenly spaced points along each lane."})
    map_details: bool = field(
        default=False, metadata={"help": "Add lanes' boundaries, marks, widths and links, heights and drivable areas."}
    )

    version = 1
    fetch = False  # the map lies beside the scenario, so a copy of the scenario alone would not do

    def __post_init__(self) -> None:
        if not self.radius > 0:
            raise fc.UsageError(f"radius must be a positive number of metres; got {self.radius}.")
        if not isinstance(self.lane_points, Integral) or self.lane_points < 2:
            raise fc.UsageError(f"lane_points must be a whole number, 2 or more; got {self.lane_points!r}.")
        if self.targets not in ("focal", "scored"):
            raise fc.UsageError(f"targets is {self.targets!r}. Give focal or scored.")
        if self.agents not in ("present", "history", "all"):
            raise fc.UsageError(f"agents is {self.agents!r}. Give present, history or all.")

    def expand(self, path: str) -> list[str]:
        tables = [name for name in files_below(path) if name.endswith(".parquet")]
        return only(tables, lambda name: name == path or os.path.basename(name).startswith("scenario_"))

    def companions(self, path: str) -> list[str]:
        return [map_path(path)]

    def samples(self, path: str) -> Iterator[fc.Sample]:
        scenario = read_scenario(path, self.lane_points, with_details=self.map_details)
        if oddity := oddity_of(scenario):
            raise fc.Error(
                f"{path} {oddity}. Convert it to Argoverse 2's times, units and frames, or leave it out of --inputs."
            )
        tags = {"city": scenario.city, "agents": int(self._kept(scenario).sum()), "scenario": scenario.id}
        if self.targets == "focal":
            yield fc.Sample(scenario.id, (scenario, scenario.focal), tags)
            return
        for track in sorted({scenario.focal, *np.flatnonzero(scenario.categories >= SCORED).tolist()}):
            yield fc.Sample(f"{scenario.id}/{scenario.track_ids[track]}", (scenario, track), tags)

    def compute(self, data: tuple[Av2Scenario, int]) -> dict[str, Any]:
        """A agents (the target, then the nearest), L lanes, C crossings. A state is x, y, heading, vx, vy."""
        scenario, target = data
        if not scenario.valid[target, NOW]:
            raise fc.Skip("the scored track is not seen at the last observed step")
        origin, heading = scenario.states[target, NOW, :2], scenario.states[target, NOW, 2]

        distance = np.where(scenario.valid[:, NOW], np.hypot(*(scenario.states[:, NOW, :2] - origin).T), np.inf)
        distance[target] = -1
        order = np.argsort(distance, kind="stable")
        order = order[self._kept(scenario)[order]]
        city, valid = scenario.states[order], scenario.valid[order]
        states = np.empty(city.shape, np.float32)
        states[..., :2] = into_axes(city[..., :2] - origin, heading)
        states[..., 2] = wrap(city[..., 2] - heading)
        states[..., 3:] = into_axes(city[..., 3:], heading)
        states[~valid] = 0

        return {
            "history": states[:, :HISTORY],  # (A, 50, 5), oldest first
            "history_valid": valid[:, :HISTORY],
            "future": states[:, HISTORY:],  # (A, 60, 5)
            "future_valid": valid[:, HISTORY:],
            "types": scenario.types[order],
            "categories": scenario.categories[order],
            "track_ids": [scenario.track_ids[track] for track in order],
            **self._map(scenario.road, origin, heading),
            "origin": origin,
            "heading": heading,
        }

    def _kept(self, scenario: Av2Scenario) -> Array:
        steps = {"present": slice(NOW, HISTORY), "history": slice(HISTORY), "all": slice(None)}[self.agents]
        return np.asarray(scenario.valid[:, steps].any(axis=1))

    def _map(self, road: Road, origin: Array, heading: float) -> dict[str, Array]:
        def local(xyz: Array) -> Array:
            """Tracks have no height to subtract, so z stays the city's."""
            return np.concatenate([into_axes(xyz[..., :2] - origin, heading), xyz[..., 2:]], axis=-1)

        # As in the av2 library, a centreline is the mean of the two boundaries.
        lanes = local(road.boundaries.mean(axis=1))[..., :2]
        near = self._near(lanes)
        crossings = local(road.crossings)
        crossings = crossings[self._near(crossings)].astype(np.float32)
        features = {
            "lanes": lanes[near].astype(np.float32),  # (L, lane_points, 2)
            "lane_types": road.lane_types[near],
            "lane_is_intersection": road.lane_is_intersection[near],
            "crossings": crossings[..., :2],  # (C, 4, 2)
        }
        details = road.details
        if details is None:
            return features

        boundaries = road.boundaries[near]
        widths = np.linalg.norm(boundaries[:, 0] - boundaries[:, 1], axis=-1).mean(axis=-1)
        rows = np.cumsum(near) - 1  # of each kept lane
        links = details.links[near[details.links[:, :2]].all(axis=1)]
        on_near_lanes = near[details.vertex_lanes]
        areas = [area for area in map(local, details.areas) if _comes_within(area[:, :2], self.radius)]
        return (
            features
            | {
                "lane_ids": details.lane_ids[near],
                "lane_widths": widths.astype(np.float32),
                "lane_boundaries": local(boundaries).astype(np.float32),  # (L, 2, lane_points, 3)
                "lane_marks": details.marks[near],  # (L, 2)
                "lane_links": np.column_stack([rows[links[:, :2]], links[:, 2]]),  # (E, 3)
                "lane_vertices": local(details.vertices[on_near_lanes]).astype(np.float32),  # (V, 3)
                "lane_vertex_lanes": rows[details.vertex_lanes[on_near_lanes]],
                "lane_vertex_sides": details.vertex_sides[on_near_lanes],
                "crossing_heights": crossings[..., 2],  # (C, 4)
                "drivable_vertices": np.concatenate([np.empty((0, 3)), *areas]).astype(np.float32),  # (D, 3)
                "drivable_vertex_areas": np.repeat(np.arange(len(areas)), list(map(len, areas))),
            }
        )

    def _near(self, shapes: Array) -> Array:
        """Which of `shapes` (N, points, 2 or 3) have a point within the radius of the origin, seen from above."""
        near: Array = np.linalg.norm(shapes[..., :2], axis=-1).min(axis=1) <= self.radius
        return near

    def _erratum(self, plan: Plan, inputs: Sequence[object]) -> Erratum | None:
        def fault_of(path: str) -> str | None:
            oddity = oddity_of(read_scenario(path, self.lane_points, with_details=False))
            return oddity and (
                f"{public(path)} {oddity}. The first release took such scenarios for Argoverse 2's own, and so stored "
                "wrong values. They now fail."
            )

        return misread_among(plan, inputs, added_setting="lane_points", fault_of=fault_of)


def _comes_within(outline: Array, radius: float) -> bool:
    """Whether a polygon (N, 2) holds the origin or has an edge that near it. Its corners may all be far away."""
    edges = np.roll(outline, -1, axis=0) - outline
    along = -(outline * edges).sum(axis=1) / np.maximum((edges * edges).sum(axis=1), 1e-12)
    nearest = outline + along.clip(0, 1)[:, None] * edges
    turns = wrap(np.diff(np.arctan2(outline[:, 1], outline[:, 0]), append=np.arctan2(outline[:1, 1], outline[:1, 0])))
    return bool((np.hypot(*nearest.T) <= radius).any() or abs(turns.sum()) > np.pi)
