"""Enough of a sample's data to tell it from its input's other samples, at a cost that does not grow with its size."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from itertools import islice

import numpy as np

_DEPTH = 4
_PARTS = 16  # of each container
_ELEMENTS = 1024  # of each array, and characters of each text
_NUMBERS = (int, float, bool, type(None))
_ADDRESS = re.compile(r"0x[0-9a-f]+")


class Glimpses:
    """What samples share, such as their open log, keeps its first glimpse: computing may fill its caches."""

    def __init__(self) -> None:
        self._shared: dict[int, tuple[object, str]] = {}  # by id, the objects of the sample before, and their texts
        self._met: dict[int, tuple[object, str]] = {}  # likewise, of this sample
        self._input: object = None
        self._folder = ""

    def of(self, data: object, of_input: object) -> bytes:
        if type(data) is int:
            return b"%d" % data
        if of_input is not self._input:
            path = of_input[0] if isinstance(of_input, tuple) else of_input
            self._input = of_input
            self._folder = os.path.dirname(path) if isinstance(path, str) and os.path.isabs(path) else ""
        self._shared, self._met = self._met, {}
        return self._parts(data, 0).encode("utf-8", "surrogatepass")

    def _text(self, value: object, depth: int) -> str:
        if type(value) in _NUMBERS:
            return repr(value)
        known = self._shared.get(id(value)) or self._met.get(id(value))
        self._met[id(value)] = known = known or (value, self._parts(value, depth))
        return known[1]

    def _parts(self, value: object, depth: int) -> str:
        if isinstance(value, (str, os.PathLike)):
            text = str(value)[:_ELEMENTS]
            # Another node may have the data elsewhere, so a path counts from the input's folder, or by its name.
            if self._folder and text.startswith(self._folder):
                return text[len(self._folder) :]
            return "/".join(text.split("/")[-2:]) if text.startswith("/") else text
        if isinstance(value, (*_NUMBERS, np.generic, range, slice)):
            return str(value)
        if isinstance(value, (bytes, bytearray)):
            return value[:: len(value) // _ELEMENTS + 1].hex()
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return str(value.detach().reshape(-1)[:: value.numel() // _ELEMENTS + 1].tolist())
        if isinstance(value, np.ndarray):
            some = value.flat[:: value.size // _ELEMENTS + 1]
            return self._parts(some.tolist(), depth) if some.dtype.hasobject else some.tobytes().hex()
        if depth >= _DEPTH:
            return ""
        if isinstance(value, (list, tuple)):
            return ",".join([self._text(part, depth + 1) for part in value[:_PARTS]])
        if isinstance(value, (set, frozenset)):
            return ",".join(sorted(self._text(part, depth + 1) for part in value)) if len(value) <= _PARTS else ""
        if isinstance(value, Mapping):
            return ",".join(sorted(self._text(part, depth + 1) for part in islice(value.values(), 4 * _PARTS)))
        if type(value).__module__.startswith("pandas") and hasattr(value, "index") and hasattr(value, "iloc"):
            return self._parts([value.index[:_PARTS].tolist(), value.iloc[:1].to_numpy()], depth)
        slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
        state = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
        return self._parts(state, depth) if state else self._parts(_ADDRESS.sub("", repr(value)), depth)
