"""jobs/train_kitti.py pastes objects, and learns from them."""

import re
from pathlib import Path

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.kitti import Kitti
from tests.recipes.lidar.lidar_files import plain_inside, random_frame, write_kitti

pytest.importorskip("torch")

from jobs import train_kitti


def printed(capsys, pattern):
    return [float(number) for number in re.findall(pattern, capsys.readouterr().out)]


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Three frames with two objects each, all far apart, and one frame with none."""
    folder = tmp_path_factory.mktemp("kitti")
    for number in range(3):
        points, boxes = random_frame(number, boxes=2)
        for place, box in enumerate(boxes):
            shift = [10 + 20 * number - box[0], 20 * place - box[1]]
            points[plain_inside(points, box, 0), :2] += shift
            box[:2] += shift
        write_kitti(folder / "data", f"{number:06}", points, boxes, ["Car", "Cyclist"])
    write_kitti(folder / "data", "000003", random_frame(3, boxes=0, background=50_000)[0], [])
    for objects in False, True:
        fc.build(Kitti(objects=objects, margin=0), folder / str(objects), inputs=folder / "data", workers=0)
    return str(folder / "False"), str(folder / "True")


def test_the_detector_learns_from_pasted_objects(caches, capsys):
    train_kitti.main([*caches, "--steps", "6"])
    losses = printed(capsys, r"loss (\S+) on 24 objects")  # each of four frames has all six
    assert len(losses) == 6
    assert losses[-1] < 0.9 * losses[0]


def test_objects_of_other_frames_are_not_pasted(caches, tmp_path, capsys):
    fc.build(Kitti(), tmp_path, inputs=Path(caches[0]).parent / "data/velodyne/000000.bin", workers=0)
    train_kitti.main([str(tmp_path), caches[1], "--steps", "1"])
    assert "on 2 objects" in capsys.readouterr().out


def test_a_pasted_box_holds_its_own_points_and_no_others(caches):
    frames, objects = map(fc.open, caches)
    cars = objects.filter(**{"class": "Car"})
    pasted = train_kitti.paste(frames["000003"], [cars])
    assert pasted["labels"].tolist() == [0, 0, 0]
    for car in cars:
        assert plain_inside(frames["000003"]["points"], car["box"], 0).any()
        np.testing.assert_array_equal(pasted["points"][plain_inside(pasted["points"], car["box"], 0)], car["points"])
