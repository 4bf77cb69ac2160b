"""Whether this rank deals from the same order as rank 0. If not, their shares overlap, and samples are left out.

Rank 0 notes where its passes begin in the process group's key-value store, so no rank ever waits for another. Ranks
that run at their own pace may be an epoch apart for a while, so the others look only if the ranks have met meanwhile.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch.distributed

from featcache.dataset import stored
from featcache.dataset.dataset import Dataset
from featcache.format import document
from featcache.torch.passes import callers
from featcache.torch.passes.cursor import Place

if TYPE_CHECKING:
    from featcache.torch.epoch import EpochSampler

_POSITIONS = 1 << 36  # of an epoch. The store reads without waiting only by `add`, so a place must be one integer
_latest: dict[str, int] = {}  # by key, where this rank's last pass began, which may be inside the one that looks


class Agreement:
    """For one pass. Two loaders of one sampler's settings are told apart by their `batch_size`."""

    def __init__(self, sampler: EpochSampler[Any], start: Place, batch_size: int | None) -> None:
        self._meetings: int | None = None  # so far. None where there is nothing to check
        # Torch offers neither the store nor the count of collective operations in public, and there may be no group.
        with suppress(Exception):
            rank, size = _c10d().get_rank(), _c10d().get_world_size()
            is_shared = sampler._rank_and_size() == (rank, size) or callers.dealt_among() == size
            if size == 1 or not (sampler.shuffle and is_shared):
                return
            rows = stored.rows_digest(sampler.dataset) if isinstance(sampler.dataset, Dataset) else None
            self._key = f"featcache/{document.digest(sampler._size, rows, sampler._settings, batch_size)}"
            _latest[self._key] = 1 + start.epoch * _POSITIONS + start.position
            if rank:
                self._meetings = _meetings()
            else:
                _c10d()._get_default_store().set(self._key, str(_latest[self._key]))

    def check(self, *, and_place: bool) -> None:
        if self._meetings is None:
            return
        mine = theirs = _latest[self._key]
        with suppress(Exception):
            if _meetings() > self._meetings + 1:
                theirs = _c10d()._get_default_store().add(self._key, 0)
        if not theirs:
            problem = "Rank 0 has no loader with this one's samples, seed and sampler settings"
            fix = (
                "Give all ranks the whole dataset and the same seed, not seed + rank. If each rank already has its "
                "own share, pass num_replicas=1."
            )
        elif and_place and theirs != mine:
            problem = f"This rank's loop began at {_show(mine)}, and rank 0's at {_show(theirs)}"
            fix = (
                "Load a saved state on every rank. A loop that one rank runs alone uses up an epoch, so give it a "
                "loader of its own, with num_replicas=1."
            )
        else:
            return
        result = "So the ranks shuffle differently: some samples come twice in an epoch, and others never."
        warnings.warn(f"{problem}. {result} {fix}", stacklevel=3)


def _c10d() -> Any:
    return torch.distributed.distributed_c10d


def _meetings() -> int:
    return int(_c10d()._get_default_group()._get_sequence_number_for_group())


def _show(place: int) -> str:
    epoch, position = divmod(place - 1, _POSITIONS)
    return f"position {position:,} of epoch {epoch}" if position else f"the start of epoch {epoch}"
