"""The build benchmark finds a length that lasts, in few tries, and stays within the disk."""

import pytest

from benchmarks import build
from benchmarks.peers.adapters import Featcache
from benchmarks.peers.workloads import Workload


@pytest.mark.parametrize(("fixed", "rate"), [(0.05, 2e6), (0.3, 5e3), (2.0, 1e5), (0.5, 500)])
@pytest.mark.parametrize("size", [100, 10**6])
def test_only_the_last_build_is_long(monkeypatch, tmp_path, fixed, rate, size):
    tried = []

    def build_once(adapter, counts):
        samples = len(adapter.workload)
        tried.append(build.Timed(samples, fixed + samples / rate, samples * size))
        return tried[-1]

    monkeypatch.setattr(build, "build_once", build_once)
    monkeypatch.setattr(build.shutil, "disk_usage", lambda _: type("Usage", (), {"free": 40e9}))
    last = build.long_build(Featcache, Workload("any", "", 8, 128, 128, {}, size), tmp_path, 20)
    assert last.size < 40e9 and (20 <= last.seconds < 25 or last.size > 20e9)
    assert sum(timed.seconds for timed in tried[:-1]) < 20
