"""Computing no further than a task's quota, and telling the supervisor what each input gave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from featcache.causes import Cause
from featcache.format.receipt import UNKNOWN
from featcache.job.api import Skip
from featcache.worker.commit.outbox import Outbox
from featcache.worker.computing import Computer, holds
from featcache.worker.listing import Enough, ListedSample, Listing
from featcache.worker.mode import Surroundings
from featcache.worker.parts import Todo
from featcache.worker.protocol import WRITE, Work, Yielded


class LimitedComputer(Computer):
    """A sample counts whether it is computed now or stored already. So does a failure, past the `spare` ones."""

    _outbox: Outbox

    def __init__(self, around: Surroundings, outbox: Outbox, todo: Todo, spare: int) -> None:
        super().__init__(around, outbox, todo)
        self._spare = spare
        self._begin_task()

    def _begin_task(self) -> None:
        self._given: Counter[int] = Counter()  # samples, by the input's place
        self._failed: Counter[int] = Counter()
        self._all_given = 0
        self._all_failed = 0
        self._is_spent = False

    def run(self, works: Iterable[Work]) -> None:
        self._begin_task()
        super().run(self._within_quota(works))
        if self._is_spent:
            self._outbox.commit(wait=True)  # a journal has no record of a pause

    def _within_quota(self, works: Iterable[Work]) -> Iterator[Work]:
        for work in works:
            if self._has_spent(work):
                self._visitor.visit(work._replace(fetch=False, killers={}), lambda work, _: self._pause(work, None))
            else:
                yield work
            self._batcher.in_turn(self._tell, work.place)

    def _tell(self, place: int) -> None:
        self._around.channel.send(Yielded(place, self._given[place], self._failed[place], self._is_spent))

    def _has_spent(self, work: Work) -> bool:
        if self._counted >= work.quota and not self._is_spent:
            self._batcher.flush()  # which may skip some
            self._is_spent = self._counted >= work.quota
        return self._is_spent

    @property
    def _counted(self) -> int:
        return self._all_given + max(0, self._all_failed - self._spare)

    def _count(self, work: Work, samples: int, failed: int = 0) -> None:
        self._given[work.place] += samples
        self._failed[work.place] += failed
        self._all_given += samples
        self._all_failed += failed

    def _samples(self, work: Work, value: object, *, may_leave: bool) -> Iterator[ListedSample]:
        self._count(work, -self._given[work.place], -self._failed[work.place])  # if it begins again
        if not self._stages.lists_cheaply:
            yield from self._generated(work, value)
            return
        last = None
        for sample in super()._samples(work, value, may_leave=may_leave):
            if not self._has_spent(work):
                self._count(work, work.chosen is None or holds(work.chosen, sample.position))
                yield sample
                last = sample
            elif work.chosen is None:  # with a selection, only the whole listing shows that it is the chosen one
                self._pause(work, last)
                raise Enough

    def _generated(self, work: Work, value: object) -> Iterator[ListedSample]:
        """A generator is paused as soon as the quota is met, since its next step would compute. A list is all kept."""
        listing = Listing(self._around, work, value, self._glimpses)
        for sample in listing.samples():
            self._count(work, work.chosen is None or holds(work.chosen, sample.position))
            yield sample
            if listing.size == UNKNOWN and self._has_spent(work):
                self._pause(work, sample)
                raise Enough

    def _pause(self, work: Work, last: ListedSample | None) -> None:
        self._slot.stage = WRITE
        self._outbox.pause(work, last)

    def leave_out(self, work: Work, sample: ListedSample, producer: int, error: BaseException) -> None:
        super().leave_out(work, sample, producer, error)
        self._count(work, -1, not isinstance(error, Skip))

    def _fail_input(self, work: Work, cause: Cause) -> None:
        self._batcher.flush()
        super()._fail_input(work, cause)
        self._count(work, -self._given[work.place], 1 - self._failed[work.place])
