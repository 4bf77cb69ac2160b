"""Caches and joins end to end, read by row number. All views of them share one chain, and differ in their rows."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Optional

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featcache.dataset.gathering import Column, Gathering, Sample
from featcache.dataset.reader import Reader
from featcache.dataset.rows import Rows, as_array
from featcache.dataset.source import Source, end_to_end, take
from featcache.errors import UsageError
from featcache.format import document, schema
from featcache.format.schema import Leaf, Schema
from featcache.format.tags import MAX_TAG, common_type, tag_names
from featcache.units import show_some

if TYPE_CHECKING:
    from featcache.dataset.joins.reader import Join
    from featcache.dataset.labels.added import Labels

Transform = Callable[[Sample], object]
Ints = NDArray[np.int64]


class Restorer:
    """The base of a transform that gives a sample the form of its original dataset's item.

    Batches of such items are made as torch would make them. A tuple's members are the features "0", "1"...
    """

    changes_values = False  # True where it also applies a user's function


class Segment(NamedTuple):
    """One cache, or one join. The keys are those of `reader.source`, and so are the rows' numbers."""

    reader: Reader | Join
    transform: Optional[Transform]
    labels: tuple[Labels, ...] = ()  # from `with_tags`, the newest last

    @property
    def tag_types(self) -> dict[str, str]:
        return self.reader.tag_types | {name: kind for each in self.labels for name, kind in each.types.items()}

    @property
    def digest(self) -> str:
        added = [each.digest for each in self.labels]
        return document.digest(self.reader.digest, added) if added else self.reader.digest

    def column(self, name: str, rows: Ints | None, kind: str | None, *, dictionary: bool) -> pa.ChunkedArray:
        """As `Source.column`."""
        if not self.labels:
            return self.reader.column(name, rows, kind, dictionary=dictionary)
        older = self._replace(labels=self.labels[:-1])
        if kind and name in self.labels[-1].types:
            return self.labels[-1].column(name, rows, kind, older, dictionary=dictionary)
        return older.column(name, rows, kind, dictionary=dictionary)


class Held(NamedTuple):
    """The rows of a request that lie in one segment."""

    segment: Segment
    places: Ints  # among the rows that were asked for
    rows: Ints  # their numbers in that segment


class StoredRows(NamedTuple):
    """Where some features of some rows are stored."""

    reader: Reader  # of just those features
    places: Ints  # among the rows that were asked for
    rows: Ints  # their numbers in the reader's manifest


class Chain:
    def __init__(self, segments: Sequence[Segment], inside: Sequence[str] = ()) -> None:
        self.segments = list(segments)
        self.inside = tuple(inside)  # the tags that come inside each sample
        self.bounds = [0, *accumulate(segment.reader.source.footer.rows for segment in segments)]
        self.features = list(dict.fromkeys(name for segment in segments for name in segment.reader.features))
        for name in self.inside:
            if name in self.features:
                raise UsageError(
                    f"tags= asks for {name!r}, but the samples already have a feature of that name. Remove it from "
                    "tags=, or leave the feature out with features=[...]."
                )

    def __reduce__(self) -> tuple[object, ...]:
        return Chain, (self.segments, self.inside)

    def __len__(self) -> int:
        return self.bounds[-1]

    @cached_property
    def readers(self) -> list[Reader]:
        """One for each cache, those within joins too."""
        return [reader for segment in self.segments for reader in segment.reader.readers]

    @cached_property
    def sources(self) -> list[Source]:
        return [reader.source for reader in self.readers]

    @property
    def places(self) -> str:
        """Its caches, for a message."""
        return show_some(list(dict.fromkeys(source.store.url for source in self.sources)))

    @cached_property
    def transforms(self) -> list[Transform]:
        found = [each for segment in self.segments for each in (segment.transform, *segment.reader.transforms)]
        return [each for each in found if each is not None]

    @cached_property
    def schema(self) -> Schema:
        """The features' merged schema, before `schema.settle`."""
        merged: Schema = {}
        for segment in self.segments:
            schema.merge(merged, segment.reader.schema.items())
        return merged

    def plain(self) -> Chain:
        """Without transforms or tensors."""
        return Chain([Segment(each.reader.plain(), None, each.labels) for each in self.segments], self.inside)

    def only(self, features: Sequence[str]) -> Chain:
        return Chain([each._replace(reader=each.reader.only(features)) for each in self.segments], self.inside)

    def by_segment(self, rows: Ints) -> list[Held]:
        """One entry for each segment that holds some of these rows."""
        if len(self.segments) == 1:
            return [Held(self.segments[0], np.arange(len(rows)), rows)]
        numbers = np.searchsorted(self.bounds, rows, "right") - 1
        found = [(number, np.flatnonzero(numbers == number)) for number in np.flatnonzero(np.bincount(numbers))]
        return [Held(self.segments[number], places, rows[places] - self.bounds[number]) for number, places in found]

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """For each row, the number of its segment, and that of its shard among all of theirs."""
        numbers = np.searchsorted(self.bounds, rows, "right") - 1
        shards = np.zeros(len(rows), np.int64)
        before = 0  # the shards of earlier segments
        for number, segment in enumerate(self.segments):
            footer = segment.reader.source.footer
            own = numbers == number
            if footer.runs:
                shards[own] = footer.runs[0].locate(rows[own] - self.bounds[number])[0]
            shards[own] += before
            before += len(footer.shard_ids)
        return numbers, shards

    def stored(self, rows: Ints) -> Iterator[StoredRows]:
        for (reader, _, _), places, own in self.by_segment(rows):
            if isinstance(reader, Reader):
                yield StoredRows(reader, places, own)
                continue
            for link in reader.links:
                yield from (each._replace(places=places[each.places]) for each in link.chain.stored(link.rows[own]))

    def read(self, row: int) -> Any:
        number = bisect_right(self.bounds, row) - 1
        reader, transform, _ = self.segments[number]
        sample = reader.read(row - self.bounds[number])
        if self.inside:
            sample.update(self._tags_at(row))
        return sample if transform is None else transform(sample)

    def read_many(self, rows: Ints) -> list[Any]:
        samples: list[Any] = [None] * len(rows)
        for (reader, transform, _), places, own in self.by_segment(rows):
            for place, sample in zip(places.tolist(), reader.read_many(own)):
                if self.inside:
                    sample.update(self._tags_at(rows.item(place)))
                samples[place] = sample if transform is None else transform(sample)
        return samples

    def read_columns(self, rows: Ints, batch: Gathering) -> dict[str, Column]:
        """The features that all these rows have, and the tags that come inside samples."""
        self.read_into(rows, batch, np.arange(len(rows)))
        columns = batch.finish(self.features)
        for name, tag in self.inside_columns.items():
            columns[name] = batch.column_of(name, [tag[row].as_py() for row in rows.tolist()])
        return columns

    def read_into(self, rows: Ints, batch: Gathering, places: Ints) -> None:
        """As `Reader.read_into`: the features, without any transform."""
        for (reader, _, _), own_places, own in self.by_segment(rows):
            reader.read_into(own, batch, places[own_places].tolist())

    def _tags_at(self, row: int) -> Sample:
        return {name: column[row].as_py() for name, column in self.inside_columns.items()}

    @cached_property
    def inside_columns(self) -> dict[str, pa.ChunkedArray]:
        """Read with the first sample, and not before: `with_tags` may still add one of them."""
        if unknown := [name for name in self.inside if name not in self.column_names]:
            raise UsageError(
                f"tags= asks for {unknown[0]!r}, but there is no such tag. There are: "
                f"{show_some(self.column_names, limit=50)}. To add one from a file, use ds.with_tags(...)."
            )
        return {name: self.column(name, None, dictionary=True) for name in self.inside}

    def inside_schema(self, rows: Rows) -> Schema:
        """The schema of the tags inside a view's samples. A tag with nulls is mixed, and so a list in every batch."""
        leaves: Schema = {}
        for name, column in self.inside_columns.items():
            kind = self.tag_type(name) or "str"
            if column.null_count and take(column.is_null(), as_array(rows)).combine_chunks().true_count:
                leaves[name,] = Leaf("mixed", "", None, None)
            elif kind == "str":
                leaves[name,] = Leaf(kind, "uint8", (0,), (MAX_TAG,))
            else:
                leaves[name,] = Leaf(kind, np.dtype({"int": "int64"}.get(kind, kind)).name, (), ())
        return leaves

    @cached_property
    def tag_names(self) -> list[str]:
        return tag_names(segment.tag_types for segment in self.segments)

    @property
    def column_names(self) -> list[str]:
        return ["key", "input", *self.tag_names]

    def tag_type(self, name: str) -> str | None:
        """The type that a tag has in all segments together, or None if it is no tag."""
        kinds = [segment.tag_types.get(name) for segment in self.segments]
        if not any(kinds):
            return None
        return common_type(name, kinds, lambda at: self.segments[at].column(name, None, kinds[at], dictionary=False))

    def column(self, name: str, rows: Ints | None, *, dictionary: bool) -> pa.ChunkedArray:
        """A tag, the keys, their hashes or the inputs: at some rows, or at all."""
        kind = self.tag_type(name)
        if rows is None:
            return end_to_end([each.column(name, None, kind, dictionary=dictionary) for each in self.segments])
        held = self.by_segment(rows) or [Held(self.segments[0], rows, rows)]
        column = end_to_end([segment.column(name, own, kind, dictionary=dictionary) for segment, _, own in held])
        return column if len(held) == 1 else take(column, np.argsort(np.concatenate([each.places for each in held])))
