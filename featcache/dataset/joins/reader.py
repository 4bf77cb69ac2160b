"""Reading a join: each sample from several chains, and their tags side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featcache.dataset.chain import Chain, Ints, Transform
from featcache.dataset.gathering import Gathering, Sample
from featcache.dataset.reader import Reader
from featcache.dataset.rows import RowMap
from featcache.dataset.source import Source, as_kind, take
from featcache.errors import UsageError
from featcache.format import document
from featcache.format.tags import ITEM_TAGS, arrow_type, numpy_numbers, widest

Clash = Literal["refuse", "first", "last"]
CLASH_FIX = "Pass clash='first' or clash='last' to fc.join, to choose which side's values to keep"


class Link(NamedTuple):
    """One side of a join."""

    chain: Chain
    rows: RowMap  # for each row of the join, the chain's row with that key


class Join:
    """Stands where a Reader does. Its first link is one segment, which gives it its rows and its keys."""

    def __init__(self, links: Sequence[Link], clash: Clash) -> None:
        self.clash = clash
        self.features: list[str] = list(dict.fromkeys(name for link in links for name in link.chain.features))
        self._owners = {name: number for number, link in self._in_rising_rank(links) for name in link.chain.features}
        # A transform is given all that its Dataset was opened with.
        self.links = [
            link if link.chain.transforms else link._replace(chain=link.chain.only(self.owned_by(number)))
            for number, link in enumerate(links)
        ]
        self.source: Source = links[0].chain.segments[0].reader.source
        self.readers: list[Reader] = [reader for link in self.links for reader in link.chain.readers]
        self.transforms: list[Transform] = [each for link in links for each in link.chain.transforms]
        self.schema = {
            path: leaf
            for number, link in enumerate(links)
            for path, leaf in link.chain.schema.items()
            if self._owners.get(path[0]) == number
        }

    def __reduce__(self) -> tuple[object, ...]:
        return Join, (self.links, self.clash)

    def _in_rising_rank(self, links: Sequence[Link]) -> list[tuple[int, Link]]:
        """The links with their numbers, ordered so that the later one wins where two have the same name."""
        return list(enumerate(links))[:: 1 if self.clash == "last" else -1]

    def owned_by(self, number: int) -> list[str]:
        return [name for name in self.features if self._owners[name] == number]

    @cached_property
    def digest(self) -> str:
        sides = [([segment.digest for segment in link.chain.segments], link.rows.digest) for link in self.links]
        return document.digest(sides, self.clash)

    def plain(self) -> Join:
        counts = Counter(name for link in self.links for name in link.chain.features)
        if self.clash == "refuse" and (shared := [name for name, count in counts.items() if count > 1]):
            raise UsageError(
                f"This reads the stored values without the transforms, and two of the joined Datasets store a feature "
                f"{shared[0]!r}. {CLASH_FIX}, or store the joined samples with fc.build and fc.rows."
            )
        return Join([link._replace(chain=link.chain.plain()) for link in self.links], self.clash)

    def only(self, features: Sequence[str]) -> Join:
        return Join([link._replace(chain=link.chain.only(features)) for link in self.links], self.clash)

    def read(self, row: int) -> Sample:
        return self._merged([link.chain.read(link.rows.item(row)) for link in self.links])

    def read_many(self, rows: Ints) -> list[Sample]:
        return list(map(self._merged, zip(*(link.chain.read_many(link.rows[rows]) for link in self.links))))

    def read_into(self, rows: Ints, batch: Gathering, places: list[int]) -> None:
        for link in self._plain_links if self.transforms else self.links:
            link.chain.read_into(link.rows[rows], batch, np.array(places))

    @cached_property
    def _plain_links(self) -> list[Link]:
        return self.plain().links

    def _merged(self, sides: Sequence[object]) -> Sample:
        sample: Sample = {}
        for link, side in zip(self.links, sides):
            if not isinstance(side, Mapping):
                raise UsageError(
                    f"fc.join merges dicts, but an item of {link.chain.places} is a {type(side).__name__}, as fc.cache "
                    "or a transform made it. Join fc.open(path) instead, and pass any transform= to fc.join."
                )
            if self.transforms and (twice := sample.keys() & side.keys()):
                if self.clash == "refuse":
                    raise UsageError(
                        f"After their transforms, two of the joined Datasets both give {twice.pop()!r}. {CLASH_FIX}."
                    )
                if self.clash == "first":
                    side = {name: value for name, value in side.items() if name not in twice}
            sample.update(side)
        return sample

    @cached_property
    def tag_types(self) -> dict[str, str]:
        names = dict.fromkeys(name for link in self.links for name in link.chain.tag_names)
        return {name: self._having(name)[0].chain.tag_type(name) or "" for name in names}

    def _having(self, tag: str) -> list[Link]:
        """The links that have a tag. The one that wins comes first."""
        return [link for _, link in reversed(self._in_rising_rank(self.links)) if tag in link.chain.tag_names]

    def column(self, name: str, rows: Ints | None, kind: str | None, *, dictionary: bool) -> pa.ChunkedArray:
        """As `Source.column`. A tag that several sides have must be equal there, unless `clash` has chosen one."""
        having = self._having(name)
        if not (having and kind):
            return self.source.column(name, rows, kind, dictionary=dictionary)
        if rows is None:
            rows = np.arange(self.source.footer.rows)
        column = _tag_of(having[0], name, rows, dictionary)
        for other in having[1:] if self.clash == "refuse" and name not in ITEM_TAGS else ():
            is_joined = np.logical_and.reduce([link.rows[rows] >= 0 for link in self.links])
            differing = rows[is_joined & _differ(column, _tag_of(other, name, rows, dictionary))]
            if len(differing):
                raise UsageError(
                    f"{having[0].chain.places} and {other.chain.places} both have the tag {name!r}, with different "
                    f"values, as for the key {self.source.key(differing.item(0))!r}. {CLASH_FIX}."
                )
        return as_kind(column, kind, dictionary=dictionary)


def _tag_of(link: Link, name: str, rows: Ints, dictionary: bool) -> pa.ChunkedArray:
    """Null where the link lacks the row, which is then in no view of the join."""
    own = link.rows[rows]
    is_there = own >= 0
    column = link.chain.column(name, own[is_there], dictionary=dictionary)
    return column if is_there.all() else take(column, np.where(is_there, np.cumsum(is_there) - 1, -1))


def _differ(one: pa.ChunkedArray, other: pa.ChunkedArray) -> NDArray[np.bool_]:
    import pyarrow.compute as pc

    types = {getattr(column.type, "value_type", column.type) for column in (one, other)}
    kind = widest(next((k for k in ("bool", "int", "float") if arrow_type(k) == each), "str") for each in types)
    one, other = (as_kind(column, kind, dictionary=False) for column in (one, other))
    both_lack = pc.and_(one.is_null(nan_is_null=True), other.is_null(nan_is_null=True))
    same = pc.or_kleene(both_lack, pc.equal(one, other))
    return ~numpy_numbers(pc.and_kleene(same, same.is_valid()).cast(pa.uint8()), np.bool_)
