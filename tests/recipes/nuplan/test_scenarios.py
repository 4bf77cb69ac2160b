"""Which scenarios the nuplan recipe chooses, against the devkit's own choice."""

import collections
import json
import os
import re
import sqlite3
from contextlib import closing

import pytest
import yaml

import featcache as fc
from jobs.make_nuplan_logs import write_logs
from tests.recipes.nuplan.nuplan_logs import Keys, build, copy_of, devkit_cases, frames, scenarios, sql


@pytest.fixture(scope="module")
def cases(shared):
    return devkit_cases(shared)


@pytest.fixture(scope="module")
def logs(shared):
    return shared / "nuplan/logs"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("log"), logs=1, seconds=40, agents=2)[0]


def test_every_filter_chooses_the_devkits_scenarios(cases, logs, tmp_path):
    assert len(cases) >= 13
    for name, case in cases.items():
        assert scenarios(build(tmp_path / name, logs, Keys, **case["settings"])) == sorted(case["scenarios"]), name


@pytest.mark.parametrize(("name", "nodes"), [("limit_50", 2), ("combination", 4)])
def test_any_node_count_chooses_the_same(cases, logs, tmp_path, name, nodes):
    dataset = build(tmp_path, logs, Keys, nodes=nodes, **cases[name]["settings"])
    assert scenarios(dataset) == sorted(cases[name]["scenarios"])


def test_the_command_line_with_a_filter_file_that_a_setting_overrides(cases, logs, cli, tmp_path):
    case = cases["combination"]
    options = {"_target_": "ScenarioFilter", "map_names": None, **case["settings"], "timestamp_threshold_s": 99}
    (tmp_path / "filter.yaml").write_text(yaml.safe_dump(options))
    settings = ["--set", f"filter={tmp_path}/filter.yaml", "--set", "timestamp_threshold_s=0.5"]
    settings += ["--set", "limit_total_scenarios=0.5"]
    cli("build", "nuplan", "--inputs", logs, *settings, "--out", tmp_path / "cache")
    dataset = fc.open(tmp_path / "cache")
    assert scenarios(dataset) == sorted(case["scenarios"])
    assert dataset.tags.column_names == ["key", "input", "log", "type", "map", "timestamp"]
    for row in dataset.tags.to_pylist():
        with closing(sqlite3.connect(f"{(logs / row['input']).as_uri()}?immutable=1", uri=True)) as db:
            query = "SELECT map_version, lidar_pc.timestamp FROM log, lidar_pc WHERE lidar_pc.token = ?"
            assert db.execute(query, [bytes.fromhex(row["key"])]).fetchall() == [(row["map"], row["timestamp"])]


@pytest.mark.parametrize(("name", "settings"), [("none", []), ("limit_50", ["--set", "limit_total_scenarios=50"])])
def test_plan_counts_each_type(cases, logs, cli, tmp_path, name, settings):
    printed = cli("plan", "nuplan", "--inputs", logs, *settings, "--out", tmp_path / "cache").stdout
    lines = re.search(r"^type:.*\n((?: +.*\n)+)", printed, re.MULTILINE)[1].splitlines()
    counts = {kind: int(count.replace(",", "")) for count, kind in map(str.split, lines)}
    assert counts == collections.Counter(kind for _, _, kind in cases[name]["scenarios"])
    assert not (tmp_path / "cache").exists()


def test_shuffle_is_seeded_and_keeps_the_devkits_counts(cases, logs, tmp_path):
    def drawn(name, **options):
        return scenarios(build(tmp_path / name, logs, Keys, num_scenarios_per_type=7, shuffle=True, **options))

    even, first = sorted(cases["per_type_7"]["scenarios"]), drawn("a")
    assert sorted(kind for _, _, kind in first) == sorted(kind for _, _, kind in even)
    assert drawn("b", nodes=2) == first != even
    assert drawn("c", seed=1) != first


def test_another_filter_computes_only_what_is_new(log, tmp_path):
    def keys(**settings):
        report = fc.build(Keys, tmp_path, inputs=log, settings=settings, workers=1)
        return set(fc.open(tmp_path).tags["key"].to_pylist()), report.computed

    few, _ = keys(timestamp_threshold_s=8)
    more, computed = keys(timestamp_threshold_s=1)
    assert computed == len(more - few) < len(more)
    assert keys(log_names=["another"]) == (set(), 0)
    assert len(keys()[0]) == 400
    assert keys(timestamp_threshold_s=8)[0] == few


def test_scenario_types_changes_the_type_in_an_existing_cache(cases, logs, tmp_path):
    build(tmp_path, logs, Keys)
    assert scenarios(build(tmp_path, logs, Keys, **cases["types"]["settings"])) == sorted(cases["types"]["scenarios"])


def test_token_set(log, tmp_path):
    tokens = frames(log)
    (tmp_path / "set.json").write_text(json.dumps(tokens[300:321]))
    kinds = [kind for (kind,) in sql(log, "SELECT type FROM scenario_tag")]
    mapping = {"scenario_map": {kind: [1.02, 0] for kind in [*kinds, "unknown"]}}  # 21 frames
    (tmp_path / "mapping.yaml").write_text(yaml.safe_dump(mapping))
    settings = {"token_set_path": tmp_path / "set.json", "scenario_mapping": tmp_path / "mapping.yaml"}
    for fraction, expected in [(1, tokens[300:301]), (0.9, tokens[298:303])]:
        settings.update(fraction_in_token_set_threshold=fraction, expand_scenarios=False)
        assert build(tmp_path / str(fraction), log, Keys, **settings).tags["key"].to_pylist() == expected


def test_a_token_of_digits_in_a_filter_file_stays_text(log, tmp_path):
    log, token = copy_of(log, tmp_path / "logs"), "0123456701234567"
    sql(log, "UPDATE lidar_pc SET token = ? WHERE token = ?", bytes.fromhex(token), bytes.fromhex(frames(log)[300]))
    (tmp_path / "filter.yaml").write_text(f"scenario_tokens:\n  - {token}\n")
    assert build(tmp_path / "cache", log, Keys, filter=tmp_path / "filter.yaml").tags["key"].to_pylist() == [token]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ego_route_radius": -5}, "ego_route_radius should be a number from 0 up"),
        ({"ego_start_speed_threshold": 2}, "ego_start_speed_threshold needs .* expand_scenarios=false"),
        ({"limit_total_scenarios": 1.0}, "limit_total_scenarios should be a count"),
        ({"num_scenarios_per_type": 0}, "num_scenarios_per_type should be 1 or more"),
        ({"timestamp_threshold_s": -1}, "timestamp_threshold_s should be"),
        ({"scenario_tokens": ["abc"]}, "16 hex digits; got 'abc'"),
        ({"fraction_in_token_set_threshold": 0.5}, "work only together"),
        ({"token_set_path": "absent.json", "fraction_in_token_set_threshold": 0.5}, "Cannot read token_set_path"),
        ({"filter": "absent.yaml"}, "Cannot read the scenario_filter file absent.yaml"),
        ({"past_poses": 1}, "past_poses should be 2 or more"),
        ({"future_poses": 200}, "future_poses=200 do not fit"),
        ({"object_type": "TRAM"}, "object_type takes VEHICLE"),
        ("ego_route_radius: 5.0", "ego_route_radius needs nuPlan's maps"),
        ("timestamp_treshold_s: 8", "Did you mean 'timestamp_threshold_s'"),
        ("log_names: ${splitter.log_splits.val}", "Add --set splitter=FILE.yaml"),
        ("map_names: ${maps}", "map_names uses a Hydra interpolation"),
        ("defaults: [all_scenarios]", "`defaults` list is not supported"),
        ("scenario_types: stationary", "scenario_types should be a list"),
        ("shuffle: true\nshuffle: false", "shuffle is given twice"),
        ("- a", "should hold the devkit's scenario_filter options"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(log, tmp_path, settings, message):
    if isinstance(settings, str):
        (tmp_path / "filter.yaml").write_text(settings)
        settings = {"filter": tmp_path / "filter.yaml"}
    with pytest.raises(fc.UsageError, match=message):
        build(tmp_path / "cache", log, **settings)
    assert not (tmp_path / "cache").exists()


def test_logs_are_never_altered_and_names_are_data(log, tmp_path):
    """This log has no index, so one is made, and in WAL mode SQLite would put files beside it."""
    log, kind = copy_of(log, tmp_path / "a ?mode=rw#%20"), "it's; --"
    token = frames(log)[300]
    sql(log, "INSERT INTO scenario_tag VALUES (x'00', ?, ?, NULL)", bytes.fromhex(token), kind)
    sql(log, "PRAGMA journal_mode = WAL")
    before = log.read_bytes(), log.stat().st_mtime_ns, log.parent.stat().st_mtime_ns
    assert scenarios(build(tmp_path / "cache", log.parent, scenario_types=[kind])) == [[log.stem, token, kind]]
    assert (log.read_bytes(), log.stat().st_mtime_ns, log.parent.stat().st_mtime_ns) == before
    assert os.listdir(log.parent) == [log.name]


def test_bad_logs_are_failed_inputs_with_their_causes(log, cli, tmp_path):
    folder, whole = copy_of(log, tmp_path / "logs").parent, log.read_bytes()
    (folder / "cut.db").write_bytes(whole[: len(whole) // 2])
    (folder / "empty.db").touch()
    (folder / "page.db").write_text("<html>Access denied</html>")
    (folder / "zeroed.db").write_bytes(whole[:100] + bytes(len(whole) - 100))
    (folder / "LICENSE").write_text("not a log, and not taken for one")
    sql(folder / "foreign.db", "CREATE TABLE customers (name)")
    command = ["build", "nuplan", "--inputs", folder, "--set", "num_scenarios_per_type=1", "--out", tmp_path / "cache"]
    said = cli(*command, status=1).stderr
    for cause in [
        f"cut.db is cut off: it has {len(whole) // 2:,} of {len(whole):,} bytes",
        "empty.db is cut off",
        "page.db is no SQLite database",
        "zeroed.db is damaged",
        "foreign.db is damaged or no nuPlan log: it lacks the tables",
    ]:
        assert cause in said
    assert "Traceback" not in said and "Failed: LICENSE" not in said and "Left out 1 other file" in said
    cli(*command, "--max-failures", 5)
    assert set(fc.open(tmp_path / "cache").tags["log"].to_pylist()) == {log.stem}
