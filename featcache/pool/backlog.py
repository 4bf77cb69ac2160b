"""The work that no worker has yet, and what comes back when one dies."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Callable, Protocol, Union

import numpy as np
from numpy.typing import NDArray

from featcache.ledger.spans import Ints
from featcache.worker.protocol import Work

# A worker may hold tens of thousands of uncommitted inputs, so each is only its place until its Work is changed.
Unit = Union[int, Work]


class WorkSource(Protocol):
    """Where a supervisor gets its work."""

    def __len__(self) -> int:
        """The units that are left to take."""

    def take(self, count: int, *, is_new: bool) -> list[Unit]:
        """Up to `count` units, for a worker that `is_new` if it has had none."""

    def give_back(self, units: Sequence[Unit]) -> None: ...

    def work(self, unit: Unit) -> Work: ...

    def fraction_done(self, under_way: float) -> float:
        """Given the weight of what is taken and not yet finished."""

    def weigh(self, units: Sequence[Unit]) -> float: ...


class Backlog:
    """A fixed list of inputs, in order. With `stripes`, several workers share each."""

    def __init__(
        self, places: Ints, weights: NDArray[np.float64], describe: Callable[[int], Work], stripes: int = 1
    ) -> None:
        self.inputs = len(places)
        self.is_striped = stripes > 1
        self._untaken = places
        self._weights = weights
        self._describe = describe
        self._returned: deque[Unit] = deque()
        self._suspects: deque[Work] = deque()  # for new workers only, so that no earlier leak counts against them
        self._total_weight = float(weights[places].sum())
        self._weight_left = self._total_weight
        if stripes > 1:
            works = [describe(place) for place in places.tolist()]
            self._returned += [work._replace(stripe=n, stripes=stripes) for n in range(stripes) for work in works]
            self._untaken = places[:0]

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
        self._weight_left -= self.weigh(units)
        return units

    def give_back(self, units: Sequence[Unit]) -> None:
        for unit in reversed(units):
            if isinstance(unit, Work) and unit.is_suspect:
                self._suspects.appendleft(unit)
            else:
                self._returned.appendleft(unit)
        self._weight_left += self.weigh(units)

    def work(self, unit: Unit) -> Work:
        return self._describe(unit) if isinstance(unit, int) else unit

    def fraction_done(self, under_way: float) -> float:
        return max(0.0, 1 - (self._weight_left + under_way) / (self._total_weight or 1))

    def weigh(self, units: Sequence[Unit]) -> float:
        places = [unit if isinstance(unit, int) else unit.place for unit in units]
        stripes = [1 if isinstance(unit, int) else unit.stripes for unit in units]
        return float((self._weights[places] / stripes).sum())


class OneTask:
    """Work that one worker gets all at once, and that nobody tries again."""

    def __init__(self, works: Sequence[Work]) -> None:
        self._units: list[Unit] = list(works)

    def __len__(self) -> int:
        return len(self._units)

    def take(self, count: int, *, is_new: bool) -> list[Unit]:
        units, self._units = self._units, []
        return units

    def give_back(self, units: Sequence[Unit]) -> None:
        """It is dropped."""

    def work(self, unit: Unit) -> Work:
        assert isinstance(unit, Work)
        return unit

    def fraction_done(self, under_way: float) -> float:
        return 0.0 if self._units or under_way else 1.0

    def weigh(self, units: Sequence[Unit]) -> float:
        return len(units)
