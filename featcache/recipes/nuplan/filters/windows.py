"""The devkit's ScenarioMapping: which frames a scenario spans when `expand_scenarios` is false."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.recipes.nuplan.config import names, read_yaml, reading

# [duration in s, offset from the scenario's own frame in s, subsample ratio] by scenario type
Windows = Mapping[str, Sequence[float]]
OTHER = "*"  # stands for every type that a mapping does not name

_STOCK_TYPES = """
accelerating_at_ crosswalk stop_sign stop_sign_no_crosswalk traffic_light
accelerating_at_traffic_light_ with_lead without_lead
behind_ bike long_vehicle pedestrian_on_driveable pedestrian_on_pickup_dropoff
changing_ lane lane_to_left lane_to_right lane_with_lead lane_with_trail
crossed_by_ bike vehicle
following_lane_ with_lead with_slow_lead without_lead
high_ lateral_acceleration magnitude_jerk magnitude_speed
low_ magnitude_speed
medium_ magnitude_speed
near_ barrier_on_driveable construction_zone_sign high_speed_vehicle long_vehicle trafficcone_on_driveable
near_multiple_ bikes pedestrians vehicles
near_pedestrian_ at_pickup_dropoff on_crosswalk on_crosswalk_with_ego
on_ all_way_stop_intersection carpark intersection pickup_dropoff traffic_light_intersection
on_stopline_ crosswalk stop_sign traffic_light
starting_ high_speed_turn low_speed_turn left_turn right_turn u_turn
starting_ protected_cross_turn protected_noncross_turn unprotected_cross_turn unprotected_noncross_turn
starting_straight_ stop_sign_intersection_traversal traffic_light_intersection_traversal
stationary
stationary_ at_crosswalk at_traffic_light_with_lead at_traffic_light_without_lead in_traffic
stopping_ at_crosswalk with_lead at_traffic_light_with_lead at_traffic_light_without_lead
stopping_at_stop_sign_ no_crosswalk with_lead without_lead
traversing_ crosswalk intersection narrow_lane pickup_dropoff traffic_light_intersection
waiting_ for_pedestrian_to_cross
"""  # on each line, a prefix and its endings


def read_windows(path: str | None) -> dict[str, list[float]]:
    """The windows of a scenario mapping YAML, or without one the devkit's stock mapping."""
    if path is None:
        lines = map(str.split, _STOCK_TYPES.strip().splitlines())
        stock = {prefix + ending: [15.0, -3.0, 0.5] for prefix, *endings in lines for ending in endings or [""]}
        return {OTHER: [20.0, 0.0, 0.5], **dict(sorted(stock.items()))}
    options = read_yaml(path, "scenario_mapping", ["scenario_map", "subsample_ratio_override"])
    override, by_type = options.get("subsample_ratio_override") or 1, options.get("scenario_map") or {}
    with reading(path, "subsample_ratio_override", override, "1 over a whole number, such as 0.5"):
        windows = {OTHER: _window(20, 0, override)}
    with reading(path, "scenario_map", by_type, "a mapping from scenario types to lists"):
        entries = sorted(by_type.items())
    for kind, entry in entries:
        with reading(path, kind, entry, "[duration, offset] or [duration, offset, 1 over a whole number]"):
            windows[kind] = _window(*names(entry), *([override] if len(entry) == 2 else []))
    return windows


def _window(*numbers: str | float) -> list[float]:
    duration, offset, ratio = map(float, numbers)
    if not (duration > 0 and math.isfinite(duration + offset) and 0 < ratio <= 1 and (1 / ratio) % 1 <= 1e-3):
        raise ValueError
    return [duration, offset, ratio]


def window_of(windows: Windows, kind: str) -> Sequence[float]:
    return windows.get(kind, windows[OTHER])


class FrameRanges(NamedTuple):
    """Scenario i's iterations are the frames range(first[i], stop[i], step[i]). Features anchor on the first."""

    first: NDArray[np.int64]
    stop: NDArray[np.int64]
    step: NDArray[np.int64]
    ratio: NDArray[np.float64]


def frame_ranges(
    timestamps: NDArray[np.int64], frames: Sequence[int], types: Sequence[str], windows: Windows | None
) -> FrameRanges:
    """The frames of the scenarios at these frames of a log. Without `windows`, each is its own frame alone."""
    own = np.array(frames, np.int64)
    if windows is None:
        return FrameRanges(own, own + 1, np.ones_like(own), np.ones(len(own)))
    duration, offset, ratio = np.array([window_of(windows, kind) for kind in types], np.float64).reshape(-1, 3).T
    start = (timestamps[own] + offset * 1e6).astype(np.int64)
    end = (start + duration * 1e6).astype(np.int64)
    step = (1 / ratio).astype(np.int64)
    return FrameRanges(timestamps.searchsorted(start), timestamps.searchsorted(end, "right"), step, ratio)
