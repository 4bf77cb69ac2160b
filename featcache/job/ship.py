"""A job as bytes, for a new process."""

from __future__ import annotations

import functools
import io
import os
import pickle
import sys
from types import ModuleType

import cloudpickle

from featcache.errors import UsageError
from featcache.job.api import Function, Job
from featcache.job.load import importing, name_of


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """cloudpickle sends a function under `functools.lru_cache` by its name, which a script's has nowhere else."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, functools._lru_cache_wrapper):
            module = sys.modules.get(value.__module__)
            if (
                module is None
                or module.__name__ == "__main__"
                or "<" in value.__wrapped__.__qualname__
                or not _importable(module)
            ):
                return _cached, (value.__wrapped__, *value.cache_parameters().values())
        return super().reducer_override(value)

    @classmethod
    def dumps(cls, value: object) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()


def _cached(function: Function, maxsize: int | None, typed: bool) -> Function:
    return functools.lru_cache(maxsize, typed)(function)


def dump_job(job: Job) -> bytes:
    """For a new process, which `load_job` sets up to find the same modules."""
    inner = getattr(job, "function", job)
    module = sys.modules.get(getattr(getattr(inner, "func", inner), "__module__", None) or "__main__")
    by_value = module is not None and module.__name__ != "__main__" and not _importable(module)
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        return pickle.dumps(([os.path.abspath(folder) for folder in sys.path], _Pickler.dumps(job)))
    except Exception as error:
        raise UsageError(
            f"Cannot send the job {name_of(job)} to the workers: {error}. Make what will not pickle inside the job: "
            "in the function itself, or in the setup() of an fc.Job."
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _importable(module: ModuleType) -> bool:
    """Whether a new process would find this very file under the module's name."""
    parts, folders, spec = module.__name__.split("."), None, None
    for depth in range(len(parts)):
        name = ".".join(parts[: depth + 1])
        try:
            spec = next(filter(None, (finder.find_spec(name, folders) for finder in sys.meta_path)), None)
        except (AttributeError, ImportError, KeyError):
            return False
        if spec is None:
            return False
        folders = list(spec.submodule_search_locations or ())
    return spec is not None and getattr(module, "__file__", spec.origin) == spec.origin


def load_job(data: bytes) -> Job:
    folders, pickled = pickle.loads(data)
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    with importing():
        job: Job = pickle.loads(pickled)
    return job
