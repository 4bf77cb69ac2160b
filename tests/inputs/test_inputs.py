import glob
import os
import shutil
import subprocess
import threading
import time
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import featcache as fc
from featcache.inputs.download import fetched
from featcache.inputs.find import find_inputs
from tests.storage import servers

NAMES = ["a-1.bin", "a.bin", "a/deep/z.bin", "a/x.bin", "b/y.txt", "take [2]/zoë 名前.bin"]
LITTER = [".DS_Store", "._a.bin", "a/._x.bin", ".git/config", "b/Thumbs.db", "__MACOSX/a.bin"]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES + LITTER:
        write(f"data/{name}", name)
    return tmp_path / "data"


def write(path, text="x"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode() if isinstance(text, str) else text)


def find(given, root=None, job=None, out="cache", typed=False, options=None):
    return find_inputs(job or fc.Job(), given, root, options, out=out, typed=typed)


def expanding(expand, **others):
    return type("Logs", (fc.Job,), {"expand": staticmethod(expand), **others})()


def test_every_way_to_name_the_same_files(data, monkeypatch):
    monkeypatch.setenv("HOME", str(data.parent))
    paths = [f"data/{name}" for name in NAMES]
    write("lists/from-here.txt", "\n".join(paths + paths + ["data/.DS_Store", "data/._gone.bin"]))
    write("lists/from-list.txt", "\n".join(f"../{path}  # a note" for path in paths))
    write("lists/windows.txt", "\r\n".join(paths).replace("/", "\\").encode("utf-16"))
    write("lists/macos.txt", unicodedata.normalize("NFD", "\n".join(paths)))
    write("lists/headless.csv", "\n".join(paths))
    words = [
        "data",
        "./data/",
        str(data),
        "~/data",
        f"file://{data}",
        "data/**",
        "data/**/*",
        "data/*",
        "data/a/../**/*.*",
        " data ",
        "data\\*",
        "data/{a*,b,take*,*.png}",
    ]
    forms = [*words, *(f"@lists/{name}" for name in os.listdir("lists")), ["@lists/macos.txt"], data, paths]
    forms += [map(Path, paths), np.array(paths), set(paths), ["data/a*", "data/b", "data/take [2]/*.bin", "data"]]
    for form in forms:
        inputs = find(form)
        assert inputs.names == NAMES, form
        assert inputs.values == [f"{data}/{name}" for name in NAMES]
        assert inputs.sizes.tolist() == [len(name.encode()) for name in NAMES]
        assert not inputs.remote.any()
    assert find(paths, typed=True).names == NAMES


@pytest.mark.parametrize(
    "pattern", ["*.bin", "?.bin", "[ab]/*.*", "*/*.bin", "**/*.bin", "a/**/*.bin", "**/deep/*", "*/x.bin"]
)
def test_globs_match_as_pythons_do(pattern):
    expected = sorted(set(glob.glob(f"data/{pattern}", recursive=True)) - {f"data/{name}" for name in LITTER})
    assert find(f"data/{pattern}", root=".").names == expected


@pytest.mark.parametrize("pattern", ["{a,b}/*.*", "*/*.{bin,txt}", "n{08..10}.db", "{n,m}{9..10}.db"])
def test_braces_expand_as_in_bash(pattern):
    for name in ("n08", "n09", "n9", "n10", "n11", "m9", "m10"):
        write(f"data/{name}.db")
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' data/{pattern}"], env={"LC_ALL": "C"}, text=True)
    assert find(f"data/{pattern}", root=".").names == [w for w in words.splitlines() if w[5:] not in LITTER]


def test_a_glob_has_one_order_whatever_the_shells_locale():
    english = ["words/a.bin", "words/B.bin", "words/c.bin"]
    for path in english:
        write(path)
    assert find(english, typed=True).names == find("words/*").names == ["B.bin", "a.bin", "c.bin"]
    assert find(english[::-1], typed=True).names == ["c.bin", "B.bin", "a.bin"]


def test_names_are_relative_to_the_common_parent_or_the_root(data):
    assert find("data/a/x.bin").names == ["x.bin"]
    assert find("data/*/x.bin").names == ["a/x.bin"]
    assert find("data/*/").names == NAMES[2:]
    assert find(["data/b", "data/a"], typed=True).names == ["b/y.txt", "a/deep/z.bin", "a/x.bin"]
    assert find("data/b", root=data.parent).names == ["data/b/y.txt"]
    assert find("b/*", root="data").names == find(["b/y.txt"], root="data").names == ["b/y.txt"]
    os.symlink("data", "mount")
    assert find("mount/b", root="data").names == find("data/b", root="mount").names == ["b/y.txt"]
    with pytest.raises(fc.UsageError, match=r"y\.txt is not below --root .*data/a"):
        find("data/b", root="data/a")


def test_a_list_whose_paths_exist_in_two_places_needs_a_root():
    write("a.bin")
    write("data/list.txt", "a.bin")
    with pytest.raises(fc.UsageError, match=r"a\.bin, which is both in .* --root"):
        find("@data/list.txt")
    assert find("@data/list.txt", root=".").values == [os.path.abspath("a.bin")]


@pytest.mark.parametrize(
    ("given", "typed", "message"),
    [
        (None, False, "No inputs were given"),
        ("data/*.png", False, r"No inputs matched data/\*\.png"),
        (["data", "dtaa"], True, "No inputs matched dtaa"),
        ("data/{a,c}", False, "No inputs matched data/c"),
        ("data/*.{png,jpg}", False, r"No inputs matched data/\*\.png"),
        ("data/a,data/b", False, "as separate words"),
        ("$DATA/a", False, "Variables are not expanded"),
        (["@", "list.txt"], True, "@FILE, with no space"),
        ([""], True, "No inputs matched ''"),
        ("data/.DS_Store", False, "No inputs matched"),
        ([], False, "is empty"),
        (["data/a.bin", "typo"], False, "1 of its 2: typo"),
        (["gone/1.npy", "gone/2.npy"], False, "2 of its 2: gone/1.npy"),
        (["/mnt/gone/log1", "/mnt/gone/log2"], False, "2 of its 2"),
        (["data/log1", "data/log2"], False, "2 of its 2"),
        ([Path("log1")], False, "1 of its 1: log1"),
        ([Path("data"), 3], False, "mixes paths"),
        ([1, "1"], False, "both be named 1: 1 and '1'"),
        ([object()], False, "cannot be named"),
        ({"a": 1}, False, "of type dict"),
        (5, False, r"range\(5\)"),
    ],
)
def test_refusals(given, typed, message):
    with pytest.raises(fc.UsageError, match=message):
        find(given, typed=typed)


@pytest.mark.parametrize(
    "items",
    [
        ["b", "a", "2021.05.12.22.00.38_veh-35_01008_01518"],
        ["*", "?", "/", ".", "..", ""],
        ["what?", "and/or", "2*3", "**bold**", "x" * 5000, "nul\0"],
        ["train/0", "train/1"],
        ["See notes.txt", "It is late.", "Why?"],
        ["std::vector", "scene://12"],
        ["http://127.0.0.1:9/page?id=1", "@ann"],
    ],
)
def test_text_stays_text(items):
    inputs = find(items)
    assert inputs.names == inputs.values == items
    assert not (inputs.sizes.any() or inputs.remote.any())


def test_a_word_that_happens_to_name_a_folder_stays_a_word_with_a_warning(caplog):
    assert find(["big", "data", "sets"]).values == ["big", "data", "sets"]
    assert "even those that do (data)" in caplog.text


def test_items_are_their_own_names():
    items = [3, 2.5, None, True, (1, "é"), {"b": np.int64(1), "a": Path("p")}, "x", 3]
    inputs = find(iter(items))
    assert inputs.names == ["3", "2.5", "null", "true", '[1,"é"]', '{"a":"p","b":1}', "x"]
    assert inputs.values == items[:-1]
    for numbers in (range(8, 12), np.arange(8, 12), {11, 10, 9, 8}, pa.array(range(8, 12))):
        assert [(type(value), value) for value in find(numbers).values] == [(int, n) for n in range(8, 12)]
    assert find(pa.table({"id": ["007"]})).values == [{"id": "007"}]


def test_the_cache_is_never_an_input():
    write("data/cache/shards/1.bin")
    os.symlink("data", "mount")
    for out in ("data/cache", "mount/cache/"):
        for given in ("data", "mount", "data/*", "data/**/*.*"):
            assert find(given, out=out).names == NAMES
        assert find(sorted(glob.glob("data/*"), key=lambda p: p.replace("_", "")), out=out, typed=True).names == NAMES
    with pytest.raises(fc.UsageError, match="files in the cache"):
        find("data/cache", out="data/cache")


def test_links_odd_names_and_special_files(data):
    os.symlink(data / "b", "data/a/loop")
    os.symlink(data / "a", "data/b/back")
    os.symlink("nowhere", "data/b/dangling")
    os.symlink("self", "data/b/self")
    os.mkfifo("data/b/pipe")
    latin = os.fsdecode(b"caf\xe9.bin")
    for name in (latin, "[y].txt", "*"):
        write(f"data/b/{name}")
    inputs = find("data/b")
    assert inputs.names == [
        "*",
        "[y].txt",
        "back/deep/z.bin",
        "back/x.bin",
        r"caf\xe9.bin",
        "dangling",
        "self",
        "y.txt",
    ]
    assert inputs.values[4] == f"{data}/b/{latin}"
    assert find("data/b/[y].txt").names == ["[y].txt"]
    assert find("data/a/loop/../a.bin").values == [f"{data}/a.bin"]
    write("list.txt", b"data/b/caf\xe9.bin")
    assert find("@list.txt").values == [inputs.values[4]]


def test_an_empty_folder_beside_others_is_pointed_out(caplog):
    os.mkdir("unmounted")
    assert len(find(["data", "unmounted"], typed=True).names) == len(NAMES)
    assert "No inputs are in unmounted" in caplog.text


def test_change_tokens_follow_the_time_of_each_file():
    before = find("data").change_tokens
    os.utime("data/a.bin", ns=(0, os.stat("data/a.bin").st_mtime_ns + 1000))
    assert (find("data").change_tokens >> 32 != before >> 32).tolist() == [name == "a.bin" for name in NAMES]


def test_a_folder_as_one_input_is_stamped_by_its_direct_children():
    job = expanding(lambda path: [path])
    before = find("data/a", job=job)
    assert (before.names, before.sizes.tolist()) == (["a"], [len("a/x.bin")])
    write("data/a/.DS_Store")
    write("data/a/deep/z.bin", "rewritten in place")
    assert find("data/a", job=job).change_tokens == before.change_tokens
    write("data/a/new.bin")
    assert find("data/a", job=job).change_tokens != before.change_tokens


def test_parts_keep_their_stamps_when_more_are_added(data):
    write("data/a.bin", "x" * 16000)
    few, many = (find("data/a.bin", job=expanding(lambda p, n=n: [(p, [i, "x"]) for i in range(n)])) for n in (2, 99))
    assert few.names == ['a.bin#[0,"x"]', 'a.bin#[1,"x"]']
    assert few.values[1] == (f"{data}/a.bin", [1, "x"])
    assert 0 < few.sizes[0] < 16000
    assert {*few.sizes, *many.sizes} == {few.sizes[0]}
    assert {*few.change_tokens, *many.change_tokens} == {*find("data/a.bin").change_tokens}


def test_what_expand_gives_is_checked():
    assert find("data", job=expanding(lambda path: None)).names == NAMES
    for result, message in [([], "no files that Logs reads"), ([3], "gave 3"), (["gone"], "does not exist")]:
        with pytest.raises(fc.UsageError, match=message):
            find("data", job=expanding(lambda path, result=result: result))


def test_a_job_that_reads_only_files_gets_no_rows_or_tokens():
    def samples(self, path: str): ...

    job = expanding(lambda path: [path] if path.endswith(".bin") else [], samples=samples)
    write("one.csv", "path\ndata/a.bin\ndata/a/x.bin\n")
    write("two.csv", "path,label\ndata/a.bin,cat\ndata/a/x.bin,dog\n")
    assert find("@one.csv", job=job).names == ["a.bin", "a/x.bin"]
    assert find("@one.csv").values[0] == find("@one.csv", job=expanding(list)).values[0] == {"path": "data/a.bin"}
    refusals = [("@two.csv", "columns path, label, but Logs reads"), ("one.csv", "write @one.csv"), ([7], "1 of its 1")]
    for given, message in refusals:
        with pytest.raises(fc.UsageError, match=message):
            find(given, job=job)


def test_a_slow_file_system_is_asked_side_by_side(monkeypatch):
    names = [f"{n:03}.bin" for n in range(60)]
    for size, name in enumerate(names):
        write(f"mount/{name}", "x" * size)
    stat, threads = os.stat, set()

    def slow(path, **options):
        threads.add(threading.get_ident())
        time.sleep(0.001)
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", slow)
    for given in ("mount", "mount/*.bin", [f"mount/{name}" for name in names]):
        threads.clear()
        inputs = find(given)
        assert (inputs.names, inputs.sizes.tolist()) == (names, list(range(60)))
        assert len(threads) > 1


def test_the_command_line_and_python_make_one_cache_of_every_form(cli):
    write("job.py", "def text(path):\n    return {'text': open(path, encoding='utf-8').read()}")
    paths = [f"data/{name}" for name in NAMES]
    write("list.yaml", "files:\n" + "".join(f'  - "{path}"\n' for path in paths))
    piped = ("# my files\r\n\r\n" + " \r\n".join(paths * 2)).encode("utf-16")
    build = ["build", "job.py:text", "--workers", 1, "--out", "cache", "--inputs"]
    cli(*build, "-", input=piped)
    assert [(key, fc.open("cache")[key]["text"]) for key in NAMES] == list(zip(NAMES, NAMES))
    manifest = Path("cache/manifest.parquet").read_bytes()
    for words in (paths, ["data/**"], ["@list.yaml", "data/b"]):
        assert "; 0 computed" in cli(*build, *words).stdout
    assert "; 0 computed" in cli(*build, "@list.yaml", env={"LC_ALL": "C", "PYTHONUTF8": 0}).stdout
    assert fc.build("job.py:text", "cache", inputs=map(Path, paths), workers=1).computed == 0
    assert Path("cache/manifest.parquet").read_bytes() == manifest
    assert cli("build", "job.py:text", "--inputs", "dtaa", "--out", "new", status=2).stderr.count("No inputs matched")
    assert not os.path.exists("new")


def test_rows_reach_the_job_as_dicts_of_text():
    write("rows.csv", 'Our scenes;\r\nid;city\r\n000123; Zürich\r\n000124;"A; B"\r\n'.encode("utf-8-sig"))
    fc.build(lambda row: fc.Sample(row["id"], row), "cache", inputs="@rows.csv", workers=1)
    assert list(fc.open("cache")) == [{"id": "000123", "city": "Zürich"}, {"id": "000124", "city": "A; B"}]


def test_companions_change_the_mark_but_not_the_files_own_half():
    job = expanding(lambda path: None, companions=lambda self, path: [path + ".label"])
    marks = [find("data/a.bin", job=job).change_tokens[0]]
    for text in ("car", "truck"):
        write("data/a.bin.label", text)
        marks.append(find("data/a.bin", job=job).change_tokens[0])
    assert len(set(marks)) == 3
    assert len({mark >> 32 for mark in marks}) == 1


@pytest.fixture(scope="module")
def s3(s3_endpoint):
    client = servers.s3_client(s3_endpoint)
    for name in NAMES + LITTER + ["cache/cache.json"]:
        client.put_object(Bucket="bucket", Key=f"data/{name}", Body=name.encode())
    return client, {"endpoint_url": s3_endpoint, "key": servers.KEY, "secret": servers.SECRET}


def test_remote_inputs_are_named_like_local_ones_and_marked_by_content(s3):
    client, options = s3
    top = "s3://bucket/data"
    client.put_object(Bucket="bucket", Key="list.txt", Body="\n".join(f"data/{name}" for name in NAMES).encode())
    shutil.rmtree("data")
    forms = [top, f"{top}/", f"{top}/**/*.*", f"{top}/*", [f"{top}/{name}" for name in NAMES], "@s3://bucket/list.txt"]
    found = [find(form, out=f"{top}/cache", options=options) for form in forms]
    for inputs in found:
        assert inputs.names == NAMES
        assert inputs.values == [f"{top}/{name}" for name in NAMES]
        assert inputs.sizes.tolist() == [len(name.encode()) for name in NAMES]
        assert inputs.remote.all() and (inputs.change_tokens == found[0].change_tokens).all()
    client.put_object(Bucket="bucket", Key="data/a.bin", Body=b"A.BIN")
    changed = find(top, out=f"{top}/cache", options=options).change_tokens != found[0].change_tokens
    assert changed.tolist() == [name == "a.bin" for name in NAMES]
    assert find(f"{top}/*/x.bin", root="s3://bucket", options=options).names == ["data/a/x.bin"]
    with pytest.raises(fc.UsageError, match="No inputs matched s3://bucket/dtaa"):
        find("s3://bucket/dtaa", options=options)


def test_a_fetched_copy_has_its_name_and_is_removed(s3):
    _, options = s3
    with fetched(("s3://bucket/data/b/y.txt", 7), "scratch", options) as (path, part):
        assert (Path(path).name, Path(path).read_text(), part) == ("y.txt", "b/y.txt", 7)
    with pytest.raises(OSError, match="the job's own"), fetched("s3://bucket/data/a", "scratch", options) as path:
        assert Path(path, "deep/z.bin").read_text() == "a/deep/z.bin"
        raise OSError("the job's own")
    with pytest.raises(fc.StorageError, match=r"gone\.db is gone"), fetched("s3://bucket/gone.db", "scratch", options):
        pass
    assert os.listdir("scratch") == []


@pytest.mark.parametrize("ranges", [True, False])
def test_a_large_file_is_fetched_in_bounded_memory_and_named_without_its_signature(ranges):
    pytest.importorskip("aiohttp")
    from tests.storage.servers import web_server

    content = np.random.default_rng(0).bytes(1 << 20) * (100 if ranges else 20) + b"end"
    write("data/log.db", content)
    with web_server("data", ranges) as address:
        inputs = find([f"{address}/log.db?signature=hush"])
        assert (inputs.names, inputs.sizes.tolist(), inputs.remote.tolist()) == (["log.db"], [len(content)], [True])
        tracemalloc.start()
        try:
            with fetched(inputs.values[0], "scratch", None) as path:
                assert tracemalloc.get_traced_memory()[1] < 80 << 20
                assert Path(path).name == "log.db" and Path(path).read_bytes() == content
        finally:
            tracemalloc.stop()
