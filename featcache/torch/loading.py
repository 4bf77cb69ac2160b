"""The loader: a DataLoader that decodes into the batch, counts epochs, and knows which batches training has seen."""

from __future__ import annotations

import copy
import gc
import itertools
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Protocol

from torch.utils.data import DataLoader

from featcache.dataset import stored
from featcache.errors import UsageError
from featcache.format.chunks.chunk_file import Damage
from featcache.format.chunks.record_batch import Scratch
from featcache.torch.batch import Collator, Names, collate, collator_for
from featcache.torch.budget import BudgetSampler
from featcache.torch.epoch import EpochSampler, whole
from featcache.torch.memory import SHM, SlabReceiver, Slabs, SlabSender
from featcache.torch.passes import ahead
from featcache.torch.passes.agreement import Agreement
from featcache.torch.passes.callers import count_as_done
from featcache.torch.passes.cursor import FREE_LOOKS, Advance, Place
from featcache.torch.passes.foresight import Foreseeing, with_foresight
from featcache.torch.passes.repeats import note_finished
from featcache.torch.passes.watch import choose_epoch
from featcache.torch.sampler import Sampler

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

    from featcache.dataset.dataset import Dataset

Indices = list[int]
_TOGETHER = 8  # samples, from which it pays to decode their records together
_LATEST_CHECK = 100  # the step by which a rank has compared its order with rank 0's


class MapStyle(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


def loader(
    dataset: MapStyle,
    batch_size: int | None = None,
    *,
    shuffle: bool | None = None,
    seed: int | None = None,
    drop_last: bool = False,
    rank: int | None = None,
    num_replicas: int | None = None,
    stack: Names = (),
    pad: Names | Mapping[str, int | Sequence[int]] = (),
    concat: Names = (),
    keep: Names = (),
    fill: float | Mapping[str, float] = 0,
    **options: Any,
) -> ResumableLoader:
    """A DataLoader of this rank's collated batches: for training with `shuffle`, else every sample exactly once.

    `seed`, `rank` and `num_replicas` are the Sampler's; `stack` to `fill` are collate's. `options` are DataLoader's:
    `num_workers`, `pin_memory`, a `sampler` or `batch_sampler` of your own, a `collate_fn`, and so on.
    """
    if isinstance(options.get("sampler"), BudgetSampler):
        options["batch_sampler"] = options.pop("sampler")
    sampler = options.pop("sampler", None)
    batches = options.pop("batch_sampler", None)
    settings = {"shuffle": shuffle, "seed": seed, "rank": rank, "num_replicas": num_replicas}
    given = [name for name, value in settings.items() if value is not None]
    if sampler is None and batches is None:
        if shuffle and seed is None and options.get("generator") is not None:
            warnings.warn("generator= does not choose this loader's order. Give seed= for that.", stacklevel=2)
        seed = 0 if seed is None else seed
        sampler = Sampler(
            dataset, shuffle=bool(shuffle), seed=seed, drop_last=drop_last, rank=rank, num_replicas=num_replicas
        )
    elif given:
        raise UsageError(f"With a sampler of your own, give {' and '.join(given)} to the sampler, not to loader.")
    if batches is None:
        options.update(batch_size=whole(batch_size, "batch_size", 1), sampler=sampler, drop_last=drop_last)
    elif batch_size is not None or sampler is not None or drop_last:
        raise UsageError("A batch sampler makes the batches itself. Leave out batch_size, sampler and drop_last.")

    forms = {"stack": stack, "pad": pad, "concat": concat, "keep": keep, "fill": fill}
    if options.get("collate_fn") is None:
        options["collate_fn"] = partial(collate, **forms)  # type: ignore[arg-type]
    elif chosen := [name for name, value in forms.items() if value]:
        raise UsageError(f"{chosen[0]}= is for featcache's collate, which collate_fn replaces. Give one of the two.")

    options.update(dataset=dataset, batch_sampler=batches)
    ours = sampler if batches is None else batches
    if not isinstance(ours, EpochSampler):
        return BatchLoader(**options)  # type: ignore[return-value]
    if ours is batches and not isinstance(ours, BudgetSampler):
        raise UsageError("A Sampler gives single indices. Pass it as sampler=, with a batch_size.")
    if ours._size != len(dataset):
        advice = "Give the sampler and the loader the same dataset."
        raise UsageError(f"The sampler is for {ours._size:,} samples, but this dataset has {len(dataset):,}. {advice}")
    if not options.get("in_order", True):
        raise UsageError("With in_order=False, the loader could not tell where to resume an epoch. Leave in_order out.")
    result = ResumableLoader(**options)
    vars(result)["sampler"] = ours  # Also a batch sampler: Lightning looks here to see that the loader is sharded.
    # Fabric's wrapper has a loader's attributes, but not its methods.
    vars(result).update(set_epoch=ours.set_epoch, state_dict=ours.state_dict, load_state_dict=ours.load_state_dict)
    return result


def _has_columns(dataset: MapStyle) -> TypeGuard[Dataset]:
    return hasattr(type(dataset), "_gather")


class _BatchMaker:
    """The dataset as workers see it: a list of indices gives a finished batch."""

    def __init__(self, dataset: MapStyle, collate_fn: Callable[[list[object]], object], slabs: Slabs) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.slabs = slabs
        self.scratch = Scratch()
        self.collator: Collator | None = None
        is_ours = getattr(collate_fn, "func", collate_fn) is collate
        if is_ours and _has_columns(dataset):
            forms = getattr(collate_fn, "keywords", {})
            restored = getattr(dataset, "_is_restored", False)
            schema = dataset._item_schema if restored else dataset.schema
            self.collator = collator_for(schema, dataset.transform is not None, restored, slabs.empty, forms)

    def __getitem__(self, indices: Indices) -> object:
        return self.slabs.make(partial(self._read, indices))

    def _read(self, indices: Indices) -> object:
        dataset = self.dataset
        if isinstance(indices, Foreseeing) and _has_columns(dataset):
            stored.expect(dataset, indices.later)
        if self.collator and _has_columns(dataset) and dataset.transform is None:
            if len(indices) >= _TOGETHER:
                with suppress(Damage):  # Decoding each record alone then names the sample.
                    return self.collator.columns(dataset._gather(indices, self.slabs.empty, self.scratch))
            return self.collator.columns(dataset.columns(indices, empty=self.slabs.empty))
        samples = dataset.__getitems__(indices) if hasattr(dataset, "__getitems__") else [dataset[i] for i in indices]
        return self.collator.rows(samples) if self.collator else self.collate_fn(samples)


def _same(batch: object) -> object:
    return batch


def _begin_worker(own: Callable[[int], None] | None, number: int) -> None:
    gc.freeze()  # A collection would walk all that the worker inherited, and copy each page that holds an object.
    if own is not None:
        own(number)


class BatchLoader(DataLoader):  # type: ignore[type-arg]
    """Has DataLoader's arguments and attributes, which frameworks read and rebuild it from, and reads by the batch."""

    dataset: MapStyle  # type: ignore[assignment]
    _engine: BatchLoader | None = None  # the copy of this loader that does the loading: see `_new_engine`
    # Only an engine has these.
    _maker: _BatchMaker
    _feed: _Feed
    _receiver: SlabReceiver | None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._load(() if self.batch_sampler is None else self.batch_sampler)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_engine": None}

    def _load(self, batches: Iterable[Indices], start: Place | None = None) -> Iterator[object]:
        """`start` is where the batches begin in an epoch of our sampler, if they are its."""
        batches = ahead.for_loader(self, batches, start)
        engine = self._new_engine() if self._engine is None else self._engine
        # Without workers it is the slabs that are worth keeping.
        self._engine = engine if self.persistent_workers or not self.num_workers else None
        if not self.num_workers and not self.pin_memory:
            return map(engine._maker.__getitem__, batches)
        return _Turn(engine, batches) if self.persistent_workers else engine._run(batches)

    def _run(self, batches: Iterable[Indices]) -> Iterator[object]:
        self._feed.batches = batches
        iterator = DataLoader.__iter__(self)
        vars(iterator)["receiver"] = self._receiver  # The workers' slabs stay mapped while the iterator lives.
        return iterator

    def _new_engine(self) -> BatchLoader:
        """This loader with all its options, but with whole batches as its items."""
        engine = copy.copy(self)
        engine._receiver = None
        if not self.num_workers:
            slabs = Slabs()
        elif os.path.isdir(SHM) and hasattr(os, "posix_fallocate"):
            prefetch = self.prefetch_factor or 2
            engine._receiver = SlabReceiver(self.num_workers, prefetch)
            slabs = SlabSender(engine._receiver.name, prefetch)
        else:
            # Workers elsewhere than on Linux have no slabs: torch shares each of their tensors in its own way.
            slabs = Slabs(limit=0)
        engine._maker = _BatchMaker(self.dataset, self.collate_fn, slabs)
        engine._feed = _Feed()
        engine.worker_init_fn = partial(_begin_worker, self.worker_init_fn)
        # DataLoader's __setattr__ refuses these.
        vars(engine).update(dataset=engine._maker, sampler=engine._feed, batch_sampler=None, collate_fn=_same)
        return engine


Loader = BatchLoader  # Only for release 1's pickles, which name it so.


class _Feed:
    """The batches of the current pass, for workers that outlive it."""

    batches: Iterable[Indices] = ()

    def __iter__(self) -> Iterator[Indices]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]


class _Turn:
    """One pass's use of persistent workers. A newer pass takes them over; if this one goes on, it takes them back."""

    def __init__(self, engine: BatchLoader, batches: Iterable[Indices]) -> None:
        self.engine = engine
        self.batches = batches
        self.unasked = iter(batches)
        ahead.end_with(self, batches)  # the workers hold on to their feed
        self.asked: deque[Indices] = deque()  # of the workers, and not yet handed out
        self._take_workers()

    def _take_workers(self) -> None:
        self.feed = itertools.chain(list(self.asked), _noting(self.unasked, self.asked))
        self.iterator = self.engine._run(self.feed)

    def __iter__(self) -> _Turn:
        return self

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __next__(self) -> object:
        if not self.asked:
            raise StopIteration
        if self.engine._feed.batches is not self.feed:
            if not getattr(self.engine, "in_order", True):
                raise UsageError(
                    "A second pass over this loader has taken its persistent workers, and with in_order=False the "
                    "first cannot tell which batches it still lacks. Make a separate loader for the second pass."
                )
            self._take_workers()
        self.asked.popleft()
        return next(self.iterator)


def _noting(batches: Iterator[Indices], noted: deque[Indices]) -> Iterator[Indices]:
    for indices in batches:
        noted.append(indices)
        yield indices


class ResumableLoader(BatchLoader):
    """A loader over one of our samplers. Each pass is the next epoch, unless `set_epoch` says otherwise."""

    sampler: Sampler | BudgetSampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # To predict, Lightning rebuilds the loader round a batch sampler of its own.
        return _Pass(self) if isinstance(self.sampler, EpochSampler) else super().__iter__()

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that this loader handed out, whatever its workers have read ahead."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)


class _Pass:
    """One pass of a ResumableLoader, which moves the sampler's cursor as batches are handed out."""

    def __init__(self, loader: ResumableLoader) -> None:
        self.loader = loader
        self.sampler = loader.sampler
        self.cursor = loader.sampler._cursor
        choose_epoch(self.cursor, self.sampler, counts_epochs=True)
        self._begin()

    def _begin(self) -> None:
        self.cursor.rewind()
        start = self.sampler._start()
        size = self.loader.batch_size or 1
        left = self.sampler._count(start)
        steps = left // size if self.loader.drop_last else (left + size - 1) // size
        self.progress = Advance(start, size * self.sampler.num_replicas, steps, self)
        self.checks_at = min(steps // 2 + 2, _LATEST_CHECK)
        if start.position:
            count_as_done(self.sampler, len(self.loader) - steps)
        self.first = self._first_step(steps)
        order = [range(self.first, self.first + 1), range(self.first), range(self.first + 1, steps)]
        parts = [self._cut(part) for part in (order if self.first else [range(steps)])]
        batches = with_foresight(itertools.chain(*parts), max(self.loader.num_workers, 1))
        self.batches = self.loader._load(batches, start) if steps else iter(())

    def _first_step(self, steps: int) -> int:
        """The batch to hand out first: 0, or after many looks in a row a later one each time, within the same epoch."""
        if not self.sampler.shuffle or not steps or self.cursor.looks < FREE_LOOKS:
            return 0
        if self.cursor.looks == FREE_LOOKS and not self.cursor.running:
            warnings.warn(
                f"{FREE_LOOKS} passes in a row were dropped after the same first batch, as by next(iter(loader)). "
                "Further ones begin with other batches, but count no epochs and cannot be resumed. Keep one iterator "
                "for the epoch: batches = iter(loader), then next(batches).",
                stacklevel=5,
            )
        return (self.cursor.looks - FREE_LOOKS + 1) % steps

    def _cut(self, steps: range) -> Iterator[Indices]:
        """The indices of this rank's batches at these steps."""
        size = self.loader.batch_size
        part = slice(steps.start * (size or 1), steps.stop * (size or 1))
        items: Iterator[Any] = self.sampler._share(self.progress.start, part)
        if size is None:  # The sampler's items are batches.
            return items
        return (list(itertools.islice(items, size)) for _ in steps)

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> object:
        if not self.progress.taken and not self.progress.ended:
            self._before_first_batch()
        progress = self.progress
        if progress.taken == progress.steps:
            if not progress.ended:
                self.cursor.finish(progress)
                note_finished(self.sampler, progress.start.epoch)
            self.batches = iter(())  # lets the workers go
            raise StopIteration
        # A batch that raises is passed over by a caller who goes on, and by no state before that.
        progress.taken += 1
        batch = next(self.batches)
        # A first batch from further on joins what lies behind only once those before it have come.
        progress.behind = progress.taken if progress.taken > self.first else progress.taken - 1
        self.cursor.advance(progress)
        if progress.taken == self.checks_at:
            self.agreement.check(and_place=True)
        return batch

    def _before_first_batch(self) -> None:
        # On a resume, Lightning makes the iterator first, and only then sets the epoch. The rest of a loaded epoch
        # still comes first, because Lightning counts an epoch that max_steps cut short as over.
        resumes = self.progress.start.position > 0 and self.progress.steps > 0
        if not resumes and self.sampler._start() != self.progress.start:
            self._begin()
        self.cursor.looks += 1
        self.agreement = Agreement(self.sampler, self.progress.start, self.loader.batch_size)
