"""What replaces the devkit's DataModule: its dataset, its log splits and its sampling weights, over a cache."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

import featcache as fc
from featcache.dataset.wrappers import skipped_wrapper
from featcache.recipes.nuplan import config
from featcache.recipes.nuplan.builders import find_builders
from featcache.recipes.nuplan.devkit import BareScenario, devkit_module
from featcache.recipes.nuplan.log import log_name
from featcache.recipes.nuplan.matching import cached_name, check_builders
from featcache.units import show_count, show_some

Item = tuple[dict[str, Any], dict[str, Any], list[Any]]
_DEVKIT_CLASSES = {
    "trajectory": "Trajectory",
    "agents": "Agents",
    "generic_agents": "GenericAgents",
    "vector_map": "VectorMap",
    "vector_set_map": "VectorSetMap",
}


class ScenarioDataset:
    """A map-style dataset of the devkit's `(features, targets, [scenario])`, for its FeatureCollate.

    `builders` is whatever the job's setting of that name takes, such as the model. It says which features to give, of
    which classes, and which are targets. Without it, the native features become the devkit's classes, with
    `trajectory` as the target. Each of `augmentors` runs on every item, in order, before arrays become tensors.
    Builders whose settings differ from those that the cache was built with are refused.
    """

    _stored: Mapping[str, str] = {}  # the cache's name for each builder's feature; release 1's pickles have none

    def __init__(self, dataset: fc.Dataset, builders: Any = None, *, augmentors: Iterable[Any] | None = None) -> None:
        if not isinstance(dataset, fc.Dataset):
            raise fc.UsageError(f"ScenarioDataset takes what fc.open returns, or a view of it; got {dataset!r:.100}.")
        self.dataset = dataset
        self._augmentors = list(augmentors or ())
        features: dict[str, Any] = {}
        targets: dict[str, Any] = {}
        if builders is None:
            self._features = _native_classes(dataset.features)
            self._targets = {name: self._features.pop(name) for name in ["trajectory"] if name in self._features}
        else:
            features, targets = find_builders(builders)
            self._features, self._targets = (
                {name: builder.get_feature_type() for name, builder in some.items()} for some in (features, targets)
            )
        given = features | targets
        self._stored = {name: cached_name(name, builder, dataset.features) for name, builder in given.items()}
        if missing := [name for name, stored in self._stored.items() if stored not in dataset.features]:
            raise fc.UsageError(
                f"The builders need {', '.join(missing)}, but the dataset has {', '.join(dataset.features)}. "
                "Build the cache again with these builders, or with their features in `native`; only the new "
                "features are computed."
            )
        check_builders(dataset, given)
        cached = devkit_module("nuplan.planning.scenario_builder.cache.cached_scenario")
        self._tags = [_codes(dataset, "log"), _codes(dataset, "type")]
        self._scenario = BareScenario if cached is None else cached.CachedScenario

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Item:
        return self._item(index, self.dataset[index])

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """A DataLoader reads a batch through this, which from an object store asks for its samples side by side."""
        if (wrapper := skipped_wrapper(self)) is not None:
            return [wrapper[index] for index in indices]
        return list(map(self._item, indices, self.dataset.__getitems__(indices)))

    def _item(self, index: int, sample: Mapping[str, Any]) -> Item:
        log, kind = (values[codes[index]] for codes, values in self._tags)
        # An old cache can hold one token under two types; the second's key is token/type.
        scenario = self._scenario(log, self.dataset.key(index).partition("/")[0], kind)
        features = {name: cls.deserialize(sample[self._stored.get(name, name)]) for name, cls in self._features.items()}
        # A feature that is also a target gets arrays of its own, since augmentors write in place.
        source = self.dataset[index] if features.keys() & self._targets.keys() else sample
        targets = {name: cls.deserialize(source[self._stored.get(name, name)]) for name, cls in self._targets.items()}
        for augmentor in self._augmentors:
            augmentor.validate(features, targets)
            features, targets = augmentor.augment(features, targets, scenario)
        return _tensors(features), _tensors(targets), [scenario]


def _tensors(features: Mapping[str, Any]) -> dict[str, Any]:
    return {name: feature.to_feature_tensor() for name, feature in features.items()}


def _native_classes(names: Sequence[str]) -> dict[str, Any]:
    classes = {}
    for name in names:
        if name not in _DEVKIT_CLASSES:
            cause = "has its class in planTF" if name == "plantf" else "is no native feature, so its class is unknown"
            raise fc.UsageError(f"{name} {cause}. Pass the builders or model, as in ScenarioDataset(dataset, model).")
        module = devkit_module(f"nuplan.planning.training.preprocessing.features.{name}")
        if module is None:
            raise fc.UsageError(
                "The native features' classes are the nuPlan devkit's, which is not installed. Install it, or "
                "train on the plain arrays with featcache.torch.loader."
            )
        classes[name] = getattr(module, _DEVKIT_CLASSES[name])
    return classes


def split_by_log(
    dataset: fc.Dataset, splits: str | os.PathLike[str] | Mapping[str, Iterable[str]]
) -> dict[str, fc.Dataset]:
    """A view for each split (train, val, test) of the devkit's splitter YAML, or of a mapping to log names.

    A split none of whose logs is in the dataset is empty.
    """
    if isinstance(splits, Mapping):
        logs = {name: [some] if isinstance(some, str) else list(some) for name, some in splits.items()}
    else:
        logs = config.read_splits(splits)
    present = _counts(dataset, "log").keys()
    found = {name: sorted(present & {log_name(str(log)) for log in some}) for name, some in logs.items()}
    if present and not any(found.values()):
        raise fc.UsageError(f"No split names any log of the dataset, such as {min(present)}. Check the splitter file.")
    for one, other in combinations(found, 2):
        if both := sorted({*found[one]} & {*found[other]}):
            warnings.warn(f"The splits {one!r} and {other!r} share the samples of {show_some(both)}.", stacklevel=2)
    if len(found) > 1 and (unnamed := sorted(present - {log for some in found.values() for log in some})):
        warnings.warn(f"No split names {show_count(len(unnamed), 'cached log')}: {show_some(unnamed)}.", stacklevel=2)
    return {name: dataset.filter(log=some) if some else dataset.subset([]) for name, some in found.items()}


def type_weights(dataset: fc.Dataset, weights: Mapping[str, float]) -> dict[str, float]:
    """Each scenario type's share of an epoch, for `featcache.torch.Sampler(dataset, weights=..., by="type")`.

    As in the devkit, `weights` says what one sample of a type weighs, and a type that it does not name weighs 1.
    """
    for kind, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, (int, float, np.number)) or not 0 <= weight < math.inf:
            raise fc.UsageError(f"weights should map scenario types to numbers from 0 up; got {kind}: {weight!r}.")
    counts = _counts(dataset, "type")
    if absent := [repr(kind) for kind, weight in weights.items() if kind not in counts and weight != 1]:
        warnings.warn(
            f"No sample has the type {show_some(absent)}, so that weight does nothing. The dataset's types are "
            f"{show_some(sorted(counts), limit=80)}.",
            stacklevel=2,
        )
    return {kind: count * float(weights.get(kind, 1)) for kind, count in counts.items()}


def _codes(dataset: fc.Dataset, tag: str) -> tuple[NDArray[Any], list[str]]:
    """A text tag, as each sample's place in a list of values: a byte or two a sample, which forked workers share."""
    if not len(dataset):
        return np.zeros(0, np.uint8), []
    column = dataset.tag(tag).combine_chunks()
    values = column.dictionary.to_pylist()
    return column.indices.to_numpy().astype(np.min_scalar_type(len(values))), values


def _counts(dataset: fc.Dataset, tag: str) -> dict[str, int]:
    codes, values = _codes(dataset, tag)
    return {value: count for value, count in zip(values, np.bincount(codes).tolist()) if count}
