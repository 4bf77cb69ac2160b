"""A dataset's samples by tag value, by cache or by shard."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, cast

import numpy as np

from featcache.errors import UsageError
from featcache.torch.shuffle import Ints

if TYPE_CHECKING:
    import pyarrow as pa

    from featcache.dataset.dataset import Dataset

_BLOCK = 1 << 18


def index_type(size: int) -> type[np.int32 | np.int64]:
    return np.int32 if size < 2**31 else np.int64


def require_dataset(dataset: Sized, method: str, option: str) -> Dataset:
    """The dataset, if it has the method that an option needs. A wrapper that hands the method on will do."""
    if not hasattr(dataset, method):
        raise UsageError(
            f"{option} needs a featcache Dataset, and this is a {type(dataset).__name__}. "
            "Use ds.subset and fc.concat in place of torch's Subset and ConcatDataset."
        )
    return cast("Dataset", dataset)


class Groups:
    """The members of numbered groups, kept as runs of neighbours: 8 bytes a run, and no Python object a sample."""

    def __init__(self, size: int, blocks: Iterable[Ints]) -> None:
        """`blocks` hold the group's number for each of `size` samples, in order."""
        dtype = index_type(size)
        done = 0
        starts = []  # each run's first sample
        labels = []  # and its group
        for block in blocks:
            edges = np.flatnonzero(np.append(True, block[1:] != block[:-1]))
            starts.append((edges + done).astype(dtype))
            labels.append(block[edges].astype(np.min_scalar_type(block.max())))
            done += len(block)
        start = np.concatenate([*starts, np.array([size], dtype)])
        label = np.concatenate(labels or [np.zeros(0, np.uint8)])
        del starts
        runs = np.append(0, np.cumsum(np.bincount(label)))
        order = np.argsort(label, kind="stable")
        # With the samples lined up by group: where each run begins, and where each group does.
        self._run = np.zeros(len(start), dtype)
        np.cumsum(np.diff(start)[order], dtype=dtype, out=self._run[1:])
        self._index = start[order]
        self._group = self._run[runs].astype(np.int64)
        self.sizes: Ints = np.diff(self._group)

    def member(self, groups: Ints, places: Ints) -> Ints:
        """The index of each group's sample at that place."""
        lined = (self._group[groups] + places).astype(self._run.dtype)
        run = np.searchsorted(self._run, lined, side="right") - 1
        indices: Ints = (self._index[run] + (lined - self._run[run])).astype(np.int64)
        return indices


def _blocks(size: int) -> Iterator[Ints]:
    return (np.arange(first, min(first + _BLOCK, size)) for first in range(0, size, _BLOCK))


def by_cache(dataset: Sized) -> Groups:
    locate = require_dataset(dataset, "locate", "weights=").locate
    return Groups(len(dataset), (locate(block)[0] for block in _blocks(len(dataset))))


def by_shard(dataset: Sized) -> Groups:
    locate = require_dataset(dataset, "locate", "window=").locate
    return Groups(len(dataset), (locate(block)[1] for block in _blocks(len(dataset))))


def by_tag(dataset: Sized, tag: str) -> tuple[Groups, list[Hashable]]:
    """The groups, and each one's value of the tag. Samples without the tag, or with NaN, are the group None."""
    values: dict[Hashable, int] = {}

    def numbered(column: pa.ChunkedArray) -> Iterator[Ints]:
        for chunk in column.chunks:
            for first in range(0, len(chunk), _BLOCK):
                encoded = chunk.slice(first, _BLOCK)
                encoded = encoded if hasattr(encoded, "dictionary") else encoded.dictionary_encode()
                codes = encoded.indices.cast("int32").fill_null(len(encoded.dictionary)).to_numpy()
                names = [*encoded.dictionary.to_pylist(), None]
                # Numbered as they first appear, so that the order does not depend on how the column is stored.
                present, firsts = np.unique(codes, return_index=True)
                numbers = np.zeros(len(names), np.int64)
                for code in present[np.argsort(firsts)]:
                    name = names[code]
                    is_nan = name != name
                    numbers[code] = values.setdefault(None if is_nan else name, len(values))
                yield numbers[codes]

    groups = Groups(len(dataset), numbered(require_dataset(dataset, "tag", "by=").tag(tag)))
    return groups, list(values)
