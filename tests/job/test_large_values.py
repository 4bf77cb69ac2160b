"""A large value in one of the caller's modules is pickled only if the workers' import gives another."""

import pytest

from tests.builder.change.scripts import build, values, write

PROJECT = """
import helpers
if __name__ == "__main__":
    helpers.CHANGED.weights[-1] = helpers.LOCKED[0][-1] = 5
    BEFORE
    fc.build(helpers.job, "cache", inputs=range(2), workers=2)
# FILE helpers.py
import threading, numpy as np
class Model:
    def __init__(self): self.weights = np.ones(300_000)
    def __getstate__(self): return {"weights": self.weights, "after": Witness(self.weights[-1])}
class Witness(float):
    def __reduce__(self):
        open("calls", "a").write(f"pickled {int(self)}\\n")
        return float, ()
SAME, CHANGED, LOCKED = Model(), Model(), [np.ones(300_000), threading.Lock()]
def job(n): return {"x": [each.tolist()[-1] for each in (vars(SAME)["weights"], vars(CHANGED)["weights"], LOCKED[0])]}
"""


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_only_a_changed_one_is_pickled_and_only_once(project, monkeypatch, start):
    monkeypatch.setenv("FEATCACHE_START", start)
    write(project, PROJECT.replace("BEFORE", ""), 0)
    assert "Warning: the workers do not have helpers.LOCKED as" in build(project)
    assert values(project) == [[1, 5, 1]] * 2
    assert project.calls() == {"pickled 5": 1}


def test_no_room_for_a_changed_one_stops_the_build(project):
    pytest.importorskip("resource")
    write(
        project, PROJECT.replace("BEFORE", "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [10**6] * 2)"), 0
    )
    assert "Set TMPDIR to a folder with room" in build(project, status=1)
    assert not list(project.cache.glob("shards/*"))
