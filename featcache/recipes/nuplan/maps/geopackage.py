"""The rows of one city's GeoPackage, which is a SQLite file."""

from __future__ import annotations

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import featcache as fc
from featcache.recipes.nuplan.database import open_read_only

_SIDES = ("left_boundary_fid", "right_boundary_fid")
CONNECTOR_POLYGONS = "gen_lane_connectors_scaled_width_polygons"
_LAYERS = {  # those that are read, with their columns beside `fid` and `geom`
    "lanes_polygons": ("lane_group_fid", *_SIDES, "speed_limit_mps"),
    "lane_connectors": ("lane_group_connector_fid", "exit_lane_fid", "entry_lane_fid", "speed_limit_mps"),
    CONNECTOR_POLYGONS: ("lane_connector_fid", *_SIDES),
    "baseline_paths": ("lane_fid", "lane_connector_fid"),
    "boundaries": (),
    "lane_groups_polygons": (),
    "lane_group_connectors": ("from_lane_group_fid", "to_lane_group_fid"),
    "stop_polygons": (),
    "crosswalks": (),
}
# A geometry's header has 8 bytes and then an envelope, whose size is coded in the fourth byte.
_HEADER_BYTES = {
    b"GP\0" + bytes([flags]): 8 + size
    for code, size in enumerate((0, 32, 48, 48, 64))
    for flags in range(32)
    if flags >> 1 & 0b111 == code
}

Columns = dict[str, list[Any]]  # of one layer, in the order of its ids; None stands for NULL


class GeoPackage:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with closing(open_read_only(str(path), str(path), "map", "Copy or download it again.")) as db:
                self.projection = self._read_projection(db)
                self.crs, geometry_columns = self._read_layers(db)
                self.layers = {name: _read_columns(db, name, geometry_columns[name]) for name in _LAYERS}
        except sqlite3.DatabaseError as error:
            raise self.damaged(str(error)) from None
        except OSError as error:
            raise fc.Error(f"Cannot read the map {path}: {error.strerror}. Copy or download it there.") from None

    def damaged(self, cause: str) -> fc.Error:
        return fc.Error(f"{self.path} is damaged, or is not a nuPlan map: {cause}. Copy or download it again.")

    def digest(self) -> str:
        """Of all that is read, so neither the file's time nor its other layers count."""
        found = hashlib.sha256(f"{self.crs} {self.projection}".encode())
        for columns in self.layers.values():
            found.update(json.dumps([values for name, values in columns.items() if name != "geom"]).encode())
            for blob in columns["geom"]:
                found.update(blob or b"NULL")
        return found.hexdigest()[:16]

    def wkb(self, layer: str) -> list[bytes | None]:
        """The layer's geometries without their GeoPackage headers."""
        try:
            return [None if blob is None else blob[_HEADER_BYTES[blob[:4]] :] for blob in self.layers[layer]["geom"]]
        except KeyError:
            raise self.damaged(f"a geometry in {layer} has no GeoPackage header") from None

    def _read_projection(self, db: sqlite3.Connection) -> str:
        row = db.execute("SELECT value FROM meta WHERE key = 'projectedCoordSystem'").fetchone()
        if row is None:
            raise self.damaged("its table `meta` names no projectedCoordSystem")
        return str(row[0])

    def _read_layers(self, db: sqlite3.Connection) -> tuple[str, dict[str, str]]:
        """The coordinate system of the geometries, and the name of their column in each layer."""
        rows = db.execute(
            "SELECT table_name, column_name, organization, organization_coordsys_id, definition"
            " FROM gpkg_geometry_columns JOIN gpkg_spatial_ref_sys USING (srs_id)"
        )
        columns = {}
        systems = set()
        for layer, column, authority, code, definition in rows:
            if layer in _LAYERS:
                columns[layer] = column
                systems.add(f"EPSG:{code}" if str(authority).upper() == "EPSG" else str(definition))
        if missing := [layer for layer in _LAYERS if layer not in columns]:
            raise self.damaged(f"it lacks the layer {missing[0]}")
        if len(systems) > 1:
            raise self.damaged("its layers are in several coordinate systems")
        return systems.pop(), columns


def _read_columns(db: sqlite3.Connection, layer: str, geometry: str) -> Columns:
    selected = {"fid": "rowid", "geom": f"CAST([{geometry}] AS BLOB)"}
    for name in _LAYERS[layer]:  # an id may be stored as text or as a float
        selected[name] = f"CAST(nullif({name}, '') AS {'INTEGER' if name.endswith('_fid') else 'REAL'})"
    rows = db.execute(f"SELECT {', '.join(selected.values())} FROM {layer} ORDER BY rowid").fetchall()
    return {name: [row[at] for row in rows] for at, name in enumerate(selected)}
