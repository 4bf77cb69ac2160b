"""A job's settings: which it has, and their values from text."""

from __future__ import annotations

import collections.abc
import dataclasses
import enum
import inspect
import json
import sys
import types
import typing
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, Optional, Union

from featcache.errors import UsageError
from featcache.job.api import FunctionJob, Job
from featcache.progress import say
from featcache.units import parse_word, show_closest

REQUIRED = inspect.Parameter.empty
CHOOSERS = {"inputs", "expand", "companions", "select", "features"}  # a job's methods that say what, and not how
TUNING = {"pack", "batch_size", "fetch"}  # its attributes that change no result
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_UNIONS = (Union, getattr(types, "UnionType", Union))
_LISTS = (list, tuple, set, frozenset, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)


class Setting(NamedTuple):
    kind: object  # its annotation, evaluated
    default: object
    help: str = ""
    compared: bool = True
    settable: bool = True
    none: object = None  # what the word "none" gives, where None already means "not given"


class Contents(dict[str, Optional[str]]):
    """A recipe's setting that stands for some files which its features read: a digest of each, by name.

    None marks one that cannot be read. No result comes from that, so it is no change that it goes or first appears.
    """


def settings_of(source: object) -> dict[str, Setting]:
    """A dataclass's fields, or a function's parameters after the input."""
    if dataclasses.is_dataclass(source):
        cls = source if isinstance(source, type) else type(source)
        return {field.name: _from_field(cls, field) for field in dataclasses.fields(cls)}
    if isinstance(source, type) or not callable(source):
        return {}
    try:
        parameters = list(inspect.signature(source).parameters.values())[1:]
    except (TypeError, ValueError):
        return {}
    scope = getattr(source, "__globals__", {})
    return {
        parameter.name: Setting(_evaluate(parameter.annotation, scope, parameter.default), parameter.default)
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def settings_in(job: Job) -> dict[str, Setting]:
    if isinstance(job, FunctionJob):
        return settings_of(job.function)
    fields: dict[str, Setting] = settings_of(job) if dataclasses.is_dataclass(job) else {}
    # Where the constructor takes more than fields, all that it left behind counts.
    is_plain = dataclasses.is_dataclass(job) and set(inspect.signature(type(job)).parameters) <= set(fields)
    return fields if is_plain else {name: Setting(Any, REQUIRED) for name in vars(job)} | fields


def version_of(job: Job) -> object:
    """A field of text by that name, such as a dataset's "v1.0-trainval", is a setting like any other."""
    version = getattr(job.function if isinstance(job, FunctionJob) else job, "version", None)
    return None if isinstance(version, str) and "version" in getattr(job, "__dataclass_fields__", ()) else version


def value_in(job: Job, name: str) -> object:
    if isinstance(job, FunctionJob):
        return job.settings.get(name, settings_of(job.function)[name].default)
    return getattr(job, name, None)


def _from_field(cls: type, field: dataclasses.Field[object]) -> Setting:
    default = REQUIRED if field.default is dataclasses.MISSING else field.default
    if field.default_factory is not dataclasses.MISSING:
        default = field.default_factory()
    owner = next((base for base in cls.__mro__ if field.name in vars(base).get("__annotations__", ())), cls)
    scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    kind = _evaluate(field.type, scope, default)
    return Setting(kind, default, field.metadata.get("help", ""), field.compare, field.init, field.metadata.get("none"))


def _evaluate(annotation: object, scope: dict[str, object], default: object) -> object:
    if isinstance(annotation, str):
        # Python 3.9 cannot evaluate `int | None`.
        for text in (annotation, f"Union[{annotation.replace('|', ',')}]"):
            try:
                return eval(text, {**vars(typing), **scope})
            except Exception:
                continue
    elif annotation is not REQUIRED:
        return annotation
    return Any if default is None or default is REQUIRED else type(default)


def show_kind(kind: object) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return " or ".join(map(show_kind, arguments))
    if origin is Literal or (isinstance(kind, enum.EnumMeta) and (arguments := tuple(kind.__members__))):
        return "one of " + ", ".join(map(str, arguments))
    if (origin or kind) in _LISTS:
        if origin is tuple and arguments and ... not in arguments:
            return f"list ({', '.join(map(show_kind, arguments))})"
        return f"list of {show_kind(arguments[0])}" if arguments else "list"
    names: dict[object, str] = {Any: "text", str: "text", type(None): "none", bool: "true or false"}
    return names.get(kind) or str(getattr(origin or kind, "__name__", kind))


def read_settings(job: str, known: Mapping[str, Setting], given: Mapping[str, object]) -> dict[str, object]:
    """The given values, with text read by each setting's type."""
    names = [name for name, setting in known.items() if setting.settable]
    values = {}
    for spelled, value in given.items():
        name = spelled.strip().replace("-", "_")
        if name not in names:
            how = "A setting is a function's parameter after the input, or a field of a Job that is a @dataclass."
            have = f"It has: {', '.join(names)}." if names else how
            raise UsageError(f"{job} has no setting {spelled!r}.{show_closest(name, names)} {have}")
        try:
            values[name] = _read(value, known[name].kind) if isinstance(value, str) else value
        except (ValueError, TypeError, LookupError):
            raise UsageError(
                f"--set {name}={value} does not fit: {name} takes {show_kind(known[name].kind)}."
            ) from None
        if values[name] is None and value:
            values[name] = known[name].none
    return values


def _read(value: object, kind: object) -> object:
    """`value` is text as typed, or a part of some JSON."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    text = value if isinstance(value, str) else json.dumps(value)
    word = text.strip().lower()
    if origin in _UNIONS:
        if type(None) in arguments and word in ("none", "null", ""):
            return None
        for option in sorted(arguments, key=lambda option: option is str):  # text fits anything, so it comes last
            try:
                return int(text) if option is int and float in arguments else _read(value, option)
            except (ValueError, TypeError, LookupError):
                continue
        raise ValueError(text)
    if origin is Literal:
        return {str(option): option for option in arguments}[text.strip()]
    if isinstance(kind, enum.EnumMeta):
        members: dict[str, enum.Enum] = dict(kind.__members__)
        return ({str(member.value): member for member in members.values()} | members)[text.strip()]
    if (origin or kind) in _LISTS:
        return _read_list(value, origin or kind, arguments)
    if (origin or kind) in (dict, collections.abc.Mapping):
        return _read_dict(json.loads(text), arguments or (Any, Any))
    if kind is bool:
        return (dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False))[word]
    if kind is int:
        return int(float(word)) if "e" in word and float(word).is_integer() else int(word)
    if kind is float or kind is str or (isinstance(kind, type) and issubclass(kind, PurePath)):
        return kind(text)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        fields = settings_of(kind)
        return kind(**{name: _read(part, fields[name].kind) for name, part in dict(json.loads(text)).items()})
    if kind is Any or kind is object:
        return value
    raise TypeError(kind)


def _read_dict(found: object, kinds: tuple[object, ...]) -> dict[object, object]:
    if not isinstance(found, dict):
        raise ValueError(found)
    return {_read(key, kinds[0]): _read(part, kinds[1]) for key, part in found.items()}


def _read_list(value: Any, container: object, kinds: tuple[object, ...]) -> object:
    if isinstance(value, str):
        try:
            parts = json.loads(value)
        except ValueError:
            parts = None
        if not isinstance(parts, list):
            inner = value.strip()
            inner = inner[1:-1] if inner[:1] + inner[-1:] in ("[]", "()") else inner
            parts = [part.strip().strip("'\"") for part in inner.split(",") if part.strip()]
            parts = parts if kinds else list(map(parse_word, parts))
            if {str} < set(map(type, parts)):
                fix = "Annotate the setting, as list[str] or list[int], or write the list as JSON."
                say(f"Warning: {value} is read as {parts}, of which only some are text. {fix}")
    else:
        parts = list(value)
    if container is not tuple or not kinds or ... in kinds:
        kinds = (kinds[:1] or (Any,)) * len(parts)
    if len(kinds) != len(parts):
        raise ValueError(value)
    return (container if container in (tuple, set, frozenset) else list)(map(_read, parts, kinds))
