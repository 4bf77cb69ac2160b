"""CSV and TSV lists. Every cell stays text, and every line is a row, is counted as left out, or is refused."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from featcache.errors import UsageError
from featcache.inputs import left_out
from featcache.inputs.lists.csv_header import find_header, heads_data, is_data, is_values, refuse_commented_names, shown
from featcache.inputs.lists.csv_rows import Row, Splitter, lines_of, splitter_for
from featcache.progress import say
from featcache.units import show_some

_DELIMITERS = ",;\t|"
HEAD = 200  # rows that decide the delimiter and the header


def is_table(lines: list[str]) -> bool:
    """Whether a list without a telling suffix is a table: plain column names, above rows of as many cells."""
    for delimiter in _DELIMITERS:
        for start, line in enumerate(lines[:3]):
            names = [name.strip(' "') for name in line.split(delimiter)]
            if len(names) > 1 and all(re.fullmatch(r"[^\W\d]\w*", name) for name in names):
                rows = _first_rows("\n".join(lines[start + 1 :]), delimiter)
                prose = delimiter + " " in line and not any(is_data(cell) for row in rows for cell in row.cells)
                if rows and not prose and _fill(rows, len(names), stripped=delimiter == "\t"):
                    return True
    return False


def _first_rows(text: str, delimiter: str) -> list[Row]:
    """Up to any fault, which is reported once the delimiter is known. If it is in the first row, quotes are ignored."""
    rows: list[Row] = []
    if delimiter in text:
        try:
            rows.extend(islice(_with_cells(splitter_for(text, delimiter, "").rows(text)), HEAD))
        except UsageError:
            if len(rows) < 2:
                return list(islice(_with_cells(Splitter(delimiter, "", quoted=False).rows(text)), HEAD))
    return rows


def _with_cells(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if row.cells)


def _fill(rows: list[Row], width: int, *, stripped: bool) -> bool:
    """Whether rows have a table's width. Stripping a line takes the tabs of its last, empty cells with it."""
    widths = {row.width for row in rows}
    return max(widths) == width and (stripped or len(widths) == 1)


def read_table(text: str, source: str, usual: str | None) -> list[dict[str, str]] | None:
    """A dict for each row, or None for a single column without a header, which is a plain list.

    `usual` is the delimiter that the file's suffix stands for, if it has such a suffix.
    """
    if hint := hinted_delimiter(text):
        delimiter = usual = hint[0]
        text = text[hint[1] :]
    else:
        delimiter = likely_delimiter(text, usual or ",")
    splitter = splitter_for(text, delimiter, source)
    head = list(islice(_with_cells(splitter.rows(text)), HEAD))
    if not head:
        return []
    header = find_header(head, splitter, is_usual=usual in (None, delimiter))
    if header is None:
        splitter = splitter_for(text, usual or ",", source)
        head = list(islice(_with_cells(splitter.rows(text)), HEAD))
        header = head[0]
    below = [row for row in head if row.line > header.line]
    if is_values(header, below) and all(len(row.cells) == 1 for row in head):
        return None
    check_names(header, below, source)
    pass_over(splitter.rows(text), header, splitter)
    check_header_is_meant(header, below, source, is_promised=usual is not None)
    return _records(text, header, below, splitter)


def hinted_delimiter(text: str) -> tuple[str, int] | None:
    """The delimiter that Excel names in a first line such as `sep=;`, and where that line ends."""
    hint = re.match(r'"?sep=([^\r\n"])"?[^\r\n]*', text)
    return (hint[1], hint.end()) if hint else None


def check_names(header: Row, below: Sequence[Row], source: str) -> None:
    if is_values(header, below):
        raise UsageError(
            f"{source}, line {header.line}: expected the columns' names, but found values ({shown(header)}). "
            "Add a header row."
        )
    if repeated := [name for name, count in Counter(header.cells).items() if name and count > 1]:
        raise UsageError(f"{source}, line {header.line}: two columns are named {repeated[0]!r}. Rename one.")


def likely_delimiter(text: str, usual: str) -> str:
    fits = {delimiter: _fit(text, delimiter) for delimiter in usual + _DELIMITERS}
    best = max(fits, key=lambda delimiter: fits[delimiter])
    return best if any(fits[best]) else usual


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows agree on a width above one, and that width."""
    widths = Counter(row.width for row in _first_rows(text, delimiter))
    count, width = max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))
    return (count, width) if count >= widths[1] - 2 and count > 1 else (0, 0)


def pass_over(rows: Iterator[Row], header: Row, splitter: Splitter) -> None:
    """Count the rows above the header as left out."""
    for row in takewhile(lambda row: row.line < header.line, rows):
        if row.is_comment and row.next_line == header.line:
            refuse_commented_names(row, header, splitter)
        if row.cells:
            _leave_out("title line", row, splitter, "above a table's header")
        else:
            _leave_out("comment line" if row.is_comment else "empty row", row, splitter)


def _leave_out(noun: str, row: Row, splitter: Splitter, remark: str = "") -> None:
    left_out.note(noun, left_out.line_of(splitter.source, row.line, row.text), remark)


def check_header_is_meant(header: Row, below: Sequence[Row], source: str, *, is_promised: bool) -> None:
    """Only convention says that a row of words above rows of words is a header, and only for a .csv or .tsv file."""
    is_plain = heads_data(header, below)
    words = Counter(column for row in below for column, cell in enumerate(row.cells) if " " in cell)
    heads_phrases = 2 * max(words.values(), default=0) > len(below)
    if not (is_plain or heads_phrases or is_promised):
        raise UsageError(
            f"{source} can be read in two ways: as a table with the header {shown(header)}, or as plain lines of text. "
            "If it is a table, give it as a .csv or .tsv file. If each line is one input, give them as a JSON list."
        )
    if below and (not is_plain or heads_data(below[0], below[1:])):
        say(f"{source}: line {header.line}, {shown(header)}, is taken as the header, and the rows below it as inputs.")


def _records(text: str, header: Row, below: Sequence[Row], splitter: Splitter) -> list[dict[str, str]]:
    names, source = header.cells, splitter.source
    full = all(row.width >= len(names) for row in below[:-1])  # else the writer drops empty cells at a row's end
    # Joined files repeat their header. In a single column of words, it is just one of them.
    repeats_header = len(names) > 1 or heads_data(header, below)
    common = {cell: cell for row in below for cell in row.cells}  # a million rows need only one "Boston"
    spanning = _Spanning(header, below, splitter)
    table = []
    last = header
    hashed = []  # the lines that might have been meant as comments
    for row in splitter.rows(text, header):
        if not row.cells:
            _leave_out("comment line" if row.is_comment else "empty row", row, splitter)
            continue
        if repeats_header and row.cells == names:
            _leave_out("repeated header", row, splitter)
            continue
        if row.next_line > row.line + 1:
            spanning.add(row)
        if len(row.cells) > len(names) or (full and row.width < len(names)):
            raise UsageError(
                f"{source}, line {row.line}: {row.width} cell(s), but the header on line {header.line} has "
                f"{len(names)}. Fix or remove the row, and quote any cell that holds {splitter.delimiter!r}."
            )
        table.append(cells_by_name(row, names, splitter, common))
        last = row
        if row.text.startswith("# "):
            hashed.append(row.line)
    spanning.refuse_stray_quotes()
    if hashed:
        say(
            f"{source}: these lines start with #, but have a cell for each column, so they are inputs: line "
            f"{show_some(hashed)}. If they are comments, remove them."
        )
    if len(table) > 2 and below and all(is_data(row.cells[0]) for row in below[1:-1]):
        if not below[0].cells[0] and not re.search(r"\d", "".join(below[0].cells)):
            raise _input_or("units", below[0], source)
        if re.fullmatch(r"(grand )?(total|sum)s?:?", last.cells[0], re.IGNORECASE):
            raise _input_or("totals", last, source)
    return table


def cells_by_name(row: Row, names: list[str], splitter: Splitter, common: dict[str, str]) -> dict[str, str]:
    """To save memory, a cell whose text is in `common` shares that string."""
    cells = dict(zip(names, [*map(common.get, row.cells, row.cells), *[""] * (len(names) - len(row.cells))]))
    for column, written, is_quoted in row.spaced:
        if is_quoted and column < len(names):
            cells[names[column]] = written
        elif column < len(names):
            example = f"{written[:80]!r} ({splitter.source}, line {row.line})"
            left_out.note("space", example, "round cells without quotes", len(written) - len(cells[names[column]]))
    if "" in cells:
        del cells[""]
        _leave_out_nameless(row, names, splitter)
    return cells


def _leave_out_nameless(row: Row, names: list[str], splitter: Splitter) -> None:
    if any(cell and not name for name, cell in zip(names[1:], row.cells[1:])):
        raise UsageError(
            f"{splitter.source}, line {row.line}: a value is in a column without a name. Name the column in the header."
        )
    if row.cells[0] and not names[0]:  # as pandas writes its index
        example = left_out.line_of(splitter.source, row.line, row.cells[0])
        left_out.note("cell", example, "of a first column that has no name (name it to keep it)")


def _input_or(kind: str, row: Row, source: str) -> UsageError:
    return UsageError(
        f"{source}, line {row.line}: {shown(row)} may be an input, but looks like a row of {kind}. Remove it or, if it "
        "is an input, move it among the other rows."
    )


class _Spanning:
    """The rows that take several lines. Two stray quotes make such a row too, out of all the rows between them."""

    def __init__(self, header: Row, below: Sequence[Row], splitter: Splitter) -> None:
        self._splitter = splitter
        self._width = len(header.cells)
        self._quotes_all = header.text.startswith('"')
        self._numbered = [  # the columns in which every value has a digit
            column
            for column in range(self._width)
            if all(re.search(r"\d", "".join(row.cells[column : column + 1])) for row in below)
        ]
        self._doubtful: list[Row] = []
        self._clear = 0

    def add(self, row: Row) -> None:
        first, *others = (self._splitter.cells_of(line) for line in lines_of(row.text) if line.strip())
        if not self._quotes_all and self._is_row(first) and 2 * sum(map(self._is_row, others)) > len(others):
            self._doubtful.append(row)
        else:
            self._clear += 1

    def _is_row(self, cells: list[str]) -> bool:
        if len(cells) < self._width or any(cells[self._width :]):
            return False
        # A line of prose may have a row's commas, but hardly its numbers too.
        return not self._numbered or any(re.search(r"\d", cells[column]) for column in self._numbered)

    def refuse_stray_quotes(self) -> None:
        """Where most such rows can only be cells with line ends, the file's writer quotes, and all of them are."""
        if self._doubtful and len(self._doubtful) >= self._clear:
            row = self._doubtful[0]
            raise UsageError(
                f"{self._splitter.source}, lines {row.line} to {row.next_line - 1} can be read in two ways: as one row "
                "with line ends in a quoted cell, or as a row on each line, with quotes that are part of the text. "
                "For the first, put quotes round the header's names too. For the second, double those quotes and put "
                "quotes round their cells."
            )
