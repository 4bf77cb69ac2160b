"""The rows of files. What is expected is what the standard library, or pyarrow, was given to write."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.inputs.rows.formats.tables import TableReader

ROWS = [{"id": f"r{number}", "text": f'line {number % 7},\n"é"'} for number in range(300)]


def same(row):
    return dict(row)


def build(source, out="cache", key=None, job=same, **options):
    return fc.build(job, out, inputs=fc.rows(source, key=key), **{"workers": 0, **options})


def contents(path="cache"):
    ds = fc.open(path)
    return list(zip(ds.tags["key"].to_pylist(), ds))


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table_text(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


def tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return sink.getvalue()


def members_of(rows):
    return [(f"part/{row['id']}.{name}", value.encode()) for row in rows for name, value in row.items()]


WRITERS = {
    "a.jsonl": jsonl,
    "a.json": jsonl,
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "a.jsonl.bz2": lambda rows: bz2.compress(jsonl(rows)),
    "a.jsonl.xz": lambda rows: lzma.compress(jsonl(rows)),
    "a.jsonl.zst": lambda rows: pa.compress(jsonl(rows), "zstd", asbytes=True),
    "a.csv": lambda rows: table_text(rows).encode(),
    "excel.csv": lambda rows: ("sep=;\r\n" + table_text(rows, delimiter=";")).encode("utf-8-sig"),
    "titled.csv": lambda rows: ("Exported by: me\n\n" + table_text(rows)).encode(),
    "unicode.tsv": lambda rows: table_text(rows, delimiter="\t").encode("utf-16"),
    "a.parquet": lambda rows: parquet(rows, row_group_size=70),
    "a.tar": lambda rows: tar(members_of(rows)),
    "a.tar.gz": lambda rows: gzip.compress(tar(members_of(rows))),
    "a.zip": lambda rows: zipped(members_of(rows)),
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_each_row_is_a_sample_and_appending_computes_only_the_tail(name):
    def stored(row):
        is_archive = ".tar" in name or ".zip" in name
        return {column: value.encode() for column, value in row.items()} if is_archive else row

    Path(name).write_bytes(WRITERS[name](ROWS[:281]))
    assert build(name).computed == 281
    Path(name).write_bytes(WRITERS[name](ROWS))
    assert build(name).computed == 19
    assert contents() == [(f"{name}/{number}", stored(row)) for number, row in enumerate(ROWS)]
    Path(name).write_bytes(WRITERS[name]([*ROWS[:5], {"id": "r5", "text": "edited"}, *ROWS[6:]]))
    assert build(name).computed == 1
    assert fc.open("cache")[5] == stored({"id": "r5", "text": "edited"})


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv", "a.parquet", "a.tar"])
def test_one_file_is_shared_by_nodes_and_workers(name):
    Path(name).write_bytes(WRITERS[name](ROWS))

    def job(row):
        return {"size": len(row["text"])}

    shares = [build(name, key="id", job=job, workers=2, node_rank=rank, num_nodes=2).computed for rank in (1, 0)]
    assert min(shares) > 100 and sum(shares) == 300
    fc.index("cache")
    assert fc.open("cache").tags["key"].to_pylist() == [row["id"] for row in ROWS]


def test_an_edit_that_keeps_size_and_time_is_noticed_in_a_large_file(capfd):
    path = Path("large.jsonl")
    path.write_bytes(jsonl([{"n": number, "padding": "x" * (1 << 20)} for number in range(34)]))

    def job(row):
        return {"n": row["n"]}

    build(path, job=job)
    assert "Reading 1 file" in capfd.readouterr().err
    assert build(path, job=job).computed == 0
    assert "Reading" not in capfd.readouterr().err
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b'"n": 7,', b'"n": 9,'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(path, job=job).computed == 1
    assert fc.open("cache")[7] == {"n": 9}


@pytest.mark.parametrize(
    ("name", "bad", "said"),
    [
        ("a.jsonl", b'{"id": "x", "text": \n', "line 281 is not valid JSON"),
        ("a.jsonl", b'{"id": "x", "text": "\xe9"}\n', "line 281 is not UTF-8"),
        ("a.jsonl", b'{"text": "nameless"}\n', "has no 'id'"),
        ("a.jsonl", b'{"id": null}\n', "is None, but a key must be"),
        ("a.csv", b"x,one,too many\n", "has 3 cell"),
        ("a.csv", b"x\n", "has 1 cell"),
        ("a.csv", b'x,"Go, he said\n', "a quote is never closed"),
    ],
)
def test_a_bad_row_fails_alone(name, bad, said):
    top, whole = WRITERS[name](ROWS[:280]), WRITERS[name](ROWS)
    Path(name).write_bytes(top + bad + whole[len(top) :])
    with pytest.raises(fc.BuildError, match=said):
        build(name, key="id")
    report = build(name, key="id", max_failures=1)
    assert (report.computed, report.failures) == (0, 1)
    assert contents() == [(row["id"], row) for row in ROWS]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.tar", "a.tar.gz", "a.zip", "a.parquet"])
def test_a_file_that_is_cut_off_fails_and_the_others_are_built(name):
    whole = WRITERS[name](ROWS)
    Path(name).write_bytes(whole[: len(whole) // 2])
    Path("b" + name).write_bytes(whole)
    with pytest.raises(fc.BuildError, match=f"/{name} is cut off"):
        build([name, "b" + name])
    Path(name).write_bytes(whole)
    report = build([name, "b" + name])
    assert report.samples == 600 and report.computed <= 300


def test_a_tar_with_a_damaged_header_does_not_pass_for_a_shorter_one():
    data = bytearray(WRITERS["a.tar"](ROWS[:10]))
    data[10 * 1024 + 3] ^= 1
    Path("a.tar").write_bytes(data)
    with pytest.raises(fc.BuildError, match="Only its first 4 rows can be read"):
        build("a.tar")


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_members_are_grouped_by_their_name_up_to_the_first_dot(name, capfd):
    members = [("v1.0/a.JPG", b"1"), ("v1.0/a.seg.png", b"2"), ("v1.0/._a.jpg", b""), ("LICENSE", b""), ("b.jpg", b"3")]
    Path(name).write_bytes((tar if name == "a.tar" else zipped)(members))
    build(name, key="__key__")
    assert contents() == [("v1.0/a", {"jpg": b"1", "seg.png": b"2"}), ("b", {"jpg": b"3"})]
    assert "Left out 1 member without an extension: LICENSE" in capfd.readouterr().err


def test_members_that_lie_apart(capfd):
    members = [("a.jpg", b"1"), ("b.jpg", b"2"), ("a.cls", b"3")]
    Path("a.tar").write_bytes(tar(members))
    Path("a.zip").write_bytes(zipped(members))
    assert build("a.tar", "of-tar").samples == 3
    assert "tar --sort=name" in capfd.readouterr().err
    build("a.zip", "of-zip")
    assert list(fc.open("of-zip")) == [{"jpg": b"1", "cls": b"3"}, {"jpg": b"2"}]


def test_cells_are_text_and_lines_that_are_no_rows_are_counted():
    Path("a.csv").write_text(",id,n\n0,007,1.50\n# a remark\n,,\n\n,id,n\n1,007,1.50\n")
    assert build("a.csv").skipped == 3
    assert list(fc.open("cache")) == [{"id": "007", "n": "1.50"}] * 2


def test_quotes_are_plain_text_in_a_tsv_that_does_not_quote():
    texts = ['"Hello"', *["word"] * 300, '"Go, he said']
    Path("a.tsv").write_text("n\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    build("a.tsv")
    assert [row["text"] for row in fc.open("cache")] == texts


def test_timestamps_reach_the_job_and_serve_as_keys():
    Path("a.parquet").write_bytes(parquet([{"at": datetime.datetime(2020, 1, day, 12)} for day in (1, 2)]))
    build("a.parquet", key="at", job=lambda row: {"day": row["at"].day})
    assert contents() == [("2020-01-01T12:00:00", {"day": 1}), ("2020-01-02T12:00:00", {"day": 2})]


def test_a_folder_gives_its_files_of_one_kind(capfd):
    Path("shards").mkdir()
    for name in ("b", "a"):
        Path(f"shards/{name}.parquet").write_bytes(parquet([{"from": name}]))
    Path("shards/_SUCCESS").touch()
    build("shards")
    assert contents() == [("a.parquet/0", {"from": "a"}), ("b.parquet/0", {"from": "b"})]
    assert "_SUCCESS" in capfd.readouterr().err
    Path("shards/stats.jsonl").write_text("{}")
    with pytest.raises(fc.UsageError, match="several kinds"):
        build("shards")


@pytest.mark.parametrize(
    ("name", "data", "key", "said"),
    [
        ("a.json", b'[{"a": 1}, {"a": 2}]', None, "one JSON document"),
        ("a.json", b'[\n  {"a": 1}\n]', None, "one JSON document"),
        ("a.csv", b"a,b\n1,2\n", "id", "no column 'id'.*It has: a, b"),
        ("a.csv", b"1,2\n3,4\n", None, "Add a header row"),
        ("a.csv", b"a,b\n", None, "has no rows"),
        ("a.xlsx", b"PK", None, "has no known extension"),
    ],
)
def test_what_is_refused(name, data, key, said):
    Path(name).write_bytes(data)
    with pytest.raises(fc.UsageError, match=said):
        build(name, key=key)
    assert not Path("cache").exists()


def test_a_file_that_changes_during_the_build_gives_no_other_rows():
    Path("a.jsonl").write_bytes(jsonl([{"text": "old" * 90_000}] * 3))

    def job(row):
        with open("a.jsonl", "r+b") as file:
            file.write(jsonl([{"text": "new" * 90_000}] * 3))
        return row

    with pytest.raises(fc.BuildError, match="has changed since this build began"):
        build("a.jsonl", job=job)


def test_the_command_line(project):
    project.write(
        "def job(rows): return {'size': [len(row['text']) for row in rows], 'batch': [len(rows)] * len(rows)}"
    )
    (project.folder / "a.parquet").write_bytes(parquet(ROWS))
    project.build("--rows", "a.parquet", "--key", "id", "--batch-size", 8, "--workers", 1)
    ds = fc.open(project.cache)
    assert ds["r299"]["size"] == len(ROWS[299]["text"])
    assert max(sample["batch"] for sample in ds) == 8
    assert "0 computed" in project.build("--inputs", "@a.parquet", "--key", "id", "--batch-size", 4).stdout


CELLS = st.text(st.sampled_from('a1,"\n\r\t;é #'), max_size=6)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=12))
def test_any_cells_that_the_csv_module_writes_come_back(cells):
    rows = [{"n": f"{number:03}", "left": left, "right": right} for number, (left, right) in enumerate(cells)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.csv").write_bytes(table_text(rows, quoting=csv.QUOTE_ALL).encode())
        build(f"{folder}/a.csv", f"{folder}/cache")
        assert list(fc.open(f"{folder}/cache")) == rows


NESTED = pa.schema(
    [
        ("text", pa.string()),
        ("flag", pa.bool_()),
        ("ids", pa.list_(pa.int16())),
        ("boxes", pa.large_list(pa.struct([("x", pa.int8()), ("name", pa.large_string())]))),
        ("pairs", pa.map_(pa.string(), pa.int8())),
        ("pose", pa.list_(pa.int8(), 2)),
        ("city", pa.dictionary(pa.int32(), pa.string())),
    ]
)
_NUMBER, _WORD = st.none() | st.integers(0, 1), st.none() | st.sampled_from(["", "a", "aa"])
NESTED_ROW = st.fixed_dictionaries(
    {
        "text": _WORD,
        "flag": st.none() | st.booleans(),
        "ids": st.none() | st.lists(_NUMBER, max_size=2),
        "boxes": st.none() | st.lists(st.none() | st.fixed_dictionaries({"x": _NUMBER, "name": _WORD}), max_size=2),
        "pairs": st.none() | st.lists(st.tuples(st.just("k"), _NUMBER), max_size=1),
        "pose": st.none() | st.lists(_NUMBER, min_size=2, max_size=2),
        "city": _WORD,
    }
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(NESTED_ROW, min_size=1, max_size=4), NESTED_ROW, st.sampled_from(NESTED.names), st.integers(0, 3))
def test_a_tables_stamp_follows_its_values_and_not_its_layout(rows, other, column, place):
    def lanes(table):
        return TableReader(None, NESTED, len(table)).lanes(table)

    plain = lanes(pa.Table.from_pylist(rows, NESTED))
    slices = [pa.Table.from_pylist([other, row, other], NESTED).slice(1, 1) for row in rows]
    assert lanes(pa.concat_tables(slices)) == plain
    edited = [{**row, column: other[column]} if at == place % len(rows) else row for at, row in enumerate(rows)]
    assert (lanes(pa.Table.from_pylist(edited, NESTED)) == plain) == (edited == rows)


@pytest.mark.parametrize(("header", "text"), [("n,code", "    return x "), ("n, code", "return x")])
def test_spaces_are_part_of_a_cell_unless_the_header_is_padded_too(header, text):
    Path("a.csv").write_text(f"{header}\n1,    return x \n")
    build("a.csv")
    assert list(fc.open("cache")) == [{"n": "1", "code": text}]


def test_a_partitioned_table_has_its_folders_columns():
    rows = [{"year": 2020, "lang": "en/us", "n": 1}, {"year": 2021, "lang": None, "n": 2}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), "table", partition_cols=["year", "lang"])
    build("table")
    assert list(fc.open("cache")) == rows


def test_a_partition_column_has_one_type_in_all_files():
    for month, expected in [("10", [10]), ("09", ["09", "10"])]:
        pq.write_to_dataset(pa.table({"month": [month], "n": [1]}), "table", partition_cols=["month"])
        build("table")
        assert [sample["month"] for sample in fc.open("cache")] == expected


def test_parquet_with_two_columns_of_one_name_is_refused():
    pq.write_table(pa.table([[1], [2]], names=["n", "n"]), "a.parquet")
    with pytest.raises(fc.UsageError, match=r"a\.parquet has two columns named 'n'"):
        build("a.parquet")
