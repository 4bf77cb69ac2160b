"""What must be set before a process that runs the job loads its libraries. This module must import none of them."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

WORKER_PID = "FEATCACHE_WORKER_PID"  # tells whose subprocess an orphan is
_LIBRARIES = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR")
_FEW_OBJECTS = 10_000
_RARELY = 200_000  # new objects between two garbage collections; Python has 700 or 2,000
# What a process preloads if workers come from it. A supervisor that starts a new interpreter for them needs less.
WORKERS_MODULES = ("numcodecs", "featcache.worker.worker")
JOB_COMMANDS = ("build", "plan", "check")


def _thread_defaults(environ: Mapping[str, str]) -> dict[str, str]:
    """One thread for each library, or as many as OMP_NUM_THREADS says: a library's own variable overrides that one."""
    count = environ.get("OMP_NUM_THREADS", "").partition(",")[0] or "1"
    names = [*(f"{library}_NUM_THREADS" for library in _LIBRARIES), "VECLIB_MAXIMUM_THREADS"]
    return {name: count for name in names if not environ.get(name)}


def worker_defaults(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that a worker needs, less those that the user has set.

    Without a fixed hash seed, a set of strings iterates in a different order in every interpreter.
    Unless it may ask NVML, `torch.cuda.is_available()` starts CUDA, which no fork survives.
    """
    fixed = {"PYTHONHASHSEED": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    return _thread_defaults(environ) | {name: value for name, value in fixed.items() if not environ.get(name)}


def command() -> str | None:
    """The first word after `featcache`, if this process is the command line and not a program that calls it."""
    is_module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == "featcache.__main__"
    is_command = is_module or os.path.basename(sys.argv[0]) == "featcache"
    return sys.argv[1] if is_command and sys.argv[1:] else None


def start_as_a_worker_would() -> None:
    """Gives the command line the variables of the workers that fork from it.

    The hash seed counts only when an interpreter starts, so a command that runs a job restarts its own.
    """
    lacks_seed = not os.environ.get("PYTHONHASHSEED")
    os.environ.update(worker_defaults(os.environ))
    if lacks_seed and sys.platform == "linux" and command() in JOB_COMMANDS:
        with open("/proc/self/cmdline", "rb") as file:
            os.execv(sys.executable, [os.fsencode(sys.executable), *file.read().split(b"\0")[1:-1]])


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For imports, whose many new objects stay. The garbage collector would walk through them again and again."""
    before = gc.get_threshold()
    is_raised_here = 0 < before[0] < _RARELY
    if is_raised_here:
        gc.set_threshold(_RARELY, *before[1:])
    try:
        yield
    finally:
        if is_raised_here and gc.get_threshold()[0] == _RARELY:  # unless the import set a threshold itself
            # Many new objects go into the oldest generation at once, which is otherwise two walks away. Few are not
            # worth it, since counting the frozen objects is a walk too.
            if gc.get_count()[0] > _FEW_OBJECTS and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.set_threshold(*before)


def preload(*modules: str) -> None:
    """Import these, and hide all that exists from the garbage collector for good, which also shortens the exit.

    Only for a process that has run none of the user's code, whose objects must be found and finalised.
    """
    with collecting_rarely():
        for module in modules:
            importlib.import_module(module)
        gc.freeze()
