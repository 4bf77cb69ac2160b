"""Writes a small Argoverse 2 scenario with its map."""

import json
import math

import pyarrow as pa
import pyarrow.parquet as pq

# id: type, category, steps, and the position at step 49. All drive north at 10 m/s; the bus drives west.
TRACKS = {
    "AV": ("vehicle", 1, range(110), (1000, 1970)),
    "7": ("bus", 2, range(110), (995, 2000)),
    "gone": ("cyclist", 0, range(20), (1001, 2000)),
    "42": ("vehicle", 3, range(110), (1000, 2000)),
    "blinks": ("pedestrian", 0, [3, 48, 49, 60], (1000, 2010)),
    "late": ("static", 0, range(70, 110), (1002, 2000)),
}


def line(*points, z=5.0):
    return [{"x": x, "y": y, "z": z} for x, y in points]


def write_scenario(split, name, last_step=109, tracks=TRACKS):
    rows = []
    for track, (kind, category, steps, (x, y)) in tracks.items():
        heading, vx, vy = (math.pi, -10.0, 0.0) if kind == "bus" else (math.pi / 2, 0.0, 10.0)
        rows += [
            {
                "observed": step < 50,
                "track_id": track,
                "object_type": kind,
                "object_category": category,
                "timestep": step,
                "position_x": x + vx * (step - 49) / 10,
                "position_y": y + vy * (step - 49) / 10,
                "heading": heading,
                "velocity_x": vx,
                "velocity_y": vy,
                "scenario_id": name,
                "focal_track_id": "42",
                "city": "palo-alto",
            }
            for step in steps
            if step <= last_step
        ]
    lanes = {
        str(y): {
            "left_lane_boundary": line((998, y), (998, y + 1), (998, y + 1), (998, y + 18)),
            "right_lane_boundary": line((1002, y), (1002, y + 18)),
            "lane_type": kind,
            "is_intersection": kind == "BIKE",
        }
        for y, kind in [(2500, "VEHICLE"), (2020, "BIKE")]
    }
    crossings = {"1": {"edge1": line((990, 2030), (1010, 2030)), "edge2": line((990, 2033), (1010, 2033))}}
    folder = split / name
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows[::-1]), folder / f"scenario_{name}.parquet", row_group_size=100)
    archive = {"lane_segments": lanes, "pedestrian_crossings": crossings, "drivable_areas": {}}
    (folder / f"log_map_archive_{name}.json").write_text(json.dumps(archive))
    return folder / f"scenario_{name}.parquet"
