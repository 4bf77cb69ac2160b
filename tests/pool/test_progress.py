"""Progress counts samples, and says nothing where it knows nothing."""

import itertools
import re

import numpy as np
import pytest

import featcache as fc
from featcache import progress
from featcache.pool.tally import Portions, Tally, UnderWay
from featcache.worker.traces import traces_of


def tally_with_first_taken(weights, *columns):
    tally = Tally(np.array(weights, float), *map(np.array, columns))
    tally.add(list(range(len(weights))))
    tally.remove([0])
    return tally


def at_first(attempts):
    return [UnderWay(Portions.of([0]), 0, attempts)]


def test_one_count_serves_for_the_other_inputs_by_their_weights():
    tally = tally_with_first_taken([1, 1, 2])
    assert tally.fraction(10, at_first(10)) == 0 and tally.lacks_count(*at_first(10))
    tally.note_count(0, 100)
    assert tally.fraction(10, at_first(10)) == pytest.approx(10 / 400) and not tally.lacks_count(*at_first(10))
    tally.note_count(2, 0)
    assert tally.fraction(10, at_first(10)) == pytest.approx(10 / (100 + 100 / 3))


def test_earlier_runs_give_counts_and_what_they_built_is_not_left():
    tally = tally_with_first_taken([1, 1, 1], [-1, 100, 100], [20, 100, 30])
    assert tally.fraction(10, at_first(10)) == pytest.approx(10 / 150)


def test_finished_inputs_give_an_estimate():
    tally = tally_with_first_taken([1, 3, 4])
    tally.note_finished(Portions.of([0]))
    tally.remove([1])
    assert tally.fraction(80, [UnderWay(Portions.of([1]), 0, 30)]) == pytest.approx(80 / 400)


def test_a_line_has_no_percentage_until_one_is_known(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_PAUSE", 0)
    with progress.Progress("Building") as shown:
        for fraction in (0, 0.25):
            shown.show(progress.Status(7, 0, 0, fraction, 0, 0))
    unknown, known = capsys.readouterr().err.splitlines()
    assert unknown.startswith("Building: 7 samples") and "ETA" not in unknown
    assert known.startswith("Building 25%: 7 samples") and "ETA" in known


@pytest.mark.parametrize("listing", ["return range(200)", "yield from range(200)"])
def test_the_first_large_input_shows_progress(project, listing):
    project.write(f"""
        from featcache import progress
        from featcache.pool import dispatch
        progress._FIRST_PAUSE = progress._LONGEST_PAUSE = dispatch.COUNTING_PAUSE = 0.1

        class job(fc.Job):
            def samples(self, n):
                {listing}

            def compute(self, number):
                time.sleep(0 if os.path.exists("go on") else 0.1)
                return {{"number": number}}
    """)
    (project.folder / "n.json").write_text("[0, 1]")
    process = project.start("--inputs", "@n.json", "--workers", 1)
    while not (found := re.match(r"Building (\d+)%: (\d+) samples.*ETA", line := process.stdout.readline())):
        assert line
    percent, samples = map(int, found.groups())
    assert samples < 200 and abs(percent - samples / 4) <= 1
    (project.folder / "go on").touch()
    assert process.wait() == 0 and [sample["number"] for _, sample in project.contents()] == [*range(200)] * 2


IDS = itertools.count()


@pytest.mark.parametrize("state", ["nothing", "attribute", "nested", "class", "closure", "global", "generator"])
def test_state_that_a_listing_keeps_is_seen_so_that_a_lone_worker_does_not_count(state):
    closed_over = []

    class Keeps(fc.Job):
        seen = set()  # noqa: RUF012

        def setup(self):
            self.number, self.nested, self.rng = 0, {"a": [0]}, np.random.default_rng(0)

        def samples(self, _):
            self.number += state == "attribute"
            self.nested["a"][0] += state == "nested"
            self.seen.update([1] * (state == "class"))
            closed_over.extend([1] * (state == "closure"))
            self.rng.random(int(state == "generator"))
            return [next(IDS) for _ in range(state == "global")]

    job = Keeps()
    job.setup()
    before = traces_of(job)
    job.samples(0)
    assert (traces_of(job) == before) == (state == "nothing")


def test_a_line_tells_this_nodes_samples_from_the_others(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_PAUSE", 0)
    with progress.Progress("Building") as shown:
        shown.show(progress.Status(7, 0, 0, 0.5, 0, 0, elsewhere=43))
    assert capsys.readouterr().err.startswith("Building 50%: 43 samples tried by other nodes; here 7 done, ")
