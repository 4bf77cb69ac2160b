"""One sample's values as arrays, and arrays as tensors, with no number changed on the way."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from featcache.errors import UsageError
from featcache.format.tags import EXACT_IN_FLOAT

if TYPE_CHECKING:
    from featcache.format.schema import Leaf

NUMBERS = (bool, int, float, np.number, np.bool_)
# torch has had the wide unsigned types since 2.3.
_WIDER = {} if hasattr(torch, "uint16") else {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


def as_array(value: object) -> NDArray[Any] | None:
    """An array, a tensor, a number or a list of numbers as an array, and bfloat16 as its bits. Else None."""
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "biufc" else None
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()
    kinds = set(map(type, value)) if isinstance(value, list) else {type(value)}
    return numbers_as_array(value, kinds) if all(issubclass(kind, NUMBERS) for kind in kinds) else None


def numbers_as_array(value: Any, types: set[type]) -> NDArray[Any] | None:
    """A number, or a list of them, as an array. None where it has an int that torch, or a float, cannot hold."""
    array = np.array(value)
    if array.dtype.kind in "ib" or not any(issubclass(each, (int, np.integer)) for each in types):
        return array
    if array.dtype.kind == "u":
        return None if int in types else array
    if array.dtype.kind == "O":
        return None
    integers = (int(each) for each in value if isinstance(each, (int, np.integer)))
    return array if all(abs(each) <= EXACT_IN_FLOAT for each in integers) else None


def conform(values: list[object], leaf: Leaf, name: str) -> list[NDArray[Any]]:
    """Values that were stored in several forms, such as 0 and 1.5, in the one that holds them all."""
    shape = leaf.low or ()
    conformed = []
    for value in values:
        array = as_array(value)
        if array is None or not _is_exact(array, np.dtype(leaf.dtype)):
            raise UsageError(
                f"{name!r} has floats in some samples, and in others integers too large for a float to hold exactly. "
                f"Give collate or loader keep=[{name!r}]."
            )
        if array.ndim != len(shape):
            array = np.empty((0, *shape[1:]))  # It was empty.
        conformed.append(array.astype(leaf.dtype, copy=False))
    return conformed


def _is_exact(array: NDArray[Any], dtype: np.dtype[np.generic]) -> bool:
    if array.dtype.kind not in "iu" or dtype.kind != "f" or not array.size:
        return True
    return int(array.min()) >= -EXACT_IN_FLOAT and int(array.max()) <= EXACT_IN_FLOAT


def as_tensor(array: NDArray[Any], is_bfloat16: bool = False) -> torch.Tensor:
    if array.dtype.char == "Q":  # numpy's second name for uint64, which torch does not know
        array = array.view(np.uint64)
    if _WIDER and array.dtype.name in _WIDER:
        array = array.astype(_WIDER[array.dtype.name])
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


def with_tensors(value: object) -> object:
    """One sample's value as it is, but for its arrays, which become tensors that a trainer can move."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return as_tensor(np.require(value, requirements=["C", "W"]))
    if type(value) is dict:
        return {key: with_tensors(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(with_tensors, value))
    return value


def as_filler(fill: float, name: str, dtype: np.dtype[Any], is_bfloat16: bool) -> float:
    """A field's fill, checked, and for bfloat16 as its bits."""
    if not isinstance(fill, NUMBERS):
        raise UsageError(f"The fill for {name!r} is {fill!r}, and must be a number, as in fill={{{name!r}: 0}}.")
    if is_bfloat16 or dtype.kind == "f":
        with np.errstate(over="ignore"):
            held = torch.tensor(fill, dtype=torch.bfloat16) if is_bfloat16 else dtype.type(fill)
        if math.isinf(held) and not math.isinf(fill):
            most = torch.finfo(torch.bfloat16).max if is_bfloat16 else np.finfo(dtype).max
            warnings.warn(
                f"{name!r} is {'bfloat16' if is_bfloat16 else dtype}, which cannot hold {fill!r}, so it is padded with "
                f"{float(held)}. Give it a fill within ±{float(most):g}, as in fill={{{name!r}: ...}}.",
                stacklevel=1,
            )
        return held.view(torch.int16).item() if isinstance(held, torch.Tensor) else float(held)
    if fill and dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= fill <= high or float(fill) % 1:
            advice = f"Give it one from {low} to {high}. With fill={{'FIELD': {fill!r}}}, the other fields get 0."
            raise UsageError(f"{name!r} is {dtype}, which cannot hold {fill!r} as padding. {advice}")
    return fill
