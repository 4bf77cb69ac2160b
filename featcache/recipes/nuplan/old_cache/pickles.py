"""Read other people's pickles without running what is in them."""

from __future__ import annotations

import collections
import io
import pickle
from collections.abc import Sequence
from typing import Any, Callable, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache import Error

_NUMPY_CORE = "numpy._core" if int(np.__version__.split(".")[0]) >= 2 else "numpy.core"
_STORAGES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
}


def load(data: bytes, *, trust: bool) -> Any:
    """The value in a pickle that numpy 1 or 2 wrote, under either numpy.

    Without `trust`, it may hold only numpy arrays and scalars, torch tensors and plain containers. Tensors then come
    back as numpy arrays, so torch need not be installed; only a bfloat16 one stays a tensor.
    With `trust`, the pickle runs whatever code it names.
    """
    try:
        return (_Trusting if trust else _Restricted)(io.BytesIO(data), encoding="latin1").load()
    except (Error, MemoryError):
        raise
    except ImportError as error:
        raise Error(f"The pickle needs a module that is not installed here ({error}).") from error
    except Exception as error:
        raise Error(f"The pickle is cut off or damaged ({type(error).__name__}: {error}).") from error


def _refusal(what: str) -> Error:
    return Error(
        f"The pickle holds {what}, and only arrays, tensors and plain containers are loaded. "
        "If you trust the files to run code on this machine, add --set trust=true."
    )


def _renamed(module: str, core: str) -> str:
    parts = module.split(".")
    return ".".join([core, *parts[2:]]) if parts[:2] in (["numpy", "core"], ["numpy", "_core"]) else module


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_renamed(module, _NUMPY_CORE), name)


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        home = "builtins" if module == "__builtin__" else _renamed(module, "numpy.core")
        if f"{home}.{name}" not in _ALLOWED:
            raise _refusal(f"{module}.{name}")
        return _ALLOWED[f"{home}.{name}"]


# numpy's own constructors would read a pickle's bytes as object pointers if asked to, so these stand in for them.


def _dtype(*args: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(*args)
    if dtype.hasobject:
        raise _refusal("an array of Python objects")
    return dtype


def _empty_array(*_: Any) -> NDArray[np.uint8]:
    """The pickle's next step gives it its shape, dtype and contents."""
    return np.empty(0, np.uint8)


def _scalar(dtype: Any, data: bytes | str = b"") -> Any:
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.ndarray((), _dtype(dtype), data)[()]


def _array_from_buffer(
    data: bytes, dtype: np.dtype[Any], shape: Sequence[int], order: Literal["C", "F"], axes: Sequence[int] | None = None
) -> NDArray[Any]:
    flat = np.frombuffer(bytearray(data), _dtype(dtype))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _latin1(text: str, encoding: str) -> bytes:
    """How protocol 2 spells bytes."""
    if encoding != "latin1":
        raise _refusal(f"text in the codec {encoding!r}")
    return text.encode("latin1")


class _Storage(NamedTuple):
    dtype: str
    data: bytearray


class _StorageHeader(_Restricted):
    def persistent_load(self, pid: tuple[str, ...]) -> str:
        return pid[1]


def _storage(data: bytes) -> _Storage:
    """A tensor's memory. torch's own loader would hand these bytes to an unrestricted unpickler.

    They are five pickles (magic number, version, platform, the storage's type, its key), a count and the elements.
    """
    stream = io.BytesIO(data)
    _, _, platform, dtype, keys = (_StorageHeader(stream).load() for _ in range(5))
    if not platform["little_endian"] or len(keys) != 1 or dtype not in _STORAGES.values():
        raise _refusal("a tensor storage of an unusual layout")
    return _Storage(dtype, bytearray(data[stream.tell() + 8 :]))


def _tensor(
    storage: _Storage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    _grad: bool,
    _hooks: dict[int, Callable[..., None]],
    flags: dict[str, bool] | None = None,
) -> Any:
    if flags:
        raise _refusal("a lazily negated or conjugated tensor")
    dtype = _dtype("int16" if storage.dtype == "bfloat16" else storage.dtype)
    if 0 in shape:
        array = np.empty(shape, dtype)
    elif not storage.data or offset < 0:  # numpy checks every other way for a view to leave its buffer
        raise ValueError("a tensor without its elements")
    else:
        size = dtype.itemsize
        array = np.ndarray(shape, dtype, storage.data, offset * size, [step * size for step in strides])
    if storage.dtype != "bfloat16":
        return array
    import torch

    return torch.from_numpy(array).view(torch.bfloat16)


def _typed_tensor(
    storage: _Storage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    grad: bool,
    hooks: dict[int, Callable[..., None]],
    dtype: str,
    flags: dict[str, bool] | None = None,
) -> Any:
    return _tensor(_Storage(dtype, storage.data), offset, shape, strides, grad, hooks, flags)


_ALLOWED: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (bool, int, float, complex, str, bytes, bytearray)},
    **{f"builtins.{kind.__name__}": kind for kind in (list, tuple, dict, set, frozenset)},
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": collections.defaultdict,
    "_codecs.encode": _latin1,
    "numpy.dtype": _dtype,
    "numpy.ndarray": None,  # only ever an argument of _reconstruct
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "torch.Size": tuple,
    "torch.storage._load_from_bytes": _storage,
    "torch.storage.UntypedStorage": "uint8",
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch.{name}": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.{dtype}": dtype for dtype in ("uint16", "uint32", "uint64")},
}
