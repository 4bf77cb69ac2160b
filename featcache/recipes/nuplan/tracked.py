"""Cheap copies of the devkit's tracked objects, whose parts are copied when a builder first reads them.

planTF asks for ten thousand objects a sample, most of them the same as in the sample before, and reads the boxes of a
third. A copy is of the devkit's own class, and shares only what cannot change, so a builder may write to it.
"""

from __future__ import annotations

import copy
from typing import Any, Callable, NamedTuple

_ORIGINAL = "_featcache_original"
_deep_copy: Callable[[object], object] = copy.deepcopy


class Stencil(NamedTuple):
    """Makes copies of one object."""

    cls: type
    shared: dict[str, object]  # its attributes that cannot change, and the object itself, which no builder gets

    def copy(self) -> object:
        made: object = object.__new__(self.cls)
        made.__dict__ = self.shared.copy()
        return made


class _LazyPart:
    """A class attribute that copies a part when it is first read. The object's own attribute then hides it."""

    def __init__(self, name: str, copier: Callable[[object], object]) -> None:
        self._name, self._copier = name, copier

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None or _ORIGINAL not in (attributes := instance.__dict__):
            raise AttributeError(self._name)
        part = attributes[self._name] = self._copier(getattr(attributes[_ORIGINAL], self._name))
        return part


def _whole_state(instance: object) -> dict[str, object]:
    """What `copy` and `pickle` take: that of an ordinary object of the devkit's."""
    if _ORIGINAL in vars(instance):
        for name in vars(vars(instance)[_ORIGINAL]):
            getattr(instance, name)
        del vars(instance)[_ORIGINAL]
    return vars(instance)


class StencilMaker:
    """`queries` is the devkit's module of queries, which names the classes of an object's parts."""

    def __init__(self, queries: Any) -> None:
        self._constants = {type(None), bool, int, float, str, queries.TrackedObjectType, queries.SceneObjectMetadata}
        self._lazy: set[tuple[type, str]] = set()
        self._copiers: dict[type, Callable[[Any], object]] = {
            queries.StateSE2: lambda pose: queries.StateSE2(pose.x, pose.y, pose.heading),
            queries.StateVector2D: lambda vector: queries.StateVector2D(vector.x, vector.y),
            queries.OrientedBox: self._copy_box,
        }

    def make(self, original: object) -> Stencil:
        cls = type(original)
        shared = {_ORIGINAL: original}
        for name, part in vars(original).items():
            if type(part) in self._constants:
                shared[name] = part
            elif (cls, name) not in self._lazy:
                setattr(cls, name, _LazyPart(name, self._copy))
                cls.__getstate__ = _whole_state  # type: ignore[method-assign,assignment]
                self._lazy.add((cls, name))
        return Stencil(cls, shared)

    def _copy(self, part: object) -> object:
        return self._copiers.get(type(part), _deep_copy)(part)

    def _copy_box(self, box: object) -> object:
        made = object.__new__(type(box))
        parts = made.__dict__ = box.__dict__.copy()
        for name, part in parts.items():
            if type(part) is not float:
                parts[name] = self._copiers.get(type(part), _deep_copy)(part)
        return made
