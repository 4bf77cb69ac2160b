"""From a job as it is named or passed, to a Job with its settings."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from featcache.causes import cause_of
from featcache.environment import collecting_rarely
from featcache.errors import Error, UsageError
from featcache.job.api import FunctionJob, Job
from featcache.job.settings import REQUIRED, read_settings, settings_of
from featcache.units import show_closest

# By name only: the builder imports no recipe, and a recipe is an ordinary job.
RECIPES = {
    "audio": "featcache.recipes.audio:Audio",
    "av2": "featcache.recipes.av2:Av2",
    "embed": "featcache.recipes.embed:Embed",
    "files": "featcache.recipes.files:Files",
    "kitti": "featcache.recipes.kitti:Kitti",
    "l5kit": "featcache.recipes.l5kit:L5kit",
    "nuplan": "featcache.recipes.nuplan:NuPlan",
    "nuplan-cache": "featcache.recipes.nuplan:NuPlanCache",
    "waymo": "featcache.recipes.waymo:Waymo",
}
_frozen: dict[str, str] = {}
_importing = ContextVar("importing", default=False)


def name_of(source: object) -> str:
    source = source.function if isinstance(source, FunctionJob) else source
    source = source.func if isinstance(source, functools.partial) else source
    return str(getattr(source, "__name__", type(source).__name__))


@contextmanager
def importing() -> Iterator[None]:
    token = _importing.set(True)
    try:
        with collecting_rarely():
            yield
    finally:
        _importing.reset(token)


def make_job(source: Any, settings: Mapping[str, object] | None, batch_size: int | None = None) -> Job:
    """`source` is a function, a Job, a Job's class, or the name of one of these."""
    if _importing.get():  # each new process would start another
        raise UsageError('fc.build ran while its job was imported. Put the call under `if __name__ == "__main__":`.')
    source = find_job(source) if isinstance(source, str) else source
    name, known = name_of(source), settings_of(source)
    is_class = isinstance(source, type) and issubclass(source, Job)
    is_function = callable(source) and not isinstance(source, (type, Job))
    if not (is_class or is_function or isinstance(source, Job)):
        shown = f"the class {name}" if isinstance(source, type) else f"a {type(source).__name__}"
        raise UsageError(f"A job is a function of one input, or a dataclass that inherits fc.Job; got {shown}.")
    if not isinstance(settings or {}, Mapping):
        raise UsageError(f"settings is a {type(settings).__name__}. Give a dict from names to values.")
    _check_fields(source if is_class else type(source))
    values = read_settings(name, known, settings or {})
    if batch_size is not None:
        _check_batch_size(batch_size, name, takes_it=is_function or "batch_size" in known)
        values |= {} if is_function else {"batch_size": batch_size}
    if isinstance(source, Job) and not values:
        return source
    needed = [key for key, setting in known.items() if setting.default is REQUIRED and setting.settable]
    if not isinstance(source, Job) and (missing := [key for key in needed if key not in values]):
        raise UsageError(f"{name} needs " + " ".join(f"--set {key}=..." for key in missing))
    if is_function:
        if inspect.iscoroutinefunction(source) or inspect.isasyncgenfunction(source):
            raise UsageError(f"{name} is async. Wrap it in a plain function that calls asyncio.run.")
        return FunctionJob(source, values, int(batch_size or 0))
    try:
        job: Job = source(**values) if is_class else dataclasses.replace(source, **values)
    except Error:
        raise
    except Exception as error:
        raise UsageError(f"Cannot make the job {name}.\n{cause_of(error).text}") from None
    return job


def _check_batch_size(size: object, name: str, *, takes_it: bool) -> None:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise UsageError(f"--batch-size is {size!r}. Give a whole number, 1 or more.")
    if not takes_it:
        raise UsageError(
            f"--batch-size was given, but the Job {name} has no such setting. Give it a `compute_batch` method and "
            "a field such as `batch_size: int = 32`."
        )


def _check_fields(cls: type) -> None:
    """A dataclass silently ignores a subclass's new default, unless that is a field again."""
    for base in cls.__mro__:
        fields = getattr(base, "__dataclass_fields__", {})
        own = getattr(base, "__annotations__", {}) if "__dataclass_fields__" in vars(base) else {}
        for name, value in vars(base).items():
            if name in fields and name not in own and name in settings_of(base) and not hasattr(value, "__get__"):
                raise UsageError(
                    f"{base.__name__} sets {name}, which would have no effect. Put @dataclass on {base.__name__}, "
                    f"and write it with its type: `{name}: {type(value).__name__} = ...`."
                )


def find_job(spec: str) -> object:
    """What `file.py:name`, `package.module:name` or a recipe's name stands for."""
    where, _, name = RECIPES.get(spec, spec).rpartition(":")
    if not where or not name or name.endswith(".py"):
        close = show_closest(spec, RECIPES)
        raise UsageError(
            f"There is no job {spec!r}.{close} Name one as FILE.py:NAME or MODULE:NAME, or give a recipe: "
            f"{', '.join(RECIPES)}."
        )
    try:
        with importing():
            module = import_file(Path(where).expanduser()) if where.endswith(".py") else _import(where)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import {where}.\n{cause_of(error).text}") from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f"{where} defines no {name}. It defines: {', '.join(own) or 'nothing'}.") from None


def _import(name: str) -> ModuleType:
    if os.getcwd() not in sys.path and not name.startswith("featcache."):
        sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def module_name(path: Path) -> str:
    """The name under which a file, given by its resolved path, is imported or will be."""
    name = path.stem.replace(".", "_")
    while (known := sys.modules.get(name)) and Path(getattr(known, "__file__", None) or "").resolve() != path:
        name += "_"
    return name


def import_file(path: Path) -> ModuleType:
    """With its folder on the path, so that it finds its siblings, and under its own name where that is free."""
    if not path.is_file():
        raise UsageError(f"There is no file {path} to take the job from. The current folder is {os.getcwd()}.")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = module_name(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode is stale after an edit within one second that keeps the file's size.
    exec(compile(_frozen.get(str(path)) or path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def freeze_sources(sources: Mapping[str, str]) -> None:
    """From now on, this process imports these files with these texts, however they are edited meanwhile."""
    _frozen.update({os.path.realpath(path): text for path, text in sources.items()})
    loader = importlib.machinery.SourceFileLoader
    get_code = loader.get_code
    names = {os.path.basename(path) for path in sources}

    def get_frozen_code(self: importlib.machinery.SourceFileLoader, name: str | None = None) -> CodeType | None:
        text = _frozen.get(os.path.realpath(self.path)) if os.path.basename(self.path) in names else None
        return get_code(self, name or self.name) if text is None else self.source_to_code(text, self.path)

    loader.get_code = get_frozen_code  # type: ignore[assignment,method-assign]
