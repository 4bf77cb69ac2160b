"""Which edits to a job are a change, and how `--set` reads values."""

import enum
import operator
import random
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Optional, Union

import numpy as np
import pyarrow as pa
import pytest

import featcache as fc
from featcache.job.load import make_job
from featcache.job.release1.identity import identities
from featcache.job.release1.text import EarlierPythonDescriber
from featcache.job.stages import Stages

SOURCE = """
import contextlib, enum, functools, os, typing
from dataclasses import dataclass, field
import featcache as fc

UNIT = 5
RADIUS = 10 * UNIT
KINDS = {"car": [1, 2]}
MAPS = "data/maps"
RANK = int(os.environ.get("NOT_SET", 0))

class Side(enum.Enum):
    LEFT = "l"

class Box(typing.NamedTuple):
    width: float = 1.5

@dataclass(frozen=True)
class Config:
    margin: float = 0.25
    tags: list = field(default_factory=list)

@contextlib.contextmanager
def opened():
    yield MAPS, KINDS, Side, Box(), Config()

@functools.lru_cache(None)
def helper(x):
    with opened():
        return x + 1

@dataclass
class job(fc.Job):
    batch_size: int = 4

    def inputs(self):
        return "here"

    def samples(self, item):
        yield f"{item!r:>{RANK}}"

    @fc.feature
    def near(self, data):
        return helper(data) < RADIUS

    @fc.feature
    def far(self, data):
        return not self.near(data)

    @fc.feature(version=1)
    def pinned(self, data):
        return "a"
"""


@pytest.fixture
def ids(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def of(source):
        file = tmp_path / str(len(list(tmp_path.iterdir()))) / "identified.py"
        file.parent.mkdir()
        file.write_text(textwrap.dedent(source))
        stages = Stages(make_job(f"{file}:job", None))
        return {identity.name: identity.id for identity in identities(stages, EarlierPythonDescriber)}

    return of


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("return x + 1", "# one more\n        return (x\n + 1)", ""),
        ("def near(self, data):", 'def near(self, data: int) -> bool:\n        """Near."""', ""),
        ('"here"', '"there"', ""),
        ("= 4", "= 64", ""),
        ('return "a"', 'return "b"', ""),
        ("version=1", "version=2", "pinned"),
        ("not self.near", "self.near", "far"),
        ("x + 1", "x + 2", "near far"),
        ("data/maps", "other/maps", ""),
        ("UNIT = 5", "UNIT = 6", "near far"),
        ("[1, 2]", "[1, 3]", "near far"),
        ('"l"', '"left"', "near far"),
        ("1.5", "2.5", "near far"),
        ("0.25", "0.5", "near far"),
        ("!r:", "!s:", "near far"),
    ],
)
def test_an_edit_changes_the_features_that_it_can_reach(ids, old, new, changed):
    assert old in SOURCE
    before, after = ids(SOURCE), ids(SOURCE.replace(old, new))
    assert [name for name in before if before[name] != after[name]] == changed.split()


def test_an_identity_is_the_same_on_every_python_and_in_every_release(ids):
    # Caches hold these. If they change, every finished cache is refused as another job's.
    assert ids(SOURCE) == {
        "near": "4b19cb8d881965db8533c17d",
        "far": "4be69ba370a2c81da65fc39f",
        "pinned": "849926de95db7979c3ae7ee8",
    }


def test_lambdas_on_one_line_are_told_apart(ids):
    source = """
        import featcache as fc
        class job(fc.Job):
            def features(self, k=2):
                return {"a": lambda x: x + k, "b": lambda x: x * k}
    """
    before, after = ids(source), ids(source.replace("x * k", "x - k"))
    assert before["a"] == after["a"] and before["b"] != after["b"]


def identity_of(job, **settings):
    return identities(Stages(make_job(job, settings)))[0].id


@pytest.mark.parametrize(
    "make",
    [random.Random, np.random.RandomState, operator.itemgetter, bytearray, lambda n: pa.table({"n": [n]})],
)
def test_what_a_function_closes_over_counts(make):
    def closing_over(value):
        return lambda _: {"value": value}

    first, again, other = (identity_of(closing_over(make(number))) for number in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "values"), [("version", "12"), ("batch_size", "12"), ("url", ["https://h/m?rev=1", "https://h/m?rev=2"])]
)
def test_every_parameter_of_a_function_counts(name, values):
    def job(path, version=0, batch_size=0, url=""):
        return {}

    assert len({identity_of(job, **{name: value}) for value in values}) == 2


def test_a_function_may_have_a_version():
    def job(path):
        return {}

    before, job.version = identity_of(job), 2
    assert identity_of(job) != before


def test_a_default_that_a_dataclass_would_ignore_is_refused():
    class Wider(Typed):
        count: int = 5

    with pytest.raises(fc.UsageError, match="Put @dataclass on Wider"):
        make_job(Wider, None)


class Side(enum.Enum):
    LEFT = "l"


@dataclass
class Typed(fc.Job):
    count: int = 0
    flag: bool = False
    limit: "int | None" = 1
    either: Union[int, float] = 0
    ids: list[str] = field(default_factory=list)
    box: Optional[tuple[float, float]] = None
    mode: Literal["a", "b"] = "a"
    side: Optional[Side] = None
    folder: Path = Path()
    weights: dict[str, float] = field(default_factory=dict)
    anything: Any = None


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("count", "1e6", 1_000_000),
        ("flag", "True", True),
        ("flag", "no", False),
        ("limit", "none", None),
        ("limit", "7", 7),
        ("either", "50", 50),
        ("either", "1.0", 1.0),
        ("ids", "007, 8", ["007", "8"]),
        ("ids", '["a,b", 8]', ["a,b", "8"]),
        ("ids", "[a, 'b']", ["a", "b"]),
        ("box", "1,2", (1.0, 2.0)),
        ("mode", "b", "b"),
        ("side", "l", Side.LEFT),
        ("folder", "a/b", Path("a/b")),
        ("weights", '{"car": 2}', {"car": 2.0}),
        ("anything", "1", "1"),
    ],
)
def test_a_setting_is_read_by_its_type(name, text, value):
    assert repr(getattr(make_job(Typed, {name: text}), name)) == repr(value)


@pytest.mark.parametrize(
    ("name", "text"), [("count", "1.5"), ("flag", "2"), ("box", "1"), ("mode", "c"), ("weights", "1")]
)
def test_a_value_of_the_wrong_type_is_refused(name, text):
    with pytest.raises(fc.UsageError, match=f"{name} takes"):
        make_job(Typed, {name: text})


@pytest.mark.parametrize(
    ("text", "values", "warnings"),
    [("01,10", ["01", 10], 1), ("1,10", [1, 10], 0), ("a,b", ["a", "b"], 0), ('["01", 10]', ["01", 10], 0)],
)
def test_an_untyped_list_that_mixes_text_and_numbers_is_warned_of(text, values, warnings, tmp_path, capsys):
    def job(_, months=()):
        return {"months": repr(list(months))}

    fc.build(job, tmp_path, inputs=[0], settings={"months": text}, workers=0)
    assert fc.open(tmp_path)[0]["months"] == repr(values)
    assert capsys.readouterr().err.count(f"Warning: {text} is read as {values}") == warnings
