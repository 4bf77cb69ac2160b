"""What the workers of `fc.cache` read: the caller's dataset, with each item ready to store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from featcache.builder.by_rows.item_form import features_of
from featcache.errors import Error
from featcache.format.chunks.values import flatten
from featcache.format.tags import VARIES
from featcache.job import generators
from featcache.job.api import Sample
from featcache.job.blocks import MapStyleDataset, Tags
from featcache.job.describe.datasets import order_of

FORM = "item_form"  # the tag that has it
_READ_TWICE = 6  # items. With one flip of a coin each, a generator that is not seen goes unnoticed once in 64 times.
_PROBED = 4
_TOLERANCE = 1e-4  # of an array's largest magnitude


def _global_states() -> dict[str, bytes]:
    return {name: generators.state_of(generator) for name, generator in generators.global_generators().items()}


@contextmanager
def _drawing_from(states: Mapping[str, bytes]) -> Iterator[None]:
    found = {name: generators.global_generator(name) for name in states}
    before = _global_states()
    for name, generator in found.items():
        generators.restore(generator, states[name])
    try:
        yield
    finally:
        for name, generator in found.items():
            generators.restore(generator, before[name])


class DatasetMaker:
    """A function that makes the dataset. In a worker it gets the random numbers that it got in the caller."""

    def __init__(self, function: Callable[[], MapStyleDataset]) -> None:
        for name in ("random", "numpy"):
            generators.global_generator(name)
        self.function = function
        self.order = ""  # of the caller's dataset
        self._states = _global_states()

    def make_again(self) -> MapStyleDataset:
        with _drawing_from(self._states):
            dataset = self.function()
        if order_of(dataset) != self.order:
            raise Error(
                "The function made another dataset in a worker than in the script: its length, or its rows or their "
                "order, differ. Sort what it lists, and give a seed to what it shuffles."
            )
        return dataset


class Items:
    def __init__(self, dataset: MapStyleDataset | DatasetMaker, length: int) -> None:
        self._dataset = dataset
        self._length = length
        spread = {(2 * step + 1) * length // (2 * _READ_TWICE) for step in range(_READ_TWICE)}
        probed = set(np.linspace(0, length - 1, _PROBED).round().tolist())  # a probe would read those twice too
        self._read_twice = spread - probed or spread

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        if isinstance(self._dataset, DatasetMaker):
            self._dataset = self._dataset.make_again()
        dataset = self._dataset
        features, form = features_of(dataset[index])
        tags: Tags = {FORM: form}
        if index in self._read_twice:
            first = _Contents(features)
            states = _global_states()
            features, tags[FORM] = features_of(dataset[index])
            # A dataset that seeds itself for each item leaves the same states behind both times.
            if not first.equal(_Contents(features)) or _global_states() != states:
                tags[VARIES] = True
        return Sample(None, features, tags)


class _Contents:
    """A copy, since a dataset may fill the same buffers again."""

    def __init__(self, features: dict[str, object]) -> None:
        flat = {name: flatten(value, name) for name, value in features.items()}
        self._structures = {name: structure for name, (structure, _) in flat.items()}
        self._arrays = [array.copy() for _, arrays in flat.values() for array in arrays]

    def equal(self, other: _Contents) -> bool:
        if self._structures != other._structures:
            return False
        for one, two in zip(self._arrays, other._arrays):
            leeway = _TOLERANCE * float(np.abs(one[np.isfinite(one)]).max(initial=0)) if one.dtype.kind == "f" else 0
            if one.shape != two.shape or not np.allclose(one, two, rtol=0, atol=leeway, equal_nan=True):
                return False
        return True
