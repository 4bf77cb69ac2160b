"""How a notebook shows a Dataset: its features, and its first samples with their tags."""

from __future__ import annotations

import html
import reprlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from featcache.dataset import stored
from featcache.errors import Error
from featcache.format.schema import describe
from featcache.units import show_some, show_text

if TYPE_CHECKING:
    from featcache.dataset.dataset import Dataset

_SAMPLES = 3
_LEAVES = 40
_COLUMNS = 12


def as_html(dataset: Dataset) -> str:
    """The samples are shown as they are stored, so looking runs no transform and draws no random number."""
    parts = [f"<p><code>{html.escape(repr(dataset))}</code></p>"]
    try:
        leaves = [
            (".".join("[]" if step is None else show_text(step) for step in path), describe(*leaf))
            for path, leaf in dataset.schema.items()
        ]
        if len(leaves) > _LEAVES:
            leaves[_LEAVES:] = [("…", f"{len(leaves) - _LEAVES:,} more")]
        parts.append(_table(["feature", "holds"], leaves))
        first = stored.all_stored(dataset)[:_SAMPLES]
        samples = list(first)
        names = [name for name in dict.fromkeys(name for sample in samples for name in sample) if name != "key"]
        names = names[:_COLUMNS]
        rows = [
            [show_text(first.key(index)), *(_brief(sample[name]) if name in sample else "" for name in names)]
            for index, sample in enumerate(samples)
        ]
        tags = dataset._chain.tag_names[:_COLUMNS]
        for name in tags:
            for row, value in zip(rows, first.tag(name).to_pylist()):
                row.append(_brief(value))
        parts.append(_table(["key", *names, *(f"{name} (tag)" for name in tags)], rows))
    except Error as error:
        parts.append(f"<p>{html.escape(str(error))}</p>")
    return "\n".join(parts)


def _brief(value: object) -> str:
    if shape := getattr(value, "shape", None):
        return f"{getattr(value, 'dtype', '')} {list(shape)}"
    if isinstance(value, Mapping):
        return "{" + show_some(list(value)) + "}"
    return str(value) if hasattr(value, "dtype") else reprlib.repr(value)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def line(cells: Iterable[str], tag: str) -> str:
        inner = "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{inner}</tr>"

    return "\n".join(["<table>", line(header, "th"), *(line(row, "td") for row in rows), "</table>"])
