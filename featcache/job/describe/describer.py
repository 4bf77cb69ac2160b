"""Any value as a text that is the same in every process. The value is left as it is, and large ones cost little."""

from __future__ import annotations

import enum
import functools
import io
import json
import marshal
import os
import random
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from featcache.errors import BuildError
from featcache.job.describe.checksums import WHOLE_FILE, bytes_text, file_text, hashed, opened_text
from featcache.job.describe.libraries import KNOWN, PRINTED, transformers_tokenizer
from featcache.job.describe.objects import (
    SCALARS,
    attributes_of,
    bare_name,
    is_code,
    is_plumbing,
    member_name,
    package_of,
    wrapped_by,
)
from featcache.job.describe.paths import files_in, folder_in
from featcache.job.generators import global_name, is_generator, is_unseeded
from featcache.storage.secrets import is_credential, may_be_credential, without_secrets

_DEPTH = 40
_MANY = 256  # items, above which a container is read in blocks
TARGET = "_target_"
_PRINTED_BY_TORCH = {"dtype", "Size", "layout", "memory_format"}


class Describer:
    """`code` is told of each function, class and module that a value holds, and gives the text for it.

    With `omits_folders`, the paths in a list are described without the folder that holds them, which is noted instead.
    """

    PLUMBING = "plumbing"

    def __init__(
        self,
        code: Callable[[object], str] = bare_name,
        known: dict[int, tuple[object, str]] | None = None,
        *,
        hides_secrets: bool = True,
        omits_folders: bool = False,
    ) -> None:
        self._code = code
        self._hides_secrets = hides_secrets
        self._omits_folders = omits_folders
        self._folder: str | None = None  # of the list that is being described
        self._known = {} if known is None else known  # arrays and large containers, which several describers may meet
        self._seen: dict[int, tuple[object, str]] = {}
        self._met: dict[int, Callable[[], None]] = {}
        self.devices: set[str] = set()
        self.has_generator = False
        self.targets: list[str] = []  # what a configuration names for Hydra to make
        self.files: list[str] = []  # some of each list of paths that exist
        self.folders: list[str] = []  # that were omitted

    def leave_out(self, value: object, met: Callable[[], None] | None = None) -> None:
        """`met` is called where some other value holds this one."""
        self._seen[id(value)] = value, "..."
        if met:
            self._met[id(value)] = met

    def text(self, value: object, depth: int = 0) -> str:
        if type(value) in SCALARS:
            if self._folder and isinstance(value, str):
                value = value.removeprefix(self._folder)
            if isinstance(value, (str, bytes)) and len(value) > _MANY:
                return hashed(value) if isinstance(value, str) else bytes_text(memoryview(value))
            return ascii(without_secrets(value) if self._hides_secrets and isinstance(value, str) else value)
        if id(value) in self._seen:
            if met := self._met.get(id(value)):
                met()
            return self._seen[id(value)][1]
        if depth > _DEPTH:
            return "..."
        self.leave_out(value)  # in case it holds itself
        try:
            text = self._compound(value, functools.partial(self.text, depth=depth + 1))
        except BuildError:
            raise
        except Exception:  # a value that resists must not stop a build
            text = type(value).__name__
        text = text if len(text) <= _MANY else hashed(text)
        self._seen[id(value)] = value, text
        return text

    def _compound(self, value: object, text: Callable[[object], str]) -> str:
        if is_code(value):
            return self._code(value)
        if is_plumbing(value):
            return self.PLUMBING
        if package_of(value) != "builtins":
            self._code(type(value))
        if isinstance(value, enum.Enum):
            return f"{member_name(value)} {text(value.value)}"
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return f"{value.dtype} {value.item()!a}"
        if isinstance(value, os.PathLike):
            return text(os.fspath(value))
        if isinstance(value, np.ndarray):
            return self._array(value, text)
        if (known := KNOWN.get(package_of(value))) and (parts := known(value)) is not None:
            return text(parts)
        if (parts := self._special(value)) is not None:
            return text(parts)
        state = attributes_of(value)
        if isinstance(value, (list, tuple, set, frozenset, dict, deque, types.MappingProxyType)):
            own = {name: part for name, part in state.items() if not name.startswith("_")}
            return self._container(value, text) + (text(own) if own else "")
        if isinstance(value, SCALARS):
            return ascii(value.__getnewargs__())  # type: ignore[union-attr]
        if state:
            return f"{type(value).__name__}({text(state)})"
        # Written in C, where only pickling sees its state.
        pickled = value.__reduce_ex__(2)[1:]
        return f"{type(value).__name__}({text([list(p) if isinstance(p, Iterator) else p for p in pickled])})"

    def _special(self, value: Any) -> object:
        """What stands for a value whose attributes would say too little or too much. None for all others."""
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return self._tensor(value)
        if is_generator(value):
            self.has_generator |= not global_name(value)
            return global_name(value) or _generator_state(value)
        if package_of(value) == "torch" and type(value).__name__ == "device":
            self.devices.add(value.type)
            return "device"
        if package_of(value) in PRINTED or isinstance(value, (np.dtype, range, slice)):
            return str(value)
        if package_of(value) == "torch" and type(value).__name__ in _PRINTED_BY_TORCH:
            return str(value)
        if isinstance(value, re.Pattern):
            return [value.pattern, int(value.flags)]
        if isinstance(value, (bytearray, memoryview)):
            return bytes(value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
            return [getattr(value, "__func__", value.__name__), value.__self__]
        if isinstance(value, (weakref.ref, types.GeneratorType, types.CodeType, types.FrameType)):
            return type(value).__name__
        if isinstance(value, io.IOBase) and not isinstance(value, (io.BytesIO, io.StringIO)):
            return (
                opened_text(getattr(value, "name", None))
                if value.readable() and not value.writable()
                else "a file being written"
            )
        if "backend_tokenizer" in dir(type(value)):
            return transformers_tokenizer(value)
        return None if (wrapped := wrapped_by(value)) is None else [wrapped]

    def _tensor(self, tensor: Any) -> object:
        self.devices.add(tensor.device.type)
        if id(tensor) not in self._known:
            data = tensor.detach()
            if data.is_quantized:
                data = data.dequantize()
            data = (data.to_dense() if data.is_sparse else data).cpu().contiguous().reshape(-1)
            content = bytes_text(data.view(sys.modules["torch"].uint8).numpy().data) if len(data) else ""
            self._known[id(tensor)] = tensor, content
        return [str(tensor.dtype), list(tensor.shape), self._known[id(tensor)][1]]

    def _array(self, array: NDArray[Any], text: Callable[[object], str]) -> str:
        if array.dtype.hasobject or array.dtype.kind == "T":
            return f"{list(array.shape)} {text(array.reshape(-1).tolist())}"
        if id(array) not in self._known:
            if isinstance(array, np.memmap) and array.filename and array.nbytes > WHOLE_FILE:
                content = f"{file_text(str(array.filename))} {array.offset} {array.flat[:64].tobytes().hex()}"
            else:
                content = bytes_text(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._known[id(array)] = array, content
        mask = text(np.ma.getmaskarray(array)) if type(array).__name__ == "MaskedArray" else ""
        return f"{array.dtype}{list(array.shape)} {self._known[id(array)][1]}{mask}"

    def _container(self, value: Collection[object], text: Callable[[object], str]) -> str:
        if isinstance(value, Mapping) and isinstance(value.get(TARGET), str):
            self.targets.append(value[TARGET])
        elif isinstance(value, (list, tuple)):
            self.files += files_in(value)
            if self._omits_folders and self._folder is None and (folder := folder_in(value)) is not None:
                self.folders.append(folder)
                self._folder = folder
                try:
                    return self._items(value, text)
                finally:
                    self._folder = None
        return self._items(value, text)

    def _items(self, value: Collection[object], text: Callable[[object], str]) -> str:
        if len(value) > _MANY:
            if id(value) not in self._known and (plain := _plain_text(value, self._folder)):
                self._known[id(value)] = value, plain
            if id(value) in self._known:
                return self._known[id(value)][1]
        if isinstance(value, Mapping):
            items = [
                (key, part) for key, part in value.items() if not (self._hides_secrets and _is_secret_item(key, part))
            ]
            return "{" + ", ".join(sorted(f"{text(key)}: {text(part)}" for key, part in items)) + "}"
        if isinstance(value, (set, frozenset)):
            return "{" + ", ".join(sorted(map(text, value))) + "}"
        return "[" + ", ".join(map(text, value)) + "]"


def _is_secret_item(key: object, value: object) -> bool:
    return isinstance(key, str) and len(key) < 64 and may_be_credential(key) and is_credential(key, value)


def _is_plain(value: object, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict) and depth < 8:
        parts: Any = value.values() if isinstance(value, dict) else value
        return all(_is_plain(part, depth + 1) for part, _ in zip(parts, range(16)))
    return type(value) in SCALARS and not (isinstance(value, str) and without_secrets(value) != value)


def _plain_text(container: Any, folder: str | None) -> str | None:
    """For one of numbers, text and lists and dicts of those, without a Python step for each."""
    try:
        if isinstance(container, Mapping):
            items = sorted(container.items())
        else:
            items = sorted(container) if isinstance(container, (set, frozenset)) else list(container)
        if isinstance(items[0], os.PathLike):
            items = list(map(os.fspath, items))
        if not all(map(_is_plain, items[:: len(items) // 64])):
            return None
        blocks = [crc32c(_as_bytes(items[start : start + 4096], folder)) for start in range(0, len(items), 4096)]
    except (TypeError, ValueError):
        return None
    return hashed(ascii(blocks))


def _as_bytes(items: list[Any], folder: str | None) -> bytes:
    """Raises unless they are plain."""
    if folder is None:
        return marshal.dumps(items, 2)  # the last version that does not tell equal strings from one string
    return json.dumps(items).replace(json.dumps(folder)[:-1], '"').encode()


def _generator_state(generator: Any) -> object:
    """Its seed, where it keeps that, so that the numbers which the caller has drawn make no difference."""
    if is_unseeded(generator):
        return "unseeded"
    if isinstance(generator, np.random.Generator):
        seeds = generator.bit_generator._seed_seq  # type: ignore[attr-defined]
        return generator.bit_generator.state if seeds is None else [seeds.entropy, seeds.spawn_key]
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    return generator.getstate() if isinstance(generator, random.Random) else generator.initial_seed()
