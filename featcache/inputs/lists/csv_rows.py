"""A table's text as rows of cells.

The csv module will not do: it drops a quote that is out of place and joins the lines after it, limits a cell's length
for the whole process, and does not tell which text a row came from.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from featcache.errors import UsageError

LINE_END = re.compile(r"\r\r\n|\r\n|\r|\n")  # the first is what a CRLF becomes in a file that Windows opened as text
_LINE = re.compile(rf"([^\r\n]*)(?:{LINE_END.pattern}|\Z)")
_QUOTED = r'"([^"]*(?:""[^"]*)*)"'
_BLANK = " \t\xa0\u200b\u3000\ufeff"


class Spaced(NamedTuple):
    """A cell that begins or ends with a space."""

    column: int
    text: str
    is_quoted: bool


class Row(NamedTuple):
    line: int  # on which it starts
    next_line: int
    end: int  # the position in the text at which the next row starts
    text: str  # as it is written
    cells: list[str]  # stripped, without the empty ones at the end
    width: int  # with them
    is_comment: bool = False
    spaced: tuple[Spaced, ...] = ()


class _Unclosed(Exception):
    """A quote opens a cell, and nothing closes it as a cell is closed."""


class Splitter:
    """Splits text at one delimiter. Without `quoted`, a quote is a character like any other."""

    def __init__(self, delimiter: str, source: str, *, quoted: bool) -> None:
        self.delimiter = delimiter
        self.source = source
        self._quoted = quoted
        mark = re.escape(delimiter)
        blank = _BLANK.replace(delimiter, "")
        self._quoted_cell = re.compile(rf" *{_QUOTED}[{blank}]*(?=[{mark}\r\n]|\Z)")
        self._plain_cell = re.compile(rf"[^{mark}\r\n]*")
        # `# note` and `#note` may be comments. `#1,a` is not, nor is a header whose first column is named `#`.
        self._remark = re.compile(rf"[{blank}]*#(?!{mark})(\s|#|[^{mark}]*$)")

    def rows(self, text: str, header: Row | None = None) -> Iterator[Row]:
        """All but blank lines. Given a header, those below it, where a `#` line with a full row's cells is data."""
        position, number = (header.end, header.next_line) if header else (0, 1)
        while position < len(text):
            line = _LINE.match(text, position)
            assert line
            comment = Row(number, number + 1, line.end(), line[1], [], 0, True) if self._is_remark(line[1]) else None
            try:
                row = comment if comment and not header else self._row(text, line, number)
            except _Unclosed:
                if not comment:
                    raise self._never_closed(number) from None
                row = comment
            if comment and header and not len(row.cells) <= len(header.cells) <= row.width:
                row = comment
            if row.cells or row.text.strip(_BLANK):
                yield row
            position, number = row.end, row.next_line

    def row_of(self, text: str, number: int) -> Row:
        """Of text that is one row. One that may be a comment has its cells too."""
        line = _LINE.match(text)
        assert line
        is_remark = self._is_remark(line[1])
        try:
            row = self._row(text, line, number)
        except _Unclosed:
            if not is_remark:
                raise self._never_closed(number) from None
            return Row(number, number + 1, len(text), text, [], 0, True)
        if row.end < len(text):
            raise UsageError(f"{self.source}, line {number}: a cell holds a line end. Put quotes round that cell.")
        return row._replace(is_comment=True) if is_remark else row

    def _never_closed(self, number: int) -> UsageError:
        return UsageError(
            f"{self.source}, line {number}: a quote is never closed. To keep a quote in a cell, double it and put "
            "quotes round the cell."
        )

    def _is_remark(self, line: str) -> bool:
        return "#" in line and bool(self._remark.match(line))

    def _row(self, text: str, line: re.Match[str], number: int) -> Row:
        if not (self._quoted and '"' in line[1]):
            raw = line[1].split(self.delimiter)
            cells = _trimmed(raw)
            return Row(number, number + 1, line.end(), line[1], cells, len(raw), False, _spaced(raw, cells, []))
        raw, quoted, stop = self._cells(text, line.start(), strict=True)
        written = text[line.start() : stop]
        lines = 1 if stop == line.end(1) else len(LINE_END.findall(written)) + 1
        ending = LINE_END.match(text, stop)
        cells, end = _trimmed(raw), ending.end() if ending else stop
        return Row(number, number + lines, end, written, cells, len(raw), False, _spaced(raw, cells, quoted))

    def cells_of(self, line: str) -> list[str]:
        """The cells of one line on its own, in which a quote that is never closed is part of the text."""
        return [cell.strip(_BLANK) for cell in self._cells(line, 0, strict=False)[0]]

    def _cells(self, text: str, position: int, *, strict: bool) -> tuple[list[str], list[int], int]:
        """The cells of the row at `position`, the columns of the quoted ones, and where it ends."""
        cells: list[str] = []
        quoted = []
        while True:
            if cell := self._quoted_cell.match(text, position):
                quoted.append(len(cells))
                cells.append(cell[1].replace('""', '"'))
            else:
                cell = self._plain_cell.match(text, position)
                assert cell
                # `"Go" he said` stands as it is written. Of `"Go, he said` it is not known where it ends.
                if strict and cell[0].lstrip(" ").startswith('"') and cell[0].count('"') % 2:
                    raise _Unclosed
                cells.append(cell[0])
            if not text.startswith(self.delimiter, cell.end()):
                return cells, quoted, cell.end()
            position = cell.end() + 1


def splitter_for(text: str, delimiter: str, source: str) -> Splitter:
    """Spreadsheets quote a TSV's cells as in CSV. Most other programs never do, and a quote is then plain text."""
    quoted = '"' in text
    if quoted and delimiter == "\t":
        opened = re.finditer(rf'(?<![^\t\r\n]) *(?:{_QUOTED} *(?=[\t\r\n]|\Z)|")', text)
        quoted = all(cell[1] is not None for cell in opened)
    return Splitter(delimiter, source, quoted=quoted)


def lines_of(text: str) -> Iterator[str]:
    """Without their ends. Unlike StringIO, it makes no copy of the text at four bytes a character."""
    return (line[1] for line in _LINE.finditer(text) if line[0])


def _trimmed(raw: list[str]) -> list[str]:
    cells = [cell.strip(_BLANK) for cell in raw]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _spaced(raw: list[str], trimmed: list[str], quoted: list[int]) -> tuple[Spaced, ...]:
    if raw == trimmed:
        return ()
    return tuple(Spaced(at, cell, at in quoted) for at, cell in enumerate(raw) if cell != cell.strip(_BLANK))
