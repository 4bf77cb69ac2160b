"""A job with much of the language, and no library. Its fingerprint is pinned: do not change it."""

import argparse
import collections
import datetime
import decimal
import fractions
import functools
import math
import operator
import os.path
import random
import re
import string
import types
from dataclasses import dataclass, field
from itertools import chain
from os.path import basename
from pathlib import Path, PurePosixPath

import shapes
from shapes import Access, Box, Colour, Level, Point, Side

import featcache as fc

SIZE = 4
AREA = SIZE * SIZE + math.pi
NAMES = frozenset({"ä", "b", "名"})
WORD = re.compile(r"\w+\d{2}", re.IGNORECASE)
TITLE = f"{SIZE:>{SIZE}}{{}}" "!" f"{SIZE!r}"  # fmt: skip
LIMITS = {"low": -1, "high": (2.5, 1j, b"\xff", None, ...)}
STEPS = [lambda n: n + 1, lambda n: [n * k for k in range(2)][1], lambda n: n if n > SIZE else -n]
BOX = Box.square(3)
STACK = shapes.Stack[int](1, 2)
TABLE = shapes.Table()
ARGS = argparse.Namespace(rate=0.1, side=Side.LEFT, access=Access.BOTH | Access.RUN, level=Level.HIGH)
NESTED = types.SimpleNamespace(pair=shapes.Pair(0), point=Point(2.0), kinds={Colour.RED: int})
ADD = functools.partial(operator.add, 2)
STANDARD = [
    *(datetime.date(2020, 1, 2), datetime.timedelta(days=1), decimal.Decimal("0.1"), fractions.Fraction(1, 3)),
    *(collections.OrderedDict(a=1), collections.Counter("aab"), collections.defaultdict(list), collections.deque([1])),
    *(PurePosixPath("a/b"), range(3), operator.itemgetter(0), string.Template("$a"), str.upper, "-".join, Access(0)),
    *(random.Random(3), list(range(1000)), {str(n): n / 7 for n in range(300)}, Path, re.IGNORECASE | re.DOTALL),
]


def logged(label):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **keywords):
            return [label, function(*args, **keywords)][1]

        return wrapper

    return decorate


@logged("text")
@functools.lru_cache(maxsize=None)  # noqa: UP033
def text(number, /, width=SIZE, *rest, fill="0", key=lambda n: -n, **more):
    parts = [f"{number:{fill}>{width}d}", f"{number=}", f"{{{number!s:^5}}}" "a" f"{key(number):}"]  # fmt: skip
    parts += [f"{number:{width}}", f"{number = :.{width}f}", f"""{f"{number}"}""", "%d" % number]  # noqa: UP031
    return "".join(parts) + TITLE + basename(os.path.join("a", "b"))


def counted(number):
    total = 0

    def add(step):
        nonlocal total
        total += step

    class Local:
        factor = 2

    squares = {SIZE: SIZE**2 for SIZE in range(number) if SIZE % 2}
    first, *others = sorted({*chain(squares, [0])})[::-1][0:9]
    while (left := len(others)) > 1 and not left & 8:
        add(others.pop())
    for step in (step(number) for step in STEPS):
        add(step if 0 < step <= 9 else ~step)
    try:
        with shapes.doubled(first) as twice:
            if twice > 99:
                raise shapes.Odd(twice) from None
    except (shapes.Odd, KeyError) as error:
        twice = error.args[0]
    return total + twice * Local.factor + SIZE


def unshadowed(number):
    return [SIZE for SIZE in range(number)]  # noqa: C416


async def awaited(source):
    return [item async for item in await source]


@dataclass
class Rich(fc.Job):
    colour: Colour = Colour.GREEN
    box: Box = field(default_factory=Box)
    sizes: tuple[int, ...] = (1, 2)
    side: Side = Side.RIGHT
    access: Access = Access.READ | Access.RUN
    margin = 0.25

    def inputs(self):
        return [1, 5]

    def samples(self, first):
        for number in range(first, first + 2):
            yield fc.Sample(f"n{number}", number, {"warm": Colour(number).is_warm})

    def compute(self, number):
        import json

        from late import shifted

        row = shapes.Row(name=json.dumps(sorted(NAMES)))
        return {
            "text": text(number) + row["name"] + self.side.value + Box.unit(),
            "count": counted(number) + ADD(number) + len(unshadowed(number)) + shapes.size([STANDARD, awaited]),
            "area": shifted(AREA + BOX.area() + self.box.area() * self.margin, by=ARGS.rate) + NESTED.point.length(),
            "flags": [isinstance(BOX, shapes.HasArea), bool(WORD.match("a12")), STACK >= STACK, self.colour.is_warm],
            "sizes": [STACK.top(), TABLE["a"], LIMITS["low"], len(LIMITS), len(vars(ARGS)), len(vars(NESTED))],
        }

    @fc.feature(version=(1, "a"))
    def pinned(self, number):
        return number * SIZE * ARGS.level.value * self.access.value
