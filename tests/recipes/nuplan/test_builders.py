"""Users' builders, and training on what they cached, with builders of our own that follow the devkit's protocol."""

import collections
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import featcache as fc
from featcache.recipes.nuplan import ScenarioDataset, split_by_log, type_weights
from jobs.make_nuplan_logs import write_logs
from tests.conftest import ROOT
from tests.recipes.nuplan import nuplan_model
from tests.recipes.nuplan.nuplan_logs import assert_same, build, scenarios
from tests.recipes.nuplan.nuplan_model import Feature, Goal, Model, Scene, Together, awkward, number

FEW = {"num_scenarios_per_type": 6}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("logs"), logs=3, seconds=40, agents=1)


@pytest.fixture(scope="module")
def dataset(logs, tmp_path_factory):
    return build(tmp_path_factory.mktemp("cache"), logs, builders=[Scene(), Goal()], **FEW)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """A function that gives the number of calls of each builder since it was last asked."""
    folder = tmp_path / "calls"
    folder.mkdir()
    monkeypatch.setenv("NUPLAN_CALLS", str(folder))

    def count():
        found = collections.Counter()
        for path in folder.iterdir():
            found[path.name.partition("-")[0]] += len(path.read_text().split())
            path.unlink()
        return found

    return count


def test_all_that_serialize_returns_comes_back(dataset):
    assert dataset.features == ["scene", "goal"] and len(dataset) > 40
    for log, token, kind in scenarios(dataset):
        expected = {"scene": {"data": [log, kind, awkward(token)]}, "goal": {"data": np.array([number(token) * 1.0])}}
        assert_same(dataset[token], expected)


def test_a_list_a_model_and_a_function_of_either_are_the_same_builders(logs, cli, calls, tmp_path):
    file = shutil.copy(nuplan_model.__file__, tmp_path / "my_model.py")
    common = ["--inputs", logs[0], "--set", "num_scenarios_per_type=1", "--out", tmp_path / "cache"]
    cli("build", "nuplan", "--set", f"builders={file}:builders", *common)
    size = len(fc.open(tmp_path / "cache"))
    assert calls() == {"scene": size, "goal": size}
    cli("build", "nuplan", "--set", "builders=tests.recipes.nuplan.nuplan_model:model", *common, cwd=ROOT)
    for source in (f"{file}:make_builders", Model):
        assert len(build(tmp_path / "cache", logs[0], builders=source, num_scenarios_per_type=1)) == size
    assert not calls()


def test_adding_or_changing_a_builder_computes_only_that_one(logs, calls, tmp_path):
    out = tmp_path / "cache"
    size = len(build(out, logs[0], builders=[Scene()], **FEW))
    build(out, logs[0], builders=[Scene(), Goal()], **FEW)
    assert calls() == {"scene": size, "goal": size}
    with pytest.raises(fc.BuildError, match=r"goal(?s:.*)--rebuild"):
        build(out, logs[0], builders=[Scene(), Goal(2.0)], **FEW)
    dataset = build(out, logs[0], builders=[Scene(), Goal(2.0)], flags={"rebuild": True}, **FEW)
    assert calls() == {"goal": size}
    assert dataset[0]["goal"]["data"] == 2 * number(dataset.key(0))


def test_an_edit_to_one_builders_code_recomputes_it(logs, calls, tmp_path):
    file = shutil.copyfile(nuplan_model.__file__, tmp_path / "edited.py")
    settings = {"builders": f"{file}:builders", "flags": {"rebuild": True}, **FEW}
    build(tmp_path / "cache", logs[0], **settings)
    calls()
    file.write_text(file.read_text().replace("* self.scale", "+ self.scale"))
    dataset = build(tmp_path / "cache", logs[0], **settings)
    assert calls() == {"goal": len(dataset)}
    assert dataset[0]["goal"]["data"] == number(dataset.key(0)) + 1


def test_a_builders_file_finds_its_siblings_before_installed_modules(logs, cli, tmp_path):
    for folder in ("model", "installed"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "utils.py").write_text(f"SCALE = {2 if folder == 'model' else 3}")
    source = Path(nuplan_model.__file__).read_text() + "\nimport utils\nbuilders = [Goal(utils.SCALE)]\n"
    (tmp_path / "model/net.py").write_text(source)
    path = os.pathsep.join(map(str, [ROOT, tmp_path / "installed", tmp_path / "model"]))
    settings = ["--set", "builders=model/net.py:builders", "--set", "limit_total_scenarios=1"]
    cli("build", "nuplan", "--inputs", logs[0], "--out", "cache", *settings, cwd=tmp_path, env={"PYTHONPATH": path})
    dataset = fc.open(tmp_path / "cache")
    assert dataset[0]["goal"]["data"] == 2 * number(dataset.key(0))


def test_a_sample_with_an_invalid_feature_is_skipped_whole_and_counted(logs, dataset, tmp_path):
    settings = {"builders": [Scene(), Goal(invalid=["unknown"])], **FEW}
    report = fc.build("nuplan", tmp_path, inputs=logs, settings=settings, workers=1)
    assert (report.skipped, report.failures) == (6, 0)
    assert scenarios(fc.open(tmp_path)) == [row for row in scenarios(dataset) if row[2] != "unknown"]
    mended = build(tmp_path, logs, builders=[Scene(), Goal()], flags={"rebuild": True}, **FEW)
    assert_same(list(mended), list(dataset))


@pytest.mark.parametrize("settings", [{}, FEW])
def test_one_log_keeps_two_workers_busy(logs, calls, tmp_path, settings):
    dataset = build(tmp_path / "cache", logs[0], builders=Together(), flags={"workers": 2, "timeout": 60}, **settings)
    shares = [len(path.read_text().split()) for path in (tmp_path / "calls").iterdir()]
    assert len(shares) == 2 and sum(shares) == len(dataset) and min(shares) > len(dataset) / 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"builders": "model.py"}, "FILE.py:NAME or MODULE:NAME"),
        ({"builders": "absent.py:builders"}, "There is no file .*absent.py"),
        ({"builders": "absent.module:builders"}, "Cannot import absent.module"),
        ({"builders": "tests.recipes.nuplan.nuplan_model:absent"}, "defines no absent"),
        ({"builders": [Scene]}, "is no builder. A builder is an instance"),
        ({"builders": []}, "it has no builder"),
        ({"builders": [Goal(), Goal(2.0)]}, "Two builders are named 'goal'"),
        ({"builders": [Goal()], "past_poses": 8}, "past_poses sets the native features only"),
        ({"builders": [Goal()], "map_root": "absent"}, "there is no absent/nuplan-maps-v1.0.json"),
    ],
)
def test_wrong_builders_are_refused(logs, tmp_path, settings, message):
    with pytest.raises(fc.UsageError, match=message):
        build(tmp_path / "cache", logs, **settings)


class Shift:
    """An augmentor that writes in place, as the devkit's do."""

    def validate(self, features, targets):
        assert (list(features), list(targets)) == (["scene"], ["goal"])

    def augment(self, features, targets, scenario):
        assert not targets["goal"].as_tensors
        targets["goal"].data -= number(scenario.token) - 1
        return features, targets


def test_items_are_the_devkits_features_targets_and_scenarios(dataset):
    view = dataset[::-3]
    items = pickle.loads(pickle.dumps(ScenarioDataset(view, Model(), augmentors=[Shift()])))
    assert len(items) == len(view)
    batch = items.__getitems__(list(range(len(view))))
    for index, row in enumerate(view.tags.to_pylist()):
        for features, targets, [scenario] in (items[index], batch[index]):
            assert (scenario.log_name, scenario.token, scenario.scenario_type) == (row["log"], row["key"], row["type"])
            assert targets == {"goal": Feature(np.array([1.0]), as_tensors=True)}
            assert_same(features["scene"].data[2], awkward(row["key"]))


def test_a_dataset_without_the_builders_features_is_refused(dataset):
    with pytest.raises(fc.UsageError, match="The builders need together, but the dataset has scene, goal"):
        ScenarioDataset(dataset, [Together()])
    with pytest.raises(fc.UsageError, match=r"scene is no native feature.* Pass the builders"):
        ScenarioDataset(dataset)


def test_splits_follow_the_splitter_file(logs, dataset, tmp_path):
    names = [log.stem for log in logs]
    splits = {"train": [*names[:2], "not cached"], "val": names[2:], "test": None}
    (tmp_path / "splitter.yaml").write_text(yaml.safe_dump({"_target_": "LogSplitter", "log_splits": splits}))
    for source in (tmp_path / "splitter.yaml", {**splits, "test": []}):
        found = {name: scenarios(view) for name, view in split_by_log(dataset, source).items()}
        assert found == {name: [row for row in scenarios(dataset) if row[0] in (splits[name] or ())] for name in splits}
        assert found["train"] and found["val"]
    with pytest.raises(fc.UsageError, match="No split names any log"):
        split_by_log(dataset.filter(log=names[0]), {"train": names[1:]})


def test_splits_that_overlap_or_leave_a_log_out_warn(logs, dataset):
    names = [log.name for log in logs]
    with pytest.warns(UserWarning, match=f"'train' and 'val' share the samples of {logs[0].stem}"):
        assert len(split_by_log(dataset, {"train": names, "val": names[:1]})["train"]) == len(dataset)
    with pytest.warns(UserWarning, match=f"No split names 1 cached log: {logs[0].stem}"):
        split_by_log(dataset, {"train": names[1:], "val": [names[0] + "x"]})


def types_of(batch):
    return [scenario.scenario_type for _, _, [scenario] in batch]


def test_type_weights_set_how_often_a_loader_draws_each_sample(dataset):
    pytest.importorskip("torch")
    from featcache.torch import Sampler, loader

    view = dataset.subset([at for at, kind in enumerate(dataset.tags["type"].to_pylist()) if kind != "on_intersection"])
    view, weights = view[3:], {"unknown": 5, "stationary": 0, "on_intersection": 2}
    draws = collections.Counter()
    for kind in view.tags["type"].to_pylist():
        draws[kind] += 2 * weights.get(kind, 1)
    sampler = Sampler(view, weights=type_weights(view, weights), by="type", num_samples=sum(draws.values()))
    batches = loader(ScenarioDataset(view, Model()), 16, sampler=sampler, collate_fn=types_of, num_workers=1)
    assert collections.Counter(kind for batch in batches for kind in batch) == +draws
    with pytest.raises(fc.UsageError, match="unknown: -1"):
        type_weights(view, {"unknown": -1})
    with pytest.warns(UserWarning, match="No sample has the type 'stationery'"):
        type_weights(view, {"stationery": 0.2})
