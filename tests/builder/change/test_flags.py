"""What follows a change: --rebuild, --keep, --redo, `check`, and what is stored and shown of it."""

import json

import numpy as np
import pytest

import featcache as fc
from tests.builder.change.scripts import build, values, write
from tests.format import doc_reader

SCALED = """
import helpers
K = int(os.environ.get("K", 1))
START = time.time() if "CLOCK" in os.environ else 0

def job(n):
    called(n)
    return {"x": helpers.scale(n) * K + 0 * int(START)}
# FILE helpers.py
def scale(x):
    return x * «1|10»
"""
SPARSE = """
TABLE = np.arange(1000)
TABLE[int(os.environ.get("AT", 999))] = -1

def job(n):
    called(n)
    return {"x": int(TABLE[n])}
"""


def count(project):
    return sum(project.calls().values())


def test_rebuild_gives_the_new_values_once_and_going_back_finds_the_old(project):
    write(project, SCALED, 0)
    build(project)
    write(project, SCALED, 1)
    assert "helpers.scale" in build(project, "--rebuild")
    assert values(project) == [0, 10, 20, 30, 40, 50]
    build(project, "--rebuild", env={"K": "2"})
    assert values(project) == [0, 20, 40, 60, 80, 100]
    project.calls()
    build(project, "--rebuild", env={"K": "2"})
    write(project, SCALED, 0)
    build(project, "--rebuild")
    assert values(project) == [0, 1, 2, 3, 4, 5] and not count(project)


def test_going_back_does_not_take_results_of_other_circumstances(project):
    write(project, SCALED, 0)
    build(project)
    write(project, SCALED, 1)
    build(project, "--rebuild")
    write(project, SCALED, 0)
    build(project, "--rebuild", env={"K": "3"})
    assert values(project) == [0, 3, 6, 9, 12, 15]


def test_keep_stands_for_later_runs_and_later_changes_are_still_noticed(project):
    write(project, SCALED.replace("x * «1|10»", "«x|1 * x»"), 0)
    build(project)
    write(project, SCALED.replace("x * «1|10»", "«x|1 * x»"), 1)
    project.calls()
    assert "helpers.scale" in build(project, "--keep")
    assert "Warning" not in build(project) and not count(project)
    assert "K: 1 → 2" in build(project, env={"K": "2"}, status=1)
    project.calls()
    build(project, "--rebuild")
    assert count(project) == 6


@pytest.mark.parametrize("flag", ["--keep", "--rebuild"])
def test_changed_data_that_a_probe_misses_is_warned_of_until_a_flag_settles_it(project, flag):
    write(project, SPARSE, 0)
    build(project)
    project.calls()
    for calls in (4, 0):
        assert "may be stale, because they were computed before a change (TABLE changed)" in build(
            project, env={"AT": "1"}
        )
        assert count(project) == calls
    assert "since     TABLE changed" in project.run("info", "cache").stdout
    build(project, flag, env={"AT": "1"})
    assert "Warning" not in build(project, env={"AT": "1"})
    assert values(project) == [0, 1 if flag == "--keep" else -1, 2, 3, 4, 5]


def test_rebuild_follows_the_probe_where_only_scalars_changed_and_a_clock_stops_causing_probes(project):
    write(project, SCALED, 0)
    counts = []
    for _ in range(4):
        build(project, "--rebuild", env={"CLOCK": "1"})
        counts.append(count(project))
    assert counts == [6, 4, 4, 0]
    assert "K: 1 → 2" in build(project, env={"CLOCK": "1", "K": "2"}, status=1)


def test_a_typed_number_is_probed_however_often_it_made_no_difference(project):
    write(project, "MOST = int(os.environ['MOST'])\ndef job(n):\n    return {'x': min(n, MOST)}", 0)
    for most in ("100", "200", "300"):
        build(project, env={"MOST": most})
    assert "MOST" in build(project, env={"MOST": "2"}, status=1)


@pytest.mark.parametrize("attribute", ["probe = False", "version = 3"])
def test_a_job_may_have_a_warning_in_place_of_a_probe(project, attribute):
    write(project, SCALED.replace("# FILE", f"job.{attribute}\n# FILE"), 0)
    build(project)
    project.calls()
    for _ in range(2):
        said = build(project, env={"K": "2"})
        assert "Warning" in said and "K: 1 → 2" in said and not count(project)
    build(project, "--rebuild", env={"K": "2"})
    assert values(project) == [0, 2, 4, 6, 8, 10]


def on_node(project, rank, *args, **options):
    return build(project, "--node-rank", rank, "--num-nodes", 3, *args, **options)


def test_nodes_that_differ_harmlessly_build_at_once_and_a_rerun_calls_nothing(project):
    write(project, "RANK = int(os.environ['R'])\ndef job(n):\n    called(n)\n    return {'x': n + 0 * RANK}", 0)
    flags = ["--inputs", "@n.json", "--num-nodes", 3, "--rebuild", "--workers", 1]
    nodes = [project.start(*flags, "--node-rank", rank, env={"R": str(rank)}) for rank in range(3)]
    assert [node.wait() for node in nodes] == [0, 0, 0]
    assert "Warning" not in project.run("index", "cache").stderr
    project.calls()
    for rank in range(3):
        on_node(project, rank, "--rebuild", env={"R": str(rank)})
    assert values(project) == [0, 1, 2, 3, 4, 5] and not count(project)


MEETING = """
import helpers
K = int(os.environ["K"])

def job(n):
    first_time(os.environ["K"])
    while not (os.path.exists("once-1") and os.path.exists("once-2")):
        time.sleep(0.01)
    return {"x": (n + 1) * K}
# FILE helpers.py
"""


@pytest.mark.parametrize("flag", ["--rebuild", "--keep"])
def test_nodes_that_differ_in_what_matters_are_not_indexed(project, flag):
    write(project, MEETING, 0)
    flags = ["--inputs", "@n.json", "--num-nodes", 2, "--workers", 1]
    nodes = [project.start(*flags, "--node-rank", rank, env={"K": str(rank + 1)}) for rank in range(2)]
    assert 1 in [node.wait() for node in nodes]
    for options in ({}, {"allow_partial": True}):
        with pytest.raises(fc.BuildError, match=r"mixes two kinds .* differ in K"):
            fc.index(project.cache, **options)
    assert "MIXED" in project.run("info", "cache").stdout
    assert "differ in K" in build(project, env={"K": "1"}, status=1)
    build(project, flag, env={"K": "1"})
    assert (values(project) == [1, 2, 3, 4, 5, 6]) == (flag == "--rebuild")


def test_a_late_node_joins_a_rebuild_and_one_that_disagrees_refuses(project):
    write(project, SCALED, 0)
    build(project)
    on_node(project, 0, "--rebuild", env={"K": "2"})
    assert "Rank 0 has begun to rebuild" in on_node(project, 1, "--rebuild", env={"K": "3"}, status=1)
    project.calls()
    for rank in (1, 2):
        on_node(project, rank, "--rebuild", env={"K": "2"})
    fc.index(project.cache)
    assert values(project) == [0, 2, 4, 6, 8, 10] and count(project) == 4


def test_a_package_agrees_with_itself_installed_or_editable(project):
    package = "K = 2\ndef scale(x):\n    return x * K\n"
    text = (
        "import sys\nsys.path.insert(0, '«src|site-packages»')\nfrom lib import scale\ndef job(n):\n"
        "    return {'x': scale(n)}\n"
    )
    text += f"# FILE src/lib/__init__.py\n{package}# FILE site-packages/lib/__init__.py\n{package}"
    for rank in range(3):
        write(project, text, rank % 2)
        assert "Warning" not in on_node(project, rank, "--rebuild")
    fc.index(project.cache)
    assert values(project) == [0, 2, 4, 6, 8, 10]


FEATURES = """
class job(fc.Job):
    def compute(self, n):
        called("a")
        return {"a": n, "also": n}

    @fc.feature(version=1)
    def b(self, n):
        called("b")
        return n * int(os.environ.get("K", 1))
"""


def test_redo_computes_again_once_for_each_label(project):
    write(project, FEATURES, 0)
    build(project)
    project.calls()
    for _ in range(2):
        for rank in range(3):
            on_node(project, rank, "--redo", "b=fix", env={"K": "2"})
    assert project.calls() == {"b": 6}
    build(project)
    assert values(project, "b") == [0, 2, 4, 6, 8, 10] and not project.calls()
    build(project, "--redo", "fix")
    assert project.calls() == {"a": 6}
    build(project, "--redo", "also=again", "--redo", "fix")
    assert project.calls() == {"a": 6}
    assert "It has: b, a, also" in build(project, "--redo", "c=fix", status=2)


def test_redo_from_python(tmp_path):
    for label, computed in [("one", 2), ("one", 0), ({"x": "two"}, 2), (["one"], 0), (None, 0)]:
        assert fc.build(lambda n: {"x": n}, tmp_path, inputs=[1, 2], workers=1, redo=label).computed == computed
    with pytest.raises(fc.UsageError, match="redo is a label"):
        fc.build(lambda n: {"x": n}, tmp_path, inputs=[1, 2], redo=True)


def test_check_gives_each_features_largest_difference_and_changes_nothing(project):
    text = "def job(n):\n    return {'x': np.float32(n * «1|1.5»), 'same': [n], 'noise': np.random.rand()}"
    write(project, text, 0)
    build(project)
    before = project.files()
    arguments = ["check", "job.py:job", "--inputs", "@n.json", "--out", "cache"]
    assert "x      equal on 6 samples: largest difference 0" in project.run(*arguments).stdout
    write(project, text, 1)
    lines = project.run(*arguments, "--samples", 3, status=1).stdout.splitlines()
    rows = {line.split()[0]: line for line in lines}
    assert rows["Changed:"] == "Changed: job."
    assert "DIFFERS on 2 of 3 samples, such as '2': largest difference 2.5" in rows["x"]  # 0 times 1.5 is 0
    assert "equal" in rows["same"] and "each time" in rows["noise"]
    assert project.files() == before


SECRETS = """
HF_TOKEN = "hf_firstsecret"
NOTE = "a private note"
SIZE = 4

@dataclass
class job(fc.Job):
    api_key: str = ""
    client: dict = field(default_factory=lambda: {"password": "thirdsecret", "retries": 2})

    def compute(self, n):
        return {"x": np.zeros(SIZE) * len([HF_TOKEN, NOTE, self.api_key, self.client])}
"""


def test_info_shows_what_a_cache_was_built_from_and_no_secret_is_stored(project):
    write(project, SECRETS, 0)
    build(project, "--set", "api_key=secondsecret")
    assert " 0 to do" in build(project, "--set", "api_key=rotated")
    shown = project.run("info", "cache").stdout
    assert all(words in shown for words in ("job.compute", "SIZE = 4", "NOTE", "numpy "))
    (source,) = json.loads(project.run("info", "cache", "--json").stdout)["built_from"]
    assert source["values"]["SIZE"] == ["4"] and "numpy" in source["libraries"]
    files = [*project.cache.glob("plans/*"), *project.cache.glob("provenance/*")]
    stored = shown + str([doc_reader.document(file.read_bytes())[0] for file in files])
    assert "job.compute" in stored and not [
        word for word in ("secret", "rotated", "private", "HF_TOKEN") if word in stored
    ]


def test_damaged_provenance_is_named_and_repaired_with_nothing_computed_again(project):
    write(project, SCALED, 0)
    build(project)
    (file,) = project.cache.glob("provenance/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert "--repair" in build(project, status=1)
    project.run("verify", "cache", "--repair")
    assert " 0 to do" in build(project)


def test_a_module_that_was_edited_after_its_import_stops_the_build(project):
    text = """
        import helpers
        if __name__ == "__main__":
            time.sleep(1.1)
            open("helpers.py", "w").write("def scale(x): return 2 * x")
            fc.build(lambda n: {"x": helpers.scale(n)}, "cache", inputs=[1], workers=1)
        # FILE helpers.py
        def scale(x): return x
    """
    write(project, text, 0)
    assert "helpers.py was edited after Python read it" in build(project, status=1)


def test_weights_that_are_replaced_during_a_build_stay_watched(project):
    text = """
        def job(n):
            if n == 3 and first_time("training"):
                np.save("w.npy", 2)
            return {"x": int(np.load("w.npy"))}
    """
    write(project, text, 0)
    np.save(project.folder / "w.npy", 1)
    assert "Warning: the file 'w.npy' changed during the build" in build(project)
    assert "the file 'w.npy' changed" in build(project, status=1)
