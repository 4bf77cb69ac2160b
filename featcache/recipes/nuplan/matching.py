"""Whether the builders that a model trains with are those that its cache was built with."""

from __future__ import annotations

import ast
import copy
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import featcache as fc
from featcache.dataset import stored
from featcache.dataset.source import Source
from featcache.format import layout
from featcache.format.fingerprint import Fingerprint, Kind, differences, show_differences
from featcache.format.plan import Identity, read_plan
from featcache.format.provenance import Provenance
from featcache.format.provenance.reader import read_all_provenance
from featcache.job.describe.attributes import HAS_PARTS, attributes_spelled, walk_attributes
from featcache.job.fingerprint.reach import reaches_of
from featcache.job.fingerprint.values import kind_of
from featcache.job.generators import is_generator
from featcache.job.identity import OBJECT, as_release_1, identities
from featcache.job.stages import Stages
from featcache.recipes.nuplan.features.settings import MAP_FEATURES
from featcache.recipes.nuplan.job import NuPlan
from featcache.recipes.nuplan.memos import written_in_use

# For each native feature: its settings, each with the attribute that the devkit's builder has for it.
_PAST = {"past_poses": "num_past_poses", "past_horizon": "past_time_horizon"}
_NATIVE = {
    "trajectory": {"future_poses": "_num_future_poses", "future_horizon": "_time_horizon"},
    "agents": {**_PAST, "object_type": "object_type"},
    "generic_agents": {**_PAST, "agent_features": "agent_features"},
    "vector_map": {"vector_map_radius": "_radius", "vector_map_scales": "_connection_scales"},
    "vector_set_map": {
        "vector_set_map_radius": "radius",
        "vector_set_map_layers": "map_features",
        "vector_set_map_max_elements": "max_elements",
        "vector_set_map_max_points": "max_points",
        "vector_set_map_interpolation": "interpolation_method",
    },
    "plantf": {
        f"plantf_{name}": name
        for name in ("radius", "max_agents", "history_horizon", "future_horizon", "sample_interval")
    },
}
STOCK_BUILDERS = {
    "trajectory": "EgoTrajectoryTargetBuilder",
    "agents": "AgentsFeatureBuilder",
    "generic_agents": "GenericAgentsFeatureBuilder",
    "vector_map": "VectorMapFeatureBuilder",
    "vector_set_map": "VectorSetMapFeatureBuilder",
    "plantf": "NuplanFeatureBuilder",
}
# What planTF's constructor sets whatever its arguments are, and so the native feature has no setting for.
_FIXED_IN_PLANTF = {
    "interested_objects_types": ["EGO", "VEHICLE", "PEDESTRIAN", "BICYCLE"],
    "polygon_types": ["LANE", "LANE_CONNECTOR", "CROSSWALK"],
    "width": 2.297,
    "length": 5.176,
}
_USE_BUILDERS = "Build the cache with `--set builders=FILE.py:NAME`."
_UNSET = ("None", "False", "0", "0.0", "[]")


class Mismatches(NamedTuple):
    differences: list[str]  # which are certain
    doubts: list[str]


def cached_name(name: str, builder: Any, features: Collection[str]) -> str:
    """The feature of a cache that stands for a builder's. planTF calls its own `feature`, as PLUTO does."""
    return "plantf" if name not in features and "plantf" in features and native_settings("plantf", builder) else name


def check_builders(dataset: fc.Dataset, builders: Mapping[str, Any]) -> None:
    """Refuses those whose settings differ from some cache's, and warns where there is cause to doubt."""
    builders = {cached_name(name, builder, dataset.features): builder for name, builder in builders.items()}
    for source in _sources(dataset) if builders else ():
        records = _Records(source)
        found = {name: _compare(name, builder, records) for name, builder in builders.items()}
        if lines := [f"\n  {name}, {line}" for name, some in found.items() for line in some.differences]:
            raise fc.UsageError(
                f"{source.store.url} was built with other settings than these builders have:{''.join(lines)}\n"
                "Give the builders the cache's settings, or build it again with theirs and --rebuild."
            )
        if lines := [f"\n  {name}, {line}" for name, some in found.items() for line in some.doubts]:
            warnings.warn(f"{source.store.url} may not hold what these builders compute:{''.join(lines)}", stacklevel=3)


def _sources(dataset: fc.Dataset) -> list[Source]:
    """The caches that the view has samples of, if `nuplan` built them. A converted one knows nothing of builders."""
    sources = stored.sources(dataset)
    return list({source.footer.digest: source for source in sources if "timestamp" in source.footer.tags}.values())


class _Records:
    """What a cache says of the producers that its manifest serves. On a web server, that is only their ids."""

    def __init__(self, source: Source) -> None:
        self._store = source.store
        self.ids = source.footer.features

    @cached_property
    def _runs(self) -> list[Provenance]:
        with suppress(fc.Error, OSError):
            return read_all_provenance(self._store)
        return []

    @cached_property
    def _planned(self) -> list[Identity]:
        """Newest first. The manifest's may be older than the newest, while a rebuild is under way."""
        found: list[Identity] = []
        with suppress(fc.Error, OSError):
            for entry in sorted(self._store.entries(layout.PLANS), reverse=True):
                if entry.name.endswith(".plan") and not {known.id for known in found} >= set(self.ids.values()):
                    found += read_plan(self._store, entry.name).producers
        return found

    def identities(self, name: str) -> list[Identity]:
        """Newest first. There are several where --keep has said that they give the same."""
        ran = [found.identity for run in reversed(self._runs) for found in run.producers]
        recorded = [identity for identity in ran if identity.id == self.ids.get(name)]
        return recorded or [identity for identity in self._planned if identity.id == self.ids.get(name)]

    def fingerprints(self, name: str) -> list[Fingerprint]:
        ran = [found for run in reversed(self._runs) for found in run.producers]
        return [found.fingerprint for found in ran if found.identity.id == self.ids.get(name)]


def _compare(name: str, builder: Any, records: _Records) -> Mismatches:
    if name not in records.ids:
        return Mismatches([], [])
    if known := records.identities(name):
        findings = [_compare_with(identity, name, builder, records) for identity in known]
        return min(findings, key=lambda found: (bool(found.differences), bool(found.doubts)))
    if records.ids[name] in _likely_ids(name, builder):
        return Mismatches([], [])
    return Mismatches(
        [], ["its settings cannot be read here. To check them, open the cache from a disk or an object store."]
    )


def _compare_with(known: Identity, name: str, builder: Any, records: _Records) -> Mismatches:
    if known.code == OBJECT:
        found = _compare_attributes(known.settings, builder)
        return found if found.differences else _with_code(found, records.fingerprints(name), name, builder)
    if name in _NATIVE and known.settings.keys() >= _NATIVE[name].keys():
        return _compare_native(known.settings, name, builder)
    is_builders = "map_version" in known.settings and known.name is not None
    if not is_builders or known.code in {identity.code for identity in _as_release_1(name, builder)}:
        return Mismatches([], [])
    doubt = (
        f"an earlier release noted only a digest of the builder, which is not that of this {type(builder).__name__}. "
        "Run the cache's build again with these builders: it computes nothing if they are the same, and notes them."
    )
    return Mismatches([], [doubt])


def _compare_attributes(settings: Mapping[str, str], builder: Any) -> Mismatches:
    """An attribute's name starts with that of its class, which is left out of the comparison."""
    cls = type(builder).__name__
    cached_cls = next((name for name, text in settings.items() if text == HAS_PARTS and name.isidentifier()), cls)
    cached = {cls + name.removeprefix(cached_cls): text for name, text in settings.items() if _is_of(name, cached_cls)}
    spelled = attributes_spelled(builder)
    found = Mismatches([], [] if cached_cls == cls else [f"it was built by {cached_cls}, and this is {cls}"])
    changed = [name for name in cached | spelled if not _is_same(cached.get(name), spelled.get(name))]
    if not changed:
        return found
    values = {name: value for name, value, _ in walk_attributes(builder)}
    memos = written_in_use(values.values())
    for name in changed:
        if any(_is_of(name, other) for other in changed if other != name):
            continue
        before, now, value = cached.get(name), spelled.get(name), values.get(name)
        sides = [_shown(text) for text in (before, now)]
        line = f"{name}: {sides[0]} in the cache, {sides[1]} here" if sides[0] != sides[1] else f"{name} differs"
        is_path = isinstance(value, str) and os.sep in value
        if memos.intersection(re.findall(r"\.(\w+)", name)):
            is_setting_too = all(text and text not in _UNSET and _number(text) is not None for text in (before, now))
            found.doubts.extend([f"{line}; but the builder changes that as it is used"] if is_setting_too else [])
        elif is_path or (None in (before, now) and name.count(".") == 1 and "[" not in name):
            found.doubts.append(line)  # another mount point, or an attribute that only one version of the class has
        elif not _is_incidental(name, value):
            found.differences.append(line)
    return found


def _is_of(name: str, owner: str) -> bool:
    return name == owner or name.startswith((f"{owner}.", f"{owner}["))


def _is_incidental(name: str, value: object) -> bool:
    """A module's mode, the state of a random generator, a device or a count of workers."""
    is_seeded = isinstance(value, np.random.Generator)  # it is known by its seed, and the others by their states
    if name.endswith(".training") or (is_generator(value) and not is_seeded):
        return True
    return kind_of(name, value) is Kind.DEVICE or kind_of(name, 0) is Kind.PLACE


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _is_same(before: str | None, now: str | None) -> bool:
    """50 is the same as 50.0."""
    with suppress(ValueError, SyntaxError):
        return before == now or bool(ast.literal_eval(before or "") == ast.literal_eval(now or ""))
    return False


def _shown(text: str | None) -> str:
    return "absent" if text is None else "some value" if text == HAS_PARTS or text.startswith("#") else text


def _with_code(found: Mismatches, recorded: list[Fingerprint], name: str, builder: Any) -> Mismatches:
    """A constant in the builder's class is a setting. Other code may have been edited harmlessly."""
    try:
        mine = reaches_of(_stages(name, builder)).producers[0].fingerprint
    except fc.BuildError:  # its file has been edited since it was imported
        return found
    changes = [[change for change in differences(old, mine) if change.kind is None] for old in recorded]
    changed = min(changes, key=len, default=[])
    classes = tuple(f"{cls.__qualname__}." for cls in type(builder).__mro__)
    if constants := [change for change in changed if change.before and change.now and change.name.startswith(classes)]:
        return Mismatches([show_differences(constants)], [])
    if changed:
        doubt = f"its code has changed: {show_differences(changed)}. Build again with --rebuild, or with --keep."
        return Mismatches([], [*found.doubts, doubt])
    return found


def native_settings(name: str, builder: Any) -> dict[str, Any] | None:
    """The settings with which the native feature equals this builder's. None unless it is like the devkit's."""
    if name not in _NATIVE or not all(hasattr(builder, attribute) for attribute in _NATIVE[name].values()):
        return None
    if name == "plantf" and hasattr(builder, "build_reference_line"):  # PLUTO's, which has planTF's attributes too
        return None
    settings = {setting: getattr(builder, attribute) for setting, attribute in _NATIVE[name].items()}
    if "object_type" in settings:
        settings["object_type"] = getattr(settings["object_type"], "name", settings["object_type"])
    for setting in ("agent_features", "vector_map_scales", "vector_set_map_layers"):
        if settings.get(setting) is not None:
            settings[setting] = list(settings[setting])  # Hydra's lists are of its own class
    if name == "vector_set_map":
        for limit in ("vector_set_map_max_elements", "vector_set_map_max_points"):
            settings[limit] = {layer: settings[limit][layer] for layer in settings["vector_set_map_layers"]}
    return settings


def _compare_native(settings: Mapping[str, str], name: str, builder: Any) -> Mismatches:
    wanted = native_settings(name, builder)
    if wanted is None:
        doubt = f"it holds the native feature, and {type(builder).__name__} is not the devkit's builder for it."
        return Mismatches([], [f"{doubt} {_USE_BUILDERS}"])
    found = Mismatches([], [])
    if _is_altered(name, builder):
        found.doubts.append(
            f"it holds the native feature, and {type(builder).__name__} may compute something else. "
            "`featcache compare nuplan --set builders=…` shows whether it does."
        )
    for setting, value in wanted.items():
        cached = ast.literal_eval(settings[setting])
        if not _agree(cached, value):
            found.differences.append(f"{setting}: {cached!r} in the cache, {value!r} in {type(builder).__name__}")
    found.differences.extend(_unlike_plantf(builder) if name == "plantf" else ())
    return found


def _unlike_plantf(builder: Any) -> Iterator[str]:
    steps = {
        f"{side}_samples": int(getattr(builder, f"{side}_horizon") / builder.sample_interval)
        for side in ("history", "future")
    }
    for attribute, native in (_FIXED_IN_PLANTF | steps).items():
        value: Any = getattr(builder, attribute, native)
        value = [getattr(kind, "name", kind) for kind in value] if isinstance(native, list) else round(value, 6)
        if value != native:
            yield f"{attribute}: {native!r} in every native cache, {value!r} here. {_USE_BUILDERS}"


def _is_altered(name: str, builder: Any) -> bool:
    """Whether it is a subclass of the builder that the native feature stands for, or only resembles planTF's."""
    own, *bases = (cls.__name__ for cls in type(builder).__mro__)
    stock = STOCK_BUILDERS[name]
    return own != stock and (stock in bases or name == "plantf")


def _agree(cached: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return cached is not None and set(cached) == set(wanted)
    if isinstance(wanted, dict):  # the cache has limits for layers that it leaves out, too
        return all(cached.get(layer) == limit for layer, limit in wanted.items())
    return bool(cached == wanted)


def _stages(name: str, builder: Any, **settings: Any) -> Stages:
    """Of the job for this builder alone."""

    class Alone(NuPlan):
        def features(self) -> Any:  # training need not be able to import the devkit's scenarios
            return {name: self._feature_of(builder)}

    return Stages(Alone(**settings))


def _as_release_1(name: str, builder: Any, **settings: Any) -> list[Identity]:
    """The builder's identities in release 1, whose digest depended on whether a torch module was in training mode."""
    variants = [builder]
    if isinstance(vars(builder).get("training") if hasattr(builder, "__dict__") else None, bool):
        variants.append(copy.copy(builder))
        variants[1].training = not builder.training
    return [found for variant in variants for found in as_release_1(_stages(name, variant, **settings), name)]


def _likely_ids(name: str, builder: Any) -> Iterator[str]:
    """An id is a digest of the settings, so one that matches shows that they are the same."""
    native = None if name in MAP_FEATURES else native_settings(name, builder)  # their ids take in the maps, too
    for expands in (True, False):
        yield identities(_stages(name, builder, expand_scenarios=expands))[0].id
        yield from (identity.id for identity in _as_release_1(name, builder, expand_scenarios=expands))
        for precise in (False, True) if native else ():
            with suppress(fc.UsageError):  # the native feature cannot have these settings
                stages = Stages(NuPlan(expand_scenarios=expands, precise=precise, **native or {}))
                yield identities(stages)[stages.producers.index(name)].id
