"""What users write: a Job, the Samples it names and the features it computes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import TYPE_CHECKING, Any, Callable, Optional, overload

from featcache.causes import add_advice_on_rows
from featcache.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa

Function = Callable[..., Any]  # a user's


@dataclass
class Sample:
    """One sample of an input.

    `key` is unique in the cache; by default it is the input's name, plus `/0`, `/1`... from a generator.
    `data` is what `compute` receives or, in a job without `compute`, the dict of features itself.
    `tags` are flat scalars that the manifest keeps, to filter and weigh by; those whose names start with an
    underscore are for the job's `select` alone, and are not kept.
    """

    key: Optional[str] = None
    data: Any = None
    tags: Optional[Mapping[str, Any]] = None


class Skip(Exception):
    """Raise it, with a reason, to leave a sample out on purpose. It is counted, final, and no failure.

    A generator yields it instead, since raising would end the generator.
    """


@dataclass(frozen=True)
class Feature:
    """A function that computes one feature, with what its identity is made of."""

    function: Function
    name: Optional[str] = None
    version: object = None
    settings: Optional[tuple[str, ...]] = None

    def __get__(self, job: Job | None, owner: type | None = None) -> Feature:
        return self if job is None else replace(self, function=MethodType(self.function, job))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.function(*args, **kwargs)


@overload
def feature(
    function: Function, *, name: str | None = ..., version: object = ..., settings: Sequence[str] | None = ...
) -> Feature: ...
@overload
def feature(
    *, name: str | None = ..., version: object = ..., settings: Sequence[str] | None = ...
) -> Callable[[Function], Feature]: ...
def feature(
    function: Function | None = None,
    *,
    name: str | None = None,
    version: object = None,
    settings: Sequence[str] | None = None,
) -> Feature | Callable[[Function], Feature]:
    """Mark a method, or wrap a function for `Job.features`, as one feature with an identity of its own.

    `version` stands in for the code: any value, or an object whose class and attributes define the feature.
    `settings` names the job's fields that the feature depends on; by default, all compared ones.
    """
    if function is not None and not callable(function):
        raise UsageError(f"fc.feature takes its options by keyword, as in @fc.feature(version=2); got {function!r}.")
    names = (settings,) if isinstance(settings, str) else None if settings is None else tuple(settings)

    def mark(function: Function) -> Feature:
        return Feature(function, name, version, names)

    return mark if function is None else mark(function)


class Job:
    """Base of jobs written as dataclasses, whose fields are the settings. Every method is optional.

    These attributes are read too, where a job has them:

    - `version`: stands in for the code in the features' identity.
    - `pack`: whether the features from `compute` share one record; by default, when there are more than four.
    - `batch_size`: how many items `compute_batch` receives at most.
    - `fetch`: set it to False to receive a remote input as its URL, not as a temporary local copy.
    """

    def inputs(self) -> Any:
        """The default for `--inputs`: paths, globs, or any JSON-able values."""
        return None

    def expand(self, path: str) -> Iterable[Any] | None:
        """The inputs inside one given file or folder: paths, or `(path, part)` pairs with a JSON-able part.

        None stands for the default: a file is one input, and a folder gives all the files below it.
        """
        return None

    def companions(self, path: str) -> Iterable[str]:
        """Other files or folders that the input at `path` reads. A change to one recomputes the input."""
        return ()

    def setup(self) -> None:
        """Runs once in each worker: the place for what will not pickle."""

    def samples(self, item: Any, /) -> Any:
        """Name the samples of one input: return one, or yield many. Cheap and repeatable where there is a `compute`."""
        return Sample(data=item)

    def select(self, table: pa.Table, /) -> Any:
        """A boolean mask over the `key`, `input` and tags of all inputs' samples: the ones to build."""
        return [True] * len(table)

    def compute(self, data: Any, /) -> Any:
        """The dict of features for one sample's `data`."""
        return data

    def compute_batch(self, items: list[Any], /) -> Sequence[Any]:
        """One dict of features for each of up to `batch_size` samples' `data`."""
        return [self.compute(data) for data in items]

    def features(self) -> Mapping[str, Function] | Iterable[Function]:
        """The separately computed features, by name: by default, the methods marked `@fc.feature`."""
        names = dict.fromkeys(name for cls in reversed(type(self).__mro__) for name in vars(cls))
        marked = {name: getattr(self, name) for name in names if isinstance(getattr(type(self), name, None), Feature)}
        return {method.name or name: method for name, method in marked.items()}


def overrides(job: Job, method: str) -> bool:
    found = getattr(job, method, None)
    return found is not None and getattr(found, "__func__", None) is not getattr(Job, method)


class FunctionJob(Job):
    """A job whose `samples` is a function of the input and of its settings."""

    def __init__(
        self, function: Function, settings: dict[str, object], batch_size: int = 0, *, gives_many: bool = False
    ) -> None:
        self.function = function
        self.settings = settings
        self.batch_size = batch_size  # above 0, the function takes a list of inputs
        self.gives_many = gives_many  # whether it was seen to return several samples, though it is no generator

    def samples(self, item: object, /) -> object:
        try:
            return self.function(item, **self.settings)
        except TypeError as error:
            add_advice_on_rows(error, item)
            raise
