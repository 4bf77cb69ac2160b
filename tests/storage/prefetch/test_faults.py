"""Prefetching that fails or is cut short gives no wrong value, holds up no training and leaves no process."""

import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import featcache as fc
from featcache.torch import Sampler, loader
from tests.storage.prefetch.helpers import (
    CHUNK,
    COUNT,
    ROWS,
    SHARDS,
    STOP,
    begin_with,
    copies,
    fetchers,
    numbers,
    own,
    shuffled,
    stock,
    stopped_fetchers,
    until,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_a_killed_fetcher_is_replaced_and_a_fork_does_not_end_it(bucket, ds, tmp_path, monkeypatch):
    begin_with(monkeypatch, STOP)
    batches = iter(shuffled(ds()))
    seen = numbers(batches, 5)
    (fetcher,) = stopped_fetchers(1)
    begin_with(monkeypatch, "pass")
    bucket.proxy.set(stall=1, only="/x/", limit=2)
    fetcher.resume()
    stalled = []
    until(lambda: stalled.extend(r for r in bucket.proxy.requests() if r.fault) or len(stalled) == 2)
    assert list(tmp_path.glob("featcache/*.part"))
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
    begin_with(monkeypatch, STOP)
    data = ds()[: 4 * ROWS]
    batches = iter(own(data, Sampler(data, window=1)))
    seen = numbers(batches, 5)
    stopped_fetchers(1)
    assert sorted(seen + numbers(batches)) == list(range(4 * ROWS))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}, None])
def test_a_dropped_pass_ends_its_fetcher(ds, options, monkeypatch):
    begin_with(monkeypatch, STOP)
    batches = stock(ds()) if options is None else loader(ds(), 4, shuffle=True, **options)
    begun = iter(batches)
    numbers(begun, 6)
    assert fetchers()
    del begun
    assert not fetchers()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_fetcher_ends_with_its_parent(bucket, tmp_path, ending):
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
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


def test_faults_on_the_way_give_no_wrong_value(bucket, ds, tmp_path, monkeypatch):
    begin_with(monkeypatch, STOP)
    batches = iter(shuffled(ds()))
    seen = numbers(batches, 5)
    bucket.proxy.set(flip=0.2, cut=0.2, busy=0.3, only="/x/")
    stopped_fetchers(1)[0].resume()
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


def test_a_full_disk_costs_only_speed(stored, tmp_path, caplog, monkeypatch):
    begin_with(monkeypatch, f"resource.setrlimit(resource.RLIMIT_FSIZE, {(CHUNK * 8,) * 2})")
    data = fc.open(stored, features=["x", "number"], cache_dir=tmp_path)
    assert sorted(numbers(own(data, Sampler(data, window=1)))) == list(range(COUNT))
    assert caplog.text.count("Cannot prefetch") == 1
    assert not list(tmp_path.glob("featcache/*.part"))


@pytest.mark.parametrize("fault", ["refused", "crashes"])
def test_a_fetcher_that_cannot_work_costs_one_warning(ds, caplog, monkeypatch, fault):
    refuse = "import featcache as fc, featcache.storage.remote as r; r.RemoteStore.read = lambda *_: fc.open('')"
    begin_with(monkeypatch, refuse if fault == "refused" else "os._exit(3)")
    data = ds()[: 3 * ROWS]
    assert sorted(numbers(own(data, Sampler(data, window=1)))) == list(range(3 * ROWS))
    assert caplog.text.count("Cannot prefetch") == 1


def test_copies_that_are_evicted_while_they_are_read(stored, tmp_path):
    data = fc.open(stored, features=["x", "number"], cache_dir=tmp_path, prefetch=True)
    until(lambda: len(list(tmp_path.glob("featcache/*.data"))) == 2 * SHARDS)
    batches = iter(loader(data, 16))
    seen = numbers(batches, 2)
    fc.open(stored, cache_dir=tmp_path, cache_size=1)[0]
    assert not copies(tmp_path)
    assert seen + numbers(batches) == list(range(COUNT))


def test_prefetch_true_warns_of_a_missing_file_without_a_loader(bucket, ds, caplog):
    lost = next(bucket.folder.glob("shards/*/x/c*"))
    lost.unlink()
    data = ds(prefetch=True)
    until(lambda: f"{lost.parent.parent.name}/x/{lost.name} is missing" in caplog.text)
    del data
    until(lambda: not fetchers())
