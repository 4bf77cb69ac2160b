"""Whether two datasets have the same rows: for a later call of `fc.cache`, and for a join."""

import random
import warnings
from pathlib import Path

import pytest

import featcache as fc

data = pytest.importorskip("torch").utils.data

NAMES = [f"{number}.png" for number in range(200)]
FILES = [f"data/{name}" for name in NAMES]
LABELS = [number % 4 for number in range(200)]
SHUFFLE = random.Random(0).sample(range(200), 200)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in "data", "val":
        Path(split).mkdir()
        for name in NAMES:
            Path(split, name).touch()


class Holds(data.Dataset):
    def __init__(self, feature="x", length=200, **attributes):
        self.feature = feature
        self.length = length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {self.feature: index}


def cached(path, dataset):
    fc.cache(dataset, path, workers=0)
    return fc.open(path)


def corrected(labels, place=77):
    return [3 - label if at == place else label for at, label in enumerate(labels)]


SAME = {
    "labels": lambda: Holds(files=FILES, labels=LABELS),
    "targets": lambda: Holds(files=FILES, targets=[number / 7 for number in range(200)]),
    "pairs": lambda: Holds(samples=list(zip(FILES, LABELS)), targets=LABELS),
    "records": lambda: Holds(rows=[{"file": file, "label": label} for file, label in zip(FILES, LABELS)]),
    "dict": lambda: Holds(files=FILES, labels=dict(zip(FILES, LABELS))),
    "absolute paths": lambda: Holds(files=[Path(file).absolute() for file in FILES]),
    "a root": lambda: Holds(root="data", names=NAMES),
}
OTHER = {
    "reversed": lambda: Holds(files=FILES[::-1], labels=LABELS),
    "subset": lambda: data.Subset(Holds(files=FILES), SHUFFLE),
    "resampled indices": lambda: Holds(files=FILES, drawn=random.Random(0).choices(range(200), k=200)),
    "resampled names": lambda: Holds(files=FILES, drawn=random.Random(0).choices(FILES, k=200)),
    "dict of indices": lambda: Holds(files=FILES, places=dict(enumerate(SHUFFLE))),
    "labels alone": lambda: Holds(labels=LABELS),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", SAME)
def test_a_dataset_with_labels_joins_one_with_the_same_files_alone(case):
    assert fc.join([cached("a", SAME[case]()), cached("b", Holds("y", files=FILES))])[9] == {"x": 9, "y": 9}


@pytest.mark.parametrize("case", OTHER)
def test_what_may_reorder_the_rows_is_refused_by_a_join(case):
    with pytest.raises(fc.UsageError, match=r"different sources.*cache them again"):
        fc.join([cached("a", OTHER[case]()), cached("b", Holds("y", files=FILES))])


def test_equal_names_with_other_labels_are_other_rows():
    train, val = Holds(files=FILES, labels=LABELS), Holds("y", files=FILES, labels=LABELS[::-1])
    sides = [cached("files", Holds("z", files=FILES)), cached("one", train), cached("two", val)]
    with pytest.raises(fc.UsageError, match=r"one and .*two are only row numbers"):
        fc.join(sides)


@pytest.mark.parametrize(
    "holds",
    [
        lambda split: {"files": [Path(split, name) for name in NAMES]},
        lambda split: {"root": split, "names": NAMES},
        lambda split: {"urls": [f"s3://bucket/{split}/{name}" for name in NAMES]},
    ],
)
def test_two_splits_that_number_their_files_alike_are_not_joined(holds):
    train, val = cached("a", Holds(**holds("data"))), cached("b", Holds("y", **holds("val")))
    fc.build(lambda item: {"z": item["x"]}, "stage", inputs=fc.rows(train), workers=0)
    for first in train, fc.open("stage"), fc.copy(train, "copy"):
        with pytest.raises(fc.UsageError, match="same names from different folders"):
            fc.join([first, val])
    assert len(fc.join([train, val], same_rows=True)) == 200


def test_numbered_names_whose_files_are_not_found_prove_nothing():
    train, val = cached("a", Holds(names=NAMES, train=True)), cached("b", Holds("y", names=NAMES, train=False))
    with pytest.warns(UserWarning, match="nothing shows"):
        fc.join([train, val])


def test_a_global_with_an_attributes_name_is_not_the_datasets(monkeypatch):
    class Named(Holds):
        def __getitem__(self, index):
            return {self.feature: self.files[index]}

    monkeypatch.setitem(globals(), "files", FILES)
    sides = [cached(split + "-cache", Named(split, root=split, files=NAMES)) for split in ("data", "val")]
    with pytest.raises(fc.UsageError, match="different folders"):
        fc.join(sides)
    monkeypatch.setitem(globals(), "files", FILES[::-1])
    assert len(cached("val-cache", Named("val", root="val", files=NAMES))) == 200


def test_a_dataset_that_lists_both_splits_may_read_either():
    both = Holds("y", train=FILES, val=[f"val/{name}" for name in NAMES])
    with pytest.warns(UserWarning, match="nothing shows"):
        fc.join([cached("a", Holds(files=FILES)), cached("b", both)])


def test_labels_that_a_transform_will_get_as_none_are_counted():
    cached("cache", Holds())
    dataset = fc.open("cache", tags="label", transform=lambda sample: sample["label"])
    with pytest.warns(UserWarning, match="no row for 199 of 200 samples, so the transform gets None as their 'label'"):
        dataset.with_tags({"key": [3], "label": [1]}, same_rows=True)


def test_a_moved_folder_changes_nothing_in_the_cache():
    digest = cached("cache", Holds(root="data", names=NAMES)).digest
    Path("data").rename("moved")
    assert cached("cache", Holds(root="moved", names=NAMES)).digest == digest
    assert len(list(Path("cache/plans").iterdir())) == 1


def test_features_of_one_name_are_joined_once_a_transform_renames_one():
    first = cached("a", Holds(files=FILES))
    cached("b", Holds(files=FILES))
    with pytest.raises(fc.UsageError, match="To keep both, rename one"):
        fc.join([first, fc.open("b")])
    both = fc.join([first, fc.open("b", transform=lambda sample: {"y": -sample["x"]})])
    assert both[3] == {"x": 3, "y": -3}
    assert "x (of Dataset 2)" in both._repr_html_()
    for read_stored in (lambda: both.columns([3]), lambda: fc.copy(both, "copy")):
        with pytest.raises(fc.UsageError, match="without the transforms"):
            read_stored()
    with pytest.raises(fc.UsageError, match="both give 'x'"):
        fc.join([first, fc.open("b", transform=dict)])[0]


@pytest.mark.parametrize("clash", ["refuse", "first"])
def test_a_stage_after_a_join_sees_a_change_in_a_renamed_feature(clash):
    fc.build(lambda n: {"x": n}, "a", inputs=["p", "q"], workers=0)
    for value in (1, 2):
        fc.build(
            lambda n, value: {"x": value}, "b", inputs=["p", "q"], settings={"value": value}, rebuild=True, workers=0
        )
        both = fc.join([fc.open("a"), fc.open("b", transform=lambda sample: {"y": sample["x"]})], clash=clash)
        fc.build(lambda sample: sample, "stage", inputs=fc.rows(both), workers=0)
        assert fc.open("stage")["q"] == {"x": "q", "y": value}


def test_the_order_of_concatenated_datasets_counts():
    def both(feature, *halves):
        return cached(feature, data.ConcatDataset([Holds(feature, 100, files=half) for half in halves]))

    first = both("x", FILES[:100], FILES[100:])
    assert len(fc.join([first, both("y", FILES[:100], FILES[100:])])) == 200
    with pytest.raises(fc.UsageError, match="different sources"):
        fc.join([first, both("z", FILES[100:], FILES[:100])])


@pytest.mark.parametrize(
    "hold",
    [
        list,
        lambda labels: dict(enumerate(labels)),
        lambda labels: {file: {"y": [label]} for file, label in zip(FILES, labels)},
        lambda labels: {"of another split": 0} | dict(zip(NAMES, labels)),
        lambda labels: {Path(file): label for file, label in zip(FILES, labels)},
        lambda labels: pytest.importorskip("pandas").DataFrame({"y": [*labels, 0]}, [*map(str, range(200)), "other"]),
    ],
)
def test_a_corrected_label_is_refused_by_name(hold):
    cached("cache", Holds(files=FILES, labels=hold(LABELS), also=hold(LABELS)))
    with pytest.raises(fc.BuildError, match=r"other rows than cache was built from: dataset\.labels changed"):
        cached("cache", Holds(files=FILES, labels=hold(corrected(LABELS)), also=hold(LABELS)))


def test_a_dict_may_come_in_another_order_grow_with_the_dataset_or_fill_as_a_memo():
    labels = dict(zip(FILES, LABELS))
    cached("cache", Holds(length=150, files=FILES[:150], labels=dict(list(labels.items())[:150]), memo={}))
    assert len(cached("cache", Holds(files=FILES, labels=labels, memo={}))) == 200
    memo = {number: [number, 1000] for number in range(200)}
    assert len(cached("cache", Holds(files=FILES, labels=dict(reversed(labels.items())), memo=memo))) == 200


def test_labels_by_row_number_warn_until_they_are_vouched_for():
    dataset, names = cached("cache", Holds(files=FILES)), {"key": range(200), "file": list(map(Path, FILES))}
    with pytest.warns(UserWarning, match="pass same_rows=True"):
        dataset.with_tags(names)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert dataset.with_tags(names, same_rows=True).filter(file="data/7.png")[0] == {"x": 7}


def test_a_call_says_what_it_did_in_its_own_words(capsys):
    def call(width):
        class Pairs:
            def __len__(self):
                return 300

            def __getitem__(self, index):
                return bytes(width), index

        fc.cache(Pairs(), "cache", workers=0)
        return capsys.readouterr().err.splitlines()

    first, *_, last = call(1)
    assert first.startswith("Caching 300 items")
    assert last.startswith("cache holds 300 items; this process computed 300 in")
    assert call(1) == ["cache holds 300 items; this process computed none."]
    with pytest.raises(fc.BuildError, match=r"cache is stale: the stored .* differ in: item\[0\]"):
        call(2)


def test_a_whole_table_is_refused_as_the_rows_of_a_split():
    split = cached("split", data.Subset(Holds(files=FILES), SHUFFLE[:160]))
    with pytest.raises(fc.UsageError, match=r"has 200 rows, and .* a dataset of 160"):
        split.with_tags({"key": range(200), "file": FILES}, same_rows=True)


def test_labels_with_the_name_of_a_feature_warn_that_it_stays():
    items = fc.cache(Holds("label", files=FILES), "items", workers=0)
    with pytest.warns(UserWarning, match="their own 'label', which the table does not replace"):
        items.with_tags({"key": range(200), "label": LABELS}, same_rows=True)


def test_a_stage_whose_source_has_other_rows_now_is_to_be_built_again():
    def second_stage():
        fc.build(lambda item: {"y": item["x"]}, "second", inputs=fc.rows(fc.open("first")), workers=0)

    cached("first", data.Subset(Holds(files=FILES), range(200)))
    second_stage()
    fc.cache(data.Subset(Holds(files=FILES), SHUFFLE), "first", workers=0, rebuild=True)
    with pytest.raises(fc.UsageError, match="run that build again"):
        fc.join([fc.open("first"), fc.open("second")])
    second_stage()
    assert list(fc.join([fc.open("first"), fc.open("second")])) == [{"x": row, "y": row} for row in SHUFFLE]


def test_a_list_of_names_that_has_lost_a_row_warns():
    items = cached("items", Holds(files=FILES))
    with pytest.warns(UserWarning, match="numbers 199 rows"):
        items.with_tags({"key": range(199), "label": LABELS[1:]}, same_rows=True)


class Graded(Holds):
    def __getitem__(self, index):
        return int(Path(self.root, "grades" + ".csv").read_text())


@pytest.mark.parametrize("root", ["data", "outer"])
@pytest.mark.parametrize("cache", ["cache", "{}/cache"])
def test_a_table_in_the_folder_of_a_datasets_files_is_watched(root, cache):
    files = FILES
    if root == "outer":
        Path(root).mkdir()
        Path("data").rename("outer/data")
        files = [f"outer/{file}" for file in FILES]
    Path(root, "grades.csv").write_text("1")
    dataset = Graded(root=root, files=files)
    fc.cache(dataset, cache.format(root), workers=0)
    Path(root, "grades.csv").write_text("2")
    with pytest.raises(fc.BuildError, match="is stale"):
        fc.cache(dataset, cache.format(root), workers=0)


def test_a_corrected_label_is_found_by_a_path_below_the_root():
    def dataset(labels):
        return Holds(files=[f"root/{file}" for file in FILES], labels=dict(zip(FILES, labels)))

    cached("cache", dataset(LABELS))
    with pytest.raises(fc.BuildError, match=r"dataset\.labels changed"):
        cached("cache", dataset(corrected(LABELS)))
