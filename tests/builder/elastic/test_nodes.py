"""Real nodes that come, go, freeze and fail. Files hold their workers, so that no test depends on who is quicker."""

import os
import signal
import threading
from collections import Counter
from concurrent.futures import Future

import pytest

import featcache as fc

COMMON = """
def work(*key):
    node = os.environ.get("NODE", "")
    called(node, *key)
    while os.path.exists(f"hold-{node}"):
        time.sleep(0.01)
    time.sleep(0.1 if os.path.exists("slow") else 0)
    return {"key": list(key), "node": node}
"""
FUNCTION = """
def job(n):
    if os.path.exists(f"bad-{n}"):
        called("failed", n)
        raise ValueError("corrupt")
    return work(n)
"""
LISTED = """
class job(fc.Job):
    def samples(self, n):
        for k in range(n):
            yield fc.Sample(f"{n}-{k}", (n, k))

    def compute(self, data):
        return work(*data)
"""


def prepare(project, job, inputs, *files):
    project.write(COMMON + job)
    (project.folder / "n.json").write_text(str(list(inputs)))
    for name in files:
        (project.folder / name).touch()


def start(project, name, *args, **env):
    return project.start("--inputs", "@n.json", "--workers", 1, "--elastic", *args, env={"NODE": name, **env})


def has_called(project, name, times=1):
    project.until(lambda: sum(line.startswith(f"{name} ") for line in project.lines()) >= times)


def finish(node, status=0):
    output = node.communicate()[0]
    assert node.returncode == status, output
    return output


def keys(project):
    return [sample["key"] for _, sample in project.contents()]


def makers(project):
    return Counter(sample["node"] for _, sample in project.contents())


def test_a_late_node_shares_an_append_and_nothing_is_computed_twice(project):
    prepare(project, FUNCTION, range(50))
    project.build("--inputs", "@n.json", "--workers", 1)
    project.calls()
    prepare(project, FUNCTION, range(400), "slow")
    first = start(project, "a")
    has_called(project, "a")
    second = start(project, "b", NODE_RANK="7")
    has_called(project, "b", 2)
    assert project.run("info", "cache").stdout.count("elastic   running") == 2
    (project.folder / "slow").unlink()
    assert all("holds 400 samples" in finish(node) for node in (first, second))
    assert keys(project) == [[n] for n in range(400)]
    assert sorted(int(line.split()[1]) for line in project.lines()) == list(range(50, 400))
    assert len([path for path in (project.cache / "claims").rglob("*") if path.is_file()]) == 1

    digest = fc.open(project.cache).digest
    assert "400 samples; 0 computed" in project.build("--inputs", "@n.json", "--elastic").stdout
    assert fc.open(project.cache).digest == digest


def test_one_large_input_is_split_across_nodes(project):
    prepare(project, LISTED, [2000], "slow")
    nodes = [start(project, "a"), start(project, "b")]
    for name in "ab":
        has_called(project, name, 2)
    (project.folder / "slow").unlink()
    for node in nodes:
        finish(node)
    assert keys(project) == [[2000, k] for k in range(2000)]
    assert len(project.lines()) == 2000
    assert set(makers(project)) == {"a", "b"}


def test_a_node_that_selects_fewer_samples_than_a_running_one_says_so(project):
    selects = """
    def select(self, table):
        return np.arange(len(table)) < int(os.environ["MOST"])
"""
    prepare(project, LISTED + selects, [6], "hold-wide")
    wide = start(project, "wide", MOST="5")
    has_called(project, "wide")
    narrow = start(project, "narrow", MOST="2")
    assert any("still running selects 5 samples, and this one only 2." in line for line in narrow.stdout)
    (project.folder / "hold-wide").unlink()
    finish(narrow)
    assert "Warning" not in finish(wide, 1)


def test_a_frozen_node_is_replaced_and_changes_nothing_when_it_wakes(project):
    """Each run of the generator gives its samples in another order, so a mixture would repeat some and lose others."""
    generator = """
def job(n):
    for k in sorted(range(6), reverse=os.environ["NODE"] == "a"):
        if k == 2 and os.path.exists("freeze"):
            os.rename("freeze", "hold-a")
        yield work(n, k)
"""
    prepare(project, generator, range(3), "freeze")
    first = start(project, "a", "--shard-size", 1)
    has_called(project, "a", 4)
    first.suspend()
    assert "Taking over from 1 node" in finish(start(project, "b"))
    digest = fc.open(project.cache).digest

    receipts = len(list((project.cache / "receipts").iterdir()))
    (project.folder / "hold-a").unlink()  # its worker goes on, and commits
    project.until(lambda: len(list((project.cache / "receipts").glob("*.receipt"))) >= receipts + 2)
    first.resume()
    assert "holds 18 samples" in finish(first)
    fc.index(project.cache)
    assert fc.open(project.cache).digest == digest
    assert keys(project) == [[n, k] for n in range(3) for k in range(6)]


def test_a_generator_whose_worker_dies_is_served_from_one_run(project):
    generator = """
def job(n):
    for k in range(6):
        if k == 4 and first_time(n):
            os.kill(os.getpid(), signal.SIGKILL)
        yield fc.Sample(f"{n}-{k}", {"key": [n, k], "node": os.getpid()})
"""
    prepare(project, generator, [0])
    project.build("--inputs", "@n.json", "--elastic", "--shard-size", 1)
    assert (keys(project), list(makers(project).values())) == ([[0, k] for k in range(6)], [6])


def test_the_work_of_a_hung_worker_is_done_elsewhere_and_its_node_exits(project):
    prepare(project, FUNCTION, range(20), "hold-a")
    first = start(project, "a")
    has_called(project, "a")
    finish(start(project, "b"))
    assert "holds 20 samples; 0 computed" in finish(first)
    assert (makers(project), len(project.lines())) == ({"b": 20}, 21)


def test_a_preempted_node_hands_over_all_that_it_computed(project):
    prepare(project, FUNCTION, range(100), "slow")
    first = start(project, "a")
    has_called(project, "a", 3)
    second = start(project, "b")
    has_called(project, "b")
    first.send_signal(signal.SIGTERM)
    finish(first, 143)
    (project.folder / "slow").unlink()
    finish(second)
    assert keys(project) == [[n] for n in range(100)]
    assert makers(project)["a"] >= 2
    assert len(project.lines()) <= 101


def test_all_nodes_fail_once_everything_was_tried_and_a_rerun_retries(project):
    prepare(project, FUNCTION, range(100), "slow", "bad-5", "bad-95")
    nodes = [start(project, "a"), start(project, "b")]
    for name in "ab":
        has_called(project, name)
    (project.folder / "slow").unlink()
    assert all("2 failures (2 of 100 inputs)" in finish(node, 1) for node in nodes)
    assert sorted(int(line.split()[1]) for line in project.calls().elements()) == list(range(100))
    assert not (project.cache / "manifest.parquet").exists()

    (project.folder / "bad-5").unlink()
    assert "99 samples (1 failed)" in finish(start(project, "c", "--max-failures", 1))
    assert project.calls() == {"c 5": 1, "failed 95": 1}


def test_the_failures_of_a_node_that_lacks_the_data_are_retried_by_another(project):
    job = """
def job(n):
    if os.environ["NODE"] == "broken":
        time.sleep(0.02)
        raise FileNotFoundError("no map")
    return work(n)
"""
    prepare(project, job, range(400), "hold-a")
    healthy = start(project, "a")
    has_called(project, "a")
    assert "attempts all failed" in finish(start(project, "broken", "--shard-size", 1), 1)
    (project.folder / "hold-a").unlink()
    said = finish(healthy)
    assert "this node builds the rest" in said and keys(project) == [[n] for n in range(400)]


def test_a_node_with_other_settings_is_told_what_the_running_ones_have(project):
    job = """
@dataclass
class job(fc.Job):
    scale: int = 1
    most: int = field(default=9, compare=False)

    def samples(self, n):
        return [fc.Sample(str(n), n, {"n": n})]

    def select(self, table):
        return table["n"].to_numpy() < self.most

    def compute(self, n):
        return work(n)
"""
    prepare(project, job, range(9), "hold-a")
    first = start(project, "a")
    has_called(project, "a")
    assert "Other nodes are building it now" in finish(start(project, "b", "--set", "scale=2"), 1)
    finish(start(project, "c", "--set", "most=2"))
    (project.folder / "hold-a").unlink()
    assert "it selects 2 samples, and this node 9" in finish(first, 1)


def test_nodes_that_compute_different_values_index_nothing(project):
    job = """
SCALE = int(open(os.environ["NODE"]).read())

def job(n):
    work(n)
    return {"x": n * SCALE}
"""
    prepare(project, job, range(1, 40), "hold-a", "hold-b")
    for name, scale in zip("ab", "12"):
        (project.folder / name).write_text(scale)
    nodes = [start(project, "a"), start(project, "b")]
    for name in "ab":
        has_called(project, name)
    for name in "ab":
        (project.folder / f"hold-{name}").unlink()
    assert all("SCALE" in said and "\0" not in said for said in [finish(node, 1) for node in nodes])
    assert not (project.cache / "manifest.parquet").exists()


@pytest.mark.parametrize("setting", ["most=2", "device=gpu"])
def test_nodes_may_differ_in_settings_that_do_not_choose_samples(project, setting):
    job = """
@dataclass
class job(fc.Job):
    most: int = field(default=3, compare=False)
    device: str = field(default="cpu", compare=False)

    def samples(self, n):
        return [fc.Sample(f"{n}-{k}", (n, k)) for k in range(self.most)]

    def compute(self, data):
        return work(*data)
"""
    prepare(project, job, range(30), "slow")
    nodes = [start(project, "a"), start(project, "b", "--set", setting)]
    for name in "ab":
        has_called(project, name)
    (project.folder / "slow").unlink()
    if setting == "most=2":
        assert all("list different samples" in finish(node, 1) for node in nodes)
        assert not (project.cache / "manifest.parquet").exists()
        assert "other compare=False settings" in project.run("index", "cache").stderr
    else:
        assert all("holds 90 samples" in finish(node) for node in nodes)


def test_idle_nodes_do_not_pass_the_last_input_round(project):
    prepare(project, FUNCTION, [7])
    for node in [start(project, name) for name in "abc"]:
        finish(node)
    assert len(project.lines()) == 1


def test_a_node_of_an_older_plan_stops(project):
    prepare(project, FUNCTION, range(3), "hold-a")
    first = start(project, "a")
    has_called(project, "a")
    prepare(project, FUNCTION, range(5))
    finish(start(project, "b"))
    assert "Give all nodes the same command" in finish(first, 1)
    assert len(fc.open(project.cache)) == 5


def test_one_rank_of_an_mpi_job_builds_everything_even_if_its_part_of_the_memory_is_too_small(project):
    prepare(project, "def job(n):\n    held = b'1' * (200 << 20)\n    time.sleep(0.2)\n    return work(n)", range(3))
    ranks = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 4}
    result = project.build("--inputs", "@n.json", "--workers", 1, env={**ranks, "SLURM_MEM_PER_NODE": 900})
    assert "Elastic node 1 of 4" in result.stderr
    assert "1 worker in 191 MB" in result.stderr
    assert keys(project) == [[n] for n in range(3)]


class Queue:
    """An executor whose first job dies, whose second runs, and whose third never gets a machine."""

    def __init__(self):
        self.futures = []

    def submit(self, function, *args):
        future = Future()
        self.futures.append(future)
        if len(self.futures) == 1:
            future.set_exception(RuntimeError("pre-empted"))
        elif len(self.futures) == 2:
            threading.Thread(target=lambda: future.set_result(function(*args))).start()
        return future


def test_an_executor_needs_only_one_of_its_nodes(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("featcache.builder.executors._GRACE_SECONDS", 0)
    queue = Queue()
    options = {"executor": queue, "num_nodes": 3, "workers": 1, "elastic": True}
    report = fc.build(lambda n: {"pid": os.getpid()}, tmp_path / "cache", inputs=range(7), **options)
    assert (report.samples, report.computed, report.complete) == (7, 7, True)
    assert queue.futures[2].cancelled()
    assert "pre-empted" in capfd.readouterr().err
    with pytest.raises(fc.UsageError, match="True or False"):
        fc.build(abs, tmp_path / "other", inputs=[1], elastic="no")
