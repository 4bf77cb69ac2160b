"""Which modules are the user's own, and which version of each other package is installed."""

from __future__ import annotations

import difflib
import enum
import functools
import hashlib
import importlib.util
import os
import re
import sys
from typing import NamedTuple

_STANDARD = os.path.dirname(os.path.realpath(os.__file__)) + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


class Origin(enum.Enum):
    OWN = enum.auto()
    LIBRARY = enum.auto()
    STANDARD = enum.auto()  # or featcache: their versions are not recorded
    MISSING = enum.auto()


class Package(NamedTuple):
    origin: Origin
    folder: str = ""  # on Python's path


class Packages(dict[str, Package]):
    """By the name of a top-level package or module. Nothing is imported."""

    def __missing__(self, top: str) -> Package:
        package = self[top] = _find(top)
        return package

    def origin(self, module: str | None) -> Origin:
        return self[(module or "builtins").partition(".")[0]].origin


def _find(top: str) -> Package:
    if top == "featcache" or top in sys.builtin_module_names:
        return Package(Origin.STANDARD)
    module = sys.modules.get(top)
    try:
        spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(top)
    except (ImportError, ValueError):
        spec = None
    if top == "__main__" or (module and not spec):
        return Package(Origin.OWN)
    if not spec:
        return Package(Origin.MISSING)
    path = str(next(iter(spec.submodule_search_locations or ()), None) or spec.origin or "")
    if _INSTALLED.search(path):
        return Package(Origin.LIBRARY, os.path.dirname(path))
    if path in ("frozen", "built-in") or os.path.realpath(path).startswith(_STANDARD):
        return Package(Origin.STANDARD)
    folder = os.path.dirname(path)
    return Package(Origin.LIBRARY if _distribution(folder, top) else Origin.OWN, folder)  # as by pip install --target


@functools.lru_cache(64)
def _distributions(folder: str, _modified: int) -> list[str]:
    return [name for name in os.listdir(folder) if name.endswith(".dist-info")]


def _distribution(folder: str, top: str) -> tuple[str, list[bytes]] | None:
    """The version of what installed a package, and the lines that name its Python files, each with its checksum.

    importlib.metadata would read every distribution's list of files, which takes half a second beside torch.
    """
    try:
        names = _distributions(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return None
    named = [name for name in names if name.partition("-")[0].lower() == top.lower()]
    for name in named or sorted(names, key=lambda name: -difflib.SequenceMatcher(None, top, name[:12]).quick_ratio()):
        try:
            with open(os.path.join(folder, name, "RECORD"), "rb") as file:
                record = b"\n" + file.read()
        except OSError:
            record = b""
        if named or f"\n{top}/".encode() in record or f"\n{top}.".encode() in record:
            lines = [line for line in record.splitlines() if b".py," in line and line.startswith(top.encode())]
            return name.removesuffix(".dist-info").partition("-")[2], sorted(lines)
    return None


def version_of(top: str, package: Package) -> str:
    """With a digest of its files, since a package that is installed again from a clone keeps its number."""
    found = _distribution(package.folder, top)
    if found is None:
        return str(getattr(sys.modules.get(top), "__dict__", {}).get("__version__", "unknown"))
    version, lines = found
    return f"{version} #{hashlib.sha256(b''.join(lines)).hexdigest()[:8]}"
