"""The fingerprint of each of a job's producers, and of its listing."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from featcache.format.document import digest
from featcache.format.fingerprint import ROOT, Difference, Fingerprint, Kind, Value
from featcache.job.api import Feature, FunctionJob, Job, overrides
from featcache.job.callers_values import Binding
from featcache.job.fingerprint import members
from featcache.job.fingerprint.file_lists import changed_among
from featcache.job.fingerprint.follow import Follower
from featcache.job.fingerprint.found import Level, Memo
from featcache.job.fingerprint.values import is_plain, salted
from featcache.job.insides.dataset_files import DatasetFiles
from featcache.job.load import importing, name_of
from featcache.job.settings import CHOOSERS, TUNING, settings_in, version_of
from featcache.job.stages import Stages
from featcache.progress import say

_BUILDER_METHODS = {"get_features_from_scenario", "get_targets", "get_feature_type"}  # that the nuPlan recipe calls
_SET_ORDER = "the order of sets (PYTHONHASHSEED)"


class Reach(NamedTuple):
    fingerprint: Fingerprint  # without files, which are stamped once the inputs are known
    paths: dict[str, str]  # by name, each text that may be a path
    file_lists: dict[str, list[str]]  # by name, some of the paths that a value holds
    has_generator: bool
    may_probe: bool
    makes_sets: bool
    row_files: frozenset[str] = frozenset()  # those of `file_lists` that each belong to one row of a dataset

    def changed_files(self, difference: Difference) -> list[str]:
        """Where the difference is in the stamp of a list, the files that it is due to."""
        paths = next((own for name, own in self.file_lists.items() if files_name(name) == difference.name), [])
        before, now = difference.before, difference.now
        return changed_among(paths, before.text, now.text) if before and now else []

    def with_own_hash_seed(self) -> Reach:
        """For a job that runs in a process without PYTHONHASHSEED, which orders sets of text as no other does."""
        if not (self.makes_sets and sys.flags.hash_randomization):
            return self
        values = self.fingerprint.values | {_SET_ORDER: Value(Kind.CLOCK, f"#{hash(_SET_ORDER):x}")}
        return self._replace(fingerprint=replace(self.fingerprint, values=values))

    def with_files(self, stamps: Mapping[str, str | None]) -> Fingerprint:
        texts = {name: salted(name, text) for name in map(file_name, self.paths) if (text := stamps.get(name))}
        texts |= {name: text for name in map(files_name, self.file_lists) if (text := stamps.get(name))}
        files = {name: Value(Kind.FILE, text) for name, text in texts.items()}
        return Fingerprint(self.fingerprint.code, self.fingerprint.values | files, self.fingerprint.is_pinned)


class Reaches(NamedTuple):
    producers: list[Reach]  # in the order of `Stages.producers`
    listing: Reach  # empty unless the job lists its samples, with code of the user's, apart from computing them
    sources: dict[str, str]  # by path, the text of each file that was read for these
    bindings: list[Binding]  # in the modules that had been imported before

    @property
    def file_lists(self) -> dict[str, list[str]]:
        return {name: paths for reach in self.producers for name, paths in reach.file_lists.items()}

    @property
    def paths(self) -> dict[str, str]:
        return {name: path for reach in [*self.producers, self.listing] for name, path in reach.paths.items()}


class BehindRows(NamedTuple):
    """What decides the rows that a job is given, and is not in their stamps. It counts as a part of every producer."""

    values: Mapping[str, object] = {}
    files: Callable[[list[str]], DatasetFiles] = lambda _: DatasetFiles()  # given the paths that the code names
    is_pinned: bool = False  # the job's version speaks for their code, and for nothing else


def file_name(name: str) -> str:
    return f"the file {name}"


def files_name(name: str) -> str:
    return f"the files in {name}"


def reaches_of(stages: Stages, rows: BehindRows = BehindRows()) -> Reaches:  # noqa: B008
    """It calls none of the job's code, but imports those of the user's modules that the job imports."""
    job = stages.job
    source = members.unwrapped(job.function) if isinstance(job, FunctionJob) else job
    source = source.func if isinstance(source, functools.partial) else source
    shared = Memo(getattr(source, "__module__", None) or "__main__")
    imported = set(sys.modules)
    # A module that parses the command line as it is imported must not print its usage here.
    with _without_collecting(), importing(), open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        producers = [
            _Traversal(stages, _at_home(shared, stages, name)).producer(name, rows) for name in stages.producers
        ]
        listing = _Traversal(stages, shared).listing()
        sources = {file: source.text for file, source in shared.sources.items() if source.text}
        shared.sources.clear()
    return Reaches(producers, listing, sources, [Binding(*pair) for pair in shared.bindings if pair[0] in imported])


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Syntax trees are so many objects that the collector would go through all of torch's for them, several times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _at_home(shared: Memo, stages: Stages, name: str | None) -> Memo:
    """A recipe has no code of the user's, so there the job's module is that of the object which defines a feature."""
    version = None if name is None else stages.features[name].version
    return shared if shared.is_own(shared.home) or is_plain(version) else replace(shared, home=type(version).__module__)


class _Traversal:
    def __init__(self, stages: Stages, shared: Memo) -> None:
        self._stages = stages
        self._job = stages.job
        self._settings = settings_in(stages.job)
        self._classes = [cls for cls in type(stages.job).__mro__ if shared.is_own(cls.__module__)]
        self._unpinned: list[type] = []  # the classes below the one that declares the job's version
        self._shared = shared
        self._follower = Follower(shared, stages.job, self._member)

    def producer(self, name: str | None, rows: BehindRows) -> Reach:
        job = self._job
        feature = None if name is None else self._stages.features[name]
        version = version_of(job) if feature is None or feature.version is None else feature.version
        level = Level.CODE if version is None else Level.PINNED
        if isinstance(job, FunctionJob):
            roots = [self._root(name_of(job), job.function, level)]
            for setting, value in job.settings.items():
                self._follower.setting(setting, value, level)
        else:
            if version is not None and (feature is None or feature.version is None):
                declares = ["version" in vars(cls) for cls in type(job).__mro__]
                below = type(job).__mro__[: declares.index(True) if any(declares) else 0]
                self._unpinned = [cls for cls in below if cls in self._classes]
            roots = self._methods(["setup", "samples", *([] if feature else ["compute", "compute_batch"])], level)
            roots += [self._feature(name, feature, level)] if name and feature else []
        if not is_plain(version):  # an object that defines the feature, so that its code counts
            self._follower.agenda.mention(_BUILDER_METHODS, Level.CODE)
            self._follower.setting("version", version, Level.CODE)
        is_pinned = version is not None and is_plain(version)
        declined = getattr(job.function if isinstance(job, FunctionJob) else job, "probe", True) is False
        if rows.values:
            self._follower.agenda.finish()
        of_the_job = set(self._follower.found.paths)
        for where, value in rows.values.items():
            self._follower.value(where, value, Level.PINNED if rows.is_pinned else Level.CODE)
        reach = self._finish(roots, is_pinned=is_pinned, may_probe=rows.is_pinned or not (is_pinned or declined))
        stamped = {paths[0] for paths in reach.file_lists.values()}
        groups, of_rows = rows.files([path for name, path in reach.paths.items() if name not in of_the_job])
        if files := [file for group in groups if group[0] not in stamped for file in group]:
            reach.file_lists["the dataset"] = files
        return reach._replace(row_files=of_rows)

    def listing(self) -> Reach:
        names = [name for name in ("samples", "select") if overrides(self._job, name)]
        is_separate = self._stages.lists_cheaply or self._stages.selects
        is_users = any(name in vars(cls) for cls in self._classes for name in names)
        return self._finish(self._methods(["setup", *names], Level.CODE) if is_separate and is_users else [])

    def _finish(self, roots: list[str], *, is_pinned: bool = False, may_probe: bool = False) -> Reach:
        self._follower.agenda.finish()
        for fault in dict.fromkeys(self._follower.agenda.faults):
            say(
                f"Warning: a part of the job's code could not be followed ({fault}), so a change to that part will not "
                "be noticed. After such a change, pass --redo LABEL."
            )
        found = self._follower.found
        code = {ROOT: digest(sorted(filter(None, roots)))} | found.code if found.code else {}
        fingerprint = Fingerprint(code, found.values, is_pinned)
        return Reach(fingerprint, found.paths, found.file_lists, found.has_generator, may_probe, found.makes_sets)

    def _level_in(self, cls: type, level: Level) -> Level:
        """A version speaks for the class that declares it, and not for what a subclass adds."""
        return Level.CODE if cls in self._unpinned and level is not Level.ASIDE else level

    def _methods(self, names: list[str], level: Level) -> list[str]:
        """Follow the methods that featcache calls, and those with which a subclass changes a recipe."""
        foreign = [cls for cls in type(self._job).__mro__ if cls not in (*self._classes, Job, object)]
        overriding = {name for cls in self._classes for name in vars(cls) if any(name in vars(f) for f in foreign)}
        overriding = {name for name in overriding - CHOOSERS if not members.is_dunder(name)}
        hooks = [name for name in sorted(overriding) if not isinstance(getattr(type(self._job), name), Feature)]
        for cls in foreign:
            self._follower.found.note_library(cls.__module__, level)
        texts = []
        for name in [*names, *hooks]:
            self._member(name, level)
            for cls in self._classes:
                if isinstance(method := members.unwrapped(vars(cls).get(name)), types.FunctionType):
                    texts.append(self._follower.function(method, name, self._level_in(cls, level)))
        return texts

    def _feature(self, name: str, feature: Feature, level: Level) -> str:
        function = getattr(feature.function, "__func__", None)
        for cls in self._unpinned:
            if any(isinstance(member, Feature) and member.function is function for member in vars(cls).values()):
                level = Level.CODE
        return self._root(name, feature.function, level)

    def _root(self, name: str, function: object, level: Level) -> str:
        """Follow what featcache calls, whatever kind of callable that is. Returns the text for its own code."""
        follower = self._follower
        has_settings = isinstance(self._job, FunctionJob)
        if isinstance(function, functools.partial):
            for keyword, value in function.keywords.items():
                is_setting = keyword in self._settings and (level is Level.PINNED or is_plain(value))
                (follower.setting if is_setting else follower.value)(keyword, value, level)
            for number, value in enumerate(function.args):
                follower.value(f"argument {number + 1} of {name}", value, level)
            return self._root(name, function.func, level)
        if isinstance(function, types.MethodType):
            if function.__self__ is not self._job:
                follower.value("self", function.__self__, level)
            return self._root(name, function.__func__, level)
        if isinstance(function, types.FunctionType):
            inner = members.unwrapped(function)
            if isinstance(inner, types.FunctionType) and inner is not function:
                follower.function(function, name, level)
                function = inner
            return follower.function(function, name, level, has_settings=has_settings)
        if (inner := members.unwrapped(function)) is not function and not self._shared.is_own(
            type(function).__module__
        ):
            return self._root(name, inner, level)
        follower.value(name, function, level)
        return str(getattr(function, "__name__", type(function).__name__)) if level is Level.CODE else ""

    def _member(self, name: str | None, level: Level) -> None:
        follower, job = self._follower, self._job
        if isinstance(job, FunctionJob) or name in (*TUNING, "version") or not follower.agenda.is_new(job, level, name):
            return
        if name is None:  # the job itself is handed on, so any mention may be of one of its members
            names = {*vars(job), *(name for cls in self._classes for name in vars(cls))} - CHOOSERS
            for name in sorted(name for name in names if not members.is_dunder(name)):
                follower.agenda.add_if_mentioned(name, level, functools.partial(self._mentioned_member, name))
        elif name in self._settings:
            follower.setting(name, getattr(job, name, None), level)
        else:
            if name in vars(job):
                follower.value(f"self.{name}", vars(job)[name], level)
            for cls in self._classes:
                if name in vars(cls):
                    follower.member(cls, name, self._level_in(cls, level))

    def _mentioned_member(self, name: str, level: Level) -> None:
        if level is not Level.ASIDE:
            self._member(name, level)
