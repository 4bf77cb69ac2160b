"""Tags follow their code, samples are paired only where that is safe, and no changed input is passed."""

import os
import shutil

import numpy as np
import pytest

import featcache as fc
from tests.builder.change.scripts import build, write

TAGGED = """
LABEL = os.environ.get("LABEL", "a")

@dataclass
class job(fc.Job):
    most: int = field(default=9, compare=False)

    def samples(self, n):
        for k in range(3):
            yield fc.Sample(KEY, (n, k), {"label": LABEL, "k": k«|, "new": n»})

    SELECT

    @fc.feature(VERSION)
    def x(self, data):
        called(*data)
        return list(data)
"""
SELECT = "def select(self, table): return table['k'].to_numpy() < self.most"


def tagged(key="f'{n}-{k}'", version="version=1", select=""):
    return TAGGED.replace("KEY", key).replace("VERSION", version).replace("SELECT", select)


def tags(project, name):
    return fc.open(project.cache).tag(name).to_pylist()


@pytest.mark.parametrize(
    "text", [tagged(), tagged(key="None"), tagged(select=SELECT)], ids=["keys", "no keys", "select"]
)
def test_corrected_and_new_tags_reach_the_manifest_with_nothing_computed(project, text):
    write(project, text, 0)
    build(project)
    before = project.contents()
    project.calls()
    for label in "bab":
        build(project, env={"LABEL": label})
        assert tags(project, "label") == [label] * 18
    write(project, text, 1)
    for rank in range(2):
        build(project, "--node-rank", rank, "--num-nodes", 2, "--workers", 4)
        project.run("index", "cache", status=1 - rank)
    project.run("clean", "cache", "--older-than", 0)
    project.run("verify", "cache")
    shutil.rmtree(project.cache / "manifests")
    fc.index(project.cache)
    assert tags(project, "new") == [n for n in range(6) for _ in range(3)] and tags(project, "label") == ["a"] * 18
    assert project.contents() == before and not project.calls()


def test_a_selection_that_widens_after_new_tags_has_those_throughout(project):
    write(project, tagged(select=SELECT), 0)
    build(project, "--set", "most=1")
    build(project, "--set", "most=1", env={"LABEL": "b"})
    project.calls()
    build(project, "--set", "most=2", env={"LABEL": "b"})
    assert tags(project, "label") == ["b"] * 12 and project.calls() == {f"{n} 1": 1 for n in range(6)}


def test_without_versions_tags_follow_under_keep_and_are_else_computed_with_their_samples(project):
    write(project, tagged(version=""), 0)
    build(project)
    write(project, tagged(version=""), 1)
    project.calls()
    assert "job.samples" in build(project, status=1)
    build(project, "--keep")
    assert len(tags(project, "new")) == 18 and not project.calls()
    build(project, env={"LABEL": "b"})
    assert tags(project, "label") == ["b"] * 18 and len(project.calls()) == 18


def test_tags_that_a_setting_changes_still_bring_new_features(project):
    text = """
        @dataclass
        class job(fc.Job):
            kind: str = field(default="a", compare=False)
            version = 1

            def samples(self, n):
                yield fc.Sample(str(n), self.kind, {"kind": self.kind})

            def compute(self, kind):
                return {"x": kind}
    """
    write(project, text, 0)
    build(project)
    build(project, "--set", "kind=b")
    assert [sample["x"] for _, sample in project.contents()] == ["b"] * 6


SHUFFLED = """
import random

class Track:
    def __init__(self, name):
        self.name = name

class job(fc.Job):
    def samples(self, n):
        names = [f"{n}-{k}" for k in range(8)]
        random.Random(os.environ.get("ORDER")).shuffle(names)
        yield from map(WRAP, names)

    @fc.feature
    def history(self, track):
        called("history")
        return NAME
«|
    @fc.feature
    def future(self, track):
        return NAME»
"""


@pytest.mark.parametrize(
    ("wrap", "name"),
    [("str", "track"), ("Track", "track.name"), ("lambda name: {'a': [np.array(name)]}", "str(track['a'][0])")],
)
@pytest.mark.parametrize("order", ["first", "second"])
def test_numbered_samples_are_paired_only_if_they_are_the_same(project, wrap, name, order):
    text = SHUFFLED.replace("WRAP", wrap).replace("NAME", name)
    write(project, text, 0)
    build(project, env={"ORDER": "first"})
    project.calls()
    write(project, text, 1)
    build(project, env={"ORDER": order})
    samples = [sample for _, sample in project.contents()]
    assert [s["history"] for s in samples] == [s["future"] for s in samples] and len(
        {s["future"] for s in samples}
    ) == 48
    assert project.calls()["history"] == (0 if order == "first" else 48)


def test_workers_that_share_an_input_and_list_it_differently_leave_it_to_one(project):
    write(project, SHUFFLED.replace("WRAP", "str").replace("NAME", "track"), 0)
    (project.folder / "n.json").write_text("[0]")
    assert "one worker takes" in build(project, "--workers", 3)
    assert sorted(sample["history"] for _, sample in project.contents()) == [f"0-{k}" for k in range(8)]


def on_node(project, rank, nodes, folder="in"):
    project.build("--inputs", folder, "--node-rank", rank, "--num-nodes", nodes, "--workers", 1)


@pytest.fixture
def arrays(project):
    project.write("def job(path):\n    called(os.path.basename(path))\n    return {'x': int(np.load(path))}")
    (project.folder / "in").mkdir()
    for number in range(3):
        np.save(project.folder / f"in/{number}.npy", number)
    return project


@pytest.mark.parametrize("first_nodes", [1, 3])
def test_index_refuses_a_whole_share_that_another_node_saw_changed(arrays, first_nodes):
    for rank in range(first_nodes):
        on_node(arrays, rank, first_nodes)
    np.save(arrays.folder / "in/2.npy", 7)
    on_node(arrays, 0, 3)
    assert "2.npy" in arrays.run("index", "cache", status=1).stderr
    on_node(arrays, 2, 3)
    fc.index(arrays.cache)
    assert [sample["x"] for _, sample in arrays.contents()] == [0, 1, 7]


def test_nodes_with_their_own_copies_of_the_data_outdate_nothing(arrays):
    for rank in range(3):
        copy = shutil.copytree(arrays.folder / "in", arrays.folder / f"copy{rank}")
        for file in copy.iterdir():
            os.utime(file, (1e9 + rank, 1e9 + rank))
    for rank in [0, 1, 2] * 2:
        on_node(arrays, rank, 3, f"copy{rank}")
    assert fc.index(arrays.cache).samples == 3 and sum(arrays.calls().values()) == 3
