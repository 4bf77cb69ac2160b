"""Hands out the first inputs, and only as many at once as the limit is likely to need."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from featcache.ledger.spans import Ints
from featcache.pool.backlog import Backlog
from featcache.pool.tally import Tally, Unit
from featcache.worker.protocol import Returned, Work, Yielded

_AT_ONCE = 1 << 16  # inputs


class LeadingInputs(Backlog):
    """`lacking` has, for each of the `places`, how far the inputs before it that are done fall short of the limit.

    What it decides is a guess: the ledger says afterwards whether the limit is reached.
    """

    def __init__(
        self, places: Ints, lacking: Ints, spare: int, tally: Tally, describe: Callable[[int, int], Work]
    ) -> None:
        super().__init__(places, tally, lambda place: describe(place, self._quotas[place]))
        self._lacking = lacking
        self._spare = spare
        self._quotas: dict[int, int] = {}  # of the inputs that are taken and not committed
        self._under_way: set[int] = set()
        self._samples = 0
        self._failed = 0
        self._largest = 1  # the most samples that an input has given
        self._has_enough = False

    def __len__(self) -> int:
        return super().__len__() - len(self._untaken) + self._due()

    @property
    def _next(self) -> int:
        return self.inputs - len(self._untaken)

    @property
    def _counted(self) -> int:
        return self._samples + max(0, self._failed - self._spare)

    def _due(self) -> int:
        """The inputs that are wanted whole even if each is as large as the largest so far; or else one, alone."""
        if self._has_enough or not len(self._untaken) or self._lacking[self._next] <= self._counted:
            return 0
        under_way = len(self._under_way)
        most = min(2 * (self._next - under_way), _AT_ONCE) - under_way  # the first few say little of the rest
        lacking = self._lacking[self._next : self._next + max(0, most)] - self._counted
        due = int((lacking >= self._largest * (under_way + 1 + np.arange(len(lacking)))).sum())
        return due if under_way else max(1, due)

    def take(self, count: int, *, is_new: bool) -> list[Unit]:
        first, places = self._next, self._untaken
        units = super().take(min(count, len(self) - len(self._suspects)), is_new=is_new)
        taken = places[: self._next - first].tolist()
        self._quotas.update(zip(taken, (self._lacking[first : self._next] - self._counted).tolist()))
        self._under_way.update(taken)
        self.is_open = bool(self._under_way)
        return units

    def note(self, yielded: Returned) -> None:
        assert isinstance(yielded, Yielded)
        if yielded.place in self._under_way:  # or it was told before, by a worker that died
            self._under_way.remove(yielded.place)
            self._samples += yielded.samples
            self._failed += yielded.failed
            self._largest = max(self._largest, yielded.samples)
            self._has_enough |= yielded.is_last
            self.is_open = bool(self._under_way)

    def settle(self, units: Sequence[Unit]) -> None:
        for unit in units:
            place = unit if isinstance(unit, int) else unit.place
            self.note(Yielded(place, self._largest, 0, False))  # if its worker has left without a word
            del self._quotas[place]
