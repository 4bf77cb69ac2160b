"""The `nuplan` job."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Callable, Optional

import featcache as fc
from featcache.recipes.common.dataset_files import find
from featcache.recipes.nuplan import native
from featcache.recipes.nuplan.builders import find_builders, run_builder
from featcache.recipes.nuplan.devkit import ScenarioMaker, import_scenarios
from featcache.recipes.nuplan.filters.scenario_filter import ScenarioFilter, ScenarioRow, setting
from featcache.recipes.nuplan.filters.windows import window_of
from featcache.recipes.nuplan.log import FRAME_SECONDS, OBJECT_TYPES, Log, frame_step, log_name

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray

_ANCHOR = ("expand_scenarios", "windows")
_FUTURE = ("future_poses", "future_horizon")
_PAST = ("past_poses", "past_horizon", "precise")


@dataclass
class ScenarioData:
    """A sample's data. Its features share what the first of them worked out."""

    log: Log
    row: ScenarioRow
    history: native.History | None = None
    devkit: Any = None

    @property
    def anchor(self) -> int:
        if self.row.anchor is None:
            raise fc.Error(f"The window of {self.row.type} lies outside the log. Check scenario_mapping.")
        return self.row.anchor


@dataclass
class NuPlan(ScenarioFilter, fc.Job):
    """nuPlan's .db logs, a sample per scenario, keyed by token and tagged with log, type, map and timestamp.

    The features are the devkit's trajectory, agents and generic_agents, computed without it, or those of your own
    `builders`. The filter settings have the names and meanings of the devkit's ScenarioFilter.
    """

    future_poses: int = setting("Poses in `trajectory`.", 16, compare=True)
    future_horizon: float = setting("Seconds that they span.", 8.0, compare=True)
    past_poses: int = setting("Poses before the present in `agents` and `generic_agents`.", 4, compare=True)
    past_horizon: float = setting("Seconds that they span.", 1.5, compare=True)
    object_type: str = setting("The type of object in `agents`.", "VEHICLE", compare=True)
    agent_features: tuple[str, ...] = setting("The types of object in `generic_agents`.", OBJECT_TYPES, compare=True)
    precise: bool = setting("Skip the devkit's float32 rounding of map coordinates.", False, compare=True)
    builders: Any = setting("FILE.py:NAME or MODULE:NAME of devkit builders, a model, or a function giving either.")  # noqa: RUF009
    map_root: Optional[str] = setting("The maps, for builders; $NUPLAN_MAPS_ROOT if unset.")
    map_version: str = setting("The maps' version, for builders.", "nuplan-maps-v1.0", compare=True)
    sensor_root: Optional[str] = setting("The sensor blobs, for builders.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._chooses():
            self.select = None  # type: ignore[assignment]
        self.agent_features = tuple(self.agent_features)
        _check_sampling("future", self.future_poses, self.future_horizon, least=1)
        _check_sampling("past", self.past_poses, self.past_horizon, least=2)
        for name, kinds in (("object_type", [self.object_type]), ("agent_features", self.agent_features)):
            if not set(kinds) <= set(OBJECT_TYPES):
                raise fc.UsageError(f"{name} takes {', '.join(OBJECT_TYPES)}; got {', '.join(kinds)}.")
        if self.builders is not None:
            self._check_for_builders()

    def _check_for_builders(self) -> None:
        for field in fields(self):
            native_only = field.name in (*_FUTURE, *_PAST, "object_type", "agent_features")
            if native_only and getattr(self, field.name) != field.default:
                raise fc.UsageError(f"{field.name} sets the native features only. With builders, set it on them.")
        if self.map_root is not None:
            index = os.path.join(os.path.expanduser(self.map_root), f"{self.map_version}.json")
            if not os.path.isfile(index):
                raise fc.UsageError(f"map_root should be the folder of nuPlan's maps, but there is no {index}.")

    def expand(self, path: str) -> list[str]:
        return find(path, (".db",))

    def setup(self) -> None:
        if self.builders is not None:
            maps = self.map_root or os.environ.get("NUPLAN_MAPS_ROOT") or "map_root-is-not-set"
            self._maker = ScenarioMaker(os.path.expanduser(maps), self.map_version, self.sensor_root)

    def samples(self, path: str) -> Iterator[fc.Sample]:
        if self.log_names is not None and log_name(path) not in self.log_names:
            return
        with closing(Log(path)) as log:
            timestamps = log.timestamps.tolist()
            for row in self._rows(log):
                tags = {
                    "log": log.name,
                    "type": row.type,
                    "map": log.map_name,
                    "timestamp": timestamps[row.frame],
                    "_candidate": row.candidate,
                    "_passes": row.passes,
                }
                yield fc.Sample(log.tokens[row.frame], ScenarioData(log, row), tags)

    def select(self, table: pa.Table) -> NDArray[np.bool_]:
        return self._select(table)

    def features(self) -> Any:
        if self.builders is None:
            return super().features()
        import_scenarios()  # before the workers fork, so that they share it
        features, targets = find_builders(self.builders)
        return {name: self._feature_of(builder) for name, builder in {**features, **targets}.items()}

    def _feature_of(self, builder: Any) -> Any:
        return fc.feature(self._computes(builder), version=builder, settings=(*_ANCHOR, "map_version"))

    def _computes(self, builder: Any) -> Callable[[ScenarioData], Any]:
        def compute(scenario: ScenarioData) -> Any:
            if scenario.devkit is None:
                frame, kind = scenario.row.frame, scenario.row.type
                window = None if self.windows is None else window_of(self.windows, kind)
                scenario.devkit = self._maker.make(scenario.log, frame, kind, window)
            return run_builder(builder, scenario.devkit)

        return compute

    @fc.feature(version=1, settings=(*_ANCHOR, *_FUTURE))
    def trajectory(self, scenario: ScenarioData) -> Mapping[str, Any]:
        """data: (future_poses, 3) x, y, heading."""
        return {"data": native.future(scenario.log, scenario.anchor, self.future_poses, self.future_horizon)}

    @fc.feature(version=1, settings=(*_ANCHOR, *_PAST, "object_type"))
    def agents(self, scenario: ScenarioData) -> Mapping[str, Any]:
        """ego: [(T, 3)] and agents: [(T, N, 8)]. The lists are the devkit's batch of one."""
        history = self._history(scenario)
        return {"ego": [history.ego[:, :3].copy()], "agents": [history.of_type(self.object_type)]}

    @fc.feature(version=1, settings=(*_ANCHOR, *_PAST, "agent_features"))
    def generic_agents(self, scenario: ScenarioData) -> Mapping[str, Any]:
        """ego: [(T, 7)] and agents: {type: [(T, N, 8)]}."""
        history = self._history(scenario)
        return {"ego": [history.ego], "agents": {kind: [history.of_type(kind)] for kind in self.agent_features}}

    def _history(self, scenario: ScenarioData) -> native.History:
        if scenario.history is None:
            sampling = self.past_poses, self.past_horizon, self.precise
            scenario.history = native.history(scenario.log, scenario.anchor, *sampling)
        return scenario.history


def _check_sampling(side: str, poses: int, seconds: float, least: int) -> None:
    if poses < least:
        raise fc.UsageError(f"{side}_poses should be {least} or more; got {poses}.")
    if not FRAME_SECONDS <= seconds < math.inf or frame_step(poses, seconds) < 1:
        raise fc.UsageError(f"{side}_poses={poses} do not fit in {side}_horizon={seconds} s, at 20 frames a second.")
