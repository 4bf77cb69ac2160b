"""Compute a dataset's training features once, on any number of machines, and serve them to PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from featcache.environment import collecting_rarely as _collecting_rarely
from featcache.errors import BuildError, CacheError, CorruptError, Error, StorageError, UsageError
from featcache.job.api import Job, Sample, Skip, feature
from featcache.job.sample_rng import rng

if TYPE_CHECKING:
    from featcache.builder.build import build
    from featcache.builder.by_rows.cache import cache
    from featcache.dataset.copying.copy import copy
    from featcache.dataset.dataset import Dataset, concat, open
    from featcache.dataset.joins.join import join
    from featcache.inputs.rows.api import rows
    from featcache.ledger.index import index

__all__ = [
    "BuildError",
    "CacheError",
    "CorruptError",
    "Dataset",
    "Error",
    "Job",
    "Sample",
    "Skip",
    "StorageError",
    "UsageError",
    "build",
    "cache",
    "concat",
    "copy",
    "feature",
    "index",
    "join",
    "open",
    "rng",
    "rows",
]

# Loaded on first use: training never pays for the builder, and the command line can set the thread
# variables before numpy reads them.
_LAZY = {
    "build": "featcache.builder.build",
    "cache": "featcache.builder.by_rows.cache",
    "rows": "featcache.inputs.rows.api",
    "index": "featcache.ledger.index",
    "Dataset": "featcache.dataset.dataset",
    "concat": "featcache.dataset.dataset",
    "copy": "featcache.dataset.copying.copy",
    "join": "featcache.dataset.joins.join",
    "open": "featcache.dataset.dataset",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'featcache' has no attribute {name!r}")
        with _collecting_rarely():
            value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
