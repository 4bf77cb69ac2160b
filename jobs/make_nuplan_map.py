"""Write synthetic logs in nuPlan's format, and a map along their drives. Needs shapely and pyproj.

    python jobs/make_nuplan_map.py OUT_DIR [--seed 0] [--logs 4] [--seconds 56] [--agents 9]

OUT_DIR/logs gets the logs of make_nuplan_logs.py, with routes and traffic lights on the map in OUT_DIR/maps. Each
drive becomes a road of two lanes, with a junction every 55 m: a stop line, a crosswalk, and a side road that is not
on the route. A junction's lights are red while the ego is slow before it.
"""

import argparse
import itertools
import json
import sqlite3
import struct
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import pyproj
import shapely

sys.path.append(str(Path(__file__).resolve().parent.parent))  # so that this runs as a script, too

from jobs.make_nuplan_logs import CITIES, make_log, write_log

# A point is the complex number x + iy, and a path has one for each metre.
BLOCK, JUNCTION, LANE_WIDTH = 40, 15, 3.5
SIDES = ["left_boundary_fid", "right_boundary_fid"]
LAYERS = {
    "lanes_polygons": ["lane_fid", "lane_group_fid", *SIDES, "speed_limit_mps"],
    "lane_connectors": ["exit_lane_fid", "entry_lane_fid", "lane_group_connector_fid", "speed_limit_mps"],
    "gen_lane_connectors_scaled_width_polygons": ["lane_connector_fid", *SIDES],
    "baseline_paths": ["lane_fid", "lane_connector_fid"],
    "boundaries": [],
    "lane_groups_polygons": [],
    "lane_group_connectors": ["from_lane_group_fid", "to_lane_group_fid"],
    "stop_polygons": ["stop_polygon_type_fid"],
    "crosswalks": [],
    "intersections": [],
}


def beside(path, metres):
    """The path, moved to its left."""
    ahead = np.gradient(path)
    return path + 1j * metres * ahead / np.abs(ahead)


def line(path):
    return shapely.linestrings(path.real, path.imag)


def strip(path, left, right):
    outline = np.concatenate([beside(path, left), beside(path, right)[::-1]])
    return shapely.Polygon(np.column_stack([outline.real, outline.imag]))


def both_lanes(path):
    """The ego's lane is centred on the path, and the other lies to its left."""
    return strip(path, 1.5 * LANE_WIDTH, -0.5 * LANE_WIDTH)


class CityMap:
    def __init__(self):
        self.rows = defaultdict(list)
        self.ids = itertools.count(1)

    def add(self, layer, geometry, *columns, fid=None):
        fid = fid or next(self.ids)
        self.rows[layer].append((fid, geometry, *columns))
        return fid

    def add_sides(self, centre):
        return [self.add("boundaries", line(beside(centre, side * LANE_WIDTH / 2))) for side in (1, -1)]

    def add_block(self, path):
        """Its id, and those of its lanes."""
        block = self.add("lane_groups_polygons", both_lanes(path))
        lanes = [next(self.ids), next(self.ids)]
        for lane, centre in zip(lanes, (path, beside(path, LANE_WIDTH))):
            area = strip(centre, LANE_WIDTH / 2, -LANE_WIDTH / 2)
            self.add("lanes_polygons", area, lane, block, *self.add_sides(centre), 15.0, fid=lane)
            self.add("baseline_paths", line(centre), lane, None)
        return block, lanes

    def connect(self, path, before, after):
        """Joins two results of `add_block`, and gives the like for the connector."""
        block = self.add("lane_group_connectors", both_lanes(path), before[0], after[0])
        lanes = []
        for centre, source, target in zip((path, beside(path, LANE_WIDTH)), before[1], after[1]):
            lanes.append(self.add("lane_connectors", line(centre), source, target, block, None))
            area = strip(centre, LANE_WIDTH / 2, -LANE_WIDTH / 2)
            self.add("gen_lane_connectors_scaled_width_polygons", area, lanes[-1], *self.add_sides(centre))
            self.add("baseline_paths", line(centre), None, lanes[-1])
        return block, lanes

    def add_road(self, path):
        """The ids of the route's blocks, and for each junction those of its lane connectors."""
        before = self.add_block(path[: BLOCK + 1])
        route, junctions = [before[0]], []
        for number, start in enumerate(range(BLOCK, len(path) - BLOCK - JUNCTION, BLOCK + JUNCTION)):
            end = start + JUNCTION
            after = self.add_block(path[end : end + BLOCK + 1])
            block, lanes = self.connect(path[start : end + 1], before, after)
            side = side_road(path[start], path[start + 1] - path[start], turn=(-1) ** number * np.pi / 2)
            self.connect(side[: JUNCTION + 1], before, self.add_block(side[JUNCTION:]))
            self.add("stop_polygons", both_lanes(path[start - 1 : start + 1]), 2)  # the type of a traffic light's
            self.add("crosswalks", strip(path[start + 1 : start + 5], 2 * LANE_WIDTH, -LANE_WIDTH))
            self.add("intersections", both_lanes(path[start : end + 1]))
            route += [block, after[0]]
            junctions.append(lanes)
            before = after
        return route, junctions


def side_road(start, ahead, turn):
    headings = np.minimum(np.arange(JUNCTION + BLOCK) / JUNCTION, 1) * turn
    return start + np.append(0, np.cumsum(ahead * np.exp(1j * headings)))


def road_along(drive):
    """The drive with a straight run at each end, and how far along that road each frame is."""
    driven = np.append(0, np.cumsum(np.abs(np.diff(drive))))
    path = np.interp(np.arange(driven[-1]), driven, drive)
    run = np.arange(1, BLOCK + JUNCTION + 1)
    before, after = path[0] - run[::-1] * (path[1] - path[0]), path[-1] + run * (path[-1] - path[-2])
    return np.concatenate([before, path, after]), driven + len(run)


def lay_road(city, log):
    """Adds a road to the city, and gives the log's rows their routes and lights on it."""
    poses = {token: (x + 1j * y, speed) for token, _, x, y, _, _, _, _, _, speed, *_ in log["ego_pose"]}
    frames = sorted(log["lidar_pc"], key=lambda frame: frame[-1])
    drive, speeds = zip(*(poses[frame[3]] for frame in frames))
    path, metres = road_along(np.array(drive))
    route, junctions = city.add_road(path)
    log["scene"] = [(*scene[:-1], " ".join(map(str, route))) for scene in log["scene"]]
    upcoming = np.minimum(metres // (BLOCK + JUNCTION), len(junctions) - 1).astype(int)
    lights = [
        (frame[0], lane, "red" if speed < 5 else "green")
        for frame, speed, junction in zip(frames, speeds, upcoming)
        for lane in junctions[junction]
    ]
    log["traffic_light_status"] = [(number.to_bytes(8, "big"), *light) for number, light in enumerate(lights)]


def write_geopackage(path, city, epsg):
    to_degrees = pyproj.Transformer.from_crs(epsg, 4326, always_xy=True).transform

    def blob(geometry):
        in_degrees = shapely.transform(geometry, lambda metres: np.column_stack(to_degrees(*metres.T)))
        return struct.pack("<2sBBi", b"GP", 0, 1, 4326) + shapely.to_wkb(in_degrees)  # a header with no envelope

    path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(
            f"""
            PRAGMA application_id = {int.from_bytes(b"GPKG", "big")};
            PRAGMA user_version = 10200;
            CREATE TABLE gpkg_spatial_ref_sys (srs_name, srs_id, organization, organization_coordsys_id, definition);
            CREATE TABLE gpkg_contents (
                table_name, data_type, identifier, description, min_x, min_y, max_x, max_y, srs_id
            );
            CREATE TABLE gpkg_geometry_columns (table_name, column_name, geometry_type_name, srs_id, z, m);
            CREATE TABLE meta (fid INTEGER PRIMARY KEY, key TEXT, value TEXT);
            INSERT INTO meta VALUES (1, 'projectedCoordSystem', 'epsg:{epsg}');
            INSERT INTO gpkg_contents (table_name, data_type) VALUES ('meta', 'attributes');
            """
        )
        wgs84 = pyproj.CRS(4326).to_wkt("WKT1_GDAL")
        db.execute("INSERT INTO gpkg_spatial_ref_sys VALUES ('WGS 84', 4326, 'EPSG', 4326, ?)", [wgs84])
        for layer, columns in LAYERS.items():
            typed = [f"{column} {'INTEGER' if column.endswith('_fid') else 'REAL'}" for column in columns]
            db.execute(f"CREATE TABLE {layer} ({', '.join(['fid INTEGER PRIMARY KEY', 'geom GEOMETRY', *typed])})")
            db.execute(
                "INSERT INTO gpkg_contents (table_name, data_type, srs_id) VALUES (?, 'features', 4326)", [layer]
            )
            db.execute("INSERT INTO gpkg_geometry_columns VALUES (?, 'geom', 'GEOMETRY', 4326, 0, 0)", [layer])
            rows = [(fid, blob(geometry), *values) for fid, geometry, *values in city.rows[layer]]
            db.executemany(f"INSERT INTO {layer} VALUES ({', '.join('?' * (2 + len(columns)))})", rows)


def write_logs_and_maps(out_dir, *, logs=4, seconds=56, agents=9, seed=0):
    """Returns the two folders, which must not exist yet."""
    log_folder, map_folder = Path(out_dir, "logs"), Path(out_dir, "maps")
    log_folder.mkdir(parents=True)
    map_folder.mkdir()
    cities = {name: CityMap() for name, *_ in CITIES}
    for number in range(logs):
        name, log = make_log(seed, number, seconds, agents)
        lay_road(cities[log["log"][0][-1]], log)
        write_log(log_folder / f"{name}.db", log, index=False)
    for name, epsg, *_ in CITIES:
        write_geopackage(map_folder / name / "1" / "map.gpkg", cities[name], epsg)
    (map_folder / "nuplan-maps-v1.0.json").write_text(json.dumps({name: {"version": "1"} for name in cities}))
    return log_folder, map_folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=int, default=4, help="number of logs")
    parser.add_argument("--seconds", type=int, default=56, help="length of each log")
    parser.add_argument("--agents", type=int, default=9, help="most objects in one frame")
    args = parser.parse_args()
    if args.seconds < 20 or min(args.seed, args.logs, args.agents) < 0:
        parser.error("--seconds must be 20 or more, and the other numbers not negative")
    try:
        print(*write_logs_and_maps(**vars(args)), sep="\n")
    except FileExistsError as error:
        parser.error(f"{error.filename} already exists")


if __name__ == "__main__":
    main()
