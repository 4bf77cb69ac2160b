"""How two computations of the same samples differ, field by field. A field is one leaf of a feature."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAME_DEVICE = 1e-5  # of a field's largest magnitude
ACROSS_DEVICES = 1e-2  # and for floats of 16 bits
_LARGEST_DOUBLE_GAP = 1e-3
Path = tuple[object, ...]
Samples = dict[str, Mapping[str, object]]  # features by key


class Leeway(NamedTuple):
    tolerance: float
    coarse: frozenset[str]  # the features that have floats of 16 bits
    folders: Sequence[str]  # that may have had other paths when the stored samples were computed


class Gap(NamedTuple):
    size: float  # the largest absolute difference; infinite where there is no such number
    matters: bool


_UNLIKE = Gap(math.inf, True)
_NONE = Gap(0.0, False)


def feature_of(field: str) -> str:
    return field.partition("\0")[0]


def _leaves(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    if isinstance(value, dict) and value:
        for key, part in value.items():
            yield from _leaves(part, (*path, str(key)))
    elif isinstance(value, (list, tuple)) and value and not {type(part) for part in value} <= {int, float, bool}:
        for place, part in enumerate(value):
            yield from _leaves(part, (*path, place))
    else:
        yield path, value


def _field(path: Path) -> str:
    return f"{path[0]}\0" + "".join("[]" if isinstance(step, int) else f".{step}" for step in path[1:])


def compare(before: Samples, now: Samples, leeway: Leeway) -> dict[str, Gap]:
    """For the samples that both have. A shape is a field of its own, since random values may have a fixed one."""
    gaps: dict[str, Gap] = {}
    for key in before.keys() & now.keys():
        old, new = (dict(_leaves(dict(sample), ())) if sample else {} for sample in (before[key], now[key]))
        for path in {**old, **new}:
            field = _field(path)
            tolerance = ACROSS_DEVICES if path[0] in leeway.coarse else leeway.tolerance
            if path in old and path in new and _form(old[path]) == _form(new[path]):
                found = {field: _gap(old[path], new[path], tolerance, leeway.folders)}
            else:
                found = {field: _UNLIKE, f"{field}'s shape": _UNLIKE}
            for name, gap in found.items():
                known = gaps.get(name, _NONE)
                gaps[name] = Gap(max(known.size, gap.size), known.matters or gap.matters)
    return gaps


def _form(leaf: object) -> object:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype, leaf.shape
    return (type(leaf), len(leaf)) if isinstance(leaf, (list, tuple)) else type(leaf)


def _gap(old: object, new: object, tolerance: float, folders: Sequence[str]) -> Gap:
    if isinstance(old, str) and isinstance(new, str):
        return _NONE if old == new or _differ_by_a_path(old, new, folders) else _UNLIKE
    if not isinstance(old, (np.ndarray, np.generic, int, float, list, tuple)):
        return _NONE if old == new else _UNLIKE
    before, now = np.asarray(old).reshape(-1), np.asarray(new).reshape(-1)
    is_equal = (before == now) | ((before != before) & (now != now))
    if is_equal.all():
        return _NONE
    if before.dtype.hasobject or now.dtype.hasobject:
        return _UNLIKE
    with np.errstate(all="ignore"):
        size = float(np.abs(before[~is_equal].astype(np.float64) - now[~is_equal]).max())
        magnitude = float(np.abs(before[np.isfinite(before)].astype(np.float64)).max(initial=0))
    if not math.isfinite(size):
        return _UNLIKE
    if before.dtype.kind != "f":
        return Gap(size, True)
    allowed = tolerance * magnitude
    # 1e-5 of a map coordinate is tens of metres, and of a Unix time, hours.
    if before.dtype == np.float64 and _needs_doubles(before):
        allowed = min(allowed, max(_LARGEST_DOUBLE_GAP, tolerance**2 * magnitude))
    return Gap(size, size > allowed)


def _needs_doubles(values: NDArray[np.float64]) -> bool:
    """Not so for the results of float32 arithmetic that are only stored as float64."""
    finite = values[np.isfinite(values)]
    with np.errstate(over="ignore"):
        return bool((finite != finite.astype(np.float32)).any())


def _differ_by_a_path(old: str, new: str, folders: Sequence[str]) -> bool:
    for folder in folders:
        parts = re.split(re.escape(folder.rstrip("/")) + r"(?=/|$)", new)
        if len(parts) > 1 and re.fullmatch(r"[^\n]*".join(map(re.escape, parts)), old):
            return True
    return False
