"""Whole shards fetched in the background: when that starts, and what it takes."""

import contextlib
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import featcache as fc
from featcache.torch import BudgetSampler, Sampler, loader
from tests.storage.prefetch.helpers import (
    CHUNK,
    COUNT,
    ROWS,
    SHARDS,
    STOP,
    begin_with,
    copies,
    numbers,
    own,
    shuffled,
    stock,
    stopped_fetchers,
    until,
    values,
    whole_files,
)
from tests.storage.test_disk_cache import disk_use

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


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
    begin_with(monkeypatch, STOP)
    passes = []
    for rank in range(2):
        launch(monkeypatch, rank, 2, 2)
        passes.append(iter(shuffled(ds())))
        numbers(passes[-1], 5)
    for fetcher in stopped_fetchers(2):
        fetcher.resume()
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


def test_the_windows_that_accelerate_skips_are_not_fetched(stored, tmp_path, monkeypatch):
    skip_first_batches = pytest.importorskip("accelerate").skip_first_batches
    paths = ordered(monkeypatch)
    data = fc.open(stored, features=["x", "number"], cache_dir=tmp_path)
    batches = torch.utils.data.DataLoader(data, 4, sampler=Sampler(data, window=1))
    assert len(numbers(skip_first_batches(batches, 9 * ROWS // 4))) == 3 * ROWS
    assert len(paths) == 3
