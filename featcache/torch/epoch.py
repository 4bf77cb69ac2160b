"""What the samplers share: an epoch is one sequence for the whole job, dealt round the ranks.

Training has therefore always seen a prefix of it, and one number says where to resume, on any number of ranks.
"""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from torch.utils.data.distributed import DistributedSampler

from featcache.errors import UsageError
from featcache.torch.shuffle import Ints

_BLOCK = 8192
# torchrun, srun, Open MPI. The script of a plain sbatch has a SLURM_PROCID too, but runs once and has no step.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def whole(value: Any, name: str, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value)


def _launched_as() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for rank, size in _LAUNCHERS:
        if os.environ.get(rank, "").isdigit() and os.environ.get(size, "").isdigit():
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


class Cursor(NamedTuple):
    """How far the job has come. `ranks` is the world size that the epoch began with, which may shape its order."""

    epoch: int
    position: int
    ranks: int


class EpochSampler(DistributedSampler):  # type: ignore[type-arg]
    """Base of the samplers. It is a DistributedSampler so that Lightning does not shard it a second time."""

    def __init__(
        self, dataset: Any, shuffle: bool, seed: int, drop_last: bool, rank: int | None, num_replicas: int | None
    ) -> None:
        # DistributedSampler's own __init__ needs a process group, which Lightning starts later.
        self.dataset, self.shuffle, self.drop_last = dataset, bool(shuffle), bool(drop_last)
        self.seed = whole(seed, "seed", -(2**63))
        self.epoch = 0
        self._size = len(dataset)
        self._rank = None if rank is None else whole(rank, "rank", 0)
        self._replicas = None if num_replicas is None else whole(num_replicas, "num_replicas", 1)
        if None not in (rank, num_replicas):
            self._place()
        self._settings: dict[str, Any] = {"shuffle": self.shuffle, "seed": self.seed}
        self._reached: Cursor | None = None  # what state_dict saves; None is the start of the epoch
        self._resume: Cursor | None = None  # where the next pass starts; likewise
        self._used = False  # whether a pass has used this epoch since it was set

    def _total(self, ranks: int) -> int:
        """The length of an epoch's sequence."""
        raise NotImplementedError

    def _items(self, positions: Ints, epoch: int, ranks: int) -> Iterator[Any] | list[Any]:
        """What stands at these positions of an epoch's sequence."""
        raise NotImplementedError

    def _place(self) -> tuple[int, int]:
        found_rank, found_size = _launched_as()
        size = found_size if self._replicas is None else self._replicas
        if self._rank is None and size not in (1, found_size):
            raise UsageError(f"num_replicas is {size}, but this job has {found_size} processes. Give rank= as well.")
        rank = self._rank if self._rank is not None else found_rank if size > 1 else 0
        if rank >= size:
            raise UsageError(f"There is no rank {rank} among {size}. Give rank= and num_replicas=, with rank below it.")
        return rank, size

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._place()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._place()[1]

    def _start(self) -> Cursor:
        return self._resume or Cursor(self.epoch, 0, self.num_replicas)

    def _count(self, start: Cursor) -> int:
        """How many items this rank has from `start` to the end of the epoch."""
        rank, size = self._place()
        left = self._total(start.ranks) - start.position
        if self.drop_last:
            return left // size
        return (left + size - 1 - (0 if self.shuffle else rank)) // size

    def _share(self, start: Cursor) -> Iterator[Any]:
        """This rank's items from `start` on."""
        rank, size = self._place()
        total, count = self._total(start.ranks), self._count(start)
        for first in range(0, count, _BLOCK):
            positions = start.position + rank + size * np.arange(first, min(first + _BLOCK, count), dtype=np.int64)
            # Padding repeats the epoch's end, so a resumed epoch never goes back to what was trained on.
            padding = total - 1 - (positions - total) % (total - start.position)
            yield from self._items(np.where(positions < total, positions, padding), start.epoch, start.ranks)

    def __len__(self) -> int:
        """This rank's items in a whole epoch, also after a resume: Lightning and schedules count from its start."""
        return self._count(Cursor(self.epoch, 0, self.num_replicas))

    def __iter__(self) -> Iterator[Any]:
        self._reached = self._resume
        return self._pass()

    def _pass(self) -> Iterator[Any]:
        # Nothing here runs before the first item is asked for: DataLoaders make iterators early, and drop some unused.
        if self._used and self.shuffle:
            warnings.warn(
                "This sampler is repeating the order of its last pass. Call sampler.set_epoch(epoch) before each "
                "epoch, or use featcache.torch.loader, which does.",
                stacklevel=2,
            )
        start, self._resume = self._start(), None
        (epoch, position, ranks), size = start, self.num_replicas
        for item in self._share(start):
            position += size
            self._reached = (epoch, position, ranks)  # type: ignore[assignment]  # a Cursor costs five times as much
            yield item
        self._used = self.epoch == epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A loaded position is kept if it lies in this epoch."""
        if whole(epoch, "epoch", 0) != self.epoch:
            self.epoch, self._reached, self._resume = int(epoch), None, None
        self._used = False

    def _identity(self) -> dict[str, Any]:
        digest = getattr(self.dataset, "digest", None)
        return {"samples": self._size, "dataset": digest, "sampler": type(self).__name__, **self._settings}

    def state_dict(self) -> dict[str, Any]:
        """The place after the last item handed out, as plain values. One rank's state serves all."""
        epoch, position, ranks = self._reached or self._start()
        return {"epoch": epoch, "position": min(position, self._total(ranks)), "ranks": ranks, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place."""
        if not isinstance(state, Mapping) or not {*Cursor._fields, "samples"} <= state.keys():
            raise UsageError("This is not the state_dict() of a featcache sampler or loader. Pass what that returned.")
        differences = [
            f"{name} was {state.get(name)!r} and is {value!r}"
            for name, value in self._identity().items()
            if state.get(name) != value
        ]
        if differences:
            raise UsageError(
                f"This state is from another dataset or sampler: {'; '.join(differences)}. Use the same cache, view "
                f"and settings, or leave the state out and start an epoch afresh with set_epoch({state['epoch']})."
            )
        cursor = Cursor(*(whole(state[name], f"The state's {name}", int(name == "ranks")) for name in Cursor._fields))
        total = self._total(cursor.ranks)
        if cursor.position > total:
            raise UsageError(f"This state is damaged: its position is {cursor.position:,} in an epoch of {total:,}.")
        if cursor.position == total and self.epoch == cursor.epoch + 1:
            # StatefulDataLoader loads late, and would undo the set_epoch that follows a finished epoch.
            cursor = cursor._replace(epoch=self.epoch, position=0)
        self.epoch, self._used = cursor.epoch, False
        self._reached = self._resume = cursor if cursor.position else None
