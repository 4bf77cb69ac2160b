"""The rows of tar and zip files, by WebDataset's rule: `a/7.jpg` and `a/7.seg.png` are one row, with the key `a/7`."""

from __future__ import annotations

import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple, Optional

from crc32c import crc32c

from featcache.errors import Error
from featcache.inputs import left_out
from featcache.inputs.rows.formats.reader import Lane, Mark, RowReader, Unreadable
from featcache.job.blocks import Deferred
from featcache.progress import say
from featcache.units import show_text

_REMEMBERED = 200_000  # rows, among which a key that comes again is noticed
_CHUNK = 1 << 20  # bytes


class ArchiveRow(dict[str, bytes]):
    """Its members' bytes by extension, in lower case.

    `row["__key__"]` is their name without it, and is none of the dict's items.
    """

    def __init__(self, archive: str, key: str, members: dict[str, bytes]) -> None:
        super().__init__({extension.lower(): data for extension, data in members.items()})
        self.names = {extension.lower(): f"{key}.{extension}" for extension in members}  # as the archive spells them
        self.archive = archive
        self.key = key

    def __missing__(self, name: str) -> str:
        if name not in ("__key__", "__url__"):
            raise KeyError(f"{name!r}: {self.key} in {self.archive} has only {', '.join(self)}")
        return self.key if name == "__key__" else self.archive


class _Name(NamedTuple):
    key: str
    extension: str


class _ArchivedFile(NamedTuple):
    name: _Name
    size: int
    checksum: int
    is_link: bool
    data: Optional[bytes] = None


_Members = list[_ArchivedFile]  # of one row


def _name_of(path: str, archive: str) -> _Name | None:
    """None for a member that is part of no row."""
    folder, slash, file = path.rpartition("/")
    stem, dot, extension = file.partition(".")
    top = path.partition("/")[0]
    if not stem or (top.startswith("__") and top.endswith("__")) or "__MACOSX/" in path or file == "Thumbs.db":
        left_out.note("hidden member", f"{path} in {archive}")
    elif not dot:
        left_out.note("member", f"{path} in {archive}", "without an extension")
    else:
        return _Name(folder + slash + stem, extension)
    return None


def _lanes(rows: Sequence[_Members]) -> list[Lane]:
    return ["".join(f"{(*file.name, file.size, file.checksum)!a}" for row in rows for file in row).encode()]


def _row(archive: str, files: _Members, contents: Sequence[bytes]) -> ArchiveRow:
    key = files[0].name.key
    row = ArchiveRow(archive, key, {file.name.extension: data for file, data in zip(files, contents)})
    if any(file.is_link for file in files):
        raise Error(
            f"{key} in {archive} has a link in place of a file. Pack the files themselves, as "
            "`tar --dereference --hard-dereference` does."
        )
    if len(row) < len(files):
        raise Error(f"{key} in {archive} has two members with the same extension. Remove or rename one.")
    return row


class TarReader(RowReader[list[_Members]]):
    """tarfile's own loop takes a damaged header for the archive's end, so this one reads header by header."""

    def __init__(self, file: BinaryIO, name: str, *, is_scanning: bool) -> None:
        self._file = file
        self._name = name
        self._is_scanning = is_scanning
        self._tar = tarfile.TarFile(fileobj=io.BytesIO(bytes(tarfile.BLOCKSIZE)), encoding="utf-8")
        self._tar.fileobj = file
        self._offset = 0  # of the next header
        self._ahead: tuple[tarfile.TarInfo, _Name] | None = None  # that header, if it has been read
        self._has_end_mark = False
        self._seen: dict[str, list[str]] | None = {} if is_scanning else None

    def tell(self) -> Mark:
        return Mark(self._offset)

    def seek(self, mark: Mark) -> None:
        if mark.offset != self._offset:
            self._offset = mark.offset
            self._ahead = None

    def _peek(self) -> tuple[tarfile.TarInfo, _Name] | None:
        while self._ahead is None:
            self._file.seek(self._offset)
            self._tar.offset = self._offset
            try:
                info = tarfile.TarInfo.fromtarfile(self._tar)
            except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
                self._has_end_mark = True  # and another archive may follow, as after `cat`
                self._offset += tarfile.BLOCKSIZE
                continue
            except tarfile.EmptyHeaderError:  # type: ignore[attr-defined]
                if self._has_end_mark:
                    return None
                raise Unreadable("is cut off") from None
            except (tarfile.TarError, ValueError) as error:
                raise Unreadable(f"is cut off, damaged or no tar file ({error})") from None
            self._has_end_mark = False
            is_file = info.isreg() or info.islnk() or info.issym()
            if is_file and (name := _name_of(info.name, self._name)):
                self._ahead = info, name
            else:
                self._offset = self._tar.offset
        return self._ahead

    def _read(self, info: tarfile.TarInfo, name: _Name) -> _ArchivedFile:
        """The member whose header was read last. A scan keeps none of its bytes."""
        checksum = 0
        chunks = []
        content = self._tar.extractfile(info) if info.sparse is not None else self._file
        left = info.size if info.isreg() else 0
        while left:
            chunk = content.read(min(left, _CHUNK) if self._is_scanning else left) if content else b""
            if not chunk:
                raise Unreadable("is cut off")
            left -= len(chunk)
            checksum = crc32c(chunk, checksum)
            chunks += [] if self._is_scanning else [chunk]
        self._offset = self._tar.offset
        self._ahead = None
        return _ArchivedFile(name, info.size, checksum, not info.isreg(), b"".join(chunks))

    def take(self, count: int, most_bytes: float) -> list[_Members]:
        rows: list[_Members] = []
        end = self._offset + most_bytes
        with self.noting_damage():
            while not self.damage and len(rows) < count and self._offset < end and (ahead := self._peek()):
                files = [self._read(*ahead)]
                while (ahead := self._peek()) and ahead[1].key == files[0].name.key:
                    files.append(self._read(*ahead))
                rows.append(files)
                self._warn_if_apart(files)
        return rows

    def _warn_if_apart(self, files: _Members) -> None:
        if self._seen is None:
            return
        key, extensions = files[0].name.key, [file.name.extension.lower() for file in files]
        if set(self._seen.get(key, extensions)).isdisjoint(extensions):
            self._seen = None
            say(
                f"Warning: in {self._name}, the members named {show_text(key)}.* are not next to each other, so "
                "they become separate rows. If they belong together, pack it again with `tar --sort=name`."
            )
        elif len(self._seen) < _REMEMBERED:
            self._seen[key] = extensions

    def lanes(self, taken: list[_Members]) -> list[Lane]:
        return _lanes(taken)

    def rows(self, taken: list[_Members]) -> Iterator[object]:
        for files in taken:
            try:
                row: object = _row(self._name, files, [file.data or b"" for file in files])
            except Error as error:
                row = Deferred.failing(error)
            yield row


class ZipReader(RowReader[range]):
    """A zip has a list of its members and their checksums. So a scan reads no more, and a row's may lie anywhere."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        try:
            self._zip = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, ValueError) as error:
            raise Unreadable(f"is cut off, damaged or no zip file ({error})") from None
        self._name = name
        self._row = 0
        rows: dict[str, list[zipfile.ZipInfo]] = {}
        for info in self._zip.infolist():
            if not info.is_dir() and (found := self._name_of(info)):
                rows.setdefault(found.key, []).append(info)
        self._rows = list(rows.values())

    def _name_of(self, info: zipfile.ZipInfo) -> _Name | None:
        return _name_of(info.filename.replace("\\", "/"), self._name)

    def _files(self, row: int) -> _Members:
        named = ((info, self._name_of(info)) for info in self._rows[row])
        return [
            _ArchivedFile(name, info.file_size, info.CRC, stat.S_ISLNK(info.external_attr >> 16))
            for info, name in named
            if name
        ]

    def tell(self) -> Mark:
        return Mark(self._row)

    def seek(self, mark: Mark) -> None:
        self._row = mark.offset

    def take(self, count: int, most_bytes: float) -> range:
        start = self._row
        while self._row < min(start + count, len(self._rows)) and most_bytes > 0:
            most_bytes -= sum(info.file_size for info in self._rows[self._row])
            self._row += 1
        return range(start, self._row)

    def lanes(self, taken: range) -> list[Lane]:
        return _lanes(list(map(self._files, taken)))

    def rows(self, taken: range) -> Iterator[object]:
        for number in taken:
            try:
                row: object = _row(self._name, self._files(number), list(map(self._read, self._rows[number])))
            except Error as error:
                row = Deferred.failing(error)
            yield row

    def _read(self, info: zipfile.ZipInfo) -> bytes:
        try:
            return self._zip.read(info)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise Error(f"{info.filename} in {self._name} cannot be unpacked ({error}). Pack it again.") from None
