"""A new process imports the user's modules afresh. This gives it the values that the caller has changed in them."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, Union

from featcache.job.describe.describer import Describer
from featcache.job.describe.objects import attributes_of, is_code
from featcache.job.load import importing
from featcache.job.on_request import NoRoom, Offer, offer
from featcache.job.ship import TooLarge, dumps, is_importable, loads

DEFAULTS = ("__defaults__", "__kwdefaults__")
_ABSENT = object()


class Binding(NamedTuple):
    """A global that a job reaches, an attribute of one of its classes, or a function's defaults."""

    module: str
    path: str

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    def locate(self) -> tuple[object, str, object]:
        """What holds it, its name there, and its value."""
        *outer, name = self.path.split(".")
        owner: Any = functools.reduce(getattr, outer, importlib.import_module(self.module))
        if name not in DEFAULTS:
            return owner, name, vars(owner).get(name, _ABSENT)
        owner = inspect.unwrap(owner)
        return owner, name, getattr(owner, name)


class PickledValue(NamedTuple):
    binding: Binding
    text: str
    pickled: Union[bytes, Offer, None]  # None where it cannot be sent


def _text(value: object) -> str:
    def name(code: object) -> str:
        return (
            f"{getattr(code, '__module__', '')} {getattr(code, '__qualname__', None) or getattr(code, '__name__', '')}"
        )

    return Describer(name, hides_secrets=False).text(value)


def pack(bindings: Iterable[Binding], most: int = 1 << 20, scratch: str | None = None) -> list[PickledValue]:
    """Pickles each value of up to `most` bytes. A child process can ask for a larger one while `scratch` exists.

    What is in the script itself, or in a notebook, is pickled with the job already.
    """
    is_elsewhere = functools.cache(lambda module: module != "__main__" and is_importable(sys.modules[module]))
    packed = []
    for binding in bindings:
        if "<" in binding.path or not is_elsewhere(binding.module):
            continue
        try:
            _, _, value = binding.locate()
        except AttributeError:
            continue
        if value is _ABSENT or (hasattr(type(value), "__get__") and not is_code(value)):
            continue  # a property, or the like
        packed.append(PickledValue(binding, _text(value), _pickled(value, most, scratch)))
    return packed


def _pickled(value: object, most: int, scratch: str | None) -> bytes | Offer | None:
    try:
        return dumps(value, copies_maps=False, most=most)
    except TooLarge:
        return offer(value, scratch) if scratch else None
    except Exception:
        return None


def unpack(packed: Iterable[PickledValue]) -> list[str]:
    """Where the import has left another value, take the caller's. Returns the names for which that failed."""
    lost = []
    for binding, text, pickled in packed:
        try:
            with importing():
                owner, name, present = binding.locate()
                if present is not _ABSENT and _text(present) == text:
                    continue
                if pickled is None:
                    lost.append(str(binding))
                    continue
                value = pickled.take() if isinstance(pickled, Offer) else loads(pickled)
                if not _fill(present, value):
                    setattr(owner, name, value)
        except NoRoom:
            raise
        except Exception:
            lost.append(str(binding))
    return lost


def _fill(present: object, value: object) -> bool:
    """In place where that is possible, since defaults and other objects may refer to it."""
    if type(present) is not type(value) or is_code(value) or hasattr(value, "__del__"):
        return False  # the copy's finaliser would close what the two then share
    if isinstance(present, dict) and isinstance(value, dict) and type(present).__setitem__ is dict.__setitem__:
        dict.clear(present)
        dict.update(present, value)
    elif isinstance(present, list) and isinstance(value, list):
        present[:] = value
    elif (
        type(present).__new__ is not object.__new__
        or attributes_of(value).keys() - getattr(value, "__dict__", {}).keys()
    ):
        return False
    state, wanted = getattr(present, "__dict__", None), getattr(value, "__dict__", None)
    if state is not None and wanted is not None and state is not present:
        state.clear()
        state.update(wanted)
    return state is not None or isinstance(present, (dict, list))
