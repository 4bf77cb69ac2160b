"""Nulls and splits in the devkit's filter files."""

import numpy as np
import pytest

import featcache as fc
from featcache.job.load import make_job
from featcache.recipes.nuplan import NuPlan
from jobs.make_nuplan_logs import write_logs
from tests.recipes.nuplan.nuplan_logs import Keys, build

# The devkit skips each of these filters where it is None, and takes the last three for their truth.
OFF = """scenario_types scenario_tokens log_names map_names num_scenarios_per_type limit_total_scenarios
timestamp_threshold_s ego_displacement_minimum_m ego_start_speed_threshold ego_stop_speed_threshold
speed_noise_tolerance token_set_path fraction_in_token_set_threshold ego_route_radius""".split()  # noqa: SIM905
FALSE = ["expand_scenarios", "remove_invalid_goals", "shuffle"]


@pytest.fixture
def file(tmp_path):
    def write(text, name="filter.yaml"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("null", ["null", "~", ""])
def test_every_null_is_off_or_false(file, null):
    job = NuPlan(filter=file("".join(f"{name}: {null}\n" for name in OFF + FALSE)))
    assert [getattr(job, name) for name in OFF + FALSE] == [None] * len(OFF) + [False] * len(FALSE)


def test_expand_scenarios_is_true_if_unset_and_a_setting_overrides_null(file):
    assert NuPlan(filter=file("shuffle: null")).expand_scenarios is True
    assert NuPlan(filter=file("expand_scenarios: null"), expand_scenarios=True).expand_scenarios is True


def test_a_null_anchors_as_the_devkit_does_and_is_not_mixed_with_true(shared, file, tmp_path):
    logs = shared / "nuplan/logs"
    with np.load(shared / "nuplan/expected/features.npz") as expected:
        wanted = {token: expected[f"offset/{token}/trajectory"] for token in expected["offset/index"][:, 1].tolist()}
    path = file(f"scenario_tokens: {list(wanted)}\nexpand_scenarios: null")
    build(tmp_path / "cache", logs, filter=path, expand_scenarios=True)  # as the first release read the file
    for keep in (False, True):
        with pytest.raises(fc.BuildError, match=r"has `expand_scenarios: null`, which is false .* Pass --rebuild"):
            build(tmp_path / "cache", logs, filter=path, flags={"keep": keep})
    dataset = build(tmp_path / "cache", logs, filter=path, flags={"rebuild": True})
    for token, trajectory in wanted.items():
        np.testing.assert_allclose(dataset[token]["trajectory"]["data"], trajectory, atol=1e-4)
    assert fc.build("nuplan", tmp_path / "cache", inputs=logs, settings={"filter": path}).computed == 0


def test_half_a_token_set_with_a_null_is_off(file, capsys):
    job = NuPlan(filter=file("token_set_path: absent.json\nfraction_in_token_set_threshold: null"))
    assert job.token_set_path is None
    assert "token_set_path is not used" in capsys.readouterr().err


def test_a_typed_none_switches_an_option_off_and_pythons_none_leaves_it(file):
    path = file("log_names: ${splitter.log_splits.val}\nlimit_total_scenarios: 7\nshuffle: true")
    job = make_job("nuplan", {"filter": path, "log_names": "none", "limit_total_scenarios": "null", "shuffle": "none"})
    assert (job.log_names, job.limit_total_scenarios, job.shuffle) == (None, None, False)
    job = make_job("nuplan", {"filter": path, "log_names": "a", "limit_total_scenarios": None, "shuffle": ""})
    assert (job.log_names, job.limit_total_scenarios, job.shuffle) == (["a"], 7, True)


def test_a_filter_takes_its_logs_from_the_splitter(file, tmp_path):
    logs = [log.stem for log in write_logs(tmp_path / "logs", logs=2, seconds=40, agents=1)]
    splitter = file(f"log_splits:\n  train: [{logs[0]}]\n  val: [{logs[1]}, absent]\n  test:", "splitter.yaml")
    path = file("log_names: ${splitter.log_splits.val}\nlimit_total_scenarios: 3")
    dataset = build(tmp_path / "cache", tmp_path / "logs", Keys, filter=path, splitter=splitter)
    assert dataset.tags["log"].to_pylist() == [logs[1]] * 3
    with pytest.raises(fc.UsageError, match=r"needs the split test, but the splits with logs in .* are: train, val"):
        NuPlan(filter=file("log_names: ${splitter.log_splits.test}"), splitter=splitter)


def test_names_that_select_nothing_are_told_of_and_a_log_may_be_named_by_its_file(tmp_path, capfd):
    logs = write_logs(tmp_path / "logs", logs=2, seconds=40, agents=1)
    whole = build(tmp_path / "whole", tmp_path / "logs", Keys).filter(log=logs[1].stem)
    kind = next(name for name in whole.tags["type"].to_pylist() if name != "unknown")
    city = whole.tags["map"][0].as_py()
    names = {"scenario_types": [kind, kind[1:]], "map_names": [city, "vegas"], "log_names": [logs[1].name]}
    assert set(build(tmp_path / "cache", tmp_path / "logs", Keys, **names).tags["log"].to_pylist()) == {logs[1].stem}
    said = capfd.readouterr().err
    assert f"scenario_types names {kind[1:]!r}, which no scenario has. Did you mean {kind!r}?" in said
    assert "map_names names 'vegas', which" in said


def test_maps_in_a_bucket_are_to_be_copied():
    with pytest.raises(fc.UsageError, match="map_root must be a local folder"):
        NuPlan(native=["vector_map"], map_root="s3://bucket/maps")
