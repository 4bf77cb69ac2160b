"""Finding and stamping input files, on a disk or at a URL. Paths here are absolute, with forward slashes."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from featcache.errors import StorageError
from featcache.format.many_files import in_threads
from featcache.inputs import left_out
from featcache.storage import FileInfo, is_remote, open_store
from featcache.storage.secrets import public_url
from featcache.units import show_text

_MAGIC = re.compile(r"[*?]|\[.+\]")
_LITTER = frozenset({".DS_Store", "Thumbs.db", "desktop.ini", "__MACOSX"})
_WORTH_A_LISTING = 32  # files wanted from one remote folder
_TIMED = 16  # files of each batch that tell how slow the file system is
_SLOW_STAT = 100e-6  # seconds; a local disk answers from memory in a few microseconds
_UNPACKED = 4  # about what text grows by
_BRACES = re.compile(r"\{([^{}]*,[^{}]*|\d{1,6}\.\.\d{1,6})\}")

T = TypeVar("T")


class Stamp(NamedTuple):
    size: int
    change_token: int  # a signed 64-bit number that changes with the content
    is_folder: bool


def batches(values: Iterable[T]) -> Iterator[list[T]]:
    """Lists of a few thousand, so that what is worked out for each input is not held for a million at once."""
    rest = iter(values)
    return iter(lambda: list(islice(rest, 4096)), [])


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def is_pattern(path: str) -> bool:
    return bool(_MAGIC.search(path)) and not is_web(path)


def alternatives(text: str) -> list[str]:
    """The words that a shell makes of `*.{jpg,png}` or `log{08..12}`."""
    if not (braces := _BRACES.search(text)):
        return [text]
    choices = braces[1].split(",")
    if len(choices) == 1:
        low, high = sorted(braces[1].split(".."), key=int)
        choices = [str(n).zfill(len(low) if low[0] == "0" else 0) for n in range(int(low), int(high) + 1)]
    tails = alternatives(text[braces.end() :])
    return [text[: braces.start()] + choice + tail for choice in choices for tail in tails]


def is_litter(name: str) -> bool:
    """Whether a file manager left this beside the data."""
    return name in _LITTER or name.startswith("._")


def public(path: str) -> str:
    """A URL without its password or signature, for names and messages."""
    return public_url(path) if is_remote(path) else path


def join(folder: str, name: str) -> str:
    return folder + name if folder.endswith("/") else f"{folder}/{name}"


def parent(path: str) -> str:
    head = (public(path) if is_web(path) else path).rpartition("/")[0]
    return head + "/" if not head or head.endswith((":", "/")) else head


def absolute(path: str, base: str | None = None) -> str:
    """`path` from the folder `base`, by default the current one. Links stay, so names are as users see them."""
    if ":" in path:
        if is_remote(path):
            return path if is_web(path) else path.rstrip("/")
        path = re.sub(r"^(file|local)://", "", path)
    if path.startswith("~"):
        path = os.path.expanduser(path)
    if not os.path.isabs(path):
        if base and is_remote(base):
            return join(base, re.sub(r"^(\./)+", "", path)).rstrip("/")
        path = join(base or os.getcwd(), path)
    if "/../" in path and os.path.realpath(path) != os.path.realpath(os.path.normpath(path)):
        head, _, tail = path.rpartition("/../")  # `link/..` is the parent of the link's target
        path = join(os.path.realpath(head + "/.."), tail)
    return os.path.normpath(path).replace(os.sep, "/")


def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


TIMELESS = _hash(repr(0.0))


def _joint_token(stamps: Iterable[Stamp | None]) -> int:
    """Receipts hold this number, so the text that it is the hash of must stay as it is, to the letter."""
    texts = (
        f"Stamp(size={stamp.size}, mark={stamp.change_token}, is_folder={stamp.is_folder})" if stamp else "None"
        for stamp in stamps
    )
    return _hash(f"[{', '.join(texts)}]")


class FileTree:
    """The file systems as one listing of inputs sees them: without the cache `out`, and asking a server only once."""

    def __init__(self, out: str | None, storage_options: Mapping[str, object] | None, *, fetches: bool = True) -> None:
        self.options = storage_options
        self._fetches = fetches  # whether the job is given copies of remote files
        self.out = absolute(out) if out else ""
        self._cache: tuple[str, ...] = (join(self.out, ""),) if out else ()  # how the paths in it start
        if out and not is_remote(out):
            self._cache += (join(os.path.realpath(self.out), ""),)
        self._stamps: dict[str, Stamp | None] = {}
        self._listings: dict[str, list[str]] = {}
        self._real: dict[str, str] = {}

    def in_cache(self, path: str) -> bool:
        if (path + "/").startswith(self._cache):
            return True
        if is_remote(path):
            return False
        folder, _, name = path.rpartition("/")
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder + "/")
        return (join(self._real[folder], name) + "/").startswith(self._cache)

    def stamp(self, path: str) -> Stamp | None:
        """None where nothing exists. A dangling link is an empty file, so that it fails in the build, by name."""
        if not path.startswith("/") and is_remote(path):
            if path not in self._stamps:
                try:
                    self._stamps[path] = self._remote_stamp(path, open_store(path, self.options).stat(""))
                except FileNotFoundError:
                    self._stamps[path] = None
            return self._stamps[path]
        try:
            info = os.stat(path)
        except PermissionError as error:
            raise _unreadable(path, error) from None
        except (OSError, ValueError):
            return Stamp(0, 0, False) if os.path.islink(path) else None
        return Stamp(info.st_size, info.st_mtime_ns, stat.S_ISDIR(info.st_mode))

    def _remote_stamp(self, url: str, info: FileInfo) -> Stamp:
        """A file that is unpacked on its way to the job weighs more than it is listed at.

        So its stamp also differs from release 1's, and what that made of the file, cut short, is computed again even
        under --keep. Only on a web server, and for a job that reads in place, did release 1 read such a file whole.
        """
        if info.is_folder:
            return Stamp(0, 0, True)
        grows = info.is_encoded and (self._fetches or not is_web(url))
        return Stamp(info.size * _UNPACKED if grows else info.size, _hash(info.change_token), False)

    def stamps(self, paths: Iterable[str]) -> Iterator[Stamp | None]:
        """Each path's stamp. On a network mount, where each is a round trip, they are asked for side by side."""
        for batch in batches(paths):
            waits = []
            for path in batch[:_TIMED]:
                started = time.perf_counter()
                stamp = self.stamp(path)
                waits.append(time.perf_counter() - started)
                yield stamp
            if len(batch) > _TIMED and sorted(waits)[_TIMED // 2] > _SLOW_STAT:
                yield from in_threads(16, self.stamp, batch[_TIMED:])
            else:
                yield from map(self.stamp, batch[_TIMED:])

    def folder_stamp(self, folder: str) -> Stamp:
        """A folder that is one input, by its direct children: a deep walk of a chunked store would take hours."""
        total = 0
        inside = []
        for name in self.children(folder):
            path = join(folder, name.rstrip("/"))
            if not self.in_cache(path) and (stamp := self.stamp(path)):
                size = 0 if stamp.is_folder else stamp.size
                total += size
                inside.append((name, size, stamp.change_token))
        return Stamp(total, _hash(ascii(inside)), True)

    def joint_tokens(self, groups: Sequence[Sequence[str]]) -> Iterator[int]:
        """One change token for each group of files or folders, of which some may be missing; 0 for an empty group."""
        paths = [path for group in groups for path in group]
        self.prefetch(paths)
        stamps = (
            self.folder_stamp(path) if stamp and stamp.is_folder else stamp
            for path, stamp in zip(paths, self.stamps(paths))
        )
        return (_joint_token(islice(stamps, len(group))) if group else 0 for group in groups)

    def prefetch(self, paths: Sequence[str]) -> None:
        """Learn many remote stamps at once: by a listing where they share a folder, and else side by side."""
        folders = defaultdict(list)
        for path in paths:
            if not path.startswith("/") and is_remote(path) and path not in self._stamps and not is_pattern(path):
                folders[parent(path)].append(path)
        if folders:
            crowded = [f for f, some in folders.items() if len(some) >= _WORTH_A_LISTING and not is_web(f)]
            in_threads(16, self._list_if_allowed, crowded)
            in_threads(16, self.stamp, [p for some in folders.values() for p in some if p not in self._stamps])

    def _list_if_allowed(self, folder: str) -> None:
        try:
            self.children(folder)
        except StorageError:  # a bucket may let its objects be read and not listed
            return

    def children(self, folder: str) -> list[str]:
        """Sorted names. A folder's ends in a slash, which makes a walk's order that of its sorted paths."""
        if is_remote(folder):
            if folder not in self._listings:
                self._list_remote(folder, recursive=False)
            return self._listings[folder]
        names = []
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_symlink():
                        names.append(entry.name + "/" if os.path.isdir(entry.path) else entry.name)
                    elif entry.is_file():
                        names.append(entry.name)
                    elif entry.is_dir():
                        names.append(entry.name + "/")
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise _unreadable(folder, error) from None
        return sorted(name for name in names if not is_litter(name.rstrip("/")))

    def _list_remote(self, folder: str, *, recursive: bool) -> None:
        found: dict[str, set[str]] = defaultdict(set, {folder: set()})
        for entry in open_store(folder, self.options).entries(recursive=recursive):
            *folders, name = entry.name.split("/")
            if name and all(folders):  # consoles make empty objects that end in a slash, to stand for folders
                here = folder
                for inner in folders:
                    found[here].add(inner + "/")
                    here = join(here, inner)
                    self._stamps[here] = Stamp(0, 0, True)
                found[here].add(name + "/" if entry.is_folder else name)
                self._stamps[join(here, name)] = self._remote_stamp(folder, entry)
            elif name and entry.size:
                left_out.note("object", public(f"{join(folder, '')}{entry.name}"), "with // in its name")
        for here, names in found.items():
            self._listings[here] = sorted(name for name in names if not is_litter(name.rstrip("/")))

    def walk(self, folder: str, *, hidden_files: bool = False, links_once: bool = False) -> list[str]:
        """The files below a folder, sorted. Hidden folders are left out.

        With `links_once`, of several links to one folder only the first is followed, and none to a folder above it.
        """
        if is_remote(folder) and folder not in self._listings:
            self._list_remote(folder, recursive=True)
        followed: set[str] = set()
        found: list[str] = []

        def visit(here: str, above: tuple[str, ...]) -> None:
            real = _resolved(here)
            if self._is_off_limits(real, above):
                return
            if links_once and above and os.path.islink(here):
                if real in followed or join(above[-1], "").startswith(join(real, "")):
                    left_out.note("link", here, "to a folder that is read already, or that lies above")
                    return
                followed.add(real)
            prefix = join(here, "")
            names = []
            for name in self.children(here):
                if name[0] != "." or (hidden_files and name[-1] != "/"):
                    names.append(name)
                else:
                    left_out.note("hidden folder" if name[-1] == "/" else "hidden file", public(prefix + name))
            found.extend(prefix + name for name in names if name[-1] != "/")
            for inner in sorted(name[:-1] for name in names if name[-1] == "/"):
                visit(prefix + inner, (*above, real))

        visit(folder, ())
        return sorted(found)

    def glob(self, pattern: str) -> tuple[str, list[str]]:
        """A pattern's fixed folder, and its sorted matches. Folders among them end in a slash."""
        parts = pattern.split("/")
        fixed = 1
        # A folder that is really called `take [2]` is no pattern.
        while fixed < len(parts) - 1 and (not is_pattern(parts[fixed]) or self._is_literal(parts[: fixed + 1])):
            fixed += 1
        folder = parent("/".join(parts[: fixed + 1]))
        rest = parts[fixed:] + (["*"] if parts[-1] == "**" else [])
        return folder, self._match(folder, rest)

    def _is_literal(self, parts: list[str]) -> bool:
        return parts[-1].strip("*") != "" and self.stamp("/".join(parts)) is not None

    def _match(self, top: str, parts: list[str]) -> list[str]:
        if is_remote(top) and "**" in parts[:1] + parts[1:-1] and top not in self._listings:
            self._list_remote(top, recursive=True)
        found = self._descend(top, parts, ())
        return sorted(set(found) if parts.count("**") > 1 else found)

    def _is_off_limits(self, real: str, above: tuple[str, ...]) -> bool:
        """Whether a folder is the cache, or one that a link has led back up to."""
        return real in above or join(real, "").startswith(self._cache)

    def _descend(self, folder: str, parts: list[str], above: tuple[str, ...]) -> Iterator[str]:
        """What matches a pattern's `parts` below `folder`. `above` has the real paths of the folders on the way."""
        real = _resolved(folder)
        if self._is_off_limits(real, above):
            return
        names = self.children(folder)
        prefix = join(folder, "")
        above = (*above, real)
        while parts[0] == "**":
            for name in names:
                if name[-1] == "/" and name[0] != ".":
                    yield from self._descend(prefix + name[:-1], parts, above)
            parts = parts[1:]
        part, *rest = parts
        matches = re.compile(fnmatch.translate(part)).match
        for name in names:
            bare = name.rstrip("/")
            is_folder = bare != name
            is_hidden = name[0] == "." and part[:1] != "."
            if is_hidden or not (part in ("*", bare) or matches(bare)):
                continue
            if rest and is_folder:
                yield from self._descend(prefix + bare, rest, above)
            elif not rest and not (is_folder and self._leads_back(prefix + bare, above)):
                yield prefix + name

    def _leads_back(self, folder: str, above: tuple[str, ...]) -> bool:
        return not is_remote(folder) and os.path.islink(folder) and os.path.realpath(folder) in above


def _resolved(folder: str) -> str:
    return folder if is_remote(folder) else os.path.realpath(folder)


def _unreadable(path: str, error: OSError) -> StorageError:
    return StorageError(
        f"Cannot read {show_text(path)}: {error.strerror}. Fix that, or leave it out of --inputs with a narrower glob."
    )
