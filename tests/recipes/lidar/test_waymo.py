import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.recipes.waymo import Waymo
from tests.recipes.lidar.lidar_files import (
    TO_CAMERA,
    plain_inside,
    random_frame,
    write_kitti,
    write_mmdetection,
    write_waymo,
)

NAMES = ["SIGN", "VEHICLE", "PEDESTRIAN", "VEHICLE"]
POINTS, BOXES = random_frame(1, boxes=4, columns=6)
POINTS[:, 5] = 1.55e15  # microseconds
BOXES[3, 2] = 30  # above every point


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waymo")
    write_waymo(folder, "train_000000", POINTS, BOXES, NAMES)
    write_waymo(folder, "val_000000", POINTS[:500], [])
    write_waymo(folder, "test_000000", POINTS[:300])
    return folder


@pytest.fixture(scope="module")
def frames(data, tmp_path_factory, cli):
    out = tmp_path_factory.mktemp("frames")
    options = [
        "--set",
        "pillars=true",
        "--set",
        "point_range=-90,-90,-9,90,90,9",
        "--set",
        "classes=VEHICLE,PEDESTRIAN",
    ]
    cli("build", "waymo", "--inputs", data, "--out", out, "--workers", 1, *options)
    return fc.open(out)


def test_frames(frames):
    assert [(row["key"], row["split"], row["labelled"], row["boxes"]) for row in frames.tags.to_pylist()] == [
        ("test_000000", "test", False, 0),
        ("train_000000", "train", True, 4),
        ("val_000000", "val", True, 0),
    ]
    sample = frames["train_000000"]
    np.testing.assert_array_equal(sample["points"], POINTS)
    np.testing.assert_allclose(sample["boxes"], BOXES, atol=1e-5)
    assert sample["labels"].tolist() == [2, 0, 1, 0]
    assert sample["pillars"].shape[1:] == (20, 6)
    np.testing.assert_array_equal(sample["calib"]["Tr_velo_to_cam_3"], TO_CAMERA + 3)


def test_batches(frames):
    pytest.importorskip("torch")
    from featcache.torch import collate

    batch = collate(frames.__getitems__([1, 0]), keep="points")
    assert [tuple(points.shape) for points in batch["points"]] == [POINTS.shape, (300, 6)]
    assert batch["labels_mask"].tolist() == [[True] * 4, [False] * 4]


def test_the_object_database_is_a_filter_and_a_read(data, tmp_path):
    fc.build(Waymo(objects=True), tmp_path, inputs=data / "velodyne/train_*.bin", workers=1)
    ds, inside = fc.open(tmp_path), [POINTS[plain_inside(POINTS.astype(float), box, 0)] for box in BOXES]
    assert ds.tags["points"].to_pylist() == list(map(len, inside))
    assert ds[3]["points"].shape == (0, 6)
    (vehicle,) = ds.filter((pc.field("class") == "VEHICLE") & (pc.field("points") > 5))
    np.testing.assert_array_equal(vehicle["points"], inside[1])
    np.testing.assert_allclose(vehicle["box"], BOXES[1], atol=1e-5)


def test_a_label_gives_the_centre_and_the_box_has_no_margin(tmp_path):
    xyz = [[10, 6.995, 1], [10, 7.005, 1], [10.995, 5, 1], [11.005, 5, 1], [10, 5, 1.75], [10, 5, 0.245]]
    write_waymo(tmp_path, "000000", np.column_stack([xyz, np.arange(6), np.zeros((6, 2))]), [])
    # Height, width, length, the centre, and a rotation_y that makes the heading -90 degrees. Then camera and track.
    (tmp_path / "label_all/000000.txt").write_text("VEHICLE 0 0 -10 0 0 0 0 1.5 2.0 4.0 10.0 5.0 1.0 0.0 0 Zx-3_k\n")
    (sample,) = Waymo(objects=True).samples(str(tmp_path / "velodyne/000000.bin"))
    np.testing.assert_allclose(sample.data["box"], [10, 5, 1, 4, 2, 1.5, -np.pi / 2])
    assert sample.data["points"][:, 3].tolist() == [0, 2, 4]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10_000),
    count=st.integers(1, 20),
    write=st.sampled_from([write_waymo, write_mmdetection]),
    name=st.sampled_from(["Car", "Pedestrian", "VEHICLE", "truck"]),
    frame=st.sampled_from(["0000000", "train_000000"]),
)
def test_labels_are_read_in_their_own_frame_whatever_the_names(tmp_path_factory, seed, count, write, name, frame):
    folder, (points, boxes) = tmp_path_factory.mktemp("waymo"), random_frame(seed, count, columns=6)
    write(folder, frame, points, boxes, [name] * count)
    (sample,) = Waymo().samples(str(folder / f"velodyne/{frame}.bin"))
    np.testing.assert_allclose(sample.data["boxes"], boxes, atol=1e-5)


def test_mmdetections_cars_are_vehicles_and_need_no_points(tmp_path):
    write_mmdetection(tmp_path, "0000000", POINTS[:1] * 0, BOXES, ["Sign", "Car", "Pedestrian", "Cyclist"])
    scan = str(tmp_path / "velodyne/0000000.bin")
    (sample,) = Waymo().samples(scan)
    np.testing.assert_allclose(sample.data["boxes"], BOXES, atol=1e-5)
    assert sample.data["labels"].tolist() == [3, 0, 1, 2]
    assert [one.tags["class"] for one in Waymo(objects=True, classes=("Car",)).samples(scan)][:2] == ["Sign", "Car"]


def test_empty_boxes_of_renamed_classes_are_told_by_their_height(tmp_path):
    for write in write_mmdetection, write_waymo:
        write(tmp_path, "0000000", POINTS[:1] * 0, BOXES[:3], ["VEHICLE"] * 3)
        (sample,) = Waymo().samples(str(tmp_path / "velodyne/0000000.bin"))
        np.testing.assert_allclose(sample.data["boxes"], BOXES[:3], atol=1e-5)


def test_points_of_three_values_are_not_read_in_pairs(tmp_path):
    write_waymo(tmp_path, "0000000", POINTS[:, :3])
    with pytest.raises(fc.Error, match="holds points of 3 values"):
        list(Waymo().samples(str(tmp_path / "velodyne/0000000.bin")))


def test_mmdetections_newer_layout_is_named(tmp_path):
    write_waymo(tmp_path, "0000000", POINTS)
    (tmp_path / "calib/0000000.txt").unlink()
    with pytest.raises(fc.Error, match=r"calib/0000000.txt is missing.*mmdetection3d 1\.4"):
        list(Waymo().samples(str(tmp_path / "velodyne/0000000.bin")))


def test_kittis_files_are_refused(tmp_path):
    write_kitti(tmp_path, "000000", POINTS[:600, :4])
    with pytest.raises(fc.Error, match=r"no line for Tr_velo_to_cam_0.*check the recipe"):
        list(Waymo().samples(str(tmp_path / "velodyne/000000.bin")))


def test_a_cut_off_scan_fails_alone_and_by_name(tmp_path, cli):
    for name in "train_000000", "train_000001":
        write_waymo(tmp_path / "data", name, POINTS)
    (tmp_path / "data/velodyne/train_000001.bin").write_bytes(POINTS.tobytes()[:-8])
    result = cli("build", "waymo", "--inputs", tmp_path / "data", "--out", tmp_path / "cache", "--workers", 1, status=1)
    assert "train_000001.bin is cut off" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert fc.index(tmp_path / "cache", max_failures=1).samples == 1
