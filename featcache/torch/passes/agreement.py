"""Whether this rank deals from the same order as rank 0. If not, their shares overlap, and samples are left out.

Rank 0 notes its epoch in the process group's key-value store, so no rank ever waits for another. Ranks that run at
their own pace may be an epoch apart for a while. So the others look only if the ranks have met since their pass began.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import torch.distributed

from featcache.format import document

_LATEST_STEP = 100


class Agreement:
    """For one shuffled pass. `order` is all that decides it besides the epoch."""

    def __init__(self, order: object, epoch: int, steps: int, share: tuple[int, int]) -> None:
        self.step = 0  # after which to `check`, or 0 for never
        self._epoch = epoch
        # Torch offers neither the store nor the count of collective operations in public, and there may be no group.
        with suppress(Exception):
            inside: Any = torch.distributed.distributed_c10d
            if share[1] == 1 or share != (inside.get_rank(), inside.get_world_size()):
                return
            self._key = f"featcache/{document.digest(order)}"
            if not share[0]:
                inside._get_default_store().set(self._key, str(epoch + 1))
            elif steps > 3:
                self._meetings = _meetings()
                self.step = min(steps // 2 + 2, _LATEST_STEP)

    def check(self) -> None:
        theirs = self._epoch
        with suppress(Exception):
            if _meetings() > self._meetings + 1:
                theirs = torch.distributed.distributed_c10d._get_default_store().add(self._key, 0) - 1
        if theirs == self._epoch:
            return
        if theirs < 0:
            problem = "Rank 0 has no loader with this one's seed, length and sampler settings"
            fix = "Give all ranks the same dataset and the same seed, not seed + rank."
        else:
            problem = f"This rank's loader is in epoch {self._epoch}, and rank 0's in epoch {theirs}"
            fix = (
                "Each loop over a loader uses an epoch, also one that a rank runs alone. Give such a loop a loader of "
                "its own, or call set_epoch(epoch) on all ranks before each epoch."
            )
        result = "So the ranks shuffle differently: some samples come twice in an epoch, and others never."
        warnings.warn(f"{problem}. {result} {fix}", stacklevel=3)


def _meetings() -> int:
    inside: Any = torch.distributed.distributed_c10d
    return int(inside._get_default_group()._get_sequence_number_for_group())
