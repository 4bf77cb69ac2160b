"""From inputs as people give them to the ordered, named and stamped inputs of a plan."""

from __future__ import annotations

import logging
import os
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from featcache.builder.files import Files, Stamp, absolute, is_litter, is_pattern, join, parent, public
from featcache.builder.items import find_base, item_name, spellings
from featcache.builder.job import Job
from featcache.builder.lists import read_list
from featcache.errors import UsageError
from featcache.storage import is_remote
from featcache.units import show_some, show_text

if TYPE_CHECKING:
    from numpy.typing import NDArray

log = logging.getLogger(__name__)

# A part weighs this fraction of its file. The size is in the stamp, so dividing by the true number of parts would
# make finished parts look changed whenever one is added.
_PARTS = 16
_SPREAD = np.int64(0x5851F42D4C957F2D)  # odd, so multiplying loses nothing, and a nanosecond reaches the high bits


@dataclass(frozen=True)
class Inputs:
    """Columns with a row per input, in plan order."""

    names: list[str]  # unique, with forward slashes
    values: list[Any]  # what the job receives: an absolute path or URL, a (path, part) pair, or the item itself
    sizes: NDArray[np.int64]  # bytes; 0 for an item
    marks: NDArray[np.int64]  # changes with the content, the low 32 bits with its companions' too; 0 for an item
    remote: NDArray[np.bool_]  # a file or folder at a URL


def find_inputs(
    job: Job,
    given: Any,
    root: str | os.PathLike[str] | None,
    storage_options: Mapping[str, Any] | None,
    *,
    out: str,
    typed: bool,
) -> Inputs:
    """`given` is the words of `--inputs` if `typed`, and else one such word or an iterable of paths or items."""
    if given is None:
        given, typed = job.inputs(), False
    if given is None:
        raise UsageError("No inputs were given. Pass --inputs (inputs= in Python) a folder, a glob or an @list.")
    if root is not None and not isinstance(root, (str, os.PathLike)):
        raise UsageError(f"--root is a folder's path or URL; got {root!r}.")
    finder = _Finder(job, None if root is None else absolute(os.fspath(root)), Files(out, storage_options))
    if isinstance(given, (str, os.PathLike)):
        given, typed = [given], True
    entries = _entries(given)
    if typed or (len(entries) < 100 and any(map(_is_list_word, entries))):
        finder.add_words(entries)
    else:
        finder.add_list(entries, "The list of inputs", None)
    return finder.finish()


def _is_list_word(entry: Any) -> bool:
    return isinstance(entry, str) and entry.startswith("@") and os.path.isfile(os.path.expanduser(entry[1:]))


def _as_a_glob_sorts(words: Sequence[Any]) -> Sequence[Any]:
    """Undo the locale's part in the order of a glob that the shell expanded, so that quoting it changes nothing."""
    if len(words) > 1 and all(isinstance(word, str) and os.path.lexists(word) for word in words):
        plain = [word.casefold() for word in words]
        orders = [words, *([re.sub(r"[\W_]", mark, word) for word in plain] for mark in (" ", ""))]
        if any(list(order) == sorted(order) for order in orders):
            return sorted(words, key=lambda word: join(word, "") if os.path.isdir(word) else word)
    return words


def _entries(given: Any) -> list[Any]:
    if hasattr(given, "to_pylist"):  # pyarrow
        return list(given.to_pylist())
    if hasattr(given, "columns") and hasattr(given, "to_dict"):  # a DataFrame iterates over its columns
        return list(given.to_dicts() if hasattr(given, "to_dicts") else given.to_dict("records"))
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, (set, frozenset)):  # its order differs from one process to the next
        return sorted(given, key=lambda e: (0, e, "") if isinstance(e, (int, float)) else (1, 0, item_name(e)))
    if isinstance(given, (Mapping, bytes)) or not isinstance(given, Iterable):
        hint = f"range({given})" if isinstance(given, int) else "a list"
        raise UsageError(f"inputs is of type {type(given).__name__}. Give a folder, a glob, an @list, or {hint}.")
    return list(given)


class _Finder:
    """Collects inputs source by source. Files are named last, when their common parent is known."""

    def __init__(self, job: Job, root: str | None, files: Files) -> None:
        self.expand = None if getattr(job.expand, "__func__", None) is Job.expand else job.expand
        self.job, self.root, self.files = job, root, files
        self.values: list[Any] = []
        self.sizes, self.marks = array("q"), array("q")
        self.is_file = bytearray()
        self.anchors: set[str] = set()  # the folders whose common parent is the default root
        self.sources: list[str] = []

    def add_words(self, words: Sequence[Any]) -> None:
        words = _as_a_glob_sorts(words)
        texts = [os.fspath(word) for word in words]
        self.files.prefetch([text for text in texts if is_remote(text)])
        empty = []
        for word, text in zip(words, texts):
            self.sources.append(public(text))
            listed = text == "-" or (text.startswith("@") and not os.path.lexists(text))
            if listed and isinstance(word, str):
                location = "-" if text in ("-", "@-") else absolute(text[1:])
                source = "Standard input" if location == "-" else public(text[1:])
                entries = read_list(location, source, self.files.options)
                self.add_list(entries, source, None if location == "-" else parent(location))
                continue
            before = len(self.values)
            if not text or not (self._add_path(text, None) or (self.root and self._add_path(text, self.root))):
                where = "" if is_remote(text) or os.path.isabs(text) else f" in {self.root or os.getcwd()}"
                raise UsageError(
                    f"No inputs matched {show_text(public(text)) or repr(text)}{where}. Give a file, a folder or a "
                    "glob that exists, or a list of paths or items as @FILE."
                )
            if len(self.values) == before:
                empty.append(text)
        # One empty folder beside others may be a disk that is not mounted.
        if self.values and (folders := [public(text) for text in empty if self._is_hollow(text)]):
            log.warning(f"No inputs are in {show_some(folders)}.")

    def _is_hollow(self, text: str) -> bool:
        path = absolute(text)
        return (is_remote(path) or is_pattern(text) or os.path.isdir(path)) and not self.files.in_cache(path)

    def add_list(self, entries: list[Any], source: str, folder: str | None) -> None:
        if not entries:
            raise UsageError(f"{source} is empty: there are no inputs to build.")
        bases = [base for base in (self.root, folder, absolute(".")) if base]
        base = find_base(entries, bases, self.files, source=source, rooted=self.root is not None)
        if base is None:
            self.values += entries
            for column in (self.sizes, self.marks):
                column.frombytes(bytes(8 * len(entries)))
            self.is_file += bytes(len(entries))
            return
        texts = [os.fspath(entry) for entry in entries]
        self.files.prefetch([absolute(text, base) for text in texts if is_remote(base) or "://" in text])
        missing = [
            public(text)
            for text in texts
            if not (text and (self._add_path(text, base) or any(self._add_path(s, base) for s in spellings(text))))
        ]
        if missing:
            raise UsageError(
                f"{source} names paths, but no inputs matched {len(missing):,} of its {len(texts):,}: "
                f"{show_some(missing)}. Relative ones were looked for in {public(base)}. Fix the list, or say where "
                'they are with --root. If they are not files, give them as rows, such as {"id": ...}.'
            )

    def _add_path(self, text: str, base: str | None) -> bool:
        """Add a file, a folder or a glob's matches. False if there is no such thing."""
        path = absolute(text, base)
        if is_litter(path.rpartition("/")[2]) or "/__MACOSX/" in path:
            return True
        wild = is_pattern(text)
        if not (wild and is_remote(path) and "*" in path) and (stamp := self.files.stamp(path)):
            if not self.files.in_cache(path):
                self.anchors.add(path if stamp.is_folder else parent(path))
                self._add_given(path, stamp)
            return True
        if not wild:
            return False
        folder, matches = self.files.glob(path)
        if text.endswith("/"):
            matches = [match for match in matches if match.endswith("/")]
        if matches:
            self.anchors.add(folder)
        walked = "\0"
        for match in matches:
            if match.startswith(walked) or (match[-1] == "/" and self.files.in_cache(match[:-1])):
                continue
            if stamp := self.files.stamp(match.rstrip("/")):
                self._add_given(match.rstrip("/"), stamp)
                walked = match if stamp.is_folder else walked
        return bool(matches)

    def _add_given(self, path: str, stamp: Stamp) -> None:
        inside = self.expand(path) if self.expand else None
        if inside is not None:
            self._add_expanded(path, [inside] if isinstance(inside, (str, os.PathLike)) else inside)
        elif stamp.is_folder:
            for file in self.files.walk(path):
                if found := self.files.stamp(file):
                    self._add(file, found.size, found.mark)
        else:
            self._add(path, stamp.size, stamp.mark)

    def _add_expanded(self, given: str, inside: Iterable[Any]) -> None:
        pairs, paths = [], {}
        for entry in inside:
            path, *part = entry if isinstance(entry, (tuple, list)) and len(entry) == 2 else (entry,)
            if not isinstance(path, (str, os.PathLike)):
                raise UsageError(f"The job's expand gave {entry!r}. It should give paths, or (path, part) pairs.")
            if path not in paths:
                paths[path] = absolute(os.fspath(path))
            pairs.append((paths[path], part))
        self.files.prefetch(list(paths.values()))
        stamps = {}
        for path in paths.values():
            stamp = self.files.stamp(path)
            if stamp is None:
                raise UsageError(f"The job's expand found {public(path)} in {public(given)}, but it does not exist.")
            if not (self.files.in_cache(path) or is_litter(path.rpartition("/")[2])):
                stamps[path] = self.files.folder_stamp(path) if stamp.is_folder else stamp
                if path != given and not path.startswith(join(given, "")):
                    self.anchors.add(parent(path))
        for path, part in pairs:
            if stamp := stamps.get(path):
                self._add((path, *part) if part else path, -(-stamp.size // (_PARTS if part else 1)), stamp.mark)

    def _add(self, value: Any, size: int, mark: int) -> None:
        self.values.append(value)
        self.sizes.append(size)
        self.marks.append(mark)
        self.is_file.append(1)

    def _nothing(self) -> UsageError:
        cause = "there are no files"
        if self.expand:
            cause = f"there are no files that {type(self.job).__name__} reads (see `featcache build JOB --help`)"
        return UsageError(
            f"No inputs matched in {show_some(self.sources) or 'the paths given'}: {cause}. Hidden files, and files "
            f"in the cache {public(self.files.out)}, are not inputs."
        )

    def _marks(self) -> NDArray[np.int64]:
        marks = np.array(self.marks, np.int64) * _SPREAD
        companions = getattr(self.job, "companions", None)
        if companions and getattr(companions, "__func__", None) is not getattr(Job, "companions", ()):
            paths = {row: _path(value) for row, value in enumerate(self.values) if self.is_file[row]}
            others = {path: [absolute(os.fspath(p)) for p in companions(path) or ()] for path in set(paths.values())}
            self.files.prefetch([other for some in others.values() for other in some])
            joint = {path: self.files.joint_mark(some) & 0xFFFFFFFF if some else 0 for path, some in others.items()}
            marks[list(paths)] ^= np.array([joint[path] for path in paths.values()], np.int64)
        return marks

    def finish(self) -> Inputs:
        if not self.values:
            raise self._nothing()
        roots = [self.root] if self.root else _common_parents(self.anchors)
        prefixes = [join(public(root), "") for root in roots]
        names = [
            _file_name(value, prefixes) if is_file else item_name(value)
            for value, is_file in zip(self.values, self.is_file)
        ]
        names = [name if name.isascii() else _printable(name) for name in names]
        remote = np.zeros(len(names), bool)
        if any(map(is_remote, self.anchors)):
            remote[:] = [f and is_remote(_path(v)) for v, f in zip(self.values, self.is_file)]
        values, sizes, marks = self.values, np.array(self.sizes, np.int64), self._marks()
        if len(set(names)) < len(names):
            rows = _first_rows(names, values)
            names, values = [names[row] for row in rows], [values[row] for row in rows]
            sizes, marks, remote = sizes[rows], marks[rows], remote[rows]
        return Inputs(names, values, sizes, marks, remote)


def _path(value: Any) -> str:
    return str(value[0] if isinstance(value, tuple) else value)


def _common_parents(folders: Iterable[str]) -> list[str]:
    """One for each protocol or drive."""
    groups: dict[str, list[list[str]]] = {}
    for folder in folders:
        parts = public(folder).rstrip("/").split("/")
        groups.setdefault(parts[0], []).append(parts)
    return ["/".join(os.path.commonprefix(group)) + "/" for group in groups.values()]  # noqa: RUF071


def _file_name(value: Any, prefixes: list[str]) -> str:
    if isinstance(value, tuple):
        return f"{_file_name(value[0], prefixes)}#{item_name(value[1])}"
    path: str = value if value[0] == "/" else public(value)
    for prefix in prefixes:
        if path.startswith(prefix):
            return path[len(prefix) :].lstrip("/") or path.rstrip("/").rpartition("/")[2]
        if path + "/" == prefix:
            return path.rpartition("/")[2]
    if not is_remote(path):  # the root and the file may be reached through different links
        real, folder = join(os.path.realpath(prefixes[0]), ""), path
        while folder != parent(folder):
            if join(os.path.realpath(folder), "") == real:
                return path[len(folder) :].lstrip("/") or path.rpartition("/")[2]
            folder = parent(folder)
    raise UsageError(f"{show_text(path)} is not below --root {prefixes[0]}. Give a root that holds all the inputs.")


def _printable(name: str) -> str:
    """Plans and manifests hold UTF-8, so the bytes of a name that is not appear as `\\xe9`."""
    try:
        return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeError:
        return name.encode("utf-8", "backslashreplace").decode()


def _first_rows(names: list[str], values: list[Any]) -> list[int]:
    """Repeats are dropped, but two different inputs of one name are refused."""
    first: dict[str, int] = {}
    for row, name in enumerate(names):
        one, other = values[first.setdefault(name, row)], values[row]
        if one is not other and (isinstance(one, str) or isinstance(other, str)) and one != other:
            shown = [repr(public(value) if isinstance(value, str) else value) for value in (one, other)]
            raise UsageError(
                f"Two different inputs would both be named {show_text(name)}: {shown[0]} and {shown[1]}. "
                "Drop one, or give them all in the same form."
            )
    return list(first.values())
