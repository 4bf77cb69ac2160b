import itertools
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

import featcache as fc
from featcache.builder.placement import find_placement, find_training_rank


def torchrun(node, local, sizes):
    """What torchrun sets in process `local` of `node`, where node i runs sizes[i] processes."""
    return {
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": len(sizes),
        "LOCAL_RANK": local,
        "LOCAL_WORLD_SIZE": sizes[node],
        "RANK": sum(sizes[:node]) + local,
        "WORLD_SIZE": sum(sizes),
    }


def sbatch(nodes):
    return {
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_NNODES": nodes,
        "SLURM_NTASKS": nodes,
        "SLURM_PROCID": 0,
        "SLURM_NODEID": 0,
    }


def srun(node, local, sizes):
    runs = [(size, len(list(same))) for size, same in itertools.groupby(sizes)]
    return {
        **sbatch(len(sizes)),
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_NODES": len(sizes),
        "SLURM_STEP_NUM_TASKS": sum(sizes),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(f"{size}(x{n})" if n > 1 else str(size) for size, n in runs),
        "SLURM_NODEID": node,
        "SLURM_PROCID": sum(sizes[:node]) + local,
    }


def array(task, ids, step=1):
    values = {"ID": task, "MIN": min(ids), "MAX": max(ids), "STEP": step, "COUNT": len(ids)}
    return {**sbatch(1), **{f"SLURM_ARRAY_TASK_{name}": value for name, value in values.items()}}


def nodes(rank, count):
    return {"NODE_RANK": rank, "NUM_NODES": count}


def place(env, rank=None, count=None, **options):
    return find_placement(rank, count, {name: str(value) for name, value in env.items()}, **options)


def open_mpi(rank, size, local):
    values = {"RANK": rank, "SIZE": size, "LOCAL_SIZE": local, "LOCAL_RANK": rank % local}
    return {"PMIX_RANK": rank, **{f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}}


def hydra(rank, size, local):
    return {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALNRANKS": local, "MPI_LOCALRANKID": rank % local}


def tf_job(role, index, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})}


SKY = {"SKYPILOT_NODE_RANK": 1, "SKYPILOT_NUM_NODES": 3}
SAGEMAKER = {"SM_HOSTS": '["algo-1","algo-2","algo-3"]', "SM_CURRENT_HOST": "algo-2"}
POD = {"KUBERNETES_SERVICE_HOST": "10.0.0.1", "MASTER_ADDR": "master-0"}


@pytest.mark.parametrize(
    ("env", "flags", "expected", "source"),
    [
        ({}, (), (0, 1, 1), "no launcher found"),
        (nodes("", " "), (), (0, 1, 1), "no launcher found"),
        ({"RANK": 3, "WORLD_SIZE": 8}, (), (0, 1, 1), "no launcher found"),
        ({}, (2, 4), (2, 4, 1), "flags"),
        (nodes(" 1", "3\r"), (), (1, 3, 1), "NODE_RANK/NUM_NODES"),
        (nodes("junk", "junk"), (0, 2), (0, 2, 1), "flags"),
        ({"NUM_NODES": 3}, (2,), (2, 3, 1), "--node-rank/NUM_NODES"),
        ({"NODE_RANK": 2}, (None, 3), (2, 3, 1), "NODE_RANK/--num-nodes"),
        ({**nodes(3, 4), **array(7, [1, 7, 8])}, (None, 1), (0, 1, 1), "flags"),
        (torchrun(1, 1, [2, 2]), (1, 5), (1, 5, 2), "flags"),
        (torchrun(1, 0, [1, 1]), (), (1, 2, 1), "torchrun"),
        ({"GROUP_RANK": 1, "GROUP_WORLD_SIZE": 3}, (), (1, 3, 1), "torchrun"),
        ({**torchrun(1, 1, [2, 2]), "NODE_RANK": 1}, (), (3, 4, 2), "torchrun"),
        ({**torchrun(1, 1, [2, 2]), "NUM_NODES": 2}, (), (3, 4, 2), "torchrun"),
        ({**torchrun(1, 0, [1, 1]), **nodes(2, 5)}, (), (2, 5, 1), "NODE_RANK/NUM_NODES"),
        ({**torchrun(1, 1, [2, 2]), **srun(0, 0, [1, 1])}, (), (3, 4, 2), "torchrun"),
        ({**torchrun(1, 0, [1, 1]), "JOB_COMPLETION_INDEX": 0}, (), (1, 2, 1), "torchrun"),
        ({**torchrun(1, 0, [1, 1]), **array(1, [0, 1])}, (), (1, 2, 1), "torchrun"),
        (srun(3, 0, [2, 2, 2, 1]), (), (6, 7, 1), "Slurm srun"),
        (srun(2, 1, [2, 2, 2, 1]), (), (5, 7, 2), "Slurm srun"),
        ({**srun(1, 1, [2, 2]), **nodes(3, 4)}, (), (3, 4, 2), "NODE_RANK/NUM_NODES"),
        ({**srun(0, 0, [1]), **nodes(3, 4)}, (), (3, 4, 1), "NODE_RANK/NUM_NODES"),
        (sbatch(4), (), (0, 1, 1), "no srun step, so 1 of the Slurm job's 4 nodes builds it all"),
        ({**srun(0, 0, [1, 1]), "SLURM_PTY_PORT": 4242}, (), (0, 1, 1), "no srun step"),
        ({**srun(0, 0, [1, 1]), "SLURM_STEP_ID": 4294967290}, (), (0, 1, 1), "no srun step"),
        (array(7, range(1, 10, 2), 2), (), (3, 5, 1), "Slurm array"),
        (array(4, range(1, 5)), (None, 4), (3, 4, 1), "Slurm array"),
        (array(1, [1]), (), (0, 1, 1), "Slurm array"),
        ({**array(3, [3]), "NUM_NODES": 8}, (), (3, 8, 1), "Slurm array id/NUM_NODES"),
        ({**array(5, [2, 5, 6]), "NUM_NODES": 8}, (), (5, 8, 1), "Slurm array id/NUM_NODES"),
        ({"JOB_COMPLETION_INDEX": 2, "NUM_NODES": 3}, (), (2, 3, 1), "Kubernetes JOB_COMPLETION_INDEX/NUM_NODES"),
        ({"JOB_COMPLETION_INDEX": 2}, (None, 3), (2, 3, 1), "Kubernetes JOB_COMPLETION_INDEX/--num-nodes"),
        (open_mpi(0, 1, 1), (), (0, 1, 1), "no launcher found"),
        ({"SKYPILOT_NODE_RANK": 0, "SKYPILOT_NUM_NODES": 1}, (), (0, 1, 1), "no launcher found"),
        ({"SM_HOSTS": "[", "SM_CURRENT_HOST": "a", "TF_CONFIG": "7", "PMI_RANK": "x"}, (), (0, 1, 1), "no launcher"),
        (open_mpi(1, 4, 2), (1, 4), (1, 4, 2), "flags"),
        (open_mpi(0, 4, 2), (None, 1), (0, 1, 1), "flags"),
        ({**SKY, **nodes(1, 3)}, (), (1, 3, 1), "NODE_RANK/NUM_NODES"),
        ({**srun(1, 1, [2, 2]), "PMI_RANK": 3, "PMI_SIZE": 4}, (), (3, 4, 2), "Slurm srun"),
        ({**srun(1, 1, [2, 2]), "PMIX_RANK": 3}, (), (3, 4, 2), "Slurm srun"),
        ({**srun(0, 0, [1]), "PMIX_RANK": 0}, (), (0, 1, 1), "Slurm srun"),
        ({**array(1, [0, 1]), **open_mpi(1, 2, 2)}, (), (1, 2, 2), "Slurm array"),
        ({**SKY, **torchrun(1, 1, [2, 2, 2])}, (), (3, 6, 2), "torchrun"),
        ({**SAGEMAKER, **torchrun(1, 0, [1, 1, 1])}, (), (1, 3, 1), "torchrun"),
        ({**open_mpi(1, 2, 1), **torchrun(1, 1, [2, 2])}, (), (3, 4, 2), "torchrun"),
    ],
)
def test_placements(env, flags, expected, source):
    found = place(env, *flags)
    assert (found.rank, found.num_nodes, found.local_processes) == expected
    assert found.source.startswith(source)
    assert not found.is_elastic and found.recorded_nodes == found.num_nodes
    assert place(env, *flags, elastic=True).is_elastic


@pytest.mark.parametrize(
    ("env", "expected", "source"),
    [
        (open_mpi(5, 8, 4), (5, 8, 4, 1), "Open MPI"),
        (hydra(2, 3, 3), (2, 3, 3, 2), "PMI"),
        ({"PMIX_RANK": 0}, (0, 1, 1, 0), "PMI, with no count"),
        ({**sbatch(3), **open_mpi(1, 6, 2)}, (1, 6, 2, 1), "Open MPI"),
        ({**srun(1, 0, [1, 1]), **open_mpi(5, 6, 2)}, (5, 6, 2, 1), "Open MPI"),
        ({**srun(1, 0, [1, 1]), **hydra(1, 2, 1)}, (1, 2, 1, 0), "PMI"),
        ({"PET_NODE_RANK": 1, "PET_NNODES": 4, "RANK": 1, "WORLD_SIZE": 32}, (1, 4, 1, 0), "Kubeflow PyTorchJob"),
        ({"PET_NODE_RANK": 1, "PET_NNODES": 4, "JOB_COMPLETION_INDEX": 1}, (1, 4, 1, 0), "Kubeflow PyTorchJob"),
        ({"PET_NNODES": "1:4"}, (0, 4, 1, 0), "Kubeflow PyTorchJob"),
        ({**POD, "RANK": 2, "WORLD_SIZE": 3}, (2, 3, 1, 0), "Kubeflow PyTorchJob"),
        (tf_job("worker", 1, worker=["a", "b"], chief=["c"]), (2, 3, 1, 0), "Kubeflow TFJob"),
        (tf_job("worker", 0, worker={"0": "a"}, ps=[]), (0, 1, 1, 0), "Kubeflow TFJob, with no count"),
        (SKY, (1, 3, 1, 0), "SkyPilot"),
        ({"SKYPILOT_NODE_RANK": 0, "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2"}, (0, 2, 1, 0), "SkyPilot"),
        ({**SKY, **torchrun(0, 1, [2])}, (3, 6, 2, 1), "SkyPilot and torchrun"),
        ({"AWS_BATCH_JOB_NODE_INDEX": 1, "AWS_BATCH_JOB_NUM_NODES": 4}, (1, 4, 1, 0), "AWS Batch"),
        ({"AWS_BATCH_JOB_ARRAY_INDEX": 7, "AWS_BATCH_JOB_ARRAY_SIZE": 9}, (7, 9, 1, 0), "AWS Batch array"),
        (SAGEMAKER, (1, 3, 1, 0), "SageMaker"),
        ({**SAGEMAKER, **open_mpi(3, 6, 2)}, (3, 6, 2, 1), "Open MPI"),
    ],
)
def test_launchers_that_make_a_build_elastic(env, expected, source):
    found = place(env)
    assert (found.rank, found.num_nodes, found.local_processes, found.local_rank) == expected
    assert found.source == source and found.is_elastic and found.recorded_nodes == 0


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"JOB_COMPLETION_INDEX": 5}, (5, 1, 0)),
        (nodes("$RANK", 2), (0, 1, 0)),
        ({"NODE_RANK": 2, **torchrun(0, 1, [2])}, (5, 2, 1)),
        ({**array(4, [0, 1, 4]), **srun(0, 2, [3]), "SLURM_LOCALID": 2}, (14, 3, 2)),
        ({"GROUP_RANK": 3, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 3}, (0, 4, 3)),
    ],
)
def test_an_elastic_node_needs_no_sound_rank_and_still_shares_its_machine(env, expected):
    with pytest.raises(fc.UsageError):
        place(env)
    found = place(env, elastic=True)
    assert (found.rank, found.local_processes, found.local_rank) == expected and found.rank < found.num_nodes


def test_flags_that_contradict_each_other_are_refused_in_an_elastic_build_too():
    with pytest.raises(fc.UsageError, match="out of range"):
        place({}, 2, 2, elastic=True)


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        (nodes(2, 2), (), "NODE_RANK is 2, which is out of range: NUM_NODES is 2, so ranks go from 0 to 1"),
        ({}, (-1, 2), "--node-rank is -1, which is out of range"),
        ({}, (0, 0), "--num-nodes is 0"),
        ({}, (1.5, 2), "--node-rank is 1.5, which is not a whole number"),
        ({}, (True, 2), "not a whole number"),
        (nodes("$RANK", 2), (), r"NODE_RANK is '\$RANK', which is not a whole number"),
        ({"NODE_RANK": 0}, (), "NUM_NODES is not set"),
        ({"NUM_NODES": 2}, (), "NODE_RANK is not set"),
        ({}, (0,), "Add --num-nodes"),
        ({}, (None, 2), "--node-rank is not set"),
        ({"JOB_COMPLETION_INDEX": 0}, (), "Set NUM_NODES.*completions"),
        ({"JOB_COMPLETION_INDEX": 3, "NUM_NODES": 3}, (), "JOB_COMPLETION_INDEX is 3, which is out of range"),
        ({"GROUP_RANK": 0}, (), "GROUP_WORLD_SIZE is not set"),
        (array(0, [0, 1, 4]), (), "evenly spaced.*NUM_NODES"),
        (array(3, [3]), (), "task 3.*NUM_NODES"),
        ({**array(9, [8, 9]), "NUM_NODES": 4}, (), "SLURM_ARRAY_TASK_ID is 9, which is out of range"),
        ({**array(1, [0, 1]), "NODE_RANK": 0}, (), "NODE_RANK is 0.*Slurm array"),
        ({**srun(1, 0, [1, 1]), **nodes(0, 2)}, (), "say node 0 of 2, but Slurm srun makes this process 1 of 2"),
        ({**srun(0, 0, [1, 1]), "NUM_NODES": 4}, (), "NUM_NODES is 4 and no rank is given"),
        ({**torchrun(0, 1, [2, 2]), **nodes(0, 3)}, (), "Unset NODE_RANK and NUM_NODES"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(env, flags, message):
    with pytest.raises(fc.UsageError, match=message):
        place(env, *flags)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.integers(0, 5), st.integers(2, 4), st.integers(1, 3))
def test_the_processes_of_any_launch_take_each_share_once(sizes, first, tasks, step):
    ids = range(first, first + tasks * step, step)
    slots = [(node, local) for node, size in enumerate(sizes) for local in range(size)]
    alone = [torchrun(0, local, sizes[:1]) for local in range(sizes[0])]
    launches = [
        [torchrun(*slot, sizes) for slot in slots],
        [srun(*slot, sizes) for slot in slots],
        [{**srun(*slot, sizes), **nodes(slot[0], len(sizes))} for slot in slots],
        [{**torchrun(*slot, sizes), **nodes(len(sizes) - 1 - slot[0], len(sizes))} for slot in slots],
        [{**array(task, ids, step), **srun(*slot, sizes)} for task in ids for slot in slots],
        [{**array(task, ids, step), **inner} for task in ids for inner in alone],
        [{**srun(*slot, sizes), **inner} for slot in slots for inner in alone],
        [{**nodes(node, tasks), **inner} for node in range(tasks) for inner in alone],
        [{"JOB_COMPLETION_INDEX": pod, "NUM_NODES": tasks, **inner} for pod in range(tasks) for inner in alone],
    ]
    for launch in launches:
        found = sorted((placement.rank, placement.num_nodes) for placement in map(place, launch))
        assert found == [(rank, len(launch)) for rank in range(len(launch))], launch


@contextmanager
def slurm_task(step, terminal, program=("sh",)):
    """The id of a real process whose parent has the title of slurmstepd."""
    adopt = "os.setsid(); os.open(os.ttyname(2), os.O_RDWR);" if terminal else ""
    task = f"import os; {adopt} os.execvp('sh', {program!r})"
    ends = os.openpty()
    command = [f"slurmstepd: [7.{step}]", "-c", '"$0" -S -c "$1"; exit', sys.executable, task]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": ends[1]}
    with subprocess.Popen(command, executable="sh", start_new_session=True, **pipes) as process:
        process.stdin.write(b"echo $$\n")
        process.stdin.flush()
        yield int(process.stdout.readline())
    for end in ends:
        os.close(end)


@pytest.mark.parametrize(
    ("step", "terminal", "inherited", "ranks"),
    [
        ("0", False, {}, 2),
        ("0", True, {"SLURM_PTY_PORT": 4242}, 1),
        ("1", False, {"SLURM_PTY_PORT": 4242}, 2),
        ("batch", False, {}, 1),
    ],
    ids=["srun", "srun --pty", "srun from a --pty shell", "sbatch from a step"],
)
@pytest.mark.filterwarnings("error")
def test_a_steps_variables_count_only_in_the_step_itself(step, terminal, inherited, ranks):
    with slurm_task(step, terminal) as pid:
        env = {**srun(0, 0, [2]), **inherited, "SLURM_TASK_PID": pid}
        assert place(env).num_nodes == ranks
        assert find_training_rank({name: str(value) for name, value in env.items()}) == (0, ranks)


def test_a_script_under_srun_pty_is_told_that_it_reads_everything():
    with slurm_task("0", True, ("sh", "-s", "train.py")) as pid:
        env = {**srun(0, 0, [2]), "SLURM_PTY_PORT": 4242, "SLURM_TASK_PID": pid}
        with pytest.warns(UserWarning, match="reads the whole dataset"):
            assert find_training_rank({name: str(value) for name, value in env.items()}) == (0, 1)
