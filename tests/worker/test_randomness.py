"""Seeds, generators and `fc.rng`, and a Skip among a generator's samples."""

import random
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import featcache as fc
from featcache.job.generators import is_unseeded
from tests.builder.change.scripts import build, values, write

# Each worker waits for the other, so that both compute some.
TOGETHER = """
import random

def meet():
    first_time(os.environ["FEATCACHE_WORKER"])
    while not (os.path.exists("once-0") and os.path.exists("once-1")):
        time.sleep(0.01)
"""
SCRIPT = "\nif __name__ == '__main__':\n    fc.build(job, 'cache', inputs=range(6), workers=2)\n"
WAYS = pytest.mark.parametrize(
    ("start", "tail"), [("", ""), ("spawn", ""), ("", SCRIPT)], ids=["fork", "spawn", "script"]
)


def on_two_workers(project, monkeypatch, text, start):
    monkeypatch.setenv("FEATCACHE_START", start)
    write(project, TOGETHER + text, 0)
    return build(project, "--workers", 2)


@WAYS
def test_a_seed_at_import_gives_every_setup_one_state_and_the_workers_then_part(project, monkeypatch, start, tail):
    text = """
random.seed(1)
np.random.seed(2)
class job(fc.Job):
    def setup(self):
        self.fixed = [random.random(), np.random.rand()]
    def compute(self, n):
        meet()
        return {"fixed": self.fixed, "python": random.random(), "numpy": np.random.rand()}
"""
    on_two_workers(project, monkeypatch, text + tail, start)
    assert values(project, "fixed") == [[random.Random(1).random(), np.random.RandomState(2).rand()]] * 6
    assert len({*values(project, "python"), *values(project, "numpy")}) == 12


def test_one_worker_draws_what_a_seeded_loop_would_and_a_later_run_draws_on(project):
    text = "from numpy.random import rand\nnp.random.seed(0)\ndef job(n):\n    return {'x': rand()}\n"
    write(project, text + SCRIPT.replace("workers=2", "workers=1").replace("6", "«3|6»"), 0)
    build(project)
    assert values(project) == np.random.RandomState(0).rand(3).tolist()
    write(project, text + SCRIPT.replace("workers=2", "workers=1"), 1)
    assert "Probing" not in build(project)
    assert len(set(values(project))) == 6


@WAYS
def test_unseeded_generators_differ_between_workers_wherever_they_are(project, monkeypatch, start, tail):
    text = """
class Noise:
    def __init__(self):
        self.all = [np.random.default_rng(), np.random.RandomState(), random.Random()]
noise = Noise()
def job(n):
    meet()
    return {"x": [generator.random() for generator in noise.all] + [random.random(), np.random.rand()]}
"""
    assert "Warning" not in on_two_workers(project, monkeypatch, text + tail, start)
    assert len({number for numbers in values(project) for number in numbers}) == 30


@WAYS
def test_a_seeded_generator_is_left_alone_with_a_warning(project, monkeypatch, start, tail):
    text = """
rng, unused, made = np.random.default_rng(5), random.Random(5), []
def job(n):
    meet()
    made[:] = made or [rng.random()]
    return {"x": made[0] if unused else 0}
"""
    said = on_two_workers(project, monkeypatch, text + tail, start)
    assert said.count("Warning: several workers drew from") == 1 and "unused" not in said
    assert values(project) == [np.random.default_rng(5).random()] * 6


@pytest.mark.parametrize(("decorator", "warns"), [("@functools.cache", True), ("", False)])
def test_something_made_on_first_use_from_a_global_generator_is_warned_of(project, decorator, warns):
    text = f"""
import functools
np.random.seed(0)
{decorator}
def projection():
    return np.random.rand()
def job(n):
    return {{"x": projection()}}
"""
    write(project, text, 0)
    said = build(project, "--workers", 1, "--node-rank", 0, "--num-nodes", 2)
    assert ("global generator of numpy only at first" in said) == warns


@given(st.one_of(st.integers(), st.text(max_size=100), st.floats(allow_nan=False)))
def test_pythons_generator_shows_whether_it_was_seeded(seed):
    assert not is_unseeded(random.Random(seed)) and is_unseeded(random.Random())


DRAWS = "[random.random(), np.random.rand(), fc.rng().random(), fc.rng().random()]"
SEEDED = {
    "a function": f"def job(n):\n    return {{'x': {DRAWS}}}",
    "a generator": f"def job(n):\n    for k in range(2):\n        yield {{'x': {DRAWS}}}",
    "listing and computing": (
        "class job(fc.Job):\n    def setup(self):\n        self.fixed = np.random.rand()\n"
        f"    def samples(self, n):\n        for k in range(2):\n            yield {DRAWS}\n"
        f"    def compute(self, drawn):\n        return {{'x': drawn + {DRAWS}, 'fixed': self.fixed}}"
    ),
    "batches": (
        "class job(fc.Job):\n    batch_size = 4\n    def compute_batch(self, items):\n"
        f"        return [{{'x': {DRAWS}}} for _ in items]"
    ),
}


@pytest.mark.parametrize("text", SEEDED.values(), ids=list(SEEDED))
def test_with_a_seed_the_cache_is_the_same_for_any_nodes_and_workers(project, text):
    write(project, "import random\n" + text, 0)
    build(project, "--seed", 7)
    first = project.contents()
    numbers = [number for numbers in values(project) for number in numbers]
    assert len(set(numbers)) == len(numbers)
    assert "--seed: 7 in the cache, 8 now" in build(project, "--seed", 8, status=1)
    shutil.rmtree(project.cache)
    for rank in (1, 0):
        build(project, "--seed", 7, "--node-rank", rank, "--num-nodes", 2, "--workers", 4)
    fc.index(project.cache)
    assert project.contents() == first
    build(project, "--seed", 8, "--rebuild")
    assert not set(numbers) & {number for numbers in values(project) for number in numbers}


def test_a_seed_reaches_torch_even_where_the_job_imports_it_late(tmp_path):
    pytest.importorskip("torch")

    def job(n):
        import torch

        return {"x": torch.rand(1).item()}

    fc.build(job, tmp_path / "a", inputs=[0, 1], workers=1, seed=1)
    fc.build(job, tmp_path / "b", inputs=[1, 0], workers=1, seed=1)
    first, second = ([sample["x"] for sample in fc.open(tmp_path / name)] for name in "ab")
    assert first == second[::-1] != second


def test_rng_needs_no_seed_is_the_same_for_each_feature_and_warns_outside_a_build(project):
    text = "class job(fc.Job):\n    @fc.feature\n    def x(self, n): return fc.rng().random()\n"
    text += "«|    @fc.feature\n    def y(self, n): return fc.rng().random()»"
    write(project, text, 0)
    build(project)
    write(project, text, 1)
    build(project, "--workers", 2)
    assert values(project) == values(project, "y") and len(set(values(project))) == 6
    with pytest.warns(UserWarning, match="not seeded"):
        fc.rng()


LOOP = """
def job(n):
    for k in range(4):
        if k == AT:
            raise fc.Skip("blurred")
        yield {"x": k}
"""


@pytest.mark.parametrize(
    "text",
    [
        LOOP.replace("AT", "2"),
        LOOP.replace("AT", "0"),
        "def one(k):\n    raise fc.Skip('blurred')\ndef job(n):\n    return map(one, range(4))",
        "def one(k):\n    raise fc.Skip('blurred')\ndef job(n):\n    yield from map(one, range(4))",
        "def one(k):\n    raise fc.Skip('blurred')\ndef job(n):\n    for x in map(one, [0]):\n        yield x",
    ],
    ids=["later", "first", "map", "from a map", "in a map"],
)
def test_a_skip_that_would_end_a_generator_fails_its_input(project, text):
    write(project, text, 0)
    assert "`yield fc.Skip(reason)`" in build(project, status=1)
    assert not (project.cache / "manifest.parquet").exists()


SKIPS = """
def job(n):
    with memoryview(b""):
        pass
    try:
        1 / n
    except ZeroDivisionError:
        raise fc.Skip("an empty log")
    for k in range(3):
        try:
            yield {"x": 1 / (n + k - 1)}
        except ZeroDivisionError:
            raise fc.Skip("blurred")
"""


@pytest.mark.parametrize("has_source", [True, False])
def test_a_skip_in_the_loop_of_a_script_or_a_cell_fails_its_input(tmp_path, has_source):
    script, scope = tmp_path / "script.py", {"fc": fc, "__name__": "__main__"}
    if has_source:
        script.write_text(SKIPS)
    exec(compile(SKIPS, str(script), "exec"), scope)
    report = fc.build(scope["job"], tmp_path / "c", inputs=range(3), workers=1, max_failures=1)
    assert (report.samples, report.skipped, report.failures) == (3, 1, 1)


def test_a_worker_knows_the_file_of_a_function_that_was_sent_to_it(tmp_path):
    fc.build(lambda _: {"file": (lambda: 0).__code__.co_filename}, tmp_path, inputs=[0], workers=1)
    assert fc.open(tmp_path)[0] == {"file": __file__}


def test_a_generator_yields_a_skip_for_one_sample_and_raises_one_before_its_loop_for_all(tmp_path):
    def job(n):
        if n == 1:
            raise fc.Skip("an empty log")
        for k in range(3):
            yield fc.Skip("blurred") if k == 1 else {"x": k}

    report = fc.build(job, tmp_path, inputs=range(3), workers=1)
    assert (report.samples, report.skipped) == (4, 3)
    assert fc.open(tmp_path).tag("key").to_pylist() == ["0/0", "0/2", "2/0", "2/2"]
    assert fc.build(job, tmp_path, inputs=range(3), workers=1).computed == 0
