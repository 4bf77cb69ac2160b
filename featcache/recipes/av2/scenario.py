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
from featcache.recipes.av2.road import Road, parse_road, places_among
from featcache.recipes.common.dataset_files import read
from featcache.recipes.common.geometry import Array

HISTORY, STEPS = 50, 110  # at 10 Hz
NOW = HISTORY - 1  # the last observed step
SCORED = 2  # categories: fragment, unscored, scored, focal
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
STATE = ("position_x", "position_y", "heading", "velocity_x", "velocity_y")
COLUMNS = (*STATE, "track_id", "object_type", "object_category", "timestep", "scenario_id", "focal_track_id", "city")


@dataclass(frozen=True)
class Av2Scenario:
    """T tracks in the order of their file, and the map."""

    id: str
    city: str
    focal: int  # the focal track's place among the tracks
    track_ids: list[str]
    types: Array  # (T,), places in TYPES
    categories: Array  # (T,)
    states: Array  # (T, STEPS, 5), as in STATE
    valid: Array  # (T, STEPS)
    last_observed: int  # the step after which the file says that the future begins
    road: Road


def map_path(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{folder}/log_map_archive_{name.removeprefix('scenario_').removesuffix('.parquet')}.json"


def read_scenario(path: str, lane_points: int, *, with_details: bool) -> Av2Scenario:
    try:
        tracks = _tracks(read(path, "a scenario"))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise fc.Error(
            f"{path} cannot be read as an Argoverse 2 forecasting scenario: {str(error).rstrip('.')}. "
            "Download it again, or leave it out of --inputs."
        ) from None
    try:
        archive = json.loads(read(map_path(path), "the scenario's map"))
        road = parse_road(archive, lane_points, with_details=with_details)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise fc.Error(f"{map_path(path)} is cut off, or is no Argoverse 2 map: {cause}. Download it again.") from None
    return Av2Scenario(**tracks, road=road)


def _tracks(data: bytes) -> dict[str, Any]:
    file = pq.ParquetFile(pa.BufferReader(data))
    missing = [name for name in COLUMNS if name not in file.schema_arrow.names]
    if missing:
        raise ValueError(f"it lacks the columns {', '.join(missing)}")
    table = file.read([name for name in (*COLUMNS, "observed") if name in file.schema_arrow.names], use_threads=False)
    if not len(table) or any(table[name].null_count for name in COLUMNS):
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
    if focal not in track_ids or not valid[track_ids.index(focal), NOW]:
        raise ValueError(f"the focal track {focal} has no row at timestep {NOW}")

    first = table.take(np.unique(track, return_index=True)[1])
    return {
        "id": str(table["scenario_id"][0].as_py()),
        "city": table["city"][0].as_py(),
        "focal": track_ids.index(focal),
        "track_ids": track_ids,
        "types": places_among(first["object_type"].to_pylist(), TYPES, "object_type"),
        "categories": np.array(first["object_category"].to_pylist(), np.int64),
        "states": states,
        "valid": valid,
        "last_observed": _last_observed(table, step),
    }


def _last_observed(table: pa.Table, step: Array) -> int:
    """NOW, for a file that does not mark where its past ends."""
    if "observed" not in table.column_names:
        return NOW
    observed = step[table["observed"].to_numpy().astype(bool)]
    return int(observed.max()) if len(observed) and observed.max() < step.max() else NOW
