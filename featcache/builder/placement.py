"""Which share of a build, or of an epoch, is this process's: from flags, or from its launcher's variables."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import psutil

from featcache.errors import UsageError

_ALONE = "or pass --num-nodes 1 to build everything in this process"
_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here up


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


@dataclass(frozen=True)
class _Launch:
    """What one launcher started: `size` processes on `nodes` machines, `local` of them on this one."""

    name: str
    rank: int
    size: int
    node: int
    nodes: int
    local: int = 1

    def around(self, inner: _Launch | None) -> _Launch:
        """Each process of this launch started `inner` in its turn."""
        if inner is None or inner.size == 1:
            return self
        return _Launch(
            f"{self.name} and {inner.name}",
            self.rank * inner.size + inner.rank,
            self.size * inner.size,
            self.node * inner.nodes + inner.node,
            self.nodes * inner.nodes,
            self.local * inner.local,
        )


def find_placement(
    node_rank: int | None, num_nodes: int | None, environ: Mapping[str, str] = os.environ, *, elastic: bool = False
) -> Placement:
    """Where this process stands in a build. An elastic one needs no rank."""
    env = _set_variables(environ)
    if not elastic:
        return _fixed(node_rank, num_nodes, env)
    try:
        return replace(_fixed(node_rank, num_nodes, env), is_elastic=True)
    except UsageError:
        return Placement(0, 1, "no rank found", is_elastic=True)


def _fixed(node_rank: int | None, num_nodes: int | None, env: Mapping[str, str]) -> Placement:
    """Flags are final. Variables are checked against the launcher, whose every process becomes a rank of its own."""
    torchrun = _torchrun(env)
    step = _step(env)
    if node_rank is None and num_nodes is not None and _whole(num_nodes, "--num-nodes") == 1:
        node_rank = 0
    rank_name = "NODE_RANK" if node_rank is None else "--node-rank"
    count_name = "NUM_NODES" if num_nodes is None else "--num-nodes"
    rank = _variable(env, rank_name) if node_rank is None else _whole(node_rank, rank_name)
    count = _variable(env, count_name) if num_nodes is None else _whole(num_nodes, count_name)
    if count is not None and count < 1:
        raise UsageError(f"{count_name} is {count}, but a build needs at least 1 node.")

    if rank is not None and count is not None:
        _check_range(rank, rank_name, count, count_name)
        source = "flags" if node_rank is not None and num_nodes is not None else f"{rank_name}/{count_name}"
        launch = _Launch(source, rank, count, rank, count)
        if node_rank is None:
            launch = _share_node(launch, torchrun, step)
    elif node_rank is not None:
        raise UsageError(f"--node-rank is {rank}, but the number of nodes is not given. Add --num-nodes.")
    else:
        launch = _launched(env, torchrun, step, count, count_name) or _alone(env, rank, count, count_name)
        if rank is not None and (rank >= launch.nodes if torchrun else rank not in (launch.node, launch.rank)):
            raise UsageError(
                f"NODE_RANK is {rank} and NUM_NODES is not set, while {launch.name} makes this node {launch.node} of "
                f"{launch.nodes}. Set NUM_NODES too, or unset NODE_RANK."
            )
    local = (torchrun.local if torchrun else 1) * (step.local if step else 1)
    local_rank = (_variable(env, "SLURM_LOCALID") or 0) if step else 0
    if torchrun:
        local_rank = local_rank * torchrun.local + (_variable(env, "LOCAL_RANK") or 0)
    return Placement(launch.rank, launch.size, launch.name, local, local_rank)


def find_training_rank(environ: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """This process's rank and the world size, from torchrun, srun or Open MPI.

    Only the innermost launcher counts: the tasks of a Slurm array, say, share one build, but train separate models.
    """
    if found := _rank_and_size(environ, "RANK", "WORLD_SIZE"):
        return found
    if "SLURM_PROCID" in environ and (step := _training_step(_set_variables(environ))):
        return step.rank, step.size
    return _rank_and_size(environ, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") or (0, 1)


def _training_step(env: Mapping[str, str]) -> _Launch | None:
    """The srun step. SLURM_PTY_PORT may be inherited, and `srun --pty` starts its other tasks too, with no terminal."""
    step = _step({name: value for name, value in env.items() if name != "SLURM_PTY_PORT"})
    if step is None or step.rank > 0 or not _runs_once(env):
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
    """Whether the task is a shell or an interpreter that was given no script, which ends at once with no terminal."""
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return bool(task.terminal()) and all(word.startswith("-") for word in task.cmdline()[1:])
    except (KeyError, ValueError, psutil.Error):
        return False


def _rank_and_size(environ: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int] | None:
    rank = environ.get(rank_name, "")
    size = environ.get(size_name, "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else None


def _set_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """An empty variable counts as unset."""
    return {name: value.strip() for name, value in environ.items() if value.strip()}


def _alone(env: Mapping[str, str], rank: int | None, count: int | None, count_name: str) -> _Launch:
    if rank is not None:
        raise UsageError(f"NODE_RANK is {rank}, but NUM_NODES is not set. Set both, {_ALONE}.")
    if count not in (None, 1):
        wanted = "NODE_RANK" if count_name == "NUM_NODES" else "--node-rank"
        raise UsageError(f"{count_name} is {count}, but {wanted} is not set. Give it, 0 to {count - 1}, {_ALONE}.")
    if (nodes := _variable(env, "SLURM_JOB_NUM_NODES", "SLURM_NNODES") or 1) > 1:
        return _Launch(f"no srun step, so 1 of the Slurm job's {nodes} nodes builds it all", 0, 1, 0, 1)
    return _Launch("no launcher found", 0, 1, 0, 1)


def _share_node(given: _Launch, torchrun: _Launch | None, step: _Launch | None) -> _Launch:
    """Divide the share that NODE_RANK names among the processes that inherited the variable."""
    if torchrun and torchrun.nodes > 1:
        if torchrun.size == torchrun.nodes:
            return given
        if torchrun.nodes == given.size:
            return torchrun
        raise _disagreement(given, torchrun)
    if step and step.size > 1 and (given.rank, given.size) != (step.rank, step.size):
        if (given.rank, given.size) == (step.node, step.nodes):
            return step.around(torchrun)
        # The usual cause is NODE_RANK=$SLURM_NODEID in the batch script, which every task inherits as 0.
        if step.nodes > 1 or given.size == step.size:
            raise _disagreement(given, step)
        given = given.around(step)
    return given.around(torchrun)


def _disagreement(given: _Launch, launch: _Launch) -> UsageError:
    return UsageError(
        f"{given.name} say node {given.rank} of {given.size}, but {launch.name} makes this process {launch.rank} of "
        f"{launch.size}, on node {launch.node} of {launch.nodes}. Unset NODE_RANK and NUM_NODES to follow "
        f"{launch.name}, or pass --node-rank and --num-nodes, which are final."
    )


def _launched(
    env: Mapping[str, str], torchrun: _Launch | None, step: _Launch | None, count: int | None, count_name: str
) -> _Launch | None:
    """The launchers' placement, from the outermost (array or Kubernetes) inwards."""
    spans = torchrun is not None and torchrun.nodes > 1
    inner = torchrun if spans or step is None else step.around(torchrun)
    outer = None
    # A torchrun of several nodes has already joined the pods, or the array's one-node tasks.
    if "SLURM_ARRAY_TASK_ID" in env and not (spans and (_variable(env, "SLURM_JOB_NUM_NODES") or 1) == 1):
        outer = _array(env, count, count_name)
    elif not spans and (index := _variable(env, "JOB_COMPLETION_INDEX")) is not None:
        if count is None:
            raise UsageError(
                f"JOB_COMPLETION_INDEX is {index}, but Kubernetes does not say how many pods the Job has. "
                f"Set NUM_NODES (or --num-nodes) to its `completions`, {_ALONE}."
            )
        _check_range(index, "JOB_COMPLETION_INDEX", count, count_name)
        outer = _Launch(f"Kubernetes JOB_COMPLETION_INDEX/{count_name}", index, count, index, count)
    if outer:
        return outer.around(inner)
    if inner and count not in (None, inner.nodes, inner.size):
        raise UsageError(
            f"{count_name} is {count} and no rank is given, while {inner.name} started {inner.size} process(es) on "
            f"{inner.nodes} node(s). Drop {count_name} to follow {inner.name}, or give NODE_RANK or --node-rank too."
        )
    return inner


def _torchrun(env: Mapping[str, str]) -> _Launch | None:
    node = _variable(env, "GROUP_RANK")
    if node is None:
        return None
    local = _variable(env, "LOCAL_WORLD_SIZE") or 1
    rank, size = _variable(env, "RANK"), _variable(env, "WORLD_SIZE")
    nodes = _variable(env, "GROUP_WORLD_SIZE") or (size or 0) // local
    if not nodes:
        raise UsageError(f"GROUP_RANK is {node}, as under torchrun, but GROUP_WORLD_SIZE is not set. Set it, {_ALONE}.")
    _check_range(node, "GROUP_RANK", nodes, "GROUP_WORLD_SIZE")
    if rank is None or size is None:
        rank, size = node * local + (_variable(env, "LOCAL_RANK") or 0), nodes * local
    _check_range(rank, "RANK", size, "WORLD_SIZE")
    return _Launch("torchrun", rank, size, node, nodes, local)


def _step(env: Mapping[str, str]) -> _Launch | None:
    """The srun step. A batch script has SLURM_PROCID and SLURM_NTASKS too, yet runs once, as does an `srun --pty`."""
    step = _variable(env, "SLURM_STEP_ID", "SLURM_STEPID")
    size = _variable(env, "SLURM_STEP_NUM_TASKS") or (None if step is None else _variable(env, "SLURM_NTASKS"))
    rank = _variable(env, "SLURM_PROCID")
    if size is None or rank is None or not 0 <= (step or 0) < _SPECIAL_STEP or _runs_once(env):
        return None
    _check_range(rank, "SLURM_PROCID", size, "SLURM_STEP_NUM_TASKS")
    nodes = _variable(env, "SLURM_STEP_NUM_NODES", "SLURM_NNODES") or size
    node = _variable(env, "SLURM_NODEID") or 0
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 2(x3),1
    tasks = [int(each) for each, repeats in runs for _ in range(int(repeats or 1))]
    return _Launch("Slurm srun", rank, size, node, nodes, tasks[node] if node < len(tasks) else -(-size // nodes))


def _runs_once(env: Mapping[str, str]) -> bool:
    """Whether this task is a batch script or a terminal's shell.

    Variables cannot tell: sbatch and srun hand on those of the step that they were typed in. The task's process can.
    """
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        if "SLURM_PTY_PORT" in env and task.terminal():
            return True
        title = " ".join(psutil.Process(task.ppid()).cmdline())
    except (KeyError, ValueError, psutil.Error):
        title = ""
    step = re.match(r"slurmstepd: \[\d+\.(\w+)", title)
    return not step[1].isdigit() if step else "SLURM_PTY_PORT" in env


def _array(env: Mapping[str, str], count: int | None, count_name: str) -> _Launch:
    """A whole, evenly spaced array numbers the ranks by position; some tasks of one, by their ids."""
    task = _whole(env["SLURM_ARRAY_TASK_ID"], "SLURM_ARRAY_TASK_ID")
    low, high, stride, tasks = (_variable(env, f"SLURM_ARRAY_TASK_{name}") for name in ("MIN", "MAX", "STEP", "COUNT"))
    low = low or 0
    ids = range(low, (low + ((tasks or 0) - 1) * (stride or 1) if high is None else high) + 1, stride or 1)
    # A lone task with a later id is one share submitted again, not an array of one.
    whole = task in ids and tasks in (None, len(ids)) and (len(ids) > 1 or task <= 1)
    if whole and count in (None, len(ids)):
        return _Launch("Slurm array", ids.index(task), len(ids), ids.index(task), len(ids))
    if count is None:
        raise UsageError(
            f"This is task {task} of a Slurm array that is no whole, evenly spaced range, so the number of shares is "
            f"unknown. Submit --array=0-N; or set NUM_NODES, and each task's id is its rank; {_ALONE}."
        )
    _check_range(task, "SLURM_ARRAY_TASK_ID", count, count_name)
    return _Launch(f"Slurm array id/{count_name}", task, count, task, count)


def _check_range(rank: int, rank_name: str, count: int, count_name: str) -> None:
    if not 0 <= rank < count:
        raise UsageError(
            f"{rank_name} is {rank}, which is out of range: {count_name} is {count}, so ranks go from 0 to {count - 1}."
        )


def _variable(env: Mapping[str, str], *names: str) -> int | None:
    """The first of the variables that is set."""
    return next((_whole(env[name], name) for name in names if name in env), None)


def _whole(value: object, name: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", str(value).strip()):
        raise UsageError(f"{name} is {value!r}, which is not a whole number.")
    return int(str(value))
