import csv
import gzip
import io
import json
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.inputs.find import find_inputs

TOKENS = ["000123", "1e5", "zoë-名前", "no"]
ROWS = [{"id": "000123", "city": "Zürich"}, {"id": "000124", "city": "Las Vegas, NV"}, {"id": "000125", "city": ""}]
CSV = 'id,city\n000123,Zürich\n000124,"Las Vegas, NV"\n000125,\n'
TSV = "id\tcity\n000123\tZürich\n000124\tLas Vegas, NV\n000125\t\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content):
    data = content if isinstance(content, bytes) else content.encode()
    if name == "-":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
            return find_inputs(fc.Job(), ["-"], None, None, out="cache", typed=True).values
    with open(name, "wb") as file:
        file.write(data)
    return find_inputs(fc.Job(), [f"@{name}"], None, None, out="cache", typed=True).values


CLEAN = [
    ("a.txt", "\n".join(TOKENS), TOKENS),
    ("a.json", json.dumps(TOKENS, ensure_ascii=False, indent=1), TOKENS),
    ("a.yaml", "".join(f"- {token}\n" for token in TOKENS), TOKENS),
    ("a.csv", CSV, ROWS),
    ("a.tsv", TSV, ROWS),
    ("a.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS), ROWS),
    ("a.yml", "".join(f"- id: {row['id']}\n  city: '{row['city']}'\n" for row in ROWS), ROWS),
]
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "stray spaces": lambda text: text.replace("\n", "  \n"),
    "comments": lambda text: "# first, it's a \"note\n" + text.replace("\n", "\n# more here\n", 1),
    "fence": lambda text: f"```text\n{text}\n```\n",
}


@pytest.mark.parametrize(("name", "text", "expected"), CLEAN, ids=[row[0] for row in CLEAN])
def test_every_format_however_it_was_saved_and_from_standard_input(name, text, expected):
    assert read(name, text) == read("-", text) == expected
    for how, save in SAVED.items():
        assert read(name, save(text)) == expected, how
        assert read("-", save(text)) == expected, how


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace('"', "").replace(",", ";").replace("; NV", ", NV"),
        "sep=|\n" + TSV.replace("\t", "|"),
        TSV,
        "Scenes\n" + CSV,
        "Scenes of March,\n,\n" + CSV,
        "Scenes, as of March\n" + CSV,
        "Scenes\nExported by:,Ann\n\n" + CSV,
        ' "id" , "city"\n"000123", Zürich \n 000124, "Las Vegas, NV"\n000125,""\n',
        ',id,city\n0,000123,Zürich\n1,000124,"Las Vegas, NV"\n2,000125,\n',
        CSV.replace("\n", ",,\n") + ",,,\n",
        'id,city\n000123,Zürich\n000124,"Las Vegas, NV"\n000125\n000125\n',
        CSV + CSV,
    ],
)
def test_tables_as_spreadsheets_export_them(text):
    assert read("a.csv", text) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "b\n a \n\"c d\"\n'e'\nb\n", ["b", "a", "c d", "e"]),
        ("a.txt", "t1  # the first\nt2\n", ["t1", "t2"]),
        ("a.txt", 'We are # 1\n"Yes," he said, "no"\n', ["We are # 1", '"Yes," he said, "no"']),
        ("a.txt", "Hello, world\nGoodbye, moon\n", ["Hello, world", "Goodbye, moon"]),
        ("a.txt", "[music] hello\n{laughs}\n", ["[music] hello", "{laughs}"]),
        ("a.txt", "- Who is it?\nMe: nobody\n- Go away\n", ["- Who is it?", "Me: nobody", "- Go away"]),
        ("a.txt", "1\n2\n", ["1", "2"]),
        ("-", "a b\0c\nd\0", ["a b", "c\nd"]),
        ("a.csv", "token\n007\n008\n", [{"token": "007"}, {"token": "008"}]),
        ("a.csv", "Our tokens:\ntoken\n007\n008\n", [{"token": "007"}, {"token": "008"}]),
        ("a.csv", "full name\nAnn Lee\nBo Li\n", [{"full name": "Ann Lee"}, {"full name": "Bo Li"}]),
        ("a.csv", "007\n008\n", ["007", "008"]),
        ("a.csv", "a3f9c2d1e4b5\nb0a1ffe97c21\n", ["a3f9c2d1e4b5", "b0a1ffe97c21"]),
        ("a.csv", "x1,y1\n5,6\n", [{"x1": "5", "y1": "6"}]),
        ("a.csv", "id;v\n1;1,5\n2;2,5\n", [{"id": "1", "v": "1,5"}, {"id": "2", "v": "2,5"}]),
        ("a.csv", 'id,text\n#1,"a\n\n# b"\n', [{"id": "#1", "text": "a\n\n# b"}]),
        (
            "a.tsv",
            'id\ttext\n1\t"Go," he said\n2\t"open\n',
            [{"id": "1", "text": '"Go," he said'}, {"id": "2", "text": '"open'}],
        ),
        ("a.json", '{"version": 2, "scenes": [3, 1.5, "x", [1]]}', [3, 1.5, "x", [1]]),
        ("a.json", '{"a": 1}\n{"a": 2}\n', [{"a": 1}, {"a": 2}]),
        ("a.jsonl", '{"a": [1, 2]}\n', [{"a": [1, 2]}]),
        ("a.jsonl", '[{"a": 1}, {"a": 2}]\n', [{"a": 1}, {"a": 2}]),
        ("a.yaml", "logs:\n  - 1\n  - 2\n", [1, 2]),
        ("a.yaml", "[12345, 0123a]", ["12345", "0123a"]),
        ("a.yaml", "[&a {x: 1}, &b {x: 2, y: 3}, {<<: [*a, *b]}]", [{"x": 1}, {"x": 2, "y": 3}, {"x": 1, "y": 3}]),
        (
            "a.yaml",
            "- {n: 2, x: 1.5, v: 1.10, ok: true, t: 12:30}",
            [{"n": 2, "x": 1.5, "v": "1.10", "ok": True, "t": "12:30"}],
        ),
    ],
)
def test_entries(name, text, expected):
    assert read(name, text) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "# nothing\n\n", "is empty"),
        ("a.csv", "id,city\n", "is empty"),
        ("a.csv", "000123,Boston\n000124,Austin\n", "line 1: expected the columns' names"),
        ("a.csv", "id,id\n1,2\n", "two columns are named 'id'"),
        ("a.csv", CSV + "000126,Reno, NV\n", "line 5: 3 cell"),
        ("a.csv", 'id,city\n1,a\n2,"b\n3,c\n', "line 3: a quote is never closed"),
        ("a.csv", "id,,city\n1,x,a\n2,y,b\n", "line 2: a value is in a column without a name"),
        ("a.csv", CSV + "Total,3\n", "line 5: .*totals"),
        ("a.csv", "id,speed\n,m/s\n001,1\n002,2\n", "line 2: .*units"),
        ("a.csv", CSV.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", CSV.replace("ich", "ich\0"), "line 2: a NUL"),
        ("a.txt", "abc".encode("utf-16")[:-1], "cut off"),
        ("a.txt", gzip.compress(b"abc" * 99)[:-9], "Cannot read"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0", "spreadsheet"),
        ("a.bin", bytes(range(64)), "binary file.*without the @"),
        ("a.json", '[\n"a",\n000123]', "line 3.*not valid JSON"),
        ("a.jsonl", "000123\n", "line 1.*not valid JSON"),
        ("-", '{"a": 1}\n{"a": ', "line 2.*not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.yaml", "[" * 2000 + "]" * 2000, "nest"),
        ("a.json", '{"train": [1], "val": [2]}', r"several lists \(train, val\)"),
        ("a.yaml", "a\nb\n", "one value, not a list"),
        ("a.yaml", "- a\n- [b\n", "not valid YAML"),
        ("a.yaml", "&a [*a]", "aliases"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode().replace("\0", ""),
)
def test_what_is_ambiguous_or_broken_names_the_cause(name, content, message):
    with pytest.raises(fc.UsageError, match=message) as caught:
        read(name, content)
    assert str(caught.value).count("Standard input" if name == "-" else name)


def test_a_list_that_is_missing_or_a_folder():
    os.mkdir("lists")
    for word, message in [("@gone.txt", "gone.txt does not exist"), ("@lists", "lists is a folder")]:
        with pytest.raises(fc.UsageError, match=message):
            find_inputs(fc.Job(), word, None, None, out="cache", typed=False)


CELLS = st.text(st.sampled_from("ab 01,;|\t\n\"'#é名"), max_size=6).map(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t|"), st.booleans())
def test_whatever_the_csv_module_writes_comes_back(cells, delimiter, quote_all):
    rows = [{"id": f"{number:06}", "a": a, "b": b} for number, (a, b) in enumerate(cells)]
    text = io.StringIO()
    writer = csv.DictWriter(
        text, rows[0], delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    )
    writer.writeheader()
    writer.writerows(rows)
    assert read("a.csv", text.getvalue()) == rows


@settings(max_examples=300)
@given(st.sampled_from(CLEAN), st.integers(0, 60), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_list_is_read_or_refused_but_never_crashes(clean, start, length, noise):
    data = clean[1].encode()
    try:
        assert read(clean[0], data[:start] + noise + data[start + length :])
    except fc.UsageError as error:
        assert str(error).endswith(".")


WELL_FORMED = [
    [["speaker name", "age"], ["alice", "unknown"], ["bob", "31"], ["carol", "45"], ["dave", "27"]],
    [["Image Name", "Class Name"], ["cover", "animal"], ["img_001", "x"], ["img_002", "y"], ["img_003", "z"]],
    [["speaker id"], ["alice"], ["007"], ["008"]],
    [["text", "label"], ["nice day", "1"], ["# 1 fan here", "1"], ["## Heading", "0"], ["# a\nb", "0"]],
    [["text"], ["nice day"], ["#sunny at last"], ["# 2"], ["text"], ["last"]],
    [["#", "name"], ["1", "ann"], ["2", "bo"]],
    [["sentence"], ["stop; look"], ["go; run"], ["sit; stay"]],
    [["sentence"], ["stop"], ["a|b"], ["c|d"], ["e"]],
    [["id", "text"], ["1", "one\r\ntwo"], ["2", "three\rfour\n"], ["3", "five\nsix, seven"]],
    [["id", "text"], ["1", "word, " * 50_000 + "end"], ["2", "b"]],
    [["who", "text"], ["ann", "a\nb, c"], ["bo", "d\ne"], ["cy", "f\ng"]],
]


@pytest.mark.parametrize("table", WELL_FORMED, ids=lambda table: table[1][0][:12])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_a_well_formed_table_is_read_as_written(table, name, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(table)
    assert read(name, text.getvalue()) == [dict(zip(table[0], row)) for row in table[1:]]


def test_spaces_inside_quotes_are_kept():
    texts = ["    return x, y\n", " the", " "]
    table = '"n", " text"\n' + "".join(f'{n}, "{text}" \n' for n, text in enumerate(texts))
    assert read("a.csv", table) == [{"n": str(n), "text": text} for n, text in enumerate(texts)]


def test_a_quote_that_is_out_of_place_is_kept():
    assert read("a.csv", 'id,text\n1,"Go" he said\n') == [{"id": "1", "text": '"Go" he said'}]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", 'clip\ttext\nc1\t"Where to\nc2\tNice day\nc3\tShe asked."\n', "lines 2 to 4 .* one row .* each line"),
        ("a.csv", 'who,text\nann,"a, b"\nbo,"Where\n\ncy,to"\n', "lines 3 to 5 .* one row .* each line"),
        ("a.csv", 'text\n"Where to\nNice day"\n', "lines 2 to 3 .* one row .* each line"),
        ("a.csv", 'id,text\n1,"Where\n2,He said "no" twice\n', "line 2: a quote is never closed"),
        ("a.csv", 'id;text\n1;"Where\n2;to\n', "line 2: a quote is never closed"),
        ("-", 'id,text\n1,"Where\n2,to\n', "line 2: a quote is never closed"),
        ("a.txt", "cat\tchat\ndog\tchien\n", "as a table .* or as plain lines"),
        ("a.csv", "tags\nred;big\nblue;small\n", "`tags` is the header, or it is a title .* `red;big`"),
        ("a.csv", "text\nhello, world\nbye, now\n", "`text` is the header, or it is a title"),
        ("a.csv", "full name\n\nann\nbo\n", "`full name` is the header, or it is a title"),
        ("a.csv", "name,age\nann,unknown,x\nbo,31,y\n", "`name,age` is the header, or it is a title"),
        ("a.csv", "# name,city\nann,Boston\nbo,Reno\n", "`# name,city` is the header, or it is a comment"),
        ("a.json", '{"files": ["a"], "files": ["b"]}', "'files' twice"),
        ("a.yaml", "- id: 1\n  id: 2\n", "'id' twice in one mapping, as 1 and as 2"),
    ],
)
def test_two_plausible_readings_are_both_named(name, text, message):
    with pytest.raises(fc.UsageError, match=message):
        read(name, text)


def test_quoted_names_say_that_a_table_quotes():
    assert read("a.csv", '"who","text"\nann,"a\nbo,b"\n') == [{"who": "ann", "text": "a\nbo,b"}]


@pytest.mark.parametrize(
    ("name", "text", "entries", "said"),
    [
        ("a.txt", "a\n#b\n# c\n", 1, "2 comment lines, such as '#b' (a.txt, line 2)"),
        ("a.txt", "a # one\nb\n", 2, "1 comment after an entry: 'a # one' in a.txt"),
        ("a.txt", "a\nb\nb\nb\n", 2, "2 repeats of an earlier input, such as b"),
        ("a.csv", "# by Ann\n" + CSV + "# end\n", 3, "2 comment lines, such as '# by Ann' (a.csv, line 1)"),
        ("a.csv", "Scenes\n" + CSV, 3, "1 title line above a table's header: 'Scenes' (a.csv, line 1)"),
        ("a.csv", CSV + "id,city\n", 3, "1 repeated header: 'id,city' (a.csv, line 5)"),
        ("a.csv", CSV + ",\n", 3, "1 empty row: ',' (a.csv, line 5)"),
        (
            "a.csv",
            ",n\nann,1\nbo,2\n",
            2,
            "2 cells of a first column that has no name (name it to keep it), such as 'ann' (a.csv, line 2)",
        ),
        ("a.csv", "n,text\n1, the\n2,  a \n", 2, "4 spaces round cells without quotes, such as ' the' (a.csv, line 2)"),
        ("a.jsonl", '{"a": 1}\n// {"a": 2}\n{"a": 3}', 2, """1 comment line: '// {"a": 2}' (a.jsonl, line 2)"""),
        ("a.json", '{"more": 7, "ids": [1]}', 1, "1 value beside the list 'ids': 'more' in a.json"),
        ("a.yaml", "- |\n  # text\n# - b\n- c\n", 2, "1 comment line: '# - b' (a.yaml, line 3)"),
        ("a.yaml", "- a\n- null\n", 1, "1 null in a YAML list: entry 2 of a.yaml"),
    ],
)
def test_what_is_left_out_is_counted_with_an_example(capsys, name, text, entries, said):
    assert len(read(name, text)) == entries
    assert capsys.readouterr().err == f"Left out {said}\n"


def test_a_plain_table_needs_no_word_and_a_doubtful_header_gets_one(capsys):
    read("a.csv", CSV)
    assert capsys.readouterr().err == ""
    read("a.csv", "Our tokens\ntoken\n007\n008\n# the end\n")
    said = capsys.readouterr().err
    assert "line 1, `Our tokens`, is taken as the header" in said and "are inputs: line 5." in said


def test_rows_too_long_for_a_key_are_built(tmp_path):
    rows = [{"text": "word " * 4000 + end} for end in "ab"]
    fc.build(lambda row: row, tmp_path / "cache", inputs=rows, workers=1)
    assert list(fc.open(tmp_path / "cache")) == rows
