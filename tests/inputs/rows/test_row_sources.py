"""The rows of tables, datasets and caches, and what each kind of job makes of a row."""

import datetime
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import featcache as fc


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(job, source, out="cache", key=None, **options):
    return fc.build(job, out, inputs=fc.rows(source, key=key), **{"workers": 0, **options})


def keys(path="cache"):
    return fc.open(path).tags["key"].to_pylist()


def numbered(count):
    return [{"n": number} for number in range(count)]


def frame(rows):
    return pytest.importorskip("pandas").DataFrame(rows)


@pytest.mark.parametrize("table", [list, pa.Table.from_pylist, frame])
def test_equal_rows_and_timestamps_of_a_table(table):
    rows = [{"text": "ab"[n % 2], "at": datetime.datetime(2020, 1, 1 + n % 2), "score": 0.5} for n in range(600)]

    def job(row):
        return {"text": row["text"], "day": row["at"].day, "type": type(row["score"]).__name__}

    assert build(job, table(rows[:501]), workers=2).computed == 501
    assert build(job, table(rows)).computed == 99
    assert keys() == list(map(str, range(600)))
    assert list(fc.open("cache")) == [{"text": "ab"[n % 2], "day": 1 + n % 2, "type": "float"} for n in range(600)]
    rows[400] = {**rows[400], "at": datetime.datetime(2020, 1, 9)}
    assert build(job, table(rows)).computed <= 4
    assert fc.open("cache")[400]["day"] == 9


def test_a_named_index_is_a_column():
    build(lambda row: row, frame([{"id": 7, "n": 1}]).set_index("id"), key="id")
    assert (keys(), fc.open("cache")[0]) == (["7"], {"id": 7, "n": 1})


def test_a_value_that_looks_like_a_secret_is_stamped_too():
    build(lambda row: row["inner"], [{"inner": {"api_key": "one"}}])
    build(lambda row: row["inner"], [{"inner": {"api_key": "two"}}])
    assert fc.open("cache")[0] == {"api_key": "two"}


class Squares:
    def __init__(self, length, power=2):
        self.length = length
        self.power = power

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"name": f"n{index}", "value": index**self.power}


def test_a_dataset_is_followed_as_a_part_of_the_job():
    assert build(lambda row: row, Squares(20), key="name", workers=2).computed == 20
    assert build(lambda row: row, Squares(30), key="name").computed == 10
    assert fc.open("cache")["n29"]["value"] == 841
    with pytest.raises(fc.BuildError, match=r"dataset\.power: 2 → 3"):
        build(lambda row: row, Squares(30, 3), key="name")


def test_a_job_may_name_its_own_rows_and_the_command_line_a_dataset(project):
    project.write("""
        class Words:
            def __len__(self): return 3
            def __getitem__(self, index): return "abc"[index]

        class job(fc.Job):
            def inputs(self): return fc.rows(Words())
            def compute(self, word): return {"word": word}

        def shout(word): return {"word": word.upper()}
    """)
    project.build()
    assert project.contents() == [(str(n), {"word": word}) for n, word in enumerate("abc")]
    project.run("build", "job.py:shout", "--rows", "job.py:Words", "--out", "loud")
    assert [sample["word"] for sample in fc.open(project.folder / "loud")] == list("ABC")


@pytest.mark.parametrize(
    ("source", "said"),
    [(iter([1]), "got an iterator"), ({"a": [1]}, "pyarrow.table"), ({1, 2}, "read by number"), (3, "read by number")],
)
def test_what_has_no_rows(source, said):
    with pytest.raises(fc.UsageError, match=said):
        fc.rows(source)


def test_a_function_may_name_skip_or_fail_a_row():
    def job(row):
        if row["n"] == 301:
            raise fc.Skip("odd one")
        return fc.Sample(f"k{row['n']}", {"inverse": 1 / (row["n"] - 300)}, {"even": row["n"] % 2 == 0})

    report = build(job, numbered(400), max_failures=1)
    assert (report.skipped, report.failures) == (1, 1)
    assert keys() == [f"k{n}" for n in range(400) if n not in (300, 301)]
    assert len(fc.open("cache").filter(even=True)) == 199


def test_a_row_that_kills_its_worker_fails_alone():
    def job(row):
        if row["n"] == 1001:
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    assert build(job, numbered(1100), workers=1, max_failures=1).failures == 1
    assert keys() == [str(n) for n in range(1100) if n != 1001]


def test_a_change_that_shows_only_in_tags_is_refused():
    def job_for(offset):
        return lambda row: fc.Sample(data=row, tags={"label": row["n"] + offset})

    build(job_for(0), numbered(10))
    with pytest.raises(fc.BuildError, match="its tags"):
        build(job_for(1), numbered(10))


def yields_many(row):
    for part in range(row["n"] % 3):
        yield {"n": row["n"], "part": part, "draw": fc.rng().random()}
    if row["n"] == 4:
        raise ValueError("no more")


def returns_many(row):
    return [{"n": row["n"], "part": part} for part in range(row["n"] % 3)]


@dataclass
class ListsMany(fc.Job):
    def samples(self, row):
        yield from yields_many(row)

    def compute(self, data):
        return data


@pytest.mark.parametrize("job", [yields_many, returns_many, ListsMany()])
def test_a_row_may_give_many_samples(job):
    report = build(job, numbered(9), workers=1, max_failures=1)
    assert keys() == [f"{n}/{part}" for n in range(9) for part in range(n % 3)]
    assert report.failures == (job is not returns_many)
    retried = job is yields_many  # its failed row is all one call
    assert build(job, numbered(12), max_failures=1).computed == 3 + retried


def test_random_numbers_follow_from_the_key_and_not_from_the_block():
    def job(row):
        if row["n"] > 16_500:
            yield {"own": fc.rng().random(), "global": np.random.random()}

    rows = numbered(16_510)
    build(job, rows, "in-blocks", key="n", seed=3)
    fc.build(lambda n: (yield from job({"n": n})), "alone", inputs=range(16_501, 16_510), seed=3, workers=0)
    assert len(set(fc.open("in-blocks").tags["input"].to_pylist())) < 9
    assert list(fc.open("in-blocks")) == list(fc.open("alone"))


@pytest.mark.parametrize("inputs", [range(20), fc.rows(range(20))])
@pytest.mark.parametrize(
    "job",
    [
        lambda batch: [{"inverse": 6 / n, "size": len(batch)} for n in batch],
        lambda batch: {"inverse": np.array([6 / n for n in batch]), "size": [len(batch)] * len(batch)},
    ],
)
def test_batch_size_gives_a_function_lists(job, inputs):
    assert fc.build(job, "cache", inputs=inputs, batch_size=4, workers=0, max_failures=1).failures == 1
    ds = fc.open("cache")
    assert [(ds.key(at), ds[at]["inverse"]) for at in range(19)] == [(str(n), 6 / n) for n in range(1, 20)]
    assert 1 < max(sample["size"] for sample in ds) <= 4


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "job",
    [
        lambda batch: {"ids": [1, 2, 3] * len(batch)},
        lambda batch: {"packed": [batch]},  # right for a batch of one
        lambda batch: [{"n": n} for n in batch if n != 150],
    ],
    ids=["splits", "packs", "filters"],
)
def test_a_batch_of_the_wrong_length_stops_the_build(job, workers):
    with pytest.raises(fc.BuildError, match=r"Stopped: .* \d+ results? for a batch of \d+ inputs?\. .*fc.Skip"):
        fc.build(job, "cache", inputs=range(200), batch_size=8, workers=workers, max_failures="100%")
    assert not Path("cache/manifest.parquet").exists()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("carries", [True, False])
def test_a_buffer_that_is_carried_from_row_to_row_is_warned_of(capfd, carries, workers):
    buffer, seen = [], []

    def pack(row):
        seen.append(row)
        buffer.extend(range(row % 7 + 3))
        while len(buffer) >= 5:
            yield {"ids": buffer[:5]}
            del buffer[:5]
        if not carries:
            buffer.clear()

    fc.build(pack, "cache", inputs=fc.rows(range(2000)), workers=workers)
    assert capfd.readouterr().err.count("carry `buffer` over") == carries


def test_a_build_says_what_its_cache_lacks(capfd):
    def job(n, least=0):
        yield from [{"x": 1 / (n - 3)}] * (n >= least)

    def said(least):
        fc.build(job, "cache", inputs=range(5), settings={"least": least}, workers=0, max_failures=1, rebuild=True)
        return capfd.readouterr().err

    first = said(0)
    assert "left out whole: 1 of 5 inputs (3)" in first and "shrinks" not in first
    assert "(1 with failures to retry)" in said(0)
    assert "shrinks from 4 to 1 sample" in said(4)
    assert "the cache is empty" in said(9)


def test_compute_batch_may_drop_its_bad_items_with_a_warning(capfd):
    class Drops(fc.Job):
        batch_size = 8

        def samples(self, _):
            yield from range(40)

        def compute_batch(self, items):
            return [{"n": n} for n in items if n % 20 != 13]

    assert fc.build(Drops, "cache", inputs=[0], workers=0, max_failures=2).failures == 2
    assert [sample["n"] for sample in fc.open("cache")] == [n for n in range(40) if n not in (13, 33)]
    assert capfd.readouterr().err.count("If it packs or splits items") == 1


def first_stage(path):
    text = Path(path).read_text()
    for number, word in enumerate(text.split()):
        yield fc.Sample(f"{Path(path).name}:{number}", {"word": word}, {"long": len(word) > 1})


def second_stage(sample):
    return {"size": len(sample["word"])}


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*"))


def test_a_second_stage_computes_only_what_the_first_has_changed(cli):
    Path("texts").mkdir()

    def both(first="first", **texts):
        for name, text in texts.items():
            Path("texts", name).write_text(text)
        fc.build(first_stage, "first", inputs="texts", workers=0)
        return build(second_stage, fc.open(first), "second", workers=1).computed

    assert both(b="x x yy", d="z " * 300) == 303
    assert both(a="new", c="in between") == 3
    assert both(b="x xxx yy") == 3
    second = fc.open("second")
    assert second.tags.select(["key", "long"]) == fc.open("first").tags.select(["key", "long"])
    assert fc.join([fc.open("first"), second])["b:1"] == {"word": "xxx", "size": 3}

    fc.copy(fc.open("first"), "copied")
    assert both("copied") == 0
    shutil.rmtree(
        Path("first/shards", max(os.listdir("first/shards"), key=lambda name: size_of(f"first/shards/{name}")))
    )
    cli("verify", os.path.abspath("first"), "--repair")
    assert fc.build(first_stage, "first", inputs="texts", workers=0).computed == 300
    assert both() == 0


def test_a_view_gives_its_own_samples_through_its_transform():
    fc.build(lambda n: fc.Sample(f"k{n}", {"n": n}, {"odd": n % 2}), "first", inputs=range(10), workers=0)

    def view(factor):
        return fc.open("first", transform=lambda sample: sample["n"] * factor).filter(odd=1)[::-1]

    build(lambda n: {"m": n}, view(2), workers=1)
    assert (keys(), [s["m"] for s in fc.open("cache")]) == (["k9", "k7", "k5", "k3", "k1"], [18, 14, 10, 6, 2])
    with pytest.raises(fc.BuildError, match="factor: 2 → 3"):
        build(lambda n: {"m": n}, view(3))


def test_a_cache_as_plain_inputs_warns():
    fc.build(lambda n: {"n": n % 2}, "first", inputs=range(4), workers=0)
    with pytest.warns(UserWarning, match=r"fc\.rows\(dataset\)"):
        assert fc.build(lambda sample: sample, "second", inputs=fc.open("first"), workers=0).samples == 2


def test_row_numbers_join_only_where_they_count_the_same_rows():
    rows = numbered(300)
    build(lambda row: {"a": row["n"]}, rows[:271], "a")
    build(lambda row: {"a": row["n"]}, rows, "a")
    build(lambda row: {"b": row["n"]}, rows, "b")
    build(lambda row: {"c": row["n"]}, rows[::-1], "c")
    assert fc.join([fc.open("a"), fc.open("b")])[299] == {"a": 299, "b": 299}
    with pytest.raises(fc.UsageError, match="row numbers"):
        fc.join([fc.open("a"), fc.open("c")])


def test_keys_that_a_job_gives_its_rows_are_no_row_numbers():
    rows = numbered(5)
    build(lambda row: fc.Sample(f"id{row['n']}", {"a": row["n"]}), rows, "a")
    build(lambda row: fc.Sample(f"id{row['n']}", {"b": row["n"]}), rows[::-1], "b")
    assert fc.join([fc.open("a"), fc.open("b")])["id1"] == {"a": 1, "b": 1}


def test_a_batch_that_is_tried_again_has_its_rows_as_they_were():
    def job(rows):
        for row in rows:
            row["turns"].append("!")
            row["text"] = "query: " + row["text"]
        return rows

    rows = [{"text": None if n == 30 else "a", "turns": []} for n in range(40)]
    build(job, rows, batch_size=16, max_failures=1)
    assert list(fc.open("cache")) == [{"text": "query: a", "turns": ["!"]}] * 39


def test_a_batch_that_the_job_sorts_keeps_its_keys(capfd):
    def job(rows):
        rows.sort(key=lambda row: -row["n"])
        return rows

    build(job, numbered(40), batch_size=16)
    assert list(fc.open("cache")) == numbered(40)
    assert "changes the order" in capfd.readouterr().err


@pytest.mark.filterwarnings("error")
def test_a_join_warns_where_the_second_stage_lags_behind():
    def both():
        return fc.join([fc.open("first"), fc.open("second")])["k"]

    build(lambda row: {"a": row["n"]}, [{"id": "k", "n": 1}], "first", key="id")
    build(lambda sample: {"b": sample["a"]}, "first", "second")
    assert fc.join([fc.copy(fc.open("first"), "copied"), fc.open("second")])["k"] == both() == {"a": 1, "b": 1}
    build(lambda row: {"a": row["n"]}, [{"id": "k", "n": 2}], "first", key="id")
    with pytest.warns(UserWarning, match="may be out of date"):
        both()
    build(lambda sample: {"b": sample["a"]}, "first", "second")
    assert both() == {"a": 2, "b": 2}


class Noise:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return {"noise": np.random.random()}


def test_a_seeded_dataset_gives_the_same_in_batches_and_on_an_executor():
    build(lambda row: row, Noise(), "alone", seed=1)
    with ThreadPoolExecutor(1) as executor:
        build(lambda rows: rows, Noise(), "batched", seed=1, batch_size=8, executor=executor, num_nodes=2)
    assert list(fc.open("batched")) == list(fc.open("alone"))


def test_a_list_of_folders_is_refused_with_ways_that_work():
    for name in "ab":
        Path(name).mkdir()
        Path(name, "rows.jsonl").write_text(f'{{"text": "in {name}"}}')
    for folders in ["a", "b"], (Path("a"),), ["a", "b/rows.jsonl"], ["a", "typo"], ["s3://bucket/a", "s3://bucket/b/"]:
        with pytest.raises(fc.UsageError, match="a list of folders"):
            fc.rows(folders)
    build(lambda row: row, ["a/**/*.jsonl", "b/**/*.jsonl"])
    assert [sample["text"] for sample in fc.open("cache")] == ["in a", "in b"]
    for texts in ["a", "cat", "sat"], [".", "/"], ["s3://bucket/1.jpg"], ["https://example.org/"], ["std::vector"]:
        assert repr(fc.rows(texts)) == "<featcache.rows of a list>"
