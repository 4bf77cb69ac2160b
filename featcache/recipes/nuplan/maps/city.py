"""One city's map, with its layers joined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import shapely

import featcache as fc
from featcache.recipes.nuplan.log import Route
from featcache.recipes.nuplan.maps.geopackage import CONNECTOR_POLYGONS, GeoPackage
from featcache.recipes.nuplan.maps.layer import Layer
from featcache.recipes.nuplan.maps.shapes import Polylines, Projection, Rows, Shapes, read_geometries

NO_BLOCK = np.iinfo(np.int64).min


class City:
    """`lanes` has the lanes and then the lane connectors. Each list or array of their properties follows its rows.

    A block is a roadblock or a roadblock connector, and is known by its id.
    """

    def __init__(self, package: GeoPackage) -> None:
        self._path = package.path
        self._project = Projection(package)
        self.stop_lines, self.stop_line_outlines = self._outlined(package, "stop_polygons")
        self.crosswalks, self.crosswalk_outlines = self._outlined(package, "crosswalks")
        self._join_lanes(package)
        self._join_blocks(package)

    def _layer(self, package: GeoPackage, *names: str) -> Layer:
        ids = [fid for name in names for fid in package.layers[name]["fid"]]
        return Layer(ids, Shapes(np.concatenate([read_geometries(package, name) for name in names]), self._project))

    def _outlined(self, package: GeoPackage, name: str) -> tuple[Layer, Polylines]:
        """With each polygon's exterior, closing vertex included. A polygon of several parts has none."""
        exteriors = shapely.get_exterior_ring(read_geometries(package, name))
        return self._layer(package, name), Polylines(exteriors, self._project)

    def _join_lanes(self, package: GeoPackage) -> None:
        lanes, connectors, polygons, baselines, boundaries = (
            package.layers[name]
            for name in ("lanes_polygons", "lane_connectors", CONNECTOR_POLYGONS, "baseline_paths", "boundaries")
        )
        self.first_connector = len(lanes["fid"])
        polygon_rows = _rows_of(connectors["fid"], polygons["lane_connector_fid"])
        lane_areas = read_geometries(package, "lanes_polygons")
        connector_areas = _picked(read_geometries(package, CONNECTOR_POLYGONS), polygon_rows)
        self.lanes = Layer(
            lanes["fid"] + connectors["fid"],
            shapes=Shapes(np.concatenate([lane_areas, read_geometries(package, "lane_connectors")]), self._project),
            areas=Shapes(np.concatenate([lane_areas, connector_areas]), self._project),
        )

        centre_rows = np.append(
            _rows_of(lanes["fid"], baselines["lane_fid"]), _rows_of(connectors["fid"], baselines["lane_connector_fid"])
        )
        self.centres = Polylines(_picked(read_geometries(package, "baseline_paths"), centre_rows), self._project)
        sides = read_geometries(package, "boundaries")
        side_rows = (
            _rows_of([*lanes[side], *_picked(polygons[side], polygon_rows)], boundaries["fid"])
            for side in ("left_boundary_fid", "right_boundary_fid")
        )
        self.lefts, self.rights = (Polylines(_picked(sides, rows), self._project) for rows in side_rows)

        blocks = lanes["lane_group_fid"] + connectors["lane_group_connector_fid"]
        self.lane_blocks = np.array([NO_BLOCK if block is None else block for block in blocks], np.int64)
        self.speed_limits = np.array(lanes["speed_limit_mps"] + connectors["speed_limit_mps"], np.float64)  # or NaN
        # A connector's lanes, as rows. -1 stands for none.
        self.predecessors = _rows_of([None] * self.first_connector + connectors["exit_lane_fid"], lanes["fid"])
        self.successors = _rows_of([None] * self.first_connector + connectors["entry_lane_fid"], lanes["fid"])
        self.block_lanes: dict[int, list[int]] = {}
        for row, block in enumerate(self.lane_blocks.tolist()):
            self.block_lanes.setdefault(block, []).append(row)

    def _join_blocks(self, package: GeoPackage) -> None:
        self._blocks = self._layer(package, "lane_groups_polygons", "lane_group_connectors")
        self.roadblocks = self._layer(package, "lane_groups_polygons")
        self.block_connectors = self._layer(package, "lane_group_connectors")
        links = package.layers["lane_group_connectors"]
        self.connector_rows = {link: row for row, link in enumerate(links["fid"])}
        self.block_rows: dict[int | str, list[int]] = {}
        for row, block in enumerate(self._blocks.ids.tolist()):
            self.block_rows.setdefault(block, []).append(row)
        self.following: dict[int, list[int]] = {}
        self.preceding: dict[int, list[int]] = {}
        for link, before, after in zip(links["fid"], links["from_lane_group_fid"], links["to_lane_group_fid"]):
            for source, target in ((before, link), (link, after)):
                if source is not None and target is not None:
                    self.following.setdefault(source, []).append(target)
                    self.preceding.setdefault(target, []).append(source)

    def blocks_near(self, point: complex, radius: float) -> list[int]:
        blocks: list[int] = self._blocks.ids[self._blocks.near(point, radius)].tolist()
        return blocks

    def route_blocks_near(self, route: Route, point: complex, radius: float) -> set[int]:
        """Those of `blocks_near` that are on the route, without a look at the others."""
        rows = np.array([row for block in route for row in self.block_rows.get(block, ())], np.intp)
        return set(self._blocks.ids[self._blocks.near_among(rows, point, radius)].tolist())

    def nearest_blocks(self, point: complex) -> list[int]:
        layers = (self.roadblocks, self.block_connectors)
        return [block for layer in layers for block in layer.ids[layer.nearest(point)].tolist()]

    def lanes_of(self, blocks: Iterable[Any]) -> Rows:
        return np.array([row for block in blocks for row in self.block_lanes.get(block, ())], np.intp)

    def overlap(self, connector: int, others: Sequence[int]) -> float:
        """The most square metres that a roadblock connector shares with one of the others."""
        areas = self.block_connectors.areas[np.array([self.connector_rows[link] for link in (connector, *others)])]
        try:
            with np.errstate(invalid="ignore"):  # GEOS 3.11 sets that flag for polygons that lie apart
                shared = shapely.area(shapely.intersection(areas[1:], areas[0]))
        except shapely.errors.GEOSException as error:
            raise self.lacks(
                f"valid polygon for the roadblock connector {connector} or one near it ({error})"
            ) from None
        return float(np.nan_to_num(shared).max(initial=0))

    def require(self, present: Any, layer: Layer, rows: Rows, what: str) -> None:
        """Fail the sample unless each of these rows has its `what`. Faults elsewhere in the map do no harm."""
        if not present.all():
            raise self.lacks(f"usable {what} {layer.ids[rows[present.argmin()]]}")

    def lacks(self, what: str) -> fc.Error:
        return fc.Error(f"{self._path} has no {what}. The samples that need it fail until the map is mended.")


def _rows_of(wanted: Sequence[int | None], ids: Sequence[int | None]) -> Rows:
    """The row that has each wanted id, or -1 unless exactly one has."""
    rows = {key: row for row, key in enumerate(ids)}
    rows[None] = -1
    if len(rows) <= len(ids) - ids.count(None):
        rows.update({key: -1 for key, count in Counter(ids).items() if count > 1})
    return np.array([rows.get(key, -1) for key in wanted], np.intp)


def _picked(values: Any, rows: Rows) -> Any:
    """The row -1 gives None."""
    return np.append(np.asarray(values, object), [None])[rows]
