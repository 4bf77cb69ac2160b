"""Which share of an epoch is this process's."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

import psutil

from featcache.builder.placement.fixed import find_step, runs_once
from featcache.builder.placement.launch import Launch, set_variables


def find_training_rank(environ: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """This process's rank and the world size, from torchrun, srun or Open MPI.

    Only the innermost launcher counts: the tasks of a Slurm array, say, share one build, but train separate models.
    """
    if found := _rank_and_size(environ, "RANK", "WORLD_SIZE"):
        return found
    if "SLURM_PROCID" in environ and (step := _training_step(set_variables(environ))):
        return step.rank, step.size
    return _rank_and_size(environ, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") or (0, 1)


def _training_step(env: Mapping[str, str]) -> Launch | None:
    """The srun step. SLURM_PTY_PORT may be inherited, and `srun --pty` starts its other tasks too, with no terminal."""
    step = find_step({name: value for name, value in env.items() if name != "SLURM_PTY_PORT"})
    if step is None or step.rank > 0 or not runs_once(env):
        return step
    if step.size > 1 and not _is_interactive(env):
        warnings.warn(
            f"This is task 0 of {step.size} in a Slurm step that seems to be `srun --pty`, so it reads the whole "
            "dataset. If it does run alone, pass num_replicas=1. If the other tasks train too, unset SLURM_PTY_PORT, "
            "or call torch.distributed.init_process_group first.",
            stacklevel=1,
        )
    return None


def _is_interactive(env: Mapping[str, str]) -> bool:
    """Whether the task is a shell or an interpreter with no script. Its siblings have no terminal, so they end."""
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return bool(task.terminal()) and all(word.startswith("-") for word in task.cmdline()[1:])
    except (KeyError, ValueError, psutil.Error):
        return False


def _rank_and_size(environ: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int] | None:
    rank = environ.get(rank_name, "")
    size = environ.get(size_name, "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else None
