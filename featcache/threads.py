"""One thread for each worker's numerical libraries. This module must import none of them."""

from __future__ import annotations

from collections.abc import Mapping

_LIBRARIES = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR")


def thread_defaults(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that the user left unset. They follow OMP_NUM_THREADS, which each would otherwise override."""
    count = environ.get("OMP_NUM_THREADS", "").partition(",")[0] or "1"
    names = [*(f"{library}_NUM_THREADS" for library in _LIBRARIES), "VECLIB_MAXIMUM_THREADS"]
    return {name: count for name in names if not environ.get(name)}
