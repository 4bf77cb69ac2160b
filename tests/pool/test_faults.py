"""Every stage at which a build can go wrong, by every way to go wrong."""

import json
import os
import re
import signal
import socket
import sys

import psutil
import pytest

import featcache as fc

# The stages that are featcache's own are broken from the job's file, whose import the workers inherit.
JOB = """
import errno
from featcache.format import manifest, receipt, shard_writer

def strike(stage):
    wanted, fault, times = os.environ.get("FAULT", "  ").split(" ")
    if stage == wanted and (times == "always" or first_time("fault")):
        if fault == "raise":
            raise RuntimeError("the job is out of luck")
        if fault == "full":
            raise OSError(errno.ENOSPC, "No space left on device")
        if fault == "hang":
            time.sleep(600)
        os._exit(0) if fault == "exit" else os.kill(os.getpid(), getattr(signal, fault))

def breaking(owner, name, stage):
    real = getattr(owner, name)
    def broken(*args, **options):
        strike(stage)
        return real(*args, **options)
    setattr(owner, name, broken)

breaking(shard_writer.ShardWriter, "add", "writing")
breaking(receipt.Receipt, "write", "committing")
breaking(manifest.pq.ParquetWriter, "write_table", "indexing")

@dataclass
class job(fc.Job):
    version = 1

    def inputs(self):
        return ["a", "b", "c", "d"]

    def setup(self):
        strike("setup")

    def samples(self, name):
        for number in range(5):
            if (name, number) == ("b", 3):
                strike("listing")
            yield fc.Sample(f"{name}{number}", (name, number))

    def compute(self, data):
        if data == ("c", 2):
            strike("compute")
        called(*data)
        return {"square": data[1] ** 2}
"""
ALL = [(f"{name}{number}", {"square": number**2}) for name in "abcd" for number in range(5)]
DEATHS = ["SIGKILL", "SIGSEGV", "exit"]


def build(project, fault, *args, status=0):
    project.write(JOB)
    timeout = ["--timeout", 0.3 if fault.startswith("setup") else 2] if " hang " in fault else []
    return project.build("--workers", 2, *timeout, *args, env={"FAULT": fault}, status=status)


@pytest.mark.parametrize(
    ("stage", "fault"),
    [(stage, fault) for stage in ("setup", "listing", "compute", "writing", "committing") for fault in DEATHS]
    + [("setup", "raise"), ("setup", "hang"), ("listing", "hang"), ("compute", "hang"), ("compute", "SIGTERM")],
)
def test_a_worker_that_dies_once_is_replaced(project, stage, fault):
    result = build(project, f"{stage} {fault} once")
    assert (project.folder / "once-fault").exists()
    assert project.contents() == ALL
    assert "worker" in result.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("SIGKILL", "SIGKILL"), ("SIGSEGV", "segfault"), ("exit", "status 0"), ("hang", "--timeout"), ("raise", "luck")],
)
def test_a_sample_that_always_fails_fails_alone(project, fault, cause):
    result = build(project, f"compute {fault} always", status=1)
    assert "c2" in result.stderr and cause in result.stderr and "--max-failures 1" in result.stderr
    assert not (project.cache / "manifest.parquet").exists()
    with pytest.raises(fc.BuildError, match="c2"):
        fc.index(project.cache)
    assert fc.index(project.cache, max_failures="5%").failures == 1
    assert project.contents() == [row for row in ALL if row[0] != "c2"]

    project.calls()
    project.build()
    assert project.calls() == {"c 2": 1}
    assert project.contents() == ALL


@pytest.mark.parametrize("fault", ["SIGSEGV", "raise"])
def test_a_listing_that_always_fails_fails_its_input(project, fault):
    build(project, f"listing {fault} always", "--max-failures", 1)
    assert project.contents() == [row for row in ALL if row[0][0] != "b"]
    (failure,) = json.loads(project.run("info", "cache", "--json", "--failures").stdout)["failed"]
    assert (failure["key"], failure["input"]) == (None, "b")
    project.calls()
    project.build()
    assert {call[0] for call in project.calls()} == {"b"}
    assert project.contents() == ALL


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("setup raise always", 'raise RuntimeError("the job is out of luck")'),
        ("setup SIGSEGV always", "setup fails in every worker"),
        ("writing SIGKILL always", "keep dying"),
        ("committing exit always", "keep dying"),
        ("writing full once", "The disk is full"),
        ("indexing full once", "The disk is full"),
    ],
)
def test_a_fault_that_no_retry_mends_stops_the_build_and_a_rerun_finishes(project, fault, message):
    result = build(project, fault, status=1)
    assert message in result.stderr and not re.search("featcache/(builder|pool|worker|job)", result.stderr)
    project.build()
    assert project.contents() == ALL


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGTERM"])
def test_a_kill_while_indexing_leaves_no_manifest_and_loses_nothing(project, fault):
    build(project, f"indexing {fault} once", status={"SIGKILL": -9, "SIGTERM": 143}[fault])
    with pytest.raises(fc.CacheError, match="not indexed"):
        fc.open(project.cache)
    project.calls()
    project.build()
    assert project.contents() == ALL and not project.calls()


def test_an_exception_is_recorded_with_its_key_input_and_traceback(project):
    build(project, "compute raise always", status=1)
    facts = json.loads(project.run("info", "cache", "--json").stdout)
    assert (facts["samples"], facts["failures"], facts["complete"]) == (19, 1, False)
    listing = project.run("info", "cache", "--failures").stdout
    assert "c2 (in c): RuntimeError: the job is out of luck" in listing and 'strike("compute")' in listing


def test_a_job_whose_first_attempts_all_fail_stops_at_once(project):
    project.write("""
        def job(number):
            called(number)
            time.sleep(0.01)
            return {"tracks": [1.0, {2}]}
    """)
    (project.folder / "numbers.json").write_text(json.dumps(list(range(20_000))))
    result = project.build("--inputs", "@numbers.json", status=1)
    assert "tracks[1]: set" in result.stderr and len(project.calls()) < 5000


def test_a_full_disk_is_named_and_a_rerun_finishes(project):
    project.write("""
        import resource

        @dataclass
        class job(fc.Job):
            def inputs(self):
                return list(range(8))

            def setup(self):
                if "FULL" in os.environ:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))

            def compute(self, number):
                return {"noise": np.random.default_rng(number).bytes(100_000)}
    """)
    assert "The disk is full" in project.build("--workers", 1, env={"FULL": 1}, status=1).stderr
    project.build()
    assert len(project.contents()) == 8


def test_a_lost_mount_stops_the_build_and_its_mount_point_stays_empty(project):
    project.write("""
        def job(number):
            if number == 5 and first_time("unmount"):
                os.rename("cache", "elsewhere")
            return {"number": number}
    """)
    (project.folder / "n.json").write_text(json.dumps(list(range(10))))
    assert "mounted" in project.build("--inputs", "@n.json", "--workers", 1, "--shard-size", 1, status=1).stderr
    assert not project.cache.exists()
    (project.folder / "elsewhere").rename(project.cache)
    project.build("--inputs", "@n.json")
    assert [sample["number"] for _, sample in project.contents()] == list(range(10))


def test_data_is_synced_before_its_receipt_is_written(project):
    project.write("""
        for name in ("fsync", "replace"):
            def spy(first, *rest, real=getattr(os, name), name=name):
                called(name, rest[0] if rest else os.readlink(f"/proc/self/fd/{first}"))
                return real(first, *rest)
            setattr(os, name, spy)

        def job(path):
            return {"x": np.ones(3)}
    """)
    project.build("--inputs", "job.py")
    events = project.lines()
    receipt = next(n for n, event in enumerate(events) if event.startswith("replace") and event.endswith(".receipt"))
    assert any(event.startswith("fsync") and event.endswith("/x/c.0.0") for event in events[:receipt])
    assert any(event.startswith("fsync") and event.endswith("/shards") for event in events[:receipt])


SLOW = """
@dataclass
class job(fc.Job):
    def inputs(self):
        return ["a"]

    def samples(self, name):
        return range(40)

    def compute(self, number):
        if number % 20 >= 10 and "STALL" in os.environ:
            called("stalled", os.getpid())
            time.sleep(600) if os.environ["STALL"] == "sleep" else sum(range(10**12))
        called(number)
        return {"number": number}
"""


def stalled(project, how="sleep", workers=2, **env):
    project.write(SLOW)
    process = project.start("--workers", workers, env={"STALL": how, **env})
    project.until(lambda: sum(line.startswith("stalled") for line in project.lines()) == workers)
    return process, process.children(recursive=True)


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


@pytest.mark.parametrize(
    ("number", "to_all"), [(signal.SIGINT, False), (signal.SIGTERM, False), (signal.SIGTERM, True)]
)
def test_a_signal_commits_what_is_computed(project, number, to_all):
    process, children = stalled(project)
    for target in [*children * to_all, process]:  # Slurm signals every process
        target.send_signal(number)
    assert process.wait(60) == 128 + number
    project.until(lambda: are_gone(children))
    project.calls()
    project.build()
    assert project.calls() == {str(number): 1 for number in [*range(10, 20), *range(30, 40)]}
    assert [sample["number"] for _, sample in project.contents()] == list(range(40))


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_worker(project):
    process, children = stalled(project, "spin", 1)
    process.send_signal(signal.SIGINT)
    while "Stopping" not in process.stdout.readline():
        pass
    project.until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    assert process.returncode in (130, -signal.SIGINT)
    project.until(lambda: are_gone(children))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_no_worker_outlives_a_killed_supervisor(project, start):
    process, children = stalled(project, "spin", 1, FEATCACHE_START=start, TMPDIR=str(project.folder))
    process.kill()
    project.until(lambda: are_gone(children))
    assert start == "spawn" or not list(project.folder.glob("featcache-*"))


def test_a_build_removes_the_temporary_files_of_a_killed_one_and_of_no_other(project):
    def build_beside():
        project.run("build", "other.py:job", "--inputs", "other.py", "--out", "other", env=variables)
        return set(project.folder.glob("featcache-*"))

    variables = {"TMPDIR": str(project.folder)}
    (project.folder / "other.py").write_text("def job(path):\n    return {'x': 1}\n")
    process, children = stalled(project, "spin", 1, FEATCACHE_START="spawn", **variables)
    (own,) = project.folder.glob("featcache-*")
    name, machine, rest = own.name.split("-", 2)
    elsewhere = own.with_name(f"{name}-{machine[::-1]}-{rest}")
    elsewhere.mkdir()
    assert build_beside() == {own, elsewhere}
    process.kill()
    process.wait()
    project.until(lambda: are_gone(children))
    assert own.exists()
    assert build_beside() == {elsewhere}


def test_the_build_outlives_the_process_that_workers_fork_from(project):
    project.write("""
        def job(number):
            if number == 3 and first_time("host"):
                os.kill(os.getppid(), signal.SIGKILL)
                time.sleep(600)
            return {"number": number}
    """)
    (project.folder / "n.json").write_text(json.dumps(list(range(10))))
    project.build("--inputs", "@n.json")
    assert [sample["number"] for _, sample in project.contents()] == list(range(10))


def test_a_slow_job_commits_by_the_clock_and_info_shows_its_node(project):
    project.write(SLOW + "from featcache.pool import supervisor\nsupervisor.COMMIT_SECONDS = 0.2\n")
    process = project.start("--workers", 1, env={"STALL": "sleep"})
    project.until(lambda: any(line.startswith("stalled") for line in project.lines()))
    project.until(lambda: "samples   10 " in project.run("info", "cache").stdout)
    first, *_, last = project.run("info", "cache").stdout.splitlines()
    assert "with 1 node running" in first and f"running on {socket.gethostname()} (pid {process.pid})" in last
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    project.calls()
    project.build()
    assert len(project.calls()) == 30


def test_no_sample_is_blamed_for_a_worker_that_wears_out(project):
    project.write("""
        SEEN = []

        def job(number):
            SEEN.append(number)
            if len(SEEN) > 6:
                os.abort()
            return {"number": number}
    """)
    (project.folder / "n.json").write_text(json.dumps(list(range(20))))
    project.build("--inputs", "@n.json", "--workers", 1)
    assert [sample["number"] for _, sample in project.contents()] == list(range(20))


def test_a_batch_that_kills_its_worker_is_narrowed_to_one_sample(project):
    project.write("""
        @dataclass
        class job(fc.Job):
            batch_size: int = 4

            def inputs(self):
                return list(range(40))

            def compute_batch(self, items):
                if 13 in items:
                    os._exit(1)
                if 22 in items:
                    raise ValueError("not 22")
                if 30 in items:
                    raise fc.Skip("not 30")
                called(len(items))
                return [{"number": number} for number in items]
    """)
    project.build("--workers", 1, "--max-failures", 2)
    assert [sample["number"] for _, sample in project.contents()] == [n for n in range(40) if n not in (13, 22, 30)]
    assert max(map(int, project.calls())) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the supervisor forked")
def test_a_sigterm_in_the_middle_of_a_fork_stops_the_build(project):
    project.write("""
        import os, signal, time

        os.register_at_fork(after_in_parent=lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(0.01)))

        def job(path):
            return {"n": 1}
    """)
    result = project.build("--inputs", "job.py", "--workers", 1, status=143, cold=True)
    assert "Traceback" not in result.stderr
