import pickle
import shutil
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from tests.dataset.logs import KINDS, Logs, model, names
from tests.format.samples import build, exact

ROWS = model(range(20))


def keys(ds):
    return ds.tags["key"].to_pylist()


def narrowed(draw, ds, rows, other):
    """One more view of a Dataset, and the same of its model."""
    way = draw(st.sampled_from(["slice", "indices", "keys", "mask", "text", "number", "expression", "split", "concat"]))
    if way == "slice":
        part = draw(st.slices(len(rows) + 2))
        return ds[part], rows[part]
    if way in ("indices", "keys"):
        places = draw(st.lists(st.integers(-len(rows), len(rows) - 1), min_size=1, max_size=30)) if rows else []
        return ds.subset(places if way == "indices" else [rows[n]["key"] for n in places]), [rows[n] for n in places]
    if way == "mask":
        return ds.subset(np.arange(len(rows)) % 3 > 0), [row for n, row in enumerate(rows) if n % 3]
    if way == "text":
        kinds = draw(st.lists(st.sampled_from([*KINDS, "absent"]), min_size=1))
        return ds.filter(kind=kinds), [row for row in rows if row["kind"] in kinds]
    if way == "number":
        return ds.filter(step=range(1, 9), speed=[1, 2.5]), [
            row for row in rows if 0 < row["step"] < 9 and row["speed"] in (1, 2.5)
        ]
    if way == "expression":
        view = ds.filter((pc.field("speed") > 1) & (pc.field("kind") != "stop"))
        return view, [row for row in rows if row["speed"] > 1 and row["kind"] in ("turn", "merge")]
    if way == "split":
        logs = set(fc.concat(other).split({"a": 0.7, "b": 0.3}, by="log")["a"].tag("log").to_pylist())
        return ds.split({"a": 0.7, "b": 0.3}, by="log")["a"], [row for row in rows if row["log"] in logs]
    return fc.concat([other[1][::-2], ds, other[1]]), model(range(20, 25))[::-2] + rows + model(range(20, 25))


@pytest.mark.filterwarnings("ignore:The split")
@settings(max_examples=60)
@given(data=st.data(), depth=st.integers(1, 5))
def test_views_compose_like_lists(cache, other, data, depth):
    both = [fc.open(cache), fc.open(other)]
    ds, rows = both[0], ROWS
    for _ in range(depth):
        ds, rows = narrowed(data.draw, ds, rows, both)
    wanted = [row["key"] for row in rows]
    assert len(ds) == len(rows)
    assert ds.tags.to_pylist() == rows
    assert ds.tag("kind").to_pylist() == [row["kind"] for row in rows]
    assert names(ds) == names(ds.__getitems__(range(len(ds)))) == keys(pickle.loads(pickle.dumps(ds))) == wanted
    assert [ds.key(n) for n in range(len(ds))[-3:]] == names(ds[key] for key in wanted[-3:]) == wanted[-3:]
    assert all((key in ds) == (key in wanted) for key in ("0-0", "7-3", "19-9", "22-5"))


@pytest.mark.parametrize("part", [range(3, 50, 7), range(9, -1, -1), range(-3, 2), range(0), range(199, 0, -50)])
def test_a_subset_by_a_range(cache, part):
    assert keys(fc.open(cache).subset(part)) == [ROWS[n]["key"] for n in part]


def test_subsets_and_filters_take_any_collection(cache):
    ds, wanted = fc.open(cache), ["0-1", "0-2"]
    masks = pc.is_in(ds.tags["key"], pa.array(wanted)), [row["key"] in wanted for row in ROWS]
    for chosen in (np.array([1, 2], "u1"), iter([1, 2]), np.array(wanted), pa.array(wanted), *masks):
        assert keys(ds.subset(chosen)) == wanted
    for steps in ({1, 2}, np.array([1, 2]), iter([1, 2]), pa.array([1, 2]), {1: 0, 2: 0}.keys()):
        assert keys(pickle.loads(pickle.dumps(ds.filter(step=steps, input="0")))) == wanted
    for step in (1, 1.0, np.int8(1), np.array(1), pa.scalar(1)):
        assert keys(ds.filter(step=step, key=wanted)) == ["0-1"]
    assert len(ds.filter(kind=[])) == len(ds.filter(step=[])) == len(ds.filter(step=None)) == 0


def test_a_set_of_keys_has_one_order_in_every_process(cache):
    wanted = [f"{log}-{step}" for log in range(3) for step in range(10)]
    assert keys(fc.open(cache).subset(set(wanted))) == wanted


def test_a_gap_in_a_mask_chooses_nothing(cache):
    mask = [True, float("nan"), None, True]
    for chosen in (mask, np.array(mask, object), [True, float("nan"), False, True]):
        assert keys(fc.open(cache)[:4].subset(chosen)) == ["0-0", "0-3"]


def test_a_gap_in_a_mask_may_be_pandas_own_and_may_come_first(cache):
    pd = pytest.importorskip("pandas")
    ds = fc.open(cache)[:4]
    for mask in [False, True, pd.NA, True], [pd.NA, True, False, True], [None, True, False, True]:
        for chosen in (mask, pd.Series(mask, dtype="boolean")):
            assert keys(ds.subset(chosen)) == ["0-1", "0-3"]
    for chosen in [1, pd.NA], ["0-1", pd.NA], [pd.NA]:
        with pytest.raises(fc.UsageError):
            ds.subset(chosen)


def test_a_view_does_not_change_with_the_arguments_that_made_it(cache):
    logs, places = ["log1"], np.array([1, 2], "u4")
    views = fc.open(cache).filter(log=logs, step=0), fc.open(cache).subset(places)
    logs.append("log2")
    places += 1
    assert [keys(view) for view in pickle.loads(pickle.dumps(views))] == [["1-0"], ["0-1", "0-2"]]


def test_a_long_chain_of_slices_still_pickles(cache):
    ds = fc.open(cache)
    for _ in range(2001):
        ds = ds[::-1]
    assert pickle.loads(pickle.dumps(ds)).key(0) == "19-9"


def test_a_split_keeps_logs_whole_and_follows_its_seed(cache):
    ds, fractions = fc.open(cache), {"train": 0.6, "val": 0.4, "test": 0}
    parts = ds.split(fractions, by="log")
    assert list(parts) == ["train", "val", "test"] and len(parts["test"]) == 0
    assert sorted(keys(parts["train"]) + keys(parts["val"])) == sorted(keys(ds))
    assert {count for part in parts.values() for count in Counter(part.tag("log").to_pylist()).values()} == {10}
    assert keys(ds.split(dict(reversed(fractions.items())), by="log")["val"]) == keys(parts["val"])
    assert keys(ds.split(fractions, by="log", seed=1)["val"]) != keys(parts["val"])


def test_a_split_has_its_fractions_and_seeds_are_independent(large):
    ds = fc.open(large)
    parts = ds.split({"train": 0.9, "val": 0.07, "test": 0.03})
    assert [len(part) / len(ds) for part in parts.values()] == pytest.approx([0.9, 0.07, 0.03], abs=0.003)
    assert len(parts["val"].split({"a": 0.5, "b": 0.5}, seed=1)["a"]) / len(parts["val"]) == pytest.approx(
        0.5, abs=0.02
    )


def test_a_split_is_stable_when_the_cache_grows(tmp_path):
    def splits(logs):
        fc.build(Logs(), tmp_path, inputs=list(logs), workers=1)
        ds = fc.open(tmp_path)
        return [
            set(keys(ds.split({"train": 0.6, "val": 0.4}, by=by)["val"])) for by in ("key", "input", "log", "speed")
        ]

    before, old = splits(range(0, 30, 2)), {row["key"] for row in model(range(0, 30, 2))}
    after = splits(range(30))
    assert all(first < second and second & old == first for first, second in zip(before, after))


def test_a_split_warns_of_an_empty_part(cache):
    with pytest.warns(UserWarning, match="is empty: 'log' has too few values"):
        fc.open(cache)[:10].split({"train": 0.5, "val": 0.5}, by="log")


def test_concat_widens_tags_and_keeps_each_transform(tmp_path):
    ints = [fc.Sample(f"a{n}", {"x": np.full(2, n)}, {"t": n, "u": n == 1, "only": "a"}) for n in range(20)]
    floats = [fc.Sample("b", {"x": np.ones(3, "f4")}, {"t": 0.5, "u": "text"})]
    first, second = fc.open(build(tmp_path / "a", ints)), fc.open(build(tmp_path / "b", floats), transform=len)
    both = fc.concat([first, second])
    view = both.subset([20, 1])
    assert exact(view.tags.drop(["input"]).to_pydict()) == exact(
        {"key": ["b", "a1"], "t": [0.5, 1.0], "u": ["text", "1"], "only": [None, "a"]}
    )
    assert exact(list(view)) == exact([1, {"x": np.full(2, 1)}])
    assert exact(view.columns([0, 1])) == exact({"x": [np.ones(3, "f4"), np.full(2, 1)]})
    assert [keys(view.filter(**wanted)) for wanted in ({"only": None}, {"u": "1"})] == [["b"], ["a1"]]
    assert keys(first.filter(u=True)) == ["a1"]
    halves = {"a": 0.5, "b": 0.5}
    assert keys(both[:20].split(halves, by="t")["a"]) == keys(first.split(halves, by="t")["a"])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda ds: ds.filter(colour="red"), "no tag 'colour'. There are: key, input, log, kind"),
        (lambda ds: ds.filter(pc.field("colour") == "red"), "Cannot filter by.*The tags are: key, input, log"),
        (lambda ds: ds.filter(pc.field("kind") > 3), "Cannot filter by"),
        (lambda ds: ds.filter(pc.field("speed")), "Cannot filter by"),
        (lambda ds: ds.filter(lambda sample: True), "pyarrow expression"),
        (lambda ds: ds.filter(speed="fast"), "holds numbers"),
        (lambda ds: ds.filter(kind=3), "holds text"),
        (lambda ds: ds.subset([True, False]), "one value for each of the 200"),
        (lambda ds: ds.subset([0.5]), "list of integers"),
        (lambda ds: ds.subset(3), "list of"),
        (lambda ds: ds.subset(["0-0", 1]), "indices or keys"),
        (lambda ds: ds.split({"a": 0.5, "b": 0.6}), "add up to 1"),
        (lambda ds: ds.split({"a": 1.5, "b": -0.5}), "add up to 1"),
        (lambda ds: ds.split([0.5, 0.5]), "add up to 1"),
        (lambda ds: ds.split({"a": 1}, by="colour"), "no tag 'colour'"),
        (lambda ds: fc.concat([]), "one or more Datasets"),
        (lambda ds: fc.concat([ds, "cache"]), "one or more Datasets"),
    ],
)
def test_bad_arguments(cache, use, message):
    with pytest.raises(fc.UsageError, match=message):
        use(fc.open(cache))


def test_concat_needs_the_same_features(cache):
    with pytest.raises(fc.UsageError, match="the same features"):
        fc.concat([fc.open(cache)[:0], fc.open(cache), fc.open(cache, features="name")])


def test_a_notebook_shows_the_features_and_the_first_samples_with_their_tags(tmp_path):
    def job(number):
        data = {"points": np.ones((number, 4), "f4"), "text": f"<b>{number}", "scene": {"speed": 0.5}}
        return fc.Sample(data=data, tags={"log": f"<i>{number}"})

    fc.build(job, tmp_path, inputs=range(1, 8), workers=0)
    ds = fc.open(tmp_path, transform=lambda _: 1 / 0)[::-1]
    shown = [[cell.text for cell in row] for row in ElementTree.fromstring(f"<a>{ds._repr_html_()}</a>").iter("tr")]
    assert shown == [
        ["feature", "holds"],
        ["points", "float32 [1..7, 4]"],
        ["text", "str"],
        ["scene.speed", "float"],
        ["key", "points", "text", "scene", "log (tag)"],
        *([f"{n}", f"float32 [{n}, 4]", f"'<b>{n}'", "{speed}", f"'<i>{n}'"] for n in (7, 6, 5)),
    ]
    shutil.rmtree(tmp_path / "shards")
    assert "is missing" in fc.open(tmp_path)._repr_html_()
