"""How far a run has come, in samples: counted where their number is known, and else guessed from inputs' weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

from featcache.format.receipt import UNKNOWN
from featcache.ledger.spans import Ints
from featcache.worker.protocol import WHOLE, Work

# A worker may hold tens of thousands of uncommitted inputs, so each is only its place until its Work is changed.
Unit = Union[int, Work]
_OVERRUN = 0.1  # of an input's samples so far: the least that it is taken to have left while its count is unknown


class Portions(NamedTuple):
    """Some units, as their inputs and how much each is of its input."""

    places: Ints
    shares: NDArray[np.float64]

    @classmethod
    def of(cls, units: Sequence[Unit] | Ints) -> Portions:
        if isinstance(units, np.ndarray) or set(map(type, units)) <= {int}:
            return cls(np.asarray(units, np.int64), np.ones(len(units)))
        places = [unit if isinstance(unit, int) else unit.place for unit in units]
        shares = [1.0 if isinstance(unit, int) else share_left(unit) for unit in units]
        return cls(np.array(places, np.int64), np.array(shares))

    def between(self, start: int, end: int | None = None) -> Portions:
        return Portions(self.places[start:end], self.shares[start:end])


def share_left(work: Work) -> float:
    start = max(work.part.start / WHOLE, work.cursor / work.known_count if work.known_count > 0 else 0)
    return max(0.0, work.part.end / WHOLE - start)


class UnderWay(NamedTuple):
    """A worker's task."""

    portions: Portions
    at: int  # the one that it works on,
    attempts: int  # and how many samples of that it has dealt with


class Tally:
    """A source tells it what waits there, with `add` and `remove`. The supervisor tells it the rest.

    Each column has a row for every input of the plan: its guessed cost, its samples or UNKNOWN, and how many of those
    earlier runs have dealt with.
    """

    def __init__(self, weights: NDArray[np.float64], counts: Ints | None = None, held: Ints | None = None) -> None:
        self._weights = weights
        self._counts = np.full(len(weights), UNKNOWN) if counts is None else counts.copy()
        self._held = np.zeros(len(weights), np.int64) if held is None else held
        self._waiting = np.zeros(len(weights))  # the share of each input that is in the source
        self._waiting_samples = 0.0  # of those whose count is known,
        self._waiting_weight = 0.0  # and of the others
        self._density = 0.0  # samples for each unit of weight, as last estimated
        is_counted = self._counts != UNKNOWN
        self._counted_samples = float(self._counts[is_counted].sum())
        self._seen_weight = float(weights[is_counted].sum())  # of those, and of all that this run has finished

    def add(self, units: Sequence[Unit] | Ints) -> None:
        """They have come into the source."""
        self._shift(Portions.of(units), 1)

    def remove(self, units: Sequence[Unit] | Ints) -> None:
        """They have left it, for a worker or for another node."""
        self._shift(Portions.of(units), -1)

    def _shift(self, portions: Portions, sign: int) -> None:
        np.add.at(self._waiting, portions.places, sign * portions.shares)
        samples, weight = self._load(portions)
        self._waiting_samples += sign * samples
        self._waiting_weight += sign * weight

    def _load(self, portions: Portions) -> tuple[float, float]:
        """The samples that are known to be left, and the weight of the inputs that have no count."""
        places, shares = portions
        counts = self._counts[places]
        samples = (np.maximum(counts, 0) - self._held[places]) * shares
        return float(samples.sum()), float((self._weights[places] * shares)[counts == UNKNOWN].sum())

    def _weigh(self, portions: Portions) -> float:
        return float((self._weights[portions.places] * portions.shares).sum())

    def note_count(self, place: int, count: int) -> None:
        if self._counts[place] == UNKNOWN:
            self._counts[place] = count
            self._counted_samples += count
            self._seen_weight += self._weights.item(place)
            self._waiting_samples += self._waiting.item(place) * count
            self._waiting_weight -= self._waiting.item(place) * self._weights.item(place)

    def note_finished(self, portions: Portions) -> None:
        self._seen_weight += self._weigh(portions)

    def lacks_count(self, task: UnderWay) -> bool:
        """Whether nothing tells how many samples the present input has, or it has far more than was guessed."""
        _, weight = self._load(task.portions.between(task.at, task.at + 1))
        return weight > 0 and task.attempts > 2 * self._density * weight

    def fraction(self, attempts: int, tasks: Sequence[UnderWay]) -> float:
        """Of the run's work, given the samples dealt with so far. 0 while nothing tells."""
        seen_weight = self._seen_weight + sum(self._weigh(task.portions.between(0, task.at)) for task in tasks)
        if not seen_weight:
            return 0.0
        seen_samples = self._counted_samples + attempts - sum(task.attempts for task in tasks)
        density = self._density = max(seen_samples, 1) / seen_weight
        left = max(0.0, self._waiting_samples + density * self._waiting_weight)
        for task in tasks:
            samples, weight = self._load(task.portions.between(task.at, task.at + 1))
            left += max(samples + density * weight - task.attempts, _OVERRUN * task.attempts if weight else 0)
            samples, weight = self._load(task.portions.between(task.at + 1))
            left += max(0.0, samples + density * weight)
        done = attempts if seen_samples > 0 else attempts + 1  # inputs without any sample are progress too
        return done / (done + left) if done + left else 1.0
