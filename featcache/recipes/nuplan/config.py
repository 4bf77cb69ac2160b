"""Read the devkit's YAML files without Hydra."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import yaml

import featcache as fc
from featcache.units import show_closest

_NULLS = ("", "~", "null", "Null", "NULL")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _TextYaml(yaml.BaseLoader):
    """Leaves every scalar as text, since YAML's own guess would turn the token 0123456701234567 into a number."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [name.value for name, _ in node.value]
        for name in names:
            if names.count(name) > 1:
                raise yaml.YAMLError(f"{name} is given twice")
        return super().construct_mapping(node, deep)


def read_yaml(path: str | os.PathLike[str], section: str, known: Collection[str]) -> dict[str, Any]:
    """The options in a devkit config file, or in that `section` of a whole experiment's. Scalars are str or None."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            options = yaml.load(file, _TextYaml)
    except OSError as error:
        raise fc.UsageError(f"Cannot read the {section} file {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise fc.UsageError(f"{path} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise fc.UsageError(f"{path} is not valid YAML: {error}") from None
    for name in ("scenario_builder", section) if section == "scenario_mapping" else (section,):
        if isinstance(options, dict):
            options = options.get(name, options)
    if not isinstance(options, dict):
        raise fc.UsageError(f"{path} should hold the devkit's {section} options, one `name: value` a line.")
    options = {name: value for name, value in options.items() if name not in ("_target_", "_convert_")}
    for name in options:
        if name == "defaults":
            raise fc.UsageError(f"{path}: Hydra's `defaults` list is not supported. Copy its options into the file.")
        if name not in known:
            hint = show_closest(name, known) or f" It has: {', '.join(known)}."
            raise fc.UsageError(f"{path}: {name} is no option of a {section}.{hint}")
    return options


def read_splits(path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """The log names of each split in the devkit's splitter file."""
    splits: Any = read_yaml(path, "splitter", ["log_splits"]).get("log_splits")
    with reading(path, "log_splits", splits, "a list of log names for each split"):
        return {name: names(logs or []) for name, logs in splits.items()}


def with_split(path: str, value: Any, splitter: str | None) -> Any:
    """A filter file's `value`, or the log names that it stands for if it is `${splitter.log_splits.NAME}`."""
    match = re.fullmatch(r"\$\{\s*splitter\.log_splits\.(\w+)\s*\}", str(value))
    if match is None:
        return value
    if splitter is None:
        raise fc.UsageError(
            f"{path} takes its logs from {value}. Add --set splitter=FILE.yaml (the devkit's is "
            "nuplan/planning/script/config/common/splitter/nuplan.yaml), or --set log_names=none for all logs."
        )
    splits = {name: logs for name, logs in read_splits(splitter).items() if logs}
    if match[1] not in splits:
        have = ", ".join(splits) or "none"
        raise fc.UsageError(f"{path} needs the split {match[1]}, but the splits with logs in {splitter} are: {have}.")
    return splits[match[1]]


@contextmanager
def reading(path: object, name: str, value: Any, expected: str) -> Iterator[None]:
    """Turn a failure to convert one option's text into an error that names the file and the option."""
    if "${" in str(value):
        raise fc.UsageError(f"{path}: {name} uses a Hydra interpolation, which is not resolved. Write out its value.")
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError):
        raise fc.UsageError(f"{path}: {name} should be {expected}; got {value!r:.100}.") from None


def flag(text: str) -> bool:
    return _FLAGS[text.lower()]


def number(text: str) -> int | float:
    try:
        return int(text)
    except ValueError:
        return float(text)


def names(items: Any) -> list[str]:
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise TypeError
    return items
