"""Dataclasses and images are stored as plain values, and the error for anything else has a conversion that works."""

import collections
import dataclasses
import datetime
import decimal
import enum
import io
import pathlib
import re

import numpy as np
import pyarrow as pa
import pytest

import featcache as fc
from featcache.format.chunks.values import flatten
from tests.format.samples import exact


@dataclasses.dataclass(frozen=True)
class Pose:
    xy: object
    name: str = "ego"


def test_dataclasses_are_dicts_as_values_and_as_whole_results(tmp_path):
    def job(n):
        if n == 0:
            return Pose(np.arange(2))
        if n == 1:
            return [Pose([Pose(1.5, "inner")]), fc.Sample("k", Pose(None))]
        return {"pose": Pose if n == 2 else fc.Sample("k", {"x": 1})}

    report = fc.build(job, tmp_path, inputs=[0, 1, 2, 3], workers=1, max_failures=2)
    assert report.failures == 2
    expected = [{"xy": xy, "name": "ego"} for xy in (np.arange(2), [{"xy": 1.5, "name": "inner"}], None)]
    assert exact(list(fc.open(tmp_path))) == exact(expected)


def test_images_keep_every_pixel(tmp_path):
    Image = pytest.importorskip("PIL.Image")
    ramp = np.arange(6).reshape(2, 3)
    arrays = [ramp % 2 == 0, ramp.astype("u1"), (ramp * 13000).astype("u2"), (ramp - 70000).astype("i4")]
    arrays += [(ramp / 7).astype("f4"), *(np.arange(6 * n, dtype="u1").reshape(2, 3, n) for n in (2, 3, 4))]

    def job(_):
        for array in arrays:
            file = io.BytesIO()
            Image.fromarray(array).save(file, "TIFF")
            yield {"image": Image.open(file)}
        yield {"image": Image.frombytes("I;16B", (3, 2), arrays[2].astype(">u2").tobytes())}

    fc.build(job, tmp_path, inputs=[0], workers=1)
    found = [sample["image"] for sample in fc.open(tmp_path)]
    assert exact(found) == exact([*arrays, arrays[2]])
    assert found[0].view("u1").max() == 1


def check_advice(value):
    """Every expression that the error offers gives a value that can be stored."""
    with pytest.raises(fc.Error, match=r"^Cannot store x\.y: ") as refused:
        flatten({"y": value}, "x")
    offered = re.findall(r"`([^`]+)`", str(refused.value))
    assert offered
    for expression in offered:
        if "..." not in expression:
            flatten(eval(expression, {"np": np, "value": value}), "x")


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        1j,
        range(3),
        {"a": 1}.values(),
        collections.deque([1]),
        datetime.datetime(2020, 1, 2),
        datetime.date(2020, 1, 2),
        datetime.timedelta(1),
        decimal.Decimal("0.1"),
        enum.Enum("Colour", "red").red,
        pathlib.Path(__file__),
        np.array(["a"]),
        np.array([b"a"]),
        np.array([[1], "a"], object),
        np.ones(2, complex),
        np.zeros(2, "i4,f4"),
        np.datetime64("2020-01-02"),
        pa.scalar(1),
        pa.array([1]),
        pa.chunked_array([[1]]),
        pa.table({"a": [1]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_conversion_that_an_error_offers_works(value):
    check_advice(value)


def test_conversions_for_pandas_and_tokenizers():
    pd = pytest.importorskip("pandas")
    tokenizers = pytest.importorskip("tokenizers")
    frame = pd.DataFrame({"a": [1, 2]})
    encoding = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).encode("a")
    for value in (frame, frame["a"], frame.index, frame["a"].array, pd.Timestamp(0), pd.Timedelta(1), encoding):
        check_advice(value)


def test_images_whose_arrays_would_mislead_are_refused():
    Image = pytest.importorskip("PIL.Image")
    file = io.BytesIO()
    Image.new("L", (2, 2)).save(file, "TIFF", save_all=True, append_images=[Image.new("L", (2, 2), 9)])
    for image in (Image.new("P", (2, 2)), Image.new("CMYK", (2, 2)), Image.new("YCbCr", (2, 2)), Image.open(file)):
        check_advice(image)


def test_an_image_that_was_closed_unread_says_so(tmp_path):
    Image = pytest.importorskip("PIL.Image")
    Image.new("L", (2, 1), 7).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as unread, Image.open(tmp_path / "a.png") as loaded:
        loaded.load()
    assert flatten(loaded, "x")[1][0].tolist() == [[7, 7]]
    with pytest.raises(fc.Error, match="closed unread"):
        flatten(unread, "x")


def test_a_changed_pixel_of_an_image_that_the_job_uses_is_noticed(tmp_path):
    mask = pytest.importorskip("PIL.Image").new("L", (30, 30))

    def job(_):
        return {"mask": mask}

    fc.build(job, tmp_path, inputs=[0], workers=0)
    mask.putpixel((11, 13), 9)
    with pytest.raises(fc.BuildError, match="mask changed"):
        fc.build(job, tmp_path, inputs=[0], workers=0)
