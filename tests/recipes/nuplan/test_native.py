"""The native features, against the devkit's own results and against arithmetic done one box at a time."""

import math
import subprocess
import sys

import numpy as np
import pytest

import featcache as fc
from jobs.make_nuplan_logs import write_logs
from tests.conftest import ROOT
from tests.recipes.nuplan.nuplan_logs import assert_same, build, copy_of, frames, sql

TYPES = ["VEHICLE", "PEDESTRIAN", "BICYCLE", "TRAFFIC_CONE", "BARRIER", "CZONE_SIGN", "GENERIC_OBJECT"]


@pytest.fixture(scope="module")
def expected(shared):
    with np.load(shared / "nuplan/expected/features.npz") as arrays:
        return dict(arrays)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """In Boston, where float32 northings move in steps of 0.5 m."""
    return write_logs(tmp_path_factory.mktemp("log"), logs=1, seconds=40, agents=8, seed=1)[0]


def devkit_sample(expected, prefix):
    return {
        "trajectory": {"data": expected[f"{prefix}/trajectory"]},
        "agents": {"ego": [expected[f"{prefix}/agents/ego"]], "agents": [expected[f"{prefix}/agents/agents"]]},
        "generic_agents": {
            "ego": [expected[f"{prefix}/generic_agents/ego"]],
            "agents": {kind: [expected[f"{prefix}/generic_agents/agents/{kind}"]] for kind in TYPES},
        },
    }


def test_the_defaults_equal_the_devkits_features(expected, shared, tmp_path):
    dataset = build(tmp_path, shared / "nuplan/logs")
    assert (len(dataset), len(expected["index"])) == (1680, 42)
    for _, token, _ in expected["index"].tolist():
        assert_same(dataset[token], devkit_sample(expected, token), atol=1e-4)


def test_without_expand_scenarios_features_anchor_on_the_mappings_first_frame(expected, shared, tmp_path):
    tokens = expected["offset/index"][:, 1].tolist()
    dataset = build(tmp_path, shared / "nuplan/logs", expand_scenarios=False, scenario_tokens=tokens)
    assert len(dataset) == 4
    for token in tokens:
        assert_same(dataset[token], devkit_sample(expected, f"offset/{token}"), atol=1e-4)


def seen_from(log, anchor, points):
    """Map points in the frame of the ego at a token."""
    query = (
        "SELECT x, y, qw, qx, qy, qz FROM ego_pose JOIN lidar_pc p ON ego_pose_token = ego_pose.token WHERE p.token = ?"
    )
    [(x0, y0, w, x, y, z)] = sql(log, query, bytes.fromhex(anchor))
    heading = math.atan2(2 * (w * z - x * y), 1 - 2 * (y * y + z * z))
    cos, sin = math.cos(heading), math.sin(heading)
    return [[cos * (x - x0) + sin * (y - y0), cos * (y - y0) - sin * (x - x0)] for x, y in points]


def ego_at(log, token):
    query = "SELECT x, y FROM ego_pose JOIN lidar_pc p ON ego_pose_token = ego_pose.token WHERE p.token = ?"
    return sql(log, query, bytes.fromhex(token))[0]


def boxes_at(log, token, category):
    query = """SELECT x, y FROM lidar_box b JOIN track t ON t.token = track_token
        JOIN category c ON c.token = category_token WHERE lidar_pc_token = ? AND name = ? ORDER BY b.rowid"""
    return sql(log, query, bytes.fromhex(token), category)


def test_precise_drops_the_rounding_and_recomputes_only_the_agents(log, tmp_path):
    tokens = frames(log)[200:400:20]

    def worst(dataset):
        found = [dataset[token]["agents"]["agents"][0][-1, :, :2] for token in tokens]
        exact = [point for token in tokens for point in seen_from(log, token, boxes_at(log, token, "vehicle"))]
        return np.abs(np.concatenate(found) - exact).max()

    assert 0.1 < worst(build(tmp_path, log, scenario_tokens=tokens)) < 0.51
    with pytest.raises(fc.BuildError, match=r"generic_agents.*precise") as refusal:
        build(tmp_path, log, scenario_tokens=tokens, precise=True)
    assert "trajectory" not in str(refusal.value)
    assert worst(build(tmp_path, log, scenario_tokens=tokens, precise=True, flags={"rebuild": True})) < 1e-4


def test_horizons_pose_counts_and_types_are_settings(log, tmp_path):
    tokens = frames(log)
    anchor = tokens[300]
    settings = {"future_poses": 10, "future_horizon": 5, "past_poses": 20, "past_horizon": 2, "precise": True}
    settings.update(object_type="PEDESTRIAN", agent_features=["BICYCLE", "PEDESTRIAN"], scenario_tokens=[anchor])
    [sample] = build(tmp_path, log, **settings)
    for found, rows in [
        (sample["trajectory"]["data"], tokens[310:401:10]),
        (sample["agents"]["ego"][0], tokens[260:301:2]),
    ]:
        np.testing.assert_allclose(found[:, :2], seen_from(log, anchor, [ego_at(log, row) for row in rows]), atol=1e-4)
    [walkers] = sample["agents"]["agents"]
    assert walkers.size and walkers.shape[::2] == (21, 8)
    np.testing.assert_allclose(
        walkers[-1, :, :2], seen_from(log, anchor, boxes_at(log, anchor, "pedestrian")), atol=1e-4
    )
    assert list(sample["generic_agents"]["agents"]) == ["BICYCLE", "PEDESTRIAN"]
    assert_same(sample["generic_agents"]["agents"]["PEDESTRIAN"], [walkers])


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        ("SELECT 1", {"future_horizon": 30}, "The log ends after 13 of 16 future poses"),
        ("SELECT 1", {"past_horizon": 40}, "The log starts 1 poses before"),
        ("UPDATE lidar_box SET vx = NULL", {}, "a vehicle box that is missing, NULL or not finite"),
        ("DELETE FROM ego_pose WHERE rowid = 311", {}, "an ego pose that is missing"),
        ("UPDATE category SET name = 'tram' WHERE name = 'vehicle'", {}, "unknown category tram"),
    ],
)
def test_what_cannot_be_computed_is_a_failure_and_never_a_guess(log, tmp_path, damage, settings, message):
    log = copy_of(log, tmp_path / "logs")
    sql(log, damage)
    with pytest.raises(fc.BuildError, match=message):
        build(tmp_path / "cache", log, scenario_tokens=frames(log)[300:301], **settings)


def test_importing_the_recipe_loads_no_framework():
    code = (
        "import sys, featcache.recipes.nuplan; sys.exit(bool({'torch', 'nuplan', 'hydra', 'ray'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_demo_builds_as_two_nodes_and_learns(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("shapely")
    demo = subprocess.run([sys.executable, ROOT / "jobs/demo.py", tmp_path], capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "Node 0 of 2" in demo.stderr and "Node 1 of 2" in demo.stderr
    errors = [float(line.split()[3]) for line in demo.stdout.splitlines() if line.startswith("after")]
    assert errors[-1] < errors[0] / 4
    assert len(fc.open(tmp_path / "cache")) == 4 * 560
