import copy
import multiprocessing
import operator
import pickle
import random
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import featcache as fc
from tests.dataset.logs import Logs, model, names
from tests.format.samples import exact

KEYS = [row["key"] for row in model(range(20))]
METHODS = multiprocessing.get_all_start_methods()


def test_samples_by_index_key_and_iteration(cache):
    ds = fc.open(cache)
    sample = {"name": "3-2", "pose": np.array([3, 2], "f2"), "points": np.full((2, 2), 3)}
    assert [exact(ds[at]) for at in (32, -168, np.uint8(32), "3-2", np.str_("3-2"))] == [exact(sample)] * 5
    assert (len(ds), ds.features) == (200, ["name", "pose", "points"])
    assert names(ds) == [ds.key(n) for n in range(200)] == names(ds[key] for key in KEYS) == KEYS
    assert (ds.key(-1), "3-2" in ds, "3-10" in ds) == ("19-9", True, False)
    assert ds.tags.to_pylist() == model(range(20))
    assert repr(ds[:5]) == (
        f"<featcache.Dataset {cache}: 5 of 200 samples; features: name, pose, points; tags: log, kind, speed, step>"
    )


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda ds: ds[200], IndexError, "200 is out of range for a Dataset of 200"),
        (lambda ds: ds[-201], IndexError, "-201 is out of range"),
        (lambda ds: ds.subset([1, 2])[1 << 70], IndexError, "a Dataset of 2"),
        (lambda ds: ds.key(200), IndexError, "out of range"),
        (lambda ds: ds.__getitems__([0, 200]), IndexError, "out of range"),
        (lambda ds: ds["nope"], KeyError, "No sample has the key 'nope'"),
        (lambda ds: ds[1.0], TypeError, "not by float"),
        (lambda ds: ds[[1, 2]], TypeError, "ds.subset"),
        (lambda ds: ds.subset([1, 2])[0, 1], TypeError, "not by tuple"),
    ],
)
def test_bad_indices(cache, use, error, message):
    with pytest.raises(error, match=message):
        use(fc.open(cache))


def test_features_and_transform(cache):
    assert list(fc.open(cache, features=["points", "name"])[0]) == ["points", "name"]
    assert fc.open(cache, features="name")[11] == {"name": "1-1"}
    ds = fc.open(cache, transform=operator.itemgetter("name"))
    assert [ds[11], ds["1-1"], ds[10:][1], *ds.__getitems__([11]), pickle.loads(pickle.dumps(ds))[11]] == ["1-1"] * 5


def test_unwanted_features_are_not_read(other, tmp_path):
    cache = shutil.copytree(other, tmp_path / "cache")
    shutil.rmtree(next(cache.glob("shards/*/points")))
    assert fc.open(cache, features=["name"])[0] == {"name": "20-0"}


@pytest.mark.parametrize("through_disk_cache", [False, True])
def test_batches(cache, tmp_path, through_disk_cache):
    ds, indices = fc.open(cache, cache_dir=tmp_path if through_disk_cache else None), [199, 5, -200, 5]
    samples = [fc.open(cache)[index] for index in indices]
    assert exact(list(ds.__getitems__(indices))) == exact(list(ds.__getitems__(names(samples)))) == exact(samples)
    assert ds.__getitems__([]) == []
    columns = {name: [sample[name] for sample in samples] for name in ds.features}
    assert exact(ds.columns(indices)) == exact({**columns, "pose": np.stack(columns["pose"])})


def test_keys_and_tags_across_row_groups(large):
    ds, rows = fc.open(large), [139_999, 0, 65_535, 65_536, 131_072, *range(7, 140_000, 9001)]
    assert [ds.key(n) for n in rows] == [f"k{n}" for n in rows]
    assert [ds[f"k{n}"]["n"] for n in rows] == rows  # the first few scan the hashes, and the rest search them
    assert "k140000" not in ds
    assert ds.subset([139_999, 3]).tags["thousand"].to_pylist() == ["t139", "t0"]
    assert ds.subset(rows).tag("thousand").to_pylist() == [f"t{n // 1000}" for n in rows]
    assert [sample["n"] for sample in ds.filter(thousand=["t65", "t131"], digit=6)] == [
        *range(65_006, 66_000, 10),
        *range(131_006, 132_000, 10),
    ]


def test_a_dataset_and_its_views_pickle_in_under_a_kilobyte(large):
    ds = fc.open(large)
    ds[0], ds["k5"], ds.tags
    part = ds.split({"a": 0.5, "b": 0.5})["a"]
    for view in (ds, ds[::-3], ds.filter(digit=[1, 7]), part, part.filter(digit=3)[5:], fc.concat([ds, part])):
        data = pickle.dumps(view)
        assert len(data) < 1024
        for again in (pickle.loads(data), copy.deepcopy(view)):
            assert (len(again), again[-1], again.digest) == (len(view), view[-1], view.digest)


def test_a_pickle_does_not_depend_on_the_working_folder(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(cache.parent)
    ds = fc.open("cache")
    monkeypatch.chdir(tmp_path)
    assert ds[0]["name"] == pickle.loads(pickle.dumps(ds))[0]["name"] == "0-0"


def _adopt(ds):
    global _adopted
    _adopted = ds


def _read(index):
    return _adopted[index]["n"], _adopted.key(index), _adopted["k7"]["n"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", METHODS)
def test_a_view_that_was_read_reaches_other_processes(large, method):
    ds = fc.open(large).filter(digit=[2, 7])
    ds[0], ds["k7"]
    with ProcessPoolExecutor(2, multiprocessing.get_context(method), _adopt, [ds]) as pool:
        assert list(pool.map(_read, [0, 3, -1])) == [(2, "k2", 7), (17, "k17", 7), (139_997, "k139997", 7)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", METHODS)
def test_a_stock_data_loader(cache, method):
    data = pytest.importorskip("torch.utils.data")
    ds = fc.open(cache, features=["name", "pose"])
    ds[0], ds["3-2"]
    batches = list(data.DataLoader(ds, 64, num_workers=1, multiprocessing_context=method))
    assert [name for batch in batches for name in batch["name"]] == KEYS
    assert batches[-1]["pose"][-1].tolist() == [19, 9]


@pytest.mark.skipif(sys.platform == "win32", reason="counts file descriptors")
def test_open_files_are_bounded_and_threads_may_share_them(cache):
    datasets, process = [fc.open(cache), fc.open(cache)], psutil.Process()
    assert len(list(cache.glob("shards/*/*/c.*"))) > 128
    before, interval = process.num_fds(), sys.getswitchinterval()

    def read(seed):
        ds, order = datasets[seed % 2], random.Random(seed).sample(range(200), 200)
        assert names(ds[n] for n in order) == names(ds[KEYS[n]] for n in order) == [ds.key(n) for n in order]
        assert [ds[n]["pose"].tolist() for n in order] == [[n // 10, n % 10] for n in order]

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(read, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert process.num_fds() - before <= 128


def test_open_reads_one_file_and_lists_nothing(cache):
    script = """
import sys, featcache as fc
fc.open
watched = ("open", "os.scandir", "os.listdir")
sys.addaudithook(lambda event, args: event in watched and sys.argv[1] in str(args[0]) and print(event, args[0]))
fc.open(sys.argv[1])
assert not {"torch", "zarr", "s3fs"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script, cache], capture_output=True, text=True, check=True)
    assert result.stdout == f"open {cache / 'manifest.parquet'}\n"


def test_an_open_dataset_keeps_its_view_while_the_cache_changes(other, tmp_path):
    cache = shutil.copytree(other, tmp_path / "cache")
    ds, rows = fc.open(cache), model(range(20, 25))
    pickled = pickle.dumps(ds)
    fc.build(Logs(), cache, inputs=[1, 22, 30], workers=1, prune=True)
    assert fc.open(cache).tags.to_pylist() == model([1, 22, 30])
    for view in (ds, pickle.loads(pickled)):
        assert view.tags.to_pylist() == rows
        assert names(view) == [row["key"] for row in rows]
        assert "1-0" not in view
    shutil.rmtree(cache / "manifests")
    with pytest.raises(fc.CacheError, match=r"is gone.*Open it again"):
        pickle.loads(pickled)


def test_open_says_what_a_path_lacks(other, tmp_path):
    def refused(path, message, error=fc.CacheError):
        with pytest.raises(error, match=message) as caught:
            fc.open(path)
        assert str(path) in str(caught.value)

    refused(tmp_path / "nowhere", "does not exist.*featcache build")
    refused(tmp_path, "is not a cache")
    refused(other / "manifest.parquet", "is not a cache")
    cache = shutil.copytree(other, tmp_path / "cache")
    (cache / "cache.json").write_text('{"featcache_format": 3}')
    refused(cache, "format version 3.*Upgrade featcache")
    (cache / "manifest.parquet").write_text("the manifest of a later format")
    refused(cache, "format version 3")
    (cache / "manifest.parquet").unlink()
    refused(cache, "format version 3")
    (cache / "cache.json").write_text("{")
    refused(cache, "cache.json is damaged", fc.CorruptError)
    (cache / "cache.json").write_text('{"featcache_format": 1}')
    refused(cache, "is not indexed.*featcache index")
    assert not (tmp_path / "nowhere").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["pose", "nope"]}, "no feature 'nope'. It has: name, pose, points"),
        ({"transform": "flip"}, "must be a function"),
        ({"cache_size": "1G"}, "needs cache_dir"),
    ],
)
def test_bad_options(cache, options, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.open(cache, **options)


def test_a_partial_cache_warns(tmp_path):
    fc.build(Logs(), tmp_path, inputs=[0, 1], workers=1, node_rank=0, num_nodes=2)
    fc.index(tmp_path, allow_partial=True)
    with pytest.warns(UserWarning, match="is partial.*1 input"):
        assert len(fc.open(tmp_path)) == 10


def test_a_cache_without_samples(other, tmp_path):
    fc.build(Logs(steps=0), tmp_path, inputs=[0], workers=1)
    ds = pickle.loads(pickle.dumps(fc.open(tmp_path)))
    assert (list(ds), ds.features, ds.tags.to_pydict(), "a" in ds) == ([], [], {"key": [], "input": []}, False)
    assert len(ds.filter(input="0")) == len(ds.split({"a": 1})["a"]) == len(ds.subset([])) == 0
    assert fc.concat([ds, fc.open(other), ds]).tags.to_pylist() == model(range(20, 25))
