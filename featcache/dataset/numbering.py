"""Keys that are only row numbers. They name the same samples in two places only if both count the same rows."""

from __future__ import annotations

import enum
import json
import re

from featcache.dataset.chain import Chain
from featcache.dataset.source import Source
from featcache.format import document
from featcache.format.manifest import UNNUMBERED
from featcache.format.provenance.row_order import RowOrder

_ROW_NUMBER = re.compile(r"(.+\.\w+/)?\d+(/\d+)*")  # as in 17, corpus.jsonl/17, and 17/2 for one of a row's samples
_GUESS = "?"  # begins a numbering whose source is not known


def numbering_of(chain: Chain) -> str:
    """Empty unless the keys are row numbers, and else a name for the rows that they count."""
    found = [_numbering_of_cache(segment.reader.source) for segment in chain.segments]
    if len(set(found)) == 1:
        return found[0]
    prefix = _GUESS if any(map(_is_guess, found)) else ""
    return prefix + document.digest(found)


class Rows(enum.Enum):
    """What the row numbers of two chains count."""

    SAME = enum.auto()  # or neither has any
    UNKNOWN = enum.auto()
    ELSEWHERE = enum.auto()  # files with the same names, in other folders
    OTHER = enum.auto()


def compare_rows(first: Chain, second: Chain) -> Rows:
    one, other = numbering_of(first), numbering_of(second)
    if one == other:
        return Rows.SAME if _unseen_origins(first) == _unseen_origins(second) else Rows.UNKNOWN
    if not one or not other or _is_guess(one) or _is_guess(other):
        return Rows.UNKNOWN
    mine, theirs = RowOrder.parse(one), RowOrder.parse(other)
    if not (mine and theirs and mine.agrees_with(theirs)):
        return Rows.OTHER
    if not (mine.is_telling and theirs.is_telling):
        return Rows.UNKNOWN
    if mine.folders == theirs.folders or not (mine.folders and theirs.folders):
        return Rows.SAME
    return Rows.UNKNOWN if set(mine.folders) & set(theirs.folders) else Rows.ELSEWHERE


def _is_guess(numbering: str) -> bool:
    """Whether the source of the rows is unknown. Two such numberings that differ may still count the same rows."""
    return numbering.startswith(_GUESS)


def _unseen_origins(chain: Chain) -> set[str]:
    """The digests of the caches whose datasets did not show their rows, or of those caches' parents."""
    footers = [segment.reader.source.footer for segment in chain.segments]
    unseen = [footer for footer in footers if (order := RowOrder.parse(footer.numbering)) and not order.is_telling]
    return {name for footer in unseen for name in json.loads(footer.parents or "{}") or [footer.digest]}


def _numbering_of_cache(source: Source) -> str:
    """A cache of `inputs=range(n)` cannot tell what it counts. It is named by its features, which stay as it grows."""
    footer = source.footer
    if footer.numbering == UNNUMBERED:
        return ""
    if footer.numbering:  # a job may have given its rows keys of its own
        return footer.numbering if not footer.rows or _ROW_NUMBER.fullmatch(source.key(0)) else ""
    return _GUESS + document.digest(footer.features) if source.is_counted else ""
