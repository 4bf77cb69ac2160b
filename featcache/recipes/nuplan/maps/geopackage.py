"""The rows of one city's GeoPackage, which is a SQLite file."""

from __future__ import annotations

import hashlib
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import featcache as fc
from featcache.recipes.nuplan.database import open_read_only

_SIDES = ("left_boundary_fid", "right_boundary_fid")
CONNECTOR_POLYGONS = "gen_lane_connectors_scaled_width_polygons"
_LAYERS = {  # those that are read, with their columns beside the id and the geometry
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
_ENVELOPE_BYTES = (0, 32, 48, 48, 64)  # by the code in a geometry's header


class MapTable(NamedTuple):
    """One layer, in the order of its ids. None stands for NULL."""

    crs: str
    columns: dict[str, list[Any]]  # `fid` among them
    wkb: list[bytes | None]


class GeoPackage:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with closing(open_read_only(str(path), str(path), "no nuPlan map. Copy or download it again")) as db:
                self.projection = self._read_projection(db)
                self.tables = {name: self._read_table(db, name) for name in _LAYERS}
        except sqlite3.DatabaseError as error:
            raise self.damaged(str(error)) from None
        except OSError as error:
            raise fc.Error(f"Cannot read the map {path}: {error.strerror}. Copy or download it there.") from None

    def damaged(self, cause: str) -> fc.Error:
        return fc.Error(f"{self.path} is damaged or no nuPlan map: {cause}. Copy or download it again.")

    def digest(self) -> str:
        """Of all that is read, so neither the file's time nor its raster layers count."""
        found = hashlib.sha256(self.projection.encode())
        for table in self.tables.values():
            found.update(ascii((table.crs, table.columns)).encode())
            for geometry in table.wkb:
                found.update(geometry or b"NULL")
        return found.hexdigest()[:24]

    def _read_projection(self, db: sqlite3.Connection) -> str:
        row = db.execute("SELECT value FROM meta WHERE key = 'projectedCoordSystem'").fetchone()
        if row is None:
            raise self.damaged("its table `meta` names no projectedCoordSystem")
        return str(row[0])

    def _read_table(self, db: sqlite3.Connection, name: str) -> MapTable:
        layer = db.execute(
            "SELECT column_name, organization, organization_coordsys_id, definition FROM gpkg_geometry_columns"
            " JOIN gpkg_spatial_ref_sys USING (srs_id) WHERE table_name = ?",
            (name,),
        ).fetchone()
        if layer is None:
            raise self.damaged(f"it lacks the layer {name}")
        geometry, authority, code, definition = layer
        # An id may be stored as text or as a float.
        casts = [f"CAST({column} AS {'INTEGER' if column.endswith('_fid') else 'REAL'})" for column in _LAYERS[name]]
        rows = db.execute(
            f"SELECT {', '.join([f'[{geometry}]', 'rowid', *casts])} FROM {name} ORDER BY rowid"
        ).fetchall()
        columns = {column: [row[at] for row in rows] for at, column in enumerate(("fid", *_LAYERS[name]), start=1)}
        crs = f"EPSG:{code}" if str(authority).upper() == "EPSG" else str(definition)
        return MapTable(crs, columns, [self._wkb(row[0], name, row[1]) for row in rows])

    def _wkb(self, blob: object, layer: str, fid: int) -> bytes | None:
        """A geometry without its GeoPackage header."""
        if blob is None:
            return None
        if isinstance(blob, bytes) and len(blob) > 8 and blob.startswith(b"GP"):
            envelope = blob[3] >> 1 & 0b111
            if envelope < len(_ENVELOPE_BYTES):
                return blob[8 + _ENVELOPE_BYTES[envelope] :]
        raise self.damaged(f"the geometry of {fid} in {layer} cannot be read")
