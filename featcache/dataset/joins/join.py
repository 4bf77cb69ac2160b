"""`fc.join`: which rows of several Datasets belong together, and whether they may be joined."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Literal

import numpy as np

from featcache.dataset import rows as view_rows
from featcache.dataset.chain import Chain, Ints, Segment, Transform
from featcache.dataset.dataset import Dataset, check_transform
from featcache.dataset.joins.parents import warn_of_outdated
from featcache.dataset.joins.reader import CLASH_FIX, Clash, Join, Link
from featcache.dataset.numbering import Rows, compare_rows, numbering_of
from featcache.dataset.rows import RowMap
from featcache.errors import UsageError
from featcache.format.manifest import ROW_GROUP
from featcache.format.tags import FORM, KEY_HASH, numpy_numbers
from featcache.units import show_count, show_some


def join(
    datasets: Iterable[Dataset],
    *,
    missing: Literal["refuse", "drop"] = "refuse",
    clash: Clash = "refuse",
    same_rows: bool = False,
    transform: Transform | None = None,
) -> Dataset:
    """A view of the first Dataset's samples, each with the features and tags that the others have for its key.

    `missing="drop"` leaves out the keys that some Dataset lacks. `clash="first"` or `"last"` says whose feature or tag
    counts where several have one name. `same_rows=True` vouches that keys which are row numbers count the same rows.
    `transform` is applied to each joined sample.
    """
    sides = list(datasets) if isinstance(datasets, Iterable) and not isinstance(datasets, Dataset) else []
    if not sides or not all(isinstance(side, Dataset) for side in sides):
        raise UsageError("fc.join takes a list of Datasets from fc.open, as in fc.join([a, b]).")
    if missing not in ("refuse", "drop"):
        raise UsageError(f"missing= takes 'refuse' or 'drop'; got {missing!r}.")
    if clash not in ("refuse", "first", "last"):
        raise UsageError(f"clash= takes 'refuse', 'first' or 'last'; got {clash!r}.")
    check_transform(transform)
    if not same_rows:
        _check_numberings(sides)
    if clash == "refuse":
        _refuse_shared_features(sides)

    warn_of_outdated([reader for side in sides for reader in side._chain.readers])

    first, *others = sides
    maps = [_row_map(first, other, may_drop=missing == "drop") for other in others]
    view = Dataset(_joined_chain(sides, maps, clash, transform), _rows_in_all(first, maps))
    if clash == "refuse" and len(view) <= ROW_GROUP:  # a longer view compares a tag when it is read
        for name in view._chain.tag_names:
            if sum(name in side._chain.tag_names for side in sides) > 1:
                view.tag(name)
    return view


def _joined_chain(sides: Sequence[Dataset], maps: list[RowMap], clash: Clash, transform: Transform | None) -> Chain:
    """The first Dataset's chain, with a join in place of each segment."""
    # Tags come into the joined sample, except where a side's own transform is to see them.
    chains = [side._chain if side._chain.transforms else Chain(side._chain.segments) for side in sides]
    inside = dict.fromkeys(name for side in sides if not side._chain.transforms for name in side._chain.inside)
    first, *others = chains
    segments = []
    for segment, start, end in zip(first.segments, first.bounds, first.bounds[1:]):
        links = [Link(Chain([segment], first.inside), RowMap(range(end - start)))]
        links += [Link(chain, rows.between(start, end)) for chain, rows in zip(others, maps)]
        segments.append(Segment(Join(links, clash), transform))
    return Chain(segments, list(inside))


def _rows_in_all(first: Dataset, maps: list[RowMap]) -> view_rows.Rows:
    rows = first._rows
    for each in maps:
        if not each.is_regular:
            is_there = each[view_rows.as_array(rows)] >= 0
            rows = rows if is_there.all() else view_rows.compact(view_rows.as_array(rows)[is_there])
    return rows


def _check_numberings(sides: Sequence[Dataset]) -> None:
    chains = [side._chain for side in sides if len(side)]
    pairs = [(one, other, compare_rows(one, other)) for one, other in combinations(chains, 2)]
    for one, other, found in pairs:
        if found is Rows.OTHER:
            raise UsageError(
                f"The keys of {one.places} and {other.places} are only row numbers, and they come from different "
                f"sources, so the same key may mean two different samples. {_fix(sides)}"
            )
        if found is Rows.ELSEWHERE:
            raise UsageError(
                f"The keys of {one.places} and {other.places} are only row numbers, and their datasets read files of "
                f"the same names from different folders, as two splits would. {_fix(sides)}"
            )
    for one, other, found in pairs:
        if found is Rows.UNKNOWN:
            numbered, second = (one, other) if numbering_of(one) else (other, one)
            warnings.warn(
                f"The keys of {numbered.places} are only row numbers, and nothing shows that those of "
                f"{second.places} count the same rows. {_fix(sides)}",
                stacklevel=3,
            )
            return


def _fix(sides: Sequence[Dataset]) -> str:
    otherwise = "build both with ids as keys: fc.rows(source, key=...)"
    if any(FORM in side._chain.tag_names for side in sides):  # fc.cache numbers its items, whatever they hold
        otherwise = "give both datasets the same list of samples, in the same order, and cache them again"
    fix = f"If row n is the same sample in both, pass same_rows=True. Otherwise {otherwise}."
    if any(reader.source.footer.parents for side in sides for reader in side._chain.readers):
        return f"If one was built from the other's samples, which have changed since, run that build again. {fix}"
    return fix


def _refuse_shared_features(sides: Sequence[Dataset]) -> None:
    """A transform may rename them, so its side is checked as it is read."""
    sides = [side for side in sides if not side._chain.transforms or side._is_restored]
    for number, side in enumerate(sides):
        for earlier in sides[:number]:
            if shared := [repr(name) for name in side.features if name in earlier.features]:
                raise UsageError(
                    f"{earlier._chain.places} and {side._chain.places} both have the feature {show_some(shared)}. "
                    f"{CLASH_FIX}, or leave one out with fc.open(..., features=[...]). To keep both, rename one: "
                    f"fc.open(..., transform=lambda sample: {{'other': sample[{shared[0]}]}})."
                )


def _row_map(first: Dataset, other: Dataset, *, may_drop: bool) -> RowMap:
    """For each row of the first's chain, the other's row with that key."""
    if _lie_alike(first, other):
        return RowMap(range(len(first._chain)))
    wanted, offered = (numpy_numbers(side._column(KEY_HASH, dictionary=False), np.uint64) for side in (first, other))
    places = _places_among(first, other, wanted, offered)
    if not may_drop:
        _refuse_missing(first, other, np.flatnonzero(places < 0))
        if first._is_whole:  # a view has chosen its samples
            is_taken = np.zeros(len(other), bool)
            is_taken[places] = True
            left = np.flatnonzero(~is_taken)
            _refuse_missing(other, first, left[~np.isin(offered[left], wanted)] if len(left) else left)
    rows = np.full(len(first._chain), -1, np.int32 if len(other._chain) < 1 << 31 else np.int64)
    rows[view_rows.as_array(first._rows)[places >= 0]] = view_rows.pick(other._rows, places[places >= 0])
    return RowMap(rows)


def _lie_alike(first: Dataset, other: Dataset) -> bool:
    """Whether the manifests' footers show that each sample of the first has the same row in the other."""
    one, two = ([each.reader.source.key_checksums for each in side._chain.segments] for side in (first, other))
    if one != two or len(first._chain) != len(other._chain):
        return False
    if isinstance(first._rows, range) and isinstance(other._rows, range):
        return other._is_whole or first._rows == other._rows
    return other._is_whole or np.array_equal(view_rows.as_array(first._rows), view_rows.as_array(other._rows))


def _places_among(first: Dataset, other: Dataset, wanted: np.ndarray, offered: np.ndarray) -> Ints:
    """For each sample of the first, the index of its key in the other, or -1. The arrays are the keys' hashes."""
    if not len(offered):
        return np.full(len(wanted), -1)
    order = np.argsort(offered)
    lined = offered[order]
    turns = np.argsort(wanted)  # a search for sorted values stays in the processor's cache
    at = np.empty(len(wanted), np.int64)
    at[turns] = lined.searchsorted(wanted[turns]).clip(max=len(lined) - 1)
    places: Ints = np.where(lined[at] == wanted, order[at], -1)

    # Where different rows share a hash, the keys themselves decide.
    twins = np.flatnonzero(lined[1:] == lined[:-1])
    twins = twins[view_rows.pick(other._rows, order[twins]) != view_rows.pick(other._rows, order[twins + 1])]
    for place in np.flatnonzero(np.isin(wanted, lined[twins])).tolist() if len(twins) else ():
        key = first.key(place)
        found = [index for index in np.flatnonzero(offered == wanted[place]).tolist() if other.key(index) == key]
        if len(set(view_rows.pick(other._rows, found).tolist())) > 1:
            raise UsageError(
                f"Several samples of {other._chain.places} have the key {key!r}, so fc.join cannot tell which to "
                "use. Join each cache first, and then fc.concat the joins."
            )
        places[place] = found[0] if found else -1
    return places


def _refuse_missing(having: Dataset, lacking: Dataset, indices: Ints) -> None:
    if len(indices):
        keys = show_some([repr(having.key(index)) for index in indices[:5].tolist()], len(indices))
        raise UsageError(
            f"{lacking._chain.places} lacks {show_count(len(indices), 'key')} of {having._chain.places}: {keys}. "
            "Finish its build, or pass missing='drop' to fc.join to leave those samples out."
        )
