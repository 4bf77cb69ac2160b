"""Caches that the first release made: those of data that it misread need mending, and the others go on."""

import shutil

import numpy as np
import pytest

import featcache as fc
from tests.recipes.common import lookalikes
from tests.recipes.lidar.lidar_files import write_mmdetection


@pytest.fixture
def build(tmp_path):
    def released(recipe, is_other):
        lookalikes.write(recipe, tmp_path / "data", is_other)
        shutil.copytree(lookalikes.STORED / lookalikes.cache_name(recipe, is_other), tmp_path / "cache")
        return lambda **flags: fc.build(recipe, tmp_path / "cache", inputs=tmp_path / "data", workers=1, **flags)

    return released


@pytest.mark.parametrize("recipe", lookalikes.WRITERS)
def test_a_cache_that_no_fault_touched_goes_on(build, recipe, tmp_path, cli):
    again = build(recipe, False)
    cli("check", recipe, "--inputs", tmp_path / "data", "--out", tmp_path / "cache")
    assert again().computed == again(rebuild=True).computed == 0


def test_misplaced_boxes_are_refused_until_a_rebuild_mends_them(build, tmp_path):
    again = build("waymo", True)
    assert np.abs(fc.open(tmp_path / "cache")[0]["boxes"] - lookalikes.BOXES).max() > 5
    for flags in {}, {"keep": True}:
        with pytest.raises(fc.BuildError, match=r"needs rebuilding.*camera's frame.*--rebuild"):
            again(**flags)
    assert again(rebuild=True).computed == 1
    np.testing.assert_allclose(fc.open(tmp_path / "cache")[0]["boxes"], lookalikes.BOXES, atol=1e-5)
    assert again().computed == again(rebuild=True).computed == 0


def test_the_other_layout_may_be_added_to_a_right_cache(build, tmp_path):
    again = build("waymo", False)
    write_mmdetection(tmp_path / "data", "0000000", lookalikes.POINTS, lookalikes.BOXES, ["Car"] * 2)
    assert (again().computed, again().computed) == (1, 0)


@pytest.mark.parametrize(
    ("recipe", "wrong"), [("kitti", "scans that have 5"), ("av2", "up to timestep 10"), ("files", "only a part")]
)
def test_misread_data_is_refused_and_fails_when_rebuilt(build, recipe, wrong):
    again = build(recipe, True)
    with pytest.raises(fc.BuildError, match=f"needs rebuilding.*{wrong}.*--rebuild"):
        again()
    for flags in {"rebuild": True}, {}:
        with pytest.raises(fc.BuildError, match="1 failure"):
            again(**flags)
