"""The devkit's own scenario objects, with their database queries answered faster and their results unchanged."""

from __future__ import annotations

import importlib
import os
import sqlite3
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Callable, NamedTuple

import numpy as np

import featcache as fc
from featcache.recipes.nuplan.log import Log
from featcache.recipes.nuplan.map_rows import speed_up_map_rows, speed_up_proximity
from featcache.recipes.nuplan.tracked import StencilMaker

_SCENARIO = "nuplan.planning.scenario_builder.nuplan_db.nuplan_scenario"
_QUERIES = "nuplan.database.nuplan_db.nuplan_scenario_queries"
_MAPS = "nuplan.common.maps.nuplan_map"
_INDEXES = [("lidar_box", "lidar_pc_token"), ("traffic_light_status", "lidar_pc_token"), ("lidar_pc", "timestamp")]
_KEPT_ROWS = 50_000  # about 70 MB: ten seconds of a log with 250 objects a frame


def devkit_module(name: str) -> ModuleType | None:
    """A module of the devkit, or None where that is not installed."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name in ("nuplan", "nuplan.planning"):  # the second: a mere folder named nuplan is on the path
            return None
        raise fc.UsageError(f"The nuPlan devkit is installed, but cannot be imported: {error}.") from None


@dataclass(frozen=True)
class BareScenario:
    """What stands in for a scenario where the devkit is not installed."""

    log_name: str
    token: str
    scenario_type: str

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A scenario has {name} only where the nuPlan devkit is installed; here it has log_name, token and "
            "scenario_type."
        )


def import_scenarios() -> ModuleType | None:
    return devkit_module(_SCENARIO)


class DevkitRoots(NamedTuple):
    map_root: str
    map_version: str
    sensor_root: str | None


def make_scenario(roots: DevkitRoots, log: Log, frame: int, kind: str, window: Sequence[float] | None) -> Any:
    """The scenario that the devkit's listing would give."""
    devkit = import_scenarios()
    if devkit is None:
        return BareScenario(log.name, log.tokens[frame], kind)
    from nuplan.common.actor_state.vehicle_parameters import get_pacifica_parameters

    return devkit.NuPlanScenario(
        data_root=os.path.dirname(log.path),
        log_file_load_path=log.path,
        initial_lidar_token=log.tokens[frame],
        initial_lidar_timestamp=int(log.timestamps[frame]),
        scenario_type=kind,
        map_name=log.map_name,
        scenario_extraction_info=None if window is None else devkit.ScenarioExtractionInfo(kind, *window),
        ego_vehicle_parameters=get_pacifica_parameters(),
        **roots._asdict(),
    )


class ScenarioMaker:
    """Makes the scenarios of one log at a time, for one worker.

    The devkit opens the database for every query, and numbers all earlier or later frames to sample a few. Its query
    functions are wrapped, in this process and for the open log alone, to share one read-only connection, remember
    recent answers and sample by frame number. The devkit's code still builds every object, and no two calls share one.
    """

    def __init__(self, roots: DevkitRoots) -> None:
        self._roots = roots
        self._log: Log | None = None
        self._frames: dict[str, int] = {}
        self._answers: OrderedDict[Any, list[Any]] = OrderedDict()
        self._rows = 0
        self._devkit: Any = import_scenarios()
        if self._devkit is not None:
            self._queries: Any = devkit_module(_QUERIES)
            self._wrap(self._queries, "execute_many", self._many, path_at=2)
            self._wrap(self._queries, "execute_one", self._one, path_at=2)
            self._wrap(self._devkit, "get_sampled_lidarpcs_from_db", self._sampled_frames, path_at=0)
            self._wrap(self._devkit, "get_sampled_ego_states_from_db", self._sampled_ego_states, path_at=0)
            self._stencils = StencilMaker(self._queries)
            utils = devkit_module(f"{_SCENARIO}_utils")
            self._wrap(utils, "get_tracked_objects_for_lidarpc_token_from_db", self._tracked_objects, path_at=0)
            speed_up_map_rows(devkit_module(f"{_MAPS}.utils"))
            speed_up_proximity(importlib.import_module(f"{_MAPS}.nuplan_map").NuPlanMap)

    def make(self, log: Log, frame: int, kind: str, window: Sequence[float] | None) -> Any:
        if self._devkit is not None and log is not self._log:
            log.ensure_indexes(_INDEXES)
            # With equal timestamps, the devkit's order of frames is not ours to predict.
            ordered = bool((np.diff(log.timestamps) > 0).all())
            self._frames = {token: frame for frame, token in enumerate(log.tokens)} if ordered else {}
            self._log, self._answers, self._rows = log, OrderedDict(), 0
        return make_scenario(self._roots, log, frame, kind, window)

    def _wrap(self, module: Any, name: str, faster: Any, path_at: int) -> None:
        original = getattr(module, name)
        original = getattr(original, "featcache_original", original)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._log is not None and args[path_at : path_at + 1] == (self._log.path,):
                return faster(original, *args, **kwargs)
            return original(*args, **kwargs)

        vars(wrapper)["featcache_original"] = original
        setattr(module, name, wrapper)

    def _remembered(self, question: object, ask: Callable[[], list[Any]]) -> list[Any]:
        rows = self._answers.get(question)
        if rows is None:
            rows = self._answers[question] = ask()
            self._rows += len(rows) + 1
            while self._rows > _KEPT_ROWS:
                self._rows -= len(self._answers.popitem(last=False)[1]) + 1
        return rows

    def _many(self, _: Any, sql: str, parameters: Iterable[Any], path: str) -> Iterator[sqlite3.Row]:
        values = tuple(bytes(value) if isinstance(value, bytearray) else value for value in parameters)

        def ask() -> list[sqlite3.Row]:
            assert self._log is not None
            cursor = self._log.db.cursor()
            cursor.row_factory = sqlite3.Row
            return cursor.execute(sql, values).fetchall()

        # A frame's boxes are remembered as objects instead.
        rows = ask() if "FROM lidar_box" in sql else self._remembered((sql, values), ask)
        return (row for row in rows)

    def _tracked_objects(self, original: Any, path: str, token: str) -> Iterator[object]:
        stencils = self._remembered(token, lambda: list(map(self._stencils.make, original(path, token))))
        return (stencil.copy() for stencil in stencils)

    def _one(self, original: Any, sql: str, parameters: Iterable[Any], path: str) -> sqlite3.Row | None:
        rows = list(self._many(original, sql, parameters, path))
        if len(rows) > 1:
            raise RuntimeError("execute_one query returned multiple rows.")
        return rows[0] if rows else None

    def _sampled(self, token: str, offsets: Iterable[int], future: bool) -> list[str]:
        assert self._log is not None
        anchor, tokens = self._frames[token], self._log.tokens
        frames = {anchor + offset if future else anchor - offset for offset in offsets if offset >= 0}
        return [tokens[frame] for frame in sorted(frames) if 0 <= frame < len(tokens)]

    def _sampled_frames(self, original: Any, path: str, token: str, source: Any, offsets: Any, future: bool) -> Any:
        if token not in self._frames:
            return original(path, token, source, offsets, future)
        read, kind = self._queries.get_sensor_data_from_sensor_data_tokens_from_db, self._queries.LidarPc
        return (frame for one in self._sampled(token, offsets, future) for frame in read(path, source, kind, [one]))

    def _sampled_ego_states(self, original: Any, path: str, token: str, source: Any, offsets: Any, future: bool) -> Any:
        if token not in self._frames:
            return original(path, token, source, offsets, future)
        read = self._queries.get_ego_state_for_lidarpc_token_from_db
        states = (read(path, one) for one in self._sampled(token, offsets, future))
        return (state for state in states if state is not None)
