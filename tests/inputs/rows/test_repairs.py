"""A corpus with something wrong in it: what may be left out, and what a repair leaves behind."""

import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import featcache as fc


def write(path, **columns):
    pq.write_table(pa.table(columns), path)


def build(folder, job, key=None, **options):
    return fc.build(job, folder / "cache", inputs=fc.rows(f"{folder}/*.parquet", key=key), workers=0, **options)


def same(row):
    return dict(row)


def test_errors_name_files_and_not_their_blocks(tmp_path):
    for part in "ab":
        write(tmp_path / f"{part}.parquet", n=range(1000))
    with pytest.raises(fc.BuildError, match=r"attempts all failed, on rows of a.parquet[.,]"):
        fc.build(lambda row: row["absent"], tmp_path / "failed", inputs=fc.rows(f"{tmp_path}/*.parquet"), workers=0)
    build(tmp_path, same)
    os.rename(tmp_path / "b.parquet", tmp_path / "c.parquet")
    with pytest.raises(
        fc.BuildError, match=r"rows of 1 file that this build was not given: b.parquet\. .* a.parquet\)"
    ):
        build(tmp_path, same)


def test_a_share_of_failures_counts_a_damaged_file_among_the_files(tmp_path, capsys):
    for part in "abc":
        write(tmp_path / f"{part}.parquet", n=range(1000))
    os.truncate(tmp_path / "b.parquet", 100)
    with pytest.raises(fc.BuildError, match=r"1 failure \(1 of 3 files\)"):
        build(tmp_path, same, max_failures="30%")
    assert build(tmp_path, same, max_failures="34%").samples == 2000
    assert "unknown number of rows lost: 1 of 3 files" in capsys.readouterr().err


def test_ids_that_have_become_floats_are_to_be_converted(tmp_path):
    write(tmp_path / "a.parquet", id=[1.0, 2.0])
    with pytest.raises(fc.BuildError, match=r"is the float 1.0.* Convert the column to integers"):
        build(tmp_path, same, key="id")


@pytest.mark.parametrize(("bad", "good"), [(None, 1), ([1, None], [1, 1])])
@pytest.mark.parametrize("is_repaired", [True, False])
def test_a_replaced_none_that_still_shapes_the_batches_is_told_of(tmp_path, capsys, is_repaired, bad, good):
    write(tmp_path / "a.parquet", label=[bad if row == 61 else good for row in range(300)])
    build(tmp_path, same)
    write(tmp_path / "a.parquet" if is_repaired else tmp_path / "b.parquet", label=[good] * 300)
    build(tmp_path, same)
    assert ("'label' has values of several types, perhaps only" in capsys.readouterr().err) == is_repaired


@pytest.mark.parametrize(
    ("good", "bad", "is_told"), [(1, None, True), (1.5, None, True), (1, 2, False), ("a", None, False)]
)
def test_a_missing_number_is_told_of_with_a_way_to_find_it(tmp_path, capsys, good, bad, is_told):
    write(tmp_path / "a.parquet", label=[bad if row == 61 else good for row in range(300)])
    build(tmp_path, same)
    ways = re.findall(r"find them: (.*), where", capsys.readouterr().err)
    assert [eval(way, {"ds": fc.open(tmp_path / "cache")}) for way in ways] == [["a.parquet/61"]] * is_told


def test_many_routine_failures_hide_no_other_cause(tmp_path, capsys):
    def job(row):
        raise fc.Error("The disk is gone." if row["n"] > 250 else f"Row {row['n']} has no route.")

    write(tmp_path / "a.parquet", n=range(300))
    build(tmp_path, lambda row: job(row) if row["n"] % 10 == 9 else row, max_failures=30)
    said = capsys.readouterr().err
    assert (said.count("has no route"), said.count("The disk is gone")) == (5, 1)


def test_a_repeated_key_is_not_blamed_on_the_first_row_of_its_block(tmp_path):
    write(tmp_path / "a.parquet", id=[5 if row == 117 else row for row in range(300)])
    with pytest.raises(fc.BuildError, match=r"key '5'.* and one from a.parquet \(row 11\d or a later one\)"):
        build(tmp_path, same, key="id")


def test_a_function_of_batches_that_gets_one_row_or_a_file_is_told_what_it_lacks(tmp_path):
    def job(rows):
        return [{"n": row["n"]} for row in rows]

    write(tmp_path / "a.parquet", n=range(3))
    with pytest.raises(fc.BuildError, match=r"was given one row. If it takes a list of rows, pass --batch-size N"):
        build(tmp_path, job)
    with pytest.raises(fc.BuildError, match="To get the rows in a file, give it as --rows"):
        fc.build(job, tmp_path / "other", inputs=tmp_path / "a.parquet", workers=0)
