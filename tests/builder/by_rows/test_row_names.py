"""The names of a cached dataset's rows, against a table of labels, a join, and the dataset as it is later."""

from pathlib import Path

import pytest

import featcache as fc
from tests.builder.by_rows.test_other_rows import FILES, LABELS, NAMES, SHUFFLE, Holds, cached, data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def named(items, names, **columns):
    return items.with_tags({"key": range(len(items)), "file": names, **columns}, same_rows=True)


def frame(**columns):
    return pytest.importorskip("pandas").DataFrame(columns)


@pytest.mark.parametrize("spell", [str, lambda file: Path(file).name, lambda file: Path(file).stem])
@pytest.mark.parametrize("hold", [list, lambda files: list(zip(map(Path, files), LABELS)), lambda f: frame(file=f)])
def test_names_in_another_order_than_the_datasets_are_refused(hold, spell):
    files = [f"data/img{name}" for name in NAMES]
    cached("items", Holds(samples=hold(files)))
    items, names = fc.open("items"), list(map(spell, files))
    assert named(items, names).filter(file=names[7])[0] == {"x": 7}
    with pytest.raises(fc.UsageError, match=f"{names[51]!r} has the number 50. But that was the name of row 51"):
        named(items, [*names[:50], *names[51:53], names[50], *names[53:]])
    with pytest.raises(fc.UsageError, match="labels would go to the wrong samples"):
        named(items, sorted(names))


def test_names_are_checked_in_a_long_dataset_and_in_a_stage_that_follows_it():
    files = [f"clips/{number}.wav" for number in range(3000)]
    cached("items", Holds(length=3000, files=files))
    fc.build(lambda item: {"y": item["x"]}, "second", inputs=fc.rows(fc.open("items")), workers=0)
    for items in fc.open("items"), fc.open("second"):
        assert named(items, files).filter(file=files[2999]).key(0) == "2999"
        with pytest.raises(fc.UsageError, match="wrong samples"):
            named(items, [*files[:1000], *files[1001:1015], files[1000], *files[1015:]])


@pytest.mark.parametrize("size", [200, 160])
def test_the_names_of_a_split_are_those_of_its_indices(size):
    inner = data.Subset(Holds(files=FILES), SHUFFLE)
    items = cached("split", Holds(length=size, wrapped=data.Subset(inner, range(size)[::-1])))
    assert len(named(items, [FILES[row] for row in SHUFFLE[:size]][::-1])) == size
    with pytest.raises(fc.UsageError, match="wrong samples"):
        named(items, FILES[:size])


def test_columns_that_only_resemble_the_datasets_names_pass():
    items, others = cached("items", Holds(files=FILES)), [FILES[row] for row in SHUFFLE]
    assert len(named(items, FILES, nearest=others)) == 200
    assert len(named(items, list(map(str, SHUFFLE)))) == 200
    assert len(named(items, [NAMES[label] for label in LABELS])) == 200
    assert len(named(cached("shuffled", Holds(files=FILES, order=SHUFFLE)), others)) == 200


def in_classes(*classes, root="/photos"):
    return [f"{root}/{name}/{number:04}.jpg" for name in classes for number in range(100)]


def test_classes_that_number_their_files_alike_are_told_apart():
    items = cached("items", Holds(files=in_classes("cat", "dog")))
    assert len(named(items, in_classes("cat", "dog", root="elsewhere"))) == 200
    with pytest.raises(fc.UsageError, match=r"'/photos/dog/0000.jpg' has the number 0.* row 100 in"):
        named(items, in_classes("dog", "cat"))
    assert len(fc.join([items, cached("same", Holds("y", files=in_classes("cat", "dog")))])) == 200
    with pytest.raises(fc.UsageError, match="same_rows=True"):
        fc.join([items, cached("swapped", Holds("y", files=in_classes("dog", "cat")))])


def test_a_file_that_moves_to_the_next_class_and_keeps_its_row_is_noticed():
    files = [f"/photos/{'cat' if number < 100 else 'dog'}/img{number:04}.jpg" for number in range(200)]
    cached("items", Holds(files=files))
    files[99] = files[99].replace("cat", "dog")
    with pytest.raises(fc.BuildError, match=r"dataset.files changed"):
        cached("items", Holds(files=files))


def test_the_names_of_another_split_of_the_same_size_warn():
    items = cached("items", Holds(files=[f"val{name}" for name in NAMES]))
    with pytest.warns(UserWarning, match=r"names other files .* row 0 was not 'test0.png'"):
        named(items, [f"test{name}" for name in NAMES])
    assert len(named(items, [f"caption{number}.txt" for number in range(200)])) == 200


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("files", [FILES[:60] + FILES[61:], [*FILES[:60], "data/new.png", *FILES[60:]]])
def test_items_are_not_kept_for_rows_that_have_shifted(files, keep):
    cached("items", Holds(files=FILES))
    with pytest.raises(fc.BuildError, match=r"was row 6\d, and is row 6\d.* cannot be kept"):
        fc.cache(Holds(length=len(files), files=files), "items", workers=0, keep=keep)
    assert len(fc.open("items")) == 200
    assert len(fc.cache(Holds(length=len(files), files=files), "items", workers=0, rebuild=True)) == len(files)


@pytest.mark.parametrize("files", [FILES[:150], [file.replace("data/", "data/renamed") for file in FILES]])
def test_items_are_kept_for_rows_that_stay_in_place(files):
    cached("items", Holds(files=FILES))
    kept = fc.cache(Holds(length=len(files), files=files), "items", workers=0, keep=True)
    assert list(kept) == [{"x": row} for row in range(len(files))]


def test_a_concatenation_has_the_names_of_its_parts():
    def both(count):
        return data.ConcatDataset([Holds(length=count, files=FILES[:count]), Holds(length=50, files=FILES[150:])])

    items = cached("items", both(100))
    assert len(named(items, FILES[:100] + FILES[150:])) == 150
    with pytest.raises(fc.UsageError, match="wrong samples"):
        named(items, FILES[150:] + FILES[:100])
    with pytest.raises(fc.BuildError, match=r"'data/150.png' was row 100, and is row 120"):
        fc.cache(both(120), "items", workers=0, keep=True)


def test_row_numbers_do_not_run_through_concatenated_caches():
    train, val = (
        cached("train", Holds(length=150, files=FILES[:150])),
        cached("val", Holds(length=50, files=FILES[150:])),
    )
    with pytest.raises(fc.UsageError, match="Call with_tags on each Dataset"), pytest.warns(match="match no sample"):
        named(fc.concat([train, val]), FILES)
    twice = fc.concat([train, train]).with_tags({"key": range(150), "file": FILES[:150]}, same_rows=True)
    assert twice.tag("file").to_pylist() == FILES[:150] * 2


class ByPosition(Holds):
    def __getitem__(self, index):
        return {self.feature: self.table.file.iloc[index]}


class ByIndex(ByPosition):
    def __getitem__(self, index):
        return {self.feature: self.table.loc[index, "file"]}


def test_a_shuffled_table_has_the_order_in_which_its_dataset_reads_it():
    table = frame(file=FILES).iloc[SHUFFLE]
    both = cached("position", ByPosition(table=table)), cached("index", ByIndex("y", table=table))
    for items, feature in zip(both, "xy"):
        names = [item[feature] for item in items]
        assert len(named(items, names)) == 200
    with pytest.raises(fc.UsageError, match="wrong samples"):
        named(both[1], list(table.file))
    with pytest.raises(fc.UsageError, match="same_rows=True"):
        fc.join(both)


def test_a_label_for_a_name_that_several_folders_have_warns():
    files = in_classes("cat", "dog")
    items = cached("items", Holds(files=files))
    assert len(named(items, files).with_tags({"file": files[:1], "age": [3]}, on="file").filter(age=3)) == 1
    with pytest.warns(UserWarning, match=r"'0000.jpg' of the table labels 2 samples"):
        named(items, [Path(file).name for file in files]).with_tags({"file": ["0000.jpg"], "age": [3]}, on="file")


def test_a_corrected_number_is_not_taken_for_a_shuffle():
    cached("items", Holds(table=frame(file=FILES, price=range(500, 700))))
    with pytest.raises(fc.BuildError, match=r"was built from: dataset.table changed.* Nothing was changed.$"):
        cached("items", Holds(table=frame(file=FILES, price=[9, *range(501, 700)])))
