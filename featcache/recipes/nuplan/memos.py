"""Which of a builder's attributes are no settings, since using the builder changes them."""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator

from featcache.job.fingerprint.members import unwrapped

_USES = {"get_features_from_scenario", "get_features_from_simulation", "get_targets", "scriptable_forward"}
_USES |= {"__call__", "forward", "__getitem__"}
_CHANGES = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "popitem", "clear"}


def written_in_use(objects: Iterable[object]) -> set[str]:
    """The attributes that a builder assigns or fills while it computes. `objects` are it and all that it holds."""
    methods = defaultdict(list)
    for cls in {base for value in objects for base in type(value).__mro__ if base.__module__.split(".")[0] != "torch"}:
        for name, member in vars(cls).items():
            if name != "__init__" and isinstance(function := unwrapped(member), types.FunctionType):
                methods[name].append(function)
    written: set[str] = set()
    waiting = list(_USES)
    while waiting:
        for function in methods.pop(waiting.pop(), ()):
            nodes = _nodes(function)
            waiting += [node.attr for node in nodes if isinstance(node, ast.Attribute)]
            written.update(_written(nodes))
    return written


def _nodes(function: types.FunctionType) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return []


def _written(nodes: list[ast.AST]) -> Iterator[str]:
    """`x` of `self.x = …`, `self.x[key] += …` and `self.x.append(…)`, also after `memo = self.x`."""
    aliases = {
        node.targets[0].id: node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGES:
            target = node.func.value
        elif isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            target = node
        else:
            continue
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            target = aliases.get(target.id, target)
        if isinstance(target, ast.Attribute):
            yield target.attr
