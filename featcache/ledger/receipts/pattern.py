"""What many receipts have in common, and the numbers in which their arrays differ."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from featcache.format import forms
from featcache.format.encoding.array_writer import Written
from featcache.format.receipt import FACTS, Receipt, arrays_from_json, arrays_to_json
from featcache.ledger.spans import Ints

_FORM = (FACTS["producers"], FACTS["context"], FACTS["tags"], FACTS["arrays"])


class Pattern(NamedTuple):
    """A receipt's facts, with each number of its arrays replaced by that number's place in `numbers_of`."""

    producers: list[str]
    context: str
    tags: dict[str, str]
    arrays: list[Written]

    @classmethod
    def of(cls, receipt: Receipt) -> Pattern:
        places = range(len(numbers_of(receipt.arrays)))
        return cls(receipt.producers, receipt.context, receipt.tags, _with_numbers(receipt.arrays, places))

    @classmethod
    def load(cls, text: str) -> Pattern:
        facts = json.loads(text)
        forms.expect(facts, _FORM)
        producers, context, tags, arrays = facts
        return cls.of(Receipt("", producers, context, tags=tags, arrays=arrays_from_json(arrays)))

    def dump(self) -> str:
        return json.dumps([self.producers, self.context, self.tags, arrays_to_json(self.arrays)])

    @property
    def width(self) -> int:
        return len(numbers_of(self.arrays))

    def has_arrays_of(self, producer: str) -> bool:
        return any(written.array.producer == producer for written in self.arrays)

    def filled(self, numbers: Ints) -> list[Written]:
        return _with_numbers(self.arrays, numbers.tolist())

    def spanning(self, numbers: Ints) -> list[Written]:
        """Arrays whose schemas cover those of all the receipts that have these rows of numbers."""
        lows = [place for written in self.arrays for leaf in written.schema.values() for place in leaf.low or ()]
        extremes = numbers.max(0)
        extremes[lows] = numbers[:, np.array(lows, np.int64)].min(0)
        return self.filled(extremes)


def numbers_of(arrays: list[Written]) -> list[int]:
    """For each array: its file's size, the least and the greatest shape of each leaf, and its features' raw sizes."""
    numbers = []
    for written in arrays:
        numbers.append(written.size)
        for leaf in written.schema.values():
            numbers += leaf.low or ()
            numbers += leaf.high or ()
        numbers += written.raw_sizes.values()
    return numbers


def _with_numbers(arrays: list[Written], numbers: Iterable[int]) -> list[Written]:
    left: Iterator[int] = iter(numbers)

    def shape(like: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return like and tuple(islice(left, len(like)))

    filled = []
    for array, _, leaves, raw_sizes in arrays:
        size = next(left)
        leaves = {path: leaf._replace(low=shape(leaf.low), high=shape(leaf.high)) for path, leaf in leaves.items()}
        filled.append(Written(array, size, leaves, {feature: next(left) for feature in raw_sizes}))
    return filled
