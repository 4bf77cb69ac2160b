"""Argoverse 2 motion forecasting: agents and the map around a track, in that track's frame."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

import featcache as fc
from featcache.recipes.av2.scenario import HISTORY, SCORED, Av2Scenario, map_path, read_scenario
from featcache.recipes.common.dataset_files import files_below, only
from featcache.recipes.common.geometry import Array, into_axes, wrap

NOW = HISTORY - 1


@dataclass
class Av2(fc.Job):
    """Argoverse 2 motion forecasting: one sample per scenario, keyed by its id.

    Inputs are `scenario_<id>.parquet` files with `log_map_archive_<id>.json` beside them, or any folders above them.
    Everything is in the target track's frame at the last observed step: x ahead, y left; m, rad and m/s.
    """

    targets: Literal["focal", "scored"] = field(
        default="focal", metadata={"help": "focal: a sample per scenario. scored: one per scored or focal track."}
    )
    agents: Literal["present", "all"] = field(
        default="present", metadata={"help": "present: the tracks seen at the last observed step. all: every track."}
    )
    radius: float = field(default=150.0, metadata={"help": "Keep lanes and crossings within this many metres."})

    version = 1
    fetch = False  # the map lies beside the scenario, so a copy of the scenario alone would not do

    def __post_init__(self) -> None:
        if not self.radius > 0:
            raise fc.UsageError(f"radius must be a positive number of metres; got {self.radius}.")

    def expand(self, path: str) -> list[str]:
        tables = [name for name in files_below(path) if name.endswith(".parquet")]
        return only(tables, lambda name: name == path or os.path.basename(name).startswith("scenario_"))

    def companions(self, path: str) -> list[str]:
        return [map_path(path)]

    def samples(self, path: str) -> Iterator[fc.Sample]:
        scenario = read_scenario(path)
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

        lanes = into_axes(scenario.lanes - origin, heading)
        crossings = into_axes(scenario.crossings - origin, heading)
        near = self._near(lanes)
        return {
            "history": states[:, :HISTORY],  # (A, 50, 5), oldest first
            "history_valid": valid[:, :HISTORY],
            "future": states[:, HISTORY:],  # (A, 60, 5)
            "future_valid": valid[:, HISTORY:],
            "types": scenario.types[order],
            "categories": scenario.categories[order],
            "track_ids": [scenario.track_ids[track] for track in order],
            "lanes": lanes[near].astype(np.float32),  # (L, 10, 2)
            "lane_types": scenario.lane_types[near],
            "lane_is_intersection": scenario.lane_is_intersection[near],
            "crossings": crossings[self._near(crossings)].astype(np.float32),  # (C, 4, 2)
            "origin": origin,
            "heading": heading,
        }

    def _kept(self, scenario: Av2Scenario) -> Array:
        return scenario.valid[:, NOW] if self.agents == "present" else np.ones(len(scenario.valid), bool)

    def _near(self, shapes: Array) -> Array:
        """Which of `shapes` (N, points, 2) have a point within the radius of the origin."""
        near: Array = np.linalg.norm(shapes, axis=-1).min(axis=1) <= self.radius
        return near
