"""What the workers of `fc.cache` read: the caller's dataset, with each item ready to store."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from featcache.builder.by_rows.item_form import features_of
from featcache.builder.by_rows.opened import noting_files
from featcache.builder.change.compare import Leeway, compare
from featcache.builder.change.probe import FIRST_CALLS, decoded
from featcache.errors import Error
from featcache.format.chunks.values import flatten
from featcache.format.plan import on_any_node
from featcache.format.tags import FORM, READS, VARIES
from featcache.job import generators
from featcache.job.api import Sample
from featcache.job.blocks import MapStyleDataset, Tags
from featcache.job.insides.order import order_of

_READ_TWICE = 6  # items. A random flip, drawn from a generator that we cannot see, then goes unnoticed 1 time in 64.
_NOTED_FILES = 8  # of each of those items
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
        if on_any_node(order_of(dataset).text) != on_any_node(self.order):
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
        probed = set(np.linspace(0, length - 1, FIRST_CALLS).round().tolist())  # a probe would read those twice too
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
            features = copy.deepcopy(features)  # a dataset may fill the same buffers again, or change its own data
            states = _global_states()
            with noting_files() as opened:
                second, _ = features_of(dataset[index])
            if opened:
                tags[READS] = "\n".join(list(dict.fromkeys(opened))[:_NOTED_FILES])
            # A dataset that seeds itself for each item leaves the same states behind both times.
            if not _are_alike(features, second) or _global_states() != states:
                tags[VARIES] = True
        return Sample(None, features, tags)


def _are_alike(first: dict[str, object], second: dict[str, object]) -> bool:
    gaps = compare({"": _as_stored(first)}, {"": _as_stored(second)}, Leeway(_TOLERANCE, frozenset(), ()))
    return not any(gap.matters for gap in gaps.values())


def _as_stored(features: dict[str, object]) -> dict[str, object]:
    return decoded({name: flatten(value, name) for name, value in features.items()})
