"""What a node makes of the claims, failures and endings of others that appear after it began."""

import pytest

import featcache as fc
from featcache.builder.elastic.board import Beat, Board
from featcache.builder.elastic.commons import Commons
from featcache.builder.elastic.lookout import Lookout
from featcache.builder.elastic.remainder import Remainder
from tests.builder.elastic.crowd import LATENCY, Machine, simulate
from tests.ledger.simulated import Numbers, SimulatedNode


class Corrupt(fc.Job):
    def compute(self, n):
        if n == 1:
            raise ValueError("corrupt")
        return {"x": n}


def test_a_failure_on_another_node_is_left_to_the_next_build(tmp_path):
    def begin():
        model = SimulatedNode(Corrupt(), tmp_path, [0, 1, 2], 0, 1)
        return Remainder(model.node, model.outlook), model.node.store

    early, store = begin()
    fc.build(Corrupt(), tmp_path, inputs=[0, 1, 2], workers=1, max_failures=1)
    assert early.refreshed(store).inputs.tolist() == [False, False, False]
    late, store = begin()
    assert late.refreshed(store).inputs.tolist() == [False, True, False]


@pytest.mark.parametrize(("done", "has_ended"), [([0, 2], False), ([0, 1, 2], True)])
def test_an_ending_is_believed_only_if_the_receipts_cover_every_input(tmp_path, done, has_ended):
    model = SimulatedNode(Numbers(), tmp_path / "cache", [0, 1, 2], 0, 1)
    store = model.node.store
    own, other = (Board(store, model.outlook.plan.digest, run * 8, Beat) for run in "ab")
    lookout = Lookout(own, Commons(own, Remainder(model.node, model.outlook), store), "a" * 8)
    model.compute({"b" * 8: done})
    other.beat()
    other.end(tells=True)
    own.look()
    assert lookout.has_ended() == has_ended


@pytest.mark.parametrize("requests", [0.5, 1.5, 2.5, 3.5])
@pytest.mark.parametrize("seed", [0, 1], ids=["with the lower id", "with the higher id"])
def test_a_node_that_comes_a_few_requests_late_computes_nothing_twice(tmp_path, seed, requests):
    nodes = simulate(tmp_path / "cache", [Machine(), Machine(joins=requests * LATENCY)], 1, patience=20, seed=seed)
    assert [place for node in nodes for place in node.taken] == [0]
