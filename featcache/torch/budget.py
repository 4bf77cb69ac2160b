"""The BudgetSampler: batches of similar lengths that fit a budget."""

from __future__ import annotations

import heapq
import math
import numbers
from collections.abc import Iterator, Sized

import numpy as np
from numpy.typing import NDArray

from featcache.errors import UsageError
from featcache.torch.epoch import EpochSampler
from featcache.torch.groups import index_type, require_dataset
from featcache.torch.shuffle import Ints, key, permute, subkeys
from featcache.units import show_some

_SIMILAR = 0.9  # Samples down to this share of a bucket's longest are mixed with it.
_BLOCK = 1 << 14


class BudgetSampler(EpochSampler[list[int]]):
    """Lists of indices, for a DataLoader's `batch_sampler`. A batch's size times its longest `tag` fits the `budget`.

    The batches' sizes, and so their count, are the same in every epoch; `shuffle` changes their members and order.
    Every sample comes once, and the largest batches are halved until all ranks have the same number of them.
    """

    def __init__(
        self,
        dataset: Sized,
        tag: str,
        budget: float,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        super().__init__(dataset, shuffle, seed, False, rank, num_replicas)
        if not isinstance(budget, numbers.Real) or not 0 < budget < math.inf:
            raise UsageError(f"budget is {budget!r}. Give a number above 0, in the unit of the tag {tag!r}.")
        self._settings.update(tag=tag, budget=float(budget))
        # Lightning calls set_epoch on a batch sampler's `sampler`.
        self.sampler = self
        lengths = _lengths(dataset, tag, budget)
        dtype = index_type(self._size)
        self._order: NDArray[np.int32 | np.int64] = np.argsort(lengths, kind="stable")[::-1].astype(dtype)
        buckets, edges = _cut(np.sort(lengths), float(budget))
        self._buckets: Ints = buckets
        self._edges: dict[int, Ints] = {1: edges}

    def _batches(self, ranks: int) -> Ints:
        """Where each batch begins among the sorted samples, and where the last ends."""
        if ranks not in self._edges:
            self._edges[ranks] = _halve(self._edges[1], ranks)
        return self._edges[ranks]

    def _total(self, ranks: int) -> int:
        return len(self._batches(ranks)) - 1

    def _items(self, positions: Ints, epoch: int, ranks: int) -> Iterator[list[int]]:
        edges = self._batches(ranks)
        numbers = permute(positions, len(edges) - 1, key(self.seed, epoch, "batches")) if self.shuffle else positions
        step = max(1, _BLOCK * (len(edges) - 1) // self._size)
        for block in np.split(numbers, range(step, len(numbers), step)):
            sizes = edges[block + 1] - edges[block]
            ends = np.cumsum(sizes)
            places = np.arange(ends[-1]) + np.repeat(edges[block + 1] - ends, sizes)
            if self.shuffle:
                bucket = np.searchsorted(self._buckets, places, side="right") - 1
                first = self._buckets[bucket]
                keys = subkeys(key(self.seed, epoch, "members"), bucket)
                places = first + permute(places - first, self._buckets[bucket + 1] - first, keys)
            yield from (batch.tolist() for batch in np.split(self._order[places], ends[:-1]))


def _lengths(dataset: Sized, tag: str, budget: float) -> NDArray[np.float64]:
    dataset = require_dataset(dataset, "tag", "BudgetSampler")
    if tag not in dataset._chain.column_names:
        raise UsageError(
            f"BudgetSampler reads each sample's length from a tag, and there is no tag {tag!r}. There are: "
            f"{show_some(dataset._chain.column_names, limit=50)}. Have the job return fc.Sample(data=..., "
            f"tags={{{tag!r}: length}}), or add the lengths now: "
            f"ds.with_tags({{'key': ds.tag('key'), {tag!r}: lengths}}, same_rows=True)."
        )
    column = dataset.tag(tag)
    if not str(column.type).startswith(("int", "uint", "float", "double")):
        raise UsageError(f"The tag {tag!r} is not numeric. BudgetSampler needs a length, such as seconds or points.")
    lengths: NDArray[np.float64] = column.to_numpy().astype(np.float64, copy=False)  # A missing tag becomes NaN.
    if len(bad := np.flatnonzero(~((lengths >= 0) & (lengths <= budget)))):
        raise UsageError(
            f"{len(bad):,} of the samples do not have a {tag!r} between 0 and the budget of {budget}: "
            f"{dataset.key(int(bad[0]))!r} has {column[int(bad[0])].as_py()}. Raise the budget, or leave them out with "
            f"ds.filter((pc.field({tag!r}) >= 0) & (pc.field({tag!r}) <= {budget})), where pc is pyarrow.compute."
        )
    return lengths


def _halve(edges: Ints, ranks: int) -> Ints:
    """The batches' edges, with the largest batches halved until their count is a multiple of `ranks`."""
    sizes = np.diff(edges)
    needed = -len(sizes) % ranks
    # A heap gives its least entry, so each is (minus the size, the first sample).
    largest = [(-int(sizes[i]), int(edges[i])) for i in np.argsort(-sizes, kind="stable")[:needed]]
    cuts: list[int] = []
    while len(cuts) < needed:
        minus_size, first = heapq.heappop(largest)
        size = -minus_size
        if size < 2:
            break
        half = size // 2
        cuts.append(first + half)
        heapq.heappush(largest, (-half, first))
        heapq.heappush(largest, (-(size - half), first + half))
    return np.sort(np.append(edges, np.array(cuts, np.int64)))


def _cut(ascending: NDArray[np.float64], budget: float) -> tuple[Ints, Ints]:
    """The edges of the buckets and of the batches, among the samples from longest to shortest.

    A bucket is whole batches of the size that its longest sample allows, so its members can change places freely.
    """
    count = len(ascending)
    buckets = [0]
    batches = []
    while (first := buckets[-1]) < count:
        longest = float(ascending[count - 1 - first])
        size = count if longest * count <= budget else int(budget / longest)
        if size * longest > budget:  # The division may round up.
            size -= 1
        similar = count - int(np.searchsorted(ascending, longest * _SIMILAR)) - first
        buckets.append(min(first + math.ceil(similar / size) * size, count))
        batches.append(np.arange(first, buckets[-1], size))
    return np.array(buckets, np.int64), np.concatenate([*batches, np.array([count])]).astype(np.int64)
