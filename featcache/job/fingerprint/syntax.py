"""A syntax tree as text, and the names that a function uses."""

from __future__ import annotations

import ast
import re
from typing import Any, NamedTuple, Optional, Union

from featcache.storage.secrets import is_credential, without_secrets

ANY_ATTRIBUTE = "*"  # among a function's mentions: it calls getattr with a name that is known only when it runs
# What does not change a result, and what only newer Pythons have.
_IGNORED = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}
_KINDS = [kind for kind in vars(ast).values() if isinstance(kind, type) and issubclass(kind, ast.AST)]
_FIELDS = {kind: [name for name in kind._fields if name not in _IGNORED] for kind in _KINDS}
_REWRITTEN = {ast.keyword, ast.Assign, ast.AnnAssign, ast.JoinedStr, ast.Dict, ast.arguments}
_LINKS = {ast.Attribute, ast.Subscript, ast.Call}  # of a chain
_DEFINITIONS = {ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef}
_IMPORTS = {ast.Import, ast.ImportFrom}
_MAY_BE_PATH = re.compile(r"/|^[A-Za-z]:\\|^\\\\\w|^\.{1,2}\\")
_FILE_NAME = re.compile(r"[^\n*?]{1,200}(\.[A-Za-z]\w{0,11}|/[\w.-]*)")


class Key(NamedTuple):
    """The step `[value]`. A plain string is the step `.name`."""

    value: Union[str, int]


Step = Union[str, Key]


class NameChain(NamedTuple):
    """A name, and as much of what follows it as is known without running it, as in `cfg.model["size"]`."""

    root: str
    steps: tuple[Step, ...]


class Import(NamedTuple):
    name: str  # that it binds
    module: str  # with leading dots if it is relative
    attribute: Optional[str]  # None where the name is bound to the module, or to its top package


class Uses(NamedTuple):
    chains: list[NameChain]
    mentions: set[str]  # every attribute's name, and text that could be one
    assigned: set[str]  # its own variables
    imports: list[Import]
    paths: list[str]  # text that could name a file


def may_name_a_file(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text))


def dump(node: object, *, blanks_paths: bool = False) -> str:
    """Without comments, layout, docstrings, annotations and credentials."""
    parts: list[str] = []
    note = parts.append

    def add(node: Any) -> None:
        kind = type(node)  # quicker than isinstance, and every node of the user's code comes here
        if kind is ast.Name:
            note(node.id)
        elif kind is ast.Constant:
            value = without_secrets(node.value) if type(node.value) is str else node.value
            is_path = blanks_paths and type(value) is str and _MAY_BE_PATH.search(value)
            note("<path>" if is_path else ascii(value))
        elif kind is list:
            note("[")
            for item in node:
                if type(item) is not ast.Expr or type(item.value) is not ast.Constant:  # no docstring
                    add(item)
            note("]")
        elif kind in _FIELDS:
            note(kind.__name__ + "(")
            fields = _rewritten(node) if kind in _REWRITTEN else None
            for name in fields or _FIELDS[kind]:
                part = fields[name] if fields else getattr(node, name)
                if part is not None and part != []:
                    note(name + "=")
                    add(part)
            note(")")
        else:
            note(ascii(node))

    add(node)
    return " ".join(parts)


def _rewritten(node: ast.AST) -> dict[str, object]:
    """The fields of one of the `_REWRITTEN`."""
    if isinstance(node, ast.keyword):
        return {"arg": node.arg, "value": _unless_secret(node.arg, node.value)}
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        name = getattr(targets[0], "id", None) or getattr(targets[0], "attr", None)
        return {"targets": targets, "value": _unless_secret(name, node.value)}
    if isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty strings to these
        return {"values": [part for part in node.values if getattr(part, "value", None) != ""]}
    if isinstance(node, ast.Dict):
        names = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
        return {"keys": node.keys, "values": list(map(_unless_secret, names, node.values))}
    assert isinstance(node, ast.arguments)
    names = [argument.arg for argument in [*node.posonlyargs, *node.args]]
    defaults = list(map(_unless_secret, names[len(names) - len(node.defaults) :], node.defaults))
    keywords = list(map(_unless_secret, [argument.arg for argument in node.kwonlyargs], node.kw_defaults))
    return dict(ast.iter_fields(node)) | {"defaults": defaults, "kw_defaults": keywords}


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


def _visit(node: Any, uses: Uses) -> list[ast.AST]:
    """Note what one node uses. Returns the nodes that are still to be visited."""
    kind = type(node)
    if kind is ast.Name:
        if type(node.ctx) is ast.Load:
            uses.chains.append(NameChain(node.id, ()))
        else:
            uses.assigned.add(node.id)
        return []
    if kind is ast.Constant:
        if type(node.value) is str and node.value.isidentifier():
            uses.mentions.add(node.value)
        elif type(node.value) is str and may_name_a_file(node.value):
            uses.paths.append(node.value)
        return []
    if kind in _LINKS and (rest := _chain(node, uses)) is not None:
        return rest
    if kind is ast.Call:
        _note_call(node, uses)
    elif kind is ast.arg:
        uses.assigned.add(node.arg)
    elif kind is ast.AugAssign and type(node.target) is ast.Name:
        uses.chains.append(NameChain(node.target.id, ()))
    elif kind in _DEFINITIONS:
        uses.assigned.add(node.name)
    elif kind in _IMPORTS:
        uses.imports.extend(imports_of(node))
    elif kind is ast.Expr and type(node.value) is ast.Constant:
        return []
    children: list[ast.AST] = []
    for name in _FIELDS[kind]:
        part = getattr(node, name)
        if type(part) is list:
            children += [item for item in part if _FIELDS.get(type(item))]
        elif _FIELDS.get(type(part)):
            children.append(part)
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
        uses.chains.append(NameChain(node.id, tuple(reversed(steps))))
        return rest
    return None if node is start else [*rest, node]


def _note_call(call: ast.Call, uses: Uses) -> None:
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    if name == "getattr" and len(call.args) > 1 and not isinstance(call.args[1], ast.Constant):
        uses.mentions.add(ANY_ATTRIBUTE)
    elif name == "import_module" and call.args and (key := _constant_key(call.args[0])):
        module = str(key.value)
        uses.imports.append(Import(f"<{module}>", module, None))
        uses.chains.append(NameChain(f"<{module}>", ()))
