"""A fingerprint as it is stored, and how two of them differ."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Optional

from featcache.format import document
from featcache.units import show_some

ROOT = ""  # in a fingerprint's code: the functions that featcache itself calls


class Kind(str, enum.Enum):
    """What a value is, as far as that tells how much a change to it is to be feared."""

    DATA = "data"  # weights, tables, long text: a change may touch only a few samples
    FILE = "file"  # the content of a file that some value names
    COLUMN = "column"  # of a table, whose columns' names are a value of their own
    FOLDER = "folder"  # of a list's files, as two digests: of its spelling, and of its real path
    FUNCTION = "function"  # which of the user's functions or classes a name stands for
    SCALAR = "scalar"
    IMPORT = "import"  # which of a library's functions or classes a name stands for
    LIBRARY = "library"
    DEVICE = "device"
    PLACE = "place"  # a rank, a host or a path that exists
    CLOCK = "clock"  # made by a machine, as a time or a process id is, and not typed by a person
    ASIDE = "aside"  # in a method that nothing is seen to call


_IDLE_ON_ONE_SIDE = (Kind.FILE, Kind.COLUMN, Kind.FOLDER, Kind.ASIDE, Kind.IMPORT)


class Value(NamedTuple):
    kind: Kind
    text: str  # a number, a boolean or a version as it is; all else as `#` and a salted digest


@dataclass(frozen=True)
class Fingerprint:
    """All that one producer can reach, by the names that the user's code has for it."""

    code: dict[str, str]
    values: dict[str, Value]
    is_pinned: bool = False  # a version stands in for its code, which may therefore come to name other things

    @cached_property
    def digest(self) -> str:
        return document.digest(self.code, self.values, self.is_pinned)


class Difference(NamedTuple):
    name: str
    kind: Optional[Kind]  # None for code
    before: Optional[Value] = None
    now: Optional[Value] = None

    def __str__(self) -> str:
        before, now = (value.text.partition("#")[0].strip() if value else "" for value in (self.before, self.now))
        if before and now and before != now:
            return f"{self.name}: {before} → {now}"
        return (self.name or "its code") if self.kind is None else f"{self.name} changed"


def show_differences(found: Sequence[Difference]) -> str:
    """A function that changed makes the job's own code and its other names differ too, and says more."""
    has_code = any(difference.kind is None for difference in found)
    named = [one for one in found if one.name != ROOT and not (has_code and one.kind is Kind.FUNCTION)] or found
    return show_some(list(dict.fromkeys(map(str, named))), limit=8)


def differences(old: Fingerprint, new: Fingerprint, ignored: Collection[str] = ()) -> list[Difference]:
    """Changed code first. What only one side reaches is a difference for a probe to judge."""
    both = old.code.keys() & new.code.keys()
    changed = [name for name in new.code if name in both and old.code[name] != new.code[name]]
    found = [Difference(name, None, old.values.get(name), new.values.get(name)) for name in changed]
    # A package that is installed on one side and editable on the other is compared only as a whole.
    whole = {name for one, other in ((old, new), (new, old)) for name in _libraries(one) - _libraries(other)}
    for one, other in ((old, new), (new, old)):
        moved = set(other.code.values())
        found += [
            Difference(name, Kind.FUNCTION)
            for name in sorted(one.code.keys() - both - other.values.keys() - {ROOT})
            if one.code[name] not in moved and name.partition(".")[0] not in whole
        ]
    moved_values = _moved(old, new) | _moved(new, old)
    for name in dict.fromkeys([*new.values, *old.values]):
        before, now = old.values.get(name), new.values.get(name)
        if name in ignored or name in changed or (before and now and before.text == now.text):
            continue
        kinds = [value.kind for value in (before, now) if value]
        if len(kinds) == 1:
            is_idle = kinds[0] in _IDLE_ON_ONE_SIDE or new.is_pinned or old.is_pinned
            is_part = bool(whole) and (kinds[0] is Kind.FUNCTION or name.partition(".")[0] in whole - {name})
            if is_idle or is_part or name in moved_values:
                continue
        elif whole and set(kinds) == {Kind.FUNCTION, Kind.IMPORT}:
            continue
        elif before and now and Kind.FOLDER in kinds:
            (spelling, *real), (spelling_now, *real_now) = before.text.split(), now.text.split()
            if spelling == spelling_now:
                continue
            kinds = [Kind.PLACE] if real == real_now else kinds
        found.append(Difference(name, min(kinds, key=list(Kind).index), before, now))
    return found


def _moved(one: Fingerprint, other: Fingerprint) -> set[str]:
    """The values that only `one` has, and that the other has only under another module's name."""
    theirs = {(name.rpartition(".")[2], value.text) for name, value in other.values.items() if name not in one.values}
    return {name for name, value in one.values.items() if (name.rpartition(".")[2], value.text) in theirs}


def _libraries(fingerprint: Fingerprint) -> set[str]:
    return {name for name, value in fingerprint.values.items() if value.kind is Kind.LIBRARY}
