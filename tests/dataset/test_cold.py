import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import featcache as fc
from featcache.dataset.local import files
from tests.format.samples import exact


@pytest.mark.skipif(sys.platform != "linux", reason="reads are announced only on Linux")
@pytest.mark.parametrize("read", [lambda ds, rows: ds.columns(rows), lambda ds, rows: ds.__getitems__(rows)])
def test_a_cold_batch_announces_its_chunks_and_a_warm_one_does_not(read, tmp_path, monkeypatch):
    def job(number):
        return {"fixed": np.full(8, number, np.uint8), "ragged": np.full(8 + number, 100 + number, np.uint8)}

    fc.build(job, tmp_path, inputs=range(40), workers=0, codec="none")
    for file in Path(tmp_path).rglob("c.*"):
        file.read_bytes()
    announced = []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, at, size, _: announced.append(os.pread(file, size, at)))
    ds = fc.open(tmp_path)
    read(ds, [30, 7])
    wanted = [value.tobytes() for number in (30, 7) for value in job(number).values()]
    assert len(announced) == 4 and all(any(value in chunk for chunk in announced) for value in wanted)
    for _ in range(200):
        read(ds, [30, 7])
    assert len(announced) < 400


def numbered(number):
    return {"fixed": np.full(8, number, np.uint8), "ragged": np.full(8 + number % 5, number, np.uint8)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads are announced only on Linux")
def test_a_loader_announces_the_next_batch_too(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from featcache.torch import loader

    fc.build(numbered, tmp_path, inputs=range(40), workers=0)
    ds = fc.open(tmp_path, features="fixed")
    first, second, *_ = (batch["fixed"][:, 0].tolist() for batch in loader(ds, 4, shuffle=True))
    announced = []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, at, *_: announced.append(os.pread(file, 1, at)[0]))
    next(iter(loader(fc.open(tmp_path, features="fixed"), 4, shuffle=True)))
    assert sorted(announced) == sorted(first + second)


@pytest.fixture
def slow_mount(monkeypatch):
    """Each read waits, whatever was announced. Gives the threads that have read."""
    threads = set()

    def slowly(read):
        def wait_and_read(*arguments):
            threads.add(threading.get_ident())
            time.sleep(0.002)
            return read(*arguments)

        return wait_and_read

    for name in ("read_at", "read_into"):
        monkeypatch.setattr(files, name, slowly(getattr(files, name)))
    return threads


def test_threads_read_a_mount_that_waits_for_each_read(tmp_path, slow_mount):
    fc.build(numbered, tmp_path, inputs=range(40), workers=0)
    ds = fc.open(tmp_path)
    for rows in np.random.default_rng(0).integers(40, size=(3, 16)).tolist():
        assert exact(list(ds.__getitems__(rows))) == exact(list(map(numbered, rows)))
        assert ds.columns(rows)["fixed"][:, 0].tolist() == rows
    assert len(slow_mount) > 4

    (file,) = tmp_path.rglob("fixed/c.*")
    data = file.read_bytes()
    file.write_bytes(data[: 7 * 12] + b"?" + data[7 * 12 + 1 :])
    with pytest.raises(fc.CorruptError, match=r"'7'.*fails its checksum"):
        ds.columns(range(16))


@pytest.mark.skipif(sys.platform != "linux", reason="reads are announced only on Linux")
def test_a_mount_that_heeds_announcements_is_seldom_tried_without_them(tmp_path, monkeypatch):
    fc.build(numbered, tmp_path, inputs=range(40), workers=0)
    announced, waited = set(), []

    def read(file, buffers, at):
        if at not in announced:
            waited.append(at)
            time.sleep(1e-5)
        announced.discard(at)
        return os.preadv(file, buffers, at)

    monkeypatch.setattr(os, "posix_fadvise", lambda file, at, *_: announced.add(at))
    monkeypatch.setattr(files, "read_into", read)
    ds = fc.open(tmp_path, features="fixed")
    for _ in range(300):
        ds.__getitems__(range(8))
    assert len(waited) <= 8 * 6  # A fixed spell of 16 batches would leave about a hundred batches waiting.


def test_more_shards_than_may_be_open(tmp_path):
    fc.build(numbered, tmp_path, inputs=range(70), workers=0, shard_size=1)
    assert len(list(tmp_path.rglob("c.*"))) > 128
    ds = fc.open(tmp_path)
    for seed in range(3):
        rows = np.random.default_rng(seed).permutation(70).tolist()
        assert exact([ds[row] for row in rows]) == exact(list(map(numbered, rows)))
        assert ds.columns(rows)["fixed"][:, 0].tolist() == rows
