"""The Sampler: which sample stands at each position of an epoch."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, Literal, Union

import numpy as np
from numpy.typing import NDArray

from featcache.dataset.remote.needs import BLOCK, Chances, Glimpse
from featcache.errors import UsageError
from featcache.torch.epoch import EpochSampler, whole
from featcache.torch.groups import Groups, by_cache, by_shard, by_tag
from featcache.torch.passes.cursor import Place
from featcache.torch.passes.ranks import Neighbours
from featcache.torch.shuffle import Ints, key, permute, subkeys
from featcache.units import show_some

Weights = Union[Literal["balanced"], Mapping[Any, float], Sequence[float]]

_GLIMPSES = 64  # of each shard, to see when it is read


class Sampler(EpochSampler[int]):
    """This rank's indices, as a pure function of the seed, the epoch and the position.

    With `shuffle`, for training, all ranks get the same count: to that end a few samples are repeated or, with
    `drop_last`, left out. Without it, for validation, every sample comes exactly once over all ranks.

    - `repeats`: each drawn sample comes this many times, on different ranks. The epoch keeps its length, as in DeiT.
    - `weights`: the share of an epoch for each value of the tag `by`, as a dict; for each cache of a concat, as a
      list; or "balanced", for equal shares. A group's samples repeat only when it has run out.
    - `window`: each rank reads from this many shards at a time, not from all. A `cache_dir` gets the next ones ahead.
    - `num_samples`: the length of an epoch over all ranks, if not `len(dataset)`.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        repeats: int = 1,
        weights: Weights | None = None,
        by: str | None = None,
        window: int | None = None,
        num_samples: int | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        super().__init__(dataset, shuffle, seed, drop_last, rank, num_replicas)
        self._repeats = whole(repeats, "repeats", 1)
        self._window = None if window is None else whole(window, "window", 1)
        self._length = self._size if num_samples is None else whole(num_samples, "num_samples", 1)
        if not shuffle and (repeats > 1 or any(option is not None for option in (weights, window, num_samples))):
            raise UsageError(
                "shuffle=False gives every sample once, in order. repeats, weights, window and num_samples need "
                "shuffle=True."
            )
        if by is not None and weights is None:
            raise UsageError(f'by={by!r} needs weights: "balanced", or a dict from the tag\'s values to their shares.')
        if window is not None and weights is not None:
            raise UsageError("Weighted draws come from all shards at once. Give either window or weights.")
        if not self._size and (num_samples is not None or weights is not None):
            raise UsageError("The dataset is empty, so there is nothing to draw. Check its filter.")
        self._shares: NDArray[np.float64] | None = None
        if weights is not None:
            self._groups, self._shares = _weigh(dataset, weights, by)
        elif window is not None:
            self._groups = by_shard(dataset)
        shares = None if self._shares is None else hashlib.sha256(self._shares.tobytes()).hexdigest()[:16]
        self._settings.update(repeats=self._repeats, weights=shares, by=by, window=self._window, length=self._length)

    def _total(self, ranks: int) -> int:
        return self._length

    def _items(self, positions: Ints, epoch: int, ranks: int) -> list[int]:
        # Neighbouring positions belong to different ranks, so a sample's repeats do too.
        draws = positions // self._repeats
        if not self.shuffle:
            indices = positions
        elif self._shares is not None:
            indices = self._weighted(draws, self._shares, epoch)
        else:
            # An epoch that is longer than the dataset goes through it several times, each in an order of its own.
            laps, draws = np.divmod(draws, self._size)
            indices = np.empty_like(draws)
            for lap in np.unique(laps).tolist():
                now = laps == lap
                if self._window is None:
                    indices[now] = permute(draws[now], self._size, key(self.seed, epoch, lap))
                else:
                    indices[now] = self._by_shard(draws[now], self._window * ranks, (self.seed, epoch, lap))
        return list(indices.tolist())

    def _chances(self, start: Place, machine: Neighbours) -> Iterator[Chances]:
        if not self.shuffle:
            yield range(start.position, self._size), machine.share
            return
        # A draw reaches this machine if any of its repeats does.
        reach = min(1, machine.share + (self._repeats - 1) / machine.among)
        draws = (self._length - start.position) / self._repeats * reach
        if self._shares is None:
            yield range(self._size), min(1, draws / self._size)
            return
        sizes = self._groups.sizes
        ends = np.cumsum(sizes)
        for first in range(0, self._size, BLOCK):
            lined = np.arange(first, min(first + BLOCK, self._size))
            groups = np.searchsorted(ends, lined, side="right")
            members = self._groups.member(groups, lined - (ends - sizes)[groups])
            yield members, np.minimum(1, draws * self._shares[groups] / sizes[groups])

    def _glimpse(self, start: Place, machine: Neighbours) -> Glimpse | None:
        if self._window is None:
            return None
        shard_size = self._size // np.count_nonzero(self._groups.sizes)
        stride = max(1, int(shard_size) // _GLIMPSES)
        while math.gcd(stride, self._window * self._repeats) > 1:  # else it would see only some of the lanes
            stride += 1
        turns = np.arange(0, -(-(self._length - start.position) // machine.size), stride)
        positions = (start.position + turns[:, None] * machine.size + np.array(machine.ranks)).ravel()
        positions = positions[positions < self._length]
        _, firsts = np.unique(positions // self._repeats, return_index=True)
        positions = positions[firsts]
        indices = np.array(self._items(positions, start.epoch, start.ranks), np.int64)
        laps = max(1, (self._length - start.position) / self._repeats / self._size)
        weight = stride * machine.share * machine.size / len(machine.ranks)
        pace = self._window * self._repeats
        return Glimpse(indices, (positions - start.position) // machine.size, weight, laps, pace, stride * pace)

    def _weighted(self, draws: Ints, shares: NDArray[np.float64], epoch: int) -> Ints:
        """Line the epoch's draws up by group, each with its share of them, and shuffle the line."""
        count = -(-self._length // self._repeats)
        # Rounding at a random offset gives even a share of less than one draw its due, over the epochs.
        offset = int(key(self.seed, epoch, "offset")[0]) % 2**20 / 2**20
        ends = np.cumsum(shares)
        edges = np.append(0, np.floor(ends / ends[-1] * count + offset).astype(np.int64).clip(max=count))
        slots = permute(draws, count, key(self.seed, epoch, "slots"))
        groups = np.searchsorted(edges, slots, side="right") - 1
        return self._members(groups, slots - edges[groups], (self.seed, epoch))

    def _by_shard(self, draws: Ints, lanes: int, seed: tuple[int, ...]) -> Ints:
        """Line the shards up at random, cut the line into equal lanes, and take from each lane in turn."""
        sizes = self._groups.sizes
        order = permute(np.arange(len(sizes)), len(sizes), key(*seed, "shards"))
        edges = np.append(0, np.cumsum(sizes[order]))
        steps, lane = np.divmod(draws, lanes)
        length, longer = divmod(self._size, lanes)
        slots = lane * length + np.minimum(lane, longer) + steps
        turn = np.searchsorted(edges, slots, side="right") - 1
        return self._members(order[turn], slots - edges[turn], seed)

    def _members(self, groups: Ints, places: Ints, seed: tuple[int, ...]) -> Ints:
        sizes = self._groups.sizes[groups]
        return self._groups.member(groups, permute(places % sizes, sizes, subkeys(key(*seed, "members"), groups)))


def _weigh(dataset: Sized, weights: Weights, by: str | None) -> tuple[Groups, NDArray[np.float64]]:
    """The groups, and each one's share of an epoch."""
    if isinstance(weights, str) and weights == "balanced":
        groups = by_cache(dataset) if by is None else by_tag(dataset, by)[0]
        return groups, _shares_of(groups, (groups.sizes > 0).tolist())
    if by is not None and isinstance(weights, Mapping):
        groups, values = by_tag(dataset, by)
        if missing := [repr(value) for value in values if value not in weights]:
            raise UsageError(f"weights has no share for {by} = {show_some(missing)}. Give 0 to leave a value out.")
        if absent := [repr(value) for value in weights if weights[value] and value not in values]:
            raise UsageError(f"No sample has {by} = {show_some(absent)}. Take it out of weights.")
        return groups, _shares_of(groups, [weights[value] for value in values])
    if by is None and hasattr(weights, "__len__") and not isinstance(weights, (str, Mapping)):
        groups = by_cache(dataset)
        if len(weights) != len(groups.sizes):
            raise UsageError(
                f"There are {len(weights):,} weights, but the samples are from {len(groups.sizes)} caches. Give one "
                'for each cache of the concat, or weigh by a tag with by="TAG".'
            )
        return groups, _shares_of(groups, weights)
    raise UsageError(
        'weights must be "balanced"; a list, with a share for each cache of a concat; or, with by="TAG", a dict '
        "with a share for each value of that tag."
    )


def _shares_of(groups: Groups, weights: Sequence[float]) -> NDArray[np.float64]:
    """One weight for each group, checked and scaled to add up to 1."""
    try:
        shares = np.array(weights, np.float64)
    except (TypeError, ValueError):
        shares = np.array([np.nan])
    if shares.ndim != 1 or not (np.isfinite(shares).all() and shares.min() >= 0 and shares.max() > 0):
        given = show_some(list(weights))
        raise UsageError(f"weights must be finite numbers, none below 0 and some above; got {given}.")
    if len(empty := np.flatnonzero((shares > 0) & (groups.sizes == 0))):
        raise UsageError(f"Cache {empty[0]} of the concat has no samples in this view. Give it the weight 0.")
    shares /= shares.sum()
    return shares
