"""Format version 1 is a promise. If one of these fails, mend the code and leave the cache in v1/ alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import featcache as fc
from tests.format import doc_reader
from tests.format.samples import exact

NUMBERS = {"log 10/10": 10, "log 10/12": 12, "log 20/20": 20, "log 20/21": 21, "log 20/22": 22}
TAGS = {
    "key": list(NUMBERS),
    "input": ["10", "10", "20", "20", "20"],
    "city": ["Zürich", "Zürich", "東京", "東京", "東京"],
    "n": [10, 12, 20, 21, 22],
    "speed": [5.0, 6.0, 10.0, 10.5, 11.0],
    "odd": [False, False, False, True, False],
    "note": [None, None, None, None, "last"],
}


def expected(n):
    dtypes = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "f2", "f4", "f8"]
    return {
        "arrays": {"bool": np.array([False, True, True]), **{name: np.array([0, 1, n], name) for name in dtypes}},
        "shapes": [np.array(n, "int16"), np.zeros((0, 3), "float32"), np.array([[1, 3], [2, n]], "int32")],
        "python": (True, -n, n / 4, -1180591620717411303424 - n, f"é{n}\udc80", b"\x00\xff", None),
        "scalars": [np.float16(n), np.uint64(n), np.True_],
        "lists": [[1, n], [0.5], [True, False], [], (), {}, ["a", 1]],
        "odd/name. 名": {7: {"7": n}},
        "pose": np.array([n, n / 2], "float64"),
        "raster": np.array([[n] * 40] * 40, "uint8"),
        "ramp": np.array(range(n, n + 512), "int32"),
        "count": n,
        "points": np.array([[1, 1, 1]] * n * 10, "float32"),
        "name": f"sample {n}",
        "embedding": np.array([n, -1.5], "float32"),
        "tokens": {"states": np.array([0.25] * (n % 3), "float32")},
    }


def check(cache):
    ds = fc.open(cache)
    assert exact(list(ds)) == exact([expected(n) for n in NUMBERS.values()])
    assert exact([ds[key] for key in NUMBERS]) == exact(list(ds))
    assert exact(ds.tags.to_pydict()) == exact(TAGS)
    assert ds.features == list(expected(0))


def test_it_opens_with_the_values_that_were_written(pinned):
    check(pinned)


def test_a_reader_written_from_the_docs_reads_it(pinned):
    assert exact(doc_reader.read(pinned)) == exact({key: expected(n) for key, n in NUMBERS.items()})


def test_its_plans_and_receipts_are_as_the_docs_say(pinned):
    facts, columns = doc_reader.document(max((pinned / "plans").iterdir()).read_bytes())
    assert (facts["job"], doc_reader.texts(columns["names"])) == ("Pinned", ["10", "20"])
    receipts = [doc_reader.receipt(path) for path in (pinned / "receipts").iterdir()]
    assert sorted(key for _, (_, rows) in receipts for key in doc_reader.texts(rows["keys"])) == list(NUMBERS)
    [(facts, columns)] = [head for head, _ in receipts if head[0]["causes"]]
    assert facts["causes"] == [["left out on purpose", ""]]
    assert columns["spans"].tolist() == [[0, 0, 1], [0, 2, 1]]
    assert columns["outcomes"].tolist() == [[0, 1, 0, 0, 0]]


def test_it_has_every_kind_of_array(pinned):
    arrays = [part[1] for parts in doc_reader.places(pinned) for part in parts]
    forms = {("packed" if a[2] is None else "record" if a[3] == "record" else "typed", a[6][0]) for a in arrays}
    assert forms >= {(form, codec) for form in ("typed", "record") for codec in ("none", "lz4", "zstd")}
    assert ("packed", "zstd") in forms
    assert any(array[6][1] for array in arrays)
    assert len(list((pinned / "shards").iterdir())) == 2


def test_it_verifies_and_is_complete(pinned, cli):
    cli("verify", pinned)
    info = json.loads(cli("info", pinned, "--json").stdout)
    assert (info["samples"], info["shards"], info["complete"], info["failures"]) == (5, 2, True, 0)


def test_it_indexes_again_from_its_receipts(pinned):
    (pinned / "manifest.parquet").unlink()
    shutil.rmtree(pinned / "manifests")
    report = fc.index(pinned)
    assert (report.samples, report.skipped) == (5, 1)
    check(pinned)


def test_its_job_finds_nothing_to_compute(pinned):
    before = sorted(pinned.glob("[sr]*/*"))
    report = fc.build(f"{Path(__file__).parent / 'v1' / 'job.py'}:Pinned", pinned, workers=1)
    assert (report.samples, report.computed) == (5, 0)
    assert sorted(pinned.glob("[sr]*/*")) == before
    check(pinned)


def test_it_gives_tensors(pinned):
    torch = pytest.importorskip("torch")
    sample = fc.open(pinned, tensors=True)["log 20/22"]
    assert (sample["embedding"].dtype, sample["embedding"].tolist()) == (torch.bfloat16, [22, -1.5])
    assert (sample["tokens"]["states"].dtype, sample["tokens"]["states"].tolist()) == (torch.bfloat16, [0.25])
    assert (sample["raster"].dtype, sample["count"]) == (torch.uint8, 22)


def test_a_split_takes_the_same_samples_in_every_release(pinned):
    ds, halves = fc.open(pinned), {"a": 0.5, "b": 0.5}
    assert ds.split(halves)["a"].tag("n").to_pylist() == [10, 12, 20, 22]
    assert ds.split(halves, by="n", seed=1)["a"].tag("n").to_pylist() == [10, 20]
