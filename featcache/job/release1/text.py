"""Functions and values as release 1's text. It follows no import, and knows a global by its source."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import linecache
import os
import random
import re
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from featcache.job.api import Feature
from featcache.job.fingerprint.libraries import Origin, Packages

_DEPTH = 60
# What does not change a result, and what only newer Pythons have.
_IGNORED = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}
_PATH = r"Constant\(value='[^']*[/\\][^']*'\)"  # nodes may mount the data in different places
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Release1Describer:
    """Describes each function once, so recursion ends. Objects that are `opaque` are described elsewhere."""

    def __init__(self, *opaque: object) -> None:
        self._seen: dict[int, object] = {id(value): value for value in opaque}
        self._files: dict[str, ast.Module | None] = {}
        self._packages = Packages()
        self.met_objects = False  # of a library, whose insides may differ in every process
        self.names: set[str] = set()  # the globals and attributes that the described code mentions

    def text(self, value: object, depth: int = 0) -> str:
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name} = {self.text(value.value, depth + 1)}"
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, (bytes, bytearray)):
            return f"bytes {hashlib.sha256(value).hexdigest()[:24]}"
        if value is None or isinstance(value, (str, int, float, complex, range, slice)):
            return ascii(value)
        if depth > _DEPTH:
            return "..."
        text = functools.partial(self.text, depth=depth + 1)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, (set, frozenset)):
            return f"{{{', '.join(sorted(map(text, value)))}}}"
        if isinstance(value, Mapping):
            return f"{{{', '.join(sorted(f'{text(key)}: {text(part)}' for key, part in value.items()))}}}"
        if isinstance(value, np.ndarray):
            content = text(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
            return f"{value.dtype}{list(value.shape)} {hashlib.sha256(content).hexdigest()[:24]}"
        if isinstance(value, types.ModuleType):
            return value.__name__
        if id(value) in self._seen:
            return "..."
        self._seen[id(value)] = value
        return self._object(value, text)

    def members(self, cls: type) -> dict[str, object]:
        return _members(cls)

    def _object(self, value: Any, text: Callable[[object], str]) -> str:
        if isinstance(value, Feature):
            return text(value.function if value.version is None else value.version)
        if isinstance(value, functools.partial):
            return text([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return text([value.__func__, value.__self__])
        if isinstance(value, (staticmethod, classmethod)):
            return text(value.__func__)
        if isinstance(value, (property, functools.cached_property)):
            return text(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, enum.EnumMeta):
            return text(list(value))
        if isinstance(value, type):
            own = [base for base in reversed(value.__mro__) if not _is_installed(base)]
            return value.__name__ + (text([self.members(base) for base in own]) if own else "")
        if isinstance(value, np.vectorize):
            return text(value.pyfunc)
        if callable(value) and hasattr(value, "__wrapped__"):  # as from functools.lru_cache
            return text(value.__wrapped__)
        if hasattr(value, "detach") and hasattr(value, "numpy"):  # a tensor
            return f"{value.dtype} {text(value.detach().cpu().double().numpy())}"
        if isinstance(value, (types.BuiltinFunctionType, np.ufunc)):
            return value.__name__
        if isinstance(value, (np.dtype, re.Pattern)) or type(value).__module__ in ("datetime", "decimal", "fractions"):
            return str(value)
        if type(value).__module__.partition(".")[0] in ("logging", "threading", "multiprocessing", "_io", "_thread"):
            return type(value).__name__
        self.met_objects |= not self._is_users(type(value))
        slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
        state = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
        if hasattr(value, "bit_generator"):
            state = value.bit_generator.state
        elif not state or isinstance(value, random.Random):  # written in C, where only pickling sees its state
            with contextlib.suppress(Exception):
                parts = value.__reduce_ex__(2)[1:]
                state = {"": [list(part) if isinstance(part, Iterator) else part for part in parts]}
        return f"{text(type(value))}({text(state)})"

    def _is_users(self, cls: type) -> bool:
        bases = [base for base in cls.__mro__ if base.__module__ not in ("builtins", "abc", "typing")]
        return bool(bases) and all(self._packages.origin(base.__module__) is Origin.OWN for base in bases)

    def _function(self, function: types.FunctionType) -> str:
        code, scope = function.__code__, function.__globals__
        if _is_standard(code.co_filename):
            return self.text(function.__wrapped__) if hasattr(function, "__wrapped__") else function.__qualname__
        if _is_installed(function) and not function.__closure__:
            return function.__qualname__
        module = self._parsed(code.co_filename, scope)
        node = module and _find(module, code)
        names = sorted({name for inner in _nested(code) for name in inner.co_names})
        self.names.update(names)
        cells = {name: _content(cell) for name, cell in zip(code.co_freevars, function.__closure__ or ())}
        cells.pop("__class__", None)
        used = self._globals(names, scope, module)
        rest = [cells, used] if node else [cells, used, function.__defaults__, function.__kwdefaults__]
        if node and not all(map(_is_literal, [*node.args.defaults, *filter(None, node.args.kw_defaults)])):
            rest += [function.__defaults__, function.__kwdefaults__]
        # The depth starts again: a chain of helpers ends because each is described once.
        return (_dump([node.args, node.body]) if node else _bytecode(code)) + self.text(rest)

    def _globals(self, names: list[str], scope: dict[str, object], module: ast.Module | None) -> dict[str, object]:
        """What the same file defines under these names: its helpers, and the source of its other globals.

        Not their values, since a rank or a cache differs between nodes; but a notebook's cells have nothing else.
        """
        found: dict[str, object] = {}
        waiting, is_notebook = list(names), module is not None and "__file__" not in scope
        while waiting:
            name = waiting.pop()
            if name in found or name not in scope:
                continue
            if _is_helper(scope[name], scope) or (is_notebook and _is_data(scope[name])):
                found[name] = scope[name]
            elif not is_notebook and (values := _assigned(module, name)):
                found[name] = re.sub(_PATH, "path", _dump(values))
                waiting += [node.id for value in values for node in ast.walk(value) if isinstance(node, ast.Name)]
        return found

    def _parsed(self, file: str, scope: dict[str, object]) -> ast.Module | None:
        if file not in self._files:
            linecache.checkcache(file)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._files[file] = ast.parse("".join(linecache.getlines(file, scope)))
            except (SyntaxError, ValueError):
                self._files[file] = None
        return self._files[file]


class EarlierPythonDescriber(Release1Describer):
    """Release 1's text on a Python before 3.14, which gave classes no function for their annotations."""

    def members(self, cls: type) -> dict[str, object]:
        return {name: value for name, value in _members(cls).items() if name != "__annotate_func__"}


def _members(cls: type) -> dict[str, object]:
    """The methods, constants and fields' defaults written in one class's body."""
    made = {
        "__doc__",
        "__module__",
        "__qualname__",
        "_abc_impl",
        "_is_protocol",
        "_make",
        "_replace",
        "_asdict",
        "__repr__",
        "__str__",
    }
    found = {
        name: value
        for name, value in vars(cls).items()
        if name not in made
        and type(value).__name__ not in ("member_descriptor", "_tuplegetter")
        and (not name.startswith("__") or _is_written(value))
    }
    if fields := vars(cls).get("__dataclass_fields__"):
        found = {name: value for name, value in found.items() if name not in fields}
        defaults = {name: [field.default, field.default_factory] for name, field in fields.items()}
        found["__dataclass_fields__"] = {
            n: [v for v in both if v is not dataclasses.MISSING] for n, both in defaults.items()
        }
    return found


def _is_written(value: object) -> bool:
    """Not one of the methods that `dataclass` and `NamedTuple` generate, which differ between Pythons."""
    if not isinstance(value, types.FunctionType):
        return False
    file = value.__code__.co_filename
    return value.__name__ in ("__call__", "__post_init__") or not (file == "<string>" or _is_standard(file))


def _is_standard(file: str) -> bool:
    return file.startswith((os.path.dirname(os.__file__), "<frozen")) and "-packages" not in file


def _is_installed(value: object) -> bool:
    """From the standard library or a common framework, whose code differs between machines."""
    top = (getattr(value, "__module__", None) or "").partition(".")[0]
    file = getattr(inspect.getmodule(value), "__file__", None) or ""
    return _is_standard(file) or top in ("builtins", "abc", "numpy", "torch", "featcache")


def _is_helper(value: object, scope: dict[str, object]) -> bool:
    """A function or class from the same file."""
    if isinstance(value, type):
        return value.__module__ == scope.get("__name__")
    inner = value.pyfunc if isinstance(value, np.vectorize) else value
    return callable(inner) and getattr(inspect.unwrap(inner), "__globals__", None) is scope


def _is_data(value: object) -> bool:
    if isinstance(value, (list, tuple, set, frozenset, dict)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return not re.search(r"[/\\]", value)
    return isinstance(value, (int, float, bytes, np.ndarray, np.generic))


def _is_literal(node: ast.AST) -> bool:
    return not any(isinstance(inner, (ast.Name, ast.Call)) for inner in ast.walk(node))


def _assigned(module: ast.Module | None, name: str) -> list[ast.expr]:
    """The expressions that the file's top level assigns to a name."""
    return [
        node.value
        for node in (module.body if module else ())
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if any(isinstance(inner, ast.Name) and inner.id == name for inner in ast.walk(target))
    ]


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _find(module: ast.Module, code: types.CodeType) -> ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | None:
    found = [
        node
        for node in ast.walk(module)
        if isinstance(node, _FUNCTIONS)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) == code.co_firstlineno
    ]
    if len(found) > 1:  # lambdas on one line
        found = [node for node in found if isinstance(node, ast.Lambda) and _compiles_to(node, code)]
    return found[0] if found else None


def _compiles_to(node: ast.Lambda, code: types.CodeType) -> bool:
    outer = ast.parse(f"lambda {', '.join(code.co_freevars)}: 0", mode="eval")
    outer.body.body = node  # type: ignore[attr-defined]
    compiled = list(_nested(compile(outer, "", "eval")))[2]
    return _bytecode(compiled) == _bytecode(code)


def _bytecode(code: types.CodeType) -> str:
    """For a function without a source, as in `python -c`. It holds for one Python version only."""
    parts = [
        (inner.co_code, inner.co_names, [c for c in inner.co_consts if not isinstance(c, types.CodeType)])
        for inner in _nested(code)
    ]
    return re.sub(r"'[^']*<locals>[^']*'", "", Release1Describer().text(parts))


def _dump(node: object) -> str:
    if isinstance(node, list):
        # Bare strings are docstrings, and Python 3.12 adds empty ones to f-strings.
        kept = [item for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))]
        return f"[{','.join(_dump(item) for item in kept)}]"
    if isinstance(node, ast.JoinedStr):
        return "f" + _dump([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [(name, part) for name, part in ast.iter_fields(node) if name not in _IGNORED]
    return f"{type(node).__name__}({','.join(f'{n}={_dump(p)}' for n, p in fields if p is not None and p != [])})"
