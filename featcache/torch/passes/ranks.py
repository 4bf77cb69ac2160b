"""This process's rank, and the ranks that share its machine."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch.distributed

from featcache.builder.placement import find_training_rank


class Neighbours(NamedTuple):
    """The ranks of a sampler that run on this machine."""

    ranks: range
    size: int  # all the sampler's ranks
    among: int  # the processes that an epoch is shared among: `size`, unless accelerate deals it out
    share: float  # of the epoch, that this machine reads


def launched_as() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return find_training_rank()


def processes_here(world: int) -> int:
    """How many of the job's processes run on this machine. Where no launcher says, only this one counts."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if count := _number(name):
            return min(count, world)
    if _number("SLURM_STEP_NUM_TASKS") == world and (nodes := _number("SLURM_STEP_NUM_NODES")):
        return max(1, world // nodes)
    return world if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1") else 1


def neighbours(rank: int, size: int, dealt_among: int | None) -> Neighbours:
    """A machine is taken to have consecutive ranks, as launchers give them."""
    if dealt_among:
        return Neighbours(range(1), 1, dealt_among, processes_here(dealt_among) / dealt_among)
    world = launched_as()[1] if size > 1 else 1
    count = max(1, size * processes_here(world) // world) if world > 1 else 1
    first = rank - rank % count
    ranks = range(first, min(first + count, size))
    return Neighbours(ranks, size, size, len(ranks) / size)


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
