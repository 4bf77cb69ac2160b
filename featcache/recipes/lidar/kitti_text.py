"""Reads KITTI's labels, calibration, road planes and lists, however an editor or a spreadsheet has saved them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import featcache as fc
from featcache.inputs.text import UTF_8, encoding_of
from featcache.recipes.common.geometry import Array

LABEL = "type truncated occluded alpha left top right bottom height width length x y z rotation_y"
NUMBERS = len(LABEL.split()) - 1
# Separators become spaces; quotes and invisible marks go; a typeset minus becomes a plain one.
PLAIN = {":": " ", ";": " ", '"': "", "'": "", "\ufeff": "", "\u200b": "", "\x1a": "", "\u2212": "-"}


@dataclass(frozen=True)
class LabelLines:
    types: list[str]
    rows: Array  # (lines, 14), the numbers in LABEL

    @cached_property
    def places_of_boxes(self) -> list[int]:
        """The lines that have a 3-D box, which DontCare has not."""
        return [place for place, name in enumerate(self.types) if name.casefold() != "dontcare"]

    @cached_property
    def with_boxes(self) -> LabelLines:
        return LabelLines([self.types[place] for place in self.places_of_boxes], self.rows[self.places_of_boxes])


def parse_labels(data: bytes, path: str) -> LabelLines:
    types, rows = [], []
    for where, (name, *fields) in _lines(data, path):
        if name.casefold() == "type" and not any(map(_is_number, fields)):
            continue  # a header
        # A score or a camera may follow, and then a track id.
        if not NUMBERS <= len(fields) <= NUMBERS + 2 or _is_number(name):
            raise fc.Error(
                f"{where} is no object label: it starts with {name[:40]!r} and has {len(fields) + 1} fields. "
                f"A label has {NUMBERS + 1}: {LABEL}. Restore the file if it is cut off, or put # before a note."
            )
        numbers = _numbers(fields[: NUMBERS + 1], where)[:NUMBERS]
        if min(numbers[7:10]) < 0 and name.casefold() != "dontcare":
            raise fc.Error(f"{where}: the {name} has a negative size. Correct it, or change its type to DontCare.")
        types.append(name)
        rows.append(numbers)
    return LabelLines(types, np.array(rows, float).reshape(-1, NUMBERS))


def parse_calibration(data: bytes, path: str, columns: Mapping[str, int], needed: Sequence[str]) -> dict[str, Array]:
    """Those matrices named in `columns` that the file has, each (3, columns) float64, in the order of `columns`."""
    names = {name.casefold(): name for name in columns}
    found: dict[str, Array] = {}
    for where, (key, *fields) in _lines(data, path):
        name = names.get(key.casefold())
        if name is None:
            continue
        if len(fields) != 3 * columns[name]:
            raise fc.Error(
                f"{where}: {name} has {len(fields)} numbers, not {3 * columns[name]}. Restore the file if it is cut "
                "off, and keep each matrix on one line."
            )
        matrix = np.array(_numbers(fields, where)).reshape(3, -1)
        if name in found and not np.array_equal(found[name], matrix):
            raise fc.Error(f"{where} gives {name} a second, different value. Remove one of the two lines.")
        found[name] = matrix
    missing = [name for name in needed if name not in found]
    if missing:
        raise fc.Error(
            f"{path} has no line for {', '.join(missing)}. Restore the file if it is cut off, and check the recipe: "
            "`kitti` reads Tr_velo_to_cam, and `waymo` reads Tr_velo_to_cam_0."
        )
    return {name: found[name] for name in columns if name in found}


def parse_plane(data: bytes, path: str) -> Array:
    """(4,): a, b, c, d of ax + by + cz + d = 0 in the camera's frame, with a unit normal that points up."""
    rows = [_numbers(fields, where) for where, fields in _lines(data, path) if _is_number(fields[0])]
    if len(rows) != 1 or len(rows[0]) != 4 or not rows[0][1]:
        raise fc.Error(f"{path} is no road plane, which is one line of four numbers below a header. Restore the file.")
    plane = np.array(rows[0])
    unit: Array = plane / np.linalg.norm(plane[:3])
    return -unit if unit[1] > 0 else unit  # the camera's y points down


def parse_frame_names(data: bytes, path: str) -> list[str]:
    return [name for _, fields in _lines(data, path) for name in fields]


def _lines(data: bytes, path: str) -> Iterator[tuple[str, list[str]]]:
    """The place and the fields of each line that is not blank or a comment."""
    text = _decode(data, path)
    for old, new in PLAIN.items():
        text = text.replace(old, new)
    for number, line in enumerate(text.splitlines(), 1):
        fields = line.partition("#")[0].split()
        if "," in line:
            # Where spaces separate the numbers, a comma within one is a decimal comma.
            decimal = len(fields) > 3 and not any(field.count(",") > 1 or field.endswith(",") for field in fields)
            fields = " ".join(fields).replace(",", "." if decimal else " ").split()
        if fields:
            yield f"{path}, line {number}", fields


def _decode(data: bytes, path: str) -> str:
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == UTF_8 else encoding, "replace")
    if "\0" in text:
        raise fc.Error(f"{path} is not text. Restore it from the dataset.")
    return text


def _is_number(field: str) -> bool:
    try:
        return math.isfinite(float(field))
    except ValueError:
        return False


def _numbers(fields: list[str], where: str) -> list[float]:
    with contextlib.suppress(ValueError):
        numbers = list(map(float, fields))
        if all(map(math.isfinite, numbers)):
            return numbers
    wrong = next(field for field in fields if not _is_number(field))
    raise fc.Error(f"{where}: {wrong[:40]!r} is not a finite number. Correct it, or restore the file.")
