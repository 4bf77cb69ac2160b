import pickle
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.dataset import stored
from featcache.format.plan import current_plan
from featcache.storage import open_store
from tests.dataset.logs import Logs, model, names, tags_of

KEYS = [row["key"] for row in model(range(20))]


def score_of(key):
    log, step = map(int, key.split("-"))
    return log * 100 + step


@dataclass
class Scores(fc.Job):
    """Other features for the keys of `Logs`, with one of its tags and one more."""

    def samples(self, log):
        for step in range(10):
            tags = {"kind": tags_of(log, step)["kind"], "odd": step % 2 == 1}
            yield fc.Sample(f"{log}-{step}", f"{log}-{step}", tags)

    def compute(self, key):
        return {"score": score_of(key), "trail": np.arange(score_of(key) % 4)}


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """In the order of `cache`, and in the reverse order of logs."""
    folder = tmp_path_factory.mktemp("scores")
    fc.build(Scores(), folder / "alike", inputs=list(range(20)), workers=1)
    fc.build(Scores(), folder / "reversed", inputs=list(range(20))[::-1], workers=1)
    return folder


def check(ds, keys):
    assert ds.tags["key"].to_pylist() == keys
    for samples in (list(ds), ds.__getitems__(range(len(ds))), [ds[key] for key in keys]):
        assert [(each["name"], each["score"], len(each["trail"])) for each in samples] == [
            (key, score_of(key), score_of(key) % 4) for key in keys
        ]
    columns = ds.columns(range(len(ds)))
    assert columns["name"] == keys
    assert list(columns["score"]) == [score_of(key) for key in keys]
    assert ds.tag("odd").to_pylist() == [score_of(key) % 2 == 1 for key in keys]
    assert ds.tag("kind").to_pylist() == [tags_of(*map(int, key.split("-")))["kind"] for key in keys]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ["alike", "reversed"])
def test_a_join_has_the_features_and_tags_of_both(cache, scores, order):
    ds = fc.join([fc.open(cache), fc.open(scores / order)])
    assert ds.features == ["name", "pose", "points", "score", "trail"]
    check(ds, KEYS)
    again = pickle.loads(pickle.dumps(ds.filter(odd=True, log="log3")))
    check(again, ["3-1", "3-3", "3-5", "3-7", "3-9"])
    assert again.digest == ds.filter(odd=True, log="log3").digest != fc.open(cache).subset(range(31, 40, 2)).digest


@settings(max_examples=40)
@given(
    first=st.lists(st.integers(0, 59), max_size=30),
    second=st.lists(st.integers(0, 59), max_size=50),
    order=st.sampled_from(["alike", "reversed"]),
    cut=st.integers(0, 30),
)
def test_views_and_concatenations_join_by_key(cache, scores, first, second, order, cut):
    left = fc.open(cache).subset(first)
    right = fc.open(scores / order).subset([KEYS[n] for n in second])
    ds = fc.join([fc.concat([left[:cut], left[cut:]]), right], missing="drop")
    wanted = [KEYS[n] for n in first if n in second]
    check(ds, wanted)
    check(pickle.loads(pickle.dumps(fc.concat([ds[::-1], ds]))), wanted[::-1] + wanted)


def test_caches_in_one_order_join_without_reading_their_keys(large, tmp_path):
    shutil.copytree(large, tmp_path / "cache")
    for path in (tmp_path / "cache/manifests").iterdir():
        data = bytearray(path.read_bytes())
        data[len(data) * 3 // 4] ^= 1  # among the second group's hashes
        path.write_bytes(data)
    ds = fc.join([fc.open(large), fc.open(tmp_path / "cache")], clash="last")
    assert ds[139_999] == {"n": 139_999}
    with pytest.raises(fc.CorruptError):
        fc.join([fc.open(large), fc.open(tmp_path / "cache")[::-1]], clash="last")


def test_missing_keys_are_refused_and_named(cache, other, scores):
    ds, more = fc.open(cache), fc.open(scores / "reversed")
    longer = fc.concat([ds, fc.open(other)])
    for sides in ([longer, more], [more, longer]):
        with pytest.raises(fc.UsageError, match=r"lacks 50 keys of .*'20-0'.*missing='drop'"):
            fc.join(sides)
    check(fc.join([longer, more], missing="drop"), KEYS)
    check(fc.join([ds[5:8], more]), KEYS[5:8])
    with pytest.raises(fc.UsageError, match=r"lacks 1 key of .*'19-9'"):
        fc.join([ds, fc.open(scores / "alike")[:-1]])


def test_a_key_that_two_samples_have_is_refused(cache, scores):
    twice = fc.concat([fc.open(scores / "alike"), fc.open(scores / "reversed")])
    with pytest.raises(fc.UsageError, match=r"Several samples .* the key '0-0'"):
        fc.join([fc.open(cache), twice])


def test_clashing_names_are_refused_unless_one_side_is_chosen(cache, tmp_path):
    def job(log):
        yield from (fc.Sample(f"{log}-{n}", {"pose": -1, "extra": n}, {"step": n + (log == 7)}) for n in range(10))

    fc.build(job, tmp_path, inputs=list(range(20)), workers=1)
    sides = [fc.open(cache), fc.open(tmp_path)]
    with pytest.raises(fc.UsageError, match="both have the feature 'pose'"):
        fc.join(sides)
    with pytest.raises(fc.UsageError, match="tag 'step', with different values, as for the key '7-0'"):
        fc.join([sides[0], fc.open(tmp_path, features="extra")])
    first, last = (fc.join(sides, clash=clash) for clash in ("first", "last"))
    assert (first[71]["pose"].tolist(), first[71]["extra"], first.tag("step")[71].as_py()) == ([7, 1], 1, 1)
    assert (last[71]["pose"], last[71]["name"], last.tag("step")[71].as_py()) == (-1, "7-1", 2)
    assert last.columns([3])["pose"].tolist() == [-1]


def test_each_side_keeps_its_transform_and_the_join_may_have_one(cache, scores):
    left = fc.open(cache, tags="step", transform=lambda sample: {"twice": 2 * sample["step"]})
    right = fc.open(scores / "reversed", features="score", tags="key")
    assert fc.join([left, right])[13] == {"twice": 6, "score": 103, "key": "1-3"}
    ds = fc.join([left, right], transform=lambda sample: sample["twice"] + sample["score"])
    assert ds.__getitems__([13, 0]) == [109, 0]
    assert len(stored.transforms(ds)) == 2
    assert names([stored.plain(ds)[13]]) == ["1-3"]
    with pytest.raises(fc.UsageError, match="is a tuple"):
        fc.join([fc.open(cache, transform=tuple), right])[0]


def test_a_join_joins_again(cache, scores):
    two = fc.join([fc.open(scores / "reversed", features="trail"), fc.open(cache)])
    check(fc.join([fc.open(scores / "alike", features="score"), two]), KEYS)


def test_caches_of_a_range_join_with_a_warning(tmp_path):
    fc.build(lambda n: {"a": n}, tmp_path / "a", inputs=range(5), workers=1)
    fc.build(lambda n: {"b": -n}, tmp_path / "b", inputs=range(5), workers=1)
    sides = [fc.open(tmp_path / "a"), fc.open(tmp_path / "b")]
    with pytest.warns(UserWarning, match=r"only row numbers.*same_rows=True"):
        assert fc.join(sides)[3] == {"a": 3, "b": -3}
    with pytest.warns(UserWarning, match="only row numbers"):
        sides[0].with_tags({"key": [1, 2], "label": [5, 6]})


@pytest.mark.filterwarnings("error::UserWarning")
def test_ids_that_count_from_zero_are_no_row_numbers(tmp_path):
    fc.build(lambda row: row, tmp_path / "a", inputs=fc.rows([{"id": n} for n in range(5)], key="id"), workers=1)
    for ds in (fc.open(tmp_path / "a"), fc.copy(fc.open(tmp_path / "a")[:3], tmp_path / "copy")):
        assert ds.with_tags({"key": [2], "label": [5]}).filter(label=5)[0] == {"id": 2}


@pytest.mark.parametrize("options", [{"missing": "fill"}, {"clash": True}, {"transform": 3}])
def test_bad_options(cache, options):
    with pytest.raises(fc.UsageError, match=next(iter(options))):
        fc.join([fc.open(cache)], **options)


def test_whereabouts_change_with_the_samples_and_not_with_growth_or_a_move(cache, scores, tmp_path):
    def of(ds):
        return stored.whereabouts(ds, 10, 30)

    ds = fc.open(cache)
    shutil.copytree(cache, tmp_path / "grown")
    fc.build(Logs(), tmp_path / "grown", inputs=list(range(22)), workers=1)
    assert of(ds) == of(fc.open(tmp_path / "grown", tensors=False)) == stored.whereabouts(ds[5:], 5, 25)

    def labelled(changed):
        return ds.with_tags({"key": KEYS, "label": [f"{n == changed}" for n in range(200)]})

    assert of(labelled(0)) == of(labelled(30))
    joins = [fc.join([ds, fc.open(scores / order)]) for order in ("alike", "reversed")]
    views = [ds, ds[1:], fc.open(cache, features="name"), fc.open(cache, tags="key"), labelled(0), labelled(29), *joins]
    assert len(set(map(of, views))) == len(views)


def numbered(path, feature, numbering):
    fc.build(lambda name: {feature: name}, path, inputs=["rows.csv/0", "rows.csv/1"], workers=1)
    store = open_store(path)
    replace(current_plan(store), numbering=numbering).write(store, 2)
    fc.index(path)
    return fc.open(path)


@pytest.mark.filterwarnings("error")
def test_row_numbers_join_only_where_they_count_one_source(tmp_path):
    a, b, c = (numbered(tmp_path / name, name, source) for name, source in zip("abc", ["one", "one", "two"]))
    part = fc.copy(fc.concat([a[1:], a[:0]]), tmp_path / "part")
    assert fc.join([part, b[1:]])[0] == {"a": "rows.csv/1", "b": "rows.csv/1"}
    for first in (a, part, fc.join([a, b])):
        with pytest.raises(fc.UsageError, match="row numbers, and they come from different sources"):
            fc.join([first, c])
    assert len(fc.join([a, c], same_rows=True)) == 2
    with pytest.warns(UserWarning, match="only row numbers"):
        part.with_tags({"key": ["rows.csv/1"], "label": [1]})
