"""The `nuplan` job."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Optional

import featcache as fc
from featcache.job.settings import Contents, settings_in
from featcache.progress import say
from featcache.recipes.common.dataset_files import find
from featcache.recipes.common.extras import require
from featcache.recipes.nuplan.builders import find_builders, run_builder
from featcache.recipes.nuplan.devkit import DevkitRoots, ScenarioMaker, import_scenarios
from featcache.recipes.nuplan.features.scene import MapScene
from featcache.recipes.nuplan.features.settings import MAP_FEATURES, MapFeatureSettings
from featcache.recipes.nuplan.filters.on_route import with_routes_checked
from featcache.recipes.nuplan.filters.scenario_filter import ScenarioFilter, ScenarioRow, setting
from featcache.recipes.nuplan.filters.windows import window_of
from featcache.recipes.nuplan.log import FRAME_SECONDS, OBJECT_TYPES, Log, frame_step, log_name
from featcache.recipes.nuplan.maps.root import MapRoot, find_index
from featcache.recipes.nuplan.native import History, future, history

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray

_ANCHOR = ("expand_scenarios", "windows")
_FUTURE = ("future_poses", "future_horizon")
_PAST = ("past_poses", "past_horizon", "precise")
_DEFAULT_FEATURES = {  # with their settings
    "trajectory": _FUTURE,
    "agents": (*_PAST, "object_type"),
    "generic_agents": (*_PAST, "agent_features"),
}
NATIVE_FEATURES = {**_DEFAULT_FEATURES, **MAP_FEATURES}


@dataclass
class ScenarioData:
    """A sample's data. Its features share what the first of them worked out."""

    log: Log
    row: ScenarioRow
    history: History | None = None
    devkit: Any = None
    scene: MapScene | None = None

    @property
    def anchor(self) -> int:
        if self.row.anchor is None:
            raise fc.Error(f"The time window of the type {self.row.type} lies outside the log. Check scenario_mapping.")
        return self.row.anchor


@dataclass
class NuPlan(MapFeatureSettings, ScenarioFilter, fc.Job):
    """nuPlan's .db logs, a sample per scenario, keyed by token and tagged with log, type, map and timestamp.

    The features are the `native` ones, which equal the devkit's and planTF's but need neither, and those of your own
    `builders`. The filter settings have the names and meanings of the devkit's ScenarioFilter.
    """

    future_poses: int = setting("Poses in `trajectory`.", 16, compare=True)
    future_horizon: float = setting("Seconds that the future poses span.", 8.0, compare=True)
    past_poses: int = setting("Poses before the present in `agents` and `generic_agents`.", 4, compare=True)
    past_horizon: float = setting("Seconds that the past poses span.", 1.5, compare=True)
    object_type: str = setting("The type of object in `agents`.", "VEHICLE", compare=True)
    agent_features: tuple[str, ...] = setting("The types of object in `generic_agents`.", OBJECT_TYPES, compare=True)
    precise: bool = setting("Skip the devkit's float32 rounding of map coordinates.", False, compare=True)
    builders: Any = setting("FILE.py:NAME or MODULE:NAME of devkit builders, a model, or a function giving either.")  # noqa: RUF009
    map_root: Optional[str] = setting("The folder of the maps; $NUPLAN_MAPS_ROOT if unset.")
    map_version: str = setting("The maps' version.", "nuplan-maps-v1.0", compare=True)
    sensor_root: Optional[str] = setting("The sensor blobs, for builders.")
    native: Optional[list[str]] = setting(  # noqa: RUF009
        f"The built-in features to compute: any of {', '.join(NATIVE_FEATURES)}. If unset, the first three. "
        "With builders, only those of the three that the cache already has."
    )
    # The maps' contents, not their folder, are what the features depend on.
    map_contents: Optional[Contents] = field(default=None, init=False, repr=False, compare=False)
    map_files: Optional[Contents] = field(default=None, init=False, repr=False, compare=False)  # whole, for builders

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
        self._normalise()
        self._native = self._native_names()
        self._check_settings_are_used()
        self._map_features = {name: self._map_feature(name) for name in self._native if name in MAP_FEATURES}
        self._needing_maps = [*self._map_features, *self._given("ego_route_radius")]
        if self._needing_maps:
            self._open_maps()
        elif self.builders is not None:
            if self.map_root is not None:
                find_index(self.map_root, self.map_version)
            with suppress(fc.UsageError):  # any builder may read the maps, but none has to
                self._open_maps()

    def _native_names(self) -> list[str]:
        if self.native is None:
            return list(_DEFAULT_FEATURES) if self.builders is None else []
        names = [self.native] if isinstance(self.native, str) else list(dict.fromkeys(self.native))
        if not set(names) <= set(NATIVE_FEATURES) or not (names or self.builders is not None):
            raise fc.UsageError(f"native takes {', '.join(NATIVE_FEATURES)}; got {', '.join(names) or 'none'}.")
        return names

    def _check_settings_are_used(self) -> None:
        used = {name for feature in self._native for name in NATIVE_FEATURES[feature]}
        known = settings_in(self)
        for feature, names in NATIVE_FEATURES.items():
            for name in names:
                if name not in used and getattr(self, name) != known[name].default:
                    raise fc.UsageError(
                        f"{name} sets the native features only, and `native` does not name {feature}. "
                        f"Add it there{'' if self.builders is None else ', or set this on your builders'}."
                    )

    def _open_maps(self) -> None:
        folder = self.map_root or os.environ.get("NUPLAN_MAPS_ROOT")
        if not folder:
            need = f"{', '.join(self._needing_maps[:1])} needs nuPlan's maps."
            raise fc.UsageError(f"{need} Add --set map_root=FOLDER, or set NUPLAN_MAPS_ROOT.")
        if self._needing_maps:
            require("nuplan", "shapely", "pyproj")
        self._maps = MapRoot(folder, self.map_version)
        self.map_contents = Contents(self._maps.digests)
        if self.builders is not None:
            self.map_files = Contents(self._maps.file_digests())
        for fault in self._maps.faults.values() if self._needing_maps else ():
            say(f"Warning: {fault}")

    def expand(self, path: str) -> list[str]:
        return find(path, (".db",))

    def setup(self) -> None:
        if self.builders is not None:
            self._maker = ScenarioMaker(self._devkit_roots())

    def _devkit_roots(self) -> DevkitRoots:
        maps = self.map_root or os.environ.get("NUPLAN_MAPS_ROOT") or "map_root-is-not-set"
        return DevkitRoots(os.path.expanduser(maps), self.map_version, self.sensor_root)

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

    def _rows(self, log: Log) -> list[ScenarioRow]:
        rows = super()._rows(log)
        if self.ego_route_radius is None:
            return rows
        return with_routes_checked(rows, log, partial(self._maps.city, log.map_name), self.ego_route_radius)

    def select(self, table: pa.Table) -> NDArray[np.bool_]:
        return self._select(table)

    def features(self) -> Any:
        if self.map_contents is not None and self._maps.is_outdated():  # one job may be given to several builds
            self._open_maps()
        marked: Any = super().features()  # with those that a subclass adds
        offered = marked | {name: self._on_map(name) for name in self._map_features}
        found = {name: offered[name] for name in self._native if name in offered}  # a subclass may hide one
        if self.builders is None:
            return found | {name: feature for name, feature in marked.items() if name not in _DEFAULT_FEATURES}
        import_scenarios()  # before the workers fork, so that they share it
        features, targets = find_builders(self.builders)
        for name, builder in {**features, **targets}.items():
            if name in found:
                raise fc.UsageError(f"{name} is both in `native` and among the builders. Leave it out of one of them.")
            found[name] = self._feature_of(builder)
        return found

    def _spare_features(self) -> Mapping[str, Any]:
        """Builders that are added to a cache of the default features join those."""
        is_open = self.native is None and self.builders is not None
        marked: Any = super().features()
        return {name: marked[name] for name in _DEFAULT_FEATURES if is_open and name in marked}

    def _on_map(self, name: str) -> Any:
        settings = (*_ANCHOR, *MAP_FEATURES[name], "map_contents", *(["crosswalk_corners"] if name == "plantf" else []))
        return fc.feature(partial(self._compute_on_map, name), version=1, settings=settings)

    def _compute_on_map(self, name: str, scenario: ScenarioData) -> Mapping[str, Any]:
        if scenario.scene is None:
            city = self._maps.city(scenario.log.map_name)
            scenario.scene = MapScene(city, scenario.log, scenario.row.frame, scenario.anchor)
        return self._map_features[name].compute(scenario.scene)

    def _feature_of(self, builder: Any) -> Any:
        maps = ["map_version", *["map_contents", "map_files"] * (self.map_contents is not None)]
        return fc.feature(self._computes(builder), version=builder, settings=(*_ANCHOR, *maps))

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
        return {"data": future(scenario.log, scenario.anchor, self.future_poses, self.future_horizon)}

    @fc.feature(version=1, settings=(*_ANCHOR, *_PAST, "object_type"))
    def agents(self, scenario: ScenarioData) -> Mapping[str, Any]:
        """ego: [(T, 3)] and agents: [(T, N, 8)]. The lists are the devkit's batch of one."""
        past = self._history(scenario)
        return {"ego": [past.ego[:, :3].copy()], "agents": [past.of_type(self.object_type)]}

    @fc.feature(version=1, settings=(*_ANCHOR, *_PAST, "agent_features"))
    def generic_agents(self, scenario: ScenarioData) -> Mapping[str, Any]:
        """ego: [(T, 7)] and agents: {type: [(T, N, 8)]}."""
        past = self._history(scenario)
        return {"ego": [past.ego], "agents": {kind: [past.of_type(kind)] for kind in self.agent_features}}

    def _history(self, scenario: ScenarioData) -> History:
        if scenario.history is None:
            sampling = self.past_poses, self.past_horizon, self.precise
            scenario.history = history(scenario.log, scenario.anchor, *sampling)
        return scenario.history


def _check_sampling(side: str, poses: int, seconds: float, least: int) -> None:
    if poses < least:
        raise fc.UsageError(f"{side}_poses should be {least} or more; got {poses}.")
    if not FRAME_SECONDS <= seconds < math.inf or frame_step(poses, seconds) < 1:
        raise fc.UsageError(
            f"{side}_poses={poses} do not fit in {side}_horizon={seconds} s, at 20 frames a second. "
            "Set fewer poses, or a longer horizon."
        )
