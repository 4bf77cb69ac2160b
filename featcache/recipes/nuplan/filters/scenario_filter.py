"""The devkit's ScenarioFilter: its options as settings, and the scenarios that they choose."""

# ruff: noqa: RUF009
# (`setting` and `_option` return a dataclass field, which the rule cannot see.)

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Optional, Union

import numpy as np
from numpy.typing import NDArray

import featcache as fc
from featcache.format.plan import Plan
from featcache.job.release1.errata import Erratum
from featcache.progress import say
from featcache.recipes.nuplan import config
from featcache.recipes.nuplan.filters import motion
from featcache.recipes.nuplan.filters.thinning import UNTAGGED, thin
from featcache.recipes.nuplan.filters.windows import FrameRanges, frame_ranges, read_windows
from featcache.recipes.nuplan.log import Log, log_name
from featcache.units import show_closest, show_some

if TYPE_CHECKING:
    import pyarrow as pa

_MOTION = ("ego_displacement_minimum_m", "ego_start_speed_threshold", "ego_stop_speed_threshold")
_LIMITS = ("num_scenarios_per_type", "limit_total_scenarios", "timestamp_threshold_s")
_NUMBERS = (
    *_MOTION,
    "ego_route_radius",
    "timestamp_threshold_s",
    "speed_noise_tolerance",
    "fraction_in_token_set_threshold",
)
_LISTS = ("scenario_types", "scenario_tokens", "log_names", "map_names")
_FLAGS = {"expand_scenarios": True, "remove_invalid_goals": False, "shuffle": False}
_TOKEN_SET = ("token_set_path", "fraction_in_token_set_threshold")
_OFF = object()
# How the text of each option in a filter YAML is read
_OPTIONS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(_LISTS, (config.names, "a list of names, such as [a, b]")),
    **dict.fromkeys(_FLAGS, (config.flag, "true or false")),
    **dict.fromkeys(_NUMBERS, (float, "a number")),
    "num_scenarios_per_type": (int, "a whole number"),
    "limit_total_scenarios": (config.number, "a count or a fraction"),
    "token_set_path": (os.fspath, "a path"),
}


def setting(text: str, default: Any = None, *, compare: bool = False) -> Any:
    return field(default=default, compare=compare, metadata={"help": text})


def _option(text: str) -> Any:
    """A setting that overrides the filter file's option of its name. `--set NAME=none` switches that off."""
    return field(default=None, compare=False, metadata={"help": text, "none": _OFF})


class ScenarioRow(NamedTuple):
    """One scenario of a log, and what the filters say of it."""

    frame: int
    anchor: Optional[int]  # iteration 0, or None if the scenario's window holds no frame
    type: str
    candidate: bool  # passes the filters that run before the limits
    passes: bool  # and those that run after them


@dataclass
class ScenarioFilter:
    """None stands for "not given": the filter file decides, and without one the option is off."""

    filter: Optional[str] = setting("A ScenarioFilter YAML of the devkit. Settings override its options.")
    scenario_types: Optional[list[str]] = _option(
        "Keep frames of these types. A frame of several gets the last by name."
    )
    scenario_tokens: Optional[list[str]] = _option("Keep these tokens.")
    log_names: Optional[list[str]] = _option("Keep these logs; the others are not opened.")
    map_names: Optional[list[str]] = _option("Keep the logs of these maps.")
    remove_invalid_goals: Optional[bool] = _option("Drop scenes without a mission goal.")
    num_scenarios_per_type: Optional[int] = _option("Keep at most this many of each type.")
    limit_total_scenarios: Optional[Union[int, float]] = _option("Keep this many, or this fraction, over all nodes.")
    timestamp_threshold_s: Optional[float] = _option("Least seconds between two scenarios of one type.")
    ego_displacement_minimum_m: Optional[float] = _option("Least metres that the ego drives.")
    ego_start_speed_threshold: Optional[float] = _option("The ego's speed must rise above this, in m/s.")
    ego_stop_speed_threshold: Optional[float] = _option("The ego's speed must fall to this, in m/s.")
    speed_noise_tolerance: Optional[float] = _option("A smaller change of speed is no start or stop; 0.1 if unset.")
    token_set_path: Optional[str] = _option("A JSON list of frame tokens.")
    fraction_in_token_set_threshold: Optional[float] = _option(
        "More than this share of a scenario's frames must be in token_set_path."
    )
    ego_route_radius: Optional[float] = _option(
        "A lane of the route must lie within this many metres. It needs map_root."
    )
    shuffle: Optional[bool] = _option(
        "num_scenarios_per_type and limit_total_scenarios draw at random by `seed`, and not at even steps."
    )
    seed: int = setting("Seeds `shuffle`.", 0)
    expand_scenarios: Optional[bool] = setting(
        "If true or unset, a scenario is one frame. If false, its present is the start of its scenario_mapping window.",
        compare=True,
    )
    scenario_mapping: Optional[str] = setting("A ScenarioMapping YAML of the devkit; its stock one if unset.")
    splitter: Optional[str] = setting("A splitter YAML of the devkit, for a filter's ${splitter.log_splits.val}.")
    # The mapping's contents, not its path, are what features depend on.
    windows: Optional[dict[str, list[float]]] = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.filter is not None:
            self._read_filter(self.filter)
        self._switch_off([name for name in _OPTIONS if getattr(self, name) is _OFF])
        for name, default in _FLAGS.items():
            if getattr(self, name) is None:
                setattr(self, name, default)
        self._check()
        if self.log_names and any(log_name(str(name)) != name for name in self.log_names):  # they are files' names
            self.log_names = [log_name(str(name)) for name in self.log_names]
        self.windows = None if self.expand_scenarios else read_windows(self.scenario_mapping)
        self._tokens = None if self.scenario_tokens is None else _tokens(self.scenario_tokens, "scenario_tokens")
        self._token_set = None if self.token_set_path is None else _read_token_set(self.token_set_path)

    def _read_filter(self, path: str) -> None:
        """Takes the options that no setting overrides. To the devkit, a null is off, or false."""
        for name, text in config.read_yaml(path, "scenario_filter", _OPTIONS).items():
            if getattr(self, name) is not None:
                continue
            if text is None:
                setattr(self, name, False if name in _FLAGS else _OFF)
            else:
                convert, expected = _OPTIONS[name]
                value = config.with_split(path, text, self.splitter) if name == "log_names" else text
                with config.reading(path, name, value, expected):
                    setattr(self, name, convert(value))

    def _switch_off(self, nulls: list[str]) -> None:
        for name in nulls:
            setattr(self, name, None)
        for one, other in (_TOKEN_SET, _TOKEN_SET[::-1]):
            if one in nulls and self._given(other):
                say(f"{one} is null, so {other} is not used, as in the devkit.")
                setattr(self, other, None)

    def _erratum(self, plan: Plan, inputs: Sequence[object]) -> Erratum | None:
        was_expanded = any(producer.settings.get("expand_scenarios") == "True" for producer in plan.producers)
        if self.filter is None or self.expand_scenarios or not was_expanded:
            return None
        if config.read_yaml(self.filter, "scenario_filter", _OPTIONS).get("expand_scenarios", "") is not None:
            return None
        return Erratum(
            f"It was built with expand_scenarios=true, but {self.filter} has `expand_scenarios: null`, which is false "
            "to the devkit. The first release read that as true, and so anchored tagged scenarios 3 s later than the "
            "devkit does. (If true is what you want, --set expand_scenarios=true goes on with the cache as it is.)",
            mended_by="rebuild",
        )

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def _check(self) -> None:
        def require(name: str, holds: Callable[[Any], bool], expected: str) -> None:
            value = getattr(self, name)
            if value is not None and not holds(value):
                raise fc.UsageError(f"{name} should be {expected}; got {value!r:.100}.")

        for name in _LISTS:
            require(name, lambda names: not isinstance(names, str), "a list")
        for name in _NUMBERS:
            require(name, lambda number: 0 <= number < math.inf, "a number from 0 up")
        require("num_scenarios_per_type", lambda count: count > 0, "1 or more")
        require(
            "limit_total_scenarios",
            lambda limit: 0 < limit < (1 if isinstance(limit, float) else math.inf),
            "a count written in digits alone, or a fraction between 0 and 1",
        )
        require("fraction_in_token_set_threshold", lambda fraction: fraction <= 1, "from 0 to 1")
        if len(self._given(*_TOKEN_SET)) == 1:
            raise fc.UsageError("token_set_path and fraction_in_token_set_threshold work only together. Set both.")
        if self.expand_scenarios and (names := self._given(*_MOTION, "scenario_mapping")):
            raise fc.UsageError(f"{names[0]} needs scenarios longer than one frame. Add --set expand_scenarios=false.")

    def _chooses(self) -> bool:
        """Whether any option needs `select`, and so a listing of all logs before the build."""
        names = (
            "scenario_types",
            "scenario_tokens",
            "map_names",
            "token_set_path",
            "ego_route_radius",
            *_LIMITS,
            *_MOTION,
        )
        return bool(self.remove_invalid_goals or self._given(*names))

    def _rows(self, log: Log) -> list[ScenarioRow]:
        """All scenarios of a log. Filters only mark them, so that under other filters the listing stays the same."""
        has_goal, tags = log.scenario_frames(), log.scenario_tags()
        allowed = None if self.scenario_types is None else set(self.scenario_types)
        on_map = self.map_names is None or log.map_name in self.map_names
        types, candidates = [], []
        for frame in has_goal:
            token = log.tokens[frame]
            own = tags.get(token, [])
            matching = own if allowed is None else [tag for tag in own if tag in allowed]
            types.append(max(matching or own, default=UNTAGGED))
            candidates.append(
                on_map
                and (allowed is None or bool(matching))
                and (self._tokens is None or token in self._tokens)
                and (has_goal[frame] or not self.remove_invalid_goals)
            )
        ranges = frame_ranges(log.timestamps, list(has_goal), types, self.windows)
        anchors = [first if first < stop else None for first, stop in zip(ranges.first.tolist(), ranges.stop.tolist())]
        return list(map(ScenarioRow, has_goal, anchors, types, candidates, self._passes(log, ranges).tolist()))

    def _passes(self, log: Log, ranges: FrameRanges) -> NDArray[np.bool_]:
        passes = np.ones(len(ranges.first), bool)
        noise = 0.1 if self.speed_noise_tolerance is None else self.speed_noise_tolerance
        if self.ego_displacement_minimum_m is not None:
            passes &= motion.path_length(log, ranges) >= self.ego_displacement_minimum_m
        if self.ego_start_speed_threshold is not None:
            passes &= motion.speed_edges(log, ranges, self.ego_start_speed_threshold, noise)[0]
        if self.ego_stop_speed_threshold is not None:
            passes &= motion.speed_edges(log, ranges, self.ego_stop_speed_threshold, noise)[1]
        if self._token_set is not None and (fraction := self.fraction_in_token_set_threshold) is not None:
            inside = [token in self._token_set for token in log.tokens]
            for at, (first, stop, step) in enumerate(zip(ranges.first, ranges.stop, ranges.step)):
                window = inside[first:stop:step]
                if fraction == 1:
                    passes[at] &= sum(window) == len(window) == len(self._token_set)
                else:
                    passes[at] &= sum(window) / max(len(window), 1) > fraction
        return passes

    def _select(self, table: pa.Table) -> NDArray[np.bool_]:
        if not len(table):
            return np.zeros(0, bool)
        for name, tag in ("scenario_types", "type"), ("map_names", "map"):
            _tell_absent(name, getattr(self, name), table[tag])
        mask: NDArray[np.bool_] = table["_candidate"].to_numpy()
        if self._given(*_LIMITS):
            mask = thin(
                table,
                mask,
                per_type=self.num_scenarios_per_type,
                total=self.limit_total_scenarios,
                seconds=self.timestamp_threshold_s,
                seed=self.seed if self.shuffle else None,
            )
        passes: NDArray[np.bool_] = table["_passes"].to_numpy()
        return mask & passes


def _tell_absent(option: str, wanted: list[str] | None, column: pa.ChunkedArray) -> None:
    """A misspelt name would only make the cache smaller."""
    present = set(column.unique().to_pylist()) if wanted else set()
    if absent := [name for name in wanted or () if name not in present]:
        names = show_some(list(map(repr, absent)))
        say(f"Warning: {option} names {names}, which no scenario has.{show_closest(absent[0], present)}")


def _tokens(tokens: list[str], source: str) -> dict[str, None]:
    """A set that keeps an order, so the job's attributes are the same in every process."""
    for token in tokens:
        if not isinstance(token, str) or not re.fullmatch("[0-9a-fA-F]{16}", token):
            raise fc.UsageError(f"{source} should hold tokens, each a text of 16 hex digits; got {token!r:.100}.")
    return dict.fromkeys(sorted(token.lower() for token in tokens))


def _read_token_set(path: str) -> dict[str, None]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            tokens = json.load(file)
    except (OSError, ValueError) as error:
        raise fc.UsageError(f"Cannot read token_set_path {path} as JSON: {error}.") from None
    if not isinstance(tokens, list) or not tokens:
        raise fc.UsageError(f"token_set_path {path} should hold a JSON list of tokens, and not an empty one.")
    return _tokens(tokens, f"token_set_path {path}")
