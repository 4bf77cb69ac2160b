"""The work that no worker has yet, and what comes back when one dies."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Callable, Protocol

import numpy as np

from featcache.ledger.spans import Ints
from featcache.pool.tally import Tally, Unit
from featcache.worker.protocol import WHOLE, Part, Work


class WorkSource(Protocol):
    """Where a supervisor gets its work."""

    @property
    def is_open(self) -> bool:
        """Whether more work may come from outside, so that the supervisor and its idle workers wait for it."""

    @property
    def tally(self) -> Tally:
        """The source updates it whenever units are added or taken."""

    def __len__(self) -> int:
        """The units that are left to take."""

    def take(self, count: int, *, is_new: bool) -> list[Unit]:
        """Up to `count` units, for a worker that `is_new` if it has had none. One that gets none is replaced."""

    def give_back(self, units: Sequence[Unit]) -> None:
        """Units that were taken, or parts that were cut off them."""

    def settle(self, units: Sequence[Unit]) -> None:
        """Note that these units are committed."""

    def work(self, unit: Unit) -> Work: ...


class Backlog:
    """A fixed list of inputs, in order. With `parts`, each is divided into so many from the start."""

    is_open = False

    def __init__(self, places: Ints, tally: Tally, describe: Callable[[int], Work], parts: Ints | None = None) -> None:
        self.inputs = len(places)
        self.is_divided = parts is not None
        self.tally = tally
        self._untaken = places
        self._describe = describe
        self._returned: deque[Unit] = deque()
        self._suspects: deque[Work] = deque()  # for new workers only, so that no earlier leak counts against them
        if parts is not None:
            self._untaken = places[:0]
            self.give_back([part for pair in zip(places.tolist(), parts.tolist()) for part in self._divided(*pair)])
        tally.add(self._untaken)

    def _divided(self, place: int, parts: int) -> list[Work]:
        work = self._describe(place)
        bounds = [WHOLE * number // parts for number in range(parts + 1)]
        return [work._replace(part=part) for part in map(Part, bounds, bounds[1:])]

    def __len__(self) -> int:
        return len(self._suspects) + len(self._returned) + len(self._untaken)

    def take(self, count: int, *, is_new: bool) -> list[Unit]:
        units: list[Unit]
        if is_new and self._suspects:
            units = [self._suspects.popleft()]
        else:
            units = [self._returned.popleft() for _ in range(min(count, len(self._returned)))]
            fresh = count - len(units)
            units += self._untaken[:fresh].tolist()
            self._untaken = self._untaken[fresh:]
        self.tally.remove(units)
        return units

    def give_back(self, units: Sequence[Unit]) -> None:
        for unit in reversed(units):
            if isinstance(unit, Work) and unit.is_suspect:
                self._suspects.appendleft(unit)
            else:
                self._returned.appendleft(unit)
        self.tally.add(units)

    def settle(self, units: Sequence[Unit]) -> None:
        """Nobody else needs to know."""

    def work(self, unit: Unit) -> Work:
        return self._describe(unit) if isinstance(unit, int) else unit


class OneTask:
    """Work that one worker gets all at once, and that nobody tries again."""

    is_open = False

    def __init__(self, works: Sequence[Work]) -> None:
        self.tally = Tally(np.ones(max([work.place for work in works], default=0) + 1))
        self._units: list[Unit] = list(works)

    def __len__(self) -> int:
        return len(self._units)

    def take(self, count: int, *, is_new: bool) -> list[Unit]:
        units, self._units = self._units, []
        return units

    def give_back(self, units: Sequence[Unit]) -> None:
        """It is dropped."""

    def settle(self, units: Sequence[Unit]) -> None:
        """Nobody else needs to know."""

    def work(self, unit: Unit) -> Work:
        assert isinstance(unit, Work)
        return unit
