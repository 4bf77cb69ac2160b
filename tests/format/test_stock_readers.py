"""Other people's readers give the values that were written, with no warning."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import featcache as fc
from tests.format.samples import build, exact

pytestmark = pytest.mark.filterwarnings("error")
DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "f2", "f4", "f8"]
ROWS = 5


def typed(n):
    small = {dtype: np.array([[0, n], [1, 2]]).astype(dtype) for dtype in DTYPES}
    large = {"flat": np.full((40, 40), n, "u1"), "ramp": np.arange(n, n + 1000, dtype="i4")}
    return {**small, **large, "a/b": n, "float": n / 2, "flag": n == 1, "scalar": np.float32(n)}


def ragged(n):
    return {"points": np.ones((200 * n, 3), "f4"), "tree": {"ids": [n, 2], "pair": (np.array([True]), "é"), "no": None}}


def leaves(n):
    """`ragged`, as safetensors gives it."""
    tree = {"ids": np.array([n, 2], "i8"), "pair.0": np.array([True]), "pair.1": np.array([0xC3, 0xA9], "u1")}
    return {"points": ragged(n)["points"], **{f"tree.{name}": array for name, array in tree.items()}}


@pytest.fixture(scope="module", params=[("lz4", False), ("zstd", False), ("none", False), ("lz4", True)], ids=str)
def cache(request, tmp_path_factory):
    codec, pack = request.param
    tags = [{"n": n, "name": f"é{n}", "half": n / 2, "odd": n == 1 or None} for n in range(ROWS)]
    samples = [fc.Sample(f"k{n}", {**typed(n), **ragged(n)}, tags[n]) for n in range(ROWS)]
    return build(tmp_path_factory.mktemp("stock") / "cache", samples, pack=pack, codec=codec)


def stacked(feature):
    return np.array([typed(n)[feature] for n in range(ROWS)])


def test_zarr_reads_every_array_and_safetensors_every_record(cache):
    zarr = pytest.importorskip("zarr", minversion="3")
    load = pytest.importorskip("safetensors.numpy").load
    [shard] = cache.glob("shards/*")
    found = [{} for _ in range(ROWS)]
    for _, array in zarr.open_group(shard, mode="r").arrays():
        for n, sample in enumerate(found):
            row = array[n : n + 1]
            sample.update(load(row[0]) if array.attrs["kind"] == "record" else {array.attrs["feature"]: row[0, ...]})
    written = [{**{name: np.asarray(value) for name, value in typed(n).items()}, **leaves(n)} for n in range(ROWS)]
    assert exact(found) == exact(written)


def test_tensorstore_reads_the_typed_arrays(cache):
    tensorstore = pytest.importorskip("tensorstore")
    found = {}
    for path in cache.glob("shards/*/*/zarr.json"):
        attributes = json.loads(path.read_text())["attributes"]
        if attributes["kind"] != "record":
            spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path.parent)}}
            found[attributes["feature"]] = tensorstore.open(spec).result().read().result()
    packed = any(cache.glob("shards/*/packed"))
    assert exact(found) == exact({} if packed else {feature: stacked(feature) for feature in typed(0)})


def test_pyarrow_reads_the_manifest(cache):
    table = pq.read_table(cache / "manifest.parquet", page_checksum_verification=True).drop(["__key_hash"])
    written = [
        {"key": f"k{n}", "input": "0", "n": n, "name": f"é{n}", "half": n / 2, "odd": n == 1 or None}
        for n in range(ROWS)
    ]
    assert exact(table.to_pylist()) == exact(written)


def test_zarr_reads_bfloat16_as_its_bits(pinned):
    zarr = pytest.importorskip("zarr", minversion="3")
    arrays = [zarr.open_array(path, mode="r") for path in pinned.glob("shards/*/embedding")]
    assert {(array.dtype.name, array.attrs["dtype"]) for array in arrays} == {("uint16", "bfloat16")}
    assert min(array[0].tolist() for array in arrays) == [0x4120, 0xBFC0]  # 10 and -1.5


def test_a_record_that_ends_in_a_mask_is_shuffled_and_zarr_reads_it(tmp_path):
    zarr = pytest.importorskip("zarr", minversion="3.1")
    pytest.importorskip("numcodecs", minversion="0.16")
    from safetensors.numpy import load

    line = np.arange(20_000, dtype="i4") * 3  # which lz4 shortens only when it is shuffled
    build(tmp_path / "cache", [fc.Sample("k", {"lane": {"points": line, "valid": np.ones(7, bool)}})])
    [array] = [path.parent for path in (tmp_path / "cache").rglob("zarr.json") if "sharding" in path.read_text()]
    assert sum(path.stat().st_size for path in array.rglob("*")) < line.nbytes / 4
    assert np.array_equal(load(zarr.open_array(array, mode="r")[:][0])["lane.points"], line)
