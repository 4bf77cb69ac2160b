"""A tag of several types takes one that rounds no integer, wherever its values meet."""

from dataclasses import dataclass

import pytest

import featcache as fc

LARGE = 1_700_000_000_123_456_789
NAN = float("nan")
PLACES = ["one shard", "several shards", "concat"]


def tagged(row):
    return fc.Sample(str(row[0]), {"x": 1}, {"t": row[1]})


def dataset(folder, values, place):
    rows = list(enumerate(values))
    if place == "concat":
        for row in rows:
            fc.build(tagged, folder / str(row[0]), inputs=[row], workers=1)
        return fc.concat([fc.open(folder / str(number)) for number, _ in rows])
    fc.build(tagged, folder, inputs=rows, workers=1, shard_size=1 if place == "several shards" else "1M")
    return fc.open(folder)


@pytest.mark.parametrize("place", PLACES)
def test_a_nan_or_a_whole_float_beside_large_integers_leaves_them_exact(tmp_path, place):
    ds = dataset(tmp_path, [LARGE, NAN, LARGE + 1, 3.0], place)
    assert ds.tags["t"].to_pylist() == [LARGE, None, LARGE + 1, 3]
    assert ds.filter(t=[LARGE, 0.5]).tags["key"].to_pylist() == ["0"]
    assert len(ds.filter(t=float(LARGE))) == 0


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("other", [0.5, float(LARGE)])
def test_any_other_float_beside_them_is_refused(tmp_path, place, other):
    with pytest.raises(fc.UsageError, match=f"The tag 't' holds both the integer {LARGE} and the float"):
        dataset(tmp_path, [LARGE, other], place).tag("t")


def test_integers_that_a_float_holds_are_widened(tmp_path):
    ds = dataset(tmp_path, [1 << 60, 0.5, True], "several shards")
    assert ds.tags["t"].to_pylist() == [2.0**60, 0.5, 1.0]
    assert len(ds.filter(t=1 << 60)) == 1
    with pytest.raises(fc.UsageError, match="no float equals"):
        ds.filter(t=(1 << 60) + 1)


@dataclass
class Chooses(fc.Job):
    def samples(self, row):
        return tagged(row)

    def select(self, table):
        return [value == LARGE for value in table["t"].to_pylist()]


def test_select_sees_exact_integers(tmp_path):
    fc.build(Chooses(), tmp_path / "a", inputs=list(enumerate([LARGE + 1, NAN, LARGE])), workers=2)
    assert fc.open(tmp_path / "a").tags["key"].to_pylist() == ["2"]
    with pytest.raises(fc.UsageError, match="holds both"):
        fc.build(Chooses(), tmp_path / "b", inputs=list(enumerate([0.5, LARGE])), workers=1)
