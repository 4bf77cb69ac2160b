"""What a new process needs to have the job as the caller has it: a few files in the pool's scratch folder."""

from __future__ import annotations

import contextlib
import os
import pickle

from featcache.causes import cause_of
from featcache.errors import UsageError
from featcache.job import callers_values
from featcache.job.load import freeze_sources, importing
from featcache.job.ship import dump_dataset, load, load_job
from featcache.job.stages import Stages
from featcache.progress import say
from featcache.storage.local import writing
from featcache.units import show_some

SOURCES = "sources"  # the text of each of the user's files, as it was fingerprinted
JOB = "job"
VALUES = "values"  # that the job reaches in the user's modules
ROWS = "rows"  # only where the inputs are rows: the further sources that their dataset reaches, and then that dataset


def put(scratch: str, name: str, content: object) -> None:
    path = os.path.join(scratch, name)
    with writing(path):
        os.makedirs(scratch, exist_ok=True)
        with open(path, "wb") as file:
            pickle.dump(content, file, pickle.HIGHEST_PROTOCOL)


def put_rows(scratch: str, sources: dict[str, str], dataset: object) -> None:
    put(scratch, ROWS, sources)
    path = os.path.join(scratch, ROWS)
    with writing(path), open(path, "ab") as file:
        dump_dataset(dataset, file)


def take_rows(scratch: str, stages: Stages | UsageError) -> Stages | UsageError:
    path = os.path.join(scratch, ROWS)
    if isinstance(stages, UsageError) or not os.path.exists(path):
        return stages
    try:
        with open(path, "rb") as file, importing():
            freeze_sources(pickle.load(file))
            stages.take_rows(load(file))
    except BaseException as error:
        advice = "Put its class in a file that a new Python process can import."
        return UsageError(f"The workers cannot load the dataset. {advice}\n{cause_of(error).text}")
    return stages


def take_sources(scratch: str) -> None:
    with open(os.path.join(scratch, SOURCES), "rb") as file:
        freeze_sources(pickle.load(file))


def take_job(scratch: str) -> Stages | UsageError:
    try:
        with open(os.path.join(scratch, JOB), "rb") as file:
            return Stages(load_job(pickle.load(file)))
    except BaseException as error:
        advice = "Put it in a file that a new Python process can import."
        return UsageError(f"The workers cannot load the job. {advice}\n{cause_of(error).text}")


def take_values(scratch: str, stages: Stages | UsageError) -> Stages | UsageError:
    with open(os.path.join(scratch, VALUES), "rb") as file:
        packed = pickle.load(file)
    try:
        lost = callers_values.unpack(packed) if isinstance(stages, Stages) else []
    except UsageError as error:
        return error
    if lost:
        with contextlib.suppress(FileExistsError), open(os.path.join(scratch, "warned"), "x"):  # by one process only
            say(lost_values(lost))
    if packed and isinstance(stages, Stages):  # its separate features may be made from those values
        try:
            return Stages(stages.job)
        except Exception as error:
            return UsageError(f"The job failed while naming its features in a worker.\n{cause_of(error).text}")
    return stages


def lost_values(names: list[str]) -> str:
    return (
        f"Warning: the workers do not have {show_some(names)} as it is in this process. They import the module "
        "again, and the value cannot be pickled for them. Set it when the module is imported, or in the job's setup. "
        "If the job uses it, the samples computed now are wrong, and no later build can tell: fix the job, and pass "
        "redo='some label'."
    )
