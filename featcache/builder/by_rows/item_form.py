"""A dataset's item as features, and back. Its *form* says what a cache cannot: which arrays were tensors, and so on.

A form is None for a value that comes back as it is, or else a list: a word, and that word's details.
"""

from __future__ import annotations

import dataclasses
import datetime
import enum
import importlib
import json
import pathlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Optional

import numpy as np
from numpy.typing import NDArray

from featcache.errors import Error
from featcache.job.describe.objects import attributes_of

Form = Optional[list[Any]]
WHOLE_ITEM = "item"  # the feature of an item that is no dict or tuple
_AS_THEY_ARE = {type(None), bool, int, float, str, bytes, np.ndarray}
_AS_TEXT = (datetime.datetime, datetime.date, datetime.time)


def features_of(item: object) -> tuple[dict[str, object], str]:
    """With its form, as text."""
    value, form = _taken_apart(item)
    if isinstance(value, tuple) and value:
        return {str(place): part for place, part in enumerate(value)}, json.dumps(["places", len(value), form])
    if isinstance(value, dict) and value and all(isinstance(name, str) for name in value):
        return value, json.dumps(["names", list(value), form])
    return {WHOLE_ITEM: value}, json.dumps(["whole", None, form])


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _named(cls: type) -> list[str]:
    return [cls.__module__, cls.__qualname__]


def _taken_apart(value: Any) -> tuple[object, Form]:
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value, None
    if _is_a(value, "torch", "Tensor"):
        return _tensor(value)
    if isinstance(value, (list, tuple)):
        return _sequence(value)
    if isinstance(value, Mapping):
        parts, forms = _mapping(value)
        return parts, forms if kind is dict or not _is_made_from_a_dict(value) else ["mapping", _named(kind), forms]
    if dataclasses.is_dataclass(kind):
        parts, forms = _mapping(attributes_of(value))
        return parts, ["object", _named(kind), forms]
    if _is_a(value, "PIL.Image", "Image") and not (getattr(value, "is_animated", False) and value.format != "MPO"):
        pixels = np.asarray(value.convert("L") if value.mode == "1" else value)
        transparency = value.info.get("transparency")
        transparency = list(transparency) if isinstance(transparency, bytes) else transparency
        return pixels, ["image", value.mode, bytes(value.getpalette() or ()).hex(), transparency]
    if isinstance(value, pathlib.Path):
        return str(value), ["path"]
    if isinstance(value, enum.Enum):
        part, form = _taken_apart(value.value)
        return part, ["member", _named(kind), form]
    if _is_a(value, "pandas", "Timestamp"):
        return value.isoformat(), ["timestamp"]
    if kind in _AS_TEXT:
        return value.isoformat(), ["time", kind.__name__]
    return value, None


def _tensor(tensor: Any) -> tuple[object, Form]:
    torch = sys.modules["torch"]
    form = ["tensor", tensor.dtype == torch.bfloat16]
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor.detach(), form
    if vars(tensor):
        raise Error(
            f"The item holds a {type(tensor).__name__}, whose attributes ({', '.join(vars(tensor))}) a cache would "
            "lose. Return `value.as_subclass(torch.Tensor)`, and wrap it again in fc.cache's transform."
        )
    return tensor.as_subclass(torch.Tensor), ["subclass", _named(type(tensor)), form]


def _sequence(values: list[object] | tuple[object, ...]) -> tuple[object, Form]:
    parts: list[object] | tuple[object, ...] = values
    form: Form = None
    if not _AS_THEY_ARE.issuperset(map(type, values)):
        parts, forms = zip(*map(_taken_apart, values))
        if forms.count(forms[0]) < len(forms):
            form = ["parts", list(forms)]
        elif forms[0]:
            form = ["each", forms[0]]
    if isinstance(values, list):
        return list(parts), form
    return tuple(parts), ["namedtuple", _named(type(values)), form] if hasattr(values, "_fields") else form


def _mapping(values: Mapping[Any, object]) -> tuple[dict[object, object], Form]:
    pairs = {name: _taken_apart(value) for name, value in values.items()}
    forms = [[name if isinstance(name, str) else int(name), form] for name, (_, form) in pairs.items() if form]
    return {name: part for name, (part, _) in pairs.items()}, ["dict", forms] if forms else None


def _is_made_from_a_dict(mapping: Any) -> bool:
    try:
        return list(type(mapping)(dict(mapping))) == list(mapping)
    except Exception:
        return False


class UnknownClass(Error):
    """No module that this process has imported defines it."""


def _subclasses() -> Iterator[type]:
    seen = {id(object)}
    waiting: list[type] = [object]
    while waiting:
        below: list[type] = type.__subclasses__(waiting.pop())
        new = [cls for cls in below if id(cls) not in seen]
        seen.update(map(id, new))
        waiting += new
        yield from new


def _class_named(module: str, name: str) -> type:
    """Nothing is imported: the name comes from a cache, which must not be able to run code."""
    found = getattr(sys.modules.get(module), name, None)
    if not isinstance(found, type):  # it is defined inside a function or a class
        own = [cls for cls in _subclasses() if cls.__qualname__ == name and cls.__module__ == module]
        if not own:
            raise UnknownClass(
                f"The cache's items hold a {module}.{name}, which this program does not define. Import that class "
                "before calling fc.cache. If it was renamed or moved, cache the dataset at another path."
            )
        found = own[-1]
    return found


def _with_classes(form: Any) -> Any:
    if not isinstance(form, list):
        return form
    if form[:1] in (["mapping"], ["member"], ["object"], ["subclass"], ["namedtuple"]) and len(form) == 3:
        return [form[0], _class_named(*form[1]), _with_classes(form[2])]
    return list(map(_with_classes, form))


class ItemMaker:
    """From a sample to the item that it was, for one form."""

    def __init__(self, text: str) -> None:
        self._layout, self._names, form = json.loads(text)
        self._form = _with_classes(form)

    @property
    def is_idle(self) -> bool:
        return self._layout == "names" and self._form is None

    @property
    def only_makes_tensors(self) -> bool:
        """Whether each item is a dict of tensors, and of nothing else."""
        form = self._form
        is_flat = self._layout == "names" and form is not None and form[0] == "dict"
        return is_flat and [part for _, part in form[1]] == [["tensor", False]] * len(self._names)

    def __call__(self, sample: Mapping[str, object]) -> object:
        value: object
        if self._layout == "places":
            value = tuple([sample[str(place)] for place in range(self._names)])
        elif self._layout == "names":
            value = {name: sample[name] for name in self._names}
        else:
            value = sample[WHOLE_ITEM]
        return _put_together(value, self._form)


def _put_together(value: object, form: Form) -> Any:
    return value if form is None else _MAKERS[form[0]](value, *form[1:])


def _make_tensor(array: NDArray[np.generic], is_bfloat16: bool) -> object:
    import torch

    tensor = torch.from_numpy(array)
    return tensor.to(torch.bfloat16) if is_bfloat16 else tensor


def _make_dict(parts: dict[object, object], forms: list[tuple[object, Form]]) -> object:
    return parts | {name: _put_together(parts[name], form) for name, form in forms}


def _make_object(parts: object, cls: type, form: Form) -> object:
    """Without calling the constructor, which ran when the item was first made."""
    made: object = object.__new__(cls)
    for name, part in _put_together(parts, form).items():
        object.__setattr__(made, name, part)
    return made


def _make_image(pixels: NDArray[np.generic], mode: str, palette: str, transparency: object) -> object:
    from PIL import Image

    image = Image.frombytes("L" if mode == "1" else mode, pixels.shape[1::-1], pixels.tobytes())
    if palette:
        image.putpalette(bytes.fromhex(palette))
    if isinstance(transparency, list):
        transparency = bytes(transparency) if palette else tuple(transparency)
    if transparency is not None:
        image.info["transparency"] = transparency
    return image.convert("1") if mode == "1" else image


_MAKERS: dict[str, Callable[..., object]] = {
    "tensor": _make_tensor,
    "subclass": lambda array, cls, form: _put_together(array, form).as_subclass(cls),
    "each": lambda parts, form: type(parts)([_put_together(part, form) for part in parts]),
    "parts": lambda parts, forms: type(parts)(map(_put_together, parts, forms)),
    "namedtuple": lambda parts, cls, form: tuple.__new__(cls, _put_together(parts, form)),
    "dict": _make_dict,
    "mapping": lambda parts, cls, form: cls(_put_together(parts, form)),
    "member": lambda part, cls, form: cls(_put_together(part, form)),
    "timestamp": lambda text: importlib.import_module("pandas").Timestamp(text),
    "object": _make_object,
    "image": _make_image,
    "path": pathlib.Path,
    "time": lambda text, kind: getattr(datetime, kind).fromisoformat(text),
}
