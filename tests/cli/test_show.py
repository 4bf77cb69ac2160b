import pytest

import featcache as fc
from tests.draw.samples import ODD_KEY, samples


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("show")
    fc.build(samples, folder, inputs=["all"], workers=1)
    return folder


def test_a_sample_is_a_tree(cli, cache):
    assert cli("show", cache).stdout.splitlines() == [
        "key    tree",
        "input  all",
        r"tags   note='bell\x07', speed=1.5",
        "├─ ramp           int16 (10, 10)  0 to 99, mean 49.5",
        "├─ holes          float32 (11,)  0 to 8, mean 4, 1 NaN, 1 inf",
        "└─ nested",
        "   ├─ ids         list of 50  0, 1, 2, 3, 4, 5, 6, 7, …",
        "   ├─ 7           None",
        "   └─ parts       list of 2",
        "      ├─ [0]      float64 (2,)  0, 0",
        "      └─ [1]",
        r"         └─ text  str  'a\nb'",
    ]


def test_by_key_or_index(cli, cache):
    text = cli("show", cache, ODD_KEY).stdout
    assert text.startswith("key    $\\odd$ \\x1b[31m语\n")
    assert cli("show", cache, "--index", -4).stdout == text
    assert "x'… (1,000 characters)" in cli("show", cache, "--index", 2).stdout


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["3"], 1, "Keys look like tree. For a place in the cache, write --index 3."),
        (["--index", 5], 2, "numbered from 0 to 4"),
        (["tree", "--index", 0], 2, "not both"),
        (["words", "--png", "a.png"], 1, "no array to draw"),
        (["speech", "--png", "absent/a.png"], 1, "Cannot write absent/a.png"),
    ],
)
def test_mistakes(cli, cache, tmp_path, args, status, message):
    if "--png" in args:
        pytest.importorskip("matplotlib")
    assert message in cli("show", cache, *args, status=status, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_a_key_that_failed_is_shown_with_its_cause(cli, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"id": "doc{n}", "n": {n}}}\n' for n in range(300)))
    rows = fc.rows(tmp_path / "rows.jsonl", key="id")
    fc.build(lambda row: {"x": 1 / (row["n"] - 251)}, tmp_path / "cache", inputs=rows, workers=0, max_failures=1)
    assert "because it failed: ZeroDivisionError" in cli("show", tmp_path / "cache", "doc251", status=1).stderr
    assert cli("info", tmp_path / "cache", "--failures").stdout.startswith("doc251 (a row of rows.jsonl): Zero")


def test_a_missing_key_may_have_been_skipped(cli, tmp_path):
    fc.build(lambda n: {"x": n} if n else fc.Skip("zero"), tmp_path / "cache", inputs=fc.rows(range(5)), workers=0)
    assert "The job skipped 1 sample" in cli("show", tmp_path / "cache", "0", status=1).stderr
