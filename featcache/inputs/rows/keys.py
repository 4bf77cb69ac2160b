"""A row's key: the value of one of its columns, or its number."""

from __future__ import annotations

import datetime
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Union

from featcache.errors import Error, UsageError
from featcache.format.tags import check_key
from featcache.job.api import Skip
from featcache.job.blocks import NO_TAGS, Deferred, KeyedRow, Skipped, at_hand
from featcache.units import show_some

KeyColumn = Union[str, int, None]


class Keying(NamedTuple):
    column: KeyColumn
    prefix: str = ""  # of row numbers: a file's name and a slash

    def check(self, columns: Sequence[object] | None, source: str) -> None:
        if self.column is not None and columns is not None and self.column not in columns:
            raise UsageError(
                f"{source} has no column {self.column!r} to take keys from. It has: {show_some(columns, limit=30)}."
            )

    def keyed(self, rows: Iterable[object], start: int) -> Iterator[KeyedRow]:
        """A row whose key cannot be had fails under its number."""
        column, prefix = self
        for number, row in enumerate(rows, start):
            key = None
            if column is not None and type(row) is not Skipped:
                try:
                    row = at_hand(row)
                    key = key_text(_cell(row, column), column)
                except Skip as skip:
                    row = Skipped(str(skip))
                except Exception as error:
                    row = Deferred.failing(error)
            yield f"{prefix}{number}" if key is None else key, NO_TAGS, row


def _cell(row: Any, column: str | int) -> object:
    try:
        return row[column] if isinstance(row, Mapping) or isinstance(column, int) else getattr(row, column)
    except (LookupError, AttributeError, TypeError):
        has = f"It has: {show_some(list(row), limit=30)}." if isinstance(row, Mapping) else ""
        raise Error(
            f"The row has no {column!r} to take its key from. {has or f'It is a {type(row).__name__}.'}"
        ) from None


def key_text(value: Any, column: KeyColumn) -> str:
    if type(value) is not str:
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if isinstance(value, bytes):
            value = value.decode("utf-8", "backslashreplace").strip()
        elif isinstance(value, (datetime.date, datetime.time)) and value == value:
            value = value.isoformat()
        elif isinstance(value, (str, int, uuid.UUID)) and not isinstance(value, bool):
            value = str(value)
    if isinstance(value, float) and value.is_integer():
        raise Error(
            f"The row's {column!r} is the float {value!r}, but a key must be an integer or text. Convert the column "
            "to integers. pandas turns it into floats when one value is missing."
        )
    if not isinstance(value, str) or not value:
        raise Error(
            f"The row's {column!r} is {value!r:.80}, but a key must be a whole number or text that is not empty. "
            "Correct the row, or take the keys from another column."
        )
    return check_key(value)
