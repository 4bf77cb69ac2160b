"""Finding and reading a dataset's files, on disk or at a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable

import featcache as fc
from featcache.inputs import left_out
from featcache.inputs.download import options_in_force, usual_spelling
from featcache.inputs.filesystem import FileTree, public
from featcache.inputs.reading import is_url, read_bytes


def files_below(path: str) -> list[str]:
    """The file `path`, or all the files below the folder `path`, sorted. Hidden ones count: Zarr has `.zarray`."""
    tree = _tree(path)
    return [path] if _is_file(tree, path) else _walk(tree, path)


def find(path: str, *choices: tuple[str, ...]) -> list[str]:
    """The file `path`, or the files below the folder `path` that end in one of some suffixes.

    Each of `choices` is a tuple of suffixes, and the first that matches any file is used.
    """
    tree = _tree(path)
    if _is_file(tree, path):
        return [path]
    files = []
    for file in _walk(tree, path):
        if os.path.basename(file).startswith("."):
            left_out.note("hidden file", public(file))
        else:
            files.append(file)
    suffixes = next((some for some in choices if any(file.lower().endswith(some) for file in files)), ())
    return only(files, lambda file: file.lower().endswith(suffixes))


def only(files: Iterable[str], is_read: Callable[[str], bool]) -> list[str]:
    """The files that a recipe reads. The build counts the others by their kind."""
    kept = []
    for file in files:
        if is_read(file):
            kept.append(file)
        else:
            kind = re.search(r"\.[a-z]\w{0,9}(\.gz)?$", os.path.basename(file).lower())
            left_out.note(f"{kind[0]} file" if kind else "other file", public(file), "that the recipe does not read")
    return kept


def folder_name(path: str) -> str:
    """The name of the folder that holds a file. At a server's root it is the host, without any login."""
    return os.path.basename(os.path.dirname(public(path)))


def folder_tag_companions(path: str) -> list[str]:
    """Release 1 could store a URL's login or query in the tag that names a file's folder.

    Such an input gets itself as a companion. That changes its stamp, so it is built again with a clean tag.
    """
    held_secret = is_url(path) and folder_name(path) != os.path.basename(os.path.dirname(path))
    return [path] if held_secret else []


def _tree(path: str) -> FileTree:
    return FileTree(None, options_in_force(path) if is_url(path) else None)


def _is_file(tree: FileTree, path: str) -> bool:
    if not is_url(path):
        return not os.path.isdir(path)
    stamp = tree.stamp(path)
    return stamp is not None and not stamp.is_folder


def _walk(tree: FileTree, folder: str) -> list[str]:
    # The inputs' names, and so caches' keys, follow from how these paths are spelled.
    # Datasets are often put together from links to folders, and a second link to one would repeat its samples.
    return tree.walk(usual_spelling(folder), hidden_files=True, links_once=True)


def read_if_there(path: str) -> bytes | None:
    try:
        return read_bytes(path)
    except FileNotFoundError:
        return None


def read(path: str, what: str) -> bytes:
    """A file's bytes. `what` names the file in the error if it is missing, such as `a scan`."""
    data = read_if_there(path)
    if data is None:
        raise fc.Error(f"{public(path)} is missing. It should hold {what}. Copy or unpack the dataset again.")
    return data
