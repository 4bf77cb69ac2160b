import sys

import numpy as np
import pytest

import featcache as fc


def sample(number):
    """The sample with this index in the `ds` cache."""
    random = np.random.default_rng(number)
    return {
        "id": number,
        "fixed": random.normal(size=(2, 3)).astype("f4"),
        "points": random.normal(size=(number % 7, 3)).astype("f4"),
        "name": f"sample {number}",
    }


def tags(number):
    kind = "rare" if number % 20 == 0 else "some" if number % 4 == 1 else "common"
    return {"kind": kind, "seconds": 1 + number * 37 % 101 / 10}


def ten(first):
    for number in range(first, min(first + 10, 203)):
        yield fc.Sample(data=sample(number), tags=tags(number))


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """203 samples in many shards."""
    folder = tmp_path_factory.mktemp("torch") / "cache"
    fc.build(ten, folder, inputs=list(range(0, 203, 10)), workers=1, shard_size="1K")
    return folder


@pytest.fixture
def ds(cache):
    return fc.open(cache)


@pytest.fixture(autouse=True)
def one_plain_process(monkeypatch):
    if "torch" in sys.modules:  # On a busy machine, its threads wait for each other far longer than they work.
        sys.modules["torch"].set_num_threads(1)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"):
        monkeypatch.delenv(name, raising=False)
