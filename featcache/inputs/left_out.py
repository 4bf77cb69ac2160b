"""Counts what is passed over while inputs are found, so that no row or file is lost without a word.

A job's `expand` stands between the finder and the recipes' code, so the tally is reached through a context variable.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from featcache.progress import say
from featcache.units import show_count, show_text

_LINES = 20  # a folder may hold files of any number of kinds
_EXAMPLE = 300  # characters


class _Reason(NamedTuple):
    noun: str
    remark: str


class _Tally(NamedTuple):
    counts: Counter[_Reason]
    examples: dict[_Reason, str]


_tally: ContextVar[_Tally | None] = ContextVar("left_out", default=None)


def note(noun: str, example: str, remark: str = "", count: int = 1) -> None:
    """For the line "Left out 3 <noun>s <remark>, such as <example>". Outside `counting`, as in a worker, it is idle."""
    tally = _tally.get()
    if tally is not None and count:
        kind = _Reason(noun, remark)
        tally.counts[kind] += count
        tally.examples.setdefault(kind, example)


def line_of(source: str, number: int, text: str) -> str:
    """A line of a file, as an example."""
    return f"{text.strip()[:80]!r} ({source}, line {number})"


@contextmanager
def counting() -> Iterator[None]:
    """Says at its end what was noted. It does so before an error too, which that may explain."""
    tally = _Tally(Counter(), {})
    token = _tally.set(tally)
    try:
        yield
    finally:
        _tally.reset(token)
        kinds = tally.counts.most_common()
        for kind, count in kinds[:_LINES]:
            what = f"{show_count(count, kind.noun)} {kind.remark}".strip()
            say(show_text(f"Left out {what}{':' if count == 1 else ', such as'} {tally.examples[kind][:_EXAMPLE]}"))
        if rest := kinds[_LINES:]:
            example = show_text(tally.examples[rest[0][0]][:_EXAMPLE])
            say(f"Left out {sum(count for _, count in rest):,} more of other kinds, such as {example}")
