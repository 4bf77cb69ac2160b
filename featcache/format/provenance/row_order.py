"""The numbering of a cache that was built from a map-style dataset: digests of the lists that the dataset holds."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

UNSEEN = "~"  # begins the numbering of a dataset whose list of rows was not found, which another may have too
_TEXT = re.compile(r"(~?)(\d+):([0-9a-f,]*):([0-9a-f,]*)")


class RowOrder(NamedTuple):
    length: int
    is_seen: bool  # whether some list tells the rows apart
    selectors: tuple[str, ...]  # of the lists that may decide which sample a row is, such as names and indices
    labels: tuple[str, ...]  # of the others

    @property
    def text(self) -> str:
        return f"{'' if self.is_seen else UNSEEN}{self.length}:{','.join(self.selectors)}:{','.join(self.labels)}"

    @staticmethod
    def parse(numbering: str) -> RowOrder | None:
        """None for the numbering of any other source."""
        found = _TEXT.fullmatch(numbering)
        if not found:
            return None
        selectors, labels = (tuple(filter(None, digests.split(","))) for digests in (found[3], found[4]))
        return RowOrder(int(found[2]), not found[1], selectors, labels)

    def agrees_with(self, other: RowOrder) -> bool:
        """Whether they differ at most in labels that only one of them has."""
        mine, theirs = Counter(self.labels), Counter(other.labels)
        have_other_labels = bool(mine - theirs and theirs - mine)
        return (self.length, self.selectors) == (other.length, other.selectors) and not have_other_labels
