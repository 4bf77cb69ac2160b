"""What a file's source says of its functions and constants, in a form that is the same on every Python version."""

from __future__ import annotations

import ast
import dis
import importlib.util
import linecache
import os
import re
import types
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, Optional, Union

import psutil

from featcache.errors import BuildError
from featcache.job.describe.checksums import hashed
from featcache.job.fingerprint.syntax import Import, NameChain, Uses, dump, imports_of, uses_of

Function = Union[ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda]
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Calls that only give their arguments another form, so that they too can make a constant.
_CONSTRUCTORS = {"array", "asarray", "tensor", "compile", "dict", "list", "tuple", "set", "frozenset", "range", "len"}
_ATTRIBUTE_STEPS = ("LOAD_ATTR", "LOAD_METHOD")
_OPERATIONS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BinOp, ast.UnaryOp, ast.JoinedStr, ast.FormattedValue)
# These say how a function is run or kept, and not what it gives.
_IDLE_DECORATORS = {"feature", "lru_cache", "cache", "override", "final", "abstractmethod", "profile"}


class Parsed(NamedTuple):
    """One function."""

    digest: str
    uses: Uses
    literal_defaults: set[str]  # the parameters whose defaults the digest covers


def short_digest(text: str) -> str:
    return hashed(text)[:16]


class SourceFile:
    """One file, or one cell of a notebook."""

    def __init__(self, file: str, scope: dict[str, object]) -> None:
        self._file = file
        linecache.checkcache(file)
        self.text = "".join(linecache.getlines(file, scope))
        self._parsed: dict[types.CodeType, Parsed] = {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(self.text)
        except (SyntaxError, ValueError):
            self.tree = ast.Module([], [])

    def function(self, code: types.CodeType) -> Parsed:
        if code not in self._parsed:
            node = self._find(code)
            self._parsed[code] = _from_source(node, code) if node else _from_bytecode(code)
        return self._parsed[code]

    @cached_property
    def _statements(self) -> list[ast.stmt]:
        return list(_statements(self.tree.body, into_scopes=True))

    @cached_property
    def _definitions(self) -> dict[tuple[str, int], Function]:
        """By name and first line, as a code object has them."""
        return {
            (node.name, min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])): node
            for node in self._statements
            if isinstance(node, _DEFINITIONS)
        }

    def _find(self, code: types.CodeType) -> Function | None:
        line = self._line_of(code) if self._may_have_changed else code.co_firstlineno
        if code.co_name != "<lambda>":
            return self._definitions.get((code.co_name, line))
        found = [node for node in ast.walk(self.tree) if isinstance(node, ast.Lambda) and node.lineno == line]
        if len(found) > 1:
            found = [node for node in found if _compiles_to(node, code)]
        return found[0] if found else None

    @cached_property
    def _may_have_changed(self) -> bool:
        """Whether this process may run other code than the file now has."""
        if not (self._file.endswith(".py") and os.path.isfile(self._file)):
            return False
        edited = os.path.getmtime(self._file)
        cached = importlib.util.cache_from_source(self._file)
        # Python takes its cached bytecode for current after an edit within one second that keeps the file's size.
        is_cache_stale = os.path.exists(cached) and 0 < edited - os.path.getmtime(cached) < 1
        return is_cache_stale or edited > psutil.Process().create_time() + 1

    @cached_property
    def _compiled(self) -> list[types.CodeType]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(_nested(compile(self.tree, self._file, "exec", dont_inherit=True)))

    def _line_of(self, code: types.CodeType) -> int:
        lines = [c.co_firstlineno for c in self._compiled if c.co_name == code.co_name and _bytes(c) == _bytes(code)]
        if not lines:
            raise BuildError(
                f"{self._file} was edited after Python read it, so {code.co_name} here is not the one in the file. "
                "Reload the module (importlib.reload, or %autoreload in a notebook), or start again; if that does "
                "not help, delete its __pycache__ folder."
            )
        return min(lines, key=lambda line: abs(line - code.co_firstlineno))

    @cached_property
    def imports(self) -> list[Import]:
        """At the top level."""
        return [found for node in _statements(self.tree.body, into_scopes=False) for found in imports_of(node)]

    @cached_property
    def _assigned(self) -> dict[str, dict[str, ast.expr]]:
        """For the file ("") and each class, the names that are assigned once, and not under a condition."""
        rebound = {name for node in self._statements if isinstance(node, ast.Global) for name in node.names}
        found = defaultdict(dict, {"": _assigned_once(self.tree.body, rebound)})
        for node in self._statements:
            if isinstance(node, ast.ClassDef):
                found[node.name] = _assigned_once(node.body, set())
        return found

    def constants(self, owner: str) -> list[str]:
        return [name for name in self._assigned[owner] if self.constant(owner, name)]

    def constant(self, owner: str, name: str) -> Optional[ast.expr]:
        """The expression of a global, or of a class's attribute, if it is made of literals and other constants."""
        node = self._assigned[owner].get(name)
        return node if node and self._is_constant(node, {name}) else None

    def _is_constant(self, node: ast.AST, seen: set[str]) -> bool:
        if isinstance(node, ast.Name):
            known = self._assigned[""].get(node.id)
            return known is not None and node.id not in seen and self._is_constant(known, seen | {node.id})
        if isinstance(node, ast.Attribute):  # as in math.pi
            modules = [found.name for found in self.imports if found.attribute is None]
            return isinstance(node.value, ast.Name) and node.value.id in modules
        if isinstance(node, ast.Call):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return _last_name(node.func) in _CONSTRUCTORS and all(self._is_constant(part, seen) for part in arguments)
        if isinstance(node, _OPERATIONS):
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            return all(self._is_constant(part, seen) for part in parts)
        return isinstance(node, ast.Constant)

    def constant_text(self, node: ast.expr) -> str:
        """With the constants that it names, and without what may be a path: nodes may mount the data anywhere."""
        names = sorted({inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)})
        others = [known for name in names if (known := self.constant("", name))]
        return dump(node, blanks_paths=True) + "".join(map(self.constant_text, others))


def _statements(body: list[ast.stmt], *, into_scopes: bool) -> Iterator[ast.stmt]:
    """All of them, without a look at any expression, which would take ten times as long."""
    for node in body:
        yield node
        if into_scopes or not isinstance(node, (*_DEFINITIONS, ast.ClassDef)):
            for part in ("body", "orelse", "finalbody", "handlers", "cases"):
                if inner := getattr(node, part, None):
                    yield from _statements(inner, into_scopes=into_scopes)


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return node.targets
    return [node.target] if isinstance(node, (ast.AnnAssign, ast.AugAssign, ast.For)) else []


def _assigned_once(body: list[ast.stmt], rebound: set[str]) -> dict[str, ast.expr]:
    times = Counter(
        name.id
        for node in _statements(body, into_scopes=False)
        for target in _targets(node)
        for name in ast.walk(target)
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
    )
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for node in body:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for target in _targets(node):
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs += zip(target.elts, node.value.elts)
                else:
                    pairs.append((target, node.value))
    names = [(target.id, value) for target, value in pairs if isinstance(target, ast.Name)]
    return {name: value for name, value in names if times[name] == 1 and name not in rebound}


def _last_name(node: ast.expr) -> str:
    if isinstance(node, ast.Call):
        return _last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _from_source(node: Function, code: types.CodeType) -> Parsed:
    decorators = [part for part in getattr(node, "decorator_list", ()) if _last_name(part) not in _IDLE_DECORATORS]
    uses = uses_of(node)
    # A name that is assigned somewhere inside may still be a global elsewhere in it. Only the compiler knows.
    unclear = {chain.root for chain in uses.chains} & uses.assigned & {n for c in _nested(code) for n in c.co_names}
    local = uses.assigned - (unclear & _loaded_globals(code) if unclear else set())
    arguments = node.args
    defaults = [*zip(reversed([*arguments.posonlyargs, *arguments.args]), reversed(arguments.defaults))]
    defaults += [(argument, value) for argument, value in zip(arguments.kwonlyargs, arguments.kw_defaults) if value]
    literal = {argument.arg for argument, value in defaults if _is_literal(value)}
    return Parsed(short_digest(dump([decorators, arguments, node.body])), uses._replace(assigned=local), literal)


def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(inner, (ast.Name, ast.Lambda)) for inner in ast.walk(node))


def _from_bytecode(code: types.CodeType) -> Parsed:
    """For a function without a source, as in `python -c`. It holds for one Python version only."""
    uses = Uses([], {name for inner in _nested(code) for name in inner.co_names}, set(), [], [])
    first = code.co_varnames[: min(code.co_argcount, 1)]
    for inner in _nested(code):
        instructions = list(dis.get_instructions(inner))
        for at, op in enumerate(instructions):
            attributes = takewhile(lambda later: later.opname in _ATTRIBUTE_STEPS, instructions[at + 1 : at + 9])
            steps = tuple(later.argval for later in attributes)
            if op.opname == "IMPORT_NAME" and op.argval:
                module = f"<{op.argval}>"
                uses.imports.append(Import(module, op.argval, None))
                uses.chains.append(NameChain(module, ()))
            elif op.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (
                op.opname == "LOAD_DEREF" and op.argval in code.co_freevars
            ):
                uses.chains.append(NameChain(op.argval, steps))
    uses.chains.extend(NameChain(name, ()) for name in first if name == "self")
    return Parsed(short_digest(_bytes(code)), uses, set())


def _loaded_globals(code: types.CodeType) -> set[str]:
    instructions = (op for inner in _nested(code) for op in dis.get_instructions(inner))
    return {op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _bytes(code: types.CodeType) -> str:
    def constants(inner: types.CodeType) -> list[object]:
        plain = [value for value in inner.co_consts if not isinstance(value, types.CodeType)]
        return [sorted(map(ascii, value)) if isinstance(value, frozenset) else value for value in plain]

    text = ascii([(inner.co_code, inner.co_names, constants(inner)) for inner in _nested(code)])
    return re.sub(r"'[^']*<locals>[^']*'", "", text)


def _compiles_to(node: ast.Lambda, code: types.CodeType) -> bool:
    """Tells apart the lambdas on one line. A call compiles otherwise beside an import, so instructions may differ."""
    outer = ast.parse(f"lambda {', '.join(code.co_freevars)}: 0", mode="eval")
    assert isinstance(outer.body, ast.Lambda)
    outer.body.body = node
    return _operations(list(_nested(compile(outer, "", "eval")))[2]) == _operations(code)


def _operations(code: types.CodeType) -> list[tuple[str, str]]:
    calls = {"PUSH_NULL", "PRECALL", "CALL", "CALL_METHOD", "CALL_FUNCTION", "EXTENDED_ARG"}
    return [
        (op.opname.replace("METHOD", "ATTR"), "" if "JUMP" in op.opname else _argument(op.argval))
        for inner in _nested(code)
        for op in dis.get_instructions(inner)
        if op.opname not in calls
    ]


def _argument(value: object) -> str:
    return "" if isinstance(value, types.CodeType) or "<lambda>" in ascii(value) else ascii(value)


class Sources(dict[str, SourceFile]):
    """Each file is parsed once."""

    def of(self, file: str, scope: Mapping[str, object]) -> SourceFile:
        if file not in self:
            self[file] = SourceFile(file, dict(scope))
        return self[file]

    def of_module(self, scope: Mapping[str, object]) -> SourceFile | None:
        """None in a notebook, whose globals come from any cell."""
        file = scope.get("__file__")
        return self.of(file, scope) if isinstance(file, str) and file.endswith(".py") else None
