"""Lists each input, computes the samples that are lacking, and hands them to an outbox."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NoReturn, Protocol

from featcache.causes import Cause, cause_of
from featcache.errors import Error, GivesMany
from featcache.format.encoding.columns import FEWEST_TOGETHER, Columns, columns_of
from featcache.format.receipt import ALL_PRODUCERS
from featcache.format.shard_writer import Features, copied
from featcache.job.api import Skip
from featcache.job.blocks import Skipped
from featcache.job.describe.buffers import BufferWatch
from featcache.worker.batching import Batcher
from featcache.worker.gathering import bursts
from featcache.worker.glimpse import Glimpses
from featcache.worker.listing import Enough, ListedSample, Listing, Relisted, Retagged
from featcache.worker.mode import InputFailed, Surroundings, Visitor
from featcache.worker.parts import Cutter, Todo
from featcache.worker.protocol import COMPUTE, LIST, WRITE, Bounds, Checkpoint, Order, Slot, Work, Writing
from featcache.worker.traces import kept_state

_CHANGED = Cause(
    "This input now lists other samples than the job's `select` chose from. `samples` must list the same ones each "
    "time. If the input itself has changed, run `featcache plan --save` or the build again."
)


def holds(bounds: Bounds, position: int) -> bool:
    return bisect_right(bounds, position) % 2 == 1


def is_own(work: Work, position: int) -> bool:
    """Whether a sample of the worker's part is still to be dealt with."""
    return position >= work.cursor and (work.chosen is None or holds(work.chosen, position))


class Destination(Protocol):
    """Where results go: an `Outbox`, or back to the supervisor."""

    def add(
        self, work: Work, sample: ListedSample, producers: tuple[int, ...], features: Sequence[Features]
    ) -> None: ...
    def add_columns(self, work: Work, samples: Sequence[ListedSample], columns: Columns) -> None: ...
    def begin(self, work: Work) -> None: ...
    def add_tags(self, work: Work, sample: ListedSample) -> None: ...
    def leave_out(self, work: Work, sample: ListedSample, producer: int, cause: Cause, *, failed: bool) -> None: ...
    def close(self, work: Work, last: ListedSample | None) -> None: ...
    def fail(self, work: Work, cause: Cause) -> None: ...
    def commit(self, *, wait: bool = False) -> None: ...
    def seal(self) -> None: ...


class _Stopwatch:
    """Times one input."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._is_first = True
        self._before = time.perf_counter_ns()

    def note_sample(self) -> None:
        now = time.perf_counter_ns()
        if not self._is_first:
            self._slot.per_sample_ns += now - self._before
        elif self._slot.warm_up_ns:
            self._slot.per_input_ns += now - self._before
        else:
            self._slot.warm_up_ns = now - self._before
        self._before = now
        self._is_first = False

    def note_end(self) -> None:
        self._slot.per_input_ns += time.perf_counter_ns() - self._before


class Computer:
    def __init__(self, around: Surroundings, outbox: Destination, todo: Todo) -> None:
        self._around = around
        self._stages = around.stages
        self._slot = around.slot
        self._max_samples = around.greeting.max_samples
        self._all_producers = tuple(range(len(around.stages.producers)))
        purpose = around.greeting.config.purpose
        self._is_timed = isinstance(purpose, Writing) and purpose.is_timed
        is_unhindered = isinstance(purpose, Writing) and not purpose.is_timed and purpose.spare_failures is None
        self._gathers = is_unhindered and not around.stages.lists_cheaply
        self._visitor = Visitor(around)
        self._outbox = outbox
        self._glimpses = Glimpses()
        self._buffers = BufferWatch(around.stages.job) if around.greeting.number == 0 else None  # one warning is enough
        self._batcher = Batcher(around, self)
        self._randomness = around.randomness
        self._cutter = Cutter(around, todo, self._glimpses, self._batcher.flush, self._leave)

    def run(self, works: Iterable[Work]) -> None:
        for work in works:
            try:
                self._visitor.visit(work, self._build_copy if work.fetch else self._build)
            except InputFailed as failure:
                self._fail_input(work, failure.cause)
            if self._buffers:
                self._buffers.note_end_of_input()
            if self._slot.order or self._slot.computed >= self._max_samples:
                self._obey(may_leave=True)
        self._batcher.flush()

    def commit(self, *, final: bool) -> None:
        if final:
            self._outbox.seal()
        else:
            self._outbox.commit()

    def _obey(self, *, may_leave: bool) -> None:
        slot = self._slot
        slot.stage = WRITE
        while slot.order == Order.HOLD:
            time.sleep(0.01)
        if slot.order == Order.STOP:
            self._around.leave()
        if may_leave and (slot.order == Order.RETIRE or slot.computed >= self._max_samples):
            self._leave()

    def _leave(self) -> NoReturn:
        self._batcher.flush()
        self._around.leave()

    def _build_copy(self, work: Work, value: object) -> None:
        try:
            self._build(work, value)
        finally:
            self._batcher.flush()  # while the local copy still exists

    def _build(self, work: Work, value: object) -> None:
        try:
            try:
                if work.checkpoint.listed > work.cursor and self._stages.lists_cheaply:
                    work = self._checked(work, value)
                # Where listing is the work, whoever went on from its middle would have to do it all again.
                self._walk(work, value, may_leave=self._stages.lists_cheaply)
            except Relisted:
                work = work.restarted()
                # It may list otherwise every time, so whoever went on from its middle would start again, for ever.
                self._walk(work, value, may_leave=self._stages.lists_cheaply and work.restarts < 2)
        except InputFailed as failure:
            self._fail_input(work, failure.cause)
        except Enough:
            pass

    def _checked(self, work: Work, value: object) -> Work:
        """List up to the checkpoint before computing, so that a changed listing adds nothing to the old revision."""
        before = kept_state(self._stages.job) if self._stages.can_split else None
        listing = Listing(self._around, work, value, self._glimpses)
        mismatch = None
        try:
            for sample in listing.samples():
                if sample.position >= work.checkpoint.listed:
                    break
        except Relisted as error:
            mismatch = type(error)
        if before is not None and kept_state(self._stages.job) != before:
            self._leave_if_used_up(work, value, listing.first)
        if mismatch is Retagged and work.may_retag:
            return self._checked(work.retagged(), value)
        if mismatch:
            raise mismatch
        return work

    def _leave_if_used_up(self, work: Work, value: object, first: int | None) -> None:
        """A `samples` that remembers what it has listed, as to drop duplicates, would now leave all that out.

        Such an input begins again in a new worker, which lists it only once.
        """
        again = Listing(self._around, work._replace(checkpoint=Checkpoint()), value, self._glimpses)
        next(again.samples(), None)
        if again.first != first:
            self._batcher.flush()
            self._outbox.begin(work.restarted())
            self._leave()

    def _samples(self, work: Work, value: object, *, may_leave: bool) -> Iterator[ListedSample]:
        if self._stages.can_split:
            return self._cutter.samples(work, value, may_cut=may_leave)
        return Listing(self._around, work, value, self._glimpses).samples()

    def _walk(self, work: Work, value: object, *, may_leave: bool) -> None:
        slot = self._slot
        lacks_all = not (work.held or work.cursor) and work.chosen is None
        is_plain = not (work.killers or work.suspects or self._stages.batch_size)
        if self._gathers and is_plain and lacks_all and not work.retags:
            self._walk_in_bursts(work, value)
            return
        samples = self._samples(work, value, may_leave=may_leave)
        take = self.compute if is_plain else self._take
        sample = None
        watch = _Stopwatch(slot) if self._is_timed else None
        for sample in samples:
            if work.retags and is_own(work, sample.position) and type(sample.data) is not Skipped:
                self._batcher.in_turn(self._outbox.add_tags, work, sample)
            producers = self._all_producers if lacks_all else self._lacking(work, sample.position)
            if not producers:
                continue
            if type(sample.data) is Skipped:
                self._skip(work, sample)
            else:
                take(work, sample, producers)
            if watch:
                watch.note_sample()
            if slot.order or slot.computed >= self._max_samples:
                self._obey(may_leave=may_leave)
        if watch:
            watch.note_end()
        last = self._cutter.last if self._stages.can_split else sample
        if work.chosen_from not in (None, last.listing if last else 0):
            raise InputFailed(_CHANGED)
        self._batcher.in_turn(self._outbox.close, work, last)

    def _walk_in_bursts(self, work: Work, value: object) -> None:
        """`_walk` for a job whose listing computes the samples, when all of them are wanted and none is a suspect."""
        slot = self._slot
        last = None
        for samples in bursts(Listing(self._around, work, value, self._glimpses), slot):
            if len(samples) >= FEWEST_TOGETHER and (columns := columns_of([sample.data for sample in samples])):
                self.add_columns(work, samples, columns)
            else:
                for sample in samples:
                    slot.stage = LIST  # a value may be made only as it is flattened, as an image is decoded
                    slot.position = sample.position
                    slot.step += 1
                    if type(sample.data) is Skipped:
                        self._skip(work, sample)
                    else:
                        self.compute(work, sample, self._all_producers)
            last = samples[-1]
            if slot.order:
                self._obey(may_leave=False)
        self._batcher.in_turn(self._outbox.close, work, last)

    def _skip(self, work: Work, sample: ListedSample) -> None:
        self.leave_out(work, sample, ALL_PRODUCERS, Skip(sample.data.reason))

    def _lacking(self, work: Work, position: int) -> tuple[int, ...]:
        """The producers that are to compute a sample here."""
        if not is_own(work, position):
            return ()
        if work.held is None:
            return self._all_producers
        return tuple([number for number, held in enumerate(work.held) if not holds(held, position)])

    def _take(self, work: Work, sample: ListedSample, producers: tuple[int, ...]) -> None:
        if sample.position in work.killers:
            self.leave_out(work, sample, ALL_PRODUCERS, Error(work.killers[sample.position]))
        elif sample.position in work.suspects:
            self._try_suspect(work, sample, producers)
        elif not self._stages.batch_size:
            self.compute(work, sample, producers)
        elif work.singly or self._batcher.goes_singly:
            self._batcher.flush()
            self.compute(work, sample, producers)
        else:
            self._batcher.add(work, sample)

    def _try_suspect(self, work: Work, sample: ListedSample, producers: tuple[int, ...]) -> None:
        """A sample that killed a worker once is tried as a new worker's first, and committed before the next."""
        if self._batcher.samples or self._slot.attempts:
            self._leave()
        self.compute(work, sample, producers)
        self._outbox.commit(wait=True)

    def compute(self, work: Work, sample: ListedSample, producers: tuple[int, ...]) -> None:
        slot = self._slot
        features: list[Features] = []
        for producer in producers:
            if self._stages.lists_cheaply:
                slot.stage = COMPUTE
                slot.position = sample.position
                slot.step += 1
                self._randomness.key = sample.key
                if self._randomness.is_seeded:
                    self._randomness.seed_globals()
            try:
                if features:  # the next feature may fill the same buffers
                    features[-1] = copied(features[-1])
                features.append(self._stages.produce(producer, sample.data, sample))
            except BaseException as error:
                self.leave_out(work, sample, producer, error)
                return
        slot.stage = WRITE
        self._outbox.add(work, sample, producers, features)
        slot.computed += 1

    def add(self, work: Work, sample: ListedSample, producers: tuple[int, ...], features: list[Features]) -> None:
        self._slot.stage = WRITE
        self._outbox.add(work, sample, producers, features)
        self._slot.computed += 1

    def add_columns(self, work: Work, samples: list[ListedSample], columns: Columns) -> None:
        self._slot.stage = WRITE
        self._outbox.add_columns(work, samples, columns)
        self._slot.computed += len(samples)

    def leave_out(self, work: Work, sample: ListedSample, producer: int, error: BaseException) -> None:
        if type(error) is GivesMany:
            self._around.abort(error)
        failed = not isinstance(error, Skip)
        if failed:
            self._around.caught(error)
        self._slot.stage = WRITE
        cause = cause_of(error) if failed else Cause(str(error)[:1000])
        self._batcher.in_turn(partial(self._outbox.leave_out, work, sample, producer, cause, failed=failed))
        if failed:
            self._visitor.report(work, sample.key, cause)
        else:
            self._slot.skipped += 1

    def _fail_input(self, work: Work, cause: Cause) -> None:
        self._batcher.in_turn(self._outbox.fail, work, cause)
        self._visitor.report(work, None, cause)
