import json
import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import featcache as fc
from featcache.recipes.av2 import Av2

TYPES = "vehicle pedestrian motorcyclist cyclist bus static background construction riderless_bicycle unknown".split()  # noqa: SIM905
CATEGORIES = ["TRACK_FRAGMENT", "UNSCORED_TRACK", "SCORED_TRACK", "FOCAL_TRACK"]
# id: type, category, steps, and the position at step 49. All drive north at 10 m/s; the bus drives west.
TRACKS = {
    "AV": ("vehicle", 1, range(110), (1000, 1970)),
    "7": ("bus", 2, range(110), (995, 2000)),
    "gone": ("cyclist", 0, range(20), (1001, 2000)),
    "42": ("vehicle", 3, range(110), (1000, 2000)),
    "blinks": ("pedestrian", 0, [3, 48, 49, 60], (1000, 2010)),
    "late": ("static", 0, range(70, 110), (1002, 2000)),
}


def line(*points):
    return [{"x": x, "y": y, "z": 5.0} for x, y in points]


def write_scenario(split, name, last_step=109, tracks=TRACKS):
    rows = []
    for track, (kind, category, steps, (x, y)) in tracks.items():
        heading, vx, vy = (math.pi, -10.0, 0.0) if kind == "bus" else (math.pi / 2, 0.0, 10.0)
        rows += [
            {
                "observed": step < 50,
                "track_id": track,
                "object_type": kind,
                "object_category": category,
                "timestep": step,
                "position_x": x + vx * (step - 49) / 10,
                "position_y": y + vy * (step - 49) / 10,
                "heading": heading,
                "velocity_x": vx,
                "velocity_y": vy,
                "scenario_id": name,
                "focal_track_id": "42",
                "city": "palo-alto",
            }
            for step in steps
            if step <= last_step
        ]
    lanes = {
        str(y): {
            "left_lane_boundary": line((998, y), (998, y + 1), (998, y + 1), (998, y + 18)),
            "right_lane_boundary": line((1002, y), (1002, y + 18)),
            "lane_type": kind,
            "is_intersection": kind == "BIKE",
        }
        for y, kind in [(2500, "VEHICLE"), (2020, "BIKE")]
    }
    crossings = {"1": {"edge1": line((990, 2030), (1010, 2030)), "edge2": line((990, 2033), (1010, 2033))}}
    folder = split / name
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows[::-1]), folder / f"scenario_{name}.parquet", row_group_size=100)
    archive = {"lane_segments": lanes, "pedestrian_crossings": crossings, "drivable_areas": {}}
    (folder / f"log_map_archive_{name}.json").write_text(json.dumps(archive))
    return folder / f"scenario_{name}.parquet"


def computed(path, **settings):
    job = Av2(**settings)
    return {sample.key: job.compute(sample.data) for sample in job.samples(str(path))}


def test_real_scenarios_on_two_nodes_match_the_reference(shared, tmp_path, cli):
    data = shared / "data/av2"
    for rank in 0, 1:
        cli(
            "build", "av2", "--inputs", data, "--out", tmp_path, "--workers", 1, env={"NUM_NODES": 2, "NODE_RANK": rank}
        )
    cli("index", tmp_path)
    ds, expected = fc.open(tmp_path), json.loads((data / "expected.json").read_text())["scenarios"]
    assert [ds.key(i) for i in range(len(ds))] == sorted(expected)
    for tags in ds.tags.to_pylist():
        sample, wanted = ds[tags["key"]], expected[tags["key"]]
        assert (tags["city"], tags["agents"]) == (wanted["city"], wanted["num_tracks_observed_at_49"])
        assert sorted(sample["track_ids"]) == wanted["tracks_observed_at_49"]
        assert sample["track_ids"][0] == wanted["focal_track_id"]
        states, turn = np.concatenate([sample["history"][0], sample["future"][0]]), np.exp(1j * sample["heading"])
        for step, state in wanted["focal_states"].items():
            x, y, heading, vx, vy = states[int(step)].tolist()
            assert abs(complex(x, y) * turn + complex(*sample["origin"]) - complex(*state["position"])) < 1e-4
            assert abs(complex(vx, vy) * turn - complex(*state["velocity"])) < 1e-5
            assert heading + sample["heading"] == pytest.approx(state["heading"], abs=1e-6)


def test_real_scenarios_keep_every_row_and_shape(shared):
    data = shared / "data/av2"
    for name, wanted in json.loads((data / "expected.json").read_text())["scenarios"].items():
        samples = computed(data / name / f"scenario_{name}.parquet", agents="all", targets="scored", radius=math.inf)
        assert len(samples) == 1 + wanted["tracks_per_category"]["SCORED_TRACK"]
        sample = samples[f"{name}/{wanted['focal_track_id']}"]
        assert sample["history_valid"].sum() + sample["future_valid"].sum() == wanted["num_rows"]
        assert Counter(TYPES[kind] for kind in sample["types"]) == wanted["tracks_per_object_type"]
        assert Counter(CATEGORIES[kind] for kind in sample["categories"]) == wanted["tracks_per_category"]
        assert sample["lanes"].shape == (wanted["num_lane_segments"], 10, 2)
        assert sample["crossings"].shape == (wanted["num_pedestrian_crossings"], 4, 2)


def test_everything_is_in_the_focal_frame(tmp_path):
    sample = computed(write_scenario(tmp_path, "a"))["a"]
    assert sample["track_ids"] == ["42", "7", "blinks", "AV"]
    assert (sample["types"].tolist(), sample["categories"].tolist()) == ([0, 4, 1, 0], [3, 2, 0, 1])
    assert (*sample["origin"], sample["heading"]) == (1000, 2000, math.pi / 2)
    np.testing.assert_allclose(sample["history"][0], [[x, 0, 0, 10, 0] for x in range(-49, 1)], atol=1e-5)
    np.testing.assert_allclose(sample["future"][1], [[0, y, math.pi / 2, 0, 10] for y in range(6, 66)], atol=1e-5)
    assert np.flatnonzero(sample["history_valid"][2]).tolist() == [3, 48, 49]
    assert np.flatnonzero(sample["future_valid"][2]).tolist() == [10]
    assert not sample["future"][~sample["future_valid"]].any()
    np.testing.assert_allclose(sample["lanes"], [[[x, 0] for x in range(20, 40, 2)]], atol=1e-5)
    assert (sample["lane_types"].tolist(), sample["lane_is_intersection"].tolist()) == ([1], [True])
    np.testing.assert_allclose(sample["crossings"], [[[30, 10], [30, -10], [33, -10], [33, 10]]], atol=1e-5)


def test_a_scored_track_gets_its_own_frame_and_a_small_radius_no_map(tmp_path):
    samples = computed(write_scenario(tmp_path, "a"), targets="scored", radius=5)
    assert sorted(samples) == ["a/42", "a/7"]
    bus = samples["a/7"]
    assert bus["track_ids"][:2] == ["7", "42"]
    np.testing.assert_allclose(bus["history"][1, -1], [-5, 0, -math.pi / 2, 0, -10], atol=1e-5)
    assert (bus["lanes"].shape, bus["crossings"].shape) == ((0, 10, 2), (0, 4, 2))


def test_inputs_at_any_level(tmp_path):
    a, b = write_scenario(tmp_path / "disk/val", "a"), write_scenario(tmp_path / "disk/test", "b")
    (a.parent / "._scenario_a.parquet").write_bytes(b"\0\5\26\7")
    (tmp_path / "disk/val/submission.parquet").touch()
    (tmp_path / "disk/val/loop").symlink_to(tmp_path / "disk")
    for given in a, a.parent, a.parent.parent:
        assert Av2().expand(str(given)) == [str(a)]
    assert Av2().expand(str(tmp_path)) == [str(b), str(a)]
    assert Av2().expand(str(a.with_name("log_map_archive_a.json"))) == []
    (tmp_path / "links").mkdir()
    (tmp_path / "links/test").symlink_to(b.parent.parent)
    assert Av2().expand(str(tmp_path / "links")) == [str(tmp_path / "links/test/b/scenario_b.parquet")]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A scenario as in the test split, which has no future, and one with fewer tracks."""
    folder = tmp_path_factory.mktemp("av2")
    write_scenario(folder / "data", "a", last_step=49)
    write_scenario(folder / "data", "b", tracks={"42": TRACKS["42"]})
    fc.build("av2", folder / "cache", inputs=folder / "data", workers=1)
    return fc.open(folder / "cache")


def test_the_test_split_has_an_invalid_future(mixed):
    sample = mixed["a"]
    assert sample["history_valid"][0].all()
    assert sample["future"].shape == (4, 60, 5)
    assert not sample["future_valid"].any()


def test_batches(mixed):
    pytest.importorskip("torch")
    from featcache.torch import collate

    batch = collate(mixed.__getitems__([0, 1]))
    assert batch["history"].shape == (2, 4, 50, 5)
    assert batch["history_mask"].sum(1).tolist() == [4, 1]
    assert batch["future_valid"].sum((1, 2)).tolist() == [0, 60]


def test_an_edited_map_is_noticed(tmp_path):
    path = write_scenario(tmp_path / "data", "a")
    fc.build("av2", tmp_path / "cache", inputs=path, workers=1)
    path.with_name("log_map_archive_a.json").write_text('{"lane_segments": {}}')
    assert fc.build("av2", tmp_path / "cache", inputs=path, workers=1).computed == 1
    assert len(fc.open(tmp_path / "cache")["a"]["lanes"]) == 0


def rewrite(change):
    return lambda path: pq.write_table(change(pq.read_table(path)), path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("*.parquet", lambda path: path.write_bytes(path.read_bytes()[:-100]), "cannot be read"),
        ("*.parquet", lambda path: path.write_bytes(b""), "cannot be read"),
        ("*.parquet", rewrite(lambda table: table.drop_columns("heading")), "lacks the columns heading"),
        ("*.parquet", rewrite(lambda table: table[:0]), "no rows"),
        ("*.parquet", rewrite(lambda table: table[:5]), "focal track 42"),
        ("*.parquet", rewrite(lambda table: pa.concat_tables([table, table[:1]])), "two rows"),
        ("*.json", lambda path: path.unlink(), "is missing"),
        ("*.json", lambda path: path.write_text(path.read_text()[:200]), "cut off"),
        ("*.json", lambda path: path.write_text("{}"), "lacks 'lane_segments'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, file, damage, message):
    path = write_scenario(tmp_path, "a")
    (victim,) = path.parent.glob(file)
    damage(victim)
    with pytest.raises(fc.Error, match=f"{victim.name}.*{message}"):
        computed(path)


def test_a_bad_radius_is_refused():
    with pytest.raises(fc.UsageError, match="radius"):
        Av2(radius=-1)
