import os
import types

import psutil
import pytest

from featcache import machine
from featcache.machine import memory_limit, usable_cores, usable_memory

G = 1 << 30
NO_LIMIT_V1 = 9223372036854771712


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """A machine of 64 cores and 256 GB, 200 of them free, where this process holds 1 GB; call it to add cgroups."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=256 * G, available=200 * G))
    monkeypatch.setattr(psutil.Process, "children", lambda self, recursive: [])
    monkeypatch.setattr(psutil.Process, "memory_full_info", lambda self: types.SimpleNamespace(uss=G, rss=G))

    def make(version, path, files, root="/"):
        top = tmp_path / "sys fs"
        mount = str(top).replace(" ", r"\040")
        if version == 2:
            (tmp_path / "cgroup").write_text(f"0::{path}\n")
            mounts = [f"30 23 0:26 {root} {mount} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"]
        else:
            (tmp_path / "cgroup").write_text(f"5:cpuset:/other\n4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/\n")
            mounts = [
                f"33 32 0:30 {root} {mount}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
                f"36 32 0:33 {root} {mount}/memory rw - cgroup cgroup rw,memory",
                f"42 32 0:39 / {mount}/unified rw - cgroup2 cgroup2 rw",
            ]
        (tmp_path / "mountinfo").write_text("\n".join(["22 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts, ""]))
        for name, content in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{content}\n")

    return make


def test_this_machine():
    assert 1 <= usable_cores() <= os.cpu_count()
    assert 0 < usable_memory() <= memory_limit() <= psutil.virtual_memory().total


def test_without_cgroups_the_machine_is_the_limit(fake):
    assert (usable_cores(), memory_limit(), usable_memory()) == (64, 256 * G, 201 * G)
    assert (usable_cores(4), memory_limit(4), usable_memory(4)) == (16, 64 * G, 201 * G // 4)
    assert usable_cores(100) == 1


def test_version_2_takes_the_least_over_the_ancestors(fake):
    files = {"a/memory.max": 16 * G, "a/b/memory.max": "max", "a/b/c/memory.max": 32 * G, "a/x/memory.max": G}
    fake(2, "/a/b/c", {**files, "a/cpu.max": "max 100000", "a/b/cpu.max": "350000 100000"})
    assert (usable_cores(), memory_limit(), usable_memory()) == (4, 16 * G, 16 * G)
    assert (usable_cores(2), memory_limit(2)) == (2, 8 * G)


def test_the_throttling_limit_counts_too(fake):
    fake(2, "/", {"memory.max": "max", "memory.high": 4 * G, "cpu.max": "10000 100000"})
    assert (usable_cores(), memory_limit()) == (1, 4 * G)


def test_what_others_hold_is_taken_off_but_the_page_cache_is_not(fake):
    stat = f"anon {11 * G}\nfile {5 * G}\nshmem {G}\nactive_file {G}\ninactive_file {3 * G}"
    fake(
        2, "/a/b", {"a/memory.max": 16 * G, "a/memory.current": 16 * G, "a/memory.stat": stat, "a/b/memory.max": 8 * G}
    )
    assert (memory_limit(), usable_memory()) == (8 * G, 5 * G)


def test_version_1(fake):
    files = {
        "memory/memory.limit_in_bytes": NO_LIMIT_V1,
        "memory/job/memory.limit_in_bytes": 10 * G,
        "memory/job/memory.usage_in_bytes": 9 * G,
        "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {5 * G}\ntotal_active_file {G}",
        "memory/job/step/memory.limit_in_bytes": NO_LIMIT_V1,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/job/cpu.cfs_quota_us": 300000,
        "cpu/job/cpu.cfs_period_us": 50000,
    }
    fake(1, "/job/step", files)
    assert (usable_cores(), memory_limit(), usable_memory()) == (6, 10 * G, 8 * G)


def test_a_container_sees_its_own_cgroup_at_the_top(fake):
    files = {"memory/memory.limit_in_bytes": NO_LIMIT_V1, "memory/memory.stat": f"hierarchical_memory_limit {2 * G}"}
    fake(1, "/docker/abc", files, root="/docker/abc")
    assert memory_limit() == 2 * G


def test_unreadable_values_are_passed_over(fake):
    fake(2, "/../gone", {"memory.max": "", "cpu.max": "0 0", "memory.current": "?"})
    assert (usable_cores(), memory_limit()) == (64, 256 * G)


def test_a_slurm_task_keeps_its_own_cgroup_whole(fake):
    fake(2, "/job_1/task_0", {"job_1/memory.max": 64 * G, "job_1/task_0/memory.max": 12 * G})
    assert (memory_limit(4), memory_limit(8)) == (12 * G, 8 * G)


@pytest.mark.parametrize(
    ("variables", "local", "cores", "memory"),
    [
        ({"CPUS_ON_NODE": 8, "MEM_PER_NODE": 4096}, 1, 8, 4 * G),
        ({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 2, "MEM_PER_CPU": 1024}, 4, 2, 2 * G),
        ({"CPUS_PER_TASK": 3, "MEM_PER_CPU": 1024}, 1, 3, 3 * G),
        ({"CPUS_ON_NODE": 128, "MEM_PER_NODE": 0}, 1, 64, 256 * G),
    ],
)
def test_slurm_without_cgroups(fake, monkeypatch, variables, local, cores, memory):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (usable_cores(local), memory_limit(local)) == (cores, memory)
    assert usable_memory(local) == min(memory, 201 * G)


def test_cores_that_the_launcher_bound_are_not_divided_again(fake, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64 if pid else 16))
    assert usable_cores(4) == 16
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    assert usable_cores(4) == 4
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "64")
    assert usable_cores(4) == 16


def test_windows_and_macos_have_no_sched_getaffinity(fake, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: [0, 1, 2], raising=False)
    assert usable_cores() == 3
    monkeypatch.delattr(psutil.Process, "cpu_affinity")
    assert (usable_cores(), usable_cores(2)) == (10, 5)
