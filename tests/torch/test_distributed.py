"""Real training on two CPU processes, which meet on the loopback interface."""

import json
import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import featcache as fc
from tests.manual import blocks_for, run

torch = pytest.importorskip("torch")

from featcache.torch import Sampler, loader  # noqa: E402

pytestmark = pytest.mark.usefixtures("startup")
ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "jobs" / "train_ddp.py"
ON_THE_CPU = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
(TRAINING_ON_TWO_PROCESSES,) = blocks_for(__file__)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python(*args, cwd):
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = {**os.environ, **loopback, **ON_THE_CPU, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_torchrun_stopped_and_resumed_on_more_processes_ends_where_the_manuals_run_does(tmp_path):
    launch = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
    output = run(tmp_path, TRAINING_ON_TWO_PROCESSES, **launch, **ON_THE_CPU)
    (first, count), (second, _), _ = re.findall(r"loss (\S+) on (\d+) samples", output)
    assert float(second) < float(first) / 3
    assert int(count) == len(fc.open(tmp_path / "toy").split({"train": 0.9, "val": 0.1}, by="log", seed=0)["val"])

    def train(processes, *options):
        launch = ["--nproc-per-node", processes, "--master-addr", "127.0.0.1", "--master-port", free_port()]
        options = ["--workers", 1, "--checkpoint", "resumed.pt", "--batch-size", 64 // processes, *options]
        return python("-m", "torch.distributed.run", *launch, SCRIPT, "toy", *options, cwd=tmp_path)

    assert "stopped at step 13\nresumed at step 13\n" in train(1, "--stop-after", 13) + train(2)
    # Two ranks' batches together are one rank's of twice the size, so one repeated or lost batch would show here.
    resumed, straight = (torch.load(tmp_path / name) for name in ("resumed.pt", "model.pt"))
    assert resumed["step"] == straight["step"]
    torch.testing.assert_close(resumed["model"], straight["model"], rtol=0, atol=1e-5)


def faults(ranks):
    """What is wrong in one cell of the table, from what each rank saw: 48 samples to train on, and 37 to validate."""
    if said := [text for rank in ranks for text in [rank.get("error"), *rank["warnings"]] if text]:
        return said
    epochs = [first + second for first, second in zip(*(rank["epochs"] for rank in ranks))]
    checks = {
        "every sample once an epoch": [sorted(epoch) for epoch in epochs] == [list(range(48))] * 3,
        "a new order each epoch": len(set(map(tuple, epochs))) == 3,
        "validates on all": sorted(ranks[0]["val"] + ranks[1]["val"]) == list(range(37)),
        "resumes": all(rank["resumed"] == rank["epochs"][1:] for rank in ranks),
    }
    return [name for name, holds in checks.items() if not holds]


@pytest.mark.timeout(600)
def test_every_library_trains_validates_and_resumes(tmp_path, cache):
    """One test for the whole table, since importing the libraries takes longer than all its cells."""
    if missing := [name for name in ("accelerate", "lightning", "torchdata", "transformers") if not find_spec(name)]:
        pytest.skip(f"needs {missing}")
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    script = Path(__file__).with_name("libraries_run.py")
    python("-m", "torch.distributed.run", *launch, script, cache, tmp_path, cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    table = {name: (first[name], second[name]) for name in first}

    for rank in table.pop("cut short"):
        assert len(set(map(tuple, rank["starts"]))) == 3
    for rank in table.pop("skip_with_no_epoch"):
        assert "Call prepared_loader.set_epoch(epoch)" in rank["warnings"][0]
    for rank in table.pop("other_ranks"):
        assert "Leave out rank= and num_replicas=" in rank["error"]
    for rank in table.pop("unprepared_evaluation"):
        assert "return self.accelerator.prepare(loader(...))" in rank["error"]
    for rank in table.pop("resume_with_larger_steps"):
        assert rank["trained"] == 0 and len(rank["warnings"]) == 1
        assert "after 1.33 epochs, but Trainer goes on as if after 4.00, so it leaves out" in rank["warnings"][0]
    assert len(table) == 47
    assert {name: faults(ranks) for name, ranks in table.items() if faults(ranks)} == {}


def rows(folder, rank, **wanted):
    found = map(json.loads, (folder / f"{rank}.jsonl").read_text().splitlines())
    return [row for row in found if wanted.items() <= row.items()]


def ids(folder, rank, **wanted):
    return [number for row in rows(folder, rank, **wanted) for number in row["ids"]]


def expected(ds, epoch, **place):
    sampler = Sampler(ds, **place)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_shards_once_and_resumes_in_mid_epoch(tmp_path, cache, ds, strategy):
    pytest.importorskip("lightning")
    python(Path(__file__).with_name("lightning_run.py"), cache, tmp_path, strategy, cwd=tmp_path)
    for rank in (0, 1):
        stopped, resumed = (ids(tmp_path, rank, stage="train", run=run) for run in ("stopped", "resumed"))
        assert len(stopped) == 102 + 5 * 8
        assert stopped + resumed == [n for epoch in range(3) for n in expected(ds, epoch, rank=rank, num_replicas=2)]
        assert ids(tmp_path, rank, stage="val", epoch=2) == list(range(rank, 203, 2))
    losses = [row["loss"] for row in rows(tmp_path, 0, stage="train") if row["run"] != "budget"]
    assert sum(losses[-5:]) < sum(losses[:5]) / 10
    if strategy == "ddp":
        assert sorted(ids(tmp_path, 0, stage="predict") + ids(tmp_path, 1, stage="predict")) == list(range(203))
        epochs = [[n for rank in (0, 1) for n in ids(tmp_path, rank, run="budget", epoch=epoch)] for epoch in (0, 1)]
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(203))
        assert epochs[0] != epochs[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saved", ["in the last step", "at the epoch's end", "after fit", "after max_steps"])
def test_lightning_resumes_from_any_checkpoint(tmp_path, ds, saved):
    pytest.importorskip("lightning")
    from tests.torch.lightning_run import Model, loaders, trainer

    view = ds[:40]
    limit = {"max_steps": 7} if saved == "after max_steps" else {"max_epochs": 1}
    stopped = trainer(tmp_path, "stopped", "auto", every=None if saved == "at the epoch's end" else 1, **limit)
    stopped.fit(Model(tmp_path, "stopped"), *loaders(view))
    checkpoint = tmp_path / "stopped" / "step=5.ckpt"
    if saved.startswith("after"):
        stopped.save_checkpoint(checkpoint)
    resumed = trainer(tmp_path, "resumed", "auto", **({"max_steps": 10} if "max_steps" in limit else {"max_epochs": 2}))
    resumed.fit(Model(tmp_path, "resumed"), *loaders(view), ckpt_path=checkpoint)
    assert ids(tmp_path, 0, stage="train") == expected(view, 0) + expected(view, 1)


def test_the_store_at_which_these_processes_meet_listens_on_loopback_alone(tmp_path):
    script = (
        "import psutil, torch.distributed as dist; store = dist.TCPStore('localhost', 0, 1, True);"
        "print({each.laddr.ip for each in psutil.Process().net_connections() if each.status == 'LISTEN'})"
    )
    assert python("-c", script, cwd=tmp_path) == "{'127.0.0.1'}\n"


def test_ranks_that_shuffle_differently_are_warned_and_no_others(tmp_path):
    fc.build(lambda n: {"n": n}, tmp_path / "cache", inputs=range(200), workers=0)
    script, env = Path(__file__).with_name("disagreeing_run.py"), {**os.environ, **ON_THE_CPU}
    ranks = [
        subprocess.Popen(
            [sys.executable, script, rank, "store", "cache"], cwd=tmp_path, env=env, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    found = [json.loads(rank.communicate()[0]) for rank in ranks][1]
    wrong = {
        "seed + rank": "not seed + rank",
        "a DataLoader": "not seed + rank",
        "a share of a share": "already has its own share",
        "a loop on rank 0": "start of epoch 0, and rank 0's at the start of epoch 1",
        "a state on rank 0": "rank 0's at position 3 of epoch 0",
    }
    for name, words in wrong.items():
        said, samples = found.pop(name)
        assert words in said and samples < 200, name
    assert found == {name: ["", 200] for name in found} and len(found) == 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("batch_size", "estimates"), [(3, False), (16, False), (40, False), (8, True), (16, True)])
def test_lightning_finishes_and_validates_the_epoch_that_it_resumes(tmp_path, ds, batch_size, estimates):
    """To Lightning, another batch size is like another world size: the loader has another length."""
    pytest.importorskip("lightning")
    from tests.torch.lightning_run import Estimating, Model, trainer

    view = ds[:80]
    trainer(tmp_path, "stopped", "auto", max_steps=3).fit(Model(tmp_path, "stopped"), loader(view, 8, shuffle=True))
    loaders = loader(view, batch_size, shuffle=True), loader(view, 80)
    resumed = trainer(tmp_path, "resumed", "auto", every=0, max_epochs=2)
    model = (Estimating if estimates else Model)(tmp_path, "resumed")
    resumed.fit(model, *loaders, ckpt_path=tmp_path / "stopped" / "step=3.ckpt")
    assert ids(tmp_path, 0, stage="train") == expected(view, 0) + expected(view, 1)
    assert len(ids(tmp_path, 0, stage="val", run="resumed")) == 2 * 80
