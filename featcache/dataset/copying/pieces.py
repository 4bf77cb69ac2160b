"""A view cut into pieces to copy. The cut follows from the view alone, so a second run finds what the first wrote."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.dataset import rows as view_rows
from featcache.dataset import stored
from featcache.dataset.chain import Chain, Ints
from featcache.dataset.dataset import Dataset
from featcache.dataset.reader import Reader
from featcache.errors import UsageError
from featcache.format import document
from featcache.format.copy_note import PIECE_DIGITS
from featcache.format.plan import on_any_node
from featcache.format.shard import Array
from featcache.format.tags import KEY_HASH, numpy_numbers

_PIECE_ROWS = 32_768
_PIECE_BYTES = 128 << 20


class Bundle(NamedTuple):
    """Features that one producer has computed together, in whichever cache. The copy keeps them together."""

    producer: str  # its id in the copy
    chain: Chain  # of these features alone


class Piece(NamedTuple):
    """One bundle of consecutive samples. Most become one shard."""

    name: str
    bundle: Bundle
    rows: view_rows.Rows  # in the chain


class CopyPlan(NamedTuple):
    name: str
    view: Dataset
    bundles: list[Bundle]
    pieces: list[Piece]  # those of each bundle in order


class Lot(NamedTuple):
    """The samples of a request that lie in one cache, in shards of one layout."""

    reader: Reader
    arrays: list[Array]  # that hold the reader's features
    places: Ints  # among the samples
    shards: NDArray[np.uint32]
    shard_rows: Ints
    rows: Ints  # in the cache
    sizes: NDArray[np.float64]  # for each sample, about how many bytes it has there

    def at(self, which: NDArray[np.bool_] | Ints | slice) -> Lot:
        columns = self.places[which], self.shards[which], self.shard_rows[which], self.rows[which], self.sizes[which]
        return Lot(self.reader, self.arrays, *columns)


def plan_copy(view: Dataset) -> CopyPlan:
    view = stored.plain(view)
    _refuse_repeats(view)
    origins = _origins(view._chain)
    name = document.digest(view.digest, list(origins.items()), on_any_node(stored.numbering(view)))
    bundles = _bundles(view._chain, origins)
    pieces = [
        Piece(document.digest(name, bundle.producer, start, stop)[:PIECE_DIGITS], bundle, view._rows[start:stop])
        for bundle in bundles
        for start, stop in _cuts(bundle.chain, view._rows)
    ]
    return CopyPlan(name, view, bundles, pieces)


def _refuse_repeats(view: Dataset) -> None:
    if len(view._chain.segments) == 1 and isinstance(view._rows, range):
        return
    hashes = numpy_numbers(view._column(KEY_HASH, dictionary=False), np.uint64)
    lined = np.sort(hashes)
    for twice in np.unique(lined[1:][lined[1:] == lined[:-1]]):
        seen: dict[str, int] = {}
        for index in np.flatnonzero(hashes == twice).tolist():
            key = view.key(index)
            if seen.setdefault(key, index) != index:
                raise UsageError(
                    f"The samples {seen[key]:,} and {index:,} of this view both have the key {key!r}, and a key must "
                    "be unique in a cache. Drop the repeats with ds.subset, or build the caches with other keys."
                )


_Origin = tuple[tuple[int, str], ...]  # the readers that have a feature, by number, each with its producer there


def _origins(chain: Chain) -> dict[str, _Origin]:
    readers = list(enumerate(chain.readers))
    return {
        name: tuple((at, reader.source.footer.features[name]) for at, reader in readers if name in reader.features)
        for name in chain.features
    }


def _bundles(chain: Chain, origins: dict[str, _Origin]) -> list[Bundle]:
    bundles: dict[str, Bundle] = {}
    for origin in dict.fromkeys(origins.values()):
        features = [name for name in origins if origins[name] == origin]
        ids = {producer for _, producer in origin}
        # An id tells which settings made a feature, so it stays wherever it can.
        producer = ids.pop() if len(ids) == 1 and ids.isdisjoint(bundles) else document.digest(features)
        bundles[producer] = Bundle(producer, chain.only(features))
    return list(bundles.values())


def _cuts(chain: Chain, rows: view_rows.Rows) -> Iterator[tuple[int, int]]:
    for first in range(0, len(rows), _PIECE_ROWS):
        own = view_rows.as_array(rows[first : first + _PIECE_ROWS])
        yield from ((first + start, first + stop) for start, stop in cut(lots_of(chain, own), len(own), _PIECE_BYTES))


def cut(lots: list[Lot], count: int, size: int) -> list[tuple[int, int]]:
    """The bounds of stretches of `count` samples, each of about `size` bytes."""
    sizes = np.zeros(count)
    for lot in lots:
        sizes[lot.places] = lot.sizes
    stretches = ((np.cumsum(sizes) - sizes) / size).astype(np.int64)
    starts = [0, *(np.flatnonzero(np.diff(stretches)) + 1).tolist()]
    return list(zip(starts, [*starts[1:], count]))


def lots_of(chain: Chain, rows: Ints) -> list[Lot]:
    """Where a bundle lies for these rows. A sample that has none of its features may be in no lot."""
    lots = []
    for reader, places, own in chain.stored(rows):
        if not reader.features:
            continue
        footer = reader.source.footer
        producer = footer.features[reader.features[0]]
        shards, shard_rows = next(runs for runs in footer.runs if producer in runs.producers).locate(own)
        layouts = footer.shard_layouts[shards]
        for layout in np.flatnonzero(np.bincount(layouts)).tolist():
            wanted = {
                number: array
                for number, array in enumerate(footer.layouts[layout])
                if array.producer == producer and array.feature in (None, *reader.features)
            }
            if wanted:
                sizes = sum(footer.shard_sizes[:, number][shards] for number in wanted) / footer.shard_rows[shards]
                lot = Lot(reader, list(wanted.values()), places, shards, shard_rows, own, sizes)
                is_own = layouts == layout
                lots.append(lot if is_own.all() else lot.at(is_own))
    return lots
