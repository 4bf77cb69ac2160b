"""Free workers take over what busy ones have left."""

import json
import time
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import featcache as fc
from featcache.builder import running
from featcache.pool.backlog import Backlog
from featcache.pool.supervisor import Supervisor
from featcache.worker.parts import Costs, cuts_of
from featcache.worker.protocol import ALL, WHOLE, Part, Recall, Work

WORK = Work(0, "a", "a", False, 0, 0, 0, 0)
SLOW = Costs(sample=10.0, listing=0.0)


def positions(work, count):
    first, end = work.part.positions(count)
    return list(range(first, min(end, count)))


@given(st.integers(1, 300), st.integers(0, 300), st.integers(1, 8), st.integers(0, WHOLE - 1))
def test_cuts_share_out_what_is_left_evenly_and_take_nothing_that_is_done(count, done, takers, start):
    work = WORK._replace(counted=count, part=Part(start, WHOLE))
    own = [position for position in range(count) if position * WHOLE >= count * start]
    if not own[done:]:
        return
    parts = work.cut(cuts_of(work, count, own[done], SLOW, Recall(takers / (takers + 1), takers)))
    assert [position for part in parts for position in positions(part, count)] == own
    sizes = [len(positions(part, count)) for part in parts]
    sizes[0] -= done
    assert len(sizes) == min(takers + 1, len(own) - done) and min(sizes) >= max(1, max(sizes) - 1)


def test_a_cut_halves_the_samples_that_are_lacking_and_not_their_positions():
    work = WORK._replace(chosen=[0, 10, 900, 1000], held=[[900, 980], [900, 990]])
    (cut,) = cuts_of(work, 1000, 0, SLOW, Recall(0.5, 1))
    assert Part(cut, WHOLE).positions(1000)[0] == 985


@pytest.mark.parametrize(
    ("pace", "delay", "parts"),
    [(Costs(1, 0), 0, 3), (Costs(0.001, 0), 0, 0), (Costs(1, 60), 0, 0), (Costs(1, 30), 0, 1), (Costs(1, 0), 80, 0)],
)
def test_only_cuts_that_pay_are_made(pace, delay, parts):
    assert len(cuts_of(WORK, 100, 0, pace, Recall(0.75, 3, delay))) == parts


# The large input is slow until two workers have had some of it, or one has had half.
SKEWED = """
class job(fc.Job):
    seen = set()

    def samples(self, count):
        self.open = count
        LISTING

    def compute(self, data):
        called(*data)
        if data[0] == 200 and first_time(os.getpid()) and not first_time("one"):
            first_time("two")
        if data[0] == 200 and data[1] < 100 and not os.path.exists("once-two"):
            time.sleep(0.02)
        return {"data": [self.open, data[1]], "pid": os.getpid()}
"""
COUNTS = [200, 1, 2]
PLAIN = [[count, number] for count in COUNTS for number in range(count)]


def build_skewed(project, listing):
    project.write(SKEWED.replace("LISTING", listing))
    (project.folder / "n.json").write_text(json.dumps(COUNTS))
    said = project.build("--inputs", "@n.json", "--workers", 2).stderr
    samples = [sample for _, sample in project.contents()]
    return said, [sample["data"] for sample in samples], Counter(sample["pid"] for sample in samples[:200])


@pytest.mark.parametrize(
    "listing", ["return [(count, k) for k in range(count)]", "yield from ((count, k) for k in range(count))"]
)
def test_a_large_input_is_shared_once_the_small_ones_are_done(project, listing):
    _, data, by_worker = build_skewed(project, listing)
    assert data == PLAIN and len(by_worker) > 1
    assert set(project.calls().values()) == {1}


def test_an_input_that_each_worker_lists_differently_falls_back_to_one(project):
    said, data, by_worker = build_skewed(
        project, "return [fc.Sample(os.urandom(8).hex(), (count, k)) for k in range(count)]"
    )
    assert "one worker takes" in said and data == PLAIN and len(by_worker) == 1


ONLY_ONCE = """for k in range(count):
            if (count, k) not in self.seen:
                self.seen.add((count, k))
                yield count, k"""


def test_a_listing_that_counting_uses_up_loses_nothing(project):
    assert build_skewed(project, ONLY_ONCE)[1] == PLAIN


def test_a_listing_that_uses_itself_up_loses_nothing_when_a_later_run_goes_on_with_it(project):
    project.write("""
        class job(fc.Job):
            seen = set()

            def samples(self, count):
                for k in range(count):
                    if k not in self.seen:
                        self.seen.add(k)
                        yield k

            def compute(self, k):
                if k == 5 and first_time("fault"):
                    raise OSError("a passing fault")
                return {"k": k}
        """)
    (project.folder / "n.json").write_text("[9]")
    project.build("--inputs", "@n.json", "--workers", 1, status=1)
    project.build("--inputs", "@n.json", "--workers", 1)
    assert [sample["k"] for _, sample in project.contents()] == list(range(9))


@pytest.mark.parametrize("inputs", [[40, 1], [40]])
def test_samples_that_depend_on_earlier_ones_are_not_cut_apart_without_a_word(project, inputs):
    project.write("""
        class job(fc.Job):
            def samples(self, count):
                self.total = np.zeros(2)
                yield from range(count)

            def compute(self, k):
                time.sleep(0.025)
                self.total += k
                return {"total": self.total[0]}
        """)
    (project.folder / "n.json").write_text(json.dumps(inputs))
    said = project.build("--inputs", "@n.json", "--workers", 2).stderr
    if len(inputs) == 1:  # it is divided before any sample is computed
        assert "its values are wrong" in said
    else:
        assert [sample["total"] for _, sample in project.contents()][:40] == np.cumsum(range(40)).tolist()


def test_a_listing_that_seeds_a_global_generator_is_not_cut(tmp_path):
    class Noisy(fc.Job):
        def samples(self, count):
            np.random.seed(count)
            return range(count)

        def compute(self, number):
            time.sleep(0.02)
            return {"x": np.random.rand()}

    fc.build(Noisy, tmp_path, inputs=[60, 1], workers=2)
    assert [sample["x"] for sample in fc.open(tmp_path)][:60] == np.random.RandomState(60).rand(60).tolist()


def test_inputs_that_a_stuck_worker_has_not_begun_go_to_a_free_one(project):
    project.write("""
        def job(number):
            called(number)
            while number == 100 and len(open("calls").readlines()) < 400:
                time.sleep(0.01)
            return {"number": number}
    """)
    (project.folder / "n.json").write_text(json.dumps(list(range(400))))
    project.build("--inputs", "@n.json", "--workers", 2, "--timeout", 30)
    assert project.calls() == {str(number): 1 for number in range(400)}


class Lender(Backlog):
    """As a source that shares its work with other nodes would be."""

    is_open = True

    def __init__(self, *args):
        self.lent, self.settled = [], []
        super().__init__(*args)

    def settle(self, units):
        self.settled += map(self.work, units)


def test_an_open_source_can_lend_work_out_and_bring_it_back(tmp_path, monkeypatch):
    class Slow(fc.Job):
        def samples(self, count):
            return range(count)

        def compute(self, number):
            time.sleep(0.02 * (not (tmp_path / "lent").exists()))
            return {"number": number}

    workers = set()

    def supervise(pool, config, source, limits, watch, **options):
        def lend(supervisor):
            workers.update(member.process for member in supervisor.members)
            if not source.lent and supervisor.has_cut:
                source.lent = source.take(1, is_new=False)
                (tmp_path / "lent").touch()
            elif not source.lent:
                supervisor.recall(0.5)
            elif len(source.settled) == 1 and source.is_open:
                assert supervisor.free == 1 and 0 < supervisor.status.computed < 1000
                source.give_back(source.lent)
                source.is_open = False

        sources.append(source)
        return Supervisor(pool, config, source, limits, lend, **options)

    sources = []
    monkeypatch.setattr("featcache.builder.tasks.Backlog", Lender)
    monkeypatch.setattr(running, "Supervisor", supervise)
    assert fc.build(Slow, tmp_path / "cache", inputs=[1000], workers=1).computed == 1000
    kept, lent = (work.part for work in sources[0].settled)
    assert Part(kept.start, lent.end) == ALL and kept.end == lent.start and len(workers) == 1
