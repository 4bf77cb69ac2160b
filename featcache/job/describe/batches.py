"""Signs that a function of batches makes each result depend on the others. They cost no further call of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from featcache.job.api import Sample
from featcache.progress import say

_FEWEST = 4  # results of a batch that tells anything
_WATCHED = 32  # batches
_COMPARED = 64  # results of a batch, each with every other
_SORTED = 0.8


class _Sizes(NamedTuple):
    """Of one feature in one batch."""

    each: list[int]
    has_filler: bool  # whether some value begins or ends with the same number twice
    trend: float  # from -1 for longest first to 1 for shortest first. Equal lengths, as after truncation, do not count


class BatchWatch:
    """Looks at the lengths of flat lists and arrays, such as tokens, in a worker's first batches."""

    def __init__(self) -> None:
        self._left = _WATCHED
        self._seen: dict[str, list[_Sizes]] = {}

    def note(self, results: Sequence[object]) -> None:
        if not self._left or len(results) < _FEWEST:
            return
        self._left -= 1
        found = (result.data if isinstance(result, Sample) else result for result in results)
        samples = [sample for sample in found if isinstance(sample, Mapping)]
        for name in samples[0] if len(samples) >= _FEWEST else ():
            with suppress(Exception):  # it is no flat sequence of numbers
                self._seen.setdefault(name, []).append(_sizes_of([sample[name] for sample in samples]))
        for name, batches in self._seen.items():
            if problem := _padding(batches) or _sorting(batches):
                say(f"Warning: the job seems to {problem.format(name=repr(name))}")
                self._left = 0
                return


def _sizes_of(values: list[Any]) -> _Sizes:
    if (
        isinstance(values[0], (str, bytes))
        or isinstance(values[0][0], (str, list))
        or getattr(values[0], "ndim", 1) > 1
    ):
        raise TypeError
    ends = (len(value) > 2 and (value[-1] == value[-2] or value[0] == value[1]) for value in values)
    sizes = list(map(len, values))
    some = np.array(sizes[:: -(-len(sizes) // _COMPARED)])
    signs = np.triu(np.sign(some - some[:, None]))
    return _Sizes(sizes, any(ends), signs.sum() / max(1, np.count_nonzero(signs)))


def _padding(batches: list[_Sizes]) -> str:
    is_even = all(len(set(batch.each)) == 1 for batch in batches)
    if not is_even or len({batch.each[0] for batch in batches if batch.has_filler}) < 3:
        return ""
    return (
        "pad {name} to the longest of each batch. That padding is stored, and the loader's masks will count it as "
        "data. Leave out the tokenizer's padding=, and let the loader pad."
    )


def _sorting(batches: list[_Sizes]) -> str:
    """Texts that are sorted have tokens that nearly are. In a corpus that is sorted whole, batches do not overlap."""
    telling = [batch for batch in batches if len(set(batch.each)) > _FEWEST + 1]
    if len(telling) < 3 or max(min(batch.each) for batch in telling) >= min(max(batch.each) for batch in telling):
        return ""
    if not any(all(sign * batch.trend > _SORTED for batch in telling) for sign in (1, -1)):
        return ""
    return (
        "sort each batch by the length of {name}. Results are stored in the order in which they are returned, so they "
        "would go to the wrong keys. Return them in the order of the inputs."
    )
