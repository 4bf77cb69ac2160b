"""What a node and a later command read of a cache with many runs and receipts, and what they still notice."""

import os
from collections import Counter
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

import featcache as fc
from featcache.builder.change.notice import compare_with_others
from featcache.format.provenance import Result, Verdict
from featcache.ledger.heartbeat import Heartbeat, Run
from featcache.ledger.index import is_indexed
from featcache.ledger.ledger import Ledger
from featcache.ledger.upkeep.clean import find_litter
from featcache.ledger.upkeep.info import Overview
from featcache.storage import LocalStore
from tests.ledger.simulated import ROWS, Numbers, SimulatedNode, build_at_once

NODES = 12
INPUTS = list(range(4 * NODES))
RANK = 0


class Placed(Numbers):
    version = "1"  # so that a difference gives a verdict without a probe

    def compute(self, row):
        return {"label": row + 0 * RANK}


class Edited(Numbers):
    def compute(self, row):
        return {"label": -row}


@pytest.fixture
def reads(monkeypatch):
    """How often a file was read, by its folder."""
    counts, read = Counter(), LocalStore.read

    def counted(store, path, *span):
        counts[path.partition("/")[0]] += 1
        return read(store, path, *span)

    monkeypatch.setattr(LocalStore, "read", counted)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return counts


def placed(cache, rank, value=None):
    globals()["RANK"] = rank if value is None else value
    return SimulatedNode(Placed(), cache, INPUTS, rank, NODES)


def keys(inputs):
    return [f"{name}-{row}" for name in inputs for row in range(ROWS)]


def test_a_node_reads_its_own_receipts_and_later_commands_the_summary(tmp_path, reads):
    cache = tmp_path / "cache"
    build_at_once(Numbers(), cache, INPUTS, NODES)
    assert reads["receipts"] <= len(INPUTS) + 2 * NODES and reads["provenance"] <= NODES and not reads["progress"]

    fc.index(cache)
    reads.clear()
    facts = Overview(LocalStore(cache)).facts()
    assert (facts["indexed"], facts["shards"], reads["receipts"], reads["provenance"]) == (True, len(INPUTS), 0, 1)
    assert not SimulatedNode(Numbers(), cache, INPUTS, 0, 1).left and not reads["receipts"]

    more = [-1, *INPUTS, 99]
    assert len(SimulatedNode(Numbers(), cache, more, 0, 1).compute().left) == 2
    fc.index(cache)
    assert reads["receipts"] == 2 * 2  # each new one's two documents
    table = fc.open(cache).tags
    assert (table["key"].to_pylist(), table["row"].to_pylist()) == (keys(more), list(range(ROWS)) * len(more))
    assert table["input"].to_pylist() == [str(name) for name in more for _ in range(ROWS)]


def test_a_summary_is_only_a_copy_of_receipts_that_exist(tmp_path, reads):
    cache, store = tmp_path / "cache", LocalStore(tmp_path / "cache")
    SimulatedNode(Numbers(), cache, INPUTS, 0, 1).compute()
    fc.index(cache)
    facts, summary = Overview(store).facts(), cache / "receipts.summary"
    sound = summary.read_bytes()
    for damaged in (b"", sound[:-1], sound[:50] + bytes([sound[50] ^ 1]) + sound[51:]):
        summary.write_bytes(damaged)
        assert Overview(store).facts() == facts
    fc.index(cache)
    assert summary.read_bytes() == sound

    min((cache / "receipts").iterdir()).unlink()
    assert not is_indexed(store, Ledger.read(store))
    assert len(SimulatedNode(Numbers(), cache, INPUTS, 0, 1).left) == 1


def test_rows_are_right_from_any_number_of_the_manifests_groups_and_from_a_damaged_one(tmp_path, reads, monkeypatch):
    for module in ("featcache.format.manifest", "featcache.ledger.merge.rows"):
        monkeypatch.setattr(f"{module}.ROW_GROUP", 5 * ROWS - 1)
    cache, order = tmp_path / "cache", INPUTS
    for step in (1, 7, 11):
        order = [order[n * step % len(order)] for n in range(len(order))]
        SimulatedNode(Numbers(), cache, order, 0, 1).compute()
        fc.index(cache)
        assert pq.read_table(cache / "manifest.parquet")["key"].to_pylist() == keys(order)
        if step == 7:
            with open(cache / "manifest.parquet", "r+b") as file:
                file.seek(60)
                file.write(b"damage")


def test_nodes_with_circumstances_of_their_own_each_compare_with_a_few_and_link_all(tmp_path, reads, capsys):
    nodes = [placed(tmp_path / "cache", rank) for rank in range(NODES)]
    for node in [node.compute() for node in nodes]:
        node.finish()
    reads.clear()
    placed(tmp_path / "cache", 7).finish()
    assert reads["provenance"] <= 2 * 5 < NODES < len(os.listdir(tmp_path / "cache/provenance"))
    assert reads["receipts"] <= 4 + 2 * 4
    assert fc.index(tmp_path / "cache").complete and "Warning" not in capsys.readouterr().err


def test_other_code_on_another_node_is_noticed_from_a_few_of_its_receipts(tmp_path, reads, monkeypatch):
    for rank in range(1, NODES):
        SimulatedNode(Numbers(), tmp_path / "cache", INPUTS, rank, NODES).compute()
    monkeypatch.setattr(Numbers, "compute", Edited.compute)
    reads.clear()
    with pytest.raises(fc.BuildError, match="built by other code"):
        SimulatedNode(Numbers(), tmp_path / "cache", INPUTS, 0, NODES)
    assert reads["receipts"] == 2


def test_one_node_speaks_for_another_nodes_changed_input_and_that_node_hears_it(tmp_path, reads):
    cache, files = tmp_path / "cache", [tmp_path / f"{n}.txt" for n in range(4)]
    for file in files:
        file.write_text("old")
    build_at_once(Numbers(), cache, files, 4)
    files[3].write_text("new")
    os.utime(files[3], (1, 1))
    assert not SimulatedNode(Numbers(), cache, files, 0, 4).finish().left
    with pytest.raises(fc.BuildError, match=r"3\.txt"):
        fc.index(cache)
    late = SimulatedNode(Numbers(), cache, files, 3, 4)
    assert (late.left, late.outlook.opening) == ([3], None)
    late.compute().finish()
    assert fc.index(cache).complete


@pytest.mark.parametrize("finds_one_different", [False, True])
def test_a_node_that_made_nothing_may_compare_all_that_did(tmp_path, reads, capsys, finds_one_different):
    cache = tmp_path / "cache"
    judge = placed(cache, 0, value=-1)
    makers = [placed(cache, rank) for rank in range(NODES)]
    for node in makers:
        node.compute()
    fc.index(cache)
    assert "none has compared" in capsys.readouterr().err
    if finds_one_different:
        same, other = (node.provenance.producers[0].fingerprint.digest for node in makers[1:3])
        verdicts = [Verdict(same, Result.EQUAL, ["RANK"], 4), Verdict(other, Result.DIFFERS, ["RANK"], 4, ["label"])]
        (own,) = judge.provenance.producers
        replace(judge.provenance, producers=[own._replace(verdicts=verdicts)]).write(judge.node.store)
        with pytest.raises(fc.BuildError, match="those of rank 1 and of rank 2 differ in RANK"):
            fc.index(cache)
        return
    outlook = replace(judge.outlook, ledger=Ledger.read(judge.node.store))
    compare_with_others(judge.node, outlook, judge.provenance, for_all=True)
    capsys.readouterr()
    assert fc.index(cache).complete and "Warning" not in capsys.readouterr().err


def test_index_and_clean_know_of_elastic_runs(tmp_path):
    store = SimulatedNode(Numbers(), tmp_path, [1], 0, 1).node.store
    store.write("claims/plan/claim", b"")
    with Heartbeat(store, Run("0" * 8, 0, 0)):
        with pytest.raises(fc.BuildError, match=r"not built: 1\. Still running: elastic nodes on \S+ Run"):
            fc.index(tmp_path)
        assert "claims" not in find_litter(store, 0).paths
    find_litter(store, 0).remove(store)
    assert not (tmp_path / "claims").exists()
