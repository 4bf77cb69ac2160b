"""Where this process stands in a build, or in an epoch: from flags, or from its launcher's variables."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from featcache.builder.placement.elastic import find_machines, find_mpi, loosely
from featcache.builder.placement.fixed import find_share, find_step, find_torchrun
from featcache.builder.placement.launch import Launch, hint, set_variables, whole
from featcache.builder.placement.training import find_training_rank
from featcache.errors import UsageError

__all__ = ["Placement", "find_placement", "find_training_rank"]


@dataclass(frozen=True)
class Placement:
    """This process is `rank` of `num_nodes`, says `source`; `local_processes` of them share this machine."""

    rank: int
    num_nodes: int
    source: str
    local_processes: int = 1
    local_rank: int = 0  # among those
    is_elastic: bool = False  # then it has no fixed share, and its rank and count are only for people to read

    @property
    def recorded_nodes(self) -> int:
        """The number of fixed shares, as a cache records it: 0 for an elastic build, which has none."""
        return 0 if self.is_elastic else self.num_nodes


def find_placement(
    node_rank: int | None, num_nodes: int | None, environ: Mapping[str, str] = os.environ, *, elastic: bool = False
) -> Placement:
    """A fixed share where one is given. A launcher that gives none makes the build elastic, as `elastic` does."""
    env = set_variables(environ)
    torchrun = _unless_wrong(find_torchrun, env)
    step = _unless_wrong(find_step, env)
    mpi = find_mpi(env)
    machines = find_machines(env)

    is_told = node_rank is not None or num_nodes is not None or "NODE_RANK" in env or "NUM_NODES" in env
    is_array = "SLURM_ARRAY_TASK_ID" in env and hint(env, "SLURM_ARRAY_TASK_COUNT") != 1
    # Under Slurm, mpirun starts its daemons as a step of one task a node. Its own node may be outside that step.
    tasks = step if mpi is None and step is not None and step.size > 1 else None
    has_shares = is_told or is_array or tasks is not None or (torchrun is not None and torchrun.nodes > 1)

    if not has_shares and (machines or mpi):
        elastic = True
        launch = _nested(machines, mpi, torchrun)
    else:
        try:
            launch = find_share(node_rank, num_nodes, env)
        except UsageError:
            if not elastic:
                raise
            launch = _nested(_guessed(node_rank, num_nodes, env), tasks, mpi, torchrun)
    local_processes, local_rank = _sharing(env, step, mpi if elastic or launch.size > 1 else None)
    return Placement(launch.rank, launch.size, launch.name, local_processes, local_rank, elastic)


def _unless_wrong(find: Callable[[Mapping[str, str]], Launch | None], env: Mapping[str, str]) -> Launch | None:
    """A fixed share reads these variables again, and then says what is wrong with them."""
    try:
        return find(env)
    except UsageError:
        return None


def _nested(*launches: Launch | None) -> Launch:
    """From the outermost inwards. One that spans machines has numbered all processes itself."""
    outer, *others = filter(None, launches)
    for inner in others:
        outer = inner if inner.size > inner.local else outer.around(inner)
    return outer


def _guessed(node_rank: int | None, num_nodes: int | None, env: Mapping[str, str]) -> Launch:
    """For an elastic node whose variables give no share. Its flags must still make sense."""
    if node_rank is not None and num_nodes is not None:
        return find_share(node_rank, num_nodes, {})
    count = hint(env, "NUM_NODES") if num_nodes is None else whole(num_nodes, "--num-nodes")
    if node_rank is not None:
        return loosely("--node-rank", whole(node_rank, "--node-rank"), count)
    for name in ("NODE_RANK", "SLURM_ARRAY_TASK_ID", "JOB_COMPLETION_INDEX"):
        if (rank := hint(env, name)) is not None:
            return loosely(name, rank, count)
    return loosely("no rank found", 0, count or 1)


def _sharing(env: Mapping[str, str], step: Launch | None, mpi: Launch | None) -> tuple[int, int]:
    """How many processes the launchers started on this machine, and this one's number among them."""
    levels = []
    if step:
        levels.append((step.local, hint(env, "SLURM_LOCALID")))
    if mpi:
        levels.append((mpi.local, mpi.local_rank))
    if "GROUP_RANK" in env:
        levels.append((hint(env, "LOCAL_WORLD_SIZE") or 1, hint(env, "LOCAL_RANK")))
    processes = 1
    number = 0
    for size, rank in levels:
        processes *= size
        number = number * size + (rank or 0)
    return processes, number
