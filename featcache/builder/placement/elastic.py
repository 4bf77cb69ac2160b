"""The launchers that make a build elastic. Under them, a program may well build in only one of its processes.

Nothing here raises: a variable that makes no sense is passed over.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Optional

from featcache.builder.placement.launch import Launch, hint


def loosely(name: str, rank: int, count: int | None) -> Launch:
    """One process a machine. A count that is unknown, or too small, becomes the least that the rank allows."""
    rank = max(rank, 0)
    size = max(count or 0, rank + 1)
    return Launch(name if count else f"{name}, with no count", rank, size, rank, size)


def find_mpi(env: Mapping[str, str]) -> Launch | None:
    """An mpirun of several processes. Kubeflow's MPIJob runs one too."""
    if (rank := hint(env, "OMPI_COMM_WORLD_RANK")) is not None:
        name = "Open MPI"
        size = hint(env, "OMPI_COMM_WORLD_SIZE")
        local = hint(env, "OMPI_COMM_WORLD_LOCAL_SIZE")
        local_rank = hint(env, "OMPI_COMM_WORLD_LOCAL_RANK")
    elif (rank := hint(env, "PMI_RANK", "PMI_ID", "PMIX_RANK")) is not None and not _is_sruns_own(env):
        name = "PMI"
        size = hint(env, "PMI_SIZE")
        local = hint(env, "MPI_LOCALNRANKS", "PMI_LOCAL_SIZE")
        local_rank = hint(env, "MPI_LOCALRANKID", "PMI_LOCAL_RANK")
    else:
        return None
    if size == 1:
        return None
    launch = loosely(name, rank, size)
    return replace(launch, local=local or 1, local_rank=local_rank or 0)


def _is_sruns_own(env: Mapping[str, str]) -> bool:
    """`srun --mpi` gives its tasks PMI's variables too, but not the one that MPICH's and Intel's mpirun add."""
    tasks = hint(env, "SLURM_STEP_NUM_TASKS")
    if tasks is None and hint(env, "SLURM_STEP_ID", "SLURM_STEPID") is not None:
        tasks = hint(env, "SLURM_NTASKS")
    return tasks is not None and hint(env, "PMI_SIZE") in (None, tasks) and "MPI_LOCALNRANKS" not in env


def find_machines(env: Mapping[str, str]) -> Launch | None:
    """A service that runs one command on each of several machines."""
    for name, find in _SERVICES.items():
        rank, count = find(env)
        if rank is not None and count != 1:
            return loosely(name, rank, count)
    return None


_Found = tuple[Optional[int], Optional[int]]  # a rank, if the service is there, and a count, if it gives one


def _pytorch_job(env: Mapping[str, str]) -> _Found:
    if "PET_NNODES" in env:  # with an elastic policy it is a range, such as 1:4, and there is no rank
        most = hint({"most": env["PET_NNODES"].rpartition(":")[2]}, "most")
        return hint(env, "PET_NODE_RANK") or 0, most
    is_pod = "KUBERNETES_SERVICE_HOST" in env and "MASTER_ADDR" in env and "LOCAL_RANK" not in env
    return (hint(env, "RANK"), hint(env, "WORLD_SIZE")) if is_pod else (None, None)  # as older operators set them


def _tf_job(env: Mapping[str, str]) -> _Found:
    try:
        config = json.loads(env["TF_CONFIG"])
        cluster = config["cluster"]
        role = config["task"]["type"]
        index = int(config["task"].get("index", 0))
        if isinstance(cluster.get("worker"), dict):  # with dynamic workers, each is told only of itself
            return index, None
        sizes = {name: len(hosts) for name, hosts in cluster.items()}
        sizes.setdefault(role, index + 1)  # an evaluator is not listed
        return index + sum(size for name, size in sizes.items() if name < role), sum(sizes.values())
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None, None


def _skypilot(env: Mapping[str, str]) -> _Found:
    count = hint(env, "SKYPILOT_NUM_NODES") or len(env.get("SKYPILOT_NODE_IPS", "").split())
    return hint(env, "SKYPILOT_NODE_RANK"), count or None


def _batch_nodes(env: Mapping[str, str]) -> _Found:
    return hint(env, "AWS_BATCH_JOB_NODE_INDEX"), hint(env, "AWS_BATCH_JOB_NUM_NODES")


def _batch_array(env: Mapping[str, str]) -> _Found:
    return hint(env, "AWS_BATCH_JOB_ARRAY_INDEX"), hint(env, "AWS_BATCH_JOB_ARRAY_SIZE")


def _sagemaker(env: Mapping[str, str]) -> _Found:
    try:
        hosts = list(json.loads(env["SM_HOSTS"]))
        return hosts.index(env["SM_CURRENT_HOST"]), len(hosts)
    except (ValueError, KeyError, TypeError):
        return None, None


_SERVICES = {
    "Kubeflow PyTorchJob": _pytorch_job,
    "Kubeflow TFJob": _tf_job,
    "SkyPilot": _skypilot,
    "AWS Batch": _batch_nodes,
    "AWS Batch array": _batch_array,
    "SageMaker": _sagemaker,
}
