"""What a worker changes in its process. An inline one borrows the caller's, and all of this is put back."""

from __future__ import annotations

import copy
import ctypes
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from featcache.job import sample_rng
from featcache.job.api import Job
from featcache.job.generators import Generator, global_generators, reseed, restore, state_of

# For each BLAS that numpy may come with: the variable that sets its threads, and the functions that get and set them.
_BLAS = [
    ("MKL", "MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
    *(
        ("OPENBLAS", f"{prefix}openblas_get_num_threads{suffix}", f"{prefix}openblas_set_num_threads{suffix}")
        for prefix in ("", "scipy_")
        for suffix in ("", "64_")
    ),
]


class ThreadCounts:
    """A sum's last bits depend on the threads that share it, so the job gets one, as in a worker process.

    Variables will not do: a library that is loaded has read them, and one that is not would obey them for good.
    """

    def __init__(self) -> None:
        self._before: dict[str, tuple[Callable[[int], object], int]] = {}

    def limit(self) -> None:
        """Each library only once, so that a job may choose otherwise."""
        for name, variable, get, put in _thread_controls():
            if name not in self._before:
                self._before[name] = put, get()
                if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get(f"{variable}_NUM_THREADS")):
                    put(1)

    def __enter__(self) -> ThreadCounts:
        return self

    def __exit__(self, *_: object) -> None:
        for put, count in reversed(self._before.values()):
            put(count)


def _thread_controls() -> Iterator[tuple[str, str, Callable[[], int], Callable[[int], object]]]:
    if torch := sys.modules.get("torch"):
        yield "torch", "MKL", torch.get_num_threads, torch.set_num_threads
    paths: set[str] = set()
    with suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        paths = {line.split(maxsplit=5)[-1].strip() for line in maps if "openblas" in line or "libmkl_rt" in line}
    for path in sorted(paths):
        with suppress(OSError):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for variable, get, put in _BLAS:
                if hasattr(library, get):
                    yield path, variable, getattr(library, get), getattr(library, put)


@contextmanager
def keeping_process() -> Iterator[None]:
    """Restores the environment, the working directory, and the hooks that a worker sets."""
    environ = dict(os.environ)
    folder = os.getcwd()
    hooks = sample_rng.provider, random._urandom  # type: ignore[attr-defined]
    try:
        yield
    finally:
        sample_rng.provider, random._urandom = hooks  # type: ignore[attr-defined]
        for name in set(os.environ) - set(environ):
            del os.environ[name]
        os.environ.update({name: value for name, value in environ.items() if os.environ.get(name) != value})
        with suppress(OSError):
            os.chdir(folder)


@contextmanager
def keeping_generators(objects: list[Generator]) -> Iterator[None]:
    """Restores the states of the global random generators, and of `objects`."""
    known = global_generators()
    states = [(generator, state_of(generator)) for generator in [*known.values(), *objects]]
    cuda = sys.modules["torch"].cuda if "torch" in known else None
    gpu_states = cuda.get_rng_state_all() if cuda and cuda.is_initialized() else None
    # Seeding makes numpy's forget that the system had seeded it, which no state brings back. So a copy stands in.
    numpys = sys.modules.get("numpy.random")
    bits = numpys.get_bit_generator() if numpys and hasattr(numpys, "get_bit_generator") else None
    if numpys and bits:
        numpys.set_bit_generator(copy.deepcopy(bits))
    try:
        yield
    finally:
        if numpys and bits:
            numpys.set_bit_generator(bits)
        for name in global_generators().keys() - known.keys():
            reseed(global_generators()[name], os.urandom(16))
        for generator, state in states:
            if state_of(generator) != state:
                restore(generator, state)
        if cuda and gpu_states:
            cuda.set_rng_state_all(gpu_states)
        elif cuda:
            cuda.manual_seed_all(known["torch"].initial_seed())


@contextmanager
def keeping_attributes(job: Job, *, and_contents: bool) -> Iterator[None]:
    """Each worker finds the job as it was given, without what `setup` has put on it."""
    attributes = vars(job)
    before = dict(attributes)
    if and_contents:
        attributes.update({name: value.copy() for name, value in before.items() if type(value) in (list, dict, set)})
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(before)
