"""Turns a tree of per-sample files, the usual home-made cache, into a cache."""

from __future__ import annotations

import io
import os
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import featcache as fc
from featcache.format.plan import Plan
from featcache.inputs.filesystem import public
from featcache.inputs.reading import read_bytes
from featcache.job.release1.errata import Erratum
from featcache.recipes.common.dataset_files import find, folder_name, folder_tag_companions
from featcache.recipes.common.extras import require
from featcache.recipes.common.misread import misread_among

SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth")
PICKLE_HOLDERS = (b"\x80", b"\x93NUMPY", b"PK")  # how a pickle, a .npy and a zip file start
ZIP_AFTER_ZIP = re.compile(rb"PK\x05\x06.{18}PK\x03\x04", re.DOTALL)  # one archive's end, then the start of another


class PartlyReadError(fc.Error):
    """A file that holds more than its library loads."""


@dataclass
class Files(fc.Job):
    """One sample from each .npz, .npy, .safetensors or .pt file, keyed by its path.

    Each named value in a file becomes a feature. A file with one unnamed value gives the feature `data`.
    """

    trust: bool = field(
        default=False,
        compare=False,
        metadata={"help": "Load pickled objects too. That runs whatever code the files hold."},
    )
    # No one sets this. It tells a cache from those of the first release, which kept a part of some files.
    whole_files: bool = field(default=True, init=False, repr=False)

    version = 1
    fetch = False  # the tag needs the original's folder

    def expand(self, path: str) -> list[str]:
        return find(path, SUFFIXES)

    def companions(self, path: str) -> list[str]:
        return folder_tag_companions(path)

    def samples(self, path: str) -> fc.Sample:
        return fc.Sample(data=path, tags={"folder": folder_name(path)})

    def compute(self, path: str) -> dict[str, Any]:
        suffix = os.path.splitext(path)[1].lower()
        if suffix not in SUFFIXES:
            raise fc.Error(f"{path} does not end in one of {', '.join(SUFFIXES)}. Leave it out of --inputs.")
        data = read_bytes(path)
        file = io.BytesIO(data)
        try:
            if suffix == ".safetensors":
                value = _load_safetensors(data)
            else:
                value = (_load_numpy if suffix in (".npz", ".npy") else _load_torch)(file, self.trust)
        except (fc.Error, MemoryError):
            raise
        except Exception as error:  # each library has its own, and several, for a damaged file
            # numpy and torch take whatever they do not recognise for a pickle.
            refused = isinstance(error, pickle.UnpicklingError) or "allow_pickle" in str(error)
            if refused and not (data.startswith(PICKLE_HOLDERS) and len(data) > 20):
                raise fc.Error(f"{path} is cut off, damaged or no {suffix} file. Copy it again.") from None
            if refused and not self.trust:
                raise fc.Error(
                    f"{path} holds pickled Python objects. Loading a pickle can run any code: "
                    "if you trust these files, add --set trust=true."
                ) from None
            if isinstance(error, (ImportError, AttributeError)):
                raise fc.Error(
                    f"{path} holds an object whose class cannot be imported here: {error}. Install its package, or "
                    "add its folder to PYTHONPATH."
                ) from None
            raise fc.Error(f"{path} is cut off, damaged or no {suffix} file: {str(error) or repr(error)}") from None
        if suffix != ".safetensors" and _holds_more(data, file.tell()):
            raise PartlyReadError(
                f"{path} holds more than one save, as after saving twice to an open file, and loading gives only one. "
                "Save the values together, as one .npz or one dict."
            )
        value = _plain(value)
        if not isinstance(value, dict):
            return {"data": value}
        features = {str(name): part for name, part in value.items()}
        if len(features) < len(value):
            raise PartlyReadError(f"{path} has two names that are the same as text, such as 1 and '1'. Rename one.")
        return features

    def _erratum(self, plan: Plan, inputs: Sequence[object]) -> Erratum | None:
        def fault_of(path: str) -> str | None:
            try:
                Files.compute(self, path)
            except PartlyReadError:
                return f"The first release stored only a part of files such as {public(path)}. Those now fail."
            return None

        def suffix_of(path: str) -> str:
            return os.path.splitext(path)[1]

        return misread_among(plan, inputs, added_setting="whole_files", fault_of=fault_of, batch_of=suffix_of)


def _holds_more(data: bytes, loaded_to: int) -> bool:
    """Whether another save, or appended rows, lie in the file beside what was loaded."""
    if not data.startswith(b"PK"):
        return bool(data[loaded_to:].strip(b"\0\r\n "))
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:  # the last one in the file
            return min((member.header_offset for member in archive.infolist()), default=0) > 0
    except zipfile.BadZipFile:  # torch reads archives that Python does not
        return ZIP_AFTER_ZIP.search(data) is not None


def _load_numpy(file: io.BytesIO, trust: bool) -> Any:
    loaded = np.load(file, allow_pickle=trust)
    return dict(loaded) if isinstance(loaded, Mapping) else loaded


def _load_torch(file: io.BytesIO, trust: bool) -> Any:
    require("torch", "torch")
    import torch

    if not trust and torch.__version__ < "2.6":
        raise fc.Error("Before 2.6, torch cannot load .pt files safely. Upgrade it, or add --set trust=true.")
    return torch.load(file, map_location="cpu", weights_only=not trust)


def _load_safetensors(data: bytes) -> Any:
    require("files", "safetensors")
    import safetensors.numpy

    try:
        return dict(sorted(safetensors.numpy.load(data).items()))
    except KeyError:  # a type that numpy lacks, such as bfloat16
        require("torch", "torch")
        import safetensors.torch

        return dict(sorted(safetensors.torch.load(data).items()))


def _plain(value: Any) -> Any:
    """Arrays of text or objects become lists, and structured arrays dicts of columns: what a cache can hold."""
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        parts = [_plain(part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: _plain(value[name]) for name in value.dtype.names}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "OSU":
        return _plain(value.tolist())
    return value
