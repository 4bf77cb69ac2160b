"""The work that this node has claimed, as its supervisor takes it. The coordinator's thread adds and removes some."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from featcache.builder.elastic import line
from featcache.ledger.spans import NO_SPANS, Mask, Spans
from featcache.pool.backlog import Backlog
from featcache.pool.tally import Tally, Unit
from featcache.worker.protocol import WHOLE, Checkpoint, Part, Work

_LEAD_SECONDS = 1.0


class Claimed:
    """`left` is what was to do when the node began. `on_low` is called when more should be claimed soon.

    To the tally, all work that this node's workers have not taken is waiting, whoever has claimed it.
    """

    def __init__(
        self,
        left: Mask,
        tally: Tally,
        describe: Callable[[int], Work],
        on_low: Callable[[], None],
        *,
        resumes_midway: bool = True,
    ) -> None:
        tally.add(np.flatnonzero(left))
        self.tally = tally
        self.is_open = True
        self.lock = threading.RLock()
        self.held = NO_SPANS  # all that it has claimed and not released, done or not
        self.last_end: int | None = None  # of the latest claim
        self.has_uncommitted = False  # set with every unit that is taken, and cleared by whoever watches the workers
        self._left = line.of_inputs(left)
        self._describe = describe
        self._on_low = on_low
        self._resumes_midway = resumes_midway
        self._queue = NO_SPANS  # that no worker has had
        self._taken = 0  # the length of the line that workers have had,
        self._began = time.monotonic()  # since then
        self._returned = Backlog(np.zeros(0, np.int64), tally, describe)

    def __len__(self) -> int:
        queue = self._queue
        return len(self._returned) + int((-(-queue.ends // WHOLE) - queue.starts // WHOLE).sum())

    @property
    def lead(self) -> int:
        """The length of the line that its workers take while a claim is made, with time to spare."""
        return int(self._taken * _LEAD_SECONDS / (time.monotonic() - self._began + _LEAD_SECONDS))

    @property
    def is_low(self) -> bool:
        return len(self) * WHOLE <= self.lead

    def take(self, count: int, *, is_new: bool) -> list[Unit]:
        with self.lock:
            was_low = self.is_low
            units = self._returned.take(count, is_new=is_new) or self._take_queued(count)
            self.has_uncommitted |= bool(units)
        if self.is_low and not was_low:
            self._on_low()
        return units

    def _take_queued(self, count: int) -> list[Unit]:
        units: list[Unit] = []
        reached = 0
        for start, end in zip(self._queue.starts[:count].tolist(), self._queue.ends[:count].tolist()):
            while start < end and len(units) < count:
                place, first = divmod(start, WHOLE)
                last = min(WHOLE, end - place * WHOLE)
                is_whole = last - first == WHOLE
                units.append(place if is_whole else self._describe(place)._replace(part=Part(first, last)))
                self._taken += last - first
                start = reached = place * WHOLE + last
        self._queue &= ~Spans.between(0, reached)
        self.tally.remove(units)
        return units

    def give_back(self, units: Sequence[Unit]) -> None:
        with self.lock:
            self._returned.give_back(units if self._resumes_midway else list(map(_begun_anew, units)))

    def settle(self, units: Sequence[Unit]) -> None:
        """They stay claimed."""

    def work(self, unit: Unit) -> Work:
        return self._describe(unit) if isinstance(unit, int) else unit

    def add(self, claim: Spans, free: Spans) -> None:
        """What is `free` of a claim is to do."""
        with self.lock:
            self.held |= claim
            self._queue |= claim & free
            self.last_end = claim.ends.item(-1) if len(claim.ends) else None

    def keep_only(self, left: Spans) -> None:
        """The rest is done. It stays claimed, since not every node has read the receipts that say so."""
        with self.lock:
            self._queue &= left

    def withdraw_from(self, others: Spans) -> None:
        """Another node has claimed it too. If that one withdraws as well, it is free again."""
        with self.lock:
            if (shared := self._queue & others).length:
                self._release(shared)

    def release(self, count: int) -> Spans:
        """Gives up so many of the units that no worker has, the last ones."""
        with self.lock:
            freed = NO_SPANS
            if count and (queued := self._queue.length):
                start = line.floor(self._queue.point_at(max(0, queued - count * WHOLE)))
                freed = self._queue & ~Spans.between(0, start)
            units = self._returned.take(max(0, count - math.ceil(freed.length / WHOLE)), is_new=False)
            # What has killed a worker stays, since only this node has counted that.
            self._returned.give_back([unit for unit in units if _has_history(unit)])
            units = [unit for unit in units if not _has_history(unit)]
            self.tally.add(units)
            freed |= line.of_units(units)
            if freed.length:
                self._release(freed)
            return freed

    def _release(self, spans: Spans) -> None:
        self._queue &= ~spans
        self.held &= ~spans.bridged(self._left)


def _has_history(unit: Unit) -> bool:
    return isinstance(unit, Work) and bool(unit.suspects or unit.killers or unit.singly)


def _begun_anew(unit: Unit) -> Unit:
    """A generator whose worker died midway runs again under another origin, so that the two runs do not mix."""
    if isinstance(unit, int) or not unit.cursor or unit.held is not None:
        return unit
    return unit._replace(origin=int.from_bytes(os.urandom(7), "little"), checkpoint=Checkpoint(), cursor=0)
