"""Samplers, collation and a DataLoader for training on a cache: the one part of the core that imports torch."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'featcache.torch needs PyTorch. In featcache\'s folder, run: pip install ".[torch]"', name="torch"
    )

from featcache.torch.batch import collate
from featcache.torch.budget import BudgetSampler
from featcache.torch.loading import loader
from featcache.torch.sampler import Sampler

__all__ = ["BudgetSampler", "Sampler", "collate", "loader"]
