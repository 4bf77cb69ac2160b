"""The optional libraries that some recipes need."""

from __future__ import annotations

import importlib.util

import featcache as fc


def require(extra: str, *modules: str) -> None:
    """Refuse to start without an optional library, rather than fail in every worker."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise fc.UsageError(
            f'This needs {" and ".join(missing)}. In featcache\'s folder, run: pip install ".[{extra}]"'
        )
