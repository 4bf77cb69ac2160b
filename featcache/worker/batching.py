"""Gathers samples for `compute_batch`, across inputs, and keeps all that is recorded in its order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol, Union

from featcache.causes import Cause
from featcache.errors import BuildError
from featcache.format.encoding.columns import FEWEST_TOGETHER, MOST_TOGETHER, Columns, columns_of
from featcache.format.shard_writer import Features
from featcache.job.blocks import Deferred, all_at_hand, fresh_copies
from featcache.job.describe.batches import BatchWatch
from featcache.job.results import Miscounted
from featcache.job.stages import Reordered
from featcache.progress import say
from featcache.worker.listing import ListedSample
from featcache.worker.mode import InputFailed, Surroundings
from featcache.worker.protocol import WRITE, Stage, Work

_ONLY_PRODUCER = 0  # a job with `compute_batch` has no separate features
_REUSED = Cause(
    "`samples` yielded the same object as the data of two samples. A batch holds both at once, so the second would "
    "overwrite the first. Yield a new one each time."
)
_REORDERS = (
    "The job changes the order of the batch that it is given. So that no result goes to the wrong sample, it now gets "
    "one sample a call, which may be slower. To keep the batches, sort a copy, and return results in the given order."
)
_DRAWS = (
    "The job draws random numbers while it computes a batch. So that each sample's numbers depend only on its key, "
    "it now gets one sample a call, which may be slower."
)
_RETRIED = (
    "They are now computed one at a time. That is right if it only leaves out bad items. If it packs or splits items, "
    "the cache will be wrong: do that in `samples`."
)


class Recorder(Protocol):
    """Where a batch's samples go."""

    def compute(self, work: Work, sample: ListedSample, producers: tuple[int, ...]) -> None: ...
    def add(self, work: Work, sample: ListedSample, producers: tuple[int, ...], features: list[Features]) -> None: ...
    def add_columns(self, work: Work, samples: list[ListedSample], columns: Columns) -> None: ...
    def leave_out(self, work: Work, sample: ListedSample, producer: int, error: BaseException) -> None: ...


class _Waiting(NamedTuple):
    """Samples of one input, with nothing to record between them."""

    unit: int
    work: Work
    samples: list[ListedSample]


class Batcher:
    def __init__(self, around: Surroundings, recorder: Recorder) -> None:
        self.goes_singly = False  # whether `compute_batch` was seen to need one sample a call
        self._stages = around.stages
        self._slot = around.slot
        self._randomness = around.randomness
        self._caught = around.caught
        self._abort = around.abort
        self._has_miscounted = False
        self._watch = BatchWatch() if around.stages.function_computes and around.greeting.number == 0 else None
        self._recorder = recorder
        self.samples: list[ListedSample] = []
        self._last: _Waiting | None = None  # the last of `_in_order`, while it may grow
        self._in_order: list[Union[_Waiting, Callable[[], None]]] = []  # the samples, and what to record between them

    def add(self, work: Work, sample: ListedSample) -> None:
        is_reused = self.samples and sample.data is self.samples[-1].data
        if is_reused and type(sample.data).__name__ in ("dict", "list", "ndarray"):
            raise InputFailed(_REUSED)
        last = self._last
        if last is None or last.work is not work or len(last.samples) >= MOST_TOGETHER:
            last = self._last = _Waiting(self._slot.unit, work, [])
            self._in_order.append(last)
        last.samples.append(sample)
        self.samples.append(sample)
        if len(self.samples) >= self._stages.batch_size or 0 < self._slot.batch_limit <= len(self.samples):
            self.flush()

    def in_turn(self, record: Callable[..., None], *arguments: object) -> None:
        """Call `record` when the samples that came before it are recorded."""
        if self.samples:
            self._in_order.append(partial(record, *arguments))
            self._last = None
        else:
            self._slot.stage = WRITE
            record(*arguments)

    def flush(self) -> None:
        """Compute the batch, and record all that waited for it."""
        if not self.samples:
            return
        samples, self.samples = self.samples, []
        in_order, self._in_order = self._in_order, []
        self._last = None
        slot = self._slot
        unit = slot.unit
        slot.stage = Stage.BATCH
        slot.step += 1
        self._randomness.key = samples[0].key
        if self._randomness.is_seeded:
            self._randomness.seed_globals()
        before = self._randomness.draws_so_far()
        failure = None
        listed = [sample.data for sample in samples]
        try:
            items = all_at_hand(listed)
            for sample, spare in zip(samples, fresh_copies(items)):
                sample.data = spare  # for a second try, since a job may change its items
            computed = self._stages.compute_batch(items)
            results = iter(computed)
            if self._watch:
                self._watch.note(computed)
        except Reordered:
            self.goes_singly = True
            say(_REORDERS)
        except BaseException as error:
            self._caught(error)
            failure = error
        if isinstance(failure, Miscounted):
            self._on_miscount(failure, len(samples))
        if len(samples) > 1 and self._randomness.draws_so_far() != before:
            self.goes_singly = True
            for sample, data in zip(samples, listed):  # it may be the dataset that has drawn
                sample.data = data.unread() if type(data) is Deferred else sample.data
            say(_DRAWS)
        for step in in_order:
            if not isinstance(step, _Waiting):
                self.in_turn(step)
                continue
            slot.unit = step.unit
            if failure is None and not self.goes_singly:
                self._record(step, list(islice(results, len(step.samples))))
            elif failure and len(samples) == 1:
                self._recorder.leave_out(step.work, samples[0], _ONLY_PRODUCER, failure)
            else:  # one at a time, to find whose fault it was
                for sample in step.samples:
                    self._recorder.compute(step.work, sample, (_ONLY_PRODUCER,))
        slot.unit = unit

    def _on_miscount(self, error: Miscounted, count: int) -> None:
        """Single retries would hide that the job packs its batch, and another batch may have the count by chance."""
        if self._stages.function_computes:
            self._abort(BuildError(f"Stopped: {error}"))
        if count > 1 and not self._has_miscounted:  # release 1 let `compute_batch` drop its bad items
            self._has_miscounted = True
            say(f"Warning: {error} {_RETRIED}")

    def _record(self, waiting: _Waiting, results: list[object]) -> None:
        if len(results) >= FEWEST_TOGETHER and (columns := columns_of(results)):
            self._recorder.add_columns(waiting.work, waiting.samples, columns)
            return
        for sample, result in zip(waiting.samples, results):
            try:
                features = self._stages.accept(result, sample)
            except BaseException as error:
                self._recorder.leave_out(waiting.work, sample, _ONLY_PRODUCER, error)
            else:
                self._recorder.add(waiting.work, sample, (_ONLY_PRODUCER,), [features])
