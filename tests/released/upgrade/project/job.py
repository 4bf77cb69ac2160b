"""The jobs that release 1 built the caches in ../stored with. Their code is part of the fixture: do not change it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Optional

import helpers

import featcache as fc


def called(what):
    with open("calls", "a") as file:
        file.write(what + "\n")


def scaled(number):
    return {"x": helpers.scale(number)}


@dataclass
class Tagged(fc.Job):
    def samples(self, first):
        called("samples")
        for number in (first, first + 1):
            yield fc.Sample(f"n{number}", number, {"side": helpers.side(number)})

    @fc.feature(version=1)
    def x(self, number):
        called("x")
        return number


class Chosen(Tagged):
    def select(self, table):
        called("select")
        return [side == "left" for side in table["side"].to_pylist()]


def remote(number, api_key="", options=None, login: Optional[dict] = None, size=1):
    return {"x": number * size}


def frames(number):
    for frame in range(3):
        if (number, frame) == (2, 1):
            raise fc.Skip("blurred")
        yield {"x": 10 * number + frame}


def text(path):
    return {"x": Path(path).read_text()}


def over_a_dataset():
    first = fc.open("first")
    first[0]
    return lambda number: {"x": first[number]["id"] + 1}


def over_a_tokenizer():
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({str(number): number + 5 for number in range(9)}, "0"))
    return lambda number: {"x": tokenizer.encode(str(number)).ids[0]}


class Feature(dict):
    is_valid = True

    def serialize(self):
        return dict(self)


class Near:
    def __init__(self, radius):
        self.radius = radius

    def get_feature_unique_name(self):
        return "near"

    def get_feature_type(self):
        return Feature

    def get_features_from_scenario(self, scenario):
        return Feature(radius=helpers.scale(self.radius))


near = Near(50)
far = Near(120)
