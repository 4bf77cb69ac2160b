"""Workers and whole nodes are killed at random. FEATCACHE_CHAOS_RUNS sets how many seeds are tried."""

import contextlib
import os
import random
import signal
import time

import psutil
import pytest

import featcache as fc

COMMON = """
def numbers(n):
    return range(n * 7 % 23)

def pause():
    called("sample")
    time.sleep(0.002)
"""
JOBS = [
    """
@dataclass
class job(fc.Job):
    def samples(self, n):
        for k in numbers(n):
            yield fc.Sample(f"{n}-{k}", (n, k), {"k": k})

    @fc.feature
    def ragged(self, data):
        pause()
        if data[1] == 5:
            raise fc.Skip("five")
        return np.full(data[1], data[0])

    @fc.feature
    def fixed(self, data):
        return np.array(data)
""",
    """
def job(n):
    for k in numbers(n):
        pause()
        if k != 5:
            yield fc.Sample(f"{n}-{k}", {"ragged": np.full(k, n), "fixed": np.array([n, k])}, {"k": k})
""",
]
CLEAN = [(f"{n}-{k}", {"ragged": [n] * k, "fixed": [n, k]}) for n in range(24) for k in range(n * 7 % 23) if k != 5]


def start_nodes(project, rng, elastic):
    nodes = rng.randint(1, 3)
    shape = ["--inputs", "@n.json", "--workers", rng.randint(1, 3), "--shard-size", rng.choice([1, 300, 2000, "1M"])]
    if elastic:
        return [project.start(*shape, "--elastic") for _ in range(nodes + 1)]
    ranks = [*range(nodes), *([rng.randrange(nodes)] if rng.random() < 0.3 else [])]  # sometimes one rank twice
    return [project.start(*shape, "--node-rank", rank, "--num-nodes", nodes) for rank in ranks]


def strike(project, nodes, rng, *, may_be_gentle):
    """Signal a node or one of its processes. Returns whether that ended a process of a build under way."""
    running = [node for node in nodes if node.poll() is None]
    if not running:
        return False
    node, number = rng.choice(running), signal.SIGTERM if may_be_gentle and rng.random() < 0.4 else signal.SIGKILL
    try:
        victim = rng.choice(
            [process for process in (node, *node.children(recursive=True)) if is_alive(process)] or [node]
        )
        landed = is_alive(victim) and number == signal.SIGKILL
        victim.send_signal(number)
    except psutil.NoSuchProcess:
        return False
    project.until(lambda: not (landed and is_alive(victim)))
    return landed


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEATCACHE_CHAOS_RUNS", "4"))))
def test_the_result_equals_a_clean_build(project, seed):
    rng = random.Random(seed)
    project.write(COMMON + JOBS[seed % 2])
    (project.folder / "n.json").write_text(str(list(range(24))))
    is_elastic = seed % 4 >= 2  # in the end; what came before may have had fixed shares
    landed = 0
    for _ in range(2):
        nodes, kills = start_nodes(project, rng, is_elastic and rng.random() < 0.8), rng.randint(1, 4)
        while kills:
            goal = len(project.lines()) + rng.randint(1, 15)
            project.until(lambda: len(project.lines()) >= goal or all(n.poll() is not None for n in nodes))  # noqa: B023
            if all(node.poll() is not None for node in nodes):
                break
            if strike(project, nodes, rng, may_be_gentle=landed > 0):
                kills, landed = kills - 1, landed + 1
            if rng.random() < 0.2:
                with contextlib.suppress(fc.BuildError, fc.CacheError):
                    fc.index(project.cache, allow_partial=True)
        time.sleep(rng.random() / 20)
        for node in nodes:
            if node.poll() is None:
                node.kill()
            assert "Traceback" not in node.communicate()[0]
    assert landed, "every build ended before a kill could land"
    if rng.random() < 0.3:
        project.run("clean", "cache", "--older-than", 0)
    nodes = start_nodes(project, rng, is_elastic)
    if is_elastic:  # the others must finish without one, whether it dies, is stopped or freezes
        goal = len(project.lines()) + rng.randint(1, 30)
        project.until(lambda: len(project.lines()) >= goal or any(node.poll() is not None for node in nodes))
        with contextlib.suppress(psutil.NoSuchProcess):
            nodes.pop().send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP]))
    for node in nodes:
        output = node.communicate()[0]
        assert node.returncode == 0, output
    if not is_elastic:
        fc.index(project.cache)
    assert project.contents() == CLEAN
    assert fc.open(project.cache).tags["k"].to_pylist() == [sample["fixed"][1] for _, sample in CLEAN]
