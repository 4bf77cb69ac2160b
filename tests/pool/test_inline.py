"""`workers=0`: the job runs in the calling process."""

import os
import random
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import featcache as fc
from featcache.job.generators import find_generators, seeded_states

RANDOM = """
    import random

    class job(fc.Job):
        def inputs(self):
            return range(4)

        def setup(self):
            self.shift = np.random.rand()

        def samples(self, n):
            return [fc.Sample(f"{n}-{i}", i, {"odd": i % 2}) for i in range(3)]

        def select(self, table):
            return np.arange(len(table)) != 4

        def compute(self, i):
            called("compute")
            if os.path.exists("stop") and not first_time(i):
                raise ValueError("not now")
            return {"x": np.array([self.shift, random.random(), np.random.rand(), fc.rng().random()])}
"""


def test_a_job_that_will_not_pickle_runs_on_the_calling_thread(tmp_path, capsys):
    lock = threading.Lock()

    def job(held):
        with lock:
            print("at", held[0])
            return {"n": held[0], "pid": os.getpid(), "thread": threading.current_thread().name}

    report = fc.build(job, tmp_path, inputs=[[0], [1]], workers=0, max_memory="1M", timeout=1e-6)
    assert (report.computed, report.complete) == (2, True)
    assert list(fc.open(tmp_path)) == [{"n": n, "pid": os.getpid(), "thread": "MainThread"} for n in range(2)]
    printed, said = capsys.readouterr()
    assert printed == "at 0\nat 1\n"
    assert "--max-memory has no effect" in said and "--timeout has no effect" in said


@pytest.mark.parametrize(("first", "second"), [(0, 2), (1, 0)])
def test_either_kind_of_build_goes_on_with_the_others_to_the_same_cache(project, first, second):
    project.write(RANDOM)
    project.build("--seed", 3, "--workers", 2)
    pooled = project.contents()
    project.cache.rename(project.folder / "pooled")
    (project.folder / "stop").touch()
    assert "not now" in project.build("--seed", 3, "--workers", first, status=1).stderr
    (project.folder / "stop").unlink()
    assert "8 computed" in project.build("--seed", 3, "--workers", second).stdout
    assert project.contents() == pooled
    checked = project.run("check", "job.py:job", "--out", "cache", "--seed", 3, "--workers", 0)
    assert "equal on 11 samples" in checked.stdout


def test_a_script_gets_a_workers_numbers_and_threads_and_keeps_its_own(project):
    project.write("""
        def job(n):
            long = np.random.rand(300_000).astype(np.float32)
            return {"sum": long @ long}

        if __name__ == "__main__":
            long = np.random.default_rng(0).random(300_000, np.float32)
            before = long @ long
            for workers in 0, 1:
                np.random.seed(5)
                fc.build(job, str(workers), inputs=range(6), workers=workers)
                assert np.random.rand() == np.random.RandomState(5).rand()
            assert list(fc.open("0")) == list(fc.open("1"))
            assert long @ long == before
    """)
    env = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    subprocess.run([sys.executable, "job.py"], cwd=project.folder, env=env, check=True)


def test_the_callers_state_is_as_before(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    own = np.random.default_rng()

    class Untidy(fc.Job):
        def setup(self):
            self.lock = threading.Lock()
            os.environ["UNTIDY"] = "1"
            os.chdir(tmp_path)

        def compute(self, n):
            return {"x": torch.rand(1), "y": own.random() + random.random(), "threads": torch.get_num_threads()}

    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        process = dict(os.environ), os.getcwd(), torch.get_num_threads()
        return generators, list(seeded_states()), own.bit_generator.state, handlers, process, dict(vars(job))

    job = Untidy()
    before = state()
    fc.build(job, tmp_path / "cache", inputs=range(3), workers=0, seed=1)
    assert state() == before
    assert {sample["threads"] for sample in fc.open(tmp_path / "cache")} == {1}
    with pytest.warns(UserWarning, match="no sample here"):
        fc.rng()


def test_a_failure_has_the_jobs_exception_as_its_cause(tmp_path):
    def job(n):
        return {"x": 1 // (n - 2)} if n != 3 else sys.exit(4)

    with pytest.raises(fc.BuildError, match=r"(?s)2 failures.*1 // \(n - 2\)") as caught:
        fc.build(job, tmp_path, inputs=range(5), workers=0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_failing_setup_runs_once(project):
    project.write("""
        class job(fc.Job):
            def setup(self):
                called("setup")
                open("no-weights")

            def compute(self, path):
                return {}
    """)
    assert 'open("no-weights")' in project.build("--inputs", "job.py", "--workers", 0, status=1).stderr
    assert project.calls() == {"setup": 1}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("method", ["samples", "compute", "compute_batch"])
def test_a_signal_interrupts_the_job_and_what_is_computed_is_kept(project, number, method):
    project.write(f"""
        def work(n):
            called(n)
            if n == 4 and first_time("signal"):
                os.kill(os.getpid(), {int(number)})
                time.sleep(1000)
            return {{"n": n}}

        class job(fc.Job):
            batch_size = 2

            def inputs(self):
                return range(7)

            def {method}(self, given):
                return list(map(work, given)) if isinstance(given, list) else work(given)
    """)
    assert "Failed" not in project.build("--workers", 0, status=128 + number).stderr
    assert project.calls() == dict.fromkeys("01234", 1)
    project.build("--workers", 0)
    assert not set("012") & set(project.calls())
    assert [sample["n"] for _, sample in project.contents()] == list(range(7))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a terminal")
def test_breakpoint_gives_a_prompt_and_quit_stops_the_build(project):
    project.write("""
        class job(fc.Job):
            def inputs(self):
                return range(5)

            def compute(self, n):
                if n in (1, 3) and first_time(n):
                    breakpoint()
                return {"n": n}
    """)
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "featcache", "build", "job.py:job", "--out", "cache", "--workers", "0"]
    build = subprocess.Popen(command, cwd=project.folder, stdin=theirs, stdout=theirs, stderr=theirs)

    def answer(typed, until=b"(Pdb) "):
        os.write(ours, typed)
        seen = b""
        while until not in seen:
            assert select.select([ours], [], [], 100)[0], seen
            seen += os.read(ours, 4096)
        return seen

    try:
        answer(b"")
        time.sleep(2.3)  # a line of progress is due by now
        assert answer(b"p n * 111\n").split() == [b"p", b"n", b"*", b"111", b"111", b"(Pdb)"]
        answer(b"c\n")
        assert b"333" in answer(b"p n * 111\n")
        answer(b"q\ny\n", b"Stopped")
        assert build.wait(100)
    finally:
        build.kill()
        os.close(ours)
        os.close(theirs)
    assert "2 computed" in project.build("--workers", 0).stdout


def test_a_probe_finds_a_stale_cache_and_leaves_no_state_on_the_job(tmp_path):
    scale = [2]

    class Unique(fc.Job):
        def __init__(self):
            self.seen = set()

        def samples(self, n):
            if n not in self.seen:
                self.seen.add(n)
                yield n

        def compute(self, n):
            return {"x": n * scale[0]}

    fc.build(Unique(), tmp_path, inputs=range(3), workers=0)
    scale[0] = 3
    with pytest.raises(fc.BuildError, match="stale"):
        fc.build(Unique(), tmp_path, inputs=range(3), workers=0)
    fc.build(Unique(), tmp_path, inputs=range(3), workers=0, rebuild=True)
    assert [sample["x"] for sample in fc.open(tmp_path)] == [0, 3, 6]


@pytest.mark.parametrize("elastic", [False, True])
def test_nodes_in_threads_of_one_process_get_each_samples_own_numbers(tmp_path, elastic):
    def job(n):
        time.sleep(0.002)
        return {"x": np.random.rand() + fc.rng().random()}

    fc.build(job, tmp_path / "alone", inputs=range(20), workers=0, seed=1)
    with ThreadPoolExecutor(2) as threads:
        options = {"executor": threads, "num_nodes": 2, "elastic": elastic}
        fc.build(job, tmp_path / "two", inputs=range(20), workers=0, seed=1, **options)
    assert list(fc.open(tmp_path / "two")) == list(fc.open(tmp_path / "alone"))


def test_an_elastic_node_works_beside_one_with_workers(project):
    project.write("""
        class job(fc.Job):
            def inputs(self):
                return range(30)

            def samples(self, n):
                return range(10 * n, 10 * n + 10)

            def compute(self, i):
                called(os.environ["KIND"])
                time.sleep(0.002 if first_time(i) and len(set(open("calls"))) > 1 else 0.2)
                return {"i": i}
    """)
    nodes = [project.start("--elastic", "--workers", n, env={"KIND": str(n)}) for n in (0, 2)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert set(project.calls()) == {"0", "2"}
    assert [sample["i"] for _, sample in project.contents()] == list(range(300))


def test_a_lost_cache_stops_the_build_with_an_error(project):
    project.write("""
        class job(fc.Job):
            def inputs(self):
                return range(3)

            def compute(self, n):
                if n == 2:
                    os.remove("cache/cache.json")
                return {"n": n}
    """)
    said = project.build("--workers", 0, status=1).stderr
    assert "Error: " in said and "Traceback" not in said


def test_plan_says_that_it_measures_no_memory(project):
    project.write(RANDOM)
    assert "not measured with --workers 0" in project.run("plan", "job.py:job", "--workers", 0).stdout


def test_a_breakpoint_in_a_worker_process_names_the_flag(project):
    project.write("def job(path):\n    breakpoint()\n    return {}")
    assert "Pass --workers 0" in project.build("--inputs", "job.py", "--workers", 1, status=1).stderr


def test_other_threads_may_build_tuples_while_generators_are_looked_for():
    done = threading.Event()
    crowd = [[] for _ in range(300_000)]  # so that a search outlasts a thread's turn

    def build_tuples():
        while not done.is_set():
            tuple(n for n in range(100_000))

    with ThreadPoolExecutor(1) as threads:
        building = threads.submit(build_tuples)
        own = np.random.default_rng()
        found = [any(each is own for each in find_generators()) for _ in range(3)]
        done.set()
    assert building.exception() is None and all(found)
    del crowd


@pytest.mark.parametrize(("order", "status"), [("list", 1), ("sorted", 0)])
def test_a_build_does_not_go_on_with_another_order_of_a_set(project, order, status):
    project.write(f"""
        def job(n):
            return {{"ids": [int(word) for word in {order}(set(map(str, range(20))))]}}

        if __name__ == "__main__":
            fc.build(job, "cache", inputs=range(4), workers=0, limit=2)
            fc.build(job, "cache", inputs=range(4), workers=1)
    """)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    ran = subprocess.run([sys.executable, "job.py"], cwd=project.folder, env=env, capture_output=True, text=True)
    assert ran.returncode == status and "the order of sets" in ran.stderr
