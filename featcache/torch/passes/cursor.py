"""Where a job stands in its epochs. A sampler has one cursor, and a loader over that sampler moves the same one.

A pass that is dropped after its first batch is a look. One rank may take a look alone, also in the middle of another
pass, so a look uses up no epoch and no loaded place, and does not hide how far the other pass has come.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")  # an index, or a batch of them

FREE_LOOKS = 3  # More looks than this in a row are a training loop that calls next(iter(loader)) at each step.


class Place(NamedTuple):
    """A position in an epoch's sequence. `ranks` is the world size that the epoch began with, which may shape it."""

    epoch: int
    position: int
    ranks: int


class Advance:
    """How far one pass has come, in steps: a step is a batch on every rank."""

    def __init__(self, start: Place, stride: int, steps: int, iterator: object) -> None:
        self.start = start
        self.stride = stride  # items a step, over all ranks
        self.steps = steps
        self.iterator = weakref.ref(iterator)
        self.taken = 0  # steps handed to training
        self.behind = 0  # steps from `start` that a resume may leave out
        self.ended = False

    @property
    def is_running(self) -> bool:
        return not self.ended and self.iterator() is not None

    def refresh(self, cursor: Cursor) -> None:
        """Catch up with an iterator that does not tell the cursor of each step."""


@dataclass
class Cursor:
    """For both places, None is the start of `epoch`, whose world size is known only once a pass begins."""

    epoch: int = 0
    resume: Place | None = None  # where the next pass starts
    reached: tuple[int, int, int] | None = None  # what a state saves; a Place would cost five times as much an item
    used: bool = False  # whether a pass has used this epoch since it was set
    chosen: bool = False  # whether anybody has ever set an epoch or loaded a place
    looks: int = 0  # passes begun since an epoch was last set or used
    counts: set[int] = field(default_factory=set)  # accelerate's or Fabric's next pass number, unless a user sets it
    lead: Advance | None = None  # the pass that `reached` belongs to
    watched: list[Advance] = field(default_factory=list)  # the passes that need a `refresh`

    @property
    def running(self) -> Advance | None:
        """The pass that is under way."""
        return self.lead if self.lead and self.lead.is_running else None

    @property
    def counts_a_look(self) -> bool:
        """Whether `reached` lies behind the one batch of a dropped pass, which training may not have had."""
        return bool(self.lead and not self.running and self.lead.taken == self.lead.behind == 1 < self.lead.steps)

    def refresh(self) -> None:
        for progress in self.watched:
            progress.refresh(self)
        self.watched = [progress for progress in self.watched if progress.is_running]

    def set_epoch(self, epoch: int) -> None:
        """A loaded place is kept if it lies in this epoch."""
        self.refresh()
        if epoch != self.epoch:
            self._go_to(epoch, None)
        self.used = False
        self.chosen = True
        self.looks = 0

    def load(self, place: Place, length: int) -> None:
        """Go on from a saved place, in an epoch of this length."""
        self.refresh()
        if place.position == length and self.epoch == place.epoch + 1:
            # StatefulDataLoader loads late, and would undo the set_epoch that follows a finished epoch.
            place = Place(self.epoch, 0, place.ranks)
        self._go_to(place.epoch, place if place.position else None)
        self.set_epoch(place.epoch)

    def _go_to(self, epoch: int, resume: Place | None) -> None:
        self.epoch = epoch
        self.resume = resume
        self.reached = resume
        self.lead = None

    def next_epoch(self) -> None:
        self.epoch += 1
        self.resume = None
        self.used = False
        self.rewind()

    def rewind(self) -> None:
        """A new pass has handed out nothing yet, however far the last one came."""
        if not self.running:
            self.reached = self.resume
            self.lead = None

    def advance(self, progress: Advance) -> None:
        """A pass has handed out more."""
        if progress.taken > 1 or not self.running:
            epoch, position, ranks = progress.start
            self.reached = (epoch, position + progress.behind * progress.stride, ranks)
            self.lead = progress
        if progress.taken > 1 or progress.steps == 1:
            self.use(progress.start.epoch)

    def follow(self, start: Place, items: Iterable[Item], stride: int) -> Iterator[Item]:
        """A pass whose batches nobody counts: each item is taken as trained on, and the last uses the epoch."""
        self.resume = None
        epoch, position, ranks = start
        for item in items:
            position += stride
            self.reached = (epoch, position, ranks)
            yield item
        self.use(epoch)

    def use(self, epoch: int) -> None:
        """A pass has used this epoch. Another that was set meanwhile is still fresh."""
        if self.epoch == epoch:
            self.resume = None
            self.used = True
            self.looks = 0

    def finish(self, progress: Advance) -> None:
        """A pass has run to its end, in a loader whose next pass is the next epoch."""
        progress.ended = True
        self.looks = 0
        if self.epoch == progress.start.epoch:
            self.next_epoch()
        elif self.lead is progress:
            self.rewind()
