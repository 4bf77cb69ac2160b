"""Which files a recipe finds below a folder."""

from featcache.recipes.files import Files
from featcache.recipes.kitti import Kitti


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_linked_folder_counts_once_and_no_link_leads_up(tmp_path):
    touch(tmp_path, "data/a.npy", "disk/b.npy", "unrelated/c.npy")
    for name, target in {"train": "disk", "train-copy": "disk", "up": ".", "self": "data"}.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert Files().expand(f"{tmp_path}/data") == [f"{tmp_path}/data/a.npy", f"{tmp_path}/data/train/b.npy"]


def test_hidden_folders_and_litter_are_left_out(tmp_path):
    touch(tmp_path, "velodyne/0.bin", "velodyne/._0.bin", ".trash/velodyne/1.bin", "__MACOSX/velodyne/._0.bin")
    assert Kitti().expand(str(tmp_path)) == [f"{tmp_path}/velodyne/0.bin"]
