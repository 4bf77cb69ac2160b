"""A job as the two things a worker does with it: list an input's samples, and compute a sample's features."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from typing import Any, Optional, Protocol

from featcache.errors import Error, UsageError
from featcache.format.chunks.values import MAX_BYTES, MAX_NODES, fields_of, flatten, too_large
from featcache.format.shard_writer import Features
from featcache.format.tags import MAX_KEY, check_key, check_tags, default_key
from featcache.job.api import Feature, Function, FunctionJob, Job, Sample, Skip, overrides
from featcache.job.blocks import NO_TAGS, Deferred, MapStyleDataset, RowBlock, Skipped, Tags, at_hand
from featcache.job.describe.loops import is_from_a_loop
from featcache.job.load import name_of
from featcache.job.results import Labelled, Miscounted, call_with_batch, features_in, holds_samples

Named = tuple[str, Tags, object, bool]  # a sample's key, tags and data, and whether the key was made from its number
_SPECIAL = (Sample, Skip)


class Reordered(Exception):
    """The job has sorted the list that it was given, so its results may be in either order."""


class ListingNotes(Protocol):
    def note_size(self, size: int, are_made: bool = False, /) -> None:
        """Before an input's first sample, if their number is known. `are_made`: no job code runs to list them."""

    def note_row(self, key: str) -> None:
        """Before the job is given a row of a block."""


class Stages:
    def __init__(self, job: Job) -> None:
        self.job, self.name = job, name_of(job)
        self.features = _features(job)
        self.dataset: MapStyleDataset | None = None  # whose rows are the inputs
        self.batch_size = _batch_size(job)
        # A function's call names its sample and computes it. Where it is known to give one, it stands for `compute`.
        self.function_computes = isinstance(job, FunctionJob) and self.batch_size > 0
        computes = overrides(job, "compute") or self.batch_size > 0
        if self.batch_size and self.features:
            raise UsageError(f"{self.name} has both compute_batch and separate features. Keep one of the two.")
        if not (computes or self.features or overrides(job, "samples")):
            raise UsageError(
                f"{self.name} computes nothing. Give it a `compute`, a `samples` or an @fc.feature method."
            )
        # Each is computed, and is found done, on its own. None stands for `compute`.
        self.producers: list[Optional[str]] = [*([None] if computes or not self.features else []), *self.features]
        self.lists_cheaply = computes or bool(self.features)
        self.calls_samples = overrides(job, "samples") and not self.function_computes
        self.can_split = self.lists_cheaply and self.calls_samples  # an input, between workers
        self.selects = overrides(job, "select")
        # A recipe's features that it computes only for a cache which has them already.
        self.spares: Mapping[str, Feature] = getattr(job, "_spare_features", dict)()
        self._source = self.name if isinstance(job, FunctionJob) else "compute" if computes else "samples"

    def take_up(self, names: Container[Optional[str]]) -> None:
        """Compute the spare features that are among `names`, unless the job has its own feature of that name."""
        taken = {name: self.spares[name] for name in self.spares if name in names and name not in self.features}
        self.features = taken | self.features
        self.producers = [*taken, *self.producers]

    def order(self, producers: list[Optional[str]]) -> None:
        """Follow the supervisor's order: a class that was pickled by value has its methods in another."""
        self.take_up(producers)
        if set(producers) != set(self.producers):
            raise UsageError(
                f"features() gave {list(filter(None, producers))} when the build began, but {list(self.features)} in "
                "a worker. Make it give the same names in every process."
            )
        self.producers = producers

    def take_rows(self, dataset: MapStyleDataset | None) -> None:
        """The inputs are blocks of rows. Listing a block must not compute it, or no row could be had on its own."""
        job = self.job
        self.dataset = dataset
        if isinstance(job, FunctionJob) and not (job.gives_many or _is_generator(job.function)):
            self.function_computes = self.lists_cheaply = True
            self.calls_samples = False
        self.can_split = self.lists_cheaply

    def listing(self, name: str, value: object, notes: ListingNotes) -> Iterator[Named]:
        """Each sample of one input."""
        if not isinstance(value, RowBlock):
            return self._samples_of(name, value, notes.note_size)
        return self._samples_of_rows(value, notes) if self.calls_samples else self._rows_as_samples(value, notes)

    def _rows_as_samples(self, block: RowBlock, notes: ListingNotes) -> Iterator[Named]:
        notes.note_size(block.count)
        for key, tags, row in block.rows(self.dataset):
            yield key, tags, row, False

    def _samples_of_rows(self, block: RowBlock, notes: ListingNotes) -> Iterator[Named]:
        """A row that fails is listed as one failing sample, so that the rest of the block goes on."""
        for row_key, brought, row in block.rows(self.dataset):
            if type(row) is Skipped:
                yield "", NO_TAGS, row, False
                continue
            notes.note_row(row_key)
            try:
                for key, tags, data, is_default in self._samples_of(row_key, at_hand(row), lambda *_: None):
                    yield key, brought | tags if brought else tags, data, is_default
            except Skip as skip:
                yield "", NO_TAGS, Skipped(str(skip)), False
            except (Exception, SystemExit) as error:
                yield row_key, NO_TAGS, Deferred.failing(error), False

    def _samples_of(self, name: str, value: object, note_size: Callable[[int, bool], None]) -> Iterator[Named]:
        found: Any = Sample(data=value) if self.function_computes else self.job.samples(value)
        if not self._is_many(found):
            note_size(1, True)
            yield _named(found, name, None)
            return
        if isinstance(found, Sized):
            with contextlib.suppress(Exception):  # a wrapper, such as a progress bar, may have no length to give
                note_size(len(found), type(found) in (list, tuple))
        number = -1
        is_short = len(name) < MAX_KEY // 2
        try:
            for number, sample in enumerate(found):
                if is_short and not isinstance(sample, _SPECIAL):  # as `_named` would have it, but sooner
                    yield f"{name}/{number}", NO_TAGS, sample, True
                else:
                    yield _named(sample, name, number)
        except Skip as skip:
            if number < 0 and not is_from_a_loop(skip, found):
                raise
            raise Error(
                f"`raise fc.Skip({str(skip)!r})` would end this input at its sample {number + 1}, and lose all that "
                "follow. To leave out one sample, `yield fc.Skip(reason)` and go on; to end the input, `return`."
            ) from None
        finally:
            if isinstance(found, Iterator) and hasattr(found, "close"):
                found.close()

    def _is_many(self, found: object) -> bool:
        if type(found) is dict or type(found) is Sample:
            return False
        if found is None:
            source = self.name if isinstance(self.job, FunctionJob) else "samples"
            raise Error(
                f"{source} returned None. Return a sample, yield many, or raise fc.Skip to leave the input out."
            )
        if self.lists_cheaply:
            return isinstance(found, Iterable) and not isinstance(found, (Mapping, str, bytes, os.PathLike))
        return holds_samples(found)

    def produce(self, producer: int, data: object, sample: Labelled) -> Features:
        if type(data) is Deferred:
            data = data.row()
        name = self.producers[producer]
        if name is not None:
            return {name: flatten(self.features[name](data), name)}
        if self.batch_size:
            return self.accept(self.compute_batch([data])[0], sample)
        if self.function_computes:
            return self.accept(self.job.samples(data), sample)
        return self.flat(self.job.compute(data))

    def compute_batch(self, items: list[object]) -> list[object]:
        """A result for each item that `all_at_hand` gave. An exception stands for a failed or skipped sample."""
        given = [item for item in items if type(item) is not Deferred]
        if len(given) < len(items):
            results = iter(self.compute_batch(given) if given else ())
            return [item.error if type(item) is Deferred else next(results) for item in items]
        if self.function_computes:
            found = call_with_batch(self.job.samples, given, self.name)
        else:
            found = self.job.compute_batch(given)  # type: ignore[assignment]
            if isinstance(found, dict) or found is None or len(found := list(found)) != len(items):
                kind = Miscounted if isinstance(found, list) else Error
                raise kind(f"compute_batch got {len(items)} items, and did not return a list with one dict for each.")
        if any(map(operator.is_not, given, items)) and sorted(map(id, given)) == sorted(map(id, items)):
            raise Reordered
        return found

    def accept(self, result: object, sample: Labelled) -> Features:
        """One result of a batch, or of a function that stands for `compute`."""
        if self.function_computes and type(result) is not dict:
            result = features_in(result, sample, self.name, may_be_many=not self.batch_size)
        elif isinstance(result, BaseException):
            raise result
        return self.flat(result)

    def flat(self, result: object) -> Features:
        """What `compute` gave, checked and ready to write."""
        if type(result) is not dict and not isinstance(result, Mapping):
            if (fields := fields_of(result)) is not None:
                return self.flat(fields)
            hint = "Only `samples` may give an fc.Sample." if isinstance(result, Sample) else 'Return {"name": value}.'
            if hasattr(result, "_asdict"):
                hint = "Return `value._asdict()`."
            raise Error(f"{self._source} gave a {type(result).__name__} where a dict of features belongs. {hint}")
        if len(result) > MAX_NODES:
            raise Error(f"A sample has {len(result):,} features; the limit is {MAX_NODES:,}. Stack them in arrays.")
        features, size = {}, 0
        for name, value in result.items():
            if not isinstance(name, str) or name in self.features:
                problem = "an @fc.feature has that name too" if isinstance(name, str) else "a name must be a str"
                raise Error(f"{self._source} gave a feature named {name!r}, but {problem}. Rename it.")
            flat = features[name] = flatten(value, name)
            for array in flat[1]:
                size += array.nbytes
        if size > MAX_BYTES:
            error = too_large(size)
            error.path.append("the sample")
            raise error
        return features


def _named(sample: object, name: str, number: int | None) -> Named:
    """An input that is one sample has no `number`."""
    key, tags, data = None, NO_TAGS, sample
    if isinstance(sample, Sample):
        key = sample.key
        if not (key is None or (type(key) is str and len(key) <= MAX_KEY)):
            check_key(key)
        tags = NO_TAGS if sample.tags is None else check_tags(sample.tags)
        data = sample.data
    elif isinstance(sample, Skip):
        return "", NO_TAGS, Skipped(str(sample)), False
    if key is not None:
        return key, tags, data, False
    return default_key(name, "" if number is None else f"/{number}"), tags, data, number is not None


def _features(job: Job) -> dict[str, Feature]:
    found = job.features() or {}
    pairs = found.items() if isinstance(found, Mapping) else [(None, function) for function in found]
    features: dict[str, Feature] = {}
    for given, function in pairs:
        if not callable(function):
            raise UsageError(f"features() should give functions of a sample's data, but gave {function!r:.100}.")
        feature = function if isinstance(function, Feature) else Feature(function)
        name = given or feature.name or getattr(feature.function, "__name__", "<lambda>")
        if not isinstance(name, str) or name == "<lambda>" or name in features:
            raise UsageError(f"features() gave the invalid or repeated name {name!r}. Return {{'name': function}}.")
        features[name] = feature
    return features


def _is_generator(function: Function) -> bool:
    is_object = not (inspect.isroutine(function) or isinstance(function, functools.partial))
    return inspect.isgeneratorfunction(inspect.unwrap(type(function).__call__ if is_object else function))


def _batch_size(job: Job) -> int:
    if isinstance(job, FunctionJob):
        return job.batch_size
    if not overrides(job, "compute_batch"):
        return 0
    size = getattr(job, "batch_size", None)
    if not isinstance(size, int) or size < 1:
        raise UsageError(f"The job has compute_batch, but its batch_size is {size!r}. Write `batch_size: int = 32`.")
    return size
