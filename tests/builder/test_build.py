"""Jobs as people write them, and the mistakes they make."""

import fcntl
import functools
import json
import os
import pty
import struct
import subprocess
import sys
import termios
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc


def keys(cache):
    return fc.open(cache).tags["key"].to_pylist()


@dataclass
class Counts(fc.Job):
    def samples(self, item):
        return [(item["id"], number) for number in range(item["count"])]

    def compute(self, data):
        return {"fixed": np.array(data), "ragged": np.arange(data[1]), "late": np.zeros(1 + data[1] // 35)}


@settings(max_examples=6)
@given(
    counts=st.lists(st.integers(0, 45), min_size=1, max_size=9),
    nodes=st.integers(1, 4),
    workers=st.integers(1, 3),
    shard_size=st.sampled_from([1, 700, "5K", "256M"]),
)
def test_content_and_order_are_the_same_for_any_nodes_workers_and_shard_size(
    tmp_path_factory, counts, nodes, workers, shard_size
):
    cache, inputs = tmp_path_factory.mktemp("cache"), [{"id": n, "count": count} for n, count in enumerate(counts)]
    shape = {"num_nodes": nodes, "workers": workers, "shard_size": shard_size}
    reports = [fc.build(Counts, cache, inputs=inputs, node_rank=rank, **shape) for rank in reversed(range(nodes))]
    assert sum(report.computed for report in reports) == fc.index(cache).samples == sum(counts)
    found = [(s["fixed"].tolist(), s["ragged"].tolist(), len(s["late"])) for s in fc.open(cache)]
    assert found == [([n, k], list(range(k)), 1 + k // 35) for n, count in enumerate(counts) for k in range(count)]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_closure_builds_and_its_values_are_noticed(tmp_path, monkeypatch, start):
    monkeypatch.setenv("FEATCACHE_START", start)

    def scaled(factor):
        return lambda number: print("chatter") or {"value": number * factor}

    report = fc.build(scaled(2), tmp_path, inputs=[5, 3])
    assert (report.samples, report.computed, report.complete) == (2, 2, True)
    assert fc.open(tmp_path)["3"] == {"value": 6} and keys(tmp_path) == ["5", "3"]
    assert fc.build(scaled(2), tmp_path, inputs=[5, 3]).computed == 0
    with pytest.raises(fc.BuildError, match="different job"):
        fc.build(scaled(3), tmp_path, inputs=[5, 3])


def test_a_class_that_is_sent_by_value_keeps_its_features_apart(tmp_path):
    @dataclass
    class Powers(fc.Job):
        exponent: int = 2

        @fc.feature(settings=[])
        def text(self, number):
            return str(number)

        @fc.feature
        def power(self, number):
            return number**self.exponent

    fc.build(Powers(), tmp_path, inputs=[3])
    fc.build(Powers(exponent=3), tmp_path, inputs=[3], rebuild=True)
    assert list(fc.open(tmp_path)[0].items()) == [("text", "3"), ("power", 27)]


def test_the_forms_of_a_functions_result(tmp_path):
    def job(form, offset):
        if form == "skip":
            raise fc.Skip("not this one")
        return {
            "dict": {"n": offset},
            "sample": fc.Sample("own", {"n": 1}, {"tag": 1.5}),
            "list": [{"n": 2}, fc.Sample(data={"n": 3})],
            "iterator": iter([{"n": 4}]),
            "empty": [],
        }[form]

    forms = ["dict", "sample", "skip", "list", "empty", "iterator"]
    assert fc.build(functools.partial(job, offset=0), tmp_path, inputs=forms).skipped == 1
    assert keys(tmp_path) == ["dict", "own", "list/0", "list/1", "iterator/0"]
    assert [sample["n"] for sample in fc.open(tmp_path)] == [0, 1, 2, 3, 4]


def test_wrong_results_are_named(tmp_path):
    results = [None, np.ones(3), {1: 2}, fc.Sample(7, {}), fc.Sample("k", {}, {"key": 1}), {"a": {"b": [0, object()]}}]
    fc.build(lambda n: results[n] if n < 6 else {}, tmp_path, inputs=range(7), max_failures=6)
    listing = subprocess.check_output([sys.executable, "-m", "featcache", "info", tmp_path, "--failures"], text=True)
    parts = ["returned None", "ndarray where a dict", "named 1", "key must be a str", "named 'key'", "a.b[1]: object"]
    assert all(part in line for part, line in zip(parts, listing.splitlines())) and listing.count("\n") == 6


def test_reused_buffers_never_mix_features_or_samples(tmp_path):
    class Scratch(fc.Job):
        def setup(self):
            self.buffer = np.zeros(2)

        def features(self):
            return {name: lambda _, n=n: self.buffer.fill(n) or self.buffer for n, name in enumerate("ab")}

    class Batched(fc.Job):
        batch_size = 4

        def samples(self, _):
            data = {}
            for data["number"] in range(3):
                yield data

        def compute_batch(self, items):
            return items

    fc.build(Scratch, tmp_path / "features", inputs=[0])
    assert [value[0] for value in fc.open(tmp_path / "features")[0].values()] == [0, 1]
    with pytest.raises(fc.BuildError, match="Yield a new one"):
        fc.build(Batched, tmp_path / "batches", inputs=[0], workers=1)


def test_a_number_and_its_text_are_not_one_input(tmp_path):
    for inputs in ([1, 2], ["1", "2"]):
        fc.build(lambda item: {"twice": item * 2}, tmp_path, inputs=inputs)
    assert fc.open(tmp_path)["2"] == {"twice": "22"}


def test_a_duplicate_key_names_both_inputs(tmp_path):
    with pytest.raises(fc.BuildError, match=r"'7'.*input 17 and one from 27"):
        fc.build(lambda n: fc.Sample(str(n % 10), {}), tmp_path, inputs=[11, 17, 25, 27])
    assert not (tmp_path / "manifest.parquet").exists()


def test_a_listing_that_is_not_repeatable_is_never_mixed(tmp_path):
    class Unsteady(fc.Job):
        def samples(self, _):
            return [fc.Sample(os.urandom(4).hex(), number) for number in range(9)]

        def compute(self, number):
            return {"number": number}

    with pytest.raises(fc.BuildError, match="repeatable"):
        fc.build(Unsteady, tmp_path, inputs=[0], workers=2)


def test_a_script_needs_no_guard_and_a_typed_function_no_file(project):
    script = "import functools, featcache as fc\nprint('once')\nafter = functools.cache(lambda n: n + 1)\n"
    script += "fc.build(lambda n: {'n': after(n)}, 'cache', inputs=[1, 2])\n"
    (project.folder / "script.py").write_text(script)
    for command in (["script.py"], ["-c", script.replace("'cache'", "'other'")]):
        assert subprocess.check_output([sys.executable, *command], cwd=project.folder, text=True) == "once\n"
    assert list(fc.open(project.cache)) == list(fc.open(project.folder / "other")) == [{"n": 2}, {"n": 3}]


def test_a_job_imports_its_siblings_and_takes_settings(project):
    folder = project.folder / "my jobs"
    folder.mkdir()
    (folder / "sibling.py").write_text("BASE = 100")
    (folder / "json.py").write_text(
        "from sibling import BASE\ndef f(path, step: int = 0):\n    return {'n': BASE + step}"
    )
    project.run("build", "--out", "cache", "--set", "step=5", "--inputs", "my jobs/sibling.py", "my jobs/json.py:f")
    assert project.contents() == [("sibling.py", {"n": 105})]


def test_workers_share_one_input_set_up_once_and_default_to_one_thread(project):
    project.write("""
        @dataclass
        class job(fc.Job):
            def setup(self):
                called("setup", os.environ["FEATCACHE_WORKER"])
                while len(open("calls").readlines()) < 3:
                    time.sleep(0.01)

            def samples(self, path):
                return range(30)

            def compute(self, number):
                time.sleep(0.05)
                threads = [os.environ[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")]
                return {"pid": os.getpid(), "threads": threads, "draw": np.random.random()}
        np.random.random()
    """)
    project.build("--inputs", "job.py", "--threads-per-node", 3, env={"MKL_NUM_THREADS": 4, "OMP_NUM_THREADS": ""})
    samples = [sample for _, sample in project.contents()]
    assert project.calls() == {"setup 0": 1, "setup 1": 1, "setup 2": 1}
    assert len({sample["pid"] for sample in samples}) > 1 and len({sample["draw"] for sample in samples}) == 30
    assert samples[0]["threads"] == ["1", "1", "4"]


def test_a_job_may_run_a_pool_of_its_own(project):
    project.write("""
        import multiprocessing

        def job(path):
            for number in range(3):
                with multiprocessing.get_context("fork").Pool(2) as pool:  # leaving it sends them SIGTERM
                    pool.apply_async(time.sleep, [60])
                    yield {"number": pool.apply(abs, [-number])}
    """)
    project.build("--inputs", "job.py")
    assert [sample["number"] for _, sample in project.contents()] == [0, 1, 2]
    assert len(list(project.cache.glob("receipts/*"))) == 1


def test_a_terminal_gets_a_bar_and_results_go_to_stdout(project):
    project.write("def job(path):\n    time.sleep(0.5)\n    return {}")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "featcache", "build", "job.py:job", "--inputs", "job.py", "--out", "cache"]
    result = subprocess.run(command, cwd=project.folder, stderr=theirs, stdout=subprocess.PIPE, text=True)
    os.set_blocking(ours, False)
    shown = os.read(ours, 1 << 16).decode()
    assert all(part in shown for part in ("%|", "samples/s", "ETA", "worker", "MB"))
    assert "holds 1 sample" in result.stdout and "featcache.open('cache')" in result.stdout


SETTINGS = """
@dataclass
class job(fc.Job):
    horizon: float = 8.0

    def compute(self, path):
        return {}

class Plain:
    pass
"""


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        ("job.py:job --inputs *.bin", {}, "No inputs matched *.bin"),
        ("job.py:job", {}, "No inputs were given"),
        ("job.py:job --inputs job.py --node-rank 2 --num-nodes 2", {}, "--node-rank is 2"),
        ("job.py:job --inputs job.py", {"NODE_RANK": 0}, "NUM_NODES"),
        ("job.py:job --inputs job.py --set horizen=1", {}, "Did you mean 'horizon'?"),
        ("job.py:job --inputs job.py --set horizon=far", {}, "horizon takes float"),
        ("job.py:job --inputs job.py --set horizon", {}, "NAME=VALUE"),
        ("job.py:job --inputs job.py --workers=-1", {}, "--workers is -1"),
        ("job.py:job --inputs job.py --max-memory lots", {}, "no size"),
        ("job.py:job --inputs job.py --keep --rebuild", {}, "one of the two"),
        ("job.py:nob --inputs job.py", {}, "defines no nob"),
        ("job.py:Plain --inputs job.py", {}, "inherits fc.Job"),
        ("gone.py:job --inputs job.py", {}, "no file gone.py"),
        ("broken.py:job --inputs job.py", {}, "No module named 'nowhere'"),
        ("eager.py:job --inputs job.py", {}, "__main__"),
        ("nuplam --inputs job.py", {}, "Did you mean 'nuplan'?"),
        ("job.py:job --inputs job.py --out .", {}, "is not a cache"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(project, words, env, message):
    project.write(SETTINGS)
    (project.folder / "broken.py").write_text("import nowhere")
    (project.folder / "eager.py").write_text("import featcache as fc\nfc.build(dict, 'cache', inputs=[1])")
    result = project.run("build", "--out", "cache", *words.split(), env=env, status=2)
    assert message in result.stderr and "site-packages" not in result.stderr and "featcache/" not in result.stderr
    assert sorted(path.name for path in project.folder.iterdir()) == ["broken.py", "eager.py", "job.py"]


def test_a_job_that_will_not_pickle_is_told_about_setup(tmp_path):
    lock = threading.Lock()
    with pytest.raises(fc.UsageError, match="setup"):
        fc.build(lambda _: {"locked": lock.locked()}, tmp_path / "cache", inputs=[1])
    assert not (tmp_path / "cache").exists()


def test_import_and_help_load_nothing_heavy():
    code = """if True:
        import contextlib, json, sys, featcache.cli
        sys.argv[1:] = ["--help"]
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
            featcache.cli.main()
        print(json.dumps(list(sys.modules)))
    """
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert "featcache.cli.build" in loaded and not {"torch", "zarr", "s3fs", "numpy", "pyarrow"} & set(loaded)


def test_a_share_that_is_built_from_python_says_what_remains(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NODE_RANK", "0")
    monkeypatch.setenv("NUM_NODES", "2")
    for elastic in (False, True):
        report = fc.build(lambda n: {"x": n}, tmp_path, inputs=range(4), workers=0, elastic=elastic)
        assert ("only its own share" in capsys.readouterr().err) != report.complete == elastic


def test_a_batch_that_is_taken_for_a_dict_of_columns_is_explained(tmp_path):
    with pytest.raises(fc.BuildError, match="a list of rows, and not a dict of columns"):
        fc.build(lambda batch: {"x": batch["a"]}, tmp_path, inputs=fc.rows([{"a": 1}]), batch_size=2, workers=0)
