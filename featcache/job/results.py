"""What a plain function may return for a row, or for a batch, when each of its inputs is known to be one sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import is_dataclass
from typing import Protocol

from featcache.errors import Error, GivesMany
from featcache.format.tags import check_key, check_tags
from featcache.job.api import Sample, Skip
from featcache.job.blocks import Tags
from featcache.units import show_count

_ONE_FOR_EACH = (
    "With batch_size, return a dict of features or an fc.Skip for each input, or one dict of lists or arrays."
)


class Miscounted(Error):
    """A batch gave more or fewer results than it had inputs, as when it packs, splits or filters them."""


class Labelled(Protocol):
    key: str
    tags: Tags


def holds_samples(result: object) -> bool:
    """Whether a function's result is several samples, and not one."""
    if isinstance(result, (list, tuple)):
        return all(isinstance(sample, (Mapping, Skip)) or is_dataclass(sample) for sample in result[:1])
    return isinstance(result, Iterator)


def features_in(result: object, sample: Labelled, name: str, *, may_be_many: bool) -> object:
    """An `fc.Sample` gives its key and its tags to the sample. An exception that was returned is raised."""
    if isinstance(result, BaseException):
        raise result
    if result is None:
        raise Error(f"{name} returned None. Return a dict of features, or raise fc.Skip to leave the sample out.")
    if may_be_many and holds_samples(result):
        raise GivesMany(f"{name} returned several samples for one row. Write `yield from` in place of that `return`.")
    if not isinstance(result, Sample):
        return result
    if result.tags is not None:
        sample.tags = sample.tags | check_tags(result.tags)
    if result.key is not None:
        sample.key = check_key(result.key)
    return result.data


def call_with_batch(function: Callable[[list[object]], object], items: list[object], name: str) -> list[object]:
    try:
        return _one_for_each(function(items), len(items), name)
    except TypeError as error:
        if str(error) == "list indices must be integers or slices, not str" and isinstance(items[0], Mapping):
            advice = "is given a list of rows, and not a dict of columns. Write [row[NAME] for row in batch]"
            error.args = (f"{error}. {name} {advice}.",)
        raise


def _one_for_each(results: object, count: int, name: str) -> list[object]:
    """From a list with a result for each input, or from a dict with such a list or array for each feature."""
    if isinstance(results, Mapping) and results:
        for feature, column in results.items():
            is_column = isinstance(column, Sized) and not isinstance(column, (str, bytes, Mapping))
            if not is_column or getattr(column, "ndim", 1) == 0:
                raise Error(f"{name} was given a batch, and its {feature!r} is no list or array. {_ONE_FOR_EACH}")
            _check_count(len(column), count, f"{name}'s {feature!r} has")
        return [dict(zip(results, values)) for values in zip(*results.values())]
    if not isinstance(results, Iterable) or isinstance(results, Mapping):
        raise Error(f"{name} was given a batch, and returned no list. {_ONE_FOR_EACH}")
    found = list(results)
    _check_count(len(found), count, f"{name} returned")
    return found


def _check_count(found: int, count: int, subject: str) -> None:
    if found != count:
        raise Miscounted(
            f"{subject} {show_count(found, 'result')} for a batch of {show_count(count, 'input')}. A function of "
            "batches must give one result for each input, since each is stored under its input's key. To leave an "
            "input out, return a list with an fc.Skip in its place. To split an input, drop batch_size and yield "
            "its samples. To pack rows together, make each file an input, and yield its blocks."
        )
