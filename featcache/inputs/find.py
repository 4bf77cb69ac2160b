"""From inputs as people give them to the ordered, named and stamped inputs of a plan."""

from __future__ import annotations

import inspect
import logging
import math
import os
import re
import warnings
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import tee
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

import numpy as np

from featcache.errors import UsageError
from featcache.format import document
from featcache.format.receipt import COMPANION_BITS
from featcache.inputs import left_out
from featcache.inputs.filesystem import (
    TIMELESS,
    FileTree,
    Stamp,
    absolute,
    alternatives,
    batches,
    is_litter,
    is_pattern,
    join,
    parent,
    public,
)
from featcache.inputs.names import Item, common_parents, item_name, names_of, without_repeats
from featcache.inputs.paths_or_items import as_paths, find_base, spellings, text_of
from featcache.job.api import Job, overrides
from featcache.storage import is_remote
from featcache.units import show_some, show_text

if TYPE_CHECKING:
    from numpy.typing import NDArray

log = logging.getLogger(__name__)

# A part weighs this fraction of its file. The size is in the stamp, so dividing by the true number of parts would
# make finished parts look changed whenever one is added.
_PARTS = 16
# A file's change token is multiplied by this. It is odd, so nothing is lost, and a nanosecond reaches the high bits.
_SPREAD = np.int64(0x5851F42D4C957F2D)
_COMPANION_MASK = (1 << COMPANION_BITS) - 1
# An item has no content to change. Its token tells 7 from "7", which have one name.
_TEXT_TOKEN = 1
_OTHER_TOKEN = 0
_CACHE_AS_INPUTS = (
    "With inputs=dataset, each sample is an input that is named by its values: equal samples are left out, and keys "
    "and tags are lost. Write inputs=fc.rows(dataset), which keeps them all."
)


class NamedFiles(NamedTuple):
    """Columns that tell of the files which each input names: see `named_files.py`."""

    own_tokens: NDArray[np.int64]  # the change tokens without them
    traits: NDArray[np.int64]  # the low half of a token with them; 0 where it names none
    newest: NDArray[np.int64]  # the latest time at which a local one was modified, in nanoseconds


@dataclass(frozen=True)
class Inputs:
    """Columns with a row per input, in plan order."""

    names: list[str]  # unique, with forward slashes
    values: list[Any]  # what the job receives: an absolute path or URL, a (path, part) pair, or the item itself
    sizes: NDArray[np.int64]  # bytes; 0 for an item
    change_tokens: NDArray[np.int64]  # each changes with its input's content, and with its companions'
    remote: NDArray[np.bool_]  # a file or folder at a URL
    numbering: str = ""  # as a plan has it
    parents: str = ""  # as a plan has it
    named: Optional[NamedFiles] = None

    @property
    def timeless_token(self) -> int:
        """That of a file whose store tells neither a time nor a checksum."""
        return (np.array([TIMELESS], np.int64) * _SPREAD).item()

    @cached_property
    def texts(self) -> document.Texts:
        """The names, as plans hold them."""
        return document.pack_texts(self.names)


def find_inputs(
    job: Job,
    given: object,
    root: str | os.PathLike[str] | None,
    storage_options: Mapping[str, object] | None,
    *,
    out: str,
    typed: bool,
) -> Inputs:
    """`given` is the words of `--inputs` if `typed`, and else one such word or an iterable of paths or items."""
    if given is None:
        raise UsageError("No inputs were given. Pass --inputs (inputs= in Python) a folder, a glob or an @list.")
    if root is not None and not isinstance(root, (str, os.PathLike)):
        raise UsageError(f"--root must be a folder's path or URL; got {root!r}.")
    files = FileTree(out, storage_options, fetches=bool(getattr(job, "fetch", True)))
    finder = _Finder(job, None if root is None else absolute(os.fspath(root)), files)
    if isinstance(given, (str, os.PathLike)):
        given, typed = [given], True
    entries = _entries(given)
    with left_out.counting():
        if typed or (len(entries) < 100 and any(map(_is_list_word, entries))):
            finder.add_words(entries)
        else:
            finder.add_list(entries, "The list of inputs", None)
        return finder.finish()


def _is_list_word(entry: Item) -> bool:
    return isinstance(entry, str) and entry.startswith("@") and os.path.isfile(os.path.expanduser(entry[1:]))


def _as_a_glob_sorts(words: Sequence[Item]) -> Sequence[Item]:
    """Undo the locale's part in the order of a glob that the shell expanded, so that quoting it changes nothing."""
    paths = [word for word in words if isinstance(word, str) and os.path.lexists(word)]
    if len(paths) > 1 and len(paths) == len(words):
        plain = [path.casefold() for path in paths]
        # A locale takes punctuation for a space, or passes over it.
        orders = [paths, *([re.sub(r"[\W_]", gap, path) for path in plain] for gap in (" ", ""))]
        if any(order == sorted(order) for order in orders):
            return sorted(paths, key=lambda path: join(path, "") if os.path.isdir(path) else path)
    return words


def _reads_only_files(job: Job) -> bool:
    """Whether the job says so: it expands paths, and its `samples` is annotated to take a path or a (path, part)."""
    if not overrides(job, "expand"):
        return False
    kind = next((parameter.annotation for parameter in inspect.signature(job.samples).parameters.values()), None)
    return kind in (str, "str") or str(kind).startswith("tuple[str,")


def _entries(given: Any) -> list[Item]:
    if type(given).__module__ == "featcache.dataset.dataset":
        warnings.warn(_CACHE_AS_INPUTS, stacklevel=1)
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
        hint = "fc.rows(dataset)" if hasattr(given, "__len__") and not isinstance(given, (Mapping, bytes)) else hint
        raise UsageError(f"inputs is of type {type(given).__name__}. Give a folder, a glob, an @list, or {hint}.")
    return list(given)


class _Finder:
    """Collects inputs source by source. Files are named last, when their common parent is known."""

    def __init__(self, job: Job, root: str | None, files: FileTree) -> None:
        self.expand = job.expand if overrides(job, "expand") else None
        self.job = job
        self.root = root
        self.files = files
        self.values: list[Item] = []
        self.sizes = array("q")
        self.change_tokens = array("q")
        self.is_file = bytearray()
        self.anchors: set[str] = set()  # the folders whose common parent is the default root
        self.sources: list[str] = []

    def add_words(self, words: Sequence[Item]) -> None:
        words = _as_a_glob_sorts(words)
        texts = [text_of(word) for word in words]
        self.files.prefetch([text for text in texts if is_remote(text)])
        empty = []
        for word, text in zip(words, texts):
            self.sources.append(public(text))
            is_list = text == "-" or (text.startswith("@") and not os.path.lexists(text))
            if is_list and self._is_jobs_list(text[1:]):
                text = text[1:]
            elif is_list and isinstance(word, str):
                if text == "@":
                    raise UsageError("--inputs has an @ on its own. Write @FILE, with no space between.")
                location = "-" if text in ("-", "@-") else absolute(text[1:])
                source = "Standard input" if location == "-" else public(text[1:])
                from featcache.inputs.lists.list_file import read_list  # most builds have no list

                entries = read_list(location, source, self.files.options)
                self.add_list(entries, source, None if location == "-" else parent(location))
                continue
            before = len(self.values)
            if not self._add_word(text):
                choices = alternatives(text)
                missing = [choice for choice in choices if choice == text or not self._add_word(choice)]
                # `*.{jpg,png}` needs only one kind, but each of `{train,val}` was asked for by name.
                if missing != choices:
                    missing = [choice for choice in missing if not is_pattern(choice)]
                if missing:
                    raise self._unmatched(missing[0])
            if len(self.values) == before:
                empty.append(text)
        if self.values and (folders := [public(text) for text in empty if self._is_hollow(text)]):
            log.warning(f"No inputs are in {show_some(folders)}. If there should be, check that its disk is mounted.")

    def _is_jobs_list(self, text: str) -> bool:
        """Whether it is a dataset's own list, such as of frames' names, which only its recipe can turn into paths."""
        expands = getattr(self.job, "_expands_list", None)
        return bool(expands and text and expands(absolute(text)))

    def _add_word(self, text: str) -> bool:
        forms = filter(None, (text, text.strip(), *spellings(text)))
        bases = [None, self.root] if self.root else [None]  # None is the current folder
        return any(self._add_path(form, base) for form in forms for base in bases)

    def _unmatched(self, text: str) -> UsageError:
        where = "" if is_remote(text) or os.path.isabs(text) else f" in {self.root or os.getcwd()}"
        fix = "Give a file, a folder or a glob that exists, or a list of paths or items as @FILE."
        if len(pieces := re.split(r"[,;\s]+", text.strip())) > 1 and all(map(os.path.lexists, pieces)):
            fix = "Give several paths as separate words (in Python, a list), with no commas or quotes round them."
        elif re.search(r"\$[{\w]", text):
            fix = "Variables are not expanded here: let the shell do it, within double quotes."
        return UsageError(f"No inputs matched {show_text(public(text)) or repr(text)}{where}. {fix}")

    def _is_hollow(self, text: str) -> bool:
        path = absolute(text)
        return (is_remote(path) or is_pattern(text) or os.path.isdir(path)) and not self.files.in_cache(path)

    def add_list(self, entries: list[Item], source: str, folder: str | None) -> None:
        if not entries:
            raise UsageError(f"{source} is empty: there are no inputs to build.")
        bases = [base for base in (self.root, folder, absolute(".")) if base]
        if only_files := _reads_only_files(self.job):
            entries = as_paths(entries, source, type(self.job).__name__)
        base = find_base(entries, bases, self.files, source=source, rooted=self.root is not None, certain=only_files)
        if base is None:
            self.values += entries
            self.sizes.frombytes(bytes(8 * len(entries)))
            self.change_tokens.extend(_TEXT_TOKEN if isinstance(entry, str) else _OTHER_TOKEN for entry in entries)
            self.is_file += bytes(len(entries))
            return
        texts = [text_of(entry) for entry in entries]
        self.files.prefetch([absolute(text, base) for text in texts if is_remote(base) or "://" in text])
        paths, to_stamp = tee(absolute(text, base) for text in texts)
        missing = []
        # A remote pattern is not asked for as a file.
        stamps = self.files.stamps("" if "*" in path else path for path in to_stamp)
        for text, path, stamp in zip(texts, paths, stamps):
            if text and stamp:
                self._add_existing(path, stamp)
            elif not (text and any(self._add_path(form, base) for form in (text, *spellings(text)))):
                missing.append(public(text))
        if missing:
            otherwise = "" if only_files else ' If they are not files, give them as rows, such as {"id": ...}.'
            raise UsageError(
                f"{source} names paths, but no inputs matched {len(missing):,} of its {len(texts):,}: "
                f"{show_some(missing)}. Relative ones were looked for in {public(base)}. Fix the list, or say where "
                f"they are with --root.{otherwise}"
            )

    def _add_path(self, text: str, base: str | None) -> bool:
        """Add a file, a folder or a glob's matches. False if there is no such thing."""
        path = absolute(text, base)
        if _is_littered(path):
            left_out.note("file", public(path), "that a file manager made")
            return True
        wild = is_pattern(text)
        if not (wild and is_remote(path) and "*" in path) and (stamp := self.files.stamp(path)):
            self._add_existing(path, stamp)
            return True
        if not wild:
            return False
        folder, matches = self.files.glob(path)
        if text.endswith("/"):
            matches = [match for match in matches if match.endswith("/")]
        if matches:
            self.anchors.add(folder)
        walked = None  # the last folder that was added, with all below it
        for match, stamp in zip(matches, self.files.stamps(match.rstrip("/") for match in matches)):
            if (walked and match.startswith(walked)) or (match[-1] == "/" and self.files.in_cache(match[:-1])):
                continue
            if stamp:
                self._add_given(match.rstrip("/"), stamp)
                if stamp.is_folder:
                    walked = match
        return bool(matches)

    def _add_existing(self, path: str, stamp: Stamp) -> None:
        if _is_littered(path):
            left_out.note("file", public(path), "that a file manager made")
        elif self.files.in_cache(path):
            left_out.note("path", public(path), "of the cache itself")
        else:
            self.anchors.add(path if stamp.is_folder else parent(path))
            self._add_given(path, stamp)

    def _add_given(self, path: str, stamp: Stamp) -> None:
        inside = self.expand(path) if self.expand else None
        if inside is not None:
            before = len(self.values)
            for batch in batches([inside] if isinstance(inside, (str, os.PathLike)) else inside):
                self._add_expanded(path, batch)
            if len(self.values) == before:
                left_out.note("path", public(path), "in which the job found no input")
        elif stamp.is_folder:
            below = self.files.walk(path)
            for file, found in zip(below, self.files.stamps(below)):
                if found:
                    self._add(file, found.size, found.change_token)
        else:
            self._add(path, stamp.size, stamp.change_token)

    def _add_expanded(self, given: str, inside: Iterable[Item]) -> None:
        pairs = []
        paths = {}
        for entry in inside:
            path, *part = entry if isinstance(entry, (tuple, list)) and len(entry) == 2 else (entry,)
            if not isinstance(path, (str, os.PathLike)):
                raise UsageError(f"The job's expand gave {entry!r}. It should give paths, or (path, part) pairs.")
            if path not in paths:
                paths[path] = absolute(os.fspath(path))
            pairs.append((paths[path], part))
        self.files.prefetch(list(paths.values()))
        stamps = {}
        for path, stamp in zip(paths.values(), self.files.stamps(paths.values())):
            if stamp is None:
                raise UsageError(f"The job's expand found {public(path)} in {public(given)}, but it does not exist.")
            if not (self.files.in_cache(path) or is_litter(path.rpartition("/")[2])):
                stamps[path] = self.files.folder_stamp(path) if stamp.is_folder else stamp
                if path != given and not path.startswith(join(given, "")):
                    self.anchors.add(parent(path))
        for path, part in pairs:
            stamp = stamps.get(path)
            if stamp and part:
                self._add((path, *part), math.ceil(stamp.size / _PARTS), stamp.change_token)
            elif stamp:
                self._add(path, stamp.size, stamp.change_token)

    def _add(self, value: Item, size: int, change_token: int) -> None:
        self.values.append(value)
        self.sizes.append(size)
        self.change_tokens.append(change_token)
        self.is_file.append(1)

    def _nothing(self) -> UsageError:
        cause = "there are no files"
        if self.expand:
            cause = f"there are no files that {type(self.job).__name__} reads (see `featcache build JOB --help`)"
        lists = [source for source in self.sources if re.match(r"[^@].*\.(txt|lst|[ct]sv|jsonl?|ya?ml)$", source)]
        if lists and self.expand:
            return UsageError(f"No inputs matched: {cause}. If {lists[0]} is a list of inputs, write @{lists[0]}.")
        return UsageError(
            f"No inputs matched in {show_some(self.sources) or 'the paths given'}: {cause}. Hidden files, and files "
            f"in the cache {public(self.files.out)}, are not inputs."
        )

    def _stored_tokens(self) -> NDArray[np.int64]:
        """Each input's change token as receipts hold it: a file's own is spread, and its companions' mixed in."""
        tokens = np.array(self.change_tokens, np.int64)
        tokens[np.frombuffer(self.is_file, bool)] *= _SPREAD
        if overrides(self.job, "companions"):
            companions = self.job.companions
            for rows in batches(row for row, is_file in enumerate(self.is_file) if is_file):
                paths = [_path(self.values[row]) for row in rows]
                others = {path: [absolute(os.fspath(p)) for p in companions(path) or ()] for path in set(paths)}
                joint = dict(zip(others, self.files.joint_tokens(list(others.values()))))
                tokens[rows] ^= np.array([joint[path] & _COMPANION_MASK for path in paths], np.int64)
        return tokens

    def finish(self) -> Inputs:
        if not self.values:
            raise self._nothing()
        names = names_of(self.values, self.is_file, [self.root] if self.root else common_parents(self.anchors))
        remote = np.zeros(len(names), bool)
        if any(map(is_remote, self.anchors)):
            remote[:] = [is_file and is_remote(_path(value)) for value, is_file in zip(self.values, self.is_file)]
        sizes = np.array(self.sizes, np.int64)
        tokens = self._stored_tokens()
        rows = without_repeats(names, self.values)
        if rows is None:
            return Inputs(names, self.values, sizes, tokens, remote)
        values = [self.values[row] for row in rows]
        return Inputs([names[row] for row in rows], values, sizes[rows], tokens[rows], remote[rows])


def _is_littered(path: str) -> bool:
    return is_litter(path.rpartition("/")[2]) or "/__MACOSX/" in path


def _path(value: Item) -> str:
    return str(value[0] if isinstance(value, tuple) else value)
