"""The nuplan-cache recipe, on a cache that the devkit wrote and on trees made here."""

import gzip
import os
import pickle
from fractions import Fraction

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.nuplan import NuPlanCache, ScenarioDataset
from tests.recipes.nuplan.nuplan_logs import assert_same, build, scenarios
from tests.recipes.nuplan.nuplan_model import Goal, awkward

TOKENS = [f"{n:04x}" * 4 for n in range(6)]


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(pickle.dumps(value), 1))


@pytest.fixture
def old(tmp_path):
    for at, token in enumerate(TOKENS):
        write(tmp_path / f"old/log{at % 2}/unknown/{token}/scene.gz", awkward(token))
        write(tmp_path / f"old/log{at % 2}/unknown/{token}/goal.gz", {"data": np.array([at])})
    return tmp_path / "old"


def test_the_devkits_cache_converts_on_two_nodes(shared, cli, tmp_path):
    old = shared / "nuplan/legacy-cache"
    for rank in range(2):
        cli("build", "nuplan-cache", "--inputs", old, "--out", tmp_path, env={"NUM_NODES": 2, "NODE_RANK": rank})
    fc.index(tmp_path)
    dataset = fc.open(tmp_path)
    assert scenarios(dataset) == sorted([p.parts[-3], p.name, p.parts[-2]] for p in old.glob("*/*/*"))
    assert (len(dataset), dataset.features) == (12, ["agents", "generic_agents", "trajectory"])
    with np.load(shared / "nuplan/expected/features.npz") as expected:
        for _, token, _ in scenarios(dataset):
            sample = dataset[token]
            assert_same(sample["trajectory"], {"data": expected[f"{token}/trajectory"]})
            assert_same(sample["agents"]["agents"], [expected[f"{token}/agents/agents"]], atol=1e-6)
            walkers = sample["generic_agents"]["agents"]["PEDESTRIAN"]
            assert_same(walkers, [expected[f"{token}/generic_agents/agents/PEDESTRIAN"]], atol=1e-6)


def test_finding_the_logs_does_not_walk_the_tree(old, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    assert NuPlanCache().expand(str(old)) == [f"{old}/log0", f"{old}/log1"]
    assert listed and not [path for path in listed if "log1" in path or TOKENS[0] in path]


def test_cut_off_files_and_missing_features_are_failures(old, tmp_path):
    cut = old / f"log0/unknown/{TOKENS[0]}/scene.gz"
    cut.write_bytes(cut.read_bytes()[:-20])
    (old / f"log1/unknown/{TOKENS[1]}/goal.gz").unlink()
    (old / f"log1/unknown/{TOKENS[3]}/goal.gz").write_bytes(b"")
    with pytest.raises(fc.BuildError) as failure:
        build(tmp_path / "cache", old, "nuplan-cache")
    for cause in (f"{TOKENS[0]}/scene.gz is cut off", f"{TOKENS[1]} lacks goal", f"{TOKENS[3]}/goal.gz"):
        assert cause in str(failure.value)
    dataset = build(tmp_path / "cache", old, "nuplan-cache", flags={"max_failures": 3})
    assert dataset.tags["key"].to_pylist() == [TOKENS[2], TOKENS[4], TOKENS[5]]
    assert_same(dataset[TOKENS[5]], {"goal": {"data": np.array([5])}, "scene": awkward(TOKENS[5])})


def test_names_chooses_the_features_and_a_log_folder_is_an_input(old, tmp_path):
    (old / f"log1/unknown/{TOKENS[1]}/scene.gz").unlink()
    dataset = build(tmp_path / "cache", old / "log1", "nuplan-cache", names=["goal"])
    assert_same(list(dataset), [{"goal": {"data": np.array([at])}} for at in (1, 3, 5)])


class Computed:
    def __reduce__(self):
        return Fraction.__float__, (Fraction(1, 4),)


def test_other_objects_are_loaded_only_with_trust(old, tmp_path):
    write(old / f"log0/unknown/{TOKENS[0]}/goal.gz", Computed())
    with pytest.raises(fc.BuildError, match=r"goal.gz: The pickle holds .*--set trust=true"):
        build(tmp_path / "cache", old, "nuplan-cache")
    assert build(tmp_path / "cache", old, "nuplan-cache", trust=True)[TOKENS[0]]["goal"] == 0.25


def test_a_token_under_two_types_is_two_samples_of_one_scenario(old, tmp_path):
    write(old / f"log0/stationary/{TOKENS[0]}/goal.gz", {"data": np.array([9])})
    dataset = build(tmp_path / "cache", old, "nuplan-cache", names=["goal"])
    items = ScenarioDataset(dataset, Goal())
    found = {(s.token, s.scenario_type): t["goal"].data[0] for _, t, [s] in map(items.__getitem__, range(len(items)))}
    assert (len(found), found[TOKENS[0], "unknown"], found[TOKENS[0], "stationary"]) == (7, 0, 9)


def test_navsims_tree_has_logs_and_no_types(tmp_path):
    logs = ["2021.05.12.19.36.12_veh-35_00005_00204", "2021.05.12.19.36.12_veh-35_00215_00405"]
    old = tmp_path / "exp/2024.06.01.12.00.00"
    for at, token in enumerate(TOKENS):
        write(old / logs[at % 2] / token / "goal.gz", {"data": np.array([at])})
    (old / logs[0] / "notes.txt").touch()
    for given in (old, old.parent):
        assert NuPlanCache().expand(str(given)) == [f"{old}/{log}" for log in logs]
    assert NuPlanCache().expand(f"{old}/{logs[1]}/") == [f"{old}/{logs[1]}/"]
    dataset = build(tmp_path / "cache", old, "nuplan-cache")
    assert scenarios(dataset) == sorted([logs[at % 2], token, "unknown"] for at, token in enumerate(TOKENS))
    assert_same([dataset[token] for token in TOKENS], [{"goal": {"data": np.array([at])}} for at in range(6)])


class AsRelease1(NuPlanCache):
    """It took NAVSIM's whole cache for one log."""

    def expand(self, path):
        return [path]


def test_navsims_tree_as_the_first_release_tagged_it_is_refused_until_it_is_mended(tmp_path):
    log = "2021.05.12.19.36.12_veh-35_00005_00204"
    write(tmp_path / "old" / log / TOKENS[0] / "goal.gz", {"data": np.array([1])})
    out, old = tmp_path / "cache", tmp_path / "old"
    assert scenarios(build(out, old, AsRelease1, names=["goal"])) == [["old", TOKENS[0], log]]
    with pytest.raises(fc.BuildError, match=r"tags are wrong\. Pass --prune"):
        build(out, old, "nuplan-cache", names=["goal"], flags={"keep": True})
    mended = build(out, old, "nuplan-cache", names=["goal"], flags={"prune": True, "rebuild": True})
    assert scenarios(mended) == [[log, TOKENS[0], "unknown"]]


def test_a_tree_that_could_be_either_is_said_to_be_the_devkits(old, capsys):
    assert NuPlanCache().expand(f"{old}/log0") == [f"{old}/log0"]
    assert "log0 is not named like a nuPlan log. It is taken for one, and unknown for a type" in capsys.readouterr().err
