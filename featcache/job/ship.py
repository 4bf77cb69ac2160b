"""A job as bytes, for a new process."""

from __future__ import annotations

import functools
import io
import math
import mmap
import os
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np

from featcache.errors import UsageError
from featcache.job import generators
from featcache.job.api import Function, Job
from featcache.job.load import importing, name_of

_SortedSet = tuple[int, bool, list[object]]  # its number, whether it is mutable, and its members


class TooLarge(Exception):
    pass


class _Bounded(io.BytesIO):
    def __init__(self, most: float) -> None:
        self._most = most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise TooLarge
        return super().write(data)


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], *, copies_maps: bool, most: float = math.inf) -> None:
        super().__init__(file)
        self._most = most
        self._copies_maps = copies_maps
        self._sets: dict[int, tuple[object, _SortedSet]] = {}

    def persistent_id(self, value: object) -> object:
        """A set's order depends on the order in which it is filled, and this process's is another in every run."""
        if type(value) is not set and type(value) is not frozenset:
            return None
        if id(value) not in self._sets and all(map(_is_literal, value)):
            self._sets[id(value)] = value, (len(self._sets), type(value) is set, sorted(value, key=repr))
        return self._sets[id(value)][1] if id(value) in self._sets else None

    def reducer_override(self, value: object) -> object:
        if generators.is_generator(value) and not isinstance(value, random.SystemRandom):
            if name := generators.global_name(value):  # as in `from random import choice`: a copy would not be seeded
                return generators.global_generator, (name,)
            if type(value).__module__ != "__main__":
                return generators.unpickled, (pickle.dumps(value), generators.is_unseeded(value))
        if isinstance(value, CodeType):  # cloudpickle 3.1.3 drops its file, by which its source is found
            make, parts = self.dispatch_table[CodeType](value)
            return make, tuple(value.co_filename if type(x) is str and x == "<dynamic-code>" else x for x in parts)
        if isinstance(value, np.memmap) and not self._copies_maps:
            raise TypeError("a mapped file")
        if _array_bytes(value) > self._most:  # it would be copied before any of it is written
            raise TooLarge
        # cloudpickle sends a function under `functools.lru_cache` by its name, which a script's has nowhere else.
        if isinstance(value, functools._lru_cache_wrapper):
            module = sys.modules.get(value.__module__)
            if (
                module is None
                or module.__name__ == "__main__"
                or "<" in value.__wrapped__.__qualname__
                or not is_importable(module)
            ):
                return _cached, (value.__wrapped__, *value.cache_parameters().values())
        return super().reducer_override(value)


def _array_bytes(value: object) -> int:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return int(value.numel() * value.element_size())
    return value.nbytes if isinstance(value, np.ndarray) else 0


def _is_literal(value: object) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in (str, bytes, int, float)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._sets: dict[int, object] = {}

    def persistent_load(self, pid: _SortedSet) -> object:
        number, is_mutable, members = pid
        return self._sets.setdefault(number, set(members) if is_mutable else frozenset(members))


class _DatasetPickler(_Pickler):
    def __init__(self, file: IO[bytes], undo: ExitStack) -> None:
        super().__init__(file, copies_maps=True)
        self._undo = undo
        self._modules = {"__main__"}

    def reducer_override(self, value: object) -> object:
        if isinstance(value, (type, FunctionType)) and value.__module__ not in self._modules:
            self._modules.add(value.__module__)
            module = sys.modules.get(value.__module__)
            if str(getattr(module, "__file__", "")).endswith(".py"):
                self._undo.enter_context(_by_value_unless_importable(module))
        # A mapped file may be larger than memory, so the workers map it too.
        if isinstance(value, np.memmap) and value.filename and value.mode != "c" and value.size:
            whole = value
            while isinstance(whole.base, np.memmap):
                whole = whole.base
            if (
                isinstance(whole.base, mmap.mmap)
                and np.may_share_memory(whole, value)
                and os.path.isfile(value.filename)
            ):
                offset = whole.offset + value.ctypes.data - whole.ctypes.data
                return _mapped, (str(value.filename), value.shape, value.dtype, offset, value.strides)
        return super().reducer_override(value)


def _mapped(path: str, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int, strides: tuple[int, ...]) -> object:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def dump_dataset(dataset: object, file: IO[bytes]) -> None:
    try:
        with ExitStack() as undo:
            _DatasetPickler(file, undo).dump(dataset)
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise UsageError(
            f"Cannot send the dataset to the workers: {error}. Give fc.cache a function that makes the dataset, as in "
            "fc.cache(lambda: MyDataset(...), path), or have the dataset open its files on first use."
        ) from None


def dump(value: object, file: IO[bytes]) -> None:
    _Pickler(file, copies_maps=False).dump(value)


def dumps(value: object, *, copies_maps: bool = True, most: float = math.inf) -> bytes:
    """Raises TooLarge as soon as it is clear that there would be over `most` bytes."""
    file = _Bounded(most)
    _Pickler(file, copies_maps=copies_maps, most=most).dump(value)
    return file.getvalue()


def load(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def _cached(function: Function, maxsize: int | None, typed: bool) -> Function:
    return functools.lru_cache(maxsize, typed)(function)


def dump_job(job: Job) -> bytes:
    """For a new process, which `load_job` sets up to find the same modules."""
    inner = getattr(job, "function", job)
    module = sys.modules.get(getattr(getattr(inner, "func", inner), "__module__", None) or "__main__")
    try:
        with _by_value_unless_importable(module):
            return pickle.dumps(([os.path.abspath(folder) for folder in sys.path], dumps(job)))
    except Exception as error:
        raise UsageError(
            f"Cannot send the job {name_of(job)} to the workers: {error}. Create the object that will not pickle "
            "inside the job's function, or in the setup() of an fc.Job. If it is a global of your script, you can also "
            "move it to a module that the script imports."
        ) from None


@contextmanager
def _by_value_unless_importable(module: ModuleType | None) -> Iterator[None]:
    by_value = module is not None and module.__name__ != "__main__" and not is_importable(module)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def is_importable(module: ModuleType) -> bool:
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
        job: Job = loads(pickled)
    return job
