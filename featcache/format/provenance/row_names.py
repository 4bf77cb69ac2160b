"""The names of some rows of a dataset, as digests. They show whether another list has those rows in other places."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

SEARCHED = 500_000  # rows of another list in which a name is looked for, if it is not in its own row
_MARKED = 256  # rows whose names are recorded
_MARK = 10  # hex digits, so that a long list seldom has one by chance
_EXTENSION = re.compile(r"\.([A-Za-z][A-Za-z0-9]{0,4})$")

Listed = Mapping[str, str]  # names by row number, as keys spell it


def marked_rows(length: int) -> list[int]:
    """Spread evenly, from the first to the last."""
    count = min(length, _MARKED)
    return [place * (length - 1) // max(1, count - 1) for place in range(count)]


def extension_of(name: str) -> str:
    found = _EXTENSION.search(name)
    return found[1].lower() if found else ""


def _mark_of(name: str, depth: int) -> str:
    end = _EXTENSION.sub("", "/".join(name.split("/")[-depth:]))
    return hashlib.sha256(end.encode("utf-8", "surrogatepass")).hexdigest()[:_MARK]


class RowNames(NamedTuple):
    """One list's names in the marked rows."""

    depth: int  # how many of a path's last parts count
    extension: str  # of the first name. No mark includes one
    marks: str  # end to end

    @staticmethod
    def of(names: Sequence[str], depth: int) -> RowNames:
        return RowNames(depth, extension_of(names[0]), "".join(_mark_of(name, depth) for name in names))

    @staticmethod
    def parse(text: str) -> RowNames:
        depth, extension, marks = text.split(".")
        return RowNames(int(depth), extension, marks)

    @property
    def text(self) -> str:
        return ".".join(map(str, self))

    def astray(self, length: int, listed: Listed) -> dict[str, str]:
        """The marks of the rows that have another name there, by row."""
        marks = zip(map(str, marked_rows(length)), re.findall("." * _MARK, self.marks))
        return {row: mark for row, mark in marks if row in listed and _mark_of(listed[row], self.depth) != mark}


class Move(NamedTuple):
    name: str
    before: str  # its row
    now: str


def find_move(recorded: Sequence[RowNames], length: int, lists: Sequence[Listed]) -> Move | None:
    """A recorded name that one of the lists has in another row.

    Where one list is right, no other counts, since it may name each sample's partner.
    """
    marked = set(map(str, marked_rows(length)))
    lists = [listed for listed in lists if any(row in listed for row in marked)]
    for depth in sorted({names.depth for names in recorded}, reverse=True):
        pairs = [(own, names.astray(length, own)) for names in recorded if names.depth == depth for own in lists]
        if not all(astray for _, astray in pairs):
            continue
        for listed, astray in pairs:
            rows = {mark: row for row, mark in astray.items()}
            for row, name in listed.items():
                # A bare number is more often a label than a name.
                if (row in astray or row not in marked) and not name.isdigit() and _mark_of(name, depth) in rows:
                    return Move(name, rows[_mark_of(name, depth)], row)
    return None
