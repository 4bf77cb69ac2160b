"""A pass that another library's DataLoader makes over one of our samplers: its epoch, and how far training has come.

Workers, and accelerate, draw from a sampler ahead of training. So the progress is read from the DataLoader's iterator.
"""

from __future__ import annotations

import math
import warnings
import weakref
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from featcache.torch.passes import callers
from featcache.torch.passes.cursor import FREE_LOOKS, Advance, Cursor, Place


class _Batching(NamedTuple):
    """What the layers between a sampler and a DataLoader's iterator do."""

    items: int  # of the sampler's, for each batch
    drop_last: bool
    skipped: int  # batches, by accelerate's skip_first_batches or a loaded StatefulDataLoader


def batching_of(iterator: Any, sampler: object) -> _Batching | None:
    """None where the iterator's count of batches does not say how many items lie behind it."""
    if iterator is None:
        return None
    outer = callers.layers(iterator._index_sampler, sampler)[:-1]
    if not outer and type(iterator).__module__ == callers.TORCHDATA:
        return None  # It saves the sampler's state beside each batch as it draws it, and needs that to run ahead.
    items = 1
    skipped = iterator._num_yielded
    for layer in outer:
        if type(layer) is BatchSampler:
            items *= layer.batch_size
        elif callers.is_a(layer, "BatchSamplerShard"):
            items *= 1 if layer.split_batches else layer.num_processes
        elif callers.is_a(layer, "SkipBatchSampler"):
            skipped += layer.skip_batches
        else:
            return None
    return _Batching(items, any(getattr(layer, "drop_last", False) for layer in outer), skipped)


def choose_epoch(cursor: Cursor, sampler: object, counts_epochs: bool) -> None:
    """Before a pass. Under accelerate and Fabric each pass is the next epoch, as in a loader that `counts_epochs`."""
    cursor.refresh()
    if (epoch := callers.trainer_epoch(sampler)) is not None:
        cursor.set_epoch(epoch)
    elif wrapper := callers.wrapper(sampler):
        batching = batching_of(callers.iterator(sampler), sampler)
        if not counts_epochs and batching is None and cursor.looks and wrapper.passes - 1 in cursor.counts:
            cursor.use(cursor.epoch)  # Nothing tells the last pass from a look, and the wrapper has counted it.
        _follow_wrapper(cursor, wrapper, batching)
        if cursor.resume and any(getattr(each, "skip_batches", 0) for each in callers.layers(wrapper.loader, sampler)):
            warnings.warn(
                "This epoch resumes from the loader's saved position, and skip_first_batches then skips as many "
                "batches again, which are lost. With register_for_checkpointing, leave skip_first_batches out.",
                stacklevel=1,
            )
    elif counts_epochs and cursor.used:
        cursor.next_epoch()


def _follow_wrapper(cursor: Cursor, wrapper: callers.Wrapper, batching: _Batching | None) -> None:
    """A wrapper's count is an epoch only where the user has set it.

    Left alone, it starts from 0 after a resume. Fabric's counts looks too, and accelerate's leaves out resumed passes
    and those that were cut short.
    """
    is_set = wrapper.passes not in {0, *cursor.counts}
    cursor.counts = {wrapper.passes}
    if not wrapper.is_accelerate or batching is None:  # Else it goes up only with a finished pass, which a Watch sees.
        cursor.counts.add(wrapper.passes + 1)
    is_resumed = batching is not None and batching.skipped > 0
    if is_set:
        cursor.set_epoch(wrapper.passes)
    elif cursor.used and not is_resumed:
        cursor.next_epoch()
    elif is_resumed and not (cursor.chosen or cursor.used or cursor.epoch):
        warnings.warn(
            "accelerate is resuming in the middle of an epoch, but does not save which epoch, so epoch 0 is assumed. "
            "If it was a later one, some samples are now repeated and others left out. Call "
            "prepared_loader.set_epoch(epoch) first, before any skip_first_batches.",
            stacklevel=1,
        )


def begin_stock_pass(cursor: Cursor, sampler: object, shuffle: bool) -> None:
    """Choose the epoch of a pass that is not our loader's, and say so if it repeats the last one."""
    if not cursor.chosen and (epoch := callers.lightning_epoch()):
        cursor.set_epoch(epoch)
    choose_epoch(cursor, sampler, counts_epochs=False)
    if shuffle and cursor.looks >= FREE_LOOKS:
        warnings.warn(
            "Several passes in a row have begun with the same samples, as next(iter(loader)) does. Keep one iterator "
            "for the epoch: batches = iter(loader), then next(batches). Call sampler.set_epoch(epoch) before each "
            "epoch.",
            stacklevel=1,
        )
        if callers.wrapper(sampler) and not cursor.running:
            cursor.next_epoch()
    elif shuffle and cursor.used and not cursor.running:
        warnings.warn(
            "This sampler is repeating the order of its last pass. Call sampler.set_epoch(epoch) before each "
            "epoch, or use featcache.torch.loader, which does.",
            stacklevel=1,
        )
    cursor.looks += 1
    cursor.rewind()


def rewind(cursor: Cursor, sampler: object) -> None:
    """Another library has asked for an iterator over the sampler."""
    cursor.refresh()
    if _restarts_a_pass(cursor, callers.iterator(sampler)):
        warnings.warn(
            "A pass has begun inside another, as by next(iter(loader)) in mid-epoch. With persistent_workers, torch "
            "then starts the outer pass again, which repeats samples. Use a second loader to look at a batch.",
            stacklevel=1,
        )
        cursor.used = False  # In the next epoch's order, it would also lose some.
    cursor.rewind()


def _restarts_a_pass(cursor: Cursor, iterator: object) -> bool:
    """Only a wrapper shows whether the last pass over the same iterator is still going on, or was left early."""
    last = cursor.lead
    if iterator is None or not isinstance(last, Watch) or last.iterator() is not iterator:
        return False
    return last.call is not None and last.call() is not None and last.taken < last.steps


def is_new_stateful_pass(sampler: object) -> bool:
    """Whether a StatefulDataLoader is drawing for a pass that it has not resumed."""
    iterator = callers.iterator(sampler)
    return type(iterator).__module__ == callers.TORCHDATA and not iterator._num_yielded


def watch(cursor: Cursor, sampler: object, start: Place, count: int, ranks: int) -> Watch | None:
    """Have the cursor follow the DataLoader that draws `count` items on each of `ranks`, where it can."""
    iterator = callers.iterator(sampler)
    batching = batching_of(iterator, sampler)
    if batching is None:
        return None
    progress = Watch(cursor, start, count, ranks, batching, iterator, callers.wrapper(sampler))
    cursor.watched.append(progress)
    return progress


class Watch(Advance):
    """Holds the iterator's attributes and not the iterator, whose end must still stop its workers."""

    def __init__(
        self,
        cursor: Cursor,
        start: Place,
        count: int,
        ranks: int,
        batching: _Batching,
        iterator: object,
        wrapper: callers.Wrapper | None,
    ) -> None:
        self.call = wrapper.call if wrapper else None
        self.accelerate = _Accelerate(wrapper, iterator) if wrapper and wrapper.is_accelerate else None
        self.fetches = self.accelerate.fetches if self.accelerate else 1
        self.skipped = batching.skipped // self.fetches
        items = batching.items * self.fetches
        steps = count // items if batching.drop_last else math.ceil(count / items)
        super().__init__(start, items * ranks, steps - self.skipped, iterator)
        self.iterator = weakref.ref(iterator, lambda _: cursor.refresh())
        self.attributes = vars(iterator)
        self.first = self.attributes["_num_yielded"]
        self.indices = self.attributes["_sampler_iter"]
        self.is_drawn = False  # whether the sampler has given its last item

    def refresh(self, cursor: Cursor) -> None:
        if self.ended:
            return
        # Persistent workers keep their iterator, which gets new indices, and counts from 0, for each pass.
        is_replaced = self.attributes["_sampler_iter"] is not self.indices
        taken = self._last_count() if is_replaced else self._count()
        if taken > self.taken:
            self.taken = taken
            self.behind = self.skipped + taken
            cursor.advance(self)
        if self.call and self._is_finished(has_returned=self.call() is None):
            cursor.finish(self)
            cursor.counts |= {passes + 1 for passes in cursor.counts}
        if self.ended or is_replaced or self.iterator() is None:
            self.ended = True
            self.attributes = {}
            self.indices = None
            self.accelerate = None

    def _count(self) -> int:
        steps = math.ceil(int(self.attributes["_num_yielded"] - self.first) / self.fetches)
        return steps - 1 if self.accelerate and self.accelerate.holds_a_batch else steps

    def _last_count(self) -> int:
        """A wrapper's set_epoch has just caused a refresh. Without one, the sampler's end is all that is known."""
        return self.steps if self.is_drawn and not self.call else self.taken

    def _is_finished(self, has_returned: bool) -> bool:
        if not self.taken:  # skip_first_batches may leave nothing of an epoch.
            return self.steps <= 0 and not self.first and has_returned
        if self.accelerate:
            return self.accelerate.is_finished
        return (has_returned or self.iterator() is None) and self.taken >= self.steps


class _Accelerate:
    """accelerate's loader during one pass."""

    def __init__(self, wrapper: callers.Wrapper, iterator: object) -> None:
        self.passes = wrapper.passes
        self.loader = weakref.ref(wrapper.loader)
        # It must outlive the iterator. One that owns the iterator is not kept, or their workers would never stop.
        owns = wrapper.loader.persistent_workers or type(iterator).__module__ == callers.TORCHDATA
        self.kept = None if owns else wrapper.loader
        # With dispatch_batches, the first process fetches a batch for each process at every step.
        dispatches = callers.is_a(wrapper.loader, "DataLoaderDispatcher")
        splits = getattr(wrapper.loader, "split_batches", False)
        self.fetches = (callers.dealt_among() or 1) if dispatches and not splits else 1

    @property
    def holds_a_batch(self) -> bool:
        """It reads one step ahead, to know the last."""
        return not getattr(self.loader(), "end_of_dataloader", False)

    @property
    def is_finished(self) -> bool:
        return getattr(self.loader(), "iteration", 0) == self.passes + 1
