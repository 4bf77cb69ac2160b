"""The map-style Dataset. A view is one too: the same caches, with other rows."""

from __future__ import annotations

import importlib.util
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Callable, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featcache.dataset import rows as view_rows
from featcache.dataset.chain import Chain, Restorer, Segment, Transform
from featcache.dataset.gathering import Column, Empty, Gathering, stacking_features
from featcache.dataset.reader import Reader
from featcache.dataset.rows import Rows
from featcache.dataset.shared import Shared, spawning
from featcache.dataset.source import open_newest
from featcache.dataset.wrappers import skipped_wrapper
from featcache.errors import UsageError
from featcache.format import document, schema
from featcache.format.chunks.record_batch import Scratch
from featcache.format.schema import Schema
from featcache.format.tags import KEY_HASH
from featcache.storage import open_store
from featcache.units import parse_size, show_count, show_some

if TYPE_CHECKING:
    import pyarrow.compute as pc

_READ_AHEAD = 32  # samples whose requests run at once, in a loop over a remote Dataset
_Cache = Segment  # Only for release 1's pickles, which name it so.


class Batch(list[Any]):
    """The samples of `__getitems__`, with what `collate` must know of the whole Dataset."""

    schema: Schema
    transformed: bool
    restored: bool


def open(
    path: str | os.PathLike[str],
    *,
    features: str | Iterable[str] | None = None,
    tags: str | Iterable[str] | None = None,
    transform: Transform | None = None,
    tensors: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: str | int | None = None,
    prefetch: bool | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Dataset:
    """Open an indexed cache, at a path or an fsspec URL. It reads one file's footer and lists nothing.

    `features` names the ones to read, and `tags` those tags that are to come inside each sample, "key" among them.
    `transform` is applied to each sample; `tensors` gives torch tensors in place of numpy arrays. `cache_dir` keeps
    what is read on a local disk, up to `cache_size` (such as "200G"). A loader fetches whole shards into it in the
    background where that pays; `prefetch=True` begins with all of them now, and `False` fetches none.
    """
    check_transform(transform)
    if tensors and importlib.util.find_spec("torch") is None:
        raise UsageError('tensors=True needs PyTorch. In featcache\'s folder, run: pip install ".[torch]"')
    if cache_dir is None and cache_size is not None:
        raise UsageError("cache_size needs cache_dir, the local folder whose size it limits. Pass cache_dir= too.")
    if not isinstance(prefetch, (bool, type(None))):
        raise UsageError(f"prefetch is {prefetch!r}. Give True or False, or leave it out to let a loader decide.")
    if cache_dir is None and prefetch:
        raise UsageError("prefetch=True needs cache_dir, the local folder to download into. Pass cache_dir= too.")
    folder = None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir))
    size = None if cache_size is None else parse_size(cache_size, "cache_size")
    source = open_newest(open_store(path, storage_options), (folder, size), prefetch)
    if source.footer.unfinished:
        inputs = show_count(source.footer.unfinished, "input")
        warnings.warn(
            f"{source.store.url} is partial: it was built with --limit or indexed with --allow-partial, and lacks "
            f"samples of {inputs}. To finish it, run the build again without that flag. If some samples failed, "
            "`featcache info CACHE --failures` says why.",
            stacklevel=2,
        )
    reader = Reader(source, _names("features", features), tensors)
    chain = Chain([Segment(reader, transform)], _names("tags", tags) or ())
    if prefetch:
        from featcache.dataset.remote.prefetch import fetch_all

        source.fetcher = fetch_all(reader)
    return Dataset(chain, range(source.footer.rows))


def _names(option: str, given: str | Iterable[str] | None) -> list[str] | None:
    if not isinstance(given, (Iterable, type(None))):
        raise UsageError(f"{option}= takes a name or a list of names; got {given!r}.")
    return None if given is None else list(dict.fromkeys([given] if isinstance(given, str) else given))


def check_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise UsageError(f"transform must be a function of one sample; got {transform!r}.")


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Datasets or views with the same features, end to end, as one view."""
    parts = [datasets] if isinstance(datasets, Dataset) else list(datasets)
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise UsageError("fc.concat takes a list of one or more Datasets from fc.open.")
    filled = [part for part in parts if len(part)]
    for part in filled:
        if set(part.features) != set(filled[0].features):
            raise UsageError(
                f"fc.concat needs the same features in every Dataset, but got {filled[0].features} and "
                f"{part.features}. Choose the common ones with fc.open(..., features=[...])."
            )
        if set(part._chain.inside) != set(filled[0]._chain.inside):
            raise UsageError("fc.concat got Datasets that were opened with different tags=. Give all the same tags=.")
    starts = [0, *accumulate(len(part._chain) for part in parts)]
    rows: Rows = range(starts[-1])
    if not all(part._is_whole for part in parts):
        rows = view_rows.compact(
            np.concatenate([view_rows.as_array(p._rows) + start for p, start in zip(parts, starts)])
        )
    chain = Chain([segment for part in parts for segment in part._chain.segments], (filled or parts)[0]._chain.inside)
    return Dataset(chain, rows, (concat, (parts,)))


class Dataset:
    """The samples of a cache, by index or by key. `fc.open` makes one."""

    def __init__(
        self, chain: Chain | list[Segment], rows: Rows | bytes, recipe: tuple[object, ...] | None = None
    ) -> None:
        self._chain = chain if isinstance(chain, Chain) else Chain(chain)  # release 1's pickles give the list
        self._rows = view_rows.load(rows)  # among the chain's
        self._row = (self._rows if isinstance(self._rows, range) else self._rows.data).__getitem__
        self._is_whole = isinstance(self._rows, range) and self._rows == range(len(self._chain))
        # How to make this view again, where that is shorter than its rows.
        self._recipe = None if isinstance(self._rows, range) else recipe

    def __reduce__(self) -> tuple[object, ...]:
        if spawning():
            return Dataset, (self._chain, self._shared_rows)
        return self._recipe or (Dataset, (self._chain, view_rows.dump(self._rows)))

    @cached_property
    def _shared_rows(self) -> range | Shared:
        return self._rows if isinstance(self._rows, range) else Shared(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        size = show_count(len(self), "sample") if self._is_whole else f"{len(self):,} of {len(self._chain):,} samples"
        named = {"features": self.features, "tags": self._chain.tag_names}
        lists = "".join(f"; {title}: {show_some(names, limit=12)}" for title, names in named.items() if names)
        return f"<featcache.Dataset {self._chain.places}: {size}{lists}>"

    def _repr_html_(self) -> str:
        from featcache.dataset.preview import as_html

        return as_html(self)

    @overload
    def __getitem__(self, index: slice) -> Dataset: ...
    @overload
    def __getitem__(self, index: int | str) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        try:
            row = self._row(index)
        except IndexError:
            raise view_rows.out_of_range(index, len(self)) from None
        except TypeError:
            if not isinstance(index, str):
                raise TypeError(
                    f"A Dataset is indexed by an int, a key or a slice, not by {type(index).__name__}. "
                    "For several samples, use ds.subset(...)."
                ) from None
            row = int(self._find([index])[0])
        if type(row) is not int:
            return self._view(self._rows[index], operator.getitem, index)
        return self._chain.read(row)

    def __getitems__(self, indices: Sequence[int] | Sequence[str]) -> Batch:
        """The samples of one batch. From an object store, their requests run at once."""
        wrapper = skipped_wrapper(self)
        samples = self._chain.read_many(self._resolve(indices)) if wrapper is None else [wrapper[i] for i in indices]
        batch = Batch(samples)
        batch.schema = self._item_schema
        batch.transformed = self.transform is not None or wrapper is not None
        batch.restored = self._is_restored and wrapper is None
        return batch

    def __iter__(self) -> Iterator[Any]:
        if all(source.is_direct for source in self._chain.sources):
            for index in range(len(self)):
                yield self[index]
        else:
            for start in range(0, len(self), _READ_AHEAD):
                yield from self.__getitems__(range(start, min(start + _READ_AHEAD, len(self))))

    def __add__(self, other: Dataset) -> Dataset:
        """`a + b` concatenates, as it does for torch's datasets."""
        return concat([self, other]) if isinstance(other, Dataset) else NotImplemented

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._search([key])[0] >= 0

    def key(self, index: int) -> str:
        (held,) = self._chain.by_segment(view_rows.pick(self._rows, [index]))
        return held.segment.reader.source.key(int(held.rows[0]))

    @property
    def features(self) -> list[str]:
        return list(self._chain.features)

    @property
    def transform(self) -> Transform | None:
        return next(iter(self._chain.transforms), None)

    @property
    def _is_restored(self) -> bool:
        transforms = self._chain.transforms
        return bool(transforms) and all(isinstance(transform, Restorer) for transform in transforms)

    @property
    def _item_schema(self) -> Schema:
        """The schema for collating items. It is empty where a user's function has changed the restored items."""
        is_changed = self._is_restored and any(getattr(each, "changes_values", True) for each in self._chain.transforms)
        return {} if is_changed else self.schema

    @cached_property
    def schema(self) -> Schema:
        """For each leaf's path, its kind, dtype and least and greatest shape over the whole cache."""
        return schema.settle(self._chain.schema) | self._chain.inside_schema(self._rows)

    @cached_property
    def digest(self) -> str:
        """Names these samples of these manifests in this order. The same view has the same one in any process."""
        rows = self._rows
        spelled = [rows.start, rows.step, len(rows)] if isinstance(rows, range) else np.ascontiguousarray(rows)
        return document.digest([segment.digest for segment in self._chain.segments], spelled)

    @cached_property
    def tags(self) -> pa.Table:
        """A row for each sample: its `key`, its `input` and its tags."""
        return pa.table({name: self._column(name, dictionary=False) for name in self._chain.column_names})

    def tag(self, name: str) -> pa.ChunkedArray:
        """One column of `tags`, with text dictionary-encoded. It reads no other."""
        if name not in self._chain.column_names:
            known = show_some(self._chain.column_names, limit=50)
            hint = " That is a feature. To make it a tag, return fc.Sample(data=..., tags={...}), or use with_tags."
            raise UsageError(f"There is no tag {name!r}. There are: {known}.{hint * (name in self.features)}")
        return self._column(name, dictionary=True)

    def columns(self, indices: Sequence[int], *, empty: Empty = np.empty) -> dict[str, Any]:
        """A batch by feature, without the transform.

        A feature of one fixed shape is decoded straight into one `empty((n, *shape), dtype)`. Any other is a list.
        """
        return self._gather(indices, empty, None)

    def _gather(self, indices: Sequence[int], empty: Empty, scratch: Scratch | None) -> dict[str, Column]:
        rows = self._resolve(indices)
        batch = Gathering(len(rows), self._fixed, empty, scratch)
        columns = self._chain.read_columns(rows, batch)
        for name in (name for name in self._chain.features if name not in columns):
            place = next(place for place, one in enumerate(self._chain.plain().read_many(rows)) if name not in one)
            raise UsageError(f"Sample {indices[place]!r} has no {name!r}. Leave that feature out with features=[...].")
        return columns

    def locate(self, indices: Sequence[int] | NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each sample, the number of its cache in a `concat`, and that of its shard among all of theirs."""
        return self._chain.locate(view_rows.pick(self._rows, indices))

    def filter(self, expression: pc.Expression | None = None, /, **wanted: object) -> Dataset:
        """The samples whose tags satisfy a pyarrow expression and have the given values, or one from a list."""
        from featcache.dataset import choosing

        mask = np.ones(len(self), bool)
        allowed = {name: choosing.wanted_values(value) for name, value in wanted.items()}
        for name, values in allowed.items():
            mask &= choosing.matching(self.tag(name), name, values)
        if expression is not None:
            mask &= choosing.satisfying(expression, self._chain.column_names, self.tag, len(self))
        return self._view(self._masked(mask), _filter, expression, allowed)

    def subset(self, samples: Iterable[int] | Iterable[str]) -> Dataset:
        """The samples at these indices, with these keys, or under this boolean mask; in the order given."""
        if isinstance(samples, range) and view_rows.lies_within(samples, len(self)):
            return self[samples.start :: samples.step][: len(samples)]
        if not isinstance(samples, Iterable):
            raise UsageError(f"subset takes a list of indices, of keys or of booleans; got {samples!r}.")
        chosen = view_rows.in_order(samples)
        if view_rows.is_mask(chosen):
            if len(chosen) != len(self):
                raise UsageError(f"A mask needs one value for each of the {len(self):,} samples; got {len(chosen):,}.")
            return Dataset(self._chain, self._masked(view_rows.as_mask(chosen)))
        return Dataset(self._chain, view_rows.compact(self._resolve(chosen)))

    def split(self, fractions: Mapping[str, float], *, by: str = "key", seed: int = 0) -> dict[str, Dataset]:
        """Disjoint views, by name. Samples that share a value of the tag `by` stay together.

        A value's part depends on it and the seed alone, so nothing changes sides when the cache grows. The fractions
        hold for the number of values, approximately. To split a part again, use another seed.
        """
        from featcache.dataset import choosing

        column = self._column(KEY_HASH, dictionary=False) if by == "key" else self.tag(by)
        views = {
            name: self._view(self._masked(mask), _split, dict(fractions), by, seed, name)
            for name, mask in choosing.parts(column, fractions, seed).items()
        }
        for name, view in views.items():
            if fractions[name] and len(self) and not len(view):
                warnings.warn(
                    f"The split {name!r} is empty: {by!r} has too few values. Try another seed.", stacklevel=2
                )
        return views

    def with_tags(
        self, labels: object, *, on: str = "key", types: Mapping[str, type | str] | None = None, same_rows: bool = False
    ) -> Dataset:
        """A view with a tag for each column of a table, or of a CSV, TSV, JSON Lines or Parquet file.

        The column `on` says which samples a row is for: those whose tag of that name has its value, or else the one
        with that key. A CSV's cells are text, unless `types` says otherwise, as in `{"label": int}`. Where the keys
        are row numbers, `same_rows=True` vouches that the table numbers the same rows.
        """
        from featcache.dataset.labels.added import labelled
        from featcache.dataset.labels.table import read_labels

        table = read_labels(labels, on, types)
        chain = labelled(self._chain, view_rows.as_array(self._rows), table, same_rows=same_rows)
        return Dataset(chain, self._rows)

    def _view(self, rows: Rows, function: Callable[..., Dataset], *arguments: object) -> Dataset:
        return Dataset(self._chain, rows, (function, (self, *arguments)))

    def _masked(self, mask: NDArray[np.bool_]) -> Rows:
        places = np.flatnonzero(mask)
        return view_rows.compact(places if self._is_whole else view_rows.pick(self._rows, places))

    def _resolve(self, samples: Sequence[Any]) -> NDArray[np.int64]:
        """The rows of some indices, or of some keys."""
        if not len(samples) or not isinstance(samples[0], str):
            return view_rows.pick(self._rows, samples)
        if not all(isinstance(sample, str) for sample in samples):
            raise UsageError("The list mixes keys with other values. Give either indices or keys.")
        return self._find(samples)

    def _find(self, keys: Sequence[str]) -> NDArray[np.int64]:
        rows = self._search(keys)
        if (rows < 0).any():
            raise KeyError(f"No sample has the key {str(keys[int(rows.argmin())])!r} in {self!r}")
        return rows

    def _search(self, keys: Sequence[str]) -> NDArray[np.int64]:
        """Each key's row in the first cache where this view has it, or -1."""
        rows = np.full(len(keys), -1, np.int64)
        for segment, start in zip(self._chain.segments, self._chain.bounds):
            found = segment.reader.source.find(keys)
            new = np.flatnonzero((rows < 0) & (found >= 0))
            new = new if self._is_whole else new[self._members[found[new] + start]]
            rows[new] = found[new] + start
        return rows

    @cached_property
    def _members(self) -> NDArray[np.bool_]:
        members = np.zeros(len(self._chain), bool)
        members[view_rows.as_array(self._rows)] = True
        return members

    @cached_property
    def _fixed(self) -> dict[str, tuple[tuple[int, ...], str]]:
        return stacking_features(self.schema)

    def _column(self, name: str, *, dictionary: bool) -> pa.ChunkedArray:
        rows = None if self._is_whole else view_rows.as_array(self._rows)
        return self._chain.column(name, rows, dictionary=dictionary)


def _filter(parent: Dataset, expression: pc.Expression | None, wanted: dict[str, object]) -> Dataset:
    return parent.filter(expression, **wanted)


def _split(parent: Dataset, fractions: dict[str, float], by: str, seed: int, name: str) -> Dataset:
    return parent.split(fractions, by=by, seed=seed)[name]
