"""The parts of functions, classes and objects, read without running any of the user's code."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
import re
import sys
import types
from collections.abc import Callable, Mapping

from featcache.job.api import Feature
from featcache.job.describe.objects import attributes_of, is_plumbing, package_of, wrapped_by
from featcache.job.fingerprint.source import SourceFile
from featcache.job.fingerprint.syntax import Key, Step

IsOwn = Callable[[object], bool]  # of a module's name


class Unset(enum.Enum):
    ABSENT = enum.auto()


ABSENT = Unset.ABSENT
# What `dataclass`, `NamedTuple` and the like put into a class. It differs between Pythons.
_GENERATED = {"_abc_impl", "_is_protocol", "_is_runtime_protocol", "_fields", "_field_defaults", "_field_types"}
_GENERATED |= {"_make", "_replace", "_asdict", "__annotate__", "__annotate_func__"}
_GENERATED_METHODS = re.compile(r"__(init|new|repr|eq|hash|[lg][te]|(set|del)attr|[gs]etstate|replace|getnewargs)__")
_WRAPPERS = 32
_FOR_PEOPLE = ("__repr__", "__str__")
# Libraries call these on objects whose classes inherit nothing from them.
_BY_CONVENTION = {"forward", "transform", "predict", "read", "serialize", "is_valid"}


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def cells_of(function: types.FunctionType) -> dict[str, object]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not yet assigned
            cells[name] = cell.cell_contents
    return cells


def defaults_of(function: types.FunctionType) -> dict[str, object]:
    code = function.__code__
    last_first = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))
    return dict(last_first) | (function.__kwdefaults__ or {})


def written_name(function: types.FunctionType) -> str:
    """A decorator's wrapper takes the name of the function that it wraps, but its code keeps its own."""
    return function.__code__.co_name if hasattr(function, "__wrapped__") else function.__qualname__


def unwrapped(member: object, *, until_function: bool = False) -> object:
    """The function behind all decorators or, with `until_function`, behind those that are objects."""
    for _ in range(_WRAPPERS):
        inner = member.function if isinstance(member, Feature) else wrapped_by(member)
        if inner is None or (until_function and isinstance(member, types.FunctionType)):
            break
        member = inner
    return member


def receiver_of(function: types.FunctionType, job: object) -> str | None:
    """The parameter that is the job, if the function is one of its methods."""
    if not function.__code__.co_argcount:
        return None
    first = function.__code__.co_varnames[0]
    owner = function.__qualname__.rpartition(".")[0]
    for cls in type(job).__mro__:
        if cls.__module__.partition(".")[0] in ("featcache", "builtins"):
            continue
        methods = [member for member in vars(cls).values() if not isinstance(member, staticmethod)]
        if any(unwrapped(method) is function for method in methods) or (owner == cls.__qualname__ and first == "self"):
            return first
    return None


def scope_of(cls: type) -> Mapping[str, object]:
    """The globals of the file that defines a class. Its methods know them even where the module is gone."""
    for member in vars(cls).values():
        if isinstance(member, types.FunctionType) and member.__globals__.get("__name__") == cls.__module__:
            return member.__globals__
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def field_names(cls: type) -> list[str]:
    """In the order of a dataclass's or a named tuple's positional arguments."""
    return list(vars(cls).get("__dataclass_fields__") or vars(cls).get("_fields") or ())


def names_in(cls: type, source: SourceFile | None) -> list[str]:
    """The methods, constants and fields that are written in one class's body."""
    if issubclass(cls, enum.Enum):
        names = [*cls.__members__, *(name for name in vars(cls) if not name.startswith("_") or _is_method(cls, name))]
    else:
        names = [*vars(cls), *field_names(cls), *(source.constants(cls.__name__) if source else ())]
    return sorted({name for name in names if name not in _GENERATED and _is_written(cls, name)})


def _is_method(cls: type, name: str) -> bool:
    """One that was written under this name, and that `enum` did not copy there."""
    method = unwrapped(vars(cls)[name])
    is_here = isinstance(method, types.FunctionType) and method.__module__ == cls.__module__
    return is_here and name.endswith(getattr(method, "__name__", "")) and name != "__new__"


def _is_written(cls: type, name: str) -> bool:
    if not is_dunder(name):
        return True
    method = unwrapped(vars(cls).get(name))
    if not isinstance(method, types.FunctionType):
        return False
    is_made = field_names(cls) or hasattr(cls, "__attrs_attrs__")
    is_elsewhere = method.__code__.co_filename.startswith(("<string>", "<attrs")) or method.__module__ != cls.__module__
    return not (is_made and is_elsewhere and _GENERATED_METHODS.fullmatch(name))


def member_of(cls: type, name: str) -> object:
    """A field stands for its default."""
    if issubclass(cls, enum.Enum) and name in cls.__members__:
        return cls[name].value
    if name in vars(cls).get("__dataclass_fields__", ()):
        field = vars(cls)["__dataclass_fields__"][name]
        return next(
            (part for part in (field.default, field.default_factory) if part is not dataclasses.MISSING), ABSENT
        )
    if name in vars(cls).get("_fields", ()):
        return vars(cls).get("_field_defaults", {}).get(name, ABSENT)
    member = vars(cls).get(name, ABSENT)
    return ABSENT if isinstance(member, types.MemberDescriptorType) else member


def is_called_unseen(cls: type, name: str, is_own: IsOwn) -> bool:
    """Whether Python or a library may use this member, with no word of it in the user's code."""
    if is_dunder(name):
        return name not in _FOR_PEOPLE
    if name in _BY_CONVENTION or (issubclass(cls, enum.Enum) and name in cls.__members__):
        return True
    # Lightning's hooks are for its Trainer, and a job only calls the model.
    bases = [base for base in cls.__mro__ if not is_own(base.__module__) and "lightning" not in base.__module__]
    return name not in field_names(cls) and any(name in vars(base) for base in bases)


def plain_owner(value: object, step: Step) -> type | None:
    """The class that holds `value.step`, if that is a class's constant and no method."""
    cls = value if isinstance(value, type) else type(value)
    if isinstance(step, Key) or issubclass(cls, enum.Enum) or is_dunder(step):
        return None
    if cls is not value and step in (getattr(value, "__dict__", None) or ()):
        return None
    owner = next((base for base in cls.__mro__ if step in vars(base)), None)
    return owner if owner and not hasattr(type(vars(owner)[step]), "__get__") else None


def part_of(value: object, step: Step, is_own: IsOwn) -> object:
    """`value.step` or `value[step]`, where that is only a look-up."""
    if isinstance(value, (type, types.ModuleType)) or is_plumbing(value):
        return ABSENT
    if isinstance(step, Key):
        return _item_of(value, step.value, is_own)
    if is_dunder(step):
        return ABSENT
    if isinstance(value, tuple) and step in getattr(value, "_fields", ()):
        return getattr(value, step)
    if (part := attributes_of(value).get(step, ABSENT)) is not ABSENT:
        return part
    if inspect.getattr_static(value, step, ABSENT) is not ABSENT:
        return ABSENT
    finder = next((base for base in type(value).__mro__ if "__getattr__" in vars(base)), None)
    if finder and isinstance(value, dict):
        return dict.get(value, step, ABSENT)
    if finder and not is_own(finder.__module__):  # a library's configuration, or a model's parts
        with contextlib.suppress(Exception):
            part = getattr(value, step)
            return ABSENT if isinstance(part, (types.MethodType, types.FunctionType)) else part
    return ABSENT


def _item_of(value: object, key: str | int, is_own: IsOwn) -> object:
    getter = next((base for base in type(value).__mro__ if "__getitem__" in vars(base)), None)
    if getter is None or is_own(getter.__module__):
        return ABSENT
    if isinstance(value, Mapping) or (package_of(value) == "pandas" and hasattr(value, "columns")):
        with contextlib.suppress(Exception):
            return value[key] if key in value else ABSENT  # type: ignore[index,operator]  # noqa: SIM401
    return ABSENT
