"""The rows of files. A node reads them once, for their stamps, and a worker reads the blocks that it is given."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from featcache.errors import Error, StorageError, UsageError
from featcache.format import document
from featcache.format.layout import new_id
from featcache.inputs import left_out
from featcache.inputs.filesystem import absolute, public
from featcache.inputs.find import Inputs
from featcache.inputs.rows.formats import ARCHIVES, KINDS, kind_of_file, open_rows
from featcache.inputs.rows.formats.reader import RowReader, Unreadable, checksum_of
from featcache.inputs.rows.keys import KeyColumn, Keying
from featcache.inputs.rows.memos import ScanTask
from featcache.inputs.rows.scan import Cutting, Scan, ScannedBlock, scan_rows
from featcache.inputs.rows.source import BlockInput, Finding, RowSource, as_inputs, blocks_of, refuse_repeated
from featcache.job.blocks import KeyedRow, MapStyleDataset, RowBlock
from featcache.storage import is_remote
from featcache.units import show_count, show_size, show_some

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NUMBER = re.compile(r"0|-?[1-9]\d*")
_LARGE = 32 << 20  # bytes


class RowFile(NamedTuple):
    path: str
    keying: Keying
    header: str
    partition: dict[str, object]  # the columns that a partitioned table keeps in its folders' names
    build_id: str  # new for each build, since the caller's process may have the file open from an earlier one


class FileBlock(RowBlock):
    __slots__ = ("_file", "_found", "count")

    def __init__(self, file: RowFile, found: ScannedBlock) -> None:
        self._file = file
        self._found = found
        self.count = found.size

    @property
    def is_in_archive(self) -> bool:
        return kind_of_file(self._file.path) in ARCHIVES

    def rows(self, dataset: MapStyleDataset | None) -> Iterator[KeyedRow]:
        file = self._file
        rows = _OPEN.rows(file, self._found)
        if file.partition:
            rows = ({**file.partition, **row} if type(row) is dict else row for row in rows)
        return file.keying.keyed(rows, self._found.start)


class DamagedBlock(RowBlock):
    """In place of what cannot be read of a file. It fails as one input."""

    count = 1

    def __init__(self, message: str) -> None:
        self._message = message

    def rows(self, dataset: MapStyleDataset | None) -> Iterator[KeyedRow]:
        raise Error(self._message)


class _OpenFile:
    """A worker keeps its place in the file that it read last, since a compressed one cannot be entered midway."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._reader: tuple[RowFile, RowReader[Any]] | None = None
        self._taken: tuple[ScannedBlock, Any] | None = None  # a block may be listed twice

    def rows(self, file: RowFile, block: ScannedBlock) -> Iterator[object]:
        try:
            if self._reader is None or self._reader[0] != file:
                self.close()
                self._reader = file, self._stack.enter_context(open_rows(file.path, file.header))
            reader = self._reader[1]
            if self._taken is None or self._taken[0] != block:
                self._taken = None
                reader.damage = None
                reader.seek(block.mark)
                taken = reader.take(block.size, math.inf)
                if len(taken) != block.size or checksum_of(reader.lanes(taken)) != block.checksum:
                    raise Unreadable("has changed")
                self._taken = block, taken
            return reader.rows(self._taken[1])
        except (Unreadable, FileNotFoundError):
            self.close()
            raise Error(f"{public(file.path)} has changed since this build began. Run the build again.") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._reader = self._taken = None
        with suppress(Error, OSError):  # it has been raised where it happened
            self._stack.close()


_OPEN = _OpenFile()


class FileRows(RowSource):
    def __init__(self, words: Sequence[str], key: KeyColumn) -> None:
        super().__init__(key)
        self.words = words

    def inputs(self, finding: Finding) -> Inputs:
        files = finding.find_files(self.words)
        with left_out.counting():
            places = self._places_with_rows(files)
            scans = _scans(files, places, finding)
        partitions = _partitions_of([files.names[place] for place in places])
        blocks = []
        for place, scan, partition in zip(places, scans, partitions):
            blocks += _blocks(files, place, scan, self.keying, partition)
        contents = [(files.names[place], scan.content) for place, scan in zip(places, scans)]
        numbering = document.digest(contents) if self.keying.column is None else ""
        return as_inputs(blocks, show_some(list(map(public, self.words))), numbering)

    def _places_with_rows(self, files: Inputs) -> list[int]:
        named = {absolute(word) for word in self.words}
        kinds = [kind_of_file(path) if isinstance(path, str) else None for path in files.values]
        for path, kind in zip(files.values, kinds):
            if kind is None and (path in named or not any(kinds)):
                raise UsageError(
                    f"{public(str(path))} has no known extension. Rows are read from {KINDS} files, compressed or not. "
                    "Give it its format's extension or, if each file is one input, give the files as inputs."
                )
            if kind is None:
                left_out.note("file", public(path), "of a kind that holds no rows")
        # Tools write statistics and tables of contents beside their shards.
        unnamed = {kind: path for path, kind in zip(files.values, kinds) if kind and path not in named}
        if len(unnamed) > 1 and any(kind_of_file(word) is None and "{" not in word for word in self.words):
            raise UsageError(
                f"There are files of several kinds, such as {show_some(list(map(public, unnamed.values())))}. Say "
                f"which hold the rows with a glob, such as '*.{next(iter(unnamed))}'."
            )
        return [place for place, kind in enumerate(kinds) if kind]


def with_archives_as_rows(inputs: Inputs, finding: Callable[[], Finding]) -> Inputs:
    """For a recipe that reads both loose files and archives of them."""
    files = ((place, inputs.values[place]) for place in np.flatnonzero(inputs.sizes).tolist())
    places = [place for place, path in files if isinstance(path, str) and kind_of_file(path) in ARCHIVES]
    if not places:
        return inputs
    with left_out.counting():
        scans = dict(zip(places, _scans(inputs, places, finding())))
    rows: list[tuple[str, object, int, int, bool]] = []
    columns = inputs.names, inputs.values, inputs.sizes.tolist(), inputs.change_tokens.tolist(), inputs.remote.tolist()
    for place, row in enumerate(zip(*columns)):
        blocks = _blocks(inputs, place, scans[place], Keying(None), {}) if place in scans else None
        rows += [row] if blocks is None else [(name, block, block.count, token, False) for name, block, token in blocks]
    if not rows:
        raise UsageError(f"{show_some(inputs.names)} has no members with an extension: there are no inputs to build.")
    names, values, sizes, tokens, remote = map(list, zip(*rows))
    numbering = document.digest([(inputs.names[place], scan.content) for place, scan in scans.items()])
    return Inputs(names, values, np.array(sizes, np.int64), np.array(tokens, np.int64), np.array(remote), numbering)


def _scans(files: Inputs, places: list[int], finding: Finding) -> list[Scan]:
    cutting = finding.cutting(len(places))
    tasks = []
    for place in places:
        path, prefix = files.values[place], files.names[place] + "/"
        stamp = ascii([files.sizes.item(place), files.change_tokens.item(place), _changed_at(path)])
        follows = partial(Scan.follows, cutting=cutting, prefix=prefix)
        tasks.append(ScanTask(prefix, stamp, partial(_scan_file, path, cutting, prefix), follows))
    size = int(files.sizes[places].sum())
    what = f"{show_count(len(places), 'file')} ({show_size(size)})"
    return finding.memos.scans(tasks, what, is_large=size > _LARGE)


def _changed_at(path: str) -> int:
    """Unlike the time of modification, no program can set this back."""
    with suppress(OSError):
        return 0 if is_remote(path) else os.stat(path).st_ctime_ns
    return 0


def _scan_file(path: str, cutting: Cutting, prefix: str) -> Scan:
    try:
        with open_rows(path, None) as reader:
            return scan_rows(reader, cutting, prefix)
    except Unreadable as damage:
        return Scan.of_damage(damage)
    except OSError as error:
        raise StorageError(f"Cannot read {public(path)}: {error.strerror or 'it is gone'}.") from None


def _partitions_of(names: list[str]) -> list[dict[str, object]]:
    """The columns of each file, as in `lang=en/year=2020/part-0.parquet`.

    A column has one type in all files: beside `month=09`, `month=10` is text too.
    """
    written = []
    for name in names:
        pairs = (folder.partition("=") for folder in name.split("/")[:-1])
        written.append({column: unquote(value) for column, is_pair, value in pairs if is_pair and column})
    cells = {cell for texts in written for cell in texts.items()}
    text_columns = {column for column, text in cells if text != _NO_PARTITION and not _NUMBER.fullmatch(text)}

    def value_of(column: str, text: str) -> object:
        if text == _NO_PARTITION:
            return None
        return text if column in text_columns else int(text)

    return [{column: value_of(column, text) for column, text in texts.items()} for texts in written]


def _blocks(files: Inputs, place: int, scan: Scan, keying: Keying, partition: dict[str, object]) -> list[BlockInput]:
    path = files.values[place]
    keying = keying._replace(prefix=files.names[place] + "/")
    refuse_repeated(scan.columns or [], public(path))
    keying.check(scan.columns and [*scan.columns, *partition], public(path))
    file = RowFile(path, keying, scan.header, partition, new_id())
    # Other files decide whether a number in this one's name is text, so the name alone does not tell of a change.
    as_text = [column for column, value in partition.items() if isinstance(value, str) and _NUMBER.fullmatch(value)]
    stamped = scan._replace(header=scan.header + ascii(as_text)) if as_text else scan
    blocks = blocks_of(stamped, keying, partial(FileBlock, file))
    if scan.damage:
        rest = f"Only its first {show_count(scan.rows, 'row')} can be read. " if scan.rows else ""
        damaged = DamagedBlock(f"{public(path)} {scan.damage}. {rest}Copy it again.")
        blocks.append(BlockInput(f"{keying.prefix}{scan.rows}", damaged, 0))
    return blocks
