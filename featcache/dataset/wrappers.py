"""Keeps a loader from passing over a user's wrapper of a Dataset.

A wrapper that forwards attributes with `__getattr__` also forwards `__getitems__`. A loader then reads its batches from
the inner Dataset, and what the wrapper's `__getitem__` does, such as augmentation, is silently skipped.
"""

from __future__ import annotations

import sys
from typing import Any

# Each of these calls `self.dataset.__getitems__`: DataLoader's fetcher, Subset, and featcache's loader.
_LOADERS = ("torch.utils.data._utils.fetch", "torch.utils.data.dataset", "featcache.torch.loading")


def skipped_wrapper(dataset: object) -> Any:
    """For `dataset.__getitems__` to call: the wrapper from which a loader meant to read, or None."""
    caller = sys._getframe(1).f_back
    if caller is None or caller.f_globals.get("__name__") not in _LOADERS:
        return None
    meant = getattr(caller.f_locals.get("self"), "dataset", dataset)
    return None if meant is dataset else meant
