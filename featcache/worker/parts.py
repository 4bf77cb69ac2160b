"""Sharing work with other workers: giving back the end of a task, and cutting an input into parts."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from time import perf_counter
from typing import NamedTuple, NoReturn

import numpy as np

from featcache.format.receipt import UNKNOWN
from featcache.ledger.spans import Spans
from featcache.progress import say
from featcache.units import show_text
from featcache.worker.channel import WorkerChannel
from featcache.worker.glimpse import Glimpses
from featcache.worker.listing import ListedSample, Listing
from featcache.worker.mode import InputFailed, Surroundings
from featcache.worker.protocol import (
    ALL,
    WHOLE,
    Bounds,
    Counted,
    CountNow,
    Cut,
    GaveBack,
    Idle,
    Part,
    Recall,
    Unrepeatable,
    Work,
)
from featcache.worker.traces import kept_state, traces_of

SHORTEST_PART = 0.25  # seconds. An input is not counted either until it has taken this long.
_CHEAP_LISTING = 0.25  # of the time spent on an input; above it, the input is not listed again to count it
_WORTH_A_LOOK = 0.02  # seconds that an input has taken before the job's state is looked at
_STATEFUL = "the job's attributes or globals change from one sample to the next"
_IF_SO = (
    "If a sample depends on those before it, its values are wrong. In that case, write the job as one function that "
    "yields an input's samples in order, and build with --rebuild."
)
_COMPARED = 64  # the first samples of a listing that only counts, which the next listing must repeat

_Digests = dict[int, tuple[int, int]]  # some samples' `listing` and `pairing`, by position


class Todo:
    """What a worker has not begun of its task. The job's thread takes from the front, the listener from the back."""

    def __init__(self, channel: WorkerChannel) -> None:
        self.request: Recall | CountNow | None = None  # for the job's thread, between two samples
        self._channel = channel
        self._works: deque[Work] = deque()
        self._lock = threading.Lock()  # after an Idle, the supervisor would take a GaveBack for the next task's

    def fill(self, works: list[Work]) -> Iterator[Work]:
        """Returns those that are not given back, as they are wanted. The first never is."""
        self.request = None
        self._works.extend(works[1:])
        return chain(works[:1], self._rest())

    def _rest(self) -> Iterator[Work]:
        with suppress(IndexError):
            while True:
                yield self._works.popleft()

    def answer(self, recall: Recall) -> None:
        with self._lock:
            given = 0
            with suppress(IndexError):
                for _ in range(math.ceil(len(self._works) * recall.share)):
                    self._works.pop()
                    given += 1
            is_promised = isinstance(waiting := self.request, Recall) and waiting.is_for_others
            if given:
                self._channel.send(GaveBack(given, recall.is_for_others))
            elif recall.parts and (recall.is_for_others or not is_promised):
                self.request = recall

    def say_idle(self) -> None:
        with self._lock:
            self._channel.send(Idle())


class Costs(NamedTuple):
    """Seconds, as measured on one input."""

    sample: float  # to compute one
    listing: float  # to list all, which whoever takes a part must do


def cuts_of(work: Work, count: int, position: int, pace: Costs, recall: Recall) -> list[int]:
    """Where the parts begin that are worth giving away of what `work` has from `position` on, in WHOLEths."""
    lacking = _lacking(work, position, min(count, work.part.positions(count)[1]))
    left = lacking.length
    seconds = left * pace.sample * recall.share
    parts = min(recall.parts, left - 1, int((seconds - recall.delay) / (SHORTEST_PART + 2 * pace.listing)))
    if parts < 1:
        return []
    each = recall.share / recall.parts
    kept = 1 - recall.share
    shares = (kept + each * np.arange(parts)) / (kept + each * parts)
    ranks = np.clip(np.round(shares * left).astype(np.int64), 1, left - 1)
    cuts = sorted({first * WHOLE // count for first in lacking.points_at(ranks).tolist()})
    return [cut for cut in cuts if Part(cut, WHOLE).positions(count)[0] > position]


def _lacking(work: Work, first: int, end: int) -> Spans:
    def spans(bounds: Bounds) -> Spans:
        return Spans.of(np.array(bounds[::2], np.int64), np.array(bounds[1::2], np.int64))

    wanted = Spans.between(max(first, work.cursor), end)
    if work.chosen is not None:
        wanted &= spans(work.chosen)
    held = wanted
    for bounds in work.held or [[]]:
        held &= spans(bounds)
    return wanted & ~held


class Cutter:
    """Gives the samples of a part, and between two of them answers a recall by making the part shorter.

    Every part is listed to its input's end, so the receipts show whether all workers saw the same samples.
    """

    def __init__(
        self,
        around: Surroundings,
        todo: Todo,
        glimpses: Glimpses,
        flush: Callable[[], None],
        leave: Callable[[], NoReturn],
    ) -> None:
        self.last: ListedSample | None = None  # of the input, in the part or not
        self._around = around
        self._slot = around.slot
        self._todo = todo
        self._glimpses = glimpses
        self._flush = flush
        self._leave = leave
        self._has_told = False
        self._first_traces = traces_of(around.stages.job) if around.stages.can_split else []

    def samples(self, work: Work, value: object, *, may_cut: bool) -> Iterator[ListedSample]:
        slot, todo, job = self._slot, self._todo, self._around.stages.job
        self.last = None
        began = perf_counter()
        listing = Listing(self._around, work, value, self._glimpses)
        samples = listing.samples()
        with self._around.randomness.watching_listing():
            head = list(islice(samples, 1))
        opening = perf_counter() - began
        samples = chain(head, samples)
        count = listing.size if work.known_count == UNKNOWN else work.known_count
        if count == UNKNOWN and work.part != ALL:
            self._flush()
            digests = {sample.position: (sample.listing, sample.pairing) for sample in islice(samples, _COMPARED)}
            count, samples = self._count(work, value, listing, digests)
        first, end = work.part.positions(count)
        tell_at = math.inf if listing.size == UNKNOWN else began + SHORTEST_PART
        attempts = looked_at = slot.attempts
        computing = 0.0
        state: list[object] | None = None  # the job's, once it has made whatever it makes at a first sample

        while sample := next(samples, None):
            self.last = sample
            if not first <= sample.position < end:
                continue
            before = perf_counter()
            yield sample
            now = perf_counter()
            computing += now - before
            if now > tell_at:
                tell_at = math.inf
                self._around.channel.send(Counted(slot.unit, count))
            if state is None:
                if now > began + _WORTH_A_LOOK and slot.attempts > attempts:
                    state = kept_state(job)
                    looked_at = slot.attempts
                continue
            request = todo.request
            if work.part.start == 0 and sample.position == end - 1 < count - 1 and kept_state(job) != state:
                self._tell_of_state(f"Warning: {_STATEFUL}, and several workers share {show_text(work.name)}. {_IF_SO}")
            if request is None or slot.attempts == looked_at:
                continue
            todo.request = None
            if kept_state(job) != state:  # a sample may depend on those before it, and listing again may reset that
                if isinstance(request, Recall):
                    self._tell_of_state(f"{show_text(work.name)} is not split among free workers, since {_STATEFUL}.")
                continue
            if not may_cut or self._around.randomness.listing_draws:
                continue
            listed = sample.position + 1
            each_step = (now - began - opening - computing) / listed
            if count == UNKNOWN:
                if now < began + SHORTEST_PART or computing < (1 - _CHEAP_LISTING) * (now - began):
                    continue
                is_alone = isinstance(request, CountNow) and request.is_alone
                if is_alone and traces_of(job) != self._first_traces:
                    continue
                self._flush()
                count, samples = self._count_midway(work, value, listing, sample)
            if isinstance(request, CountNow):
                continue
            pace = Costs(computing / (slot.attempts - attempts), opening + each_step * count)
            if cuts := cuts_of(work, count, listed, pace, request):
                self._around.channel.send(Cut(slot.unit, count, cuts, request.is_for_others))
                work = work._replace(part=Part(work.part.start, cuts[0]))
                first, end = work.part.positions(count)

    def _tell_of_state(self, text: str) -> None:
        if not self._has_told:
            self._has_told = True
            say(text)

    def _count_midway(
        self, work: Work, value: object, listing: Listing, reached: ListedSample
    ) -> tuple[int, Iterator[ListedSample]]:
        """The count, and the samples after `reached`."""
        try:
            count, samples = self._count(work, value, listing, {reached.position: (reached.listing, reached.pairing)})
        except InputFailed:  # it may have needed its samples to be computed. If not, the next worker meets the same.
            self._give_up()
        deque(islice(samples, reached.position + 1), maxlen=0)
        return count, samples

    def _count(
        self, work: Work, value: object, listing: Listing, digests: _Digests
    ) -> tuple[int, Iterator[ListedSample]]:
        """The count, and all samples anew. A job may keep state on itself, so one listing ends before the next."""
        with self._around.randomness.watching_listing(always=True):
            count = listing.count(max(digests, default=-1) + 1)
        self._around.channel.send(Counted(self._slot.unit, count))
        if self._around.randomness.listing_draws:
            self._give_up()
        return count, self._again(work, value, digests, count)

    def _again(self, work: Work, value: object, digests: _Digests, count: int) -> Iterator[ListedSample]:
        listed = 0
        try:
            for sample in Listing(self._around, work, value, self._glimpses).samples():
                if listed in digests and digests[listed] != (sample.listing, sample.pairing):
                    self._give_up()
                listed += 1
                yield sample
        except InputFailed:
            self._give_up()
        if listed != count:
            self._give_up()

    def _give_up(self) -> NoReturn:
        """Counting has changed what this process lists, so a new one goes on, and lists the input only once."""
        self._around.channel.send(Unrepeatable())
        self._leave()
