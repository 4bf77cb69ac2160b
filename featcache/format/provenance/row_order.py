"""The numbering of a cache that was built from a map-style dataset: digests of the lists that the dataset holds."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from featcache.format.provenance.row_names import RowNames

NOT_FOUND = "?"  # in place of a folder: the rows' names are only counters, and their files were not found
_UNSEEN = "~"
_TEXT = re.compile(r"(~?)(\d+):([0-9a-f,]*):([0-9a-f,]*)@?([0-9a-f,?]*);?((?:\d+\.[0-9a-z]*\.[0-9a-f]*,?)*)")


class RowOrder(NamedTuple):
    length: int
    is_seen: bool  # whether some list tells the rows apart
    selectors: tuple[str, ...]  # of the lists that may decide which sample a row is, such as names and indices
    labels: tuple[str, ...]  # of the others
    folders: tuple[str, ...]  # of where each list's files lay, for the node that wrote this
    names: tuple[RowNames, ...]

    @property
    def text(self) -> str:
        lists = f"{self.length}:{','.join(self.selectors)}:{','.join(self.labels)}"
        names = ",".join(each.text for each in self.names)
        return f"{'' if self.is_seen else _UNSEEN}{lists}@{','.join(self.folders)};{names}"

    @staticmethod
    def parse(numbering: str) -> RowOrder | None:
        """None for the numbering of any other source."""
        found = _TEXT.fullmatch(numbering)
        if not found:
            return None
        selectors, labels, folders, names = (tuple(filter(None, group.split(","))) for group in found.groups()[2:])
        return RowOrder(int(found[2]), not found[1], selectors, labels, folders, tuple(map(RowNames.parse, names)))

    @property
    def is_telling(self) -> bool:
        """Whether no dataset of other samples is likely to have the same."""
        return self.is_seen and NOT_FOUND not in self.folders

    def agrees_with(self, other: RowOrder) -> bool:
        """Whether their lists differ at most in labels that only one of them has."""
        mine, theirs = Counter(self.labels), Counter(other.labels)
        have_other_labels = bool(mine - theirs and theirs - mine)
        return (self.length, self.selectors) == (other.length, other.selectors) and not have_other_labels
