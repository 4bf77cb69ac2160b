"""Which of a table's first rows is its header. A row is passed over as a title only on evidence."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from featcache.errors import UsageError
from featcache.inputs.lists.csv_rows import Row, Splitter
from featcache.inputs.paths_or_items import names_a_file
from featcache.units import show_text


def is_data(cell: str) -> bool:
    """Whether a cell is plainly a value, and no column's name."""
    return bool(re.fullmatch(r"[-+.\d:/ ]*\d|\S*[-_]\d", cell) or re.search(r"\d\d", cell)) or names_a_file(cell)


def heads_data(row: Row, below: Sequence[Row]) -> bool:
    """Whether a row is plainly a header: it has no value, and one of its columns has little else."""
    if any(map(is_data, row.cells)):
        return False
    for column in range(len(row.cells)):
        cells = [other.cells[column] for other in below if column < len(other.cells) and other.cells[column]]
        if 2 * sum(is_data(cell) or bool(re.search(r"\d", cell)) for cell in cells) > len(cells):
            return True
    return False


def find_header(rows: Sequence[Row], splitter: Splitter, *, is_usual: bool) -> Row | None:
    """The header among rows that have cells, or None where the delimiter turns out to be part of a column's text.

    `is_usual` says that the delimiter is the one that the file's suffix promises.
    """
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    wide = (place for place, row in enumerate(rows[:-1]) if len(row.cells) >= width)
    place = next((place for place in wide if not _is_caption(rows[place:], splitter)), 0)
    header, below = rows[place], rows[place + 1 :]
    if header.width == 1 and not is_usual:
        return None
    if place == 0 or len(rows[place - 1].cells) >= width:
        return header

    above = rows[place - 1]
    is_plain = heads_data(header, below)
    is_prose = _is_prose(header, splitter)
    if is_prose and not (is_plain or is_usual) and all(row.width == 1 for row in rows[:place]):
        return None
    is_apart = header.line > above.next_line or _is_label(above, header, splitter)
    if len(above.cells) > 1:  # a header may lack one name, as R's does
        lacks_a_name = len(above.cells) == len(header.cells) - 1 and not any(map(is_data, above.cells))
        is_title = is_apart or (is_plain and not lacks_a_name)
    else:
        is_title = is_apart or is_plain or above.width > 1 or (is_usual and not is_prose)
    if not is_title:
        raise _either(
            above, header, splitter, f"give each column a name, and quote any cell that holds {splitter.delimiter!r}"
        )
    return header


def _is_caption(rows: Sequence[Row], splitter: Splitter) -> bool:
    """Whether the first row is a title although it is as wide as the table, as `Scenes, as of March` is."""
    row, following, *rest = rows
    if not rest or len(following.cells) < len(row.cells) or any(map(is_data, following.cells)):
        return False
    is_apart = following.line > row.next_line and rest[0].line == following.next_line
    above_data = heads_data(following, rest)
    if _is_label(row, following, splitter):
        return is_apart or above_data
    if is_apart and (above_data or any(" " in cell for cell in row.cells)):
        raise _either(row, following, splitter, "remove the blank line below it")
    return False


def _is_prose(row: Row, splitter: Splitter) -> bool:
    return splitter.delimiter + " " in row.text


def _is_label(row: Row, following: Row, splitter: Splitter) -> bool:
    """Whether a row is written as no header would be: `Exported by:`, or a sentence above a row that is none."""
    return row.cells[0].endswith(":") or (_is_prose(row, splitter) and not _is_prose(following, splitter))


def _either(row: Row, following: Row, splitter: Splitter, otherwise: str) -> UsageError:
    return UsageError(
        f"{splitter.source}, line {row.line} can be read in two ways: {shown(row)} is the header, or it is a title and "
        f"the header is {shown(following)} on line {following.line}. If it is a title, remove it. If it is the "
        f"header, {otherwise}."
    )


def refuse_commented_names(comment: Row, header: Row, splitter: Splitter) -> None:
    """numpy and others write the header as a comment, `# name,age`, and the first row must not take its place."""
    names = splitter.cells_of(comment.text.strip().lstrip("# "))
    if len(names) == len(header.cells) > 1 and names != header.cells:
        are_names = all(name and not is_data(name) and len(name.split()) <= 3 for name in names)
        if are_names and (_is_prose(header, splitter) or not _is_prose(comment, splitter)):
            raise UsageError(
                f"{splitter.source}, line {comment.line} can be read in two ways: {shown(comment)} is the header, or "
                f"it is a comment and the header is {shown(header)}. If it is the header, remove its #. If it is a "
                "comment, remove the line."
            )


def is_values(header: Row, below: Sequence[Row]) -> bool:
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


def shown(row: Row) -> str:
    return f"`{show_text(row.text.strip()[:80])}`"
