import gzip
import json
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from tests.dataset.logs import model, names

ROWS = model(range(20))
KEYS = [row["key"] for row in ROWS]
LABELS = [
    {"key": "3-1", "label": 7, "note": 'a, "b"\nc', "day": "2020-01-02"},
    {"key": "0-2", "label": None, "note": "NA", "day": "2020-01-03"},
    {"key": "19-9", "label": -1, "note": "007", "day": None},
]
CSV = '\ufeffkey,label,note,day\r\n3-1, 7,"a, ""b""\nc",2020-01-02\r\n0-2,,NA,2020-01-03\r\n19-9,-1,007,\r\n'


def written(form, folder):
    path = folder / f"labels.{form}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(LABELS), path)
    elif form == "jsonl":
        path.write_text("\n".join(map(json.dumps, LABELS)))
    elif form.startswith("csv"):
        path.write_bytes(gzip.compress(CSV.encode()) if form == "csv.gz" else CSV.encode())
    elif form == "pandas":
        return pytest.importorskip("pandas").DataFrame(LABELS).set_index("key")
    elif form == "polars":
        return pytest.importorskip("polars").DataFrame(LABELS)
    else:
        return LABELS if form == "rows" else pa.Table.from_pylist(LABELS)
    return path


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", ["csv", "csv.gz", "jsonl", "parquet", "arrow", "rows", "pandas", "polars"])
def test_labels_in_any_form(cache, tmp_path, form):
    ds = fc.open(cache).with_tags(written(form, tmp_path), types={"label": int})
    by_key = {row["key"]: row for row in LABELS}
    nothing = {"label": None, "note": None, "day": None}
    assert ds.tags.to_pylist() == [row | by_key.get(row["key"], nothing) for row in ROWS]
    assert names(ds.filter(label=7)) == ["3-1"]
    assert names(ds.filter(pc.field("note") == "007")) == ["19-9"]


def test_a_stray_quote_swallows_no_rows(cache, tmp_path):
    ds = fc.open(cache)[:3]
    (tmp_path / "plain.tsv").write_text('key\tnote\n0-0\t"Go\n0-1\tb\n0-2\t"No" he said\n')
    assert ds.with_tags(tmp_path / "plain.tsv").tag("note").to_pylist() == ['"Go', "b", '"No" he said']
    (tmp_path / "quoted.tsv").write_text('\ufeff"key"\tnote\n0-0\t"a\t""b"""\n0-1\t5" disk\n0-2\t"c\n"', "utf-8")
    assert ds.with_tags(tmp_path / "quoted.tsv").tag("note").to_pylist() == ['a\t"b"', '5" disk', "c\n"]
    (tmp_path / "stray.csv").write_text('key,note\n0-0,"Go\n0-1,b\n0-2,c\n')
    with pytest.raises(fc.UsageError, match=r"stray\.csv, line 2: a cell starts with a quote"):
        ds.with_tags(tmp_path / "stray.csv")


@settings(max_examples=40)
@given(
    chosen=st.lists(st.integers(0, 39), max_size=20),
    rounds=st.lists(st.dictionaries(st.sampled_from(KEYS[:40]), st.none() | st.integers(0, 3), min_size=1), max_size=3),
)
@pytest.mark.filterwarnings("ignore:the table has no row")
def test_later_labels_amend_earlier_ones(cache, other, chosen, rounds):
    ds = fc.concat([fc.open(other, tags="step")[:2], fc.open(cache, tags="step").subset(chosen)])
    wanted = [(row["key"], row["step"]) for row in model([20])[:2] + [ROWS[n] for n in chosen]]
    for labels in rounds:
        ds = ds.with_tags({"key": list(labels), "step": list(labels.values())}, types={"step": int})
        wanted = [(key, labels.get(key, step)) for key, step in wanted]
    for view in (ds, pickle.loads(pickle.dumps(ds))):
        assert view.tag("step").to_pylist() == [step for _, step in wanted]
        assert [(sample["name"], sample["step"]) for sample in view] == wanted
        assert list(view.columns(range(len(view)))["step"]) == [step for _, step in wanted]


def test_a_row_may_be_for_all_samples_of_a_tag_or_an_input(cache):
    ds = fc.open(cache)
    assert names(ds.with_tags({"log": ["log2"], "city": ["Oslo"]}, on="log").filter(city="Oslo")) == KEYS[20:30]
    assert names(ds.with_tags({"input": [2], "rain": [True]}, on="input").filter(rain=True)) == KEYS[20:30]
    assert names(ds.with_tags({"step": ["9"], "last": [1.5]}, on="step").filter(last=1.5)) == KEYS[9::10]
    assert names(ds.with_tags({"id": ["4-4"], "best": [1]}, on="id").filter(best=1)) == ["4-4"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_rows_that_match_nothing_are_named(cache):
    ds = fc.open(cache)
    with pytest.warns(UserWarning, match="1 of 2 rows of the table match no sample's key: '1-77'") as caught:
        ds.with_tags({"key": ["1-1", "1-77"], "label": [1, 2]})
    assert caught[0].filename == __file__
    with pytest.raises(fc.UsageError, match=r"'a\.png'.*such as '0-0'"):
        ds.with_tags({"key": ["a.png"], "label": [1]})
    assert ds[:1].with_tags({"key": KEYS, "label": range(200)}).tag("label").to_pylist() == [0]


def test_a_tag_that_is_replaced_in_part(cache):
    ds = fc.open(cache)
    with pytest.warns(UserWarning, match=r"no row for 199 of 200 samples.*'step'"):
        assert ds.with_tags({"key": ["0-1"], "step": [0.5]}).tag("step")[:3].to_pylist() == [0, 0.5, 2]
    with pytest.raises(fc.UsageError, match=r"types=\{'step': int\}"):
        ds.with_tags({"key": ["0-1"], "step": ["5"]})
    assert ds.with_tags({"key": KEYS, "step": KEYS}).tag("step").to_pylist() == KEYS


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ({"key": ["0-0", "0-1", "0-1"], "a": [1, 2, 3]}, {}, "several rows with key = '0-1'"),
        ({"key": ["0-0", None], "a": [1, 2]}, {}, "no 'key' in 1 of its rows"),
        ({"id": ["0-0"], "a": [1]}, {}, "on= names 'key', but the columns of the table are: id, a"),
        ({"key": ["0-0"], "a": ["x1"]}, {"types": {"a": int}}, "'a' of the table cannot be read as int: .*'x1'"),
        ({"key": ["0-0"], "a": [1.5]}, {"types": {"a": int}}, "cannot be read as int"),
        ({"key": ["0-0"], "a": [1]}, {"types": {"b": int}}, "types= names 'b'"),
        ({"key": ["0-0"], "a": [1]}, {"types": {"a": list}}, "A tag is int, float, bool or str"),
        ({"key": ["0-0"], "a": [[1]]}, {}, "a tag is one number or text"),
        ({"key": ["0-0"]}, {}, "no tag to add"),
        ({"0-0": 1}, {}, "cannot be read as a table"),
        (3, {}, "cannot be read as a table"),
        ("absent.csv", {}, "does not exist"),
        ("labels.xlsx", {}, "Load it yourself"),
    ],
)
def test_bad_labels(cache, labels, options, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.open(cache).with_tags(labels, **options)


def test_tags_come_inside_samples_before_the_transform(cache):
    ds = fc.open(
        cache, features="name", tags=["key", "speed", "label"], transform=lambda sample: sorted(sample.items())
    )
    with pytest.raises(fc.UsageError, match=r"no such tag.*with_tags"):
        ds[0]
    with pytest.warns(UserWarning, match="the transform gets None"):
        ds = ds.with_tags(LABELS)
    assert ds["3-1"] == [("key", "3-1"), ("label", 7), ("name", "3-1"), ("speed", 0.0)]
    assert ds.features == ["name"]
    with pytest.raises(fc.UsageError, match="a feature of that name"):
        fc.open(cache, tags="pose")
    with pytest.raises(fc.UsageError, match="same tags"):
        fc.concat([fc.open(cache), fc.open(cache, tags="key")])


def test_labels_are_part_of_the_digest(cache):
    ds = fc.open(cache)
    digests = [ds.with_tags({"key": [key], "a": [value]}).digest for key in KEYS[:2] for value in ("x", "y", "x")]
    assert len({ds.digest, *digests}) == 5


def test_nan_is_a_missing_label(cache):
    ds = fc.open(cache).with_tags({"key": KEYS[:3], "b": [1.0, float("nan"), 0.0]}, types={"b": bool})
    assert ds.tags["b"].to_pylist()[:3] == [True, None, False]


def test_integers_that_json_would_round_are_refused(cache, tmp_path):
    rows = [{"key": key, "id": value} for key, value in zip(KEYS, [2**53 + 1, 2**63])]
    (tmp_path / "ids.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(fc.UsageError, match="holds 9007199254740993, which would be rounded"):
        fc.open(cache).with_tags(tmp_path / "ids.jsonl")


def test_a_csv_may_have_semicolons(tmp_path):
    fc.build(lambda name: {"x": 1}, tmp_path / "cache", inputs=["ant", "bee"], workers=0)
    (tmp_path / "labels.csv").write_text('key;note\r\nbee;"a;b"\r\nant;1,5\r\n')
    assert fc.open(tmp_path / "cache").with_tags(tmp_path / "labels.csv").tags["note"].to_pylist() == ["1,5", "a;b"]
