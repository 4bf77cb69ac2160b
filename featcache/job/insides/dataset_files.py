"""A guess at the files that a map-style dataset reads, from its attributes and the folders that its code names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from featcache.job.insides.datasets import SPREAD, insides_of, leaves_of, length_of, with_all_texts

LOGS = ("", ".log", ".txt", ".out", ".err", ".jsonl", ".csv", ".tsv")  # the suffixes of files that may be logs
_WALKED = 20_000  # entries of a folder, after which no more are listed
# What lies beside a sample's file under the same stem: in its folder, or in a folder of one of these names.
_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".wav", ".flac", ".npy", ".npz", ".pt", ".txt", ".json", ".xml")
_NEIGHBOURS = ("labels", "masks", "annotations", "Annotations")
_TABLES = (
    ".csv",
    ".tsv",
    ".txt",
    ".json",
    ".jsonl",
    ".parquet",
    ".xlsx",
    ".yaml",
    ".npy",
    ".npz",
    ".pkl",
    ".mat",
    ".h5",
)
_MOST_TABLES = 16  # of one kind, in one folder


class DatasetFiles(NamedTuple):
    groups: Sequence[list[str]] = ()  # such as its images and its masks: each spread evenly, up to a thousand in all
    of_rows: frozenset[str] = frozenset()  # those that belong to one row


def files_of(dataset: object, out: str, paths: Sequence[str]) -> DatasetFiles:
    """`paths` are those that its code names. `out` is the cache."""
    columns, texts, *_ = insides_of(dataset)
    folders = folders_among([*texts, *paths])
    groups: dict[str, list[str]] = {}
    for column in columns:
        rows = [[text for text in _texts_of(entry) if _may_be_path(text)] for entry in with_all_texts(column)]
        tried: list[str] = []
        for place in range(len(rows[0]) if rows else 0):
            names = [own[place] for own in rows if place < len(own)]
            if names != tried:  # as where each text is one word
                groups |= {group[0]: group for group in _named_by(names, folders)}
            tried = names
    of_rows = frozenset(file for own in groups.values() for file in own)
    covered = {os.path.commonpath(list(map(os.path.dirname, map(os.path.abspath, own)))) for own in groups.values()}
    for folder in folders:
        # What holds the project or the cache holds logs and checkpoints too.
        if not any(_lies_in(path, folder) for path in (os.getcwd(), out)):
            below = _below(folder, covered)
            has_one_each = len(below) >= min(length_of(dataset), _WALKED // 2)
            if own := [file for file in below if has_one_each or os.path.splitext(file)[1] not in LOGS]:
                groups.setdefault(own[0], own)
    each = max(1, SPREAD // max(1, len(groups)))
    chosen = [
        [own[at] for at in np.linspace(0, len(own) - 1, min(len(own), each)).round().astype(int)]
        for own in groups.values()
    ]
    roots = [top for top in folders if any(_lies_in(own, top) for own in covered) and not _lies_in(os.getcwd(), top)]
    known = {file for own in chosen for file in own}
    tables = [[file] for root in roots for file in _tables_in(root) if file not in known]
    return DatasetFiles(chosen + tables, of_rows)


def _texts_of(entry: object) -> list[str]:
    """Each text's first word, as in a list file's line `a.png 3`, and then all of it."""
    lines = [leaf.rstrip("\r\n") for leaf in leaves_of(entry) if isinstance(leaf, str)]
    return [text for line in lines for text in (re.split(r"[\s,|]", line, maxsplit=1)[0], line)]


def _tables_in(root: str) -> list[str]:
    """Such as labels.csv, directly in a folder that holds the samples' files. Many of one kind are samples."""
    found: dict[str, list[str]] = {suffix: [] for suffix in _TABLES}
    with suppress(OSError), os.scandir(root) as entries:
        for entry in islice(entries, _WALKED):
            if (suffix := os.path.splitext(entry.name)[1]) in found and not entry.name.startswith("."):
                found[suffix].append(entry.path)
    return sorted(
        file for files in found.values() if len(files) <= _MOST_TABLES for file in files if os.path.isfile(file)
    )


def folders_among(texts: Sequence[str]) -> list[str]:
    paths = [os.path.normpath(os.path.expanduser(text)) for text in texts if _may_be_path(text)]
    return list(filter(os.path.isdir, dict.fromkeys(paths)))


def files_named(names: list[str], folders: list[str]) -> list[str]:
    """The files that a list of names most plainly stands for, if any."""
    return next(_named_by(names, folders), []) if all(map(_may_be_path, names)) else []


def _may_be_path(leaf: object) -> bool:
    return isinstance(leaf, str) and 0 < len(leaf) < 4096 and "\0" not in leaf and "\n" not in leaf


def _lies_in(path: str, folder: str) -> bool:
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(os.path.realpath(folder), ""))


def _named_by(names: list[str], folders: list[str]) -> Iterator[list[str]]:
    """Each way of making paths of the names that finds the first one's file."""
    for folder in [""] if os.path.isabs(names[0]) else ["", *folders]:
        first = os.path.join(folder, names[0])
        swaps = [("", ""), *((f"{name}/", f"{other}/") for name in ("images", "JPEGImages") for other in _NEIGHBOURS)]
        for old, new in (swap for swap in swaps if swap[0] in first):
            for suffix in (None, *_SUFFIXES):
                if os.path.isfile(_varied(first, old, new, suffix)):
                    yield [_varied(os.path.join(folder, name), old, new, suffix) for name in names]


def _varied(path: str, old: str, new: str, suffix: str | None) -> str:
    path = new.join(path.rsplit(old, 1)) if old else path
    return path if suffix is None else os.path.splitext(path)[0] + suffix


def _below(top: str, covered: set[str]) -> list[str]:
    files: list[str] = []
    folders = [top]
    listed = 0
    while folders and listed < _WALKED:
        folder = folders.pop()
        if os.path.abspath(folder) in covered:
            continue
        with suppress(OSError), os.scandir(folder) as found:
            entries = sorted(islice(found, _WALKED - listed), key=lambda entry: entry.name)
            listed += len(entries)
            shown = [entry for entry in entries if not entry.name.startswith((".", "__pycache__"))]
            files += [entry.path for entry in shown if entry.is_file() and not entry.name.endswith(".py")]
            folders += [entry.path for entry in reversed(shown) if entry.is_dir()]
    return files
