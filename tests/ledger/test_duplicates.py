"""Work that was done twice changes nothing, however indexers meet it; and `clean` needs no room."""

import errno
import json
import multiprocessing
import os
import shutil

import pytest

import featcache as fc
from featcache.format.receipt import Receipt
from featcache.ledger.index import index_ledger, is_indexed
from featcache.ledger.ledger import Ledger
from featcache.ledger.report import FailureBudget
from featcache.ledger.upkeep.clean import find_litter
from featcache.ledger.upkeep.info import Overview
from featcache.storage import LocalStore
from featcache.storage.local import explain
from tests.ledger.simulated import ROWS, Numbers, SimulatedNode

TWO_STAGES = """
class job(fc.Job):
    version = "1"

    def samples(self, name):
        for n in range(6):
            yield fc.Sample(f"{name}-{n}", n, {"label": "old"})

    def compute(self, n):
        if os.path.exists("flaky") and n == 2:
            raise fc.Skip("not today")
        return {"n": n}
"""


def renamed(source, target, run):
    """Copy a cache's shards and receipts as those of another run, whose ids may sort before or after all others."""
    for path in [*(source / "shards").iterdir(), *(source / "receipts").iterdir()]:
        copy = shutil.copytree if path.is_dir() else shutil.copy
        copy(path, target / path.parent.name / (run + path.name[8:]))


def test_late_duplicates_of_rows_skips_and_replaced_tags_change_nothing(project):
    store, other = LocalStore(project.cache), project.folder / "other"

    def build_both(shard_size):
        project.build("--inputs", "@in.json", "--workers", 1, "--shard-size", shard_size)
        (project.folder / "flaky").touch()
        project.run("build", "job.py:job", "--inputs", "@in.json", "--out", "other", "--workers", 1)
        (project.folder / "flaky").unlink()

    (project.folder / "in.json").write_text(json.dumps([1, 2]))
    project.write(TWO_STAGES)
    build_both(100)
    project.write(TWO_STAGES.replace('"old"', '"new"'))
    build_both(100)
    digest, shards, earlier = (
        fc.open(project.cache).digest,
        set(os.listdir(project.cache / "shards")),
        Ledger.read(store),
    )
    assert len(shards) > 2 and earlier.served.footer.tag_rows

    renamed(other, project.cache, "00000000")
    assert Overview(store).facts()["indexed"] and is_indexed(store, earlier)
    assert fc.index(project.cache).samples == 12 and fc.open(project.cache).digest == digest
    find_litter(store, 0).remove(store)
    assert set(os.listdir(project.cache / "shards")) == shards and Overview(store).facts()["indexed"]

    renamed(other, project.cache, "00000001")
    (project.folder / "in.json").write_text(json.dumps([0, 1, 2]))
    project.build("--inputs", "@in.json", "--workers", 1, "--keep")
    served = {shard.decode() for shard in Ledger.read(store).served.shards}
    assert shards < served and not any(shard.startswith("0000000") for shard in served)
    assert project.contents() == [(f"{name}-{n}", {"n": n}) for name in range(3) for n in range(6)]
    assert set(fc.open(project.cache).tags["label"].to_pylist()) == {"new"}


def commit_and_index(node, number, barrier):
    node.compute({f"{9 - number:08}": node.left[number % 2 :]})
    barrier.wait()
    node.compute({f"{4 - number:08}": node.left})
    fc.index(node.node.store.url)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_indexers_that_run_at_once_on_different_receipts_end_on_one_manifest(tmp_path):
    context, cache = multiprocessing.get_context("fork"), tmp_path / "cache"
    for inputs in (range(3), range(6)):
        node, barrier = SimulatedNode(Numbers(), cache, list(inputs), 0, 1), context.Barrier(4)
        processes = [context.Process(target=commit_and_index, args=(node, number, barrier)) for number in range(4)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * 4
        dataset = fc.open(cache)
        assert [sample["label"] for sample in dataset] == list(range(ROWS)) * len(inputs)
        fc.index(cache)
        assert fc.open(cache).digest == dataset.digest


class Stalling(LocalStore):
    """Something else happens just before one of its calls."""

    def __init__(self, folder, method, meanwhile):
        super().__init__(folder)

        def stalled(*args):
            delattr(self, method)
            meanwhile()
            getattr(self, method)(*args)

        setattr(self, method, stalled)


@pytest.mark.parametrize("stalls_before", ["publish", "copy"])
@pytest.mark.parametrize("meanwhile", ["duplicate", "append", "prune", "append and begin another"])
def test_a_slow_indexer_leaves_a_newer_manifest_in_place(tmp_path, stalls_before, meanwhile):
    cache, digests = tmp_path / "cache", []
    first = SimulatedNode(Numbers(), cache, [1, 2], 0, 1).compute()

    def overtake():
        if meanwhile == "duplicate":
            first.compute({"00000000": first.left})
        else:
            SimulatedNode(Numbers(), cache, [1] if meanwhile == "prune" else [1, 2, 3], 0, 1, prune=True).compute()
        fc.index(cache)
        digests.append(fc.open(cache).digest)
        if meanwhile.endswith("another"):
            SimulatedNode(Numbers(), cache, [1, 2, 3, 4], 0, 1)

    store = Stalling(cache, stalls_before, overtake)
    if meanwhile.endswith("another"):
        with pytest.raises(fc.BuildError, match="incomplete"):
            index_ledger(store, Ledger.read(store), FailureBudget(0, 0))
    else:
        assert index_ledger(store, Ledger.read(store), FailureBudget(0, 0))
    assert [fc.open(cache).digest] == digests


class Full(LocalStore):
    """It never holds more bytes than at first."""

    def __init__(self, folder):
        super().__init__(folder)
        self._limit = self._size()

    def _size(self):
        return sum(entry.size for entry in self.entries(recursive=True))

    def write(self, path, data):
        if self._size() + len(data) > self._limit:
            raise explain(OSError(errno.ENOSPC, "No space left on device"), path)
        super().write(path, data)


@pytest.mark.parametrize("has_leavings", [True, False])
def test_clean_works_on_a_full_disk(tmp_path, has_leavings):
    cache = tmp_path / "cache"
    node = SimulatedNode(Numbers(), cache, [1, 2], 0, 1).compute()
    fc.index(cache)
    shards = sorted(os.listdir(cache / "shards"))
    node.compute({"00000000": node.left})  # each of its receipts needs a successor
    if has_leavings:
        (cache / "shards" / f".tmp-{'1' * 24}-1").write_bytes(bytes(10_000))
    store = Full(cache)
    with pytest.raises(fc.StorageError, match="full"):
        Receipt("0" * 24, []).write(store)
    find_litter(store, 0).remove(store)
    assert sorted(os.listdir(cache / "shards")) == shards and Overview(store).facts()["indexed"]
    assert not find_litter(store, 0).receipts


def test_many_repeated_keys_are_found_in_a_large_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("featcache.ledger.merge.rows._HASHES", 512)  # 8,200 samples then stand for millions

    def job(count):
        for n in range(count):
            yield fc.Sample(f"{'same' if count < 1000 else 'other'}-{n}", {"x": n})

    with pytest.raises(fc.BuildError, match="Two samples have the key 'same-"):
        fc.build(job, tmp_path, inputs=[250, 251, 7700], workers=0)
