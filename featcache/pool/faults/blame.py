"""Whose fault a worker's death was, and what becomes of the work that it held. It touches no process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from featcache.format.receipt import LISTING
from featcache.worker.protocol import Work

_DEATHS_AT_ONE_SAMPLE = 2
_DEATHS_WITHOUT_PROGRESS = 5  # a listing may die at another sample each time, and never get further
_LOST_IN_BATCHES = 0.25  # of all samples, at most


class _Spot(NamedTuple):
    place: int
    part: int  # its start, which no cut moves
    position: int


class Blame:
    """Counts deaths. What kills a worker is a suspect the first time, and fails the second."""

    def __init__(self) -> None:
        self._computing: Counter[_Spot] = Counter()
        self._listing: Counter[_Spot] = Counter()
        self._listing_from: Counter[_Spot] = Counter()  # by the cursor that the worker began at
        self._in_batches = 0

    def batch_limit(self, attempts: int) -> int:
        """A death loses a whole batch, so batches shrink while deaths in them are frequent. 0 for no limit."""
        return max(1, int(_LOST_IN_BATCHES * attempts / self._in_batches)) if self._in_batches else 0

    def died_in_batch(self, works: Iterable[Work]) -> list[Work]:
        self._in_batches += 1
        return [work._replace(singly=True) for work in works]

    def died_computing(self, work: Work, position: int, cause: str) -> Work:
        spot = _Spot(work.place, work.part.start, position)
        self._computing[spot] += 1
        if self._computing[spot] >= _DEATHS_AT_ONE_SAMPLE:
            return _failed(work, position, f"This sample ended its worker twice: the worker {cause}.")
        return _suspected(work, position)

    def died_listing(self, work: Work, position: int, cause: str) -> Work:
        spot = _Spot(work.place, work.part.start, position)
        start = _Spot(work.place, work.part.start, work.cursor)
        self._listing[spot] += 1
        self._listing_from[start] += 1
        if self._listing[spot] >= _DEATHS_AT_ONE_SAMPLE:
            return _failed(work, LISTING, f"This input ended its worker twice: the worker {cause}.")
        if (deaths := self._listing_from[start]) >= _DEATHS_WITHOUT_PROGRESS:
            return _failed(work, LISTING, f"This input ended its worker {deaths} times: the last worker {cause}.")
        return _suspected(work, LISTING)


def _suspected(work: Work, position: int) -> Work:
    return work._replace(suspects=work.suspects | {position})


def _failed(work: Work, position: int, message: str) -> Work:
    """The next worker records the failure, and does not try again."""
    return work._replace(suspects=work.suspects - {position}, killers={**work.killers, position: message})
