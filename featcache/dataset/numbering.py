"""Keys that are only row numbers. They name the same samples in two places only if both count the same rows."""

from __future__ import annotations

import json
import re

from featcache.dataset.chain import Chain
from featcache.dataset.source import Source
from featcache.format import document
from featcache.format.manifest import UNNUMBERED
from featcache.format.provenance.row_order import UNSEEN, RowOrder

_ROW_NUMBER = re.compile(r"(.+\.\w+/)?\d+(/\d+)*")  # as in 17, corpus.jsonl/17, and 17/2 for one of a row's samples
_GUESS = "?"  # begins a numbering whose source is not known


def numbering_of(chain: Chain) -> str:
    """Empty unless the keys are row numbers, and else a name for the rows that they count."""
    found = [_numbering_of_cache(segment.reader.source) for segment in chain.segments]
    if len(set(found)) == 1:
        return found[0]
    prefix = _GUESS if any(map(is_guess, found)) else ""
    return prefix + document.digest(found)


def is_guess(numbering: str) -> bool:
    """Whether the source of the rows is unknown. Two such numberings that differ may still count the same rows."""
    return numbering.startswith(_GUESS)


def count_the_same_rows(one: str, other: str) -> bool:
    """Two datasets do if they list the same samples, though only one of them may hold labels too."""
    first, second = RowOrder.parse(one), RowOrder.parse(other)
    return one == other or bool(first and second and first.is_seen and second.is_seen and first.agrees_with(second))


def unseen_origins(chain: Chain) -> str:
    """The digests of the caches that were built from datasets whose rows could not be seen, or of their parents."""
    footers = [segment.reader.source.footer for segment in chain.segments]
    unseen = [footer for footer in footers if footer.numbering.startswith(UNSEEN)]
    digests = {name for footer in unseen for name in json.loads(footer.parents or "{}") or [footer.digest]}
    return " ".join(sorted(digests))


def _numbering_of_cache(source: Source) -> str:
    """A cache of `inputs=range(n)` cannot tell what it counts. It is named by its features, which stay as it grows."""
    footer = source.footer
    if footer.numbering == UNNUMBERED:
        return ""
    if footer.numbering:  # a job may have given its rows keys of its own
        return footer.numbering if not footer.rows or _ROW_NUMBER.fullmatch(source.key(0)) else ""
    return _GUESS + document.digest(footer.features) if source.is_counted else ""
