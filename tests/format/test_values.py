"""What goes into a cache comes out of it, or is refused."""

import collections
import enum
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import featcache as fc
from tests.format import doc_reader
from tests.format.samples import arrays_in, build, exact

DTYPES = st.sampled_from(["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", ">i4", ">f8"])
ARRAYS = npst.arrays(DTYPES, npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
TEXT = st.text(max_size=6) | st.sampled_from(["\udc80", "%d", "__metadata__", '","shapes":"', "a.b", "0"])
LEAVES = st.one_of(
    ARRAYS,
    ARRAYS.map(np.transpose),
    DTYPES.flatmap(lambda dtype: npst.from_dtype(np.dtype(dtype).newbyteorder("="))),
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    TEXT,
    st.binary(),
    st.lists(st.integers()) | st.lists(st.floats()) | st.lists(st.booleans()),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=8,
)


def drawn(strategy, count):
    """A build is too slow to run for each example, so they all go into one."""
    found = []
    settings(max_examples=count)(given(strategy)(lambda value: found.append(value)))()
    return found


def check(cache, samples):
    ds = fc.open(cache)
    assert len(ds) == len(samples)
    for readings in (list(ds), ds.__getitems__(range(len(ds))), doc_reader.read(cache).values()):
        for found, sample in zip(readings, samples):
            assert exact(found) == exact(sample)
            assert all(a.flags.writeable and a.flags.aligned and a.flags.c_contiguous for a in arrays_in(found))


@pytest.fixture(scope="module")
def values():
    return drawn(VALUES, 200)


@pytest.mark.parametrize("codec", ["lz4", "zstd", "none"])
def test_arbitrary_values_round_trip_in_records(tmp_path, values, codec):
    samples = [{"value": {"it": value, "ballast": np.zeros(2000, "u1")}, "bare": value} for value in values]
    check(build(tmp_path / "cache", samples, codec=codec), samples)


def test_samples_with_arbitrary_features_round_trip(tmp_path):
    samples = drawn(st.dictionaries(TEXT, LEAVES, max_size=6), 40)
    check(build(tmp_path / "cache", samples), samples)


def test_arbitrary_leaves_round_trip_in_arrays_of_their_own(tmp_path):
    samples = [{f"f{n}": leaf for n, leaf in enumerate(drawn(LEAVES, 80))}] * 2
    cache = build(tmp_path / "cache", samples, pack=False)
    check(cache, samples)
    assert {part[1][3] for part in doc_reader.places(cache)[0]} >= {"array", "scalar", "int", "record"}


@pytest.mark.parametrize(
    "misfit",
    [{"x": np.ones(4)}, {"x": np.ones(3, "f4")}, {"x": None}, {"y": np.ones(3)}, {"x": np.ones(3), "y": 1}, {}],
    ids=["shape", "dtype", "kind", "name", "more", "none"],
)
def test_a_late_misfit_starts_a_shard_of_records(tmp_path, misfit):
    samples = [{"x": np.full(3, float(n))} for n in range(80)]
    samples[50] = misfit
    cache = build(tmp_path / "cache", samples)
    check(cache, samples)
    assert [parts[0][1][3] for parts in doc_reader.places(cache)] == ["array"] * 50 + ["record"] * 30


def test_large_values_round_trip_whether_or_not_they_compress(tmp_path):
    noise = np.random.default_rng(0).bytes(5 << 20)
    samples = [{"x": bytes(9 << 20), "y": np.arange(1 << 20)}, {"x": noise, "y": np.arange(1 << 20)}]
    for codec in ("lz4", "zstd"):
        assert exact(list(fc.open(build(tmp_path / codec, samples, codec=codec)))) == exact(samples)


def test_views_subclasses_and_reused_buffers_are_stored_as_plain_values(tmp_path):
    def job(_):
        buffer = np.zeros(6)
        for n in range(3):
            buffer += 1
            yield {
                "buffer": buffer,
                "views": [buffer[::-2], np.broadcast_to(buffer[:1], (2, 2))],
                "named": collections.namedtuple("Point", "x y")(n, bytearray(b"y")),
                "mapping": collections.OrderedDict({np.int8(1): np.str_("a"), "e": enum.IntEnum("E", "a b").b}),
            }

    fc.build(job, tmp_path / "cache", inputs=[0], workers=1)
    full = [(n, lambda *shape, n=n: np.full(shape, n + 1.0)) for n in range(3)]
    plain = [
        {"buffer": f(6), "views": [f(3), f(2, 2)], "named": (n, b"y"), "mapping": {1: "a", "e": 2}} for n, f in full
    ]
    check(tmp_path / "cache", plain)


def test_a_change_to_a_sample_does_not_reach_the_next_read(pinned):
    ds = fc.open(pinned)
    before = exact(ds[0])
    for array in arrays_in(ds[0]):
        array[...] = 0
    assert exact(ds[0]) == before


@pytest.mark.filterwarnings("error")
def test_tensors_and_bfloat16(tmp_path):
    torch = pytest.importorskip("torch")
    brain = torch.tensor([[1.5, -(2.0**100)], [float("inf"), 3.0]], dtype=torch.bfloat16)
    tensors = [brain.T, brain[0, 0], brain[:0], torch.ones(2, requires_grad=True), torch.tensor([True]), brain.half()]
    sample = {"typed": brain, "plain": np.arange(3), "nested": [tensors, np.float32(2), "text"]}
    cache = build(tmp_path / "cache", [sample])
    as_numpy = [(t.float() if t.dtype == torch.bfloat16 else t).detach().numpy() for t in tensors]
    check(cache, [{**sample, "typed": brain.float().numpy(), "nested": [as_numpy, np.float32(2), "text"]}])
    found = fc.open(cache, tensors=True)[0]
    for got, tensor in zip([found["typed"], found["plain"], *found["nested"][0]], [brain, torch.arange(3), *tensors]):
        assert got.dtype == tensor.dtype and torch.equal(got, tensor)
    assert exact(found["nested"][1:]) == exact([np.float32(2), "text"])
    assert next(cache.glob("shards/*/typed/c*")).stat().st_size == 4 * 2 + 4 + 16 + 4


def test_tensors_without_torch_is_refused_at_open(pinned, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(fc.UsageError, match=r'pip install "\.\[torch\]"'):
        fc.open(pinned, tensors=True)


def nested(depth):
    return [nested(depth - 1)] if depth else "x"


def test_values_at_the_limits_are_stored(tmp_path):
    sample = fc.Sample("k" * 16_384, {"deep": nested(64), "many": [None] * 200_000, "ids": [7] * 300_000})
    ds = fc.open(build(tmp_path / "cache", [sample]))
    assert ds["k" * 16_384] == sample.data


def loop():
    value = []
    value.append(value)
    return value


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


REFUSED = {
    "agents.tracks[3]: set": lambda: {"agents": {"tracks": [1, 2, "3", {4}]}},
    "x: an array of complex128": lambda: {"x": np.ones(2, complex)},
    "x[0]: an array of object": lambda: {"x": (np.array([{}]),)},
    "x: numpy datetime64": lambda: {"x": np.datetime64("2020-01-01")},
    "x: a masked array": lambda: {"x": np.ma.array([1])},
    "x: a dict key of type float": lambda: {"x": {0.5: 1}},
    "a feature named 3": lambda: {3: 1},
    r"deep[0][0]": lambda: {"deep": nested(65)},
    "nested more than 64 deep": lambda: {"x": loop()},
    "more than 200,000 separate values": lambda: {"x": doubled(60)},
    "over the limit of 2,000 MB": lambda: {"x": np.broadcast_to(0, 1 << 40)},
    "over the limit of 16,384": lambda: fc.Sample("k" * 16_385, {"x": 1}),
    "A key must be a str": lambda: fc.Sample(3, {"x": 1}),
    "cannot be named 'key'": lambda: fc.Sample("a", {"x": 1}, {"key": 1}),
    "The tag 't' is a list": lambda: fc.Sample("a", {"x": 1}, {"t": [1]}),
    "The tag 't' is past 64 bits": lambda: fc.Sample("a", {"x": 1}, {"t": 1 << 63}),
}


def test_other_values_are_refused_with_their_paths(tmp_path):
    def job(n):
        return list(REFUSED.values())[n]()

    fc.build(job, tmp_path / "cache", inputs=list(range(len(REFUSED))), workers=1, max_failures="100%")
    assert len(fc.open(tmp_path / "cache")) == 0
    receipts = [doc_reader.receipt(path)[0][0] for path in tmp_path.glob("cache/receipts/*")]
    lines = "\n".join(line for facts in receipts for line, _ in facts["causes"])
    assert [message for message in REFUSED if message not in lines] == []


ODD = ["../../up", "/abs", "a/b", "a\\b", ".", "..", "", " ", "a b", "a.b", "A.B", "Name", "name", "日本", "🚗", "\0"]
ODD += ["nul", "zarr.json", "c.0", "packed", "_0", "_1", "__x", "x" * 300, "line\nbreak", "%s", "\udc80"]


@pytest.mark.parametrize("pack", [False, True])
def test_odd_keys_and_names_stay_data(tmp_path, pack):
    tags = [name for name in ODD if not name.startswith("_") and name != "\udc80"]
    samples = [
        fc.Sample(key, {name: n if len(name) % 2 else name for name in ODD}, dict.fromkeys(tags, f"t{n}"))
        for n, key in enumerate(ODD)
    ]
    (tmp_path / "a" / "b").mkdir(parents=True)
    cache = build(tmp_path / "a" / "b" / "cache", samples, pack=pack)
    ds = fc.open(cache)
    assert ds.features == ODD
    assert [ds[key] for key in ODD] == [sample.data for sample in samples]
    assert [ds.key(n) for n in range(len(ODD))] == [*ODD[:-1], "\\udc80"]
    assert ds.tags.column_names == ["key", "input", *tags]
    for name in ODD:
        assert fc.open(cache, features=[name])[3] == {name: samples[3].data[name]}
    for name in tags:
        assert ds.filter(**{name: "t3"}).tags["key"].to_pylist() == [ODD[3]]
    folders = [path.name.lower() for path in cache.glob("shards/*/*") if path.is_dir()]
    assert len(set(folders)) == (1 if pack else len(ODD))
    assert all(re.fullmatch(r"\w{1,64}", name, re.ASCII) and name != "nul" for name in folders)
    outside = {path.name for path in tmp_path.rglob("*") if cache not in path.parents}
    assert outside == {"a", "b", "cache", "cache.pickle"}


def test_a_tag_widens_the_same_way_however_samples_share_shards(tmp_path):
    rows = [
        {"int": True, "float": 1, "str": True, "late": None, "np": np.float32(0.5)},
        {"int": np.int8(2), "float": 2.5, "str": 2.0, "np": np.array(2)},
        {"int": None, "float": False, "str": "x", "late": "here", "never": None},
    ]
    wide = {
        "int": [1, 2, None],
        "float": [1.0, 2.5, 0.0],
        "str": ["1", "2", "x"],
        "np": [0.5, 2.0, None],
        "late": [None, None, "here"],
    }
    for size in (1, "1M"):
        cache = build(tmp_path / str(size), [fc.Sample(data={"x": 1}, tags=tags) for tags in rows], shard_size=size)
        assert exact(fc.open(cache).tags.drop(["key", "input"]).to_pydict()) == exact(wide)
