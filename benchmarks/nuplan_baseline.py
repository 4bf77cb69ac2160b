"""The nuPlan devkit's own scenario listing and caching, on one thread. Runs where the devkit is installed.

    python -m benchmarks.nuplan_baseline LOGS OUT SAMPLES [THRESHOLD]

Caches SAMPLES scenarios, spread over those that timestamp_threshold_s=THRESHOLD chooses, and prints the CPU seconds
a sample: caching, plus its share of the listing. Imports are not timed.
"""

import sys
import time

from nuplan.planning.scenario_builder.nuplan_db.nuplan_scenario_builder import NuPlanScenarioBuilder
from nuplan.planning.scenario_builder.scenario_filter import ScenarioFilter
from nuplan.planning.simulation.trajectory.trajectory_sampling import TrajectorySampling
from nuplan.planning.training.preprocessing.feature_builders.agents_feature_builder import AgentsFeatureBuilder
from nuplan.planning.training.preprocessing.feature_builders.generic_agents_feature_builder import (
    GenericAgentsFeatureBuilder,
)
from nuplan.planning.training.preprocessing.feature_preprocessor import FeaturePreprocessor
from nuplan.planning.training.preprocessing.target_builders.ego_trajectory_target_builder import (
    EgoTrajectoryTargetBuilder,
)
from nuplan.planning.utils.multithreading.worker_sequential import Sequential

TYPES = ["VEHICLE", "PEDESTRIAN", "BICYCLE", "TRAFFIC_CONE", "BARRIER", "CZONE_SIGN", "GENERIC_OBJECT"]
NO_FILTER = {
    **dict.fromkeys(["scenario_types", "scenario_tokens", "log_names", "map_names", "num_scenarios_per_type"]),
    **dict.fromkeys(["limit_total_scenarios", "timestamp_threshold_s", "ego_displacement_minimum_m"]),
    "expand_scenarios": True,
    "remove_invalid_goals": False,
    "shuffle": False,
}


def builders(past_poses=4):
    """The devkit's builders of the native features, with the same defaults. The target is last."""
    past = TrajectorySampling(num_poses=past_poses, time_horizon=1.5)
    future = TrajectorySampling(num_poses=16, time_horizon=8.0)
    return [AgentsFeatureBuilder(past), GenericAgentsFeatureBuilder(TYPES, past), EgoTrajectoryTargetBuilder(future)]


def list_scenarios(logs, *, maps="", mapping=None, **options):
    source = NuPlanScenarioBuilder(
        str(logs), str(maps), "", None, "nuplan-maps-v1.0", verbose=False, scenario_mapping=mapping
    )
    return source.get_scenarios(ScenarioFilter(**{**NO_FILTER, **options}), Sequential())


def preprocessor(out, builders):
    return FeaturePreprocessor(str(out), False, builders[:-1], builders[-1:])


def main(logs, out, samples, threshold=None):
    cache = preprocessor(out, builders()).compute_features
    start = time.process_time()
    scenarios = list_scenarios(logs, timestamp_threshold_s=threshold and float(threshold))
    listing = (time.process_time() - start) / len(scenarios)
    cache(scenarios.pop())  # to warm up
    scenarios = scenarios[: int(samples)]  # they are sorted by token, so from all over the logs
    start = time.process_time()
    for scenario in scenarios:
        cache(scenario)
    print(listing + (time.process_time() - start) / len(scenarios))


if __name__ == "__main__":
    main(*sys.argv[1:])
