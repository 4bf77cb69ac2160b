"""The work that no worker has yet, and what comes back when one dies."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import Callable, Union

import numpy as np
from numpy.typing import NDArray

from featcache.format.receipt import LISTING, Entry
from featcache.ledger.spans import Ints
from featcache.worker.protocol import Work

Unit = Union[int, Work]  # an input's place, until its Work differs from what `describe` gives


class Backlog:
    """With `stripes`, several workers share each input."""

    def __init__(
        self, places: Ints, weights: NDArray[np.float64], describe: Callable[[int], Work], stripes: int = 1
    ) -> None:
        self._weights, self._describe = weights, describe
        self._places, self._next = places, 0
        self._returned: deque[Unit] = deque()
        self._suspects: deque[Work] = deque()  # for new workers only, so that no earlier leak counts against them
        self._strikes: Counter[tuple[int, ...]] = Counter()
        self.inputs = len(places)
        self.total = self.left = float(weights[places].sum())
        if stripes > 1:
            works, self._next = [describe(place) for place in places.tolist()], len(places)
            self._returned += [work._replace(stripe=(k, stripes)) for k in range(stripes) for work in works]

    def __len__(self) -> int:
        return len(self._suspects) + len(self._returned) + len(self._places) - self._next

    def take(self, count: int, *, is_new: bool) -> list[Unit]:
        if is_new and self._suspects:
            self.left -= self.weigh([self._suspects[0]])
            return [self._suspects.popleft()]
        units = [self._returned.popleft() for _ in range(min(count, len(self._returned)))]
        fresh = self._places[self._next : self._next + count - len(units)].tolist()
        self._next += len(fresh)
        self.left -= self.weigh(units + fresh)
        return units + list(fresh)

    def give_back(self, units: Sequence[Unit]) -> None:
        for unit in reversed(units):
            if isinstance(unit, Work) and unit.is_suspect:
                self._suspects.appendleft(unit)
            else:
                self._returned.appendleft(unit)
        self.left += self.weigh(units)

    def weigh(self, units: Sequence[Unit]) -> float:
        places = [unit if isinstance(unit, int) else unit.place for unit in units]
        return float((self._weights[places] / [1 if isinstance(unit, int) else unit.stripe[1] for unit in units]).sum())

    def work(self, unit: Unit) -> Work:
        return self._describe(unit) if isinstance(unit, int) else unit

    def advanced(self, unit: Unit, entry: Entry) -> Work:
        """What is left of an input that was committed up to `entry`."""
        work = self.work(unit)
        if entry.revision != work.stamp[0]:
            work = work.restarted()
        reached = (entry.listed, entry.listing, 0)
        return work._replace(cursor=entry.listed, checkpoint=max(work.checkpoint, reached))

    def blamed(self, unit: Unit, position: int, cause: str, *, listing: bool) -> Work:
        """After a worker died on it. The second time, it is to be recorded as failed."""
        work = self.work(unit)
        spot, stretch = (work.place, listing, position, work.stripe[0]), (work.place, work.cursor, work.stripe[0])
        self._strikes.update([spot, stretch] if listing else [spot])
        # A listing may also die at another place each time, and never get further.
        guilty = self._strikes[spot] >= 2 or (listing and self._strikes[stretch] >= 5)
        verdict = f"Twice, the worker {cause}." if guilty else None
        return work._replace(blamed={**(work.blamed or {}), LISTING if listing else position: verdict})
