"""A later build goes on with a cache of release 1, and computes nothing again. If one of these fails, mend the code."""

import shutil

import pytest

import featcache as fc
from tests.released import cases


def copy_of(name, tmp_path):
    return shutil.copytree(cases.STORED / name, tmp_path / name)


def shards(cache):
    return {path: path.read_bytes() for path in (cache / "shards").rglob("*") if path.is_file()}


def contents(cache):
    ds = fc.open(cache)
    samples = [{name: v.tolist() if hasattr(v, "tolist") else v for name, v in sample.items()} for sample in ds]
    return list(zip(ds.tags["key"].to_pylist(), samples))


def function_samples(count):
    return [(f"n{n}", {"id": n, "points": [[n / 2] * 3] * (n % 5)}) for n in range(count)]


def parts_samples(firsts):
    numbers = [first + step for first in firsts for step in range(3)]
    return [(f"n{n}", {"id": n, "shifted": [n, n + 7], "label": f"{n} m"}) for n in numbers]


def recipe_samples(count):
    return sorted((f"part{n % 2}/{n}.npy", {"data": list(range(n + 1))}) for n in range(count))


def check_going_on(cache, build, before, after):
    """`build(more)` builds with the same inputs or with more; `before` and `after` are the samples of each."""
    released = shards(cache)
    assert contents(cache) == before

    report = build(more=False)
    assert (report.samples, report.computed, report.complete) == (len(before), 0, True)
    assert shards(cache) == released
    assert contents(cache) == before

    report = build(more=True)
    assert (report.samples, report.computed, report.complete) == (len(after), len(after) - len(before), True)
    assert shards(cache).items() > released.items()
    assert contents(cache) == after


def test_a_function_job(tmp_path):
    cache = copy_of("function", tmp_path)

    def build(more):
        return cases.build_function(cache, cases.FUNCTION_INPUTS + ([50] if more else []))

    check_going_on(cache, build, function_samples(50), function_samples(60))


def test_a_dataclass_job_with_separate_features(tmp_path):
    cache = copy_of("parts", tmp_path)

    def build(more):
        return cases.build_parts(cache, cases.PARTS_INPUTS + ([120] if more else []))

    check_going_on(cache, build, parts_samples([100, 110]), parts_samples([100, 110, 120]))


def test_a_recipe(tmp_path):
    cache = copy_of("recipe", tmp_path)

    def build(more):
        return cases.build_recipe(cache, tmp_path / "files", 5 if more else 3)

    check_going_on(cache, build, recipe_samples(3), recipe_samples(5))


@pytest.mark.parametrize("placement", [{"node_rank": 1, "num_nodes": 2}, {}], ids=["second node", "one node"])
def test_a_cache_that_one_node_of_two_built(tmp_path, placement):
    cache = copy_of("half", tmp_path)
    released = shards(cache)
    assert cases.build_function(cache, cases.HALF_INPUTS, **placement).computed == 20
    assert fc.index(cache).samples == 40
    assert shards(cache).items() > released.items()
    assert contents(cache) == function_samples(40)


def test_a_changed_helper_is_still_noticed(tmp_path):
    edited = tmp_path / "jobs.py"
    edited.write_text(cases.JOBS.read_text().replace("number * scale", "number + scale"))
    cache = copy_of("function", tmp_path)
    with pytest.raises(fc.BuildError, match="--rebuild"):
        fc.build(f"{edited}:tens", cache, inputs=cases.FUNCTION_INPUTS, settings={"scale": 0.5}, workers=1)
