"""Find the feature and target builders that a user names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import featcache as fc

_FORMS = "a list of feature and target builders, a model that has them, or a function that returns either"


def find_builders(source: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The feature builders and the target builders, by name. `source` may be named as file.py:name or module:name."""
    found = _named(source, os.getcwd()) if isinstance(source, str) else _resolved(source)
    features: dict[str, Any] = {}
    targets: dict[str, Any] = {}
    for builder, is_target in found:
        if isinstance(builder, type) or not _is_builder(builder):
            raise fc.UsageError(
                f"builders should be {_FORMS}, but {builder!r:.100} is no builder: an instance with "
                "get_feature_unique_name, and get_features_from_scenario or get_targets."
            )
        name = builder.get_feature_unique_name()
        if features.get(name, builder) is not builder or targets.get(name, builder) is not builder:
            raise fc.UsageError(f"Two builders are named {name!r}, and a name is one feature. Rename one of them.")
        (targets if is_target else features)[name] = builder
    if not found:
        raise fc.UsageError(f"builders should be {_FORMS}, but it has no builder.")
    return features, targets


def run_builder(builder: Any, scenario: Any) -> Any:
    """The builder's feature for a scenario, serialised."""
    feature = (builder.get_targets if _is_target(builder) else builder.get_features_from_scenario)(scenario)
    # Only its truth is tested, as in the devkit: planTF's is a method that raises when called.
    if not feature.is_valid:
        raise fc.Skip(f"{builder.get_feature_unique_name()} is not valid")
    return feature.serialize()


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


def _named(spec: str, folder: str) -> list[tuple[Any, bool]]:
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise fc.UsageError(f"builders should be FILE.py:NAME or MODULE:NAME, naming {_FORMS}; got {spec!r}.")
    try:
        module = _import_file(Path(folder, where).resolve()) if where.endswith(".py") else _import(where, folder)
    except ModuleNotFoundError as error:
        raise fc.UsageError(f"Cannot import {where} for builders: {error}. Install it in this environment.") from None
    try:
        source = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise fc.UsageError(f"{where} defines no {name}. It should be {_FORMS}.") from None
    return _resolved(source)


def _import(name: str, folder: str) -> ModuleType:
    if folder not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Under its own name and with its folder on the path, so that it finds its siblings and its classes pickle."""
    if not path.is_file():
        raise fc.UsageError(f"There is no file {path} to take builders from.")
    known = sys.modules.get(path.stem)
    if known is not None:
        if Path(getattr(known, "__file__", None) or "").resolve() != path:
            raise fc.UsageError(f"Cannot import {path}: another module is named {path.stem}. Rename the file.")
        return known
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
    return module
