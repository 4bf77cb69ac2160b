"""Where a native feature first differs from a builder's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 1e-4
_CROSSWALK_TOLERANCE = 5e-3  # GEOS computes the corners of planTF's rectangles to about a millimetre
_CROSSWALK = 2  # planTF's polygon_type


class FieldGap(NamedTuple):
    size: float  # the largest absolute difference in one field
    difference: str = ""  # the first that is beyond the tolerance, with its place


def field_gaps(path: str, native: Any, built: Any, *, rounded: bool = False) -> Iterator[FieldGap]:
    """For each field of two serialised features. `rounded` says that native float32 stands for the other's float64."""
    yield from _gaps(path, native, built, rounded, None)


def _gaps(path: str, native: Any, built: Any, rounded: bool, crosswalks: Any) -> Iterator[FieldGap]:
    if isinstance(native, Mapping) and isinstance(built, Mapping):
        if native.keys() != built.keys():
            own = [sorted(map(str, one.keys() - other.keys())) for one, other in ((native, built), (built, native))]
            yield _unlike(path, "keys that the other lacks", *own)
            return
        crosswalks = native["polygon_type"] == _CROSSWALK if "polygon_type" in native else None
        for key in built:
            yield from _gaps(f"{path}.{key}", native[key], built[key], rounded, crosswalks)
    elif isinstance(native, list) and isinstance(built, (list, tuple)):
        if len(native) != len(built):
            yield _unlike(path, "length", len(native), len(built))
            return
        for place, parts in enumerate(zip(native, built)):
            yield from _gaps(f"{path}[{place}]", parts[0], parts[1], rounded, crosswalks)
    elif isinstance(native, (Mapping, list)) or isinstance(built, (Mapping, list, tuple)):
        yield _unlike(path, "type", type(native).__name__, type(built).__name__)
    else:
        yield _array_gap(path, np.asarray(native), np.asarray(built), rounded, crosswalks)


def _array_gap(path: str, native: NDArray[Any], built: NDArray[Any], rounded: bool, crosswalks: Any) -> FieldGap:
    if rounded and native.dtype == np.float32 and built.dtype == np.float64:
        built = built.astype(np.float32)
    if native.shape != built.shape:
        return _unlike(path, "shape", native.shape, built.shape)
    if native.dtype != built.dtype:
        return _unlike(path, "dtype", native.dtype, built.dtype)
    sizes = np.abs(native.astype(np.float64) - built)
    allowed = np.zeros(native.shape)
    if native.dtype.kind == "f":
        allowed += TOLERANCE
        if crosswalks is not None:
            allowed[crosswalks] = _CROSSWALK_TOLERANCE
        allowed = np.maximum(allowed, np.spacing(np.abs(built)))  # far away, one step of a float32 is more than that
    beyond = np.argwhere(~(sizes <= allowed))
    if not len(beyond):
        return FieldGap(float(sizes.max(initial=0)))
    place = tuple(beyond[0].tolist())
    where = f"{path}{list(place) if place else ''}"
    counted = f" ({len(beyond):,} of its {native.size:,} values differ)" if native.size > 1 else ""
    return FieldGap(float(sizes.max()), _unlike(where, "value", native[place], built[place]).difference + counted)


def _unlike(path: str, what: str, native: object, built: object) -> FieldGap:
    return FieldGap(np.inf, f"{path}, {what}: {native!s} native, {built!s} from the builder")
