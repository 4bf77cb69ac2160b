"""What OpenPCDet needs beyond points and boxes: the camera's view, annotations, road planes and image sets."""

import struct

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.kitti import Kitti
from tests.recipes.lidar.lidar_files import DONT_CARE, PROJECTION, RECTIFY, TO_CAMERA, random_frame, write_kitti

POINTS, BOXES = random_frame(0)


def frame(folder, **options):
    (sample,) = Kitti(**options).samples(str(folder / "velodyne/000000.bin"))
    return sample.data


def put(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)


def png(width, height):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sIIBBBBB", 13, b"IHDR", width, height, 8, 2, 0, 0, 0)


@pytest.fixture
def folder(tmp_path):
    write_kitti(tmp_path / "training", "000000", POINTS, BOXES, ["Cyclist", "Car", "Van"], [(0.25, 2, 30)] * 3)
    return tmp_path / "training"


def test_a_real_frames_view(shared):
    sample = frame(shared / "data/kitti/training", camera_view=True)
    image = pytest.importorskip("PIL.Image").open(shared / "data/kitti/training/image_2/000000.png")
    with image:
        assert sample["image_shape"].tolist() == [image.height, image.width]
    assert len(sample["points"]) == pytest.approx(20_200, rel=0.01)


def test_the_view_equals_a_plain_loop(folder):
    put(folder / "image_2/000000.png", png(900, 300))
    wanted = []
    for point in POINTS.tolist():
        in_camera = RECTIFY @ TO_CAMERA @ [*point[:3], 1]
        column, row, _ = (PROJECTION + 2) @ [*in_camera, 1] / in_camera[2]
        if in_camera[2] > 0 and 0 <= column < 900 and 0 <= row < 300:
            wanted.append(point)
    sample = frame(folder, camera_view=True)
    assert 100 < len(wanted) < len(POINTS) / 2
    assert sample["points"].tolist() == wanted
    assert sample["image_shape"].tolist() == [300, 900]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "is missing"),
        (png(9, 9)[:20], "cut off"),
        (b"x" * 99, "no PNG"),
        (png(621, 188), "621 pixels wide"),
        (png(2484, 750), "2484 pixels wide"),
    ],
)
def test_a_bad_image_is_named(folder, data, message):
    if data:
        put(folder / "image_2/000000.png", data)
    with pytest.raises(fc.Error, match=rf"000000\.png.*{message}"):
        frame(folder, camera_view=True)


def test_annotations_keep_every_line_through_a_crop(folder):
    labels = folder / "label_2/000000.txt"
    labels.write_text(DONT_CARE + labels.read_text())
    x, y = BOXES[1, :2]
    sample = frame(folder, annotations=True, point_range=(x - 0.1, y - 0.1, -9, x + 0.1, y + 0.1, 9))
    annos = sample["annos"]
    assert annos["name"] == ["DontCare", "Cyclist", "Car", "Van"]
    assert annos["index"].tolist() == [-1, -1, 0, -1]
    assert annos["bbox"][:2].tolist() == [[500, 170, 590, 190], [10.5, 100, 90.5, 130]]
    assert [annos[name][1] for name in ("truncated", "occluded", "alpha")] == [0.25, 2, -1.5]
    np.testing.assert_allclose(annos["dimensions"][1:], BOXES[:, [3, 5, 4]])
    np.testing.assert_allclose(annos["rotation_y"][1:], -BOXES[:, 6] - np.pi / 2)
    np.testing.assert_allclose(annos["location"][2], RECTIFY @ TO_CAMERA @ [x, y, BOXES[1, 2] - BOXES[1, 5] / 2, 1])


def test_a_road_plane_has_a_unit_normal_that_points_up(folder):
    assert not frame(folder, road_planes=True)["has_road_plane"]
    put(folder / "planes/000000.txt", b"# Plane\nWidth 4\nHeight 1\n0 4e0 3 -8\n")
    sample = frame(folder, road_planes=True)
    assert (sample["road_plane"].tolist(), sample["has_road_plane"]) == ([0, -0.8, -0.6, 1.6], True)
    put(folder / "planes/000000.txt", b"# Plane\nWidth 4\nHeight 1\n0 4")
    with pytest.raises(fc.Error, match=r"planes/000000\.txt is no road plane"):
        frame(folder, road_planes=True)


def test_a_new_plane_or_image_is_noticed_and_frames_without_labels_batch(folder, tmp_path):
    write_kitti(folder, "000001", POINTS)
    for name in "000000", "000001":
        put(folder / f"image_2/{name}.png", png(900, 300))
    job = Kitti(camera_view=True, annotations=True, road_planes=True)
    fc.build(job, tmp_path / "cache", inputs=folder, workers=0)
    put(folder / "planes/000000.txt", b"0 -1 0 1.5")
    put(folder / "image_2/000001.png", png(1000, 200) + b"more")
    assert fc.build(job, tmp_path / "cache", inputs=folder, workers=0).computed == 2
    pytest.importorskip("torch")
    from featcache.torch import collate

    batch = collate(fc.open(tmp_path / "cache").__getitems__([0, 1]))
    assert batch["has_road_plane"].tolist() == [True, False]
    assert batch["image_shape"].tolist() == [[300, 900], [200, 1000]]
    assert batch["annos"]["bbox_mask"].sum(1).tolist() == [3, 0]


@pytest.fixture
def root(tmp_path):
    for split, count in ("training", 4), ("testing", 1):
        for number in range(count):
            write_kitti(tmp_path / "kitti" / split, f"{number:06}", POINTS[:50])
    lists = {"train": b"000002\r\n000000", "val": b"000001\n", "test": b"000000\n", "trainval": b"000000\n000001\n"}
    for name, text in lists.items():
        put(tmp_path / f"kitti/ImageSets/{name}.txt", text)
    return tmp_path / "kitti"


def test_image_sets_are_lists_of_inputs(root, tmp_path, cli):
    train, test = root / "ImageSets/train.txt", root / "ImageSets/test.txt"
    cli("build", "kitti", "--inputs", f"@{train}", test, "--out", tmp_path / "cache", "--workers", 0)
    assert fc.open(tmp_path / "cache").tags["key"].to_pylist() == ["000002", "000000", "testing/000000"]
    assert fc.build("kitti", tmp_path / "cache", inputs=[train, test], workers=0).computed == 0
    train.write_text("000009")
    with pytest.raises(fc.UsageError, match=r"000009\.bin in .*train\.txt, but it does not exist"):
        fc.build("kitti", tmp_path / "other", inputs=train, workers=0)


def test_a_list_of_paths_among_the_image_sets_is_an_ordinary_list(root, tmp_path):
    (root / "ImageSets/mine.txt").write_text("../testing/velodyne/000000.bin\n")
    fc.build("kitti", tmp_path / "cache", inputs=f"@{root}/ImageSets/mine.txt", workers=0)
    assert fc.open(tmp_path / "cache").key(0) == "testing/000000"


def test_image_sets_are_a_tag_that_follows_the_lists(root, tmp_path):
    def tags():
        fc.build("kitti", tmp_path / "cache", inputs=root, settings={"image_sets": "train,val,test"}, workers=0)
        return fc.open(tmp_path / "cache").tags["image_set"].to_pylist()

    assert tags() == ["test", "train", "val", "train", ""]
    (root / "ImageSets/val.txt").write_text("000001\n000003\n")
    assert tags() == ["test", "train", "val", "train", "val"]
    with pytest.raises(fc.Error, match="image sets train and trainval"):
        frame(root / "training", image_sets=("train", "trainval"))
    with pytest.raises(fc.Error, match=r"ImageSets/dev\.txt is missing"):
        frame(root / "training", image_sets=("dev",))


@pytest.mark.parametrize("line", ["1", "000001.bin", "training/image_2/000001.png"])
def test_an_image_set_may_spell_a_frame_otherwise(root, line):
    (root / "ImageSets/val.txt").write_text(line)
    job = Kitti(image_sets=("val",))
    samples = [next(job.samples(f"{root}/training/velodyne/00000{number}.bin")) for number in (0, 1)]
    assert [sample.tags["image_set"] for sample in samples] == ["", "val"]


def test_test_frames_in_a_folder_of_another_name_are_not_tagged_train(root):
    (root / "testing").rename(root / "test")
    (sample,) = Kitti(image_sets=("train", "test")).samples(f"{root}/test/velodyne/000000.bin")
    assert sample.tags["image_set"] == "test"


def test_training_frames_without_labels_or_planes_get_one_warning(root, capsys):
    frame(root / "testing", road_planes=True)
    assert not capsys.readouterr().err
    for _ in range(2):
        frame(root / "training", road_planes=True)
    said = capsys.readouterr().err
    assert said.count("label_2 lacks the labels") == said.count("planes lacks the road planes") == 1


def test_a_class_that_is_left_out_by_a_slip_gets_a_warning(folder, capsys):
    frame(folder, classes=("Car", "Pedestrian"))
    assert not capsys.readouterr().err
    frame(folder, classes=("Cars", "Pedestrian"))
    assert "class Car get the label 2" in capsys.readouterr().err
    write_kitti(folder, "000000", POINTS, BOXES, ["Car", "Car", "Rickshaw"])
    frame(folder)
    assert "class Rickshaw get the label 8" in capsys.readouterr().err


def test_settings_that_would_not_do_what_they_say(caplog):
    Kitti(pillars=True, pillar_size=0.2)
    assert not caplog.text
    Kitti(pillar_size=0.2)
    assert "pillar_size has no effect" in caplog.text
    with pytest.raises(fc.UsageError, match="classes is a list"):
        Kitti(classes="Car")
