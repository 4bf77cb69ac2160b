"""`featcache compare`, with builders that give what the devkit once gave for the shared logs."""

import re

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.nuplan.compare.difference import field_gaps
from featcache.recipes.nuplan.compare.run import compare
from tests.conftest import ROOT
from tests.recipes.nuplan.nuplan_model import Builder, Feature, Scene


class Recorded(Builder):
    name = "trajectory"

    def __init__(self, path, change=Feature, poses=16):
        self.path, self.change = path, change
        self._num_future_poses, self._time_horizon = poses, poses / 2

    def get_targets(self, scenario):
        with np.load(self.path) as expected:
            return self.change(expected[f"{scenario.token}/trajectory"][: self._num_future_poses])


@pytest.fixture
def run(shared):
    path = shared / "nuplan/expected/features.npz"
    with np.load(path) as expected:
        tokens = expected["index"][:, 1].tolist()

    def run(samples=5, settings=(), **options):
        given = {"builders": [Recorded(path, **options), Scene()], "scenario_tokens": tokens, **dict(settings)}
        return compare([str(shared / "nuplan/logs")], given, samples)

    return run


def test_equal_samples_are_counted_with_the_builders_settings(run, capsys):
    found = run(samples=30, poses=8)
    assert (found.difference, found.agreements["trajectory"].equal) == ("", 30)
    assert found.settings == ["native=trajectory", "future_poses=8", "future_horizon=4.0"]
    assert "Not compared: scene." in capsys.readouterr().err


def test_a_native_setting_may_stand_beside_the_builders(run):
    found = run(settings={"future_poses": 16, "future_horizon": 4.0})
    assert "future_horizon=4.0" in found.settings and "trajectory.data" in found.difference
    with pytest.raises(fc.UsageError, match="does not name plantf"):
        run(settings={"plantf_float32": True})


def nudged(data):
    data[3, 1] += 3e-4
    return Feature(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": nudged}, r"trajectory.data\[3, 1\], value: .* \(1 of its 48 values differ\)"),
        ({"change": lambda data: Feature(data * np.nan)}, r"data\[0, 0\], value: \S+ native, nan from the builder"),
        ({"change": lambda data: Feature(data.astype(float))}, "dtype: float32 native, float64 from the builder"),
        ({"change": lambda data: Feature([data])}, "type: ndarray native, list from the builder"),
        ({"change": lambda data: Feature(data, is_valid=False)}, "is valid, and the builder's is invalid"),
        ({"change": lambda data: 1 / 0}, r"the builder's fails \(ZeroDivisionError"),
        (
            {"settings": {"native": "trajectory", "future_poses": "4"}},
            r"shape: \(4, 3\) native, \(16, 3\) from the builder",
        ),
    ],
)
def test_the_first_difference_is_named(run, options, message):
    assert re.match(rf"in [0-9a-f]{{16}} of 2021\S+: .*{message}", run(**options).difference)


def test_builders_without_a_native_feature_are_refused(run):
    with pytest.raises(fc.UsageError, match="No native feature stands for scene"):
        run(settings={"builders": Scene()})
    with pytest.raises(fc.UsageError, match=r"None of the builders \(scene, trajectory\) gives agents"):
        run(settings={"native": "agents"})


def test_the_command_fails_unless_some_samples_were_equal_and_none_differed(shared, cli, tmp_path):
    (tmp_path / "model.py").write_text(
        f"import sys; sys.path.append({str(ROOT)!r})\n"
        "from tests.recipes.nuplan.test_compare import Recorded, nudged\n"
        f"path = {str(shared / 'nuplan/expected/features.npz')!r}\n"
        "same, other, endless = Recorded(path), Recorded(path, nudged), Recorded('absent', poses=400)\n"
    )

    def command(name, status):
        settings = [f"builders={tmp_path}/model.py:{name}", "scenario_tokens=675dab702d54e274"]
        return cli("compare", "nuplan", "--inputs", shared / "nuplan/logs", "--set", *settings, status=status)

    same, other, endless = command("same", 0), command("other", 1), command("endless", 1)
    assert "trajectory  equal to Recorded on 1 sample" in same.stdout
    assert "The first difference is in 675dab702d54e274 of" in other.stderr
    assert "neither side gives 1 sample: The log ends" in endless.stdout
    assert "equal to" not in other.stdout + endless.stdout


def differences(native, built, **options):
    return [gap.difference for gap in field_gaps("f", native, built, **options) if gap.difference]


def test_only_crosswalks_and_rounded_floats_have_more_leeway():
    native = {"polygon_type": np.int8([0, 2]), "x": np.float32([4e6 + 0.1, 1])}
    assert not differences(native, {**native, "x": np.array([4e6 + 0.1, 1.004])}, rounded=True)
    assert differences(native, {**native, "x": np.array([4e6 + 1, 1.0])}, rounded=True)
    lanes = {**native, "polygon_type": np.int8([0, 1])}
    assert differences(lanes, {**lanes, "x": np.float32([4e6 + 0.1, 1.004])})
    assert differences({"a": [np.arange(2)]}, {"a": [np.arange(2)] * 2}) == [
        "f.a, length: 1 native, 2 from the builder"
    ]
    assert differences({"a": 1}, {"a": 1, "b": 2}) == [
        "f, keys that the other lacks: [] native, ['b'] from the builder"
    ]
    assert differences({"on": np.array([True])}, {"on": np.array([False])})
