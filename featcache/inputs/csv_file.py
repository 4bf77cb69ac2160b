"""CSV and TSV lists: finding the delimiter and the header, and keeping every cell as text."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from featcache.errors import UsageError
from featcache.inputs.paths_or_items import names_a_file
from featcache.units import show_text

_DELIMITERS = ",;\t|"
_BLANK = " \t\xa0\u200b\u3000\ufeff"
HEAD = 200  # rows that decide the delimiter and the header


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]  # stripped, without the empty ones at the end
    width: int  # with them


def lines_of(text: str) -> Iterator[str]:
    """With their line ends. Unlike StringIO, it makes no copy of the text at four bytes a character."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def is_table(lines: list[str]) -> bool:
    """Whether a list without a telling suffix is a table: plain column names, above rows of as many cells."""
    for delimiter in _DELIMITERS:
        for start, line in enumerate(lines[:3]):
            names = [name.strip(' "') for name in line.split(delimiter)]
            if len(names) > 1 and all(re.fullmatch(r"[^\W\d]\w*", name) for name in names):
                rows = list(csv.reader((line[:10_000] for line in lines[start + 1 : HEAD]), delimiter=delimiter))
                prose = delimiter + " " in line and not any(_is_data(cell.strip()) for row in rows for cell in row)
                if rows and not prose and _fill(rows, len(names), stripped=delimiter == "\t"):
                    return True
    return False


def _fill(rows: list[list[str]], width: int, *, stripped: bool) -> bool:
    """Whether rows have a table's width. Stripping a line takes the tabs of its last, empty cells with it."""
    widths = set(map(len, rows))
    return max(widths) == width and (stripped or len(widths) == 1)


def read_table(text: str, source: str, *, tabs: bool) -> list[dict[str, str]] | None:
    """A dict for each row, or None for a single column without a header, which is a plain list."""
    if hint := re.match(r'"?sep=(.)"?.*', text):  # Excel's
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = max("\t" * tabs + _DELIMITERS, key=lambda delimiter: _fit(text, delimiter))
        if not _fit(text, delimiter)[0]:
            delimiter = "\t" if tabs else ","
    quoted = delimiter != "\t" or _has_quoting(text)
    head = list(islice(_rows(text, delimiter, source, quoted), HEAD))
    if not head:
        return []
    header = _header(head)
    below = [row for row in head if row.line > header.line]
    if _is_values(header, below):
        if all(len(row.cells) == 1 for row in head):
            return None
        raise UsageError(
            f"{source}, line {header.line}: expected the columns' names, but found values "
            f"({show_text(delimiter.join(header.cells))[:80]}). Add a header row."
        )
    names = header.cells
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UsageError(f"{source}, line {header.line}: two columns are named {repeated[0]!r}. Rename one.")
    full = all(row.width >= len(names) for row in below[:-1])  # else the writer drops empty cells at a row's end
    table, last = [], header
    common = {cell: cell for row in below for cell in row.cells}  # a million rows need only one "Boston"
    for row in _rows(text, delimiter, source, quoted):
        if row.line > header.line and row.cells != names:  # joined files repeat their header
            if len(row.cells) > len(names) or (full and row.width < len(names)):
                raise UsageError(
                    f"{source}, line {row.line}: {row.width} cell(s), but the header on line {header.line} has "
                    f"{len(names)}. Fix or remove the row, and quote any cell that holds {delimiter!r}."
                )
            cells = dict(zip(names, [*map(common.get, row.cells, row.cells), *[""] * (len(names) - len(row.cells))]))
            if cells.pop("", "") and (names[0] or names.count("") > 1):  # a nameless first column is pandas' index
                raise UsageError(f"{source}, line {row.line}: a value stands in a column without a name. Name it.")
            table.append(cells)
            last = row
    if len(table) > 2 and all(_is_data(row.cells[0]) for row in below[1:-1]):
        if not below[0].cells[0] and not re.search(r"\d", "".join(below[0].cells)):
            raise UsageError(
                f"{source}, line {below[0].line}: this looks like a row of units, not an input. Remove it."
            )
        if re.fullmatch(r"(grand )?(total|sum)s?:?", last.cells[0], re.IGNORECASE):
            raise UsageError(f"{source}, line {last.line}: this looks like a row of totals, not an input. Remove it.")
    return table


def _has_quoting(text: str) -> bool:
    """Spreadsheets quote a TSV's cells as in CSV. Most other programs never do, and a quote is then plain text."""
    cells = re.finditer(r'(?m)(?:^|\t) *"(?:((?:[^"]|"")*)" *(?=\t|$))?', text)
    return '"' in text and all(cell[1] is not None for cell in cells)


def _rows(text: str, delimiter: str, source: str, quoted: bool) -> Iterator[_CsvRow]:
    """The rows that hold something. `#1,a` is a row, but `# note` and `#note` are comments."""
    start = 0  # the line on which the row being read began
    comment = re.compile(rf"\s*#(\s|#|[^{re.escape(delimiter)}]*$)")

    def lines() -> Iterator[str]:
        nonlocal start
        for number, line in enumerate(lines_of(text), 1):
            if start or not comment.match(line):
                start = start or number
                yield line
        if start:
            raise csv.Error("a quote is never closed")

    try:
        for raw in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, quotechar='"' if quoted else None):
            cells = [cell.strip(_BLANK) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _CsvRow(start, cells, len(raw))
            start = 0
    except csv.Error as error:
        raise UsageError(f"{source}, line {start}: {error}. Check the quotes of that row.") from None


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows agree on a width above one, and that width."""
    widths: Counter[int] = Counter()
    text = text[:200_000]
    try:
        for row in islice(_rows(text, delimiter, "", delimiter != "\t" or _has_quoting(text)), HEAD):
            widths[row.width] += 1
    except UsageError:
        pass  # the rows before the fault still tell
    count, width = max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))
    return (count, width) if count >= widths[1] - 2 and count > 1 else (0, 0)


def _header(rows: list[_CsvRow]) -> _CsvRow:
    """The first row that is as wide as the table, and no title."""
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    for place, row in enumerate(rows[:-1]):
        if len(row.cells) < width:
            continue
        following, rest = rows[place + 1], rows[place + 2 :]
        set_apart = following.line > row.line + 1 and bool(rest) and rest[0].line == following.line + 1
        worded = any(" " in cell for cell in row.cells) or row.cells[0].endswith(":")
        named = len(following.cells) >= len(row.cells) and not any(map(_is_data, following.cells))
        above_data = any(
            all(column < len(other.cells) and _is_data(other.cells[column]) for other in rest[2:] or rest)
            for column in range(len(following.cells) if rest else 0)
        )
        if not (named and set_apart + worded + above_data >= 2):
            return row
    return rows[0]


def _is_data(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+.\d:/ ]*\d|.*\d\d.*|\S*[-_]\d", cell)) or names_a_file(cell)


def _is_values(header: _CsvRow, below: list[_CsvRow]) -> bool:
    """Whether the supposed header is like the rows below it, as in a table that has none."""
    for column, cell in enumerate(header.cells):
        others = [row.cells[column] for row in below if column < len(row.cells)]
        if names_a_file(cell) or (column == 0 and re.fullmatch(r"[-+.\d]*\d", cell)):
            return True
        if others and re.search(r"\d|/", cell) and not re.fullmatch(r"\d{4}", cell):
            shape = _shape(cell)
            if sum(_shape(other) == shape for other in others) > len(others) / 2:
                return True
    return False


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"(?<=/)[^/]+$|\b[0-9a-f]{8,}\b", "0", cell))
