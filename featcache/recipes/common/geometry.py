"""Plane geometry that the driving recipes share. Metres and radians; angles turn counter-clockwise."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def into_axes(vectors: Array, heading: Array | float) -> Array:
    """`vectors` (..., 2) in axes whose x points along `heading`, which broadcasts against (...)."""
    cos, sin = np.cos(heading), np.sin(heading)
    x, y = vectors[..., 0], vectors[..., 1]
    return np.stack([cos * x + sin * y, cos * y - sin * x], axis=-1)


def wrap(angle: Array) -> Array:
    """The same angles in [-pi, pi)."""
    wrapped: Array = (angle + np.pi) % (2 * np.pi) - np.pi
    return wrapped
