import collections
import dataclasses
import datetime
import functools
import http
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import featcache as fc

torch = pytest.importorskip("torch")
Image = pytest.importorskip("PIL.Image")
data = torch.utils.data

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Example:
    x: object

    def __post_init__(self):
        self.doubled = self.x * 2


class Made(data.Dataset):
    def __init__(self, make, length=5):
        self.make = make
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def described(value):
    """Equal only for values of the same types throughout."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        inside = value.dtype, value.tolist()
    elif isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes(), value.getpalette()
    elif isinstance(value, (list, tuple)):
        inside = list(map(described, value))
    elif isinstance(value, (dict, Example)):
        inside = [(name, described(part)) for name, part in getattr(value, "__dict__", value).items() or value.items()]
    else:
        inside = value
    return type(value), inside


def picture(index, mode):
    return Image.fromarray(np.arange(index, index + 36, dtype=np.uint8).reshape(3, 4, 3) * 6).convert(mode)


ITEMS = {
    "a tensor and a label": lambda i: (torch.full((2, i), 0.5), i),
    "a bare tensor": lambda i: torch.tensor(i),
    "a dict of tensors": lambda i: {"z": torch.ones(i), "a": torch.tensor(True)},
    "a dict of arrays": lambda i: {"z": np.ones(i), "a": "text"},
    "both kinds": lambda i: {"t": torch.ones(2, dtype=torch.bfloat16), "n": np.float32(i), 7: [torch.ones(1), None]},
    "a list": lambda i: list(range(i)),
    "classes": lambda i: Pair(Example(torch.ones(i)), collections.OrderedDict(b=Path(f"p{i}"), a=(1, torch.ones(1)))),
    "images": lambda i: (picture(i, ["RGB", "P", "1", "CMYK", "F"][i]), datetime.datetime(2020, 1, 1 + i)),
    "an enum and a timestamp": lambda i: (http.HTTPStatus(200 + i), pytest.importorskip("pandas").Timestamp(i)),
    "several forms": lambda i: [(torch.ones(1), 1), (np.ones(1),), {"0": 1}, "text", ()][i],
}


@pytest.mark.parametrize("name", ITEMS)
def test_items_come_back_in_their_own_form(name):
    dataset = Made(ITEMS[name])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ds = fc.cache(dataset, "cache", workers=0)
    expected = [described(dataset[index]) for index in range(5)]
    assert list(map(described, ds)) == expected
    assert list(map(described, pickle.loads(pickle.dumps(ds)).__getitems__(range(5)))) == expected


def test_tuples_are_stored_by_place_and_batch_as_they_did():
    from featcache.torch import loader

    dataset = data.TensorDataset(torch.arange(12.0).reshape(6, 2), torch.arange(6))
    ds = fc.cache(dataset, "cache", workers=0, transform=lambda item: (item[0] + 1, item[1]))
    assert fc.open("cache").features == ["0", "1"]
    expected = [torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([0, 1])]
    for batches in data.DataLoader(ds, 2), loader(ds, 2, shuffle=False):
        assert list(map(described, next(iter(batches)))) == list(map(described, expected))


def test_a_change_is_refused_until_a_flag_says_what_to_do():
    def cache(scale, length=8, **flags):
        return list(fc.cache(Made(lambda i: i * scale, length), "cache", workers=0, **flags))

    assert cache(1) == list(range(8))
    with pytest.raises(fc.BuildError, match=r"(?s)scale: 1 → 2.*rebuild=True"):
        cache(2)
    assert cache(2, rebuild=True) == list(range(0, 16, 2))
    assert cache(2, 10) == list(range(0, 20, 2))
    with pytest.raises(fc.BuildError, match="the dataset only 4"):
        cache(2, 4)
    assert cache(3, 4, keep=True) == [0, 2, 4, 6]


def test_a_version_stands_in_for_the_code():
    fc.cache(Made(lambda i: i), "cache", version=1, workers=0)
    assert fc.cache(Made(lambda i: -i), "cache", version=1, workers=0)[1] == 1
    with pytest.raises(fc.BuildError, match=r"dataset\.length: 5 → 6"):
        fc.cache(Made(lambda i: -i, 6), "cache", version=1, workers=0)
    with pytest.raises(fc.BuildError, match="version 1 in the cache"):
        fc.cache(Made(lambda i: -i), "cache", version=2, workers=0)
    assert fc.cache(Made(lambda i: -i), "cache", version=2, rebuild=True, workers=0)[1] == -1


def test_another_split_is_refused_though_its_items_look_alike():
    def split(seed):
        return data.random_split(Made(lambda i: 0, 40), [30, 10], torch.Generator().manual_seed(seed))[0]

    fc.cache(split(0), "cache", version=1, workers=0)
    with pytest.raises(fc.BuildError, match="give that a seed"):
        fc.cache(split(1), "cache", version=1, workers=0)


class Texts(data.Dataset):
    def __init__(self, root, style):
        self.root = root
        names = sorted(os.listdir(root))
        self.entries = {
            "paths": [Path(root, name) for name in names],
            "names": [{"label": 0, "file": name} for name in names],
            "nothing": None,
        }[style]

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return Path(self.root, f"{index}.dat").read_text()


@pytest.mark.parametrize("style", ["paths", "names", "nothing"])
def test_the_files_that_a_dataset_reads_are_stamped(style):
    Path("texts").mkdir()
    for index in range(5):
        Path(f"texts/{index}.dat").write_text("old")

    def cache():
        return fc.cache(data.Subset(data.ConcatDataset([Texts("texts", style)]), range(5)), "cache", workers=0)

    cache()
    Path("texts/0.dat").write_text("new")
    with pytest.raises(fc.BuildError, match="the files in" if style == "nothing" else "texts/0.dat changed"):
        cache()


@pytest.mark.parametrize(
    ("make", "is_random"),
    [
        (lambda i: np.random.default_rng().random(), True),
        (lambda i: i if torch.rand(1) < 0.999 else -i, True),
        (lambda i: (np.random.seed(i), np.random.random())[1], False),
    ],
)
def test_frozen_augmentation_is_said_at_every_run(make, is_random):
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fc.cache(Made(make, 20), "cache", workers=0)
        assert any("frozen" in str(warning.message) for warning in caught) == is_random


class Locked:
    def __init__(self, order):
        self.lock = threading.Lock()
        self.order = order

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        return {"n": self.order[index]}


def test_a_dataset_that_will_not_pickle_is_given_as_a_function():
    with pytest.raises(fc.UsageError, match="a function that makes the dataset"):
        fc.cache(Locked([1]), "refused", workers=1)
    np.random.seed(5)
    ds = fc.cache(lambda: Locked(np.random.permutation(40).tolist()), "cache", workers=2)
    assert [item["n"] for item in ds] == np.random.RandomState(5).permutation(40).tolist()
    with pytest.raises(fc.BuildError, match="made another dataset in a worker"):
        fc.cache(lambda: Locked(np.random.default_rng().permutation(40).tolist()), "unseeded", workers=0)


class Mapped:
    def __init__(self):
        self.rows = np.load("rows.npy", mmap_mode="r")[::-2, 1:]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return np.array(self.rows[index]), "rows.npy" in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_workers_map_a_mapped_file_and_get_no_copy():
    np.save("rows.npy", np.arange(12).reshape(4, 3))
    ds = fc.cache(Mapped(), "cache", workers=1)
    assert [(row.tolist(), is_mapped) for row, is_mapped in ds] == [([10, 11], True), ([4, 5], True)]


@pytest.mark.parametrize(
    ("dataset", "said"),
    [
        (data.DataLoader([1]), "loader.dataset"),
        (data.ChainDataset([]), "read by number"),
        ("cache", "fc.open"),
        ([], "has no rows"),
    ],
)
def test_what_is_no_dataset(dataset, said):
    with pytest.raises(fc.UsageError, match=said):
        fc.cache(dataset, "cache", workers=0)


SCRIPT = """
    import os, sys, time
    import featcache as fc

    class Slow:
        def __len__(self): return 120
        def __getitem__(self, index):
            with open("calls", "a") as file:
                file.write(f"{os.environ['RANK']}\\n")
            time.sleep(0.04)
            return index, str(index)

    ds = fc.cache(Slow(), "cache", workers=1)
    assert list(ds) == [(n, str(n)) for n in range(120)]
    print(ds.digest)
"""


def test_ranks_share_the_work_and_wait_for_none_that_is_absent():
    Path("train.py").write_text(textwrap.dedent(SCRIPT))

    def run(*ranks):
        shared = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
        started = [
            subprocess.Popen(
                [sys.executable, "train.py"],
                env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
                stdout=subprocess.PIPE,
            )
            for rank in ranks
        ]
        digests = {process.communicate()[0] for process in started}
        assert [process.returncode for process in started] == [0] * len(ranks)
        return digests

    first = run("0", "1")
    calls = Path("calls").read_text().split()
    assert len(first) == 1 and set(calls) == {"0", "1"} and len(calls) < 140
    assert run("2") == first
    assert Path("calls").read_text().split() == calls


def test_another_order_is_refused_under_a_version():
    fc.cache(lambda: Locked([1, 2, 3]), "cache", version=1, workers=0)
    with pytest.raises(fc.BuildError, match="another order"):
        fc.cache(lambda: Locked([1, 3, 2]), "cache", version=1, workers=0)
    assert fc.cache(lambda: Locked([1, 3, 2]), "cache", version=1, rebuild=True, workers=0)[1] == {"n": 3}


WAITING = """
    import os, sys, time
    import featcache as fc

    class Gated:
        def __init__(self, value): self.value = value
        def __len__(self): return 1
        def __getitem__(self, index):
            os.makedirs("begun", exist_ok=True)
            while not os.path.exists("go"):
                time.sleep(0.01)
            return self.value

    value = int(sys.argv[1])
    assert fc.cache(Gated(value), "cache", workers=1)[0] == value
"""


def test_a_rank_that_computed_nothing_still_sees_that_its_dataset_differs(project):
    Path("train.py").write_text(textwrap.dedent(WAITING))
    first = subprocess.Popen([sys.executable, "train.py", "1"])
    try:
        project.until(Path("begun").exists)
        second = subprocess.Popen([sys.executable, "train.py", "2"], stderr=subprocess.PIPE, text=True)
        assert any("to do" in line for line in second.stderr)
    finally:
        Path("go").touch()
    assert "dataset.value: 1 → 2" in second.stderr.read()
    first.wait()
    assert second.wait() == 1


def test_rows_that_are_added_at_the_end_are_no_other_rows():
    fc.cache(functools.partial(Locked, [1, 2, 3]), "cache", workers=0)
    assert len(fc.cache(functools.partial(Locked, [1, 2, 3, 4]), "cache", workers=0)) == 4
    with pytest.raises(fc.BuildError, match="other rows"):
        fc.cache(functools.partial(Locked, [1, 2, 5, 4, 6]), "cache", workers=0)


def test_rebuild_takes_no_probes_word_for_an_attribute():
    def cache(longest, **flags):
        return fc.cache(Made(lambda i: min(longest, 99 * (i == 7)), 30), "cache", workers=0, **flags)[7]

    assert (cache(20), cache(10), cache(10, rebuild=True)) == (20, 20, 10)


def test_an_item_that_is_read_twice_is_stored_as_it_first_came():
    values = np.full((20, 1), 8.0)
    with pytest.warns(UserWarning, match="different item each time"):
        ds = fc.cache(Made(lambda i: np.divide(values[i], 2, out=values[i]), 20), "cache", workers=0)
    assert [item.item() for item in ds] == [4] * 20


ROOT = "data"


class Segments:
    def __init__(self, names, folder):
        self.names = names
        self.folder = folder

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        stem = Path(self.names[index]).stem
        return Path(self.folder or os.path.join(ROOT, "labels"), f"{stem}.txt").read_text()


@pytest.mark.parametrize(
    ("pattern", "folder"), [("{}.jpg", "data/labels"), ("data/images/{}.jpg", None), ("labels/{}", None)]
)
def test_files_beside_those_that_a_dataset_lists_are_stamped(pattern, folder):
    for index in range(3):
        for path in Path(f"data/images/{index}.jpg"), Path(f"data/labels/{index}.txt"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("old")
    dataset = Segments([pattern.format(index) for index in range(3)], folder)
    fc.cache(dataset, "cache", workers=0)
    Path("data/labels/0.txt").write_text("new")
    with pytest.raises(fc.BuildError, match=r"data/labels/0.txt changed"):
        fc.cache(dataset, "cache", workers=0)


@pytest.mark.parametrize("where", ["global", "class", "closure", "helper"])
def test_a_join_knows_of_rows_that_a_dataset_does_not_hold_itself(tmp_path, where):
    def cached(name, order):
        rows = {"global": "ROWS", "class": "self.rows", "closure": "rows", "helper": "helper()"}[where]
        text = f"""
            def helper():
                return ROWS
            def make(rows):
                class Rows:
                    labels = ["cat", "cat", "dog"]
                    def __len__(self):
                        return len(self.labels)
                    def __getitem__(self, index):
                        return {{"{name}": {rows}[index]}}
                Rows.rows = rows
                return Rows()
        """
        scope = {"ROWS": order, "__name__": "__main__"}
        exec(textwrap.dedent(text), scope)
        fc.cache(scope["make"](order), tmp_path / name, workers=0)
        return fc.open(tmp_path / name)

    first, alike, other = cached("a", [5, 6, 7]), cached("b", [5, 6, 7]), cached("c", [7, 5, 6])
    fc.build(lambda item: {"d": item["a"]}, tmp_path / "d", inputs=fc.rows(first), workers=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fc.join([first, fc.open(tmp_path / "d")])[0] == {"a": 5, "d": 5}
        assert fc.join([first, alike], same_rows=where == "helper")[0] == {"a": 5, "b": 5}
        with pytest.raises(UserWarning if where == "helper" else fc.UsageError, match="only row numbers"):
            fc.join([first, other])


def test_corrected_labels_are_noticed_where_the_dataset_names_a_class_of_arrays(tmp_path):
    kind = np.ndarray

    class Labels:
        def __init__(self, labels):
            self.labels = labels

        def __len__(self):
            return len(self.labels)

        def __getitem__(self, index):
            return isinstance(self.labels, kind), self.labels[index]

    fc.cache(Labels([0] * 100), tmp_path, workers=0)
    with pytest.raises(fc.BuildError, match="other rows"):
        fc.cache(Labels([0] * 5 + [1] + [0] * 94), tmp_path, workers=0)
