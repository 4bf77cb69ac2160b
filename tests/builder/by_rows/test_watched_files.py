"""Datasets that keep their files' names in less plain ways: the files are watched, or the caller is told."""

import os
from pathlib import Path

import pytest

import featcache as fc

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = [f"im{number:03}" for number in range(100)]
FILES = [f"images/{name}.bin" for name in IDS]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for file in FILES:
        Path(file).write_text("old")


class Reads:
    def __init__(self, rows, **attributes):
        self.rows = rows
        vars(self).update(attributes)

    def __len__(self):
        return len(self.rows)


class Lines(Reads):
    def __getitem__(self, index):
        return Path(self.rows[index].split()[0]).read_text()


class Table(Reads):
    def __getitem__(self, index):
        return Path(self.rows[index]["file"]).read_text()


class Joins(Reads):
    def __getitem__(self, index):
        return Path(os.path.join(self.root, "images", self.rows[index] + ".bin")).read_text()


def hugging_faces():
    return Table(pytest.importorskip("datasets").Dataset.from_dict({"file": FILES, "text": ["a b"] * 100}))


@pytest.mark.parametrize(
    "make",
    [lambda: Lines([f"{file} 1\n" for file in FILES]), hugging_faces, lambda: Joins(IDS, root=".", folder="images")],
)
def test_one_replaced_file_is_computed_again(make):
    fc.cache(make(), "cache", workers=0)
    Path(FILES[41]).write_text("new")
    assert fc.cache(make(), "cache", workers=0, rebuild=True)[41] == "new"


@pytest.mark.parametrize("workers", [0, 1])
def test_every_run_warns_of_files_that_no_attribute_shows(workers):
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"reads files such as .*images/im\d+.bin, but none of its attributes"):
            assert fc.cache(Joins(IDS, root="."), "cache", workers=workers)[41] == "old"
    assert len(fc.cache(Joins(IDS, root=".", files=FILES), "cache", workers=workers, keep=True)) == 100
