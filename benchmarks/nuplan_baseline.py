"""The nuPlan devkit's own scenario listing and caching, on one thread. Runs where the devkit is installed.

    python -m benchmarks.nuplan_baseline LOGS MAPS OUT BUILDERS TOKEN...

Caches those scenarios in that order with the builders that a function of this module gives. Prints the CPU seconds of
each as JSON. Neither the imports nor the listing are timed.
"""

import json
import sys
import time

from nuplan.planning.scenario_builder.nuplan_db.nuplan_scenario_builder import NuPlanScenarioBuilder
from nuplan.planning.scenario_builder.scenario_filter import ScenarioFilter
from nuplan.planning.simulation.trajectory.trajectory_sampling import TrajectorySampling
from nuplan.planning.training.preprocessing.feature_builders.agents_feature_builder import AgentsFeatureBuilder
from nuplan.planning.training.preprocessing.feature_builders.generic_agents_feature_builder import (
    GenericAgentsFeatureBuilder,
)
from nuplan.planning.training.preprocessing.feature_builders.vector_map_feature_builder import VectorMapFeatureBuilder
from nuplan.planning.training.preprocessing.feature_builders.vector_set_map_feature_builder import (
    VectorSetMapFeatureBuilder,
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


def vector_model():
    """The three of the devkit's LaneGCN."""
    agents, _, trajectory = builders()
    return [VectorMapFeatureBuilder(50, [1, 2, 3, 4]), agents, trajectory]


def vector_set_map():
    """That of the devkit's Urban Driver."""
    lines = ["LANE", "LEFT_BOUNDARY", "RIGHT_BOUNDARY"]
    elements = {**dict.fromkeys(lines, 30), "STOP_LINE": 20, "CROSSWALK": 20, "ROUTE_LANES": 30}
    return [VectorSetMapFeatureBuilder(list(elements), elements, dict.fromkeys(elements, 20), 35, "linear")]


def plantf():
    from src.feature_builders.nuplan_feature_builder import NuplanFeatureBuilder

    return [NuplanFeatureBuilder(max_agents=32)]


def pluto():
    from src.feature_builders.pluto_feature_builder import PlutoFeatureBuilder

    return [PlutoFeatureBuilder(radius=120, max_agents=48, build_reference_line=True)]


def list_scenarios(logs, *, maps="", mapping=None, **options):
    source = NuPlanScenarioBuilder(
        str(logs), str(maps), "", None, "nuplan-maps-v1.0", verbose=False, scenario_mapping=mapping
    )
    return source.get_scenarios(ScenarioFilter(**{**NO_FILTER, **options}), Sequential())


def preprocessor(out, builders):
    """The last of several builders is the target's."""
    features = max(len(builders) - 1, 1)
    return FeaturePreprocessor(str(out), False, builders[:features], builders[features:])


def main(logs, maps, out, function, *tokens):
    cache = preprocessor(out, globals()[function]()).compute_features
    scenarios = list_scenarios(logs, maps=maps, scenario_tokens=list(tokens))
    seconds = []
    for scenario in sorted(scenarios, key=lambda scenario: tokens.index(scenario.token)):
        start = time.process_time()
        cache(scenario)
        seconds.append(time.process_time() - start)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
