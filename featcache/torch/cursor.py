"""Where a job stands in its epochs. A sampler has one cursor, and a loader over that sampler moves the same one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")  # an index, or a batch of them


class Place(NamedTuple):
    """A position in an epoch's sequence. `ranks` is the world size that the epoch began with, which may shape it."""

    epoch: int
    position: int
    ranks: int


@dataclass
class Cursor:
    """For both places, None is the start of `epoch`, whose world size is known only once a pass begins."""

    epoch: int = 0
    resume: Place | None = None  # where the next pass starts
    reached: tuple[int, int, int] | None = None  # what a state saves; a Place would cost five times as much an item
    used: bool = False  # whether a pass has used this epoch since it was set

    def set_epoch(self, epoch: int) -> None:
        """A loaded place is kept if it lies in this epoch."""
        if epoch != self.epoch:
            self.epoch = epoch
            self.resume = None
            self.reached = None
        self.used = False

    def load(self, place: Place, length: int) -> None:
        """Go on from a saved place, in an epoch of this length."""
        if place.position == length and self.epoch == place.epoch + 1:
            # StatefulDataLoader loads late, and would undo the set_epoch that follows a finished epoch.
            place = Place(self.epoch, 0, place.ranks)
        self.epoch = place.epoch
        self.resume = place if place.position else None
        self.reached = self.resume
        self.used = False

    def rewind(self) -> None:
        """A new pass has handed out nothing yet, however far the last one came."""
        self.reached = self.resume

    def advance(self, start: Place, count: int) -> None:
        """The pass that began at `start` has handed out `count` items, over all ranks."""
        epoch, position, ranks = start
        self.reached = (epoch, position + count, ranks)

    def follow(self, start: Place, items: Iterable[Item], stride: int) -> Iterator[Item]:
        """The items, with an advance of `stride` for each. Calling `advance` would make a sampler a third slower."""
        epoch, position, ranks = start
        for item in items:
            position += stride
            self.reached = (epoch, position, ranks)
            yield item

    def spend_resume(self) -> None:
        """A loaded place serves one pass only."""
        self.resume = None

    def use(self, start: Place) -> None:
        """The pass that began at `start` has used its epoch. Another that was set meanwhile is still fresh."""
        self.used = self.epoch == start.epoch
