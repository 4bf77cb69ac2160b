"""What is found while a job's code is followed, and what is still to be looked at."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial

from featcache.errors import Error
from featcache.format.fingerprint import Kind, Value
from featcache.job.describe.objects import bare_name
from featcache.job.fingerprint.libraries import Origin, Packages, version_of
from featcache.job.fingerprint.source import Sources
from featcache.job.fingerprint.syntax import ANY_ATTRIBUTE


class Level(enum.IntEnum):
    """How something was reached."""

    ASIDE = 1  # only by a method that nothing is seen to call: a change is for a probe to judge
    PINNED = 2  # by code that a version stands in for: only its values count
    CODE = 3


@dataclass
class Memo:
    """What the followers of one job have in common, so that nothing is parsed or hashed twice."""

    home: str  # the job's module. Its names need no prefix, and it is followed even where it is installed.
    sources: Sources = field(default_factory=Sources)
    packages: Packages = field(default_factory=Packages)
    hashed: dict[int, tuple[object, str]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    bindings: dict[tuple[str, str], None] = field(default_factory=dict)  # each a module, and a name in it

    def is_own(self, module: object) -> bool:
        if not isinstance(module, str):
            return False
        origin = self.packages.origin(module)
        return origin in (Origin.OWN, Origin.MISSING) or (module == self.home and origin is Origin.LIBRARY)

    def name(self, module: object, name: str) -> str:
        name = name.replace("<locals>.", "")
        return name if module in (self.home, "__main__", None) else f"{module}.{name}"


class Found:
    def __init__(self, shared: Memo) -> None:
        self._shared = shared
        self.code: dict[str, str] = {}
        self.values: dict[str, Value] = {}
        self.paths: dict[str, str] = {}  # by name, each text that may be a path
        self.file_lists: dict[str, list[str]] = {}
        self.has_generator = False  # of random numbers
        self.makes_sets = False

    def note_code(self, name: str, digest: str, level: Level) -> None:
        if level is Level.CODE:
            self.code[_free_name(self.code, name, digest)] = digest
        elif level is Level.ASIDE:
            self.note(name, Value(Kind.ASIDE, f"#{digest}"), level)

    def note(self, name: str, value: Value, level: Level) -> None:
        if level is not Level.ASIDE:
            self.values[_free_name(self.values, name, value)] = value
        elif name not in self.values and value.kind not in (Kind.CLOCK, Kind.PLACE, Kind.DEVICE):
            self.values[name] = value._replace(kind=Kind.ASIDE)

    def note_library(self, module: str, level: Level) -> bool:
        """False where the module is no library's."""
        shared, top = self._shared, module.partition(".")[0]
        if not top or shared.packages.origin(top) is not Origin.LIBRARY:
            return False
        if top not in shared.versions:
            shared.versions[top] = version_of(top, shared.packages[top])
        self.note(top, Value(Kind.LIBRARY, shared.versions[top]), level)
        return True

    def foreign(self, value: object, module: object, level: Level) -> str:
        """The text for a function or class that is not the user's. The standard library moves them between modules."""
        name = bare_name(value)
        return f"{module}.{name}" if isinstance(module, str) and self.note_library(module, level) else name


def _free_name(taken: Mapping[str, object], name: str, value: object) -> str:
    """Two closures of one function, say, have the same names for different things."""
    free, number = name, 1
    while taken.get(free, value) != value:
        number += 1
        free = f"{name} ({number})"
    return free


@dataclass
class _ClassMember:
    name: str
    most: Level  # that of its class
    follow: Callable[[Level], None]
    reached: int = 0


class Agenda:
    """A class's member is followed once some code that was reached mentions its name."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self._steps: deque[Callable[[], None]] = deque()
        self._members: list[_ClassMember] = []
        self._mentions: dict[str, int] = {}
        self._levels: dict[Hashable, int] = {}
        self._held: list[object] = []

    def is_new(self, owner: object, level: Level, *part: Hashable) -> bool:
        """Whether this part of this object has not been followed at such a level. From now on, it has."""
        key = id(owner), *part
        if self._levels.get(key, 0) >= level:
            return False
        self._levels[key] = level
        self._held.append(owner)  # so that its id is not used again
        return True

    def add(self, step: Callable[[], None]) -> None:
        self._steps.append(step)

    def add_if_mentioned(self, name: str, most: Level, follow: Callable[[Level], None]) -> None:
        self._members.append(_ClassMember(name, most, follow))

    def mention(self, names: set[str], level: Level) -> None:
        for name in names:
            self._mentions[name] = max(level, self._mentions.get(name, 0))

    def finish(self) -> None:
        """What nothing mentions comes last, and counts least."""
        for least in (0, Level.ASIDE):
            while self._steps or self._follow_members(least):
                while self._steps:
                    self._take(self._steps.popleft())

    def _take(self, step: Callable[[], None]) -> None:
        """Any object can behave in some way that nothing here expects, and that must not stop a build."""
        try:
            step()
        except Error:
            raise
        except Exception as error:
            self.faults.append(f"{type(error).__name__}: {error}")

    def _follow_members(self, least: int) -> bool:
        anything = max(least, self._mentions.get(ANY_ATTRIBUTE, 0))
        any_followed = False
        for member in list(self._members):
            level = min(member.most, max(anything, self._mentions.get(member.name, 0)))
            if level > member.reached:
                member.reached = level
                self._take(partial(member.follow, Level(level)))
                any_followed = True
        return any_followed
