"""The types of what a Dataset gives for one sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tag = Union[bool, int, float, str]
Branch = Union[list["Value"], tuple["Value", ...], dict[Union[str, int], "Value"]]
Value = Union[None, Tag, bytes, np.generic, Array, Branch]
Features = Mapping[str, Value]
Tags = Mapping[str, Tag]
