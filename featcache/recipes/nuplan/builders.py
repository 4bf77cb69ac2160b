"""Find the feature and target builders that a user names."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import featcache as fc
from featcache.job.load import import_file, module_name

_FORMS = "a list of feature and target builders, a model that has them, or a function that returns either"
_PUT_OFF = 500_000  # new objects before a garbage collection: more than one sample makes
_SOURCES: dict[Path, bytes | None] = {}  # of the files that were run; None if that failed


def find_builders(source: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The feature builders and the target builders, by name. `source` may be named as file.py:name or module:name."""
    found = _resolved(_named(source) if isinstance(source, str) else source)
    features: dict[str, Any] = {}
    targets: dict[str, Any] = {}
    for builder, is_target in found:
        if isinstance(builder, type) or not _is_builder(builder):
            raise fc.UsageError(
                f"builders should be {_FORMS}, but {builder!r:.100} is no builder. A builder is an instance with "
                "get_feature_unique_name, and get_features_from_scenario or get_targets."
            )
        name = builder.get_feature_unique_name()
        if features.get(name, builder) is not builder or targets.get(name, builder) is not builder:
            raise fc.UsageError(f"Two builders are named {name!r}, but each feature needs its own name. Rename one.")
        (targets if is_target else features)[name] = builder
    if not found:
        raise fc.UsageError(f"builders should be {_FORMS}, but it has no builder.")
    return features, targets


def run_builder(builder: Any, scenario: Any) -> Any:
    """The builder's feature for a scenario, serialised."""
    with _collections_put_off():
        feature = (builder.get_targets if _is_target(builder) else builder.get_features_from_scenario)(scenario)
    # Only its truth is tested, as in the devkit: planTF's is a method that raises when called.
    if not feature.is_valid:
        raise fc.Skip(f"{builder.get_feature_unique_name()} is not valid")
    return feature.serialize()


@contextmanager
def _collections_put_off() -> Iterator[None]:
    """Most of the devkit's many objects are gone when the builder returns, so a collection then is cheap.

    Nothing is frozen, so that collection frees the builder's cycles, and memory stays flat.
    """
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _PUT_OFF), *before[1:])  # 0 is off
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _is_builder(value: Any) -> bool:
    computes = hasattr(value, "get_features_from_scenario") or hasattr(value, "get_targets")
    return computes and hasattr(value, "get_feature_unique_name")


def _is_target(builder: Any) -> bool:
    return not hasattr(builder, "get_features_from_scenario")


def _is_model(value: Any) -> bool:
    return hasattr(value, "get_list_of_required_feature") and not isinstance(value, type)


def _resolved(source: Any) -> list[tuple[Any, bool]]:
    """(builder, whether it gives a target) pairs."""
    # Models and some builders are torch modules, and so callable too.
    if callable(source) and not _is_model(source) and not _is_builder(source):
        source = source()
    if _is_model(source):
        features = [(builder, False) for builder in source.get_list_of_required_feature()]
        return features + [(builder, True) for builder in source.get_list_of_computed_target()]
    return [(builder, _is_target(builder)) for builder in (source if isinstance(source, (list, tuple)) else [source])]


def _named(spec: str) -> Any:
    where, _, name = spec.rpartition(":")
    if not where or not name or name.endswith(".py"):
        raise fc.UsageError(f"builders should be FILE.py:NAME or MODULE:NAME, naming {_FORMS}; got {spec!r}.")
    if os.getcwd() not in sys.path:  # models import their own repository's packages from there
        sys.path.append(os.getcwd())
    try:
        module = _run(Path(where).expanduser().resolve()) if where.endswith(".py") else importlib.import_module(where)
    except ModuleNotFoundError as error:
        raise fc.UsageError(f"Cannot import {where} for builders: {error}. Install it in this environment.") from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise fc.UsageError(f"{where} defines no {name}. It should be {_FORMS}.") from None


def _run(path: Path) -> ModuleType:
    """The file as a module that finds its siblings. It runs again only after an edit, so that its classes pickle."""
    if not path.is_file():
        raise fc.UsageError(f"There is no file {path} to take builders from.")
    source = path.read_bytes()
    module = sys.modules.get(module_name(path))
    if module is None or _SOURCES.get(path, source) != source:
        # Even if the folder is on the path already, a model's `utils` must come before an installed one.
        sys.path.insert(0, str(path.parent))
        _SOURCES[path] = None
        module = import_file(path)
        _SOURCES[path] = source
    return module
