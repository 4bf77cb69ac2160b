import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.recipes.kitti import Kitti
from tests.recipes.lidar.lidar_files import (
    DONT_CARE,
    PROJECTION,
    RECTIFY,
    plain_inside,
    random_frame,
    write_kitti,
    write_waymo,
)

CLASSES = ["Car", "Pedestrian", "Cyclist", "Van", "Truck", "Person_sitting", "Tram", "Misc"]
NAMES = ["Cyclist", "Car", "Scooter"]
POINTS, BOXES = random_frame(0)


def samples(folder, **options):
    return list(Kitti(**options).samples(str(folder / "velodyne/000000.bin")))


def frame(folder, **options):
    (sample,) = samples(folder, **options)
    return sample.data


@pytest.fixture
def folder(tmp_path):
    write_kitti(tmp_path, "000000", POINTS, BOXES, NAMES)
    return tmp_path


def test_real_frames_match_the_reference(shared, tmp_path, cli):
    data = shared / "data/kitti"
    cli("build", "kitti", "--inputs", data, "--out", tmp_path, "--workers", 1, "--set", "margin=0")
    ds, expected = fc.open(tmp_path), json.loads((data / "expected.json").read_text())["frames"]
    assert ds.tags["key"].to_pylist() == list(expected)
    for key, wanted in expected.items():
        sample = ds[key]
        assert sample["points"].shape == (wanted["num_points"], 4)
        assert sample["points"].tobytes() == (data / f"training/velodyne/{key}.bin").read_bytes()
        np.testing.assert_allclose(sample["boxes"], [box["box_lidar"] for box in wanted["boxes"]], atol=2e-5)
        assert [CLASSES[label] for label in sample["labels"]] == [box["type"] for box in wanted["boxes"]]
        assert sample["box_points"].tolist() == [box["points_no_margin"] for box in wanted["boxes"]]


def test_the_real_object_database_has_openpcdets_counts(shared, tmp_path, cli):
    data = shared / "data/kitti"
    cli("build", "kitti", "--inputs", data / "training/velodyne", "--out", tmp_path, "--set", "objects=true")
    ds, frames = fc.open(tmp_path), json.loads((data / "expected.json").read_text())["frames"]
    boxes = {f"{key}/{number}": box for key in frames for number, box in enumerate(frames[key]["boxes"])}
    assert [(row["key"], row["class"], row["points"]) for row in ds.tags.to_pylist()] == [
        (key, box["type"], box["points_margin_1cm"]) for key, box in boxes.items()
    ]
    cars = [box["points_margin_1cm"] for box in boxes.values() if box["type"] == "Car"]
    assert [len(sample["points"]) for sample in ds.filter(**{"class": "Car"})] == cars


def test_a_frame(folder):
    sample = frame(folder)
    np.testing.assert_array_equal(sample["points"], POINTS)
    np.testing.assert_allclose(sample["boxes"], BOXES, atol=1e-5)
    assert sample["labels"].tolist() == [2, 0, 8]
    assert frame(folder, classes=("scooter", "Car"))["labels"].tolist() == [2, 1, 0]
    np.testing.assert_allclose(sample["calib"]["P2"], PROJECTION + 2)
    np.testing.assert_allclose(sample["calib"]["R0_rect"], RECTIFY)


def test_difficulty(tmp_path):
    views = [
        (0.15, 0, 39),
        (0, 0, 38),
        (0.16, 0, 50),
        (0.3, 1, 24),
        (0.5, 2, 24),
        (0, 0, 23),
        (0.51, 0, 50),
        (0, 3, 50),
    ]
    write_kitti(tmp_path, "000000", *random_frame(0, len(views)), ["Car"] * len(views), views)
    assert frame(tmp_path)["difficulty"].tolist() == [0, 1, 1, 1, 2, -1, -1, -1]


@settings(max_examples=25)
@given(seed=st.integers(0, 10_000), count=st.integers(0, 20), margin=st.sampled_from([0, 0.01, 0.5]))
def test_objects_hold_the_points_of_a_plain_test(tmp_path_factory, seed, count, margin):
    folder, (points, boxes) = tmp_path_factory.mktemp("kitti"), random_frame(seed, count)
    points[::97, :3] = np.nan  # some sensors mark a missing return so
    if seed % 2:  # behind the sensor, and farther than a lidar sees
        points[:, :2] -= 280
        boxes[:, :2] -= 280
    write_kitti(folder, "000000", points, boxes, ["car"] * count)
    objects = samples(folder, objects=True, margin=margin)
    assert len(objects) == count
    for sample, box in zip(objects, boxes):
        wanted = points[plain_inside(points.astype(float), box, margin)]
        np.testing.assert_array_equal(sample.data["points"], wanted)
        assert (sample.tags["class"], sample.tags["points"]) == ("Car", len(wanted))


def test_the_crop_keeps_its_minimum_but_not_its_maximum(tmp_path):
    points = [[0, -5, -1, 1], [10, 0, 0, 2], [5, 5, 0, 3], [5, 0, 1, 4], [9.5, 0, 0, 5], [10.2, 0, 0, 6]]
    write_kitti(tmp_path, "000000", points, [[11, 0, 0, 4, 2, 1, 0], [9.9, 0, 0, 1, 1, 1, 0]], ["Car", "Van"])
    limits = (0, -5, -1, 10, 5, 1)
    sample = frame(tmp_path, point_range=limits)
    assert sample["points"][:, 3].tolist() == [1, 5]
    assert (sample["labels"].tolist(), sample["box_points"].tolist()) == ([3], [3])
    assert [sample.key for sample in samples(tmp_path, point_range=limits, objects=True)] == ["000000/1"]


@pytest.mark.parametrize(("max_points", "max_pillars"), [(3, 20), (400, 1000)])
def test_pillars_equal_a_plain_loop(folder, max_points, max_pillars):
    wanted = {}
    for point in POINTS.tolist():
        if 0 <= point[0] < 70 and -40 <= point[1] < 40 and -3 <= point[2] < 1:
            wanted.setdefault((int(point[0] // 4), int((point[1] + 40) // 4)), []).append(point)
    wanted = {cell: points[:max_points] for cell, points in list(wanted.items())[:max_pillars]}
    limits = (0, -40, -3, 70, 40, 1)
    sample = frame(
        folder, pillars=True, point_range=limits, pillar_size=4, max_points=max_points, max_pillars=max_pillars
    )
    assert list(map(tuple, sample["pillar_coords"].tolist())) == list(wanted)
    assert sample["pillar_counts"].tolist() == [len(points) for points in wanted.values()]
    assert sample["pillars"].tolist() == [some + [[0] * 4] * (max_points - len(some)) for some in wanted.values()]


def test_pillars_at_the_edge_of_the_usual_range_and_of_nothing(tmp_path):
    edge = np.nextafter(np.float32([69.12, 39.68]), np.float32(0))
    write_kitti(tmp_path, "000000", [[*edge, 0, 0], [0, -39.6, 0, 0], [-1, 0, 0, 0]])
    assert frame(tmp_path, pillars=True)["pillar_coords"].tolist() == [[431, 495], [0, 0]]
    assert frame(tmp_path, pillars=True, point_range=(1, 1, 1, 2, 2, 2))["pillars"].shape == (0, 32, 4)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A dataset's root with both splits and other tools' files, and its cache."""
    root = tmp_path_factory.mktemp("kitti") / "object"
    write_kitti(root / "testing", "000000", POINTS[:100])
    write_kitti(root / "training", "000000", POINTS, BOXES, NAMES)
    for name in "000001", "000002":
        write_kitti(root / "training", name, POINTS[:200], [])
    (root / "training/label_2/000002.txt").write_text(DONT_CARE)
    for name in "gt_database", "training/velodyne_reduced":
        (root / name).mkdir()
        (root / name / "000000.bin").write_bytes(POINTS[:5].tobytes())
    fc.build("kitti", root.parent / "cache", inputs=root, workers=1)
    return root, fc.open(root.parent / "cache")


def test_both_splits_and_frames_without_boxes(built):
    assert [(row["key"], row["split"], row["labelled"], row["boxes"]) for row in built[1].tags.to_pylist()] == [
        ("testing/000000", "testing", False, 0),
        ("000000", "training", True, 3),
        ("000001", "training", True, 0),
        ("000002", "training", True, 0),
    ]
    assert built[1]["000002"]["boxes"].shape == (0, 7)


def test_inputs_at_any_level(built):
    training = built[0] / "training"
    scans = [str(training / f"velodyne/00000{number}.bin") for number in range(3)]
    assert Kitti().expand(str(training)) == Kitti().expand(str(training / "velodyne")) == scans
    assert Kitti().expand(scans[1]) == scans[1:2]
    assert Kitti().expand(str(training / "velodyne_reduced")) == [str(training / "velodyne_reduced/000000.bin")]
    assert Kitti().expand(str(training / "calib")) == []


def test_batches(built):
    pytest.importorskip("torch")
    from featcache.torch import collate

    batch = collate(built[1].__getitems__([0, 1, 3]), concat="points")
    assert batch["points_offsets"].diff().tolist() == [100, len(POINTS), 200]
    assert batch["boxes"].shape == (3, 3, 7)
    assert batch["boxes_mask"].sum(1).tolist() == [0, 3, 0]
    assert batch["calib"]["P2"].shape == (3, 3, 4)


def test_edited_and_removed_labels_are_noticed(tmp_path):
    data, labels = tmp_path / "training", tmp_path / "training/label_2"
    for name in "abcd":
        write_kitti(data, name, POINTS, BOXES[:1], ["Car"])
    job = Kitti(objects=True)
    fc.build(job, tmp_path / "cache", inputs=data, workers=1)
    for name in "ab":
        (labels / f"{name}.txt").write_text((labels / f"{name}.txt").read_text().replace("Car", "Van"))
    (labels / "c.txt").unlink()
    assert fc.build(job, tmp_path / "cache", inputs=data, workers=1).computed == 2
    rows = fc.open(tmp_path / "cache").tags.to_pylist()
    assert [(row["key"], row["class"]) for row in rows] == [("a/0", "Van"), ("b/0", "Van"), ("d/0", "Car")]


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: ("# geprüft\n" + text).replace("\n", "\r\n").encode("cp1252"),
    "no last newline": lambda text: text.rstrip().encode(),
    "stray spaces": lambda text: ("\n  " + text.replace(" ", " \u00a0").replace("\n", " \n\n")).encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "commas": lambda text: text.replace(" ", ",").encode(),
    "commas and spaces": lambda text: text.replace(" ", ", ").encode(),
    "decimal commas": lambda text: text.replace(".", ",").encode(),
    "semicolons": lambda text: text.replace(".", ",").replace(" ", ";").encode(),
    "quotes": lambda text: text.replace("Car", '"Car"').encode(),
    "minus signs": lambda text: text.replace("-", "\u2212").encode(),
    "lower case": lambda text: text.lower().encode(),
    "header": lambda text: ("type truncated occluded alpha\n" + text).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it(folder, form):
    wanted = frame(folder)
    for path, more in (folder / "label_2/000000.txt", DONT_CARE), (folder / "calib/000000.txt", "Tr_cam_to_road: 1 2"):
        path.write_bytes(SAVED[form](path.read_text() + more))
    np.testing.assert_equal(frame(folder), wanted)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("velodyne", lambda data: data[:-3], "cut off"),
        ("velodyne", lambda data: b"", "cut off"),
        ("velodyne", lambda data: POINTS.astype(float).tobytes(), "does not hold points"),
        ("label_2", lambda data: data[:-30], "line 3 is no object label"),
        ("label_2", lambda data: b"0 1 " + data, "line 1 is no object label"),
        ("label_2", lambda data: data.replace(b"10.5", b"nan"), "line 1: 'nan' is not a finite number"),
        ("label_2", lambda data: DONT_CARE.replace("DontCare", "Car").encode(), "negative size"),
        ("label_2", lambda data: b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        ("calib", lambda data: data[:100], "line 1: P0 has"),
        ("calib", lambda data: data[: data.index(b"R0_rect")], "no line for R0_rect, Tr_velo_to_cam"),
        ("calib", lambda data: data + b"P2:" + b" 1" * 12, "second, different value"),
        ("calib", lambda data: data.replace(b"R0_rect", b"old") + b"R0_rect:" + b" 0" * 9, "no inverse"),
        ("calib", None, "is missing"),
    ],
)
def test_a_bad_file_is_named(folder, file, change, message):
    (path,) = (folder / file).iterdir()
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(fc.Error, match=f"{file}/{path.name}.*{message}"):
        frame(folder)


@pytest.mark.parametrize("columns", [3, 5, 6, 7, 8])
@pytest.mark.parametrize("seed", range(3))
def test_scans_with_other_columns_are_refused(tmp_path, columns, seed):
    write_kitti(tmp_path, "000000", random_frame(seed, columns=columns)[0][:2400])
    with pytest.raises(fc.Error, match=f"000000.bin holds points of {columns} values"):
        frame(tmp_path)


def test_real_scans_are_told_from_wider_ones_at_any_place(shared, tmp_path):
    points = np.fromfile(shared / "data/kitti/training/velodyne/000001.bin", "<f4").reshape(-1, 4)
    for start in range(0, len(points) - 840, 3000):
        some = points[start : start + 840]  # a number of values that every width divides
        write_kitti(tmp_path, "000000", some)
        assert len(frame(tmp_path)["points"]) == 840
        write_kitti(tmp_path, "000000", np.column_stack([some, np.arange(840) % 32]))
        with pytest.raises(fc.Error, match="points of 5 values"):
            frame(tmp_path)


def test_lasers_that_fire_high_and_low_in_turn_are_no_wider_scan(tmp_path):
    azimuth, is_high = np.linspace(-np.pi, np.pi, 6000), np.arange(6000) % 2
    reach = np.where(is_high, 40, 6)
    points = np.column_stack([reach * np.cos(azimuth), reach * np.sin(azimuth), 4.0 * is_high - 1.7, is_high / 2])
    write_kitti(tmp_path, "000000", points)
    assert len(frame(tmp_path)["points"]) == 6000


def test_labels_in_the_lidars_frame_are_refused(folder):
    write_waymo(folder / "other", "000000", POINTS, BOXES, NAMES)
    (folder / "other/label_all/000000.txt").replace(folder / "label_2/000000.txt")
    with pytest.raises(fc.Error, match=r"label_2/000000\.txt seems to locate its boxes in the lidar's frame"):
        frame(folder)


def test_labels_in_a_folder_of_another_name_are_not_passed_over_in_silence(folder, caplog):
    (folder / "label_3").mkdir()
    (folder / "label_3/000000.txt").touch()
    Kitti().expand(str(folder))
    assert not caplog.text
    (folder / "label_2").rename(folder / "label_all")
    Kitti().expand(str(folder))
    assert "label_all is not read" in caplog.text


def test_waymos_files_are_refused(tmp_path):
    write_waymo(tmp_path, "000000", *random_frame(0, columns=6), ["VEHICLE"] * 3)
    with pytest.raises(fc.Error, match="check the recipe"):
        frame(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"point_range": (0, 0, 1, 1)},
        {"point_range": (0, 70, -40, 40, -3, 1)},
        {"pillars": True, "objects": True},
        {"annotations": True, "objects": True},
        {"road_planes": True, "objects": True},
        {"image_sets": ("train.txt",)},
        {"margin": math.nan},
        {"max_points": 0},
        {"classes": ("Car", "car")},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(fc.UsageError, match=next(iter(options))):
        Kitti(**options)
