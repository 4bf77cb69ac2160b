"""`--limit`: the first samples of a cache."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc

pytestmark = pytest.mark.filterwarnings("ignore:.*is partial")

KINDS = {
    "function": """
        def job(n):
            called(n)
            return {"i": n}
    """,
    "generator": """
        def job(n):
            for i in range(5 * n, 5 * n + 5):
                called(i)
                yield fc.Sample(f"k{i}", {"i": i})
    """,
    "job": """
        class job(fc.Job):
            def samples(self, n):
                yield from range(5 * n, 5 * n + 5)

            def compute(self, i):
                called(i)
                return {"i": i}
    """,
}


def write(project, kind, inputs):
    project.write(KINDS[kind])
    (project.folder / "list.json").write_text(json.dumps(list(range(inputs))))
    return "--inputs", "@list.json"


def served(cache):
    return [sample["i"] for sample in fc.open(cache)]


def each_once(*bounds):
    return dict.fromkeys(map(str, range(*bounds)), 1)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_first_are_computed_and_later_builds_keep_them(project, kind):
    inputs = write(project, kind, 60 if kind == "function" else 12)
    assert "is partial, and holds 7 samples" in project.build(*inputs, "--limit", 7, "--workers", 2).stdout
    assert project.run("show", project.cache).stderr.startswith("Warning: ")
    assert (served(project.cache), project.calls()) == (list(range(7)), each_once(7))
    project.build(*inputs, "--limit", 7)
    assert not project.calls()

    project.build(*inputs, "--limit", 43, "--workers", 2)
    assert served(project.cache) == list(range(43))
    assert project.calls() == each_once(5 if kind == "generator" else 7, 43)
    assert "holds 60 samples; 17 computed" in project.build(*inputs).stdout
    assert served(project.cache) == list(range(60))


def test_everything_says_that_the_cache_is_partial_and_upkeep_leaves_it_so(project):
    inputs = write(project, "job", 4)
    project.build(*inputs, "--limit", 7)
    with pytest.warns(UserWarning, match="is partial.*--limit.*3 inputs"):
        fc.open(project.cache)
    assert "partial manifest, of 7 samples" in project.run("info", "cache").stdout
    facts = json.loads(project.run("info", "cache", "--json").stdout)
    assert (facts["partial"], facts["complete"], facts["served"]) == (True, False, 7)
    assert "no --limit" in project.run("index", "cache", status=1).stderr
    project.run("verify", "cache")
    project.run("clean", "cache", "--older-than", "0s")
    assert served(project.cache) == list(range(7))
    assert "13 computed" in project.build(*inputs).stdout


def test_a_manifest_never_shrinks(project):
    inputs = write(project, "job", 4)
    project.build(*inputs, "--limit", 6)
    project.build(*inputs, "--limit", 2)
    assert served(project.cache) == list(range(6))

    project.write(KINDS["job"].replace('"i": i', '"i": -i'))
    assert "still serves the 6 samples" in project.build(*inputs, "--limit", 2, "--rebuild").stderr
    assert served(project.cache) == list(range(6))
    assert "4 computed" in project.build(*inputs, "--limit", 6).stdout
    assert served(project.cache) == [-i for i in range(6)]

    project.build(*inputs)
    assert "cache holds 20 samples" in project.build(*inputs, "--limit", 2).stdout
    (project.folder / "list.json").write_text("[1, 2]")
    assert "still serves the 20 samples" in project.build(*inputs, "--limit", 2, "--prune").stderr
    project.run("clean", "cache", "--older-than", "0s")
    assert served(project.cache) == [-i for i in range(20)]


def test_node_0_builds_alone_and_each_elastic_node_too(project):
    inputs = *write(project, "function", 40), "--limit", 9
    assert "nothing to do" in project.build(*inputs, "--node-rank", 1, "--num-nodes", 2).stderr
    project.build(*inputs, "--node-rank", 0, "--num-nodes", 2)
    assert (served(project.cache), project.calls()) == (list(range(9)), each_once(9))
    nodes = [project.start(*inputs[:-1], 15, "--elastic", "--workers", 1) for _ in range(2)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert served(project.cache) == list(range(15))
    project.calls()
    project.build(*inputs[:2], "--elastic")
    assert (served(project.cache), project.calls()) == (list(range(40)), each_once(15, 40))


def test_an_executor_runs_one_rank(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        options = {"executor": threads, "num_nodes": 2, "workers": 0}
        report = fc.build(lambda n: {"i": n}, tmp_path, inputs=range(9), limit=3, **options)
    assert (report.samples, report.computed, report.complete, report.partial) == (3, 3, False, True)


def test_what_other_nodes_built_further_on_is_not_served(project):
    inputs = write(project, "function", 8)
    project.build(*inputs, "--node-rank", 1, "--num-nodes", 2)
    project.build(*inputs, "--limit", 3)
    assert served(project.cache) == [0, 1, 2]


@pytest.mark.parametrize("kind", ["generator", "job"])
def test_an_input_that_failed_can_be_tried_again_in_part(project, kind):
    inputs = write(project, kind, 3)
    faulty = "for i in range(5 * n, 5 * n + 5):\n                    if i == 2 and first_time(i): 1 / 0\n"
    source = KINDS[kind].replace("yield from range(5 * n, 5 * n + 5)", faulty + " " * 20 + "yield i")
    project.write(
        source.replace("called(i)\n" + " " * 16 + "yield", "if i == 2 and first_time(i): 1 / 0\n" + " " * 16 + "yield")
    )
    assert "ZeroDivisionError" in project.build(*inputs, "--limit", 4, status=1).stderr
    project.build(*inputs, "--limit", 4)
    assert served(project.cache) == [0, 1, 2, 3]


def test_a_job_that_always_fails_is_called_only_so_often(project):
    inputs = write(project, "job", 100)
    project.write(KINDS["job"].replace('"i": i', '"i": 1 / 0'))
    assert "3 failures" in project.build(*inputs, "--limit", 3, status=1).stderr
    assert project.calls() == each_once(3)


def test_workers_that_die_change_nothing(project):
    inputs = write(project, "job", 30)
    crash = "if i % 9 == 4 and first_time(i): os._exit(9)"
    project.write(KINDS["job"].replace("called(i)", f"called(i)\n{' ' * 16}{crash}"))
    project.build(*inputs, "--limit", 42, "--workers", 2)
    assert served(project.cache) == list(range(42))
    assert set(project.calls()) == set(each_once(42))


def test_an_edited_listing_is_noticed_within_the_limit(project):
    inputs = write(project, "job", 2)
    versioned = KINDS["job"].replace("def samples", f"version = '1'\n\n{' ' * 12}def samples")
    project.write(versioned)
    project.build(*inputs, "--limit", 3)
    project.write(versioned.replace("range(5 * n,", "range(5 * n + 1,"))
    project.build(*inputs, "--limit", 3)
    assert served(project.cache) == [1, 2, 3]


@pytest.mark.parametrize("limit", [0, -1, 2.5, True, "3"])
def test_a_limit_is_a_count(tmp_path, limit):
    with pytest.raises(fc.UsageError, match="--limit is"):
        fc.build(dict, tmp_path, inputs=[1], limit=limit)


def outcome(i, fate):
    return {"good": {"i": i}, "skip": fc.Skip("no"), "fail": ValueError("bad")}[fate]


class Listed(fc.Job):
    def samples(self, rows):
        return [fc.Sample(f"k{i}", (i, fate), {"i": i}) for i, fate in rows[1]]

    def compute(self, row):
        if isinstance(result := outcome(*row), BaseException):
            raise result
        return result


class Batched(Listed):
    batch_size = 3

    def compute_batch(self, rows):
        return [outcome(*row) for row in rows]


class Selecting(Listed):
    def select(self, table):
        return table["i"].to_numpy() % 3 != 1


def generating(rows):
    for row in rows[1]:
        result = outcome(*row)
        if isinstance(result, ValueError):
            raise result
        yield result


def returning(rows):
    return list(generating(rows))


@settings(max_examples=12)
@given(
    st.sampled_from([Listed, Batched, Selecting, generating, returning]),
    st.lists(st.lists(st.sampled_from(["good"] * 5 + ["skip"] * 2 + ["fail"]), max_size=7), min_size=1, max_size=9),
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
)
def test_it_serves_what_a_plain_loop_gives_first(job, fates, limits):
    inputs = [(n, [(10 * n + at, fate) for at, fate in enumerate(own)]) for n, own in enumerate(fates)]
    if job is generating:  # one that fails after the limit takes back samples that were served
        inputs = [(n, rows[:1] + [row for row in rows[1:] if row[1] != "fail"]) for n, rows in inputs]
    sound = [rows for _, rows in inputs if isinstance(job, type) or "fail" not in dict(rows).values()]
    loop = [i for rows in sound for i, fate in rows if fate == "good" and not (job is Selecting and i % 3 == 1)]
    with tempfile.TemporaryDirectory() as cache:
        for step, limit in enumerate(limits):
            report = fc.build(job, cache, inputs=inputs, limit=limit, workers=0, max_failures=100)
            assert served(cache) == loop[: max(limits[: step + 1])]
            assert report.samples == len(served(cache)) and report.complete != report.partial
            assert not report.complete or served(cache) == loop
            assert report.complete or limit <= len(loop)
        fc.build(job, cache, inputs=inputs, workers=0, max_failures=100)
        assert served(cache) == loop
