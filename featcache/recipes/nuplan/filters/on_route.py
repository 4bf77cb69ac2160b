"""The filter `ego_route_radius`, which alone needs the map."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from featcache.recipes.nuplan.features.vector_map import sees_route
from featcache.recipes.nuplan.filters.scenario_filter import ScenarioRow
from featcache.recipes.nuplan.log import Log, Route
from featcache.recipes.nuplan.native import finite

if TYPE_CHECKING:
    from featcache.recipes.nuplan.maps.city import City


def with_routes_checked(
    rows: list[ScenarioRow], log: Log, city: Callable[[], City], radius: float
) -> list[ScenarioRow]:
    """A row still passes only if a lane of its route is in reach. The map is not opened if no row passed before."""
    anchors: dict[Route, dict[int, int]] = {}  # by route, then by place in `rows`
    for place, row in enumerate(rows):
        if row.candidate and row.passes and row.anchor is not None:
            anchors.setdefault(log.route(row.frame), {})[place] = row.anchor
    checked = list(rows)
    for route, some in anchors.items():
        x, y = finite(log.ego[list(some.values()), :2], "an ego pose").T
        for place, sees in zip(some, sees_route(city(), route, x + 1j * y, radius).tolist()):
            checked[place] = rows[place]._replace(passes=sees)
    return checked
