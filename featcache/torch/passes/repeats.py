"""A new loader starts at epoch 0, so a script that makes one for each epoch trains in one order for ever."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from featcache.torch.epoch import EpochSampler

_FREE = 2  # as a script has that checks whether an order is repeatable
_firsts: Counter[str] = Counter()  # by order, the passes in a row that were an epoch 0 which nobody had chosen


def note_finished(sampler: EpochSampler[Any], epoch: int) -> None:
    identity = sampler._identity() if sampler.shuffle else {}
    if not identity.get("dataset"):
        return
    order = repr((identity, sampler._rank_and_size()))
    _firsts[order] = 0 if epoch or sampler._cursor.chosen else _firsts[order] + 1
    if _firsts[order] > _FREE:
        warnings.warn(
            "This loader gave the samples in the same order as earlier ones, since each new loader starts at epoch 0. "
            "Make the loader once, outside the loop over epochs, or call its set_epoch(epoch).",
            stacklevel=3,
        )
