"""The policy on numbers alone, and then real workers under a cap. Peaks are measured in benchmarks/memory.py."""

import re

import pytest

from featcache.pool.memory.policy import Policy, Use

MB = 1 << 20


def simulate(cap, wanted, size_of, seconds=120):
    """Workers that finish ten samples a second. Returns the peak, the last second's crew and how many were started."""
    policy, uses, peak, started, crews = Policy(cap), [], 0, 0, []
    for tick in range(seconds * 50):
        now = tick / 50
        for use in uses:
            samples = int((now - use.born) * 10)
            use.observe(now, size_of(samples), samples)
        peak = max(peak, 100 * MB + sum(use.size for use in uses))
        verdict = policy.decide(now, 100 * MB, uses)
        uses = [use for use in uses if use not in verdict.kill and not use.leaving]
        for use in verdict.retire:
            use.leaving = True
        new = [Use(now, setup=0.0) for _ in range(min(verdict.room, wanted - len(uses)))]
        uses, started = uses + new, started + len(new)
        crews.append(len(uses))
    return peak, max(crews[-50:]), started


@pytest.mark.parametrize(("cap", "size", "crew"), [(2048, 500, 3), (20_000, 900, 18), (48_000, 50, 88), (700, 550, 1)])
def test_steady_workers_fill_the_cap_and_stay(cap, size, crew):
    peak, running, started = simulate(cap * MB, 88, lambda samples: size * MB)
    assert running == started == crew and peak <= cap * MB


def test_workers_that_outgrow_the_first_guess_are_thinned_out():
    peak, running, _ = simulate(8192 * MB, 16, lambda samples: min(samples * 100, 3000) * MB)
    assert peak < 1.05 * 8192 * MB and running == 2


def test_a_slow_leak_is_recycled_and_costs_no_workers():
    peak, running, started = simulate(2048 * MB, 8, lambda samples: (30 + samples // 2) * MB, seconds=600)
    assert peak <= 2048 * MB and running == 8 and started > 16


def test_a_sample_over_the_cap_slows_no_other():
    policy = Policy(1000 * MB)
    for samples in (40, 0):  # where it is met, and then as a new worker's first
        use = Use(0, setup=0.0)
        use.observe(1, 50 * MB, samples)
        use.observe(2, 1200 * MB, samples)
        assert policy.decide(2, 100 * MB, [use]).kill == [use]
    use = Use(2, setup=0.0)
    use.observe(3, 50 * MB, 5)
    assert policy.decide(3, 100 * MB, [use]).room and policy.need == 50 * MB and policy.max_samples > 10**9


GREEDY = """
@dataclass
class job(fc.Job):
    hold: int = 0
    leak: int = 0

    def inputs(self):
        return list(range(120))

    def setup(self):
        self.kept = [np.ones(self.hold << 20, "u1")]

    def compute(self, number):
        self.kept.append(np.ones(self.leak << 20, "u1"))
        time.sleep(0.01)
        return {"pid": os.getpid()}
"""


def pids(project):
    return [sample["pid"] for _, sample in project.contents()]


def test_only_the_workers_that_fit_are_started(project):
    project.write(GREEDY)
    result = project.build("--workers", 8, "--max-memory", "530M", "--set", "hold=150")
    assert re.search(r"running 2 of 8 workers: each needs 1[56]\d MB", result.stderr)
    assert len(pids(project)) == 120 and len(set(pids(project))) == 2


def test_a_leaking_worker_is_replaced(project):
    project.write(GREEDY)
    result = project.build("--workers", 1, "--max-memory", "350M", "--set", "leak=5")
    assert len(pids(project)) == 120 and len(set(pids(project))) >= 2 and "keep growing" in result.stderr


@pytest.mark.parametrize(("hold", "leak", "cap"), [(0, 60, "350M"), (400, 5, "560M")])
def test_a_leak_fails_no_sample_however_fast_and_however_near_the_cap(project, hold, leak, cap):
    project.write(GREEDY.replace("120", "30"))
    project.build("--workers", 4, "--max-memory", cap, "--set", f"hold={hold}", f"leak={leak}")
    assert len(pids(project)) == 30


def test_a_cap_too_small_for_one_worker_says_what_one_needs(project):
    project.write(GREEDY)
    result = project.build("--max-memory", "200M", "--set", "hold=400", status=1)
    assert 400 <= int(re.search(r"one needs (\d+) MB", result.stderr)[1]) <= 600


OVERSIZED = """
def job(number):
    if number < 0:
        kept = np.ones(150 << 20, "u1")
        time.sleep(600)
    return {"x": number}
"""


def test_inputs_that_need_more_than_the_cap_fail_alone_in_this_build_and_the_next(project):
    project.write(OVERSIZED)
    for last in (10, 20):
        (project.folder / "inputs.json").write_text(str([*range(-7, 0), *range(5), -8, *range(5, last)]))
        result = project.build("--inputs", "@inputs.json", "--workers", 1, "--max-memory", "120M", "--max-failures", 8)
        assert [sample["x"] for _, sample in project.contents()] == list(range(last))
        assert "more memory than --max-memory allows" in result.stderr


@pytest.mark.parametrize(("inputs", "allowed", "least"), [(1000, 5, 150), (2, 5, 120)])
def test_a_job_that_fits_nowhere_stops_early(project, inputs, allowed, least):
    project.write(OVERSIZED)
    (project.folder / "inputs.json").write_text(str(list(range(-inputs, 0))))
    result = project.build("--inputs", "@inputs.json", "--max-memory", "120M", "--max-failures", allowed, status=1)
    assert int(re.search(r"Not even one worker fits.*one needs (\d+) MB", result.stderr)[1]) >= least
