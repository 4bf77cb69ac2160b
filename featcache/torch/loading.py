"""The loader: a DataLoader that decodes into the batch, counts epochs, and knows which batches training has seen."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Callable

from torch.utils.data import DataLoader

from featcache.errors import UsageError
from featcache.torch.batch import Collator, Names, collate
from featcache.torch.budget import BudgetSampler
from featcache.torch.epoch import EpochSampler, whole
from featcache.torch.memory import SHM, Inbox, Outbox, Pool
from featcache.torch.sampler import Sampler


def loader(
    dataset: Any,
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
    sampler, batches = options.pop("sampler", None), options.pop("batch_sampler", None)
    given = {"shuffle": shuffle, "seed": seed, "rank": rank, "num_replicas": num_replicas}
    given = {name: value for name, value in given.items() if value is not None}
    if sampler is None and batches is None:
        settings: dict[str, Any] = {"shuffle": False, **given}
        sampler = Sampler(dataset, drop_last=drop_last, **settings)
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

    ours = sampler if batches is None else batches
    if not isinstance(ours, EpochSampler):
        return Loader(dataset, batch_sampler=batches, **options)  # type: ignore[return-value]
    if ours is batches and not isinstance(ours, BudgetSampler):
        raise UsageError("A Sampler gives single indices. Pass it as sampler=, with a batch_size.")
    if ours._size != len(dataset):
        raise UsageError(f"The sampler is for {ours._size:,} samples, not these {len(dataset):,}. Use one dataset.")
    if not options.get("in_order", True):
        raise UsageError("With in_order=False, no position says which samples were trained on. Leave it out.")
    result = ResumableLoader(dataset, batch_sampler=batches, **options)
    vars(result)["sampler"] = ours  # Also a batch sampler: Lightning looks here to see that the loader is sharded.
    return result


class _Reader:
    """The dataset as workers see it: a list of indices gives a finished batch."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], pool: Pool) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn
        self.pool = pool
        self.collator = None
        if getattr(collate_fn, "func", collate_fn) is collate and hasattr(type(dataset), "columns"):
            forms = getattr(collate_fn, "keywords", {})
            self.collator = Collator(dataset.schema, dataset.transform is not None, pool.empty, **forms)

    def __getitem__(self, indices: list[int]) -> Any:
        return self.pool.make(partial(self._read, indices))

    def _read(self, indices: list[int]) -> Any:
        dataset = self.dataset
        if self.collator and not self.collator.transformed:
            return self.collator.columns(dataset.columns(indices, empty=self.pool.empty))
        samples = dataset.__getitems__(indices) if hasattr(dataset, "__getitems__") else [dataset[i] for i in indices]
        return self.collator.rows(samples) if self.collator else self.collate_fn(samples)


def _same(batch: Any) -> Any:
    return batch


class Loader(DataLoader):  # type: ignore[type-arg]
    """Has DataLoader's arguments and attributes, which frameworks read and rebuild it from, and reads by the batch."""

    _engine: Any = None

    def __iter__(self) -> Any:
        return self._load(self.batch_sampler or ())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None}

    def _load(self, batches: Iterable[list[int]]) -> Iterator[Any]:
        engine = self._new_engine() if self._engine is None else self._engine
        # Without workers it is the slabs that are worth keeping.
        self._engine = engine if self.persistent_workers or not self.num_workers else None
        if not self.num_workers and not self.pin_memory:
            return map(engine.dataset.__getitem__, batches)
        engine.sampler.batches = batches
        iterator = DataLoader.__iter__(engine)
        vars(iterator)["inbox"] = engine.inbox
        return iterator

    def _new_engine(self) -> Any:
        """This loader with all its options, but with whole batches as its items."""
        # Workers elsewhere than on Linux have no slabs: torch shares each of their tensors in its own way.
        inbox, pool = None, Pool(0) if self.num_workers else Pool()
        if self.num_workers and os.path.isdir(SHM) and hasattr(os, "posix_fallocate"):
            inbox = Inbox(self.num_workers, self.prefetch_factor or 2)
            pool = Outbox(inbox.name, self.prefetch_factor or 2)
        reader = _Reader(self.dataset, self.collate_fn, pool)
        engine = copy.copy(self)
        vars(engine).update(dataset=reader, sampler=_Feed(), batch_sampler=None, collate_fn=_same, inbox=inbox)
        return engine


class _Feed:
    """The batches of the current pass, for workers that outlive it."""

    batches: Iterable[list[int]] = ()

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]


class ResumableLoader(Loader):
    """A Loader over one of our samplers. Each pass is the next epoch, unless `set_epoch` says otherwise."""

    sampler: EpochSampler

    def __iter__(self) -> Any:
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
        self.loader, self.sampler = loader, loader.sampler
        if self.sampler._used:
            self.sampler.set_epoch(self.sampler.epoch + 1)
        self.finished = False
        self._begin()

    def _begin(self) -> None:
        sampler, size = self.sampler, self.loader.batch_size
        sampler._reached = sampler._resume
        self.batches: Iterator[Any] | None = None
        self.start, self.taken = sampler._start(), 0
        self.stride = (size or 1) * sampler.num_replicas
        count, items = sampler._count(self.start), sampler._share(self.start)
        self.count = count if size is None else (count + (0 if self.loader.drop_last else size - 1)) // size
        if self.count:
            batches = items if size is None else (list(itertools.islice(items, size)) for _ in range(self.count))
            self.batches = self.loader._load(batches)

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        sampler = self.sampler
        # On a resume, Lightning makes the iterator first, and only then sets the epoch. The rest of a loaded epoch
        # still comes first, because Lightning counts an epoch that max_steps cut short as over.
        underway = self.taken or self.finished or (self.start.position and self.count)
        if not underway and sampler._start() != self.start:
            self._begin()
        if self.taken == self.count:
            if not self.finished and sampler.epoch == self.start.epoch:
                sampler.set_epoch(sampler.epoch + 1)
            self.batches, self.finished = None, True
            raise StopIteration
        assert self.batches is not None
        self.taken += 1  # A batch that raises is passed over by a caller who goes on, and by no state before that.
        batch = next(self.batches)
        sampler._reached = self.start._replace(position=self.start.position + self.taken * self.stride)
        # A look at the first batch, perhaps on one rank alone, does not use up the epoch.
        if self.taken >= min(2, self.count) and sampler.epoch == self.start.epoch:
            sampler._used, sampler._resume = True, None
        return batch
