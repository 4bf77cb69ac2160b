"""What release 1 pickled still loads, and reads the same samples. If one of these fails, mend the code."""

import json
import pickle
import shutil

import fsspec
import pytest

import featcache as fc
from tests.released import cases
from tests.released.cases import STORED
from tests.storage import servers

LOADERS = json.loads((STORED / "loaders.json").read_text())
VIEWS = {
    "whole": range(50),
    "slice": range(40, 5, -3),
    "subset": [7, 3, 44, 3],
    "sliced_subset": [2, 30, 31],
    "filter": [n for n in range(50) if n % 10 == 0 or n % 4 == 1],
    "expression": [n for n in range(50) if 1 + n * 7 % 11 > 8],
    "split": [3, 7, 8, 10, 12, 16, 19, 20, 21, 27, 31, 32, 37, 39, 45, 48],
    "concat": [45, 46, 47, 48, 49, 0, 10, 20, 30, 40],
}


def load(name, **places):
    """The pickles have marks where the caches' locations were."""
    pickled = (STORED / "pickles" / f"{name}.pickle").read_bytes()
    for mark, place in {"FUNCTION": STORED / "function", "PARTS": STORED / "parts", **places}.items():
        pickled = cases.replace_text(pickled, mark, str(place))
    return pickle.loads(pickled)


def check(ds, numbers):
    assert [(sample["id"], sample["points"].tolist()) for sample in ds] == [
        (n, [[n / 2] * 3] * (n % 5)) for n in numbers
    ]
    assert ds.tags["key"].to_pylist() == [f"n{n}" for n in numbers]


@pytest.mark.parametrize("name", VIEWS)
def test_a_view(name):
    check(load(name), VIEWS[name])


def test_chosen_features_of_two_caches():
    assert list(load("features")) == [{"id": n} for n in [*range(50), 100, 101, 102, 110, 111, 112]]


def test_a_transform():
    assert list(load("transform")) == list(range(50))


def test_tensors():
    torch = pytest.importorskip("torch")
    ds = load("tensors")
    assert isinstance(ds[1]["points"], torch.Tensor)
    check(ds, range(50))


def test_a_cache_dir(tmp_path):
    check(load("cache_dir", KEPT=tmp_path), range(50))
    assert any(tmp_path.iterdir())


def test_any_fsspec_url():
    memory = fsspec.filesystem("memory")
    memory.put(str(STORED / "function"), "/released", recursive=True)
    try:
        check(load("memory"), range(50))
    finally:
        memory.rm("/released", recursive=True)


def test_a_web_server():
    pytest.importorskip("aiohttp")
    with servers.web_server(STORED) as url:
        check(load("http", URL=f"{url}/function"), range(50))


def test_a_bucket(tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    shutil.copytree(STORED / "function", tmp_path / "bucket" / "released")
    with servers.web_server(tmp_path) as endpoint:  # Reading takes only GETs, and this starts sooner than an S3 server.
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        check(load("s3"), range(50))


def test_collate():
    pytest.importorskip("torch")
    batch = load("collate")(fc.open(STORED / "function").__getitems__([1, 2]))
    assert batch["points"].tolist() == [[0.5] * 3, [1] * 3, [1] * 3]
    assert batch["points_offsets"].tolist() == [0, 1, 3]


def test_a_batch_of_samples_keeps_its_schema():
    pytest.importorskip("torch")
    from featcache.torch import collate

    batch = collate(load("samples"))
    assert batch["id"].tolist() == [1, 6]
    assert batch["points_mask"].tolist() == [[True], [True]]  # only the first axis is ragged


def test_a_loader_with_a_sampler_of_the_users():
    pytest.importorskip("torch")
    first, second = load("loader_own_sampler")
    assert first["points"][:, :, 0].tolist() == [[2, 2, 2, 2], [1, 1, -1, -1]]
    assert second["id"].tolist() == [9]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_as_it_did(name):
    pytest.importorskip("torch")
    batches = load(name)
    assert batches.state_dict().items() >= LOADERS[name]["state"].items()
    assert [cases.one_pass(batches) for _ in range(2)] == LOADERS[name]["passes"]
