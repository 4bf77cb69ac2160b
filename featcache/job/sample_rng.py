"""`fc.rng()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

provider: Callable[[], np.random.Generator] | None = None  # set by a worker


def rng() -> np.random.Generator:
    """In a job, a numpy Generator seeded by the sample's key and `--seed`: the same for any nodes and workers.

    Outside a build, as when you call the job yourself, there is no key, so it is unseeded and warns.
    """
    if provider:
        return provider()
    import warnings

    import numpy as np

    warnings.warn("fc.rng() has no sample here, so it is not seeded. Call it inside the job's functions.", stacklevel=2)
    return np.random.default_rng()
