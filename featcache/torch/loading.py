"""The loader: a DataLoader that decodes into the batch, counts epochs, and knows which batches training has seen."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Protocol

from torch.utils.data import DataLoader

from featcache.errors import UsageError
from featcache.torch.batch import Collator, Names, collate
from featcache.torch.budget import BudgetSampler
from featcache.torch.epoch import EpochSampler, whole
from featcache.torch.memory import SHM, SlabReceiver, Slabs, SlabSender
from featcache.torch.sampler import Sampler

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

    from featcache.dataset.dataset import Dataset

Indices = list[int]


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
        raise UsageError(f"The sampler is for {ours._size:,} samples, not these {len(dataset):,}. Use one dataset.")
    if not options.get("in_order", True):
        raise UsageError("With in_order=False, no position says which samples were trained on. Leave it out.")
    result = ResumableLoader(**options)
    vars(result)["sampler"] = ours  # Also a batch sampler: Lightning looks here to see that the loader is sharded.
    return result


def _has_columns(dataset: MapStyle) -> TypeGuard[Dataset]:
    return hasattr(type(dataset), "columns")


class _BatchMaker:
    """The dataset as workers see it: a list of indices gives a finished batch."""

    def __init__(self, dataset: MapStyle, collate_fn: Callable[[list[object]], object], slabs: Slabs) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.slabs = slabs
        self.collator: Collator | None = None
        is_ours = getattr(collate_fn, "func", collate_fn) is collate
        if is_ours and _has_columns(dataset):
            forms = getattr(collate_fn, "keywords", {})
            self.collator = Collator(dataset.schema, dataset.transform is not None, slabs.empty, **forms)

    def __getitem__(self, indices: Indices) -> object:
        return self.slabs.make(partial(self._read, indices))

    def _read(self, indices: Indices) -> object:
        dataset = self.dataset
        if self.collator and not self.collator.transformed and _has_columns(dataset):
            return self.collator.columns(dataset.columns(indices, empty=self.slabs.empty))
        samples = dataset.__getitems__(indices) if hasattr(dataset, "__getitems__") else [dataset[i] for i in indices]
        return self.collator.rows(samples) if self.collator else self.collate_fn(samples)


def _same(batch: object) -> object:
    return batch


class BatchLoader(DataLoader):  # type: ignore[type-arg]
    """Has DataLoader's arguments and attributes, which frameworks read and rebuild it from, and reads by the batch."""

    dataset: MapStyle  # type: ignore[assignment]
    _engine: BatchLoader | None = None
    # An engine's own:
    _maker: _BatchMaker
    _feed: _Feed
    _receiver: SlabReceiver | None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._load(self.batch_sampler or ())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_engine": None}

    def _load(self, batches: Iterable[Indices]) -> Iterator[object]:
        engine = self._new_engine() if self._engine is None else self._engine
        # Without workers it is the slabs that are worth keeping.
        self._engine = engine if self.persistent_workers or not self.num_workers else None
        if not self.num_workers and not self.pin_memory:
            return map(engine._maker.__getitem__, batches)
        engine._feed.batches = batches
        iterator = DataLoader.__iter__(engine)
        vars(iterator)["receiver"] = engine._receiver  # The workers' slabs stay mapped while the iterator lives.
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
        if self.cursor.used:
            self.sampler.set_epoch(self.cursor.epoch + 1)
        self.finished = False
        self._begin()

    def _begin(self) -> None:
        self.cursor.rewind()
        self.batches: Iterator[object] = iter(())
        self.start = self.sampler._start()
        self.taken = 0
        self.stride = (self.loader.batch_size or 1) * self.sampler.num_replicas
        self.count, indices = self._cut()
        if self.count:
            self.batches = self.loader._load(indices)

    def _cut(self) -> tuple[int, Iterator[Indices]]:
        """How many batches are left for this rank, and their indices."""
        left = self.sampler._count(self.start)
        size = self.loader.batch_size
        items: Iterator[Any] = self.sampler._share(self.start)
        if size is None:  # The sampler's items are batches.
            return left, items
        count = left // size if self.loader.drop_last else (left + size - 1) // size
        return count, (list(itertools.islice(items, size)) for _ in range(count))

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> object:
        # On a resume, Lightning makes the iterator first, and only then sets the epoch. The rest of a loaded epoch
        # still comes first, because Lightning counts an epoch that max_steps cut short as over.
        resumes = self.start.position > 0 and self.count > 0
        if not (self.taken or self.finished or resumes) and self.sampler._start() != self.start:
            self._begin()
        if self.taken == self.count:
            self._finish()
            raise StopIteration
        self.taken += 1  # A batch that raises is passed over by a caller who goes on, and by no state before that.
        batch = next(self.batches)
        self.cursor.advance(self.start, self.taken * self.stride)
        # A look at the first batch, perhaps on one rank alone, does not use up the epoch.
        if self.taken >= min(2, self.count) and self.cursor.epoch == self.start.epoch:
            self.cursor.spend_resume()
            self.cursor.use(self.start)
        return batch

    def _finish(self) -> None:
        if not self.finished and self.cursor.epoch == self.start.epoch:
            self.sampler.set_epoch(self.cursor.epoch + 1)
        self.batches = iter(())  # lets the workers go
        self.finished = True
