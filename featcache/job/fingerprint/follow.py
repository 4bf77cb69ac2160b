"""From a job's functions to all that they reach: by name, by attribute, through classes, closures and imports."""

from __future__ import annotations

import contextlib
import importlib.util
import opcode
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from featcache.format.fingerprint import Kind, Value
from featcache.job.api import Feature
from featcache.job.callers_values import DEFAULTS
from featcache.job.describe.describer import TARGET, Describer
from featcache.job.describe.objects import is_code, wrapped_by
from featcache.job.fingerprint import members
from featcache.job.fingerprint.found import Agenda, Found, Level, Memo
from featcache.job.fingerprint.libraries import Origin
from featcache.job.fingerprint.members import ABSENT
from featcache.job.fingerprint.source import Parsed, short_digest
from featcache.job.fingerprint.syntax import Import, Key, NameChain, Step, dump
from featcache.job.fingerprint.values import (
    Constant,
    columns_of,
    folder_value,
    is_plain,
    joined_name,
    kind_of,
    may_be_path,
    parts_of,
    plain,
    salted,
    value_of,
)
from featcache.storage.secrets import is_credential, may_be_credential

Scope = Mapping[str, object]
_NESTING = 4  # levels of a configuration that are named part by part
_LOCAL = (Kind.PLACE, Kind.DEVICE)  # these may differ between nodes, so they are no code even as constants


class Follower:
    """The job is followed member by member, by `job_member`, which is given None where any member may be used."""

    def __init__(self, shared: Memo, job: object, job_member: Callable[[str | None, Level], None]) -> None:
        self.found = Found(shared)
        self.agenda = Agenda()
        self._shared = shared
        self._job = job
        self._job_member = job_member

    def _parsed(self, function: types.FunctionType) -> Parsed:
        return self._shared.sources.of(function.__code__.co_filename, function.__globals__).function(function.__code__)

    def function(self, function: types.FunctionType, name: str, level: Level, *, has_settings: bool = False) -> str:
        """Returns the text that stands for it. With `has_settings`, its defaults are the job's settings."""
        module = function.__globals__.get("__name__", "__main__")
        if not self._shared.is_own(module):
            if self.agenda.is_new(function, level):
                self.agenda.add(partial(self._inside_wrapper, function, name, level))
            return self.found.foreign(function, module, level)
        if function.__code__.co_name != "<lambda>":
            name = self._shared.name(module, members.written_name(function))
        digest = self._parsed(function).digest
        if self.agenda.is_new(function, level):
            self.found.note_code(name, digest, level)
            self.agenda.add(partial(self._inside, function, name, level, has_settings))
        return digest if level is Level.CODE else ""

    def _inside_wrapper(self, function: types.FunctionType, name: str, level: Level) -> None:
        """A library's decorator keeps the user's function in an attribute or a closure."""
        registry = getattr(function, "registry", None)  # as functools.singledispatch has
        inside = [wrapped_by(function), *members.cells_of(function).values()]
        for value in [*inside, *(registry.values() if isinstance(registry, Mapping) else ())]:
            if isinstance(value := members.unwrapped(value, until_function=True), types.FunctionType):
                self.function(value, name, level)

    def _inside(self, function: types.FunctionType, name: str, level: Level, has_settings: bool) -> None:
        parsed = self._parsed(function)
        uses = parsed.uses
        receiver = members.receiver_of(function, self._job)
        self.agenda.mention(uses.mentions, level)
        if level is not Level.ASIDE:
            self.found.makes_sets |= _makes_sets(function.__code__)
            self.found.paths.update({repr(path): path for path in uses.paths})
        local = uses.assigned - {receiver, *function.__code__.co_freevars, *(found.name for found in uses.imports)}
        for chain in uses.chains:
            if chain.root not in local:
                self.agenda.add(partial(self._chain, function, chain, receiver, level))
        if members.defaults_of(function).keys() - parsed.literal_defaults:
            self._shared.bindings.update(
                {(function.__module__, f"{function.__qualname__}.{own}"): None for own in DEFAULTS}
            )
        for parameter, default in members.defaults_of(function).items():
            if has_settings and (level is Level.PINNED or is_plain(default)):
                self.setting(parameter, default, level)
            elif has_settings:
                self.value(parameter, default, level)
            elif parameter not in parsed.literal_defaults:
                self.value(f"{name}.{parameter}", default, level)

    def _chain(self, function: types.FunctionType, chain: NameChain, receiver: str | None, level: Level) -> None:
        root, steps = chain
        uses, scope = self._parsed(function).uses, function.__globals__
        cells = members.cells_of(function)
        if receiver and root in (receiver, "super"):
            self.value(root, self._job, level, steps)
        elif imports := [found for found in uses.imports if found.name == root]:
            for found in imports:
                self._import(found, steps, scope, level)
        elif root in cells:
            self.value(self._shared.name(scope.get("__name__"), root), cells[root], level, steps)
        elif root in ("globals", "eval") and root not in scope:
            self.agenda.add_if_mentioned("", Level.ASIDE, partial(self._whole_module, scope))
        else:
            self._global(scope, root, steps, level)

    def _global(self, scope: Scope, name: str, steps: Sequence[Step], level: Level) -> None:
        if name not in scope or members.is_dunder(name) or not self.agenda.is_new(scope, level, name, *steps):
            return
        value = scope[name]
        self._shared.bindings[str(scope.get("__name__")), name] = None
        source = self._shared.sources.of_module(scope)
        if source and not is_code(value):  # it is named, and judged, where it is written
            for found in source.imports:
                origin = sys.modules.get(_absolute(found.module, scope)) if found.name in (name, "*") else None
                attribute = name if found.attribute == "*" else found.attribute or ""
                is_from_there = origin and vars(origin) is not scope and vars(origin).get(attribute, ABSENT) is value
                if origin and is_from_there and self._shared.is_own(origin.__name__):
                    self._global(vars(origin), attribute, steps, level)
                    return
        constant = Constant.find(source, scope, "", name)
        self.value(self._shared.name(scope.get("__name__"), name), value, level, steps, constant)

    def _whole_module(self, scope: Scope, level: Level) -> None:
        for name in sorted(scope):
            if not name.startswith("_") and not isinstance(scope[name], types.ModuleType):
                self._global(scope, name, (), level)

    def _import(self, found: Import, steps: Sequence[Step], scope: Scope, level: Level) -> None:
        """An import inside a function. One of the user's own modules is imported here, as a worker would."""
        name = _absolute(found.module, scope)
        if not name or self._shared.packages.origin(name) is Origin.MISSING:
            return
        if not self._shared.is_own(name):
            self.found.note_library(name, level)
            return
        try:
            if level is Level.CODE:
                __import__(name, fromlist=[found.attribute] if found.attribute else [])
        except (Exception, SystemExit):  # it may need what only a worker has, so all of its file counts
            with contextlib.suppress(Exception):
                file = getattr(importlib.util.find_spec(name), "origin", "")
                self.found.note_code(name, short_digest(dump(self._shared.sources.of(file, {}).tree)), level)
            return
        is_top = found.attribute is None and found.name == name.partition(".")[0]
        if module := sys.modules.get(found.name if is_top else name):
            self.value(found.name, module, level, [found.attribute, *steps] if found.attribute else steps)

    def cls(self, cls: type, level: Level) -> None:
        """Its members count once something mentions them, or if a library may call them."""
        if not self.agenda.is_new(cls, level):
            return
        for base in cls.__mro__:
            if not self._shared.is_own(base.__module__):
                self.found.note_library(base.__module__, level)
                continue
            name = self._shared.name(base.__module__, base.__qualname__)
            self.found.note_code(name, short_digest(ascii([parent.__name__ for parent in base.__bases__])), level)
            if fields := members.field_names(base):
                self.found.note(f"{name}'s fields", Value(Kind.ASIDE, salted(name, ascii(fields))), level)
            for attribute in members.names_in(base, self._shared.sources.of_module(members.scope_of(base))):
                follow = partial(self.member, base, attribute)
                if members.is_called_unseen(cls, attribute, self._shared.is_own):
                    self.agenda.add(partial(follow, level))
                else:
                    self.agenda.add_if_mentioned(attribute, level, follow)

    def member(self, cls: type, attribute: str, level: Level, steps: Sequence[Step] = ()) -> None:
        if self.agenda.is_new(cls, level, attribute, *steps):
            scope = members.scope_of(cls)
            self._shared.bindings[cls.__module__, f"{cls.__qualname__}.{attribute}"] = None
            constant = Constant.find(self._shared.sources.of_module(scope), scope, cls.__name__, attribute)
            name = self._shared.name(cls.__module__, f"{cls.__qualname__}.{attribute}")
            self.value(name, members.member_of(cls, attribute), level, steps, constant)

    def setting(self, name: str, value: object, level: Level) -> None:
        """Its value is in the identity already. What is left is the code that it holds, and the file that it names."""
        parts = parts_of(value, is_own=False) or {}
        for where, part in [(name, value), *((joined_name(name, step), part) for step, part in parts.items())]:
            if isinstance(path := plain(part), str) and may_be_path(path):
                self.found.paths[where] = path
        self._describe(name, value, level)

    def value(
        self, name: str, value: object, level: Level, steps: Sequence[Step] = (), constant: Constant | None = None
    ) -> None:
        """Take the steps as far as is possible without running the user's code, and note what lies there."""
        for number, step in enumerate(steps):
            rest = steps[number + 1 :]
            if not isinstance(step, Key) and self._step_into_scope(value, step, rest, level):
                return
            part = members.part_of(value, step, self._shared.is_own)
            if part is ABSENT:
                break
            name, value = joined_name(name, step), part
            constant = constant and constant.at(step)
        if is_credential(name, value):
            return
        if constant and not may_be_credential(name) and kind_of(name, plain(value)) not in _LOCAL:
            self.found.note_code(name, short_digest(constant.text), level)
            if level is Level.PINNED and constant.is_still(value):
                self.found.note(name, Value(Kind.SCALAR, "as written"), level)
                return
        self._note(name, value, level)

    def _step_into_scope(self, value: object, step: str, rest: Sequence[Step], level: Level) -> bool:
        """Go on from an attribute of the job, or of one of the user's modules or classes. False for all else."""
        if value is self._job:
            self._job_member(None if members.is_dunder(step) else step, level)
        elif isinstance(value, types.ModuleType) and self._shared.is_own(value.__name__):
            if step not in vars(value):
                with contextlib.suppress(Exception):  # a package may import its parts on demand
                    self.value(f"{value.__name__}.{step}", getattr(value, step), level, rest)
            self._global(vars(value), step, rest, level)
        elif (owner := members.plain_owner(value, step)) and self._shared.is_own(owner.__module__):
            self.member(owner, step, level, rest)
        else:
            return False
        return True

    def _note(self, name: str, value: object, level: Level, depth: int = 0, *, is_in_table: bool = False) -> None:
        is_own = self._shared.is_own(type(value).__module__)
        if value is ABSENT:
            return
        if value is self._job:
            self._job_member(None, level)
        elif isinstance(value, Feature):
            if value.version is not None:
                self.found.note_code(
                    name, short_digest(self._describe(name, value.version, level).text(value.version)), level
                )
            self._note(name, value.function, level if value.version is None else min(level, Level.PINNED))
        elif is_code(value):
            self._note_reference(name, value, level)
        elif not is_own and (wrapped := wrapped_by(value)) is not None:
            self.cls(type(value), level)
            self._note(name, wrapped, level)
        elif columns := columns_of(value):  # one that is added shows in every sample or in none, so a probe can tell
            self.found.note(f"{name}'s columns", Value(Kind.SCALAR, salted(name, ascii(list(columns)))), level)
            self._note_whole(f"{name}.index", getattr(value, "index", None), level, is_in_table=True)
            for column, cells in columns.items():
                where = joined_name(name, Key(column))
                text = self._describe(where, cells, level, omits_folders=True).text(cells)
                self.found.note(where, Value(Kind.COLUMN, salted(where, text)), level)
        elif depth < _NESTING and (parts := parts_of(value, is_own=is_own)) is not None:
            if depth and not self.agenda.is_new(value, level, "parts"):
                return
            self.cls(type(value), level)
            if is_own and level is Level.CODE:
                self.found.note(f"{name}'s class", Value(Kind.FUNCTION, salted(name, type(value).__name__)), level)
            # A plain dict may be a table, in which a change to one number touches few samples.
            is_table = is_in_table or (isinstance(value, dict) and not hasattr(type(value), "__getattr__"))
            for step, part in parts.items():
                if not is_credential(where := joined_name(name, step), part):
                    self._note(where, part, level, depth + 1, is_in_table=is_table)
        else:
            self._note_whole(name, plain(value), level, is_in_table=is_in_table)

    def _note_reference(self, name: str, value: object, level: Level) -> None:
        """Which function or class a name stands for, unless that is the name of its definition."""
        text = self.code_text(name, value, level)
        if isinstance(value, types.ModuleType) or name in self.found.code:
            return
        if not self._shared.is_own(getattr(value, "__module__", None)):
            self.found.note(name, Value(Kind.IMPORT, salted(name, text)), level)
        elif level is Level.CODE:
            self.found.note(name, Value(Kind.FUNCTION, salted(name, text)), level)

    def _note_whole(self, name: str, value: object, level: Level, *, is_in_table: bool) -> None:
        if isinstance(value, str) and level is not Level.ASIDE:
            if name.rstrip("']").endswith(TARGET):
                self._target(value, level)
            elif may_be_path(value):
                self.found.paths[name] = value
        describer = self._describe(name, value, level, omits_folders=True)
        text = describer.text(value)
        if text == describer.PLUMBING:
            return
        noted = value_of(name, value, text)
        is_data = is_in_table and noted.kind is Kind.SCALAR
        self.found.note(name, noted._replace(kind=Kind.DATA) if is_data else noted, level)
        if describer.devices:
            self.found.note(f"{name}'s device", Value(Kind.DEVICE, ", ".join(sorted(describer.devices))), level)

    def _describe(self, name: str, value: object, level: Level, *, omits_folders: bool = False) -> Describer:
        """Follow all that a value holds. The describer keeps its text."""
        code = partial(self.code_text, f"a lambda in {name}", level=level)
        describer = Describer(code, self._shared.hashed, omits_folders=omits_folders and level is not Level.ASIDE)
        describer.leave_out(self._job, partial(self._job_member, None, level))
        describer.text(value)
        self.found.has_generator |= describer.has_generator
        for target in describer.targets:
            self._target(target, level)
        if describer.files and level is not Level.ASIDE:
            self.found.file_lists[name] = describer.files
        if describer.folders:
            self.found.note(f"the folder of {name}", folder_value(name, describer.folders), level)
        return describer

    def _target(self, target: str, level: Level) -> None:
        module, _, attribute = target.rpartition(".")
        self._import(Import(attribute, module, attribute), (), {}, level)

    def code_text(self, name: str, value: object, level: Level) -> str:
        """Follow a function, a class or a module, and return the text that stands for it."""
        if isinstance(value, types.FunctionType):
            return self.function(value, name, level)
        if isinstance(value, types.ModuleType):
            if self._shared.is_own(value.__name__):
                self._whole_module(vars(value), level)
            self.found.note_library(value.__name__, level)
            return value.__name__
        if isinstance(value, type):
            self.cls(value, level)
            if self._shared.is_own(value.__module__):
                return value.__name__
        module = "numpy" if type(value).__name__ == "ufunc" else getattr(value, "__module__", None)
        return self.found.foreign(value, module, level)


def _makes_sets(code: types.CodeType) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    has_literal = opcode.opmap["BUILD_SET"] in code.co_code[::2]
    return has_literal or bool({"set", "frozenset"} & set(code.co_names)) or any(map(_makes_sets, inner))


def _absolute(module: str, scope: Scope) -> str:
    try:
        return importlib.util.resolve_name(module, str(scope.get("__package__") or ""))
    except (ImportError, ValueError):
        return ""
