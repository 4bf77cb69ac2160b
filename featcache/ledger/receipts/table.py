"""The first documents of many receipts as columns, so that nothing needs a Python object for each."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from featcache.format.document import Texts
from featcache.format.layout import RUN
from featcache.format.receipt import Entry, Outcome, Receipt
from featcache.ledger.receipts.pattern import Pattern, numbers_of
from featcache.ledger.spans import Ints, Mask, groups_of, offsets

Ids = NDArray[np.bytes_]
ID_TYPE = "S24"
# For each column, its type and the shape of one of its rows.
COLUMNS: dict[str, tuple[str, tuple[int, ...]]] = {
    "name_bytes": ("uint8", ()),
    "name_lengths": ("uint32", ()),
    "entries": ("int64", (len(Entry._fields),)),
    "spans": ("int64", (3,)),
    "outcomes": ("int64", (len(Outcome._fields),)),
    "numbers": ("int64", ()),  # of the arrays, as its pattern places them
    "causes": ("uint8", ()),  # JSON, or nothing
    "failed_keys": ("uint8", ()),
    "voids": ("uint8", ()),
}


def as_ids(names: Iterable[str]) -> Ids:
    return np.array(list(names), ID_TYPE)


class Ragged(NamedTuple):
    """Some rows of each receipt, end to end."""

    values: NDArray[Any]
    bounds: Ints

    @property
    def counts(self) -> Ints:
        return np.diff(self.bounds)

    @property
    def owners(self) -> Ints:
        """Each row's receipt."""
        return np.repeat(np.arange(len(self.bounds) - 1), self.counts)

    def of(self, receipt: int) -> NDArray[Any]:
        return self.values[self.bounds[receipt] : self.bounds[receipt + 1]]

    def json_of(self, receipt: int) -> list[Any]:
        return list(json.loads(self.of(receipt).tobytes() or b"[]"))

    def take(self, receipts: Ints) -> Ragged:
        counts = self.counts[receipts]
        filled = receipts[counts > 0]
        starts, ends = self.bounds[filled], self.bounds[filled + 1]
        breaks = np.flatnonzero(starts[1:] != ends[:-1])
        stretches = zip([*starts[:1], *starts[breaks + 1].tolist()], [*ends[breaks].tolist(), *ends[-1:]])
        parts = [self.values[start:end] for start, end in stretches]
        return Ragged(np.concatenate([self.values[:0], *parts]), offsets(counts))


def _json_bytes(values: Sequence[object]) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(values).encode() if values else b"", np.uint8)


def _rows_of(receipt: Receipt) -> dict[str, NDArray[Any]]:
    return {
        "name_bytes": receipt.names["utf8"],
        "name_lengths": receipt.names["lengths"],
        "entries": receipt.entries,
        "spans": receipt.spans,
        "outcomes": receipt.outcomes,
        "numbers": np.array(numbers_of(receipt.arrays), np.int64),
        "causes": _json_bytes(receipt.causes),
        "failed_keys": _json_bytes(receipt.failed_keys),
        "voids": _json_bytes(receipt.voids),
    }


@dataclass(frozen=True, eq=False)
class Receipts(Sequence[Receipt]):
    """In the order of their ids. Indexing makes a `Receipt`, which is too slow to do for all."""

    ids: Ids
    patterns: dict[str, Pattern]  # by their texts
    pattern_numbers: Ints
    columns: dict[str, Ragged]
    is_summarized: Mask

    @classmethod
    def of(cls, receipts: Iterable[Receipt]) -> Receipts:
        if isinstance(receipts, Receipts):
            return receipts
        ids, pattern_numbers = [], []
        numbers: dict[str, int] = {}
        patterns = {}
        rows = {name: [np.zeros((0, *shape), dtype)] for name, (dtype, shape) in COLUMNS.items()}
        for receipt in receipts:
            pattern = Pattern.of(receipt)
            text = pattern.dump()
            patterns[text] = pattern
            pattern_numbers.append(numbers.setdefault(text, len(numbers)))
            ids.append(receipt.id)
            for name, own in _rows_of(receipt).items():
                rows[name].append(own)
        columns = {}
        for name in COLUMNS:
            parts = rows.pop(name)
            columns[name] = Ragged(np.concatenate(parts), offsets([len(part) for part in parts[1:]]))
        return cls(
            as_ids(ids), patterns, np.array(pattern_numbers, np.int64), columns, np.zeros(len(ids), bool)
        )._sorted()

    def _sorted(self) -> Receipts:
        return self._take(np.unique(self.ids, return_index=True)[1])

    def _take(self, numbers: Ints) -> Receipts:
        if np.array_equal(numbers, np.arange(len(self))):
            return self
        used, pattern_numbers = np.unique(self.pattern_numbers[numbers], return_inverse=True)
        patterns = list(self.patterns.items())
        return Receipts(
            self.ids[numbers],
            dict(patterns[number] for number in used.tolist()),
            pattern_numbers,
            {name: column.take(numbers) for name, column in self.columns.items()},
            self.is_summarized[numbers],
        )

    def where(self, kept: Mask) -> Receipts:
        return self._take(np.flatnonzero(kept))

    def plus(self, more: Iterable[Receipt]) -> Receipts:
        other = Receipts.of(more)
        if not (self and other):
            return self or other
        patterns = self.patterns | other.patterns
        numbers = {text: number for number, text in enumerate(patterns)}
        renumbered = np.array([numbers[text] for text in other.patterns], np.int64)[other.pattern_numbers]
        columns = {
            name: Ragged(
                np.concatenate([column.values, other.columns[name].values]),
                offsets(np.concatenate([column.counts, other.columns[name].counts])),
            )
            for name, column in self.columns.items()
        }
        return replace(
            self,
            ids=np.concatenate([self.ids, other.ids]),
            patterns=patterns,
            pattern_numbers=np.concatenate([self.pattern_numbers, renumbered]),
            columns=columns,
            is_summarized=np.concatenate([self.is_summarized, other.is_summarized]),
        )._sorted()

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, number: int) -> Receipt: ...
    @overload
    def __getitem__(self, number: slice) -> list[Receipt]: ...
    def __getitem__(self, number: int | slice) -> Receipt | list[Receipt]:
        if isinstance(number, slice):
            return [self[each] for each in range(len(self))[number]]
        number = range(len(self))[number]
        pattern, columns = self.pattern(number), self.columns
        return Receipt(
            id=self.ids[number].decode(),
            producers=pattern.producers,
            context=pattern.context,
            names={"utf8": columns["name_bytes"].of(number), "lengths": columns["name_lengths"].of(number)},
            entries=columns["entries"].of(number),
            spans=columns["spans"].of(number),
            arrays=pattern.filled(columns["numbers"].of(number)),
            tags=pattern.tags,
            outcomes=columns["outcomes"].of(number),
            causes=[tuple(cause) for cause in columns["causes"].json_of(number)],
            failed_keys=columns["failed_keys"].json_of(number),
            voids=[tuple(void) for void in columns["voids"].json_of(number)],
        )

    @cached_property
    def pattern_list(self) -> list[Pattern]:
        return list(self.patterns.values())

    def pattern(self, number: int) -> Pattern:
        return self.pattern_list[self.pattern_numbers.item(number)]

    def having(self, test: Callable[[Pattern], object]) -> Mask:
        passes: Mask = np.array([bool(test(pattern)) for pattern in self.pattern_list], bool)[self.pattern_numbers]
        return passes

    def by_pattern(self, numbers: Ints) -> Iterator[tuple[Pattern, Ints, Ints]]:
        """Each pattern of some receipts, as they first appear: with its places among them, and their numbers."""
        column = self.columns["numbers"]
        for which, places in sorted(groups_of(self.pattern_numbers[numbers]), key=lambda group: group[1][0]):
            pattern = self.pattern_list[which]
            yield pattern, places, column.values[column.bounds[numbers[places], None] + np.arange(pattern.width)]

    def places_of(self, ids: Ids) -> tuple[Ints, Mask]:
        """The numbers of those that are here, and which they are."""
        places = self.ids.searchsorted(ids)
        is_here = places < len(self)
        is_here[is_here] = self.ids[places[is_here]] == ids[is_here]
        return places[is_here], is_here

    @property
    def names(self) -> Texts:
        return {"utf8": self.columns["name_bytes"].values, "lengths": self.columns["name_lengths"].values}

    @cached_property
    def runs(self) -> tuple[list[str], Ints]:
        """The runs that wrote them, and each one's place among those."""
        names, numbers = np.unique(self.ids.astype(f"S{RUN}"), return_inverse=True)
        return [name.decode() for name in names.tolist()], numbers

    @cached_property
    def row_bounds(self) -> Ints:
        """Where each one's rows start when those of all are numbered through, and then the end."""
        spans = self.columns["spans"]
        bounds: Ints = offsets(spans.values[:, 2])[spans.bounds]
        return bounds

    @property
    def rows(self) -> Ints:
        return np.diff(self.row_bounds)

    @cached_property
    def has_only_tags(self) -> Mask:
        only: Mask = (self.rows > 0) & ~self.having(lambda pattern: pattern.arrays)
        return only

    @cached_property
    def voids(self) -> list[tuple[str, str, int, int]]:
        column = self.columns["voids"]
        return [tuple(void) for number in np.flatnonzero(column.counts).tolist() for void in column.json_of(number)]

    def rows_written_by(self, run: str) -> int:
        is_own = self.ids.astype(f"S{RUN}") == run.encode()
        return int(self.rows[is_own & ~self.has_only_tags].sum())
