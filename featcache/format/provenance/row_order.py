"""The numbering of a cache that was built from a map-style dataset: digests of the lists that the dataset holds."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from typing import NamedTuple

NOT_FOUND = "?"  # in place of a folder: the rows' names are only counters, and their files were not found
_UNSEEN = "~"
_TEXT = re.compile(r"(~?)(\d+):([0-9a-f,]*):([0-9a-f,]*)@?([0-9a-f,?]*);?([0-9a-f,]*)")
_MARKED = 256  # rows whose names are recorded
_MARK = 10  # hex digits, so that a table of a million names seldom has one by chance
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,4}$")


def marked_rows(length: int) -> list[int]:
    """Spread evenly, from the first to the last."""
    count = min(length, _MARKED)
    return [place * (length - 1) // max(1, count - 1) for place in range(count)]


def mark_of(name: str) -> str:
    """The same for a file's path, its name and its stem."""
    stem = _EXTENSION.sub("", name.rpartition("/")[2])
    return hashlib.sha256(stem.encode("utf-8", "surrogatepass")).hexdigest()[:_MARK]


class RowOrder(NamedTuple):
    length: int
    is_seen: bool  # whether some list tells the rows apart
    selectors: tuple[str, ...]  # of the lists that may decide which sample a row is, such as names and indices
    labels: tuple[str, ...]  # of the others
    folders: tuple[str, ...]  # of where each list's files lay, for the node that wrote this
    names: tuple[str, ...]  # for each list of names, the marks of the marked rows, end to end

    @property
    def text(self) -> str:
        lists = f"{self.length}:{','.join(self.selectors)}:{','.join(self.labels)}"
        return f"{'' if self.is_seen else _UNSEEN}{lists}@{','.join(self.folders)};{','.join(self.names)}"

    @property
    def marks(self) -> list[dict[int, str]]:
        """For each list of names, by row."""
        return [dict(zip(marked_rows(self.length), re.findall(f".{{{_MARK}}}", text))) for text in self.names]

    @staticmethod
    def parse(numbering: str) -> RowOrder | None:
        """None for the numbering of any other source."""
        found = _TEXT.fullmatch(numbering)
        if not found:
            return None
        digests = (tuple(filter(None, group.split(","))) for group in found.groups()[2:])
        return RowOrder(int(found[2]), not found[1], *digests)

    @property
    def is_telling(self) -> bool:
        """Whether no dataset of other samples is likely to have the same."""
        return self.is_seen and NOT_FOUND not in self.folders

    def agrees_with(self, other: RowOrder) -> bool:
        """Whether their lists differ at most in labels that only one of them has."""
        mine, theirs = Counter(self.labels), Counter(other.labels)
        have_other_labels = bool(mine - theirs and theirs - mine)
        return (self.length, self.selectors) == (other.length, other.selectors) and not have_other_labels
