"""Against the real nuPlan devkit, running beside the recipe. All of it skips where the devkit is not installed."""

import copy
import dataclasses
import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import yaml

pytest.importorskip("nuplan.planning", reason="needs the nuPlan devkit")

import nuplan
import torch
from nuplan.common.actor_state.tracked_objects_types import TrackedObjectType
from nuplan.common.maps.maps_datatypes import SemanticMapLayer
from nuplan.planning.scenario_builder.nuplan_db.nuplan_scenario_utils import ScenarioMapping
from nuplan.planning.simulation.trajectory.trajectory_sampling import TrajectorySampling
from nuplan.planning.training.data_augmentation.agent_dropout_augmentation import AgentDropoutAugmentor
from nuplan.planning.training.data_augmentation.kinematic_agent_augmentation import KinematicAgentAugmentor
from nuplan.planning.training.data_loader.scenario_dataset import ScenarioDataset as DevkitDataset
from nuplan.planning.training.modeling.models.simple_vector_map_model import VectorMapSimpleMLP
from nuplan.planning.training.preprocessing.feature_collate import FeatureCollate

import featcache as fc
from benchmarks import nuplan_baseline as devkit
from featcache.recipes.nuplan import NuPlan, ScenarioDataset, split_by_log
from featcache.torch import loader
from jobs.make_nuplan_logs import CITIES, write_logs
from jobs.make_nuplan_map import write_logs_and_maps
from tests.conftest import ROOT
from tests.recipes.nuplan.nuplan_logs import Keys, assert_same, build, scenarios
from tests.recipes.nuplan.nuplan_model import Builder, Feature

CONFIG = Path(nuplan.__file__).parent / "planning/script/config/common"
FEW = {"num_scenarios_per_type": 4}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("logs"), logs=2, seed=5)[0].parent


@pytest.fixture(scope="module")
def old(logs, tmp_path_factory):
    """The devkit's own cache."""
    folder = tmp_path_factory.mktemp("old")
    for scenario in devkit.list_scenarios(logs, **FEW):
        devkit.preprocessor(folder, devkit.builders()).compute_features(scenario)
    return folder


@pytest.fixture(scope="module")
def caches(logs, old, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    return {
        "builders": build(folder / "builders", logs, builders=devkit.builders, flags={"workers": 3}, **FEW),
        "native": build(folder / "native", logs, **FEW),
        "converted": build(folder / "converted", old, "nuplan-cache"),
    }


def stock_mapping():
    options = yaml.safe_load((CONFIG / "scenario_builder/scenario_mapping/nuplan_scenario_mapping.yaml").read_text())
    return ScenarioMapping(options["scenario_map"], options["subsample_ratio_override"])


def rows(found):
    return sorted([scenario.log_name, scenario.token, scenario.scenario_type] for scenario in found)


# The devkit's yaw rate varies by about 1e-15 from run to run.
@pytest.mark.parametrize(("source", "atol"), [("builders", 1e-12), ("native", 1e-4), ("converted", 0)])
def test_features_equal_the_devkits_cache(caches, old, source, atol):
    files = sorted(old.glob("*/*/*/*.gz"))
    assert len(files) == 3 * len(caches[source]) > 100
    for file in files:
        assert_same(caches[source][file.parent.name][file.stem], pickle.loads(gzip.decompress(file.read_bytes())), atol)


def test_builders_keep_their_identity_across_processes_until_a_parameter_changes(logs, cli, tmp_path):
    for seed, computed in [(1, "3 computed"), (2, " 0 computed")]:
        settings = ["--set", "builders=benchmarks.nuplan_baseline:builders", "--set", "limit_total_scenarios=3"]
        command = ["build", "nuplan", "--inputs", logs, *settings, "--out", tmp_path]
        assert computed in cli(*command, cwd=ROOT, env={"PYTHONHASHSEED": seed}).stdout
    changed = [devkit.builders(past_poses=5)[0], *devkit.builders()[1:]]
    with pytest.raises(fc.BuildError, match="agents") as refusal:
        build(tmp_path, logs, builders=changed, limit_total_scenarios=3)
    assert "generic_agents" not in str(refusal.value) and "trajectory" not in str(refusal.value)


def ego(state):
    dynamics = state.dynamic_car_state
    return [
        state.time_us,
        *state.center,
        *dynamics.rear_axle_velocity_2d.array,
        *dynamics.rear_axle_acceleration_2d.array,
    ]


def boxes(detections):
    return [
        [box.token, box.metadata.timestamp_us, *box.center, *box.velocity.array] for box in detections.tracked_objects
    ]


class Everything(Builder):
    """Asks a scenario all that a builder might, the map included."""

    name = "everything"

    def get_features_from_scenario(self, scenario):
        last, goal = scenario.get_number_of_iterations() - 1, scenario.get_mission_goal()
        predicted = scenario.get_tracked_objects_at_iteration(0, TrajectorySampling(num_poses=4, time_horizon=2.0))
        vehicles = predicted.tracked_objects.get_tracked_objects_of_type(TrackedObjectType.VEHICLE)
        near = scenario.map_api.get_proximal_map_objects(
            scenario.initial_ego_state.center.point, 60, [SemanticMapLayer.CROSSWALK]
        )
        lights = [scenario.get_traffic_light_status_at_iteration(last)]
        lights += [some.traffic_lights for some in scenario.get_past_traffic_light_status_history(0, 4.0, 4)]
        found = {
            "names": [scenario.log_name, scenario.token, scenario.scenario_type, scenario.map_api.map_name],
            "crosswalks": sorted(crosswalk.id for crosswalk in near[SemanticMapLayer.CROSSWALK]),
            "window": [scenario.get_scenario_tokens(), scenario.database_interval, scenario.end_time.time_us],
            "route": [scenario.get_route_roadblock_ids(), goal and list(goal), list(scenario.get_expert_goal_state())],
            "past": [ego(state) for state in scenario.get_ego_past_trajectory(0, 30.0, 30)],  # beyond the log
            "future": [ego(state) for state in scenario.get_ego_future_trajectory(last, 30.0, 30)],
            "times": [time.time_us for time in scenario.get_future_timestamps(0, 1.0)],
            "boxes": [boxes(frame) for frame in scenario.get_future_tracked_objects(0, 2.0, 3)],
            "within": boxes(scenario.get_tracked_objects_within_time_window_at_iteration(0, 0.1, 0.1)),
            "predicted": [
                [point and point.x for point in path.waypoints] for car in vehicles for path in car.predictions
            ],
            "lights": [[light.serialize() for light in some] for some in lights],
            "copies": [
                [type(box).__name__, sorted(vars(box)), box.box.width, box.velocity.x, box.predictions]
                for how in (copy.copy, lambda box: pickle.loads(pickle.dumps(box)))
                for box in map(how, scenario.get_tracked_objects_at_iteration(0).tracked_objects)
            ],
            "lidar": scenario.get_lidar_to_ego_transform(),
        }
        for box in scenario.initial_tracked_objects.tracked_objects:
            box.center.x = box.velocity.x = 0.0  # must not reach the next call
        found["again"] = boxes(scenario.get_tracked_objects_at_iteration(0))
        return Feature(found)


def write_maps(root):
    """A map root whose cities are grids of crosswalks."""
    import geopandas
    import pandas
    import pyogrio
    import shapely

    for city, epsg, east, north in CITIES:
        (root / city / "1").mkdir(parents=True)
        path, grid = root / city / "1/map.gpkg", range(-700, 700, 70)
        squares = [shapely.box(east + x, north + y, east + x + 4, north + y + 9) for x in grid for y in grid]
        pyogrio.write_dataframe(
            pandas.DataFrame({"key": ["projectedCoordSystem"], "value": [f"epsg:{epsg}"]}), path, "meta"
        )
        for layer in ("crosswalks", "lane_connectors"):
            pyogrio.write_dataframe(geopandas.GeoDataFrame(geometry=squares, crs=epsg), path, layer)
    (root / "nuplan-maps-v1.0.json").write_text(json.dumps({city: {"version": "1"} for city, *_ in CITIES}))
    return root


@pytest.mark.parametrize("expand", [True, False])
def test_a_scenario_answers_as_the_devkits_own_does(logs, tmp_path, expand):
    maps = write_maps(tmp_path / "maps")
    dataset = build(tmp_path / "cache", logs, builders=Everything(), map_root=maps, expand_scenarios=expand, **FEW)
    own = devkit.list_scenarios(logs, maps=maps, mapping=stock_mapping(), expand_scenarios=expand, **FEW)
    assert scenarios(dataset) == rows(own)
    for scenario in own:
        assert_same(
            dataset[scenario.token]["everything"], Everything().get_features_from_scenario(scenario).serialize()
        )
    assert all(sample["everything"]["data"]["crosswalks"] for sample in dataset)


@pytest.mark.parametrize(
    "options",
    [
        {"limit_total_scenarios": 0.77, "timestamp_threshold_s": 0.05},
        {"limit_total_scenarios": 0.9999, "timestamp_threshold_s": 1.0},
        {"scenario_types": ["unknown", "on_intersection"], "limit_total_scenarios": 9},
        {"map_names": ["us-ma-boston"], "remove_invalid_goals": True, "num_scenarios_per_type": 33},
        {"expand_scenarios": False, "ego_displacement_minimum_m": 120.0, "limit_total_scenarios": 40},
        {"expand_scenarios": False, "ego_stop_speed_threshold": 6.0, "speed_noise_tolerance": 3.0, **FEW},
    ],
)
def test_filters_choose_what_the_devkit_chooses(logs, tmp_path, options):
    expected = rows(devkit.list_scenarios(logs, mapping=stock_mapping(), **options))
    assert scenarios(build(tmp_path, logs, Keys, **options)) == expected != []


def test_the_devkits_own_files_are_read(caches):
    filters = sorted((CONFIG / "scenario_filter").glob("*.yaml"))
    splitter = CONFIG / "splitter/nuplan.yaml"
    for path in filters:
        options = yaml.safe_load(path.read_text())
        if options["log_names"] == "${splitter.log_splits.test}":
            options["log_names"] = yaml.safe_load(splitter.read_text())["log_splits"]["test"]
        job = NuPlan(filter=str(path), splitter=str(splitter))
        assert all(getattr(job, name) == value for name, value in options.items() if not name.startswith("_"))
    assert len(filters) > 5
    mapping = str(CONFIG / "scenario_builder/scenario_mapping/nuplan_scenario_mapping.yaml")
    assert NuPlan(expand_scenarios=False, scenario_mapping=mapping).windows == NuPlan(expand_scenarios=False).windows
    assert list(split_by_log(caches["native"][:0], splitter)) == ["train", "val", "test"]


def augmentors():
    noise = {"mean": [0.0] * 3, "std": [1.0, 1.0, 0.5], "low": [0.0] * 3, "high": [1.0] * 3}
    return [KinematicAgentAugmentor(16, 0.5, augment_prob=1.0, **noise), AgentDropoutAugmentor(1.0, 0.5)]


def batch_of(items, indices):
    """Seeded for the augmentors, whose noise has a generator of its own."""
    np.random.seed(0)
    features, targets, found = FeatureCollate()([items[index] for index in indices])
    return (
        list(features),
        list(targets),
        arrays({**features, **targets}),
        [(s.log_name, s.token, s.scenario_type) for s in found],
    )


def arrays(value):
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: arrays(part) for name, part in sorted(value.items())}
    return [arrays(part) for part in value] if isinstance(value, list) else value.numpy()


@pytest.mark.parametrize("source", ["builders", "native", "converted"])
def test_augmented_batches_equal_the_devkits(caches, logs, old, source, monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", lambda seed: np.random.Generator(np.random.PCG64(0)))
    own = devkit.list_scenarios(logs, **FEW)[:8]
    theirs = DevkitDataset(own, devkit.preprocessor(old, devkit.builders()), augmentors())
    view = caches[source].subset([scenario.token for scenario in own])
    ours = ScenarioDataset(view, None if source == "native" else devkit.builders, augmentors=augmentors())
    assert_same(batch_of(ours, range(8)), batch_of(theirs, range(8)), atol=1e-4)


def test_a_loader_with_workers_gives_the_devkits_batches(caches):
    items = ScenarioDataset(caches["native"], augmentors=augmentors()[1:])
    batches = list(loader(items, 8, shuffle=True, collate_fn=FeatureCollate(), num_workers=2))
    features, targets, _ = batches[0]
    assert (features["agents"].batch_size, targets["trajectory"].data.shape) == (8, torch.Size([8, 16, 3]))
    assert rows(scenario for _, _, some in batches for scenario in some) == scenarios(caches["native"])


def test_a_devkit_model_names_its_builders_map_ones_included():
    past, future = (TrajectorySampling(num_poses=4, time_horizon=seconds) for seconds in (1.5, 8.0))
    job = NuPlan(builders=VectorMapSimpleMLP(12, 8, 20, past, future))
    assert list(job.features()) == ["vector_map", "agents", "trajectory"]


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    return write_logs_and_maps(tmp_path_factory.mktemp("mapped"), logs=2, seconds=40)


def test_compare_finds_the_native_features_equal_to_the_devkits(mapped, cli):
    settings = [f"map_root={mapped[1]}", "native=trajectory,agents,generic_agents,vector_map,vector_set_map"]
    command = ["compare", "nuplan", "--inputs", mapped[0], "--samples", 3, "--set", *settings, "past_poses=3"]
    assert cli(*command, "vector_map_radius=30").stdout.count("FeatureBuilder on 3 samples") == 4


def test_a_devkit_model_gets_the_same_batch_from_native_features_and_from_its_builders(mapped, tmp_path):
    past, future = (TrajectorySampling(num_poses=4, time_horizon=seconds) for seconds in (1.5, 8.0))
    model = VectorMapSimpleMLP(12, 8, 20, past, future)
    native = {"native": ["vector_map", "agents", "trajectory"], "future_poses": 4}
    sides = [{"builders": model}, {**native, "vector_map_radius": 20, "vector_map_scales": "none"}]
    paths = []
    for number, settings in enumerate(sides):
        cache = build(tmp_path / str(number), mapped[0], map_root=mapped[1], limit_total_scenarios=4, **settings)
        features, _, _ = next(iter(loader(ScenarioDataset(cache, model), 4, collate_fn=FeatureCollate())))
        paths.append(model(features)["trajectory"].data.detach().numpy())
    np.testing.assert_allclose(*paths, atol=1e-4)
    assert type(ScenarioDataset(cache)[0][0]["vector_map"]) is type(features["vector_map"])
