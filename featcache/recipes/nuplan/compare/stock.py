"""The builders that the native features stand for, made with a job's settings."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import featcache as fc
from featcache.recipes.nuplan.devkit import devkit_module
from featcache.recipes.nuplan.job import NuPlan
from featcache.recipes.nuplan.matching import STOCK_BUILDERS

_PREPROCESSING = "nuplan.planning.training.preprocessing"


def stock_builder(name: str, job: NuPlan) -> Any:
    if name == "trajectory":
        cls = _devkits(f"{_PREPROCESSING}.target_builders.ego_trajectory_target_builder", STOCK_BUILDERS[name])
        return cls(_sampling(job.future_poses, job.future_horizon))
    if name == "plantf":
        horizons = job.plantf_history_horizon, job.plantf_future_horizon
        return _plantfs()(job.plantf_radius, *horizons, job.plantf_sample_interval, job.plantf_max_agents)
    module = f"{_PREPROCESSING}.feature_builders.{name}_feature_builder"
    cls = _devkits(module, STOCK_BUILDERS[name])
    if name == "agents":
        kinds = _devkits("nuplan.common.actor_state.tracked_objects_types", "TrackedObjectType")
        return cls(_sampling(job.past_poses, job.past_horizon), kinds[job.object_type])
    if name == "generic_agents":
        return cls(list(job.agent_features), _sampling(job.past_poses, job.past_horizon))
    if name == "vector_map":
        return cls(job.vector_map_radius, job.vector_map_scales and list(job.vector_map_scales))
    limits = job.vector_set_map_max_elements, job.vector_set_map_max_points
    return cls(list(job.vector_set_map_layers), *limits, job.vector_set_map_radius, job.vector_set_map_interpolation)


def _sampling(poses: int, seconds: float) -> Any:
    cls = _devkits("nuplan.planning.simulation.trajectory.trajectory_sampling", "TrajectorySampling")
    return cls(num_poses=poses, time_horizon=seconds)


def _devkits(module: str, name: str) -> Any:
    found = devkit_module(module)
    if found is None:
        raise fc.UsageError("The nuPlan devkit is not installed. Run `featcache compare` in the devkit's environment.")
    return getattr(found, name)


def _plantfs() -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module("src.feature_builders.nuplan_feature_builder").NuplanFeatureBuilder
    except ModuleNotFoundError as error:
        raise fc.UsageError(
            f"Cannot import planTF's builder: {error}. Run this in planTF's folder and environment, or name your "
            "builder with --set builders=FILE.py:NAME."
        ) from None
