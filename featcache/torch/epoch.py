"""What the samplers share: an epoch is one sequence for the whole job, dealt round the ranks.

Training has therefore always seen a prefix of it, and one number says where to resume, on any number of ranks.
"""

from __future__ import annotations

import itertools
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data.distributed import DistributedSampler

from featcache.errors import UsageError
from featcache.torch.passes import ahead, callers, cursor, watch
from featcache.torch.passes.agreement import Agreement
from featcache.torch.passes.cursor import Item, Place
from featcache.torch.passes.ranks import Neighbours, launched_as
from featcache.torch.shuffle import Ints

if TYPE_CHECKING:
    from featcache.dataset.remote.needs import Chances, Glimpse

Cursor = Place  # Only for release 1's pickles, which name it here.

_BLOCK = 8192
_LEAST_SEED = -(2**63)


def whole(value: object, name: str, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        example = "such as 0" if least == _LEAST_SEED else f"{least} or more"
        raise UsageError(f"{name} is {value!r}. Give a whole number, {example}.")
    return int(value)


class EpochSampler(DistributedSampler[Item]):
    """Base of the samplers. It is a DistributedSampler so that Lightning does not shard it a second time."""

    def __init__(
        self, dataset: Sized, shuffle: bool, seed: int, drop_last: bool, rank: int | None, num_replicas: int | None
    ) -> None:
        # DistributedSampler's own __init__ needs a process group, which Lightning starts later.
        self.dataset: Sized = dataset  # type: ignore[assignment]
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        self.seed = whole(seed, "seed", _LEAST_SEED)
        self._size = len(dataset)
        self._rank = None if rank is None else whole(rank, "rank", 0)
        self._replicas = None if num_replicas is None else whole(num_replicas, "num_replicas", 1)
        if rank is not None and num_replicas is not None:
            self._rank_and_size()  # Two that do not fit are refused now.
        self._settings: dict[str, str | float | None] = {"shuffle": self.shuffle, "seed": self.seed}
        self._cursor = cursor.Cursor()

    def __getstate__(self) -> dict[str, object]:
        """With the cursor as plain fields: pickles have had those since release 1, and a copy gets its own cursor."""
        self._cursor.refresh()
        state = dict(vars(self))
        own = state.pop("_cursor")
        return {**state, "epoch": own.epoch, "_resume": own.resume, "_reached": own.reached, "_used": own.used}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._cursor = cursor.Cursor(
            state.pop("epoch"), state.pop("_resume"), state.pop("_reached"), state.pop("_used")
        )
        vars(self).update(state)

    def _total(self, ranks: int) -> int:
        """The length of an epoch's sequence."""
        raise NotImplementedError

    def _items(self, positions: Ints, epoch: int, ranks: int) -> Iterable[Item]:
        """What stands at these positions of an epoch's sequence."""
        raise NotImplementedError

    def _chances(self, start: Place, machine: Neighbours) -> Iterable[Chances]:
        """How likely this machine is to read each sample, from `start` to the end of the epoch."""
        return [(range(self._size), machine.share * (1 - start.position / self._total(start.ranks)))]

    def _glimpse(self, start: Place, machine: Neighbours) -> Glimpse | None:
        """When this machine reads what, if it goes through the shards a few at a time."""
        return None

    def _rank_and_size(self) -> tuple[int, int]:
        """The share that this sampler gives. Where accelerate deals out the batches, that is the whole epoch."""
        rank, size = self._rank, self._replicas
        if processes := callers.dealt_among():
            if size not in (None, 1, processes):
                raise UsageError(
                    f"num_replicas is {size}, but accelerate deals these batches among {processes} processes. Leave "
                    "out rank= and num_replicas=, as in accelerator.prepare(loader(ds, 32, shuffle=True)). "
                    f"For a part of the data, take a view such as ds[rank::{size}]."
                )
            return 0, 1
        if size == 1 and rank is None:
            rank = 0
        if rank is None or size is None:
            found_rank, found_size = launched_as()
            if rank is None and size not in (None, found_size):
                raise UsageError(
                    f"num_replicas is {size}, but this job has {found_size} processes. Give rank= as well."
                )
            size = found_size if size is None else size
            if rank is None:
                rank = found_rank if size > 1 else 0
        if rank >= size:
            advice = "Give both rank= and num_replicas=, with rank below num_replicas."
            raise UsageError(f"There is no rank {rank} among {size}, since ranks count from 0. {advice}")
        return rank, size

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._rank_and_size()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._rank_and_size()[1]

    @property
    def epoch(self) -> int:
        self._cursor.refresh()
        running = self._cursor.running
        return running.start.epoch if running else self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._cursor.epoch = epoch

    def _start(self) -> Place:
        """Where the next pass begins."""
        return self._cursor.resume or self._epoch_start()

    def _epoch_start(self) -> Place:
        processes = None if self._replicas == 1 else callers.dealt_among()
        return Place(self._cursor.epoch, 0, processes or self.num_replicas)

    def _count(self, start: Place) -> int:
        """How many items this rank has from `start` to the end of the epoch."""
        rank, size = self._rank_and_size()
        each, extra = divmod(self._total(start.ranks) - start.position, size)
        if self.drop_last or not extra:
            return each
        # For training, the last round is padded. For validation, it ends at some rank.
        return each + 1 if self.shuffle or rank < extra else each

    def _share(self, start: Place, part: slice = slice(None)) -> Iterator[Item]:
        """This rank's items from `start` on, or a part of them."""
        rank, size = self._rank_and_size()
        total = self._total(start.ranks)
        if size > 1:
            callers.check_evaluation(self, is_even=self.shuffle or self.drop_last or total % size == 0)
        rounds = range(self._count(start))[part]
        return itertools.chain.from_iterable(self._blocks(start, rounds, rank, size))

    def _blocks(self, start: Place, wanted: range, rank: int, size: int) -> Iterator[Iterable[Item]]:
        total = self._total(start.ranks)
        for first in wanted[::_BLOCK]:
            rounds = np.arange(first, min(first + _BLOCK, wanted.stop), dtype=np.int64)
            positions = start.position + rank + size * rounds
            # Padding repeats the epoch's end, so a resumed epoch never goes back to what was trained on.
            padding = total - 1 - (positions - total) % (total - start.position)
            yield self._items(np.where(positions < total, positions, padding), start.epoch, start.ranks)

    def __len__(self) -> int:
        """This rank's items in a whole epoch, also after a resume: Lightning and schedules count from its start."""
        callers.check_trainers_resume(self)
        return self._count(self._epoch_start())

    def __iter__(self) -> Iterator[Item]:
        watch.rewind(self._cursor, self)
        return self._pass()

    def _pass(self) -> Iterator[Item]:
        # Nothing here runs before the first item is asked for: DataLoaders make iterators early, and drop some unused.
        loaded = self._cursor.resume
        if loaded and not self._count(loaded) and watch.is_new_stateful_pass(self):
            self._cursor.use(loaded.epoch)  # It has dropped the finished pass that it loaded.
        watch.begin_stock_pass(self._cursor, self, self.shuffle)
        start = self._start()
        items = self._share(start)
        count = self._count(start)
        watched = watch.watch(self._cursor, self, start, count, self.num_replicas) if count else None
        agreement = Agreement(self, start, None)
        if watched is None:
            yield from self._cursor.follow(start, items, self.num_replicas)
        else:
            yield from ahead.for_stock_loader(self, start, items)
            watched.is_drawn = True
        agreement.check(and_place=False)  # Nothing tells how far rank 0's workers have drawn ahead.

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A loaded position is kept if it lies in this epoch."""
        epoch = whole(epoch, "epoch", 0)
        callers.load_missed_state()
        if callers.wrapper(self):  # It gives its own count of passes, which is weighed when the pass begins.
            self._cursor.refresh()
        else:
            self._cursor.set_epoch(epoch)

    def _identity(self) -> dict[str, str | float | None]:
        digest = getattr(self.dataset, "digest", None)
        return {"samples": self._size, "dataset": digest, "sampler": type(self).__name__, **self._settings}

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed to training, as plain values. One rank's state serves all."""
        self._cursor.refresh()
        if self.shuffle and self._cursor.counts_a_look:
            warnings.warn(
                "This state counts the one batch of a loop that ended there, as next(iter(loader)) does, so a resumed "
                "run will leave that batch out on every rank. If it was only a peek, save before you peek.",
                stacklevel=2,
            )
        epoch, position, ranks = self._cursor.reached or self._start()
        return {"epoch": epoch, "position": min(position, self._total(ranks)), "ranks": ranks, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place."""
        if not isinstance(state, Mapping) or not {*Place._fields, "samples"} <= state.keys():
            raise UsageError("This is not the state_dict() of a featcache sampler or loader. Pass what that returned.")
        differences = [
            f"{name} was {state.get(name)!r} and is {value!r}"
            for name, value in self._identity().items()
            if state.get(name) != value
        ]
        if differences:
            raise UsageError(
                f"This state is from another dataset or sampler: {'; '.join(differences)}. Use the same cache (or a "
                "plain copy of its files), view and settings. "
                f"Or leave the state out and start an epoch afresh with set_epoch({state['epoch']})."
            )
        place = Place(
            whole(state["epoch"], "The state's epoch", 0),
            whole(state["position"], "The state's position", 0),
            whole(state["ranks"], "The state's ranks", 1),
        )
        total = self._total(place.ranks)
        if place.position > total:
            raise UsageError(
                f"This state is damaged: its position is {place.position:,} in an epoch of {total:,}. Load another "
                f"checkpoint, or leave the state out and start the epoch afresh with set_epoch({place.epoch})."
            )
        self._cursor.load(place, total)
