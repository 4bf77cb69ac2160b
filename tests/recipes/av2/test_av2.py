import json
import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import featcache as fc
from featcache.recipes.av2 import Av2
from tests.recipes.av2.av2_files import TRACKS, line, write_scenario

TYPES = "vehicle pedestrian motorcyclist cyclist bus static background construction riderless_bicycle unknown".split()  # noqa: SIM905
CATEGORIES = ["TRACK_FRAGMENT", "UNSCORED_TRACK", "SCORED_TRACK", "FOCAL_TRACK"]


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


def test_real_scenarios_have_every_agent_of_the_history_and_every_vertex(shared):
    paths = sorted(shared.glob("data/av2/*/*.parquet"))
    assert len(paths) == 3
    for path in paths:
        (sample,) = computed(path, agents="history", map_details=True, radius=math.inf).values()
        seen = {row["track_id"] for row in pq.read_table(path).to_pylist() if row["observed"]}
        assert sorted(sample["track_ids"]) == sorted(seen)
        lanes = json.loads(next(path.parent.glob("*.json")).read_text())["lane_segments"]
        ids, (x, y, z) = sample["lane_ids"], sample["lane_vertices"].T.astype(float)
        city = (x + 1j * y) * np.exp(1j * sample["heading"]) + complex(*sample["origin"])
        for row, lane in enumerate(lanes.values()):
            for side, name in enumerate(["left_lane_boundary", "right_lane_boundary", "centerline"]):
                own = (sample["lane_vertex_lanes"] == row) & (sample["lane_vertex_sides"] == side)
                wanted = [(point["x"], point["y"], point["z"]) for point in lane[name]]
                np.testing.assert_allclose(np.column_stack([city.real, city.imag, z])[own], wanted, atol=1e-4)
            successors = [ids[other] for one, other, kind in sample["lane_links"] if (one, kind) == (row, 1)]
            assert successors == [other for other in lane["successors"] if str(other) in lanes]


def test_agents_of_the_history_include_those_that_have_left(tmp_path):
    sample = computed(write_scenario(tmp_path, "a"), agents="history")["a"]
    assert sample["track_ids"] == ["42", "7", "blinks", "AV", "gone"]


def lane(number, x, y, **links):
    """4 m wide and 18 m long, northward from (x, y). Its right side is 3 m higher than its left."""
    return {
        "id": number,
        "left_lane_boundary": line((x - 2, y), (x - 2, y + 1), (x - 2, y + 18)),
        "right_lane_boundary": line((x + 2, y), (x + 2, y + 18), z=8.0),
        "centerline": line((x, y), (x, y + 18), z=0.0),
        "left_lane_mark_type": "DOUBLE_SOLID_YELLOW",
        "right_lane_mark_type": "NONE",
        "lane_type": "BUS",
        "is_intersection": False,
        "predecessors": [],
        "successors": [],
        "left_neighbor_id": None,
        "right_neighbor_id": None,
        **links,
    }


@pytest.fixture
def detailed(tmp_path):
    path = write_scenario(tmp_path, "a")
    lanes = [
        lane(50, 1000, 2500, predecessors=[60]),
        lane(60, 1000, 2020, successors=[50, 999, 80], left_neighbor_id=70),
        lane(70, 996, 2020, right_neighbor_id=60),
        lane(80, 1000, 2038, predecessors=[60]),
    ]
    outlines = [
        [(1500, 2000), (1600, 2000), (1600, 2100)],  # far away
        [(0, 0), (2000, 0), (2000, 4000), (0, 4000)],  # all round the target
        [(1100, 0), (1100, 4000), (1900, 2000)],  # one edge passes it
    ]
    file = path.with_name("log_map_archive_a.json")
    archive = json.loads(file.read_text())
    archive["lane_segments"] = {str(one["id"]): one for one in lanes}
    archive["drivable_areas"] = {str(n): {"area_boundary": line(*points)} for n, points in enumerate(outlines)}
    file.write_text(json.dumps(archive))
    return path


def test_map_details_speak_of_the_lanes_that_are_kept(detailed):
    sample = computed(detailed, map_details=True, lane_points=3)["a"]
    assert sample["lane_ids"].tolist() == [60, 70, 80]
    assert sample["lane_links"].tolist() == [[0, 2, 1], [0, 1, 2], [1, 0, 3], [2, 0, 0]]
    assert sample["lane_marks"].tolist() == [[4, 13]] * 3
    np.testing.assert_allclose(sample["lane_widths"], 5)
    np.testing.assert_allclose(sample["lanes"][0], [[20, 0], [29, 0], [38, 0]], atol=1e-5)
    sides = [[[x, y, z] for x in (20, 29, 38)] for y, z in [(2, 5), (-2, 8)]]
    np.testing.assert_allclose(sample["lane_boundaries"][0], sides, atol=1e-5)
    assert sample["lane_vertex_lanes"].tolist() == [0] * 7 + [1] * 7 + [2] * 7
    assert sample["lane_vertex_sides"].tolist() == [0, 0, 0, 1, 1, 2, 2] * 3
    np.testing.assert_allclose(sample["lane_vertices"][7:10], [[20, 6, 5], [21, 6, 5], [38, 6, 5]], atol=1e-5)
    assert sample["crossing_heights"].tolist() == [[5] * 4]
    assert sample["drivable_vertex_areas"].tolist() == [0] * 4 + [1] * 3
    np.testing.assert_allclose(sample["drivable_vertices"][-1], [0, -900, 5], atol=1e-4)


def test_map_details_of_an_empty_map_batch_with_others(detailed, tmp_path):
    empty = write_scenario(tmp_path, "b").with_name("log_map_archive_b.json")
    empty.write_text('{"lane_segments": {}, "drivable_areas": {}}')
    fc.build(Av2(map_details=True), tmp_path / "cache", inputs=tmp_path, workers=0)
    pytest.importorskip("torch")
    from featcache.torch import collate

    batch = collate(fc.open(tmp_path / "cache").__getitems__([0, 1]))
    assert batch["lane_links_mask"].sum(1).tolist() == [4, 0]
    assert batch["lane_boundaries"].shape == (2, 3, 2, 10, 3)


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


@pytest.mark.parametrize("options", [{"radius": -1}, {"lane_points": 1}])
def test_bad_settings_are_refused(options):
    with pytest.raises(fc.UsageError, match=next(iter(options))):
        Av2(**options)
