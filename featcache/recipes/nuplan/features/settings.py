"""The job's settings for the map features. The defaults are those of the models that use them."""

# ruff: noqa: RUF009
# (`setting` returns a dataclass field, which the rule cannot see.)

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Optional, Union

from featcache.recipes.common.extras import require
from featcache.recipes.nuplan.features.plantf import PlanTFSettings
from featcache.recipes.nuplan.features.vector_map import VectorMapSettings
from featcache.recipes.nuplan.features.vector_set_map import MAX_ELEMENTS, MAX_POINTS, VectorSetMapSettings
from featcache.recipes.nuplan.filters.scenario_filter import setting

MapFeature = Union[VectorMapSettings, VectorSetMapSettings, PlanTFSettings]
_CLASSES: dict[str, type[MapFeature]] = {
    "vector_map": VectorMapSettings,
    "vector_set_map": VectorSetMapSettings,
    "plantf": PlanTFSettings,
}
# Each feature's settings, by their names in the job
MAP_FEATURES = {name: tuple(f"{name}_{own.name}" for own in fields(cls)) for name, cls in _CLASSES.items()}


def _limits(text: str, defaults: dict[str, int]) -> Any:
    return field(
        default_factory=defaults.copy, metadata={"help": f"{text}, as JSON. Other layers keep their defaults."}
    )


@dataclass
class MapFeatureSettings:
    vector_map_radius: float = setting("Metres around the ego.", 50.0, compare=True)
    vector_map_scales: Optional[tuple[int, ...]] = setting(
        "Connect segments this many hops apart.", (1, 2, 3, 4), compare=True
    )
    vector_set_map_radius: float = setting("Metres around the ego.", 35.0, compare=True)
    vector_set_map_layers: tuple[str, ...] = setting("The map layers to include.", tuple(MAX_ELEMENTS), compare=True)
    vector_set_map_max_elements: dict[str, int] = _limits("The most elements in each layer", MAX_ELEMENTS)
    vector_set_map_max_points: dict[str, int] = _limits("The points of an element in each layer", MAX_POINTS)
    vector_set_map_interpolation: Optional[str] = setting(
        "How lines are resampled: linear, area or none.", "linear", compare=True
    )
    plantf_radius: float = setting("Metres around the ego.", 100.0, compare=True)
    plantf_max_agents: int = setting("The most agents beside the ego.", 32, compare=True)
    plantf_history_horizon: float = setting("Seconds before the present.", 2.0, compare=True)
    plantf_future_horizon: float = setting("Seconds after the present.", 8.0, compare=True)
    plantf_sample_interval: float = setting("Seconds between two steps.", 0.1, compare=True)
    plantf_float32: bool = setting(
        "Store float32, which the model trains on, in place of float64.", False, compare=True
    )
    # planTF takes a crosswalk's direction from shapely, whose versions differ in it. A cache must not mix them.
    crosswalk_corners: Optional[str] = field(default=None, init=False, repr=False, compare=False)

    def _normalise(self) -> None:
        """Equal settings must be spelled alike, since a feature's identity is made of them."""
        if self.vector_map_scales is not None:
            self.vector_map_scales = tuple(dict.fromkeys(self.vector_map_scales))
        self.vector_set_map_layers = tuple(dict.fromkeys(self.vector_set_map_layers))
        self.vector_set_map_max_elements = {**MAX_ELEMENTS, **self.vector_set_map_max_elements}
        self.vector_set_map_max_points = {**MAX_POINTS, **self.vector_set_map_max_points}

    def _map_feature(self, name: str) -> MapFeature:
        if name == "plantf":
            require("nuplan", "shapely", "pyproj")
            from featcache.recipes.nuplan.maps.shapes import corner_order

            self.crosswalk_corners = corner_order()
        return _CLASSES[name](*(getattr(self, own) for own in MAP_FEATURES[name]))
