"""Reading a finished cache from a server: its requests, its workers, its local copies."""

import os
import pickle
import random
import shutil
import subprocess
import sys

import pytest

import featcache as fc
from tests.storage import jobs

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def served(request, built):
    """Copies the cache to a server object by object, as `aws s3 sync` would."""

    def serve(kind):
        place = request.getfixturevalue(kind)
        place.put(built)
        place.proxy.set()
        return place

    return serve


def epoch(dataset, seed=0, shift=0):
    order = random.Random(seed).sample(range(jobs.COUNT), jobs.COUNT)
    for first in range(0, jobs.COUNT, 32):
        batch = order[first : first + 32]
        assert all(jobs.same(sample, index + shift) for sample, index in zip(dataset.__getitems__(batch), batch))


def loader_epoch(dataset, start_method):
    torch = pytest.importorskip("torch")
    order = random.Random(0).sample(range(jobs.COUNT), jobs.COUNT)
    options = {"num_workers": 2, "multiprocessing_context": start_method, "collate_fn": list}
    batches = torch.utils.data.DataLoader(dataset, 16, sampler=order, **options)
    samples = [sample for batch in batches for sample in batch]
    assert len({sample.pop("process") for sample in samples} - {os.getpid()}) == 2
    assert [jobs.same(sample, index) for sample, index in zip(samples, order)] == [True] * jobs.COUNT


@pytest.mark.parametrize("kind", ["s3", "gcs", "web"])
def test_requests_of_open_and_of_reads(served, kind):
    place = served(kind)
    dataset = fc.open(place.url)
    assert (len(dataset), dataset.features) == (jobs.COUNT, ["fixed", "ragged"])
    (request,) = place.proxy.requests()
    assert (request.method, "manifest.parquet" in request.target) == ("GET", True)
    epoch(dataset)

    place.proxy.set(latency=0.3)
    apart = range(0, jobs.COUNT, 10)
    assert all(map(jobs.same, dataset.__getitems__(apart), apart))
    requests = place.proxy.requests()
    assert [(r.method, r.range[:6]) for r in requests] == [("GET", "bytes=")] * len(apart) * jobs.ARRAYS
    assert max(r.in_flight for r in requests) > len(apart)
    assert sum(r.received for r in requests) < 1.5 * sum(a.nbytes for i in apart for a in jobs.expected(i).values())

    place.proxy.set()
    assert all(map(jobs.same, dataset.__getitems__([3, 1, 2, 0]), [3, 1, 2, 0]))
    assert len(place.proxy.requests()) == jobs.ARRAYS
    narrow = fc.open(place.url, features=["fixed"])
    place.proxy.set()
    assert list(narrow[50]) == ["fixed"]
    assert len(place.proxy.requests()) == 1


@pytest.mark.parametrize("kind", ["s3", "web"])
def test_training_through_faults_is_exact(served, kind, tmp_path, short_pauses):
    place = served(kind)
    place.proxy.set(latency=0.002, busy=0.08, throttle=0.04, cut=0.08, drop=0.04)
    dataset = fc.open(place.url, cache_dir=tmp_path, cache_size="60K", transform=jobs.process_id)
    assert dataset.filter(odd=True).key(1) == "s3"
    loader_epoch(dataset, "fork")
    assert {r.fault for r in place.proxy.requests()} == {"", "busy", "throttle", "cut", "drop"}
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*")) <= 60 << 10


@pytest.mark.parametrize(("kind", "start_method"), [("s3", "fork"), ("s3", "spawn"), ("gcs", "fork")])
def test_workers_after_use_in_the_parent_share_a_cache_dir(served, kind, start_method, tmp_path):
    place = served(kind)
    dataset = fc.open(place.url, cache_dir=tmp_path, transform=jobs.process_id)
    assert dataset["s5"]["process"] == os.getpid()
    loader_epoch(dataset, start_method)
    assert place.proxy.requests()
    loader_epoch(dataset, start_method)
    assert place.proxy.requests() == []
    epoch(fc.open(place.url))


def test_another_rank_opens_and_then_needs_no_request(served, tmp_path):
    place = served("s3")
    first = fc.open(place.url, cache_dir=tmp_path)
    epoch(first)
    tags = first.tags
    for second in (fc.open(place.url, cache_dir=tmp_path), pickle.loads(pickle.dumps(first))):
        place.proxy.set()
        epoch(second, seed=1)
        assert second.tags == tags
        assert place.proxy.requests() == []


def test_damaged_local_copies_are_fetched_again(served, tmp_path):
    place = served("s3")
    dataset = fc.open(place.url, cache_dir=tmp_path)
    epoch(dataset)
    assert dataset.key(7) == "s7"
    for path in tmp_path.glob("*/*"):
        data = bytearray(path.read_bytes())
        data[-5] ^= 1
        path.write_bytes(data)
    dataset = fc.open(place.url, cache_dir=tmp_path)
    place.proxy.set()
    epoch(dataset)
    assert dataset.key(7) == "s7"
    assert 0 < len(place.proxy.requests()) < jobs.COUNT / 2


def test_a_cache_rebuilt_under_the_same_url(served, tmp_path):
    place = served("s3")
    old = fc.open(place.url, cache_dir=tmp_path / "local")
    uncached = fc.open(place.url)
    epoch(old)
    place.fs().rm(place.url, recursive=True)
    fc.build(jobs.Numbers(shift=7), tmp_path / "new", workers=1, shard_size="40K")
    place.put(tmp_path / "new")
    epoch(fc.open(place.url, cache_dir=tmp_path / "local"), shift=7)
    epoch(old)
    with pytest.raises(fc.CorruptError, match="is missing"):
        uncached[0]
    with pytest.raises(fc.CacheError, match="rebuilt"):
        pickle.loads(pickle.dumps(old))


@pytest.mark.parametrize("tool", ["cp -r", "rsync -r"])
def test_a_copied_and_read_only_cache(built, tmp_path, tool):
    if not shutil.which(tool.split()[0]) or sys.platform == "win32":
        pytest.skip(f"needs {tool}")
    copy = tmp_path / "copy"
    subprocess.run([*tool.split(), f"{built}/.", copy], check=True)
    paths = sorted([copy, *copy.rglob("*")])
    for path in paths:
        path.chmod(0o555)
    try:  # root may write all the same, so the times are the proof
        before = [path.stat().st_mtime_ns for path in paths]
        epoch(fc.open(copy))
        epoch(fc.open(copy, cache_dir=tmp_path / "local"))
        assert [path.stat().st_mtime_ns for path in sorted([copy, *copy.rglob("*")])] == before
    finally:
        for path in paths:
            path.chmod(0o755)
