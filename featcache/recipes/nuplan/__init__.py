"""nuPlan: from .db logs, or the devkit's old cache, to training batches. Importing this loads no torch or devkit."""

from featcache.recipes.nuplan.job import NuPlan
from featcache.recipes.nuplan.old_cache.job import NuPlanCache
from featcache.recipes.nuplan.training import ScenarioDataset, split_by_log, type_weights

__all__ = ["NuPlan", "NuPlanCache", "ScenarioDataset", "split_by_log", "type_weights"]
