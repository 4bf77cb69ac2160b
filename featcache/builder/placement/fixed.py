"""A process's fixed share of a build: from flags, from variables, or from torchrun, Slurm or Kubernetes."""

from __future__ import annotations

import re
from collections.abc import Mapping

import psutil

from featcache.builder.placement.launch import Launch, check_range, variable, whole
from featcache.errors import UsageError

_ALONE = "or pass --elastic, which needs no ranks, or --num-nodes 1 to build everything in this process"
_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here up


def find_share(node_rank: int | None, num_nodes: int | None, env: Mapping[str, str]) -> Launch:
    """Flags are final. Variables are checked against the launcher, whose every process becomes a rank of its own."""
    torchrun = find_torchrun(env)
    step = find_step(env)
    if node_rank is None and num_nodes is not None and whole(num_nodes, "--num-nodes") == 1:
        node_rank = 0
    rank_name = "NODE_RANK" if node_rank is None else "--node-rank"
    count_name = "NUM_NODES" if num_nodes is None else "--num-nodes"
    rank = variable(env, rank_name) if node_rank is None else whole(node_rank, rank_name)
    count = variable(env, count_name) if num_nodes is None else whole(num_nodes, count_name)
    if count is not None and count < 1:
        raise UsageError(f"{count_name} is {count}, but a build needs at least 1 node.")

    if rank is not None and count is not None:
        check_range(rank, rank_name, count, count_name)
        source = "flags" if node_rank is not None and num_nodes is not None else f"{rank_name}/{count_name}"
        launch = Launch(source, rank, count, rank, count)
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
    return launch


def _alone(env: Mapping[str, str], rank: int | None, count: int | None, count_name: str) -> Launch:
    if rank is not None:
        raise UsageError(f"NODE_RANK is {rank}, but NUM_NODES is not set. Set both, {_ALONE}.")
    if count not in (None, 1):
        wanted = "NODE_RANK" if count_name == "NUM_NODES" else "--node-rank"
        raise UsageError(f"{count_name} is {count}, but {wanted} is not set. Give it, 0 to {count - 1}, {_ALONE}.")
    if (nodes := variable(env, "SLURM_JOB_NUM_NODES", "SLURM_NNODES") or 1) > 1:
        return Launch(f"no srun step, so 1 of the Slurm job's {nodes} nodes builds it all", 0, 1, 0, 1)
    return Launch("no launcher found", 0, 1, 0, 1)


def _share_node(given: Launch, torchrun: Launch | None, step: Launch | None) -> Launch:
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


def _disagreement(given: Launch, launch: Launch) -> UsageError:
    return UsageError(
        f"{given.name} say node {given.rank} of {given.size}, but {launch.name} makes this process {launch.rank} of "
        f"{launch.size}, on node {launch.node} of {launch.nodes}. Unset NODE_RANK and NUM_NODES to follow "
        f"{launch.name}, or pass --node-rank and --num-nodes, which override all variables."
    )


def _launched(
    env: Mapping[str, str], torchrun: Launch | None, step: Launch | None, count: int | None, count_name: str
) -> Launch | None:
    """The launchers' placement, from the outermost (array or Kubernetes) inwards."""
    spans = torchrun is not None and torchrun.nodes > 1
    inner = torchrun if spans or step is None else step.around(torchrun)
    outer = None
    # A torchrun of several nodes has already joined the pods, or the array's one-node tasks.
    if "SLURM_ARRAY_TASK_ID" in env and not (spans and (variable(env, "SLURM_JOB_NUM_NODES") or 1) == 1):
        outer = _array(env, count, count_name)
    elif not spans and (index := variable(env, "JOB_COMPLETION_INDEX")) is not None:
        if count is None:
            raise UsageError(
                f"JOB_COMPLETION_INDEX is {index}, but Kubernetes does not say how many pods the Job has. "
                f"Set NUM_NODES (or --num-nodes) to its `completions`, {_ALONE}."
            )
        check_range(index, "JOB_COMPLETION_INDEX", count, count_name)
        outer = Launch(f"Kubernetes JOB_COMPLETION_INDEX/{count_name}", index, count, index, count)
    if outer:
        return outer.around(inner)
    if inner and count not in (None, inner.nodes, inner.size):
        raise UsageError(
            f"{count_name} is {count} and no rank is given, while {inner.name} started {inner.size} process(es) on "
            f"{inner.nodes} node(s). Drop {count_name} to follow {inner.name}, or give NODE_RANK or --node-rank too."
        )
    return inner


def find_torchrun(env: Mapping[str, str]) -> Launch | None:
    node = variable(env, "GROUP_RANK")
    if node is None:
        return None
    local = variable(env, "LOCAL_WORLD_SIZE") or 1
    rank, size = variable(env, "RANK"), variable(env, "WORLD_SIZE")
    nodes = variable(env, "GROUP_WORLD_SIZE") or (size or 0) // local
    if not nodes:
        raise UsageError(f"GROUP_RANK is {node}, as under torchrun, but GROUP_WORLD_SIZE is not set. Set it, {_ALONE}.")
    check_range(node, "GROUP_RANK", nodes, "GROUP_WORLD_SIZE")
    if rank is None or size is None:
        rank, size = node * local + (variable(env, "LOCAL_RANK") or 0), nodes * local
    check_range(rank, "RANK", size, "WORLD_SIZE")
    return Launch("torchrun", rank, size, node, nodes, local)


def find_step(env: Mapping[str, str]) -> Launch | None:
    """The srun step. A batch script has SLURM_PROCID and SLURM_NTASKS too, yet runs once, as does an `srun --pty`."""
    step = variable(env, "SLURM_STEP_ID", "SLURM_STEPID")
    size = variable(env, "SLURM_STEP_NUM_TASKS") or (None if step is None else variable(env, "SLURM_NTASKS"))
    rank = variable(env, "SLURM_PROCID")
    if size is None or rank is None or not 0 <= (step or 0) < _SPECIAL_STEP or runs_once(env):
        return None
    check_range(rank, "SLURM_PROCID", size, "SLURM_STEP_NUM_TASKS")
    nodes = variable(env, "SLURM_STEP_NUM_NODES", "SLURM_NNODES") or size
    node = variable(env, "SLURM_NODEID") or 0
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 2(x3),1
    tasks = [int(each) for each, repeats in runs for _ in range(int(repeats or 1))]
    return Launch("Slurm srun", rank, size, node, nodes, tasks[node] if node < len(tasks) else -(-size // nodes))


def runs_once(env: Mapping[str, str]) -> bool:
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


def _array(env: Mapping[str, str], count: int | None, count_name: str) -> Launch:
    """A whole, evenly spaced array numbers the ranks by position; some tasks of one, by their ids."""
    task = whole(env["SLURM_ARRAY_TASK_ID"], "SLURM_ARRAY_TASK_ID")
    low, high, stride, tasks = (variable(env, f"SLURM_ARRAY_TASK_{name}") for name in ("MIN", "MAX", "STEP", "COUNT"))
    low = low or 0
    ids = range(low, (low + ((tasks or 0) - 1) * (stride or 1) if high is None else high) + 1, stride or 1)
    # A lone task with a later id is one share submitted again, not an array of one.
    is_whole = task in ids and tasks in (None, len(ids)) and (len(ids) > 1 or task <= 1)
    if is_whole and count in (None, len(ids)):
        return Launch("Slurm array", ids.index(task), len(ids), ids.index(task), len(ids))
    if count is None:
        raise UsageError(
            f"This is task {task} of a Slurm array whose ids are not a complete, evenly spaced range, so the number of "
            f"nodes is unknown. Submit --array=0-N, or set NUM_NODES to make each task's id its rank, {_ALONE}."
        )
    check_range(task, "SLURM_ARRAY_TASK_ID", count, count_name)
    return Launch(f"Slurm array id/{count_name}", task, count, task, count)
