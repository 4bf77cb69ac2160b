"""The protocol among more nodes than real processes allow."""

import random
from collections import Counter

import pytest

from tests.builder.elastic.crowd import Machine, simulate


def committed(nodes):
    return Counter(place for node in nodes for place in node.taken[: node.committed])


def test_nodes_that_start_at_one_instant_never_compute_the_same(tmp_path):
    nodes = simulate(tmp_path / "cache", [Machine()] * 12, 70, patience=60)
    assert committed(nodes) == Counter(range(70))
    assert Counter(node.ending.name for node in nodes) == {"FINISH": 1, "FOLLOW": 11}
    assert min(node.committed for node in nodes) > 0


@pytest.mark.parametrize("seed", range(2))
def test_the_survivors_do_all_that_the_dead_had_not_committed(tmp_path, seed):
    rng = random.Random(seed)
    machines = [Machine(rng.choice([1, 4]), rng.uniform(0, 4), rng.uniform(4, 12)) for _ in range(4)]
    nodes = simulate(tmp_path / "cache", [*machines, Machine(), Machine(joins=8)], 45, patience=90, seed=seed)
    assert committed(nodes) == Counter(range(45))
    assert all(node.ending for node in nodes[4:])
