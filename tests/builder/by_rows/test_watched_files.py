"""Datasets that keep their files' names in less plain ways: the files are watched, or the caller is told."""

import os
import shutil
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


@pytest.mark.parametrize("workers", [0, 1])
def test_every_run_warns_of_files_that_no_attribute_shows(workers):
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"reads files such as .*images/im\d+.bin, but none of its attributes"):
            assert fc.cache(Joins(IDS, root="."), "cache", workers=workers)[41] == "old"
    assert len(fc.cache(Joins(IDS, root=".", files=FILES), "cache", workers=workers, keep=True)) == 100


def test_one_replaced_image_of_a_hugging_face_dataset_is_computed_again():
    datasets, image = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
    files = [f"images/{name}.png" for name in IDS]
    for file in files:
        image.new("L", (2, 2)).save(file)
    table = datasets.Dataset.from_dict({"id": IDS, "image": files}).cast_column("image", datasets.Image())
    fc.cache(table, "cache", workers=0)
    image.new("L", (2, 2), 7).save(files[41])
    assert fc.cache(table, "cache", workers=0, rebuild=True)[41]["image"].getpixel((0, 0)) == 7


def test_files_that_change_only_in_the_middle_are_noticed():
    for middle in "ab":
        for file in FILES[:5]:
            Path(file).write_text("0" * 120_000 + middle * 60_000 + "0" * 120_000)
        assert fc.cache(Lines(FILES[:5]), "cache", workers=0, rebuild=True)[2][150_000] == middle


def test_a_list_file_without_a_last_line_ending_may_grow():
    lines = [f"{file} 1\n" for file in FILES]
    fc.cache(Lines([*lines[:49], lines[49].rstrip()]), "cache", workers=0)
    assert len(fc.cache(Lines(lines), "cache", workers=0)) == 100


class Labelled(Lines):
    def __getitem__(self, index):
        return super().__getitem__(index), Path("meta", "labels" + ".json").read_text()


def test_a_file_that_all_items_read_is_watched_or_warned_of():
    Path("meta").mkdir()
    Path("meta/labels.json").write_text("1")
    with pytest.warns(UserWarning, match=r"such as meta/labels.json"):
        fc.cache(Labelled(FILES), "unnamed", workers=0)
    fc.cache(Labelled(FILES, labels_path="meta/labels.json"), "named", workers=0)
    Path("meta/labels.json").write_text("2")
    with pytest.raises(fc.BuildError, match="is stale"):
        fc.cache(Labelled(FILES, labels_path="meta/labels.json"), "named", workers=0)


class Wraps(Reads):
    def __getitem__(self, index):
        return self.rows[index].upper()


def test_a_dataset_that_reads_another_cache_gets_no_warning():
    assert fc.cache(Wraps(fc.cache(Lines(FILES), "first", workers=0)), "second", workers=0)[41] == "OLD"


class Pairs(Reads):
    def __getitem__(self, index):
        row = self.rows.iloc[index].to_dict() if hasattr(self.rows, "iloc") else self.rows[index]
        file = row["file"] if isinstance(row, dict) else row[0] if isinstance(row, tuple) else row
        return Path(file).read_text()


FORMS = {
    "texts": list,
    "paths": lambda files: list(map(Path, files)),
    "pairs": lambda files: [(file, 1) for file in files],
    "dicts": lambda files: [{"label": 1, "file": file} for file in files],
    "a table": lambda files: pytest.importorskip("pandas").DataFrame({"file": files, "label": 1}),
}


@pytest.mark.parametrize("copies", [1, 3])  # long lists are read in blocks
@pytest.mark.parametrize("form", FORMS)
def test_only_another_folder_is_a_reason_for_doubt(form, copies, capsys):
    def warns(folder):
        files = [f"{folder}/{name}.bin" for name in IDS] * copies
        assert fc.cache(Pairs(FORMS[form](files)), "cache", workers=0)[41] == "old"
        return "may be stale" in capsys.readouterr().err

    shutil.copytree("images", "copy")
    Path("link").symlink_to("images")
    assert not any(map(warns, ["images", "./images", os.path.abspath("images"), "link"]))
    assert warns("copy")


def test_a_list_whose_files_are_gone_has_not_changed(capsys):
    fc.cache(Lines(FILES), "cache", workers=0)
    shutil.rmtree("images")
    assert fc.cache(Lines(FILES), "cache", workers=0)[41] == "old"
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "make", [lambda: Lines(FILES), lambda: Lines([f"{file} 1\n" for file in FILES]), hugging_faces]
)
def test_a_replaced_file_is_named_and_refused(make):
    fc.cache(make(), "cache", workers=0)
    Path(FILES[41]).write_text("new")
    with pytest.raises(fc.BuildError, match=r"is stale: the file \S*images/im041.bin changed since"):
        fc.cache(make(), "cache", workers=0)
    assert fc.cache(make(), "cache", workers=0, keep=True)[41] == "old"
    assert fc.cache(make(), "cache", workers=0)[41] == "old"
    assert fc.cache(make(), "cache", workers=0, rebuild=True)[41] == "new"


def test_a_file_that_is_known_only_by_its_folder_is_named_in_a_warning(capsys):
    dataset = Joins(IDS, root=".", folder="images")
    fc.cache(dataset, "cache", workers=0)
    Path(FILES[41]).write_text("new")
    fc.cache(dataset, "cache", workers=0)
    assert "before a change (the file images/im041.bin changed)" in capsys.readouterr().err
    assert fc.cache(dataset, "cache", workers=0, rebuild=True)[41] == "new"


def test_a_new_folder_of_files_with_the_same_names_is_no_change_to_the_old():
    shutil.copytree("images", "more")
    Path("more/im041.bin").write_text("new")
    fc.cache(Lines(FILES), "cache", workers=0)
    assert fc.cache(Lines([*FILES, *(f"more/{name}.bin" for name in IDS)]), "cache", workers=0)[141] == "new"


def test_a_longer_list_is_not_said_to_have_changed_files(capsys):
    fc.cache(Lines(FILES[:50]), "cache", workers=0)
    fc.cache(Lines(FILES), "cache", workers=0)
    assert "before a change (dataset.rows changed)" in capsys.readouterr().err


@pytest.mark.parametrize("lost", [1, 100])
def test_a_rebuild_without_the_files_leaves_the_items_within_reach(lost):
    fc.cache(Lines(FILES), "cache", workers=0, version=1)
    for file in FILES:
        Path(file).write_text("new")
    for file in FILES[:lost]:
        os.remove(file)
    for flags in ({"rebuild": True}, {}):
        with pytest.raises(fc.BuildError, match=r"still holds all items from before the rebuild.*keep=True"):
            fc.cache(Lines(FILES), "cache", workers=0, version=2, **flags)
    assert list(fc.cache(Lines(FILES), "cache", workers=0, version=2, keep=True)) == ["old"] * 100
    with pytest.raises(fc.BuildError, match=r"is empty: .* fc.open reads"):
        fc.cache(Lines([]), "cache", workers=0, rebuild=True)
    with pytest.raises(fc.BuildError, match="FileNotFoundError"):
        fc.cache(Lines(FILES), "another", workers=0, keep=True)


def test_a_moved_folder_is_probed_once(capsys):
    fc.cache(Joins(IDS, root=".", folder="images"), "cache", workers=0)
    for probes in (1, 0, 0):
        capsys.readouterr()
        fc.cache(Joins(IDS, root=os.getcwd(), folder="images"), "cache", workers=0)
        assert capsys.readouterr().err.count("Probing") == probes
