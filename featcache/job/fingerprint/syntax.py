"""A syntax tree as text, and the names that a function uses."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple, Optional, Union

from featcache.storage.secrets import is_credential, without_secrets

ANY_ATTRIBUTE = "*"  # among a function's mentions: it calls getattr with a name that is known only when it runs
# What does not change a result, and what only newer Pythons have.
_IGNORED = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}
_MAY_BE_PATH = re.compile(r"/|^[A-Za-z]:\\|^\\\\\w|^\.{1,2}\\")
_FILE_NAME = re.compile(r"[^\n*?]{1,200}(\.[A-Za-z]\w{0,11}|/[\w.-]*)")


class Key(NamedTuple):
    """The step `[value]`. A plain string is the step `.name`."""

    value: Union[str, int]


Step = Union[str, Key]


class Chain(NamedTuple):
    """A name, and as much of what follows it as is known without running it, as in `cfg.model["size"]`."""

    root: str
    steps: tuple[Step, ...]


class Import(NamedTuple):
    name: str  # that it binds
    module: str  # with leading dots if it is relative
    attribute: Optional[str]  # None where the name is bound to the module, or to its top package


class Uses(NamedTuple):
    chains: list[Chain]
    mentions: set[str]  # every attribute's name, and text that could be one
    assigned: set[str]  # its own variables
    imports: list[Import]
    paths: list[str]  # text that could name a file


def may_name_a_file(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text))


def dump(node: object, *, blanks_paths: bool = False) -> str:
    """Without comments, layout, docstrings, annotations and credentials."""
    parts: list[str] = []

    def add(node: object) -> None:
        if isinstance(node, ast.Name):
            parts.append(node.id)
        elif isinstance(node, ast.Constant):
            value = without_secrets(node.value) if isinstance(node.value, str) else node.value
            is_path = blanks_paths and isinstance(value, str) and _MAY_BE_PATH.search(value)
            parts.append("<path>" if is_path else ascii(value))
        elif isinstance(node, ast.AST):
            parts.append(type(node).__name__ + "(")
            for name, part in _fields(node):
                if part is not None and part != [] and name not in _IGNORED:
                    parts.append(name + "=")
                    add(part)
            parts.append(")")
        elif isinstance(node, list):
            parts.append("[")
            for item in node:
                if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):  # a docstring
                    add(item)
            parts.append("]")
        else:
            parts.append(ascii(node))

    add(node)
    return " ".join(parts)


def _fields(node: ast.AST) -> list[tuple[str, object]]:
    if isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty strings to these
        return [("values", [part for part in node.values if getattr(part, "value", None) != ""])]
    if isinstance(node, ast.keyword):
        return [("arg", node.arg), ("value", _unless_secret(node.arg, node.value))]
    if isinstance(node, ast.Dict):
        names = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
        return [("keys", node.keys), ("values", list(map(_unless_secret, names, node.values)))]
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        name = getattr(targets[0], "id", None) or getattr(targets[0], "attr", None)
        return [("targets", targets), ("value", _unless_secret(name, node.value))]
    if isinstance(node, ast.arguments):
        names = [argument.arg for argument in [*node.posonlyargs, *node.args]]
        defaults = list(map(_unless_secret, names[len(names) - len(node.defaults) :], node.defaults))
        keywords = list(map(_unless_secret, [argument.arg for argument in node.kwonlyargs], node.kw_defaults))
        return list((dict(ast.iter_fields(node)) | {"defaults": defaults, "kw_defaults": keywords}).items())
    return list(ast.iter_fields(node))


def _unless_secret(name: object, node: ast.expr | None) -> object:
    if isinstance(name, str) and isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes)):
        return "<secret>" if is_credential(name, node.value) else node
    return node


def imports_of(node: ast.AST) -> list[Import]:
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        return [Import(alias.asname or alias.name, module, alias.name) for alias in node.names]
    if isinstance(node, ast.Import):
        return [Import(alias.asname or alias.name.partition(".")[0], alias.name, None) for alias in node.names]
    return []


def uses_of(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Uses:
    """Its defaults and decorators ran long ago, so they are judged by their values instead."""
    uses = Uses([], set(), set(), [], [])
    arguments = function.args
    named = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg]
    uses.assigned.update(argument.arg for argument in named if argument)
    waiting: list[ast.AST] = list(function.body) if isinstance(function.body, list) else [function.body]
    while waiting:
        waiting += _visit(waiting.pop(), uses)
    return uses._replace(chains=sorted(set(uses.chains), key=repr))


def _visit(node: ast.AST, uses: Uses) -> list[ast.AST]:
    """Note what one node uses. Returns the nodes that are still to be visited."""
    if isinstance(node, ast.Constant):
        if isinstance(node.value, str) and node.value.isidentifier():
            uses.mentions.add(node.value)
        elif isinstance(node.value, str) and may_name_a_file(node.value):
            uses.paths.append(node.value)
        return []
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        uses.assigned.add(node.id)
        return []
    if (
        isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call))
        and (rest := _chain(node, uses)) is not None
    ):
        return rest
    if isinstance(node, ast.Call):
        _note_call(node, uses)
    elif isinstance(node, ast.arg):
        uses.assigned.add(node.arg)
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        uses.chains.append(Chain(node.target.id, ()))
    elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        uses.assigned.add(node.name)
    elif isinstance(node, (ast.Import, ast.ImportFrom)):
        uses.imports.extend(imports_of(node))
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return []
    children: list[ast.AST] = []
    for name, part in ast.iter_fields(node):
        if name not in _IGNORED:
            children += [item for item in (part if isinstance(part, list) else [part]) if isinstance(item, ast.AST)]
    return children


def _constant_key(node: ast.expr) -> Key | None:
    return Key(node.value) if isinstance(node, ast.Constant) and isinstance(node.value, (str, int)) else None


def _chain(node: ast.expr, uses: Uses) -> list[ast.AST] | None:
    """Note the chain that ends at this node, and return what hangs off it. None if no chain ends here."""
    start = node
    steps: list[Step] = []
    rest: list[ast.AST] = []
    while True:
        if isinstance(node, ast.Attribute):
            uses.mentions.add(node.attr)
            steps.append(node.attr)
            node = node.value
        elif isinstance(node, ast.Subscript) and (key := _constant_key(node.slice)):
            steps.append(key)
            node = node.value
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr == "get"
            and node.args
            and (key := _constant_key(node.args[0]))
        ):
            uses.mentions.add("get")
            steps.append(key)
            rest += [*node.args, *node.keywords]
            node = node.func.value
        else:
            break
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super":
        node = node.func
    if isinstance(node, ast.Name):
        uses.chains.append(Chain(node.id, tuple(reversed(steps))))
        return rest
    return None if node is start else [*rest, node]


def _note_call(call: ast.Call, uses: Uses) -> None:
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    if name == "getattr" and len(call.args) > 1 and not isinstance(call.args[1], ast.Constant):
        uses.mentions.add(ANY_ATTRIBUTE)
    elif name == "import_module" and call.args and (key := _constant_key(call.args[0])):
        module = str(key.value)
        uses.imports.append(Import(f"<{module}>", module, None))
        uses.chains.append(Chain(f"<{module}>", ()))
