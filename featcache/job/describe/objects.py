"""What sort of thing a value is, and where an object keeps its state."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import types

import numpy as np

SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, np.ufunc)
# Their objects carry no part of a result, and differ from run to run.
_PLUMBING = {
    *("logging", "loguru", "structlog", "tqdm", "rich", "wandb", "mlflow", "tensorboardX"),
    *("threading", "_thread", "multiprocessing", "concurrent", "asyncio", "queue", "_queue", "subprocess", "psutil"),
    *("socket", "ssl", "requests", "urllib3", "httpx", "aiohttp", "botocore", "boto3", "fsspec", "s3fs", "gcsfs"),
    *("typing", "_abc", "contextvars", "_contextvars", "IPython", "ipykernel"),
}
# What objects note about their own use: warnings that were given, and the like.
_BOOKKEEPING = {
    "deprecation_warnings",
    "_in_target_context_manager",
    "name_or_path",
    "_name_or_path",
    "__weakref__",
    "__dict__",
}


def package_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def bare_name(code: object) -> str:
    """The name of a function or a class, without its module."""
    return str(getattr(code, "__name__", ""))


def is_code(value: object) -> bool:
    """A function, a class or a module. A method that is bound to some object is not, since the object counts too."""
    owner = value.__self__ if isinstance(value, types.BuiltinFunctionType) else None
    return isinstance(value, _CODE) and (owner is None or isinstance(owner, (types.ModuleType, type)))


def is_plumbing(value: object) -> bool:
    if isinstance(value, (dict, list)):
        return isinstance(value, dict) and _is_environment(value)
    packages = {str(cls.__module__).partition(".")[0] for cls in type(value).__mro__ if cls.__name__ != "Generic"}
    packages -= set() if package_of(value) == "typing" else {"typing"}
    return isinstance(value, type(os.environ)) or bool(packages & _PLUMBING)


def _is_environment(value: dict[object, object]) -> bool:
    return "PATH" in value and 2 * sum(name in value for name in os.environ) > len(os.environ)


def attributes_of(value: object) -> dict[str, object]:
    """An object's own state, less what it has only remembered."""
    state = dict(getattr(value, "__dict__", None) or {})
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if name not in _BOOKKEEPING:
                with contextlib.suppress(AttributeError):
                    state[name] = object.__getattribute__(value, name)
    return {
        name: part
        for name, part in state.items()
        if name not in _BOOKKEEPING and "cached_property" not in type(getattr(type(value), name, None)).__name__
    }


def wrapped_by(value: object) -> object:
    """The function behind a wrapper, such as lru_cache's, a property, numba's or np.vectorize."""
    if isinstance(value, (staticmethod, classmethod)):
        return value.__func__
    if isinstance(value, property):
        return value.fget
    if isinstance(value, (functools.cached_property, functools.partialmethod, functools.singledispatchmethod)):
        return value.func
    state = getattr(value, "__dict__", None) or {}
    return next(
        (state[name] for name in ("py_func", "pyfunc", "__wrapped__") if callable(value) and name in state), None
    )


def member_name(member: enum.Enum) -> str:
    """Before Python 3.11, a union of flags has no name."""
    is_union = member.name not in type(member).__members__
    return type(member).__name__ + (f"({member.value})" if is_union else f".{member.name}")
