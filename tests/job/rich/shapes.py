"""Classes of every kind that Python generates code for. Part of a pinned fingerprint: do not change it."""

import abc
import collections
import contextlib
import enum
import functools
import typing
from dataclasses import InitVar, dataclass, field
from typing import ClassVar, Generic, NamedTuple, Optional, Protocol, TypedDict, TypeVar

Item = TypeVar("Item")
Pair = collections.namedtuple("Pair", "left right", defaults=[1])


class Colour(enum.Enum):
    RED = 1
    GREEN = enum.auto()

    @property
    def is_warm(self):
        return self is Colour.RED

    @classmethod
    def _missing_(cls, value):
        return cls.RED


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2
    BOTH = 3
    RUN = 4


class Side(str, enum.Enum):
    LEFT = "left"
    RIGHT = "right"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Point(NamedTuple):
    x: float
    y: float = 0.5

    def length(self) -> float:
        return abs(self.x) + abs(self.y)


class Row(TypedDict, total=False):
    name: str


@typing.runtime_checkable
class HasArea(Protocol):
    def area(self) -> float: ...


class Shape(abc.ABC):
    sides: ClassVar[int] = 0

    def __init_subclass__(cls, **options):
        super().__init_subclass__(**options)

    @abc.abstractmethod
    def area(self): ...

    @staticmethod
    def unit():
        return "m"


@dataclass(frozen=True, order=True)
class Box(Shape):
    """A docstring,
    whose indentation newer Pythons strip.
    """

    sides = 4
    width: int = 2
    corner: Optional[Point] = None
    marks: tuple = field(default_factory=lambda: (1, 2), repr=False)
    check: InitVar[bool] = True

    def __post_init__(self, check):
        assert not check or self.width > 0

    def area(self):
        return self.width**2

    @classmethod
    def square(cls, width):
        return cls(width, Point(1.0))


@functools.total_ordering
class Stack(Generic[Item]):
    __slots__ = ("__hidden", "items")

    def __init__(self, *items: Item):
        self.items, self.__hidden = list(items), 3

    def __eq__(self, other):
        return self.items == other.items

    def __lt__(self, other):
        return self.items < other.items

    def top(self):
        return self.items[-1] + self.__hidden


class Table(collections.abc.Mapping):
    def __getitem__(self, key):
        return self.rows[key]

    def __iter__(self):
        yield from self.rows

    def __len__(self):
        return len(self.rows)

    @functools.cached_property
    def rows(self):
        return {"a": 1}


class Odd(ValueError):
    pass


@contextlib.contextmanager
def doubled(number):
    try:
        yield 2 * number
    finally:
        del number


@functools.singledispatch
def size(value):
    return 1


@size.register(list)
def _(value):
    return len(value)
