"""Reads an Argoverse 2 scenario and its map into arrays, in city coordinates."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import featcache as fc
from featcache.recipes.common.dataset_files import read
from featcache.recipes.common.geometry import Array

HISTORY, STEPS = 50, 110  # at 10 Hz
SCORED = 2  # categories: fragment, unscored, scored, focal
LANE_POINTS = 10
TYPES = (
    "vehicle",
    "pedestrian",
    "motorcyclist",
    "cyclist",
    "bus",
    "static",
    "background",
    "construction",
    "riderless_bicycle",
    "unknown",
)
LANE_TYPES = ("VEHICLE", "BIKE", "BUS")
STATE = ("position_x", "position_y", "heading", "velocity_x", "velocity_y")
COLUMNS = (*STATE, "track_id", "object_type", "object_category", "timestep", "scenario_id", "focal_track_id", "city")


@dataclass(frozen=True)
class Av2Scenario:
    """T tracks, L lanes and C crossings, each in the order of its file."""

    id: str
    city: str
    focal: int  # the focal track's place among the tracks
    track_ids: list[str]
    types: Array  # (T,), places in TYPES
    categories: Array  # (T,)
    states: Array  # (T, STEPS, 5), as in STATE
    valid: Array  # (T, STEPS)
    lanes: Array  # (L, LANE_POINTS, 2)
    lane_types: Array  # (L,), places in LANE_TYPES
    lane_is_intersection: Array  # (L,)
    crossings: Array  # (C, 4, 2), the corners in turn


def map_path(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{folder}/log_map_archive_{name.removeprefix('scenario_').removesuffix('.parquet')}.json"


def read_scenario(path: str) -> Av2Scenario:
    try:
        tracks = _tracks(read(path, "a scenario"))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise fc.Error(
            f"{path} cannot be read as an Argoverse 2 forecasting scenario: {str(error).rstrip('.')}. "
            "Download it again, or leave it out of --inputs."
        ) from None
    try:
        shapes = _shapes(json.loads(read(map_path(path), "the scenario's map")))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise fc.Error(f"{map_path(path)} is cut off, or is no Argoverse 2 map: {cause}. Download it again.") from None
    return Av2Scenario(**tracks, **shapes)


def _tracks(data: bytes) -> dict[str, Any]:
    file = pq.ParquetFile(pa.BufferReader(data))
    missing = [name for name in COLUMNS if name not in file.schema_arrow.names]
    if missing:
        raise ValueError(f"it lacks the columns {', '.join(missing)}")
    table = file.read(list(COLUMNS), use_threads=False)
    if not len(table) or any(column.null_count for column in table.columns):
        raise ValueError("it has no rows, or empty cells")
    if len(table["scenario_id"].unique()) > 1:
        raise ValueError("it holds several scenarios")

    ids = table["track_id"].cast(pa.string()).combine_chunks().dictionary_encode()
    track_ids, track, step = ids.dictionary.to_pylist(), ids.indices.to_numpy(), table["timestep"].to_numpy()
    if step.min() < 0 or step.max() >= STEPS:
        raise ValueError(f"its timesteps run from {step.min()} to {step.max()}, and the format's from 0 to {STEPS - 1}")
    states, valid = np.zeros((len(track_ids), STEPS, len(STATE))), np.zeros((len(track_ids), STEPS), bool)
    states[track, step] = np.stack([table[name].to_numpy() for name in STATE], axis=-1)
    valid[track, step] = True
    if valid.sum() != len(table):
        raise ValueError("a track has two rows for one timestep")
    focal = str(table["focal_track_id"][0].as_py())
    if focal not in track_ids or not valid[track_ids.index(focal), HISTORY - 1]:
        raise ValueError(f"the focal track {focal} has no row at timestep {HISTORY - 1}")

    first = table.take(np.unique(track, return_index=True)[1])
    return {
        "id": str(table["scenario_id"][0].as_py()),
        "city": table["city"][0].as_py(),
        "focal": track_ids.index(focal),
        "track_ids": track_ids,
        "types": _places(first["object_type"].to_pylist(), TYPES, "object_type"),
        "categories": np.array(first["object_category"].to_pylist(), np.int64),
        "states": states,
        "valid": valid,
    }


def _shapes(archive: dict[str, Any]) -> dict[str, Any]:
    lanes = list(archive["lane_segments"].values())
    # As in the av2 library, a centreline is the mean of the two boundaries, and a map may lack crossings.
    centres = [(_resample(lane["left_lane_boundary"]) + _resample(lane["right_lane_boundary"])) / 2 for lane in lanes]
    corners = [
        [
            (point["x"], point["y"])
            for point in (edge["edge1"][0], edge["edge1"][-1], edge["edge2"][-1], edge["edge2"][0])
        ]
        for edge in archive.get("pedestrian_crossings", {}).values()
    ]
    return {
        "lanes": np.array(centres, float).reshape(-1, LANE_POINTS, 2),
        "lane_types": _places([lane["lane_type"] for lane in lanes], LANE_TYPES, "lane_type"),
        "lane_is_intersection": np.array([lane["is_intersection"] for lane in lanes], bool),
        "crossings": np.array(corners, float).reshape(-1, 4, 2),
    }


def _resample(points: list[dict[str, float]]) -> Array:
    """(LANE_POINTS, 2): x and y of points evenly spaced along a line in space."""
    xyz = np.array([(point["x"], point["y"], point["z"]) for point in points], float)
    along = np.concatenate([[0], np.linalg.norm(xyz[1:] - xyz[:-1], axis=1).cumsum()])
    stops = np.arange(LANE_POINTS) * (along[-1] / (LANE_POINTS - 1))
    return np.array([np.interp(stops, along, xyz[:, 0]), np.interp(stops, along, xyz[:, 1])]).T


def _places(values: list[str], names: tuple[str, ...], what: str) -> Array:
    for value in values:
        if value not in names:
            raise ValueError(f"the {what} {value!r} is none of {', '.join(names)}")
    return np.array([names.index(value) for value in values], np.int64)
