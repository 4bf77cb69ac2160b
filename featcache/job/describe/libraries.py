"""What stands for the objects of well-known libraries, whose attributes would say too little or too much."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

from featcache.job.describe.checksums import opened_text
from featcache.job.describe.objects import SCALARS, attributes_of

PRINTED = {"datetime", "decimal", "fractions", "uuid", "ipaddress"}


def transformers_tokenizer(tokenizer: Any) -> object:
    """Each call leaves its padding and truncation in the backend."""
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    state = {name: part for name, part in attributes_of(tokenizer).items() if type(part) in SCALARS}
    return [json.dumps({**backend, "padding": None, "truncation": None}, sort_keys=True), state]


def _pandas(value: Any) -> object:
    kinds = {cls.__name__ for cls in type(value).__mro__}
    if "DataFrame" in kinds:
        return [value.index, [(name, column.to_numpy()) for name, column in value.items()]]
    if "Series" in kinds:
        return [value.index, value.to_numpy()]
    return value.to_numpy() if kinds & {"Index", "ExtensionArray"} else repr(value)


def _arrow(value: Any) -> object:
    if hasattr(value, "column_names"):
        return [value.column_names, value.columns]
    if hasattr(value, "chunks"):
        return value.chunks
    if not hasattr(value, "buffers"):
        return str(value) if type(value).__module__ == "pyarrow.lib" else None
    # Its buffers have padding that nothing sets, so they are not read as they are.
    is_flat = value.type.num_fields == 0
    return [str(value.type), value.to_numpy(zero_copy_only=False) if is_flat else value.to_pylist()]


def _polars(value: object) -> object:
    return value.to_arrow() if hasattr(value, "to_arrow") else str(value)


def _image(value: Any) -> object:
    """No attribute shows its pixels. But one that is not yet decoded has its file, and is left so."""
    if not hasattr(value, "getpalette") or getattr(value, "tile", None):
        return None
    return [value.mode, value.size, value.tobytes(), value.getpalette()]


def _featcache(value: Any) -> object:
    chain = getattr(value, "_chain", None)
    return None if chain is None else [value.digest, value.features, *(chain.transforms or [None]), *chain.inside]


def _omegaconf(value: Any) -> object:
    if not hasattr(value, "_content"):
        return None
    convert = sys.modules["omegaconf"].OmegaConf.to_container
    try:
        return convert(value, resolve=True)
    except Exception:  # some part, which the job may not use, refers to what does not exist
        return convert(value, resolve=False)


# For each package, what stands for one of its objects, or None where its attributes do.
KNOWN: dict[str, Callable[[Any], object]] = {
    "pandas": _pandas,
    "pyarrow": _arrow,
    "polars": _polars,
    "PIL": _image,
    "omegaconf": _omegaconf,
    "tokenizers": lambda value: json.dumps(json.loads(value.__getstate__()), sort_keys=True),
    "datasets": lambda value: getattr(value, "_fingerprint", None),
    "litdata": lambda value: value._reader.config._chunks if type(value).__name__ == "Cache" else None,
    "featcache": _featcache,
    "h5py": lambda value: [opened_text(value.file.filename), value.name],
    "tarfile": lambda value: opened_text(value.name) if hasattr(value, "fileobj") else None,
    "zipfile": lambda value: opened_text(value.filename) if hasattr(value, "fp") else None,
    "sqlite3": lambda value: opened_text(value.execute("pragma database_list").fetchone()[2]),
}
