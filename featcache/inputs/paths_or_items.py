"""Lists of inputs: whether their strings are paths, or items that reach the job as they are."""

from __future__ import annotations

import logging
import os
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence

from featcache.errors import StorageError, UsageError
from featcache.inputs.filesystem import FileTree, absolute, is_pattern, is_web, public
from featcache.inputs.names import Item
from featcache.storage import is_remote
from featcache.units import show_some, show_text

log = logging.getLogger(__name__)
_PROBES = 200  # entries that decide for a whole list
_ANCHORED = re.compile(r"(/|~/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|file://)\S")
_DATA_FILE = re.compile(
    r"[^\s.]\.(arrow|avi|bag|bin|bmp|bz2|csv|dat|db|dcm|feather|flac|gif|gz|h5|hdf5|jpe?g|jsonl?|la[sz]|m4a|mat|mcap|mkv"
    r"|mov|mp[34]|nc|nii|np[yz]|ogg|opus|parquet|pcd|pdf|pickle|pkl|ply|png|pth?|raw|safetensors|sph|sqlite3?|tar"
    r"|tfrecords?|tgz|tiff?|tsv|txt|wav|web[mp]|xml|xz|ya?ml|zarr|zip|zst)$",
    re.IGNORECASE,
)


def names_a_file(text: str) -> bool:
    """Whether the text ends like the name of a data file."""
    return bool(_DATA_FILE.search(public(text)))


def spellings(text: str) -> Iterator[str]:
    """Other forms of a missing path, as another system or an editor may have written it."""
    if is_remote(text):
        return
    forms = [text.replace("\\", "/"), re.split(r"\s+#", text)[0]]
    if not text.isascii():
        forms += [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
        raw = text.encode("utf-8", "surrogateescape")
        forms += [raw.decode("cp1252", "replace"), raw.decode(sys.getfilesystemencoding(), "surrogateescape")]
    yield from (form for form in dict.fromkeys(forms) if form and form != text)


def as_paths(entries: list[Item], source: str, job: str) -> list[Item]:
    """For a job that reads only files, a table of one column is a list of them."""
    if not any(isinstance(entry, dict) for entry in entries):
        return [str(entry) if isinstance(entry, int) else entry for entry in entries]
    rows = [entry for entry in entries if isinstance(entry, dict)]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    if len(columns) == 1 and len(rows) == len(entries) and all(isinstance(row.get(columns[0]), str) for row in rows):
        return [row[columns[0]] for row in rows]
    raise UsageError(
        f"{source} holds rows with the columns {show_some(columns)}, but {job} reads files. Keep only the column of "
        "paths."
    )


def text_of(path: Item) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"The inputs mix paths with {show_text(repr(path)[:80])}. Give only paths, or only items.")
    return os.fspath(path)


def find_base(
    entries: Sequence[Item], bases: Sequence[str], files: FileTree, *, source: str, rooted: bool, certain: bool
) -> str | None:
    """The folder that a list's relative paths start from, or None if it holds items.

    Strings are paths if that is `certain`, at least half exist, or most look like paths. With `rooted`,
    `bases[0]` is --root.
    """
    kinds = set(map(type, entries))
    has_paths = any(issubclass(kind, os.PathLike) for kind in kinds)
    if not all(issubclass(kind, (str, os.PathLike)) for kind in kinds):
        if has_paths:
            raise UsageError(f"{source} mixes paths with values of other kinds. Give only paths, or only items.")
        return None
    count = min(len(entries), _PROBES)
    probes = [text_of(entries[i * len(entries) // count]) for i in range(count)]
    certain = certain or has_paths or rooted or set(probes) <= {".", "..", "./"}
    if not certain:  # text such as `*`, `/` or `...` matches something everywhere
        probes = [text for text in probes if re.search(r"\w", text) and len(text) < 4096 and _may_be_path(text)]
    found = {base: _existing(probes, base, files) for base in dict.fromkeys(bases)}
    base = max(found, key=lambda base: len(found[base]))
    here = found[base]
    shaped = sum(text in here or _looks_like_path(text, bases) for text in probes)
    if not (certain or 2 * len(here) >= count or 2 * shaped > count):
        if here:
            log.warning(
                f"{source}: most entries name no file, so the job gets all of them as plain text, even those that do "
                f"({show_some(list(here))}). If they are all paths, say where they are with --root."
            )
        return None
    for other, there in found.items():
        if len(there) == len(here) and not (rooted and base == bases[0]):
            for text in there.keys() & here.keys():
                if os.path.realpath(there[text]) != os.path.realpath(here[text]):
                    raise UsageError(
                        f"{source} names {show_text(text)}, which is both in {public(base)} and in {public(other)}. "
                        "Say which is meant with --root."
                    )
    return base


def names_a_folder(text: str) -> bool:
    """A folder on disk, or a URL in an object store that has no extension. No server is asked."""
    if is_remote(text):
        return _may_be_path(text) and not os.path.splitext(public(text))[1]
    has_a_name = bool(re.search(r"\w", text))  # text such as `.` or `/` is a folder everywhere
    return has_a_name and "\0" not in text and os.path.isdir(os.path.expanduser(text))


def _may_be_path(text: str) -> bool:
    """False for `std::vector`, `scene://12` and the address of a web page."""
    if not is_remote(text):
        return True
    if is_web(text):
        return names_a_file(text)
    import fsspec

    return "://" in text and re.split("://|::", text)[0] in {*fsspec.available_protocols(), *fsspec.registry}


def _existing(probes: list[str], base: str, files: FileTree) -> dict[str, str]:
    """The local or relative entries that exist from `base`, with their paths."""
    probes = [text for text in probes if text and "\0" not in text and not is_remote(text)]
    files.prefetch([absolute(text, base) for text in probes])
    found = {}
    for text in probes:
        for path in (absolute(form, base) for form in (text, *spellings(text))):
            try:
                wide = "**" in text and not _looks_like_path(text, [base])  # Markdown's bold must start no deep walk
                if files.stamp(path) or (is_pattern(text) and not wide and files.glob(path)[1]):
                    if not files.in_cache(path):
                        found[text] = path
                    break
            except StorageError:  # if the list turns out to hold paths, this is raised again
                break
    return found


def _looks_like_path(text: str, bases: Sequence[str]) -> bool:
    if is_remote(text) or _ANCHORED.match(text) or names_a_file(text):
        return True
    folder = text.partition("/")[0]
    return "/" in text and "\0" not in text and any(os.path.isdir(absolute(folder, base)) for base in bases)
