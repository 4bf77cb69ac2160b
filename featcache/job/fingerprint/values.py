"""A job's circumstances as named values, each of a kind that says how much a change to it is to be feared."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import datetime
import enum
import os
import re
import sys
import tempfile
import types
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from featcache.format.fingerprint import Kind, Value
from featcache.job.describe.checksums import file_text
from featcache.job.describe.describer import Describer
from featcache.job.describe.objects import SCALARS, attributes_of, is_plumbing, package_of
from featcache.job.fingerprint.source import SourceFile, short_digest
from featcache.job.fingerprint.syntax import Key, Step, may_name_a_file
from featcache.job.generators import is_generator
from featcache.job.insides.datasets import holds_datasets, is_dataset

_SHORT = 200  # characters
_PARTS = 64  # of a configuration that is named part by part
_PLACES = re.compile(
    r"(^|[._\[' ])(rank|world_size|num_nodes|nnodes|node_id|n(um)?_(workers|threads|jobs|gpus|cpus)|workers|host(name)?"
    r"|port|verbose|log_level)('\])?$",
    re.IGNORECASE,
)
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|xla|npu)(:\d+)?")
_DEVICE_NAME = re.compile(r"(device|gpu|cuda)(_id|_index)?('\])?$", re.IGNORECASE)
_GENERATED = re.compile(r"(\d\D?){6}|[0-9a-f]{12}")


class Constant(NamedTuple):
    """How a value is written, where that is with literals alone."""

    source: SourceFile
    scope: Mapping[str, object]
    node: ast.expr

    @staticmethod
    def find(source: SourceFile | None, scope: Mapping[str, object], owner: str, name: str) -> Constant | None:
        node = source.constant(owner, name) if source else None
        return Constant(source, scope, node) if source and node else None

    def at(self, step: Step) -> Constant:
        if isinstance(step, Key) and isinstance(self.node, ast.Dict):
            for key, part in zip(self.node.keys, self.node.values):
                if isinstance(key, ast.Constant) and key.value == step.value:
                    return self._replace(node=part)
        return self

    @property
    def text(self) -> str:
        return self.source.constant_text(self.node)

    def is_still(self, value: object) -> bool:
        """Whether nothing has changed the value since it was written, and it is no path."""
        with contextlib.suppress(Exception):
            written = eval(compile(ast.Expression(self.node), "<constant>", "eval"), dict(self.scope))
            return "<path>" not in self.text and text_of(written) == text_of(value)
        return False


def text_of(value: object) -> str:
    """With only the names of the functions and classes that it holds."""
    return Describer().text(value)


def is_plain(value: object) -> bool:
    """Whether it is data alone, and holds no object that could have code or remember things."""
    if isinstance(value, (list, tuple, set, frozenset)):
        return all(map(is_plain, value))
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, (*SCALARS, range, slice, enum.Enum, np.generic, os.PathLike))


def may_be_path(text: str) -> bool:
    return 1 < len(text) < 4096 and "\0" not in text and (may_name_a_file(text) or os.path.isdir(text))


def joined_name(name: str, step: Step) -> str:
    return f"{name}[{step.value!r}]" if isinstance(step, Key) else f"{name}.{step}"


def plain(value: object) -> object:
    """A number or a path of any type as Python's own."""
    if isinstance(value, (np.bool_, np.integer, np.floating, np.str_)):
        return value.item()
    if isinstance(value, os.PathLike) and not is_plumbing(value):
        return os.fspath(value)
    return str(value) if package_of(value) == "torch" and type(value).__name__ == "device" else value


def is_number(value: object) -> bool:
    return value is None or type(value) in (bool, int, float)


def salted(name: str, text: str) -> str:
    """Equal values look different under different names, so no table of digests serves for all."""
    return "#" + short_digest(f"featcache\0{name.rpartition('.')[2]}\0{text}")


def kind_of(name: str, value: object) -> Kind:
    """`value` has been through `plain`."""
    if isinstance(value, (datetime.date, datetime.time, uuid.UUID)):
        return Kind.CLOCK
    if is_generator(value):  # only numpy's newer kind keeps its seed, and the others' state differs in every run
        return Kind.SCALAR if isinstance(value, np.random.Generator) else Kind.CLOCK
    if isinstance(value, enum.Enum):
        return Kind.SCALAR
    if isinstance(value, (tuple, list)) and 0 < len(value) <= 4 and all(map(is_number, value)):
        return Kind.SCALAR  # a size, or a colour
    if not (is_number(value) or (isinstance(value, str) and len(value) <= _SHORT)):
        return Kind.DATA
    if _DEVICE_NAME.search(name) or (isinstance(value, str) and _DEVICE.fullmatch(value)):
        return Kind.DEVICE
    if _PLACES.search(name):
        return Kind.PLACE
    if _is_machine_made(value):
        return Kind.CLOCK
    return Kind.PLACE if isinstance(value, str) and "\0" not in value and os.path.exists(value) else Kind.SCALAR


def _is_machine_made(value: object) -> bool:
    """People type few digits. A setting that was harmless at 100 and at 200 must still be probed at 2."""
    if isinstance(value, str):
        is_scratch = os.path.dirname(value) == tempfile.gettempdir() and os.path.basename(value).startswith("tmp")
        return is_scratch or (bool(_GENERATED.search(value)) and not os.path.exists(value.replace("\0", "")))
    if type(value) is int and value == os.getpid():
        return True
    return len(re.sub(r"e.*|\D", "", repr(value)).strip("0")) >= 6


def value_of(name: str, value: object, text: str) -> Value:
    kind = kind_of(name, value)
    if is_number(value) or (kind is Kind.SCALAR and isinstance(value, (tuple, list))):
        return Value(kind, text[:_SHORT])
    return Value(kind, salted(name, text))


def folder_value(name: str, folders: list[str]) -> Value:
    """Where a list's files lie: as it is spelled, and without links."""
    real = [os.path.realpath(folder) for folder in folders]
    return Value(Kind.FOLDER, f"{salted(name, ascii(folders))} {salted(name, ascii(real))}")


def parts_of(value: object, *, is_own: bool) -> dict[Step, object] | None:
    """The parts of a configuration or of one of the user's objects, to be named one by one. None for all else."""
    torch = sys.modules.get("torch")
    if is_plumbing(value) or isinstance(value, (enum.Enum, type)) or (torch and isinstance(value, torch.nn.Module)):
        return None
    if isinstance(value, dict) or (package_of(value) == "omegaconf" and isinstance(value, Mapping)):
        if len(value) > _PARTS or not all(isinstance(key, str) and key.isidentifier() for key in value):
            return None
        if is_own and attributes_of(value) not in ({}, value):
            return None
        try:
            return {Key(key) if type(value) is dict else key: value[key] for key in sorted(value)}
        except Exception:  # OmegaConf raises for a part that is missing
            return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value))
    if isinstance(value, (list, tuple)) and holds_datasets(value):
        return {Key(place): part for place, part in enumerate(value)}
    is_config = isinstance(value, (argparse.Namespace, types.SimpleNamespace)) or dataclasses.is_dataclass(value)
    if is_config or is_dataset(value) or (is_own and type(value).__new__ is object.__new__):
        parts = attributes_of(value)
        return {name: parts[name] for name in sorted(parts)} if len(parts) <= 4 * _PARTS else None
    return None


def columns_of(value: Any) -> dict[str, object]:
    """Those of a pandas table that has few enough to be named. Nothing for all else."""
    if package_of(value) != "pandas" or type(value).__name__ != "DataFrame":
        return {}
    is_named = (
        len(value.columns) <= _PARTS and value.columns.is_unique and all(type(name) is str for name in value.columns)
    )
    return {name: column.to_numpy() for name, column in value.items()} if is_named else {}


def stamp_of(path: str) -> str | None:
    """Of a file, a saved model's folder or another cache. None for all else: a folder of data may grow freely."""
    try:
        if os.path.isfile(path):
            return file_text(path) if os.path.getsize(path) and not path.endswith(".py") else None
        if os.path.isfile(os.path.join(path, "cache.json")):
            return file_text(os.path.join(path, "manifest.parquet"))
        if os.path.isfile(os.path.join(path, "config.json")) and len(names := os.listdir(path)) <= _PARTS:
            is_model = any(name.endswith((".safetensors", ".bin", ".onnx")) for name in names)
            files = [os.path.join(path, name) for name in sorted(names)]
            return ascii([file_text(file) for file in files if os.path.isfile(file)]) if is_model else None
    except (OSError, ValueError):
        pass
    return None
