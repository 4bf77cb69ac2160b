"""The manual's examples that need the nuPlan devkit. One also needs planTF's folder, in PLANTF_ROOT."""

import os
import re

import pytest

from jobs.make_nuplan_map import write_logs_and_maps
from tests.manual import blocks_for, run, stand_in
from tests.recipes.nuplan.nuplan_logs import assert_same, build

MY_MODEL, REMEMBERING, COMPARING, TRAINING = blocks_for(__file__)
PLANNER = """
from nuplan.planning.simulation.trajectory.trajectory_sampling import TrajectorySampling
from nuplan.planning.training.data_augmentation.agent_dropout_augmentation import AgentDropoutAugmentor
from nuplan.planning.training.modeling.models.simple_vector_map_model import VectorMapSimpleMLP

past, future = (TrajectorySampling(num_poses=4, time_horizon=seconds) for seconds in (1.5, 8.0))
model = VectorMapSimpleMLP(12, 8, 20, past, future)
augmentors = [AgentDropoutAugmentor(1.0, 0.5)]
"""

pytest.importorskip("nuplan.planning", reason="needs the nuPlan devkit")


@pytest.fixture
def folder(tmp_path):
    logs, _ = write_logs_and_maps(tmp_path, logs=2, seconds=40)
    (tmp_path / "splits").mkdir()
    logs.rename(tmp_path / "splits/mini")
    return tmp_path


def built(folder, out, builders, samples):
    settings = {"map_root": folder / "maps", "limit_total_scenarios": samples}
    return build(folder / out, folder / "splits/mini", builders=f"{folder}/{builders}", **settings)


def test_compare_finds_no_difference_from_the_standard_builders_or_from_ones_own(folder):
    stand_in(folder, "featcache", 'exec python -m featcache "$@"')  # it may be only on the PYTHONPATH here
    printed = run(folder, MY_MODEL, COMPARING)
    assert re.findall(r"equal to \w+ on (\d+) samples", printed) == ["50"] * 3 + ["16"] * 2


def test_the_loaders_give_batches_that_a_devkit_model_takes(folder):
    (folder / "planner.py").write_text(PLANNER)
    logs = built(folder, "cache", "planner.py:model", 12).tag("log").to_pylist()
    train, val = sorted(set(logs))
    (folder / "splitter").mkdir()
    (folder / "splitter/nuplan.yaml").write_text(f"log_splits:\n  train: [{train}]\n  val: [{val}]\n")
    check = """
for ((features, targets, scenarios),) in train_loader, val_loader:
    assert model(features)["trajectory"].data.shape == targets["trajectory"].data.shape
    print(*{scenario.log_name for scenario in scenarios}, len(scenarios))
"""
    printed = run(folder, "from planner import augmentors, model", TRAINING, check)
    assert printed.splitlines()[-2:] == [f"{log} {logs.count(log)}" for log in (train, val)]


def test_the_remembering_builder_gives_what_plantfs_does(folder, monkeypatch):
    if "PLANTF_ROOT" not in os.environ:
        pytest.skip("needs planTF; set PLANTF_ROOT")
    monkeypatch.syspath_prepend(os.environ["PLANTF_ROOT"])
    lists = "\nplain = [NuplanFeatureBuilder()]\nremembering = [RememberingBuilder()]\n"
    (folder / "lanes.py").write_text(REMEMBERING.code + lists)
    plain, remembering = (built(folder, name, f"lanes.py:{name}", 8) for name in ("plain", "remembering"))
    assert len(plain) > 2
    assert_same(list(remembering), list(plain), atol=1e-9)
