"""A quick look at the state that a job keeps, to see whether running it has changed any."""

from __future__ import annotations

import itertools
from collections import deque
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType

from featcache.job.api import Job
from featcache.job.generators import is_generator, state_of

_DEPTH = 3
_PARTS = 64  # of each container


def traces_of(job: Job) -> list[object]:
    """Of its attributes, and of the globals and closed-over values that `samples` names."""
    try:
        return [_trace(job, 0), _trace(getattr(job.samples, "__func__", job.samples), 0)]
    except Exception:  # an object that cannot be looked at counts as changed
        return [object()]


def _trace(value: object, depth: int) -> object:
    if isinstance(value, (int, float, itertools.count)):
        return repr(value)
    if is_generator(value):
        return state_of(value)
    if isinstance(value, (set, bytearray)):
        return len(value)
    if isinstance(value, ModuleType):
        return None
    size = len(value) if isinstance(value, (dict, list, deque)) else None
    parts = _parts(value) if depth < _DEPTH else []
    return id(value), size, [_trace(part, depth + 1) for part in parts]


def _parts(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                named.append(cell.cell_contents)
        return [*named, *(value.__defaults__ or ())]
    if isinstance(value, dict):
        return list(itertools.islice(dict.values(value), _PARTS))
    if isinstance(value, (list, tuple, deque)):
        return list(itertools.islice(value, _PARTS))
    owners = [value, *type(value).__mro__] if isinstance(value, Job) else [value]
    attributes = [item for owner in owners for item in getattr(owner, "__dict__", {}).items()]
    return [part for name, part in attributes if not name.startswith("__") and not isinstance(part, FunctionType)]


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]
