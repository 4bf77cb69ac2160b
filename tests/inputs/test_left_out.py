"""Files that a build passes over are counted in its output."""

import numpy as np

import featcache as fc
from featcache.inputs.find import find_inputs
from featcache.recipes.files import Files
from featcache.recipes.kitti import Kitti


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            np.save(file, 1)


def said(capsys, job, *words):
    find_inputs(job, [str(word) for word in words], None, None, out="cache", typed=True)
    return [line.removeprefix("Left out ") for line in capsys.readouterr().err.splitlines()]


def test_the_command_and_the_function_count_each_kind_over_all_folders(tmp_path, cli, capsys):
    make(tmp_path, "a/x.npy", "a/y.h5", "b/x.npy", "b/z.H5", "b/README")
    folders = [tmp_path / "a", tmp_path / "b"]
    assert fc.build("files", tmp_path / "cache", inputs=folders, workers=1).samples == 2
    for output in (
        capsys.readouterr().err,
        cli("build", "files", "--inputs", *folders, "--out", tmp_path / "cache").stderr,
    ):
        assert f"Left out 2 .h5 files that the recipe does not read, such as {tmp_path}/a/y.h5\n" in output
        assert f"Left out 1 other file that the recipe does not read: {tmp_path}/b/README\n" in output


def test_hidden_files_and_folders(tmp_path, capsys):
    make(tmp_path, "x.npy", ".y.npy", ".old/z.npy")
    for job in fc.Job(), Files():
        assert sorted(said(capsys, job, tmp_path)) == [
            f"1 hidden file: {tmp_path}/.y.npy",
            f"1 hidden folder: {tmp_path}/.old/",
        ]


def test_scans_that_are_left_out_are_counted_but_not_their_labels(tmp_path, capsys):
    make(tmp_path, "k/velodyne/0.bin", "k/velodyne/1.pcd", "k/label_2/0.txt", "k/gt_database/0.bin", "notes.txt")
    assert sorted(said(capsys, Kitti(), tmp_path / "k", tmp_path / "notes.txt")) == [
        f"1 .bin file that the recipe does not read: {tmp_path}/k/gt_database/0.bin",
        f"1 .pcd file that the recipe does not read: {tmp_path}/k/velodyne/1.pcd",
        f"1 path in which the job found no input: {tmp_path}/notes.txt",
    ]


def test_very_many_kinds_are_summed(tmp_path, capsys):
    make(tmp_path, "x.npy", *(f"x.kind{number}" for number in range(25)))
    lines = said(capsys, Files(), tmp_path)
    assert len(lines) == 21 and lines[-1].startswith("5 more of other kinds")
