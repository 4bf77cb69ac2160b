"""The rows of JSON Lines and CSV files."""

from __future__ import annotations

import codecs
import json
import math
import re
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO

from featcache.errors import Error, UsageError
from featcache.inputs.lists import csv_file
from featcache.inputs.lists.csv_header import find_header, heads_data
from featcache.inputs.lists.csv_rows import Row, Splitter
from featcache.inputs.rows.formats.reader import Lane, Mark, RowReader
from featcache.inputs.rows.formats.streams import start_of
from featcache.inputs.text import check_text
from featcache.job.blocks import Deferred, Skipped
from featcache.progress import say

Records = list[tuple[int, bytes]]  # each row's first line's number, and its text without the line's end
_LONGEST_CELL = 64 << 20  # bytes, after which a quote counts as never closed
_TOP = 1 << 18  # bytes that decide the delimiter


class _LineReader(RowReader[Records]):
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._offset = self._line = 0
        self._given_back: deque[bytes] = deque()
        self._top = Mark(len(codecs.BOM_UTF8) if start_of(file, 3) == codecs.BOM_UTF8 else 0)
        self.seek(self._top)

    def tell(self) -> Mark:
        return Mark(self._offset, self._line)

    def seek(self, mark: Mark) -> None:
        if mark != self.tell():
            self._offset, self._line = mark
            self._given_back.clear()
            self._file.seek(mark.offset)

    @abstractmethod
    def _record(self) -> bytes:
        """The lines of the next row, with their ends. Nothing at the file's end."""

    def take(self, count: int, most_bytes: float) -> Records:
        records: Records = []
        end = self._offset + most_bytes
        with self.noting_damage():
            while len(records) < count and self._offset < end and (record := self._record()):
                if self._is_row(record):
                    records.append((self._line + 1, record.rstrip(b"\r\n")))
                self._offset += len(record)
                self._line += record.count(b"\n")
        return records

    def _is_row(self, record: bytes) -> bool:
        return not record.isspace()

    def lanes(self, taken: Records) -> list[Lane]:
        return [b"\n".join([*(text for _, text in taken), b""])]

    @abstractmethod
    def _parse(self, line: int, text: str) -> object: ...

    def rows(self, taken: Records) -> Iterator[object]:
        for line, data in taken:
            try:
                row = self._parse(line, self._decoded(line, data))
            except Error as error:
                row = Deferred.failing(error)
            yield row

    def _decoded(self, line: int, data: bytes) -> str:
        if data.isascii() and 0 not in data:
            return data.decode()
        text = data.decode("utf-8", "surrogateescape")
        check_text(text, f"{self._name}, line {line}")
        return text.lstrip("\ufeff")  # files that were joined have a mark each


class JsonLinesReader(_LineReader):
    def __init__(self, file: BinaryIO, name: str, *, may_be_one_document: bool) -> None:
        super().__init__(file, name)
        if may_be_one_document and start_of(file).lstrip(codecs.BOM_UTF8).strip():
            self._refuse_one_document()
        self._file.seek(self._offset)

    def _refuse_one_document(self) -> None:
        self._file.seek(self._offset)
        first = list(self.rows(self.take(2, math.inf)))
        self.seek(self._top)
        is_document = len(first) == 1 and (isinstance(first[0], list) or _is_columns(first[0]))
        if is_document or isinstance(first[0] if first else None, Deferred):
            raise UsageError(
                f"{self._name} is one JSON document, and not JSON Lines, which has a row on each line. Convert it, as "
                "with `jq -c '.[]'`, or load it and give fc.rows the list."
            )

    def _record(self) -> bytes:
        return self._file.readline()

    def _parse(self, line: int, text: str) -> object:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            if text.lstrip().startswith(("#", "//")):
                return Skipped("a comment line")
            problem = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise Error(f"{self._name}, line {line} is not valid JSON ({problem}). Fix or remove the line.") from None


def _is_columns(row: object) -> bool:
    """As in {"data": [...]}, and in what pandas writes by default."""
    return isinstance(row, dict) and any(isinstance(value, (list, dict)) for value in row.values())


class _Quoting:
    """Tells, line by line, where a row ends whose cells may hold line ends."""

    def __init__(self, delimiter: str) -> None:
        mark = re.escape(delimiter).encode()
        opened = rb' *"[^"]*(?:""[^"]*)*'
        cell = rb'(?:%s" *|(?! *")[^%s]*)' % (opened, mark)
        self.ends_inside = re.compile(rb"(?:%s%s)*%s" % (cell, mark, opened)).fullmatch
        self.ends_well = re.compile(rb"(?:%s%s)*%s\r*\n?" % (cell, mark, cell)).fullmatch


class CsvReader(_LineReader):
    """Its delimiter and its header are those that a list of inputs would have."""

    def __init__(self, file: BinaryIO, name: str, usual: str, header: str | None) -> None:
        super().__init__(file, name)
        self._has_stray_quote = False
        self.header = header or self._find_header(usual)
        delimiter, quoted, self._names, self._repeats_header, self._is_padded = json.loads(self.header)
        self._use(delimiter, quoted=quoted)
        self.columns = [name for name in self._names if name] or None

    def _use(self, delimiter: str, *, quoted: bool) -> None:
        self._splitter = Splitter(delimiter, self._name, quoted=quoted)
        self._quoting = _Quoting(delimiter) if quoted else None

    def _is_row(self, record: bytes) -> bool:
        return bool(record.strip(b" \r\n\x1a"))

    def _next_line(self) -> bytes:
        return self._given_back.popleft() if self._given_back else self._file.readline()

    def _record(self) -> bytes:
        first = self._next_line()
        quoting = self._quoting
        if quoting is None or b'"' not in first or quoting.ends_well(first):
            return first
        lines = [first]
        size = 0
        is_inside = bool(quoting.ends_inside(first))
        while is_inside and size < _LONGEST_CELL and (line := self._next_line()):
            lines.append(line)
            size += len(line)
            if b'"' in line:
                if quoting.ends_well(b'"' + line):
                    return b"".join(lines)
                is_inside = bool(quoting.ends_inside(b'"' + line))
        # A stray quote spoils its own line, and none of those that follow.
        self._has_stray_quote = True
        self._given_back.extendleft(reversed(lines[1:]))
        return first

    def _find_header(self, usual: str) -> str:
        """Afterwards, the reader stands below it."""
        self._file.seek(0)
        text = start_of(self._file, _TOP).decode("utf-8-sig", "replace")
        self._file.seek(self._offset)
        hinted = csv_file.hinted_delimiter(text)
        if hinted:
            usual = hinted[0]
            self._use(usual, quoted=False)
            self.take(1, math.inf)
        top = self.tell()
        delimiter = usual if hinted else csv_file.likely_delimiter(text.rpartition("\n")[0] or text, usual)
        head = self._head(top, delimiter)
        rows = [row for row, _ in head if row.cells]
        header = find_header(rows, self._splitter, is_usual=delimiter == usual) if rows else None
        if header is None:
            head = self._head(top, usual)
            rows = [row for row, _ in head if row.cells]
            if not rows:
                return json.dumps([usual, True, [], False, False])
            header = rows[0]
        below = [row for row in rows if row.line > header.line]
        csv_file.check_names(header, below, self._name)
        csv_file.pass_over((row for row, _ in head), header, self._splitter)
        csv_file.check_header_is_meant(header, below, self._name, is_promised=True)
        if is_padded := any(not cell.is_quoted for cell in header.spaced):
            say(f"{self._name}: the header has spaces round its names, so spaces round all unquoted cells are dropped.")
        self.seek(next(end for row, end in head if row is header))
        repeats = len(header.cells) > 1 or heads_data(header, below)
        return json.dumps([self._splitter.delimiter, self._quoting is not None, header.cells, repeats, is_padded])

    def _head(self, top: Mark, delimiter: str) -> list[tuple[Row, Mark]]:
        """The first rows that can be read, each with its end."""
        self._use(delimiter, quoted=True)
        self._has_stray_quote = False
        self.seek(top)
        # Spreadsheets quote a TSV's cells as in CSV. Most other programs never do, and a quote is then plain text.
        while delimiter == "\t" and not self._has_stray_quote and self.take(4096, _TOP):
            pass
        self._use(delimiter, quoted=not self._has_stray_quote)
        self.seek(top)
        head: list[tuple[Row, Mark]] = []
        while len(head) < csv_file.HEAD and (taken := self.take(1, math.inf)):
            line, data = taken[0]
            try:
                text = data.decode("utf-8", "replace") if head else self._decoded(line, data)
                row = self._splitter.row_of(text, line)
            except Error as error:
                if not head:
                    raise UsageError(str(error)) from None
                continue
            head.append((row._replace(cells=[], width=0) if row.is_comment else row, self.tell()))
        self.damage = None  # it is met again in its place
        return head

    def _parse(self, line: int, text: str) -> object:
        names = self._names
        row = self._splitter.row_of(text, line)
        if not len(row.cells) <= len(names) <= row.width:
            if row.is_comment:
                return Skipped("a comment line")
            if row.cells or row.spaced:
                raise Error(
                    f"{self._name}, line {line} has {row.width} cell(s), but the header has {len(names)}. Fix or "
                    f"remove the row, and quote any cell that holds {self._splitter.delimiter!r}."
                )
        if not (row.cells or row.spaced) and len(names) > 1:
            return Skipped("an empty row")
        if self._repeats_header and row.cells == names:
            return Skipped("a repeated header")
        if row.spaced and not self._is_padded:  # they are part of the text, as for pandas, which writes them unquoted
            row = row._replace(spaced=tuple(cell._replace(is_quoted=True) for cell in row.spaced))
        return csv_file.cells_by_name(row, names, self._splitter, {})
