"""Whole shards fetched in the background: when that starts, what it takes, and what happens when it fails."""

import contextlib
import gc
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import psutil
import pytest

import featcache as fc
from tests.storage.test_disk_cache import disk_use

torch = pytest.importorskip("torch")
from featcache.torch import BudgetSampler, Sampler, loader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

SHARDS, ROWS, WIDTH = 12, 64, 600
COUNT = SHARDS * ROWS
CHUNK = WIDTH * 8  # bytes, about


def values(number):
    return np.random.default_rng(number).integers(0, 1 << 62, WIDTH)


def shard_of_samples(shard):
    for number in range(shard * ROWS, (shard + 1) * ROWS):
        features = {"x": values(number), "y": -values(number), "number": number}
        yield fc.Sample(key=f"s{number}", data=features, tags={"shard": shard, "place": number % ROWS})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    fc.build(shard_of_samples, folder, inputs=list(range(SHARDS)), workers=0, shard_size=ROWS * CHUNK * 2)
    assert fc.open(folder).locate(range(COUNT))[1].tolist() == [number // ROWS for number in range(COUNT)]
    return folder


@pytest.fixture
def bucket(web, stored):
    web.put(stored)
    web.proxy.set()
    yield web
    gc.collect()
    assert not fetchers()


@pytest.fixture
def ds(bucket, tmp_path):
    return lambda **options: fc.open(bucket.url, **{"features": ["x", "number"], "cache_dir": tmp_path, **options})


def fetchers(parent=None):
    found = []
    for child in (parent or psutil.Process()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "remote.download" in " ".join(child.cmdline()):
                found.append(child)
    return found


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def numbers(batches, count=None):
    """Of the samples in some batches, whose values are checked."""
    seen = []
    for batch in itertools.islice(batches, count):
        own = batch["number"].tolist()
        assert np.array_equal(batch["x"], [values(number) for number in own])
        seen += own
    return seen


def copies(folder):
    """The whole copies of the large files: they end in a mark of 16 bytes."""
    found = []
    for path in folder.glob("featcache/*.data"):
        with contextlib.suppress(OSError):
            if path.stat().st_size > ROWS * CHUNK and path.read_bytes()[-16:].hex() == path.stem:
                found.append(path)
    return found


def whole_files(requests):
    """How often each large file was asked for whole."""
    return Counter(r.target for r in requests if r.received > ROWS * CHUNK and r.range.startswith("bytes=0-"))


def ordered(monkeypatch):
    """The shards' large files that a fetcher would be told to get. None is started."""
    paths = []
    monkeypatch.setattr(
        "featcache.dataset.remote.fetcher.Fetcher._send",
        lambda self, files: (paths.extend(k.file.path for k in files if k.file.size > ROWS * CHUNK), self.close()),
    )
    return paths


def launch(monkeypatch, rank, here, world):
    for name, value in {"RANK": rank, "LOCAL_WORLD_SIZE": here, "WORLD_SIZE": world}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize("workers", ["fork", "spawn"])
def test_a_loader_fetches_each_chosen_file_once(bucket, ds, tmp_path, workers):
    options = {"num_workers": 1, "multiprocessing_context": workers, "persistent_workers": True}
    batches = loader(ds(), 4, shuffle=True, **options)
    first = iter(batches)
    seen = numbers(first, 6)
    until(lambda: len(copies(tmp_path)) == SHARDS)
    seen += numbers(first)
    assert sorted(seen) == list(range(COUNT))
    requests = bucket.proxy.requests()
    assert list(whole_files(requests).values()) == [1] * SHARDS
    assert not [r for r in requests if "/y/" in r.target]
    assert len(requests) < COUNT / 4
    assert sorted(numbers(batches)) == list(range(COUNT))
    assert bucket.proxy.requests() == []
    assert disk_use(tmp_path) < 1.2 * COUNT * CHUNK


def test_looks_and_plain_reads_fetch_no_shard(ds, monkeypatch):
    paths = ordered(monkeypatch)
    data = ds()
    numbers(loader(data, 4, shuffle=True), 4)
    numbers(loader(data, 4, shuffle=True, num_workers=1, prefetch_factor=8), 1)
    numbers(torch.utils.data.DataLoader(data, 4, sampler=Sampler(data), num_workers=1, prefetch_factor=8), 1)
    numbers(loader(ds(prefetch=False), 4, shuffle=True), 10)
    numbers(loader(torch.utils.data.Subset(data, range(COUNT)), 4, shuffle=True), 10)
    assert len(list(Sampler(data, window=2))) == COUNT
    assert len(list(data[:100])) == 100
    assert paths == []


def resumed(data, batches, **options):
    result = loader(data, 4, **options)
    result.load_state_dict({**result.state_dict(), "position": batches * 4})
    return result


def own(data, indices):
    return loader(data, 4, sampler=indices)


def stock(data):
    return torch.utils.data.DataLoader(data, 4, sampler=Sampler(data))


def shuffled(data):
    return loader(data, 4, shuffle=True)


ALONE = (0, 1, 1)  # the rank, the ranks on its machine, and all ranks
CHOICES = {
    "8 ranks on one node": (shuffled, (3, 8, 8), SHARDS),
    "one of 2 nodes": (shuffled, (11, 8, 16), SHARDS),
    "one of 3 nodes": (shuffled, (11, 8, 24), 0),
    "a stock DataLoader": (stock, ALONE, SHARDS),
    "a stock DataLoader on one of 4 nodes": (stock, (1, 1, 4), 0),
    "a filter of shards": (lambda data: shuffled(data.filter(shard=[2, 5])), ALONE, 2),
    "a sparse filter": (lambda data: shuffled(data.filter(place=list(range(20)))), ALONE, 0),
    "a concat that adds up": (lambda data: shuffled(data[:192:3] + data[1:128:3]), ALONE, 2),
    "resumed early": (lambda data: resumed(data, 40, shuffle=True), ALONE, SHARDS),
    "resumed late": (lambda data: resumed(data, 140, shuffle=True), ALONE, 0),
    "resumed in order": (lambda data: resumed(data, 9 * ROWS // 4), ALONE, 3),
    "a short epoch": (lambda data: own(data, Sampler(data, num_samples=COUNT // 4)), ALONE, 0),
    "repeats": (lambda data: own(data, Sampler(data, repeats=3)), ALONE, 0),
    "weights": (lambda data: own(data[:128] + data[128:], Sampler(data[:128] + data[128:], weights=[9, 1])), ALONE, 2),
    "a budget": (lambda data: loader(data, sampler=BudgetSampler(data, "shard", 40)), ALONE, SHARDS),
    "a user's sampler of most": (lambda data: own(data, [n % 8 * ROWS + n // 8 for n in range(512)]), ALONE, 8),
    "a user's sampler of keys": (lambda data: own(data, [f"s{n % 8 * ROWS + n // 8}" for n in range(512)]), ALONE, 8),
    "a user's sampler of few": (lambda data: own(data, range(0, COUNT, 8)), ALONE, 0),
    "a user's sampler on 8 ranks": (lambda data: own(data, [n * ROWS for n in range(SHARDS)] * 8), (0, 8, 8), SHARDS),
    "a user's sampler without a length": (lambda data: own(data, itertools.cycle(range(COUNT))), ALONE, 0),
}


@pytest.mark.parametrize("name", CHOICES)
def test_only_shards_of_which_the_machine_reads_half(stored, tmp_path, monkeypatch, name):
    make, ranks, shards = CHOICES[name]
    launch(monkeypatch, *ranks)
    paths = ordered(monkeypatch)
    numbers(make(fc.open(stored, features=["x", "number"], cache_dir=tmp_path)), 7)
    assert len(paths) == shards


def test_both_sides_of_a_join(stored, tmp_path, monkeypatch):
    paths = ordered(monkeypatch)
    left = fc.open(stored, features=["x", "number"], cache_dir=tmp_path)[: 3 * ROWS]
    numbers(shuffled(fc.join([left, fc.open(stored, features="y", cache_dir=tmp_path)], missing="drop")), 7)
    assert Counter(path.split("/")[2] for path in paths) == {"x": 3, "y": 3}


def test_nothing_is_fetched_that_would_not_fit(stored, tmp_path, monkeypatch, caplog):
    paths = ordered(monkeypatch)
    numbers(shuffled(fc.open(stored, cache_dir=tmp_path, cache_size=COUNT * CHUNK)), 7)
    assert not caplog.text
    fc.open(stored, cache_dir=tmp_path, cache_size=COUNT * CHUNK, prefetch=True)
    assert "Raise cache_size" in caplog.text
    assert paths == []


def test_prefetch_true_needs_no_loader(bucket, ds, tmp_path):
    data = ds(features="x", prefetch=True)
    until(lambda: len(copies(tmp_path)) == SHARDS)
    again = pickle.loads(pickle.dumps(data))
    bucket.proxy.set()
    assert all(np.array_equal(again[number]["x"], values(number)) for number in range(COUNT))
    assert bucket.proxy.requests() == []


def test_prefetch_is_checked_and_pickled(stored, tmp_path, monkeypatch):
    with pytest.raises(fc.UsageError, match="needs cache_dir"):
        fc.open(stored, prefetch=True)
    with pytest.raises(fc.UsageError, match="True or False"):
        fc.open(stored, cache_dir=tmp_path, prefetch="no")
    paths = ordered(monkeypatch)
    numbers(shuffled(pickle.loads(pickle.dumps(fc.open(stored, cache_dir=tmp_path, prefetch=False)))), 7)
    assert paths == []


def test_ranks_share_the_work(bucket, ds, tmp_path, monkeypatch):
    bucket.proxy.set(latency=0.02)
    passes = []
    for rank in range(2):
        launch(monkeypatch, rank, 2, 2)
        passes.append(iter(shuffled(ds())))
        numbers(passes[-1], 4)
    for each in passes:
        numbers(each, 1)
    assert len(fetchers()) == 2
    until(lambda: len(copies(tmp_path)) == SHARDS)
    assert list(whole_files(bucket.proxy.requests()).values()) == [1] * SHARDS


@pytest.mark.parametrize("make", [own, lambda data, sampler: torch.utils.data.DataLoader(data, 4, sampler=sampler)])
def test_windows_stream_within_the_size(bucket, ds, tmp_path, make):
    size = int(5.5 * ROWS * CHUNK)
    data = ds(cache_size=size)
    seen = []
    for number, batch in enumerate(make(data, Sampler(data, window=2))):
        seen += numbers([batch])
        if number == 5:
            until(lambda: len(copies(tmp_path)) >= 4)
        with contextlib.suppress(FileNotFoundError):
            assert disk_use(tmp_path) <= size
    assert sorted(seen) == list(range(COUNT))
    requests = bucket.proxy.requests()
    assert list(whole_files(requests).values()) == [1] * SHARDS
    assert len(requests) < COUNT / 6


def test_a_node_streams_only_its_own_windows(stored, tmp_path, monkeypatch):
    paths = ordered(monkeypatch)
    data = fc.open(stored, features=["x", "number"], cache_dir=tmp_path)
    launch(monkeypatch, 2, 2, 6)
    numbers(own(data, Sampler(data, window=1)))
    read = {index // ROWS for rank in (2, 3) for index in Sampler(data, window=1, rank=rank, num_replicas=6)}
    assert len(paths) == len(read) == SHARDS / 3


def test_a_window_that_does_not_fit_is_read_all_the_same(stored, tmp_path, caplog):
    data = fc.open(stored, features=["x", "number"], cache_dir=tmp_path, cache_size=2 * ROWS * CHUNK)
    assert sorted(numbers(own(data, Sampler(data, window=4)))) == list(range(COUNT))
    assert caplog.text.count("lower the sampler's window") == 1


def stalled_fetcher(bucket, batches, folder):
    """Takes batches until there is a fetcher, whose first requests then get no answer."""
    seen = numbers(batches, 5)
    (fetcher,) = fetchers()
    fetcher.suspend()
    bucket.proxy.set(stall=1, only="/x/", limit=2)
    fetcher.resume()
    faults = []
    until(lambda: faults.extend(r for r in bucket.proxy.requests() if r.fault) or len(faults) == 2)
    assert list(folder.glob("featcache/*.part"))
    return seen, fetcher


def test_a_killed_fetcher_is_replaced_and_a_fork_does_not_end_it(bucket, ds, tmp_path):
    batches = iter(shuffled(ds()))
    seen, fetcher = stalled_fetcher(bucket, batches, tmp_path)
    if not (child := os.fork()):
        del batches
        gc.collect()
        os._exit(0)
    os.waitpid(child, 0)
    assert fetchers() == [fetcher]
    fetcher.kill()
    until(lambda: fetcher.status() == psutil.STATUS_ZOMBIE and fetcher.num_threads() == 1)
    seen += numbers(batches, 1)
    until(lambda: len(copies(tmp_path)) == SHARDS)
    assert sorted(seen + numbers(batches)) == list(range(COUNT))
    assert not list(tmp_path.glob("featcache/*.part"))


def test_training_does_not_wait_for_a_fetcher_that_hangs(bucket, ds, monkeypatch):
    monkeypatch.setattr("featcache.dataset.remote.fetcher.PATIENCE", 0.2)
    data = ds()[: 4 * ROWS]
    batches = iter(own(data, Sampler(data, window=1)))
    seen = numbers(batches, 5)
    fetchers()[0].suspend()
    assert sorted(seen + numbers(batches)) == list(range(4 * ROWS))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}, None])
def test_a_dropped_pass_ends_its_fetcher(ds, options):
    batches = stock(ds()) if options is None else loader(ds(), 4, shuffle=True, **options)
    begun = iter(batches)
    numbers(begun, 6)
    assert fetchers()
    del begun
    assert not fetchers()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_fetcher_ends_with_its_parent(bucket, tmp_path, ending):
    script = (
        "import featcache as fc, sys, time; ds = fc.open(sys.argv[1], cache_dir='.', prefetch=True); time.sleep(99)"
    )
    bucket.proxy.set(stall=1, only="/shards/")
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script, bucket.url], cwd=tmp_path, env=variables) as parent:
        until(lambda: list(tmp_path.glob("featcache/*.part")))
        (fetcher,) = fetchers(psutil.Process(parent.pid))
        parent.send_signal(ending)

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return fetcher.status() == psutil.STATUS_ZOMBIE
        return True

    until(has_ended)


def test_faults_on_the_way_give_no_wrong_value(bucket, ds, tmp_path):
    batches = iter(shuffled(ds()))
    seen = numbers(batches, 5)
    bucket.proxy.set(flip=0.3, cut=0.2, busy=0.2, only="/x/")
    until(lambda: len(copies(tmp_path)) == SHARDS)
    assert {r.fault for r in bucket.proxy.requests()} == {"", "flip", "cut", "busy"}
    bucket.proxy.set()
    assert sorted(seen + numbers(batches)) == list(range(COUNT))


@pytest.mark.parametrize("harm", ["remove", "cut", "index", "chunk"])
def test_damage_at_the_source_is_named_by_the_read(stored, tmp_path, harm):
    shutil.copytree(stored, tmp_path / "mount")
    data = fc.open(tmp_path / "mount", features=["x", "number"], cache_dir=tmp_path)[: 3 * ROWS]
    order = list(Sampler(data, window=1))
    first = values(order[-1] // ROWS * ROWS).tobytes()
    (path,) = [path for path in tmp_path.glob("mount/shards/*/x/c*") if first in path.read_bytes()]
    sound = path.read_bytes()
    harmed = {"cut": sound[:-99], "index": sound[:-9] + b"x" + sound[-8:], "chunk": sound[:99] + b"??" + sound[101:]}
    path.unlink() if harm == "remove" else path.write_bytes(harmed[harm])
    with pytest.raises(fc.CorruptError, match=path.parent.parent.name):
        numbers(own(data, Sampler(data, window=1)))
    path.write_bytes(sound)
    assert numbers(own(data, Sampler(data, window=1))) == order


def test_damaged_copies_are_never_served(stored, tmp_path):
    data = fc.open(stored, features=["x", "number"], cache_dir=tmp_path, prefetch=True)
    until(lambda: len(copies(tmp_path)) == SHARDS)
    swapped, other, cut, zeroed, flipped, no_index, *_ = copies(tmp_path)
    swapped.write_bytes(other.read_bytes())
    os.truncate(cut, 999)
    for path, offset, length in ((zeroed, 0, 3 * CHUNK), (flipped, 99, 2), (no_index, -99, 40)):
        with path.open("r+b") as file:
            file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
            file.write(b"\0" * length)
    assert numbers(loader(data, 16)) == list(range(COUNT))
    shutil.rmtree(tmp_path / "featcache")
    assert numbers(loader(data, 16)) == list(range(COUNT))


def test_a_full_disk_costs_only_speed(stored, tmp_path, caplog):
    resource = pytest.importorskip("resource")
    data = fc.open(stored, features=["x", "number"], cache_dir=tmp_path)
    batches = iter(own(data, Sampler(data, window=1)))
    seen = numbers(batches, 5)
    fetchers()[0].rlimit(resource.RLIMIT_FSIZE, (CHUNK * 8,) * 2)
    assert sorted(seen + numbers(batches)) == list(range(COUNT))
    assert caplog.text.count("Cannot prefetch") == 1
    assert not list(tmp_path.glob("featcache/*.part"))
