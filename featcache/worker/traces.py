"""A quick look at the state that a job keeps, to see whether running it has changed any."""

from __future__ import annotations

import itertools
from collections import deque
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType

import numpy as np

from featcache.job.api import Job
from featcache.job.generators import is_generator, state_of

_DEPTH = 3
_PARTS = 64  # of each container


class _Same:
    """Equal only for the very same object, which it keeps, so that no later one can have its address."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def traces_of(job: Job, *, with_generators: bool = True) -> list[object]:
    """Of its attributes, and of the globals and closed-over values that its methods name."""
    try:
        methods = [getattr(job, name, None) for name in ("samples", "compute", "compute_batch")]
        values = [job, *(getattr(method, "__func__", method) for method in methods)]
        return [_trace(value, 0, with_generators) for value in values]
    except Exception:  # an object that cannot be looked at counts as changed
        return [object()]


def kept_state(job: Job) -> list[object]:
    """What may carry over from one sample to the next. A recipe keeps nothing that changes its results."""
    return [] if type(job).__module__.startswith("featcache.") else traces_of(job, with_generators=False)


def _trace(value: object, depth: int, with_generators: bool) -> object:
    if isinstance(value, (int, float, itertools.count)):
        return repr(value)
    if isinstance(value, str):
        return value
    if is_generator(value):
        return state_of(value) if with_generators else None
    if isinstance(value, (set, bytearray)):
        return len(value)
    if isinstance(value, ModuleType):
        return None
    if type(value) is np.ndarray:
        return _Same(value), value.flat[:_PARTS].tobytes()
    size = len(value) if isinstance(value, (dict, list, deque)) else None
    parts = _parts(value) if depth < _DEPTH else []
    return _Same(value), size, [_trace(part, depth + 1, with_generators) for part in parts]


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
