"""`featcache show`: one sample, as a tree and as a picture."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import click

from featcache.cli.options import Json, cache_argument
from featcache.errors import Error, UsageError
from featcache.storage import open_store
from featcache.storage.secrets import public_url
from featcache.units import show_command, show_count, show_text

if TYPE_CHECKING:
    from featcache.draw.values import Branch, Features, Tags, Value
    from featcache.format.chunks.values import Path

CHILDREN = 40  # shown of a dict; of a list, a fifth as many
VALUES = 8  # an array up to this size is shown whole
CHARACTERS = 200


@click.command()
@cache_argument
@click.argument("key", required=False)
@click.option("--index", type=int, metavar="N", help="Show the sample at this place, from 0; -1 is the last.")
@click.option("--png", metavar="FILE", help="Also draw the sample into this file.")
def show(
    cache: str, storage_options: dict[str, Json] | None, key: str | None, index: int | None, png: str | None
) -> None:
    """Print a sample as a tree, and with --png draw it. Without KEY or --index, the first sample is shown."""
    import featcache as fc

    if key is not None and index is not None:
        raise UsageError("Give a KEY or --index, not both.")
    dataset = fc.open(cache, storage_options=storage_options)
    if not len(dataset):
        raise Error("The cache holds no samples. `featcache info` says what its build did.")
    if key is None:
        index = index or 0
        if not -len(dataset) <= index < len(dataset):
            raise UsageError(f"--index is {index}, but the samples are numbered from 0 to {len(dataset) - 1}.")
        view = dataset.subset([index % len(dataset)])
    else:
        try:
            view = dataset.subset([key])
        except KeyError:
            left_out = _why_absent(cache, storage_options, key)
            hint = f"For a place in the cache, write --index {key}." if key.isdigit() else "Or give --index N."
            example = show_text(dataset.key(0))
            raise Error(f"No sample has the key {show_text(key)}. Keys look like {example}. {hint}{left_out}") from None
    sample, tags = view[0], view.tags.to_pylist()[0]
    key, source = tags.pop("key"), tags.pop("input")
    tags = {name: value for name, value in tags.items() if value is not None}

    click.echo(f"key    {show_text(key)}\ninput  {show_text(source)}")
    if tags:
        click.echo("tags   " + ", ".join(f"{show_text(name)}={_short(value)}" for name, value in tags.items()))
    # A bfloat16 array is read as float32, so only the schema knows.
    halves = {path for path, leaf in dataset.schema.items() if leaf.dtype == "bfloat16"}
    rows = list(_tree(sample, "", (), halves))
    width = min(max((len(name) for name, _ in rows), default=0), 48)
    for name, summary in rows:
        click.echo(f"{name:<{width}}  {summary}".rstrip())
    if png is not None:
        _draw(sample, str(key), tags, png)


def _why_absent(cache: str, storage_options: dict[str, Json] | None, key: str) -> str:
    """Raises if the sample failed. Otherwise, a sentence for the case that it may have been skipped."""
    from featcache.ledger.upkeep.info import Overview

    overview = Overview(open_store(cache, storage_options))
    for failure in overview.failures():
        if key == (failure.input if failure.key is None else failure.key):
            command = show_command("info", public_url(cache), "--failures")
            raise Error(
                f"{show_text(key)} is not in the cache, because it failed: {show_text(failure.cause.line)}\n"
                f"`{command}` has the traceback."
            ) from None
    if not (skipped := overview.skipped):
        return ""
    return f" The job skipped {show_count(skipped, 'sample')}, so it may be among those: `featcache info` says why."


def _draw(sample: Features, key: str, tags: Tags, path: str) -> None:
    try:
        from featcache.draw.picture import draw
    except ModuleNotFoundError as error:
        raise UsageError(f'--png needs {error.name}. In featcache\'s folder, run: pip install ".[plot]"') from None
    picture = draw(sample, key, tags)
    try:
        with open(path, "wb") as file:
            file.write(picture)
    except OSError as error:
        raise Error(
            f"Cannot write {show_text(path)}: {error.strerror}. Give --png a file in a folder that exists."
        ) from None
    click.echo(f"Drew {show_text(path)}", err=True)


def _tree(node: Branch | Features, indent: str, path: Path, halves: set[Path]) -> Iterator[tuple[str, str]]:
    """A row for each descendant: its branch and name, and what it holds."""
    children: Iterable[tuple[str, str | int | None, Value]]  # the name to show, the step in the schema, the child
    if isinstance(node, Mapping):
        children = ((show_text(key), key, child) for key, child in node.items())
        limit = CHILDREN if path else len(node)  # every feature is shown
    else:
        children = ((f"[{place}]", None, child) for place, child in enumerate(node))
        limit = CHILDREN // 5
    for place, (label, step, child) in enumerate(itertools.islice(children, limit)):
        last = place == len(node) - 1
        name = indent + ("└─ " if last else "├─ ") + label
        below = (*path, step)
        if not isinstance(child, (dict, list, tuple)):
            yield name, _describe(child, below in halves)
        elif isinstance(child, dict) or any(hasattr(part, "shape") or _is_container(part) for part in child):
            yield name, "" if child and isinstance(child, dict) else f"{type(child).__name__} of {len(child):,}"
            yield from _tree(child, indent + ("   " if last else "│  "), below, halves)
        else:
            parts = [_short(part, 40) for part in child[:VALUES]]
            if len(child) > VALUES:
                parts.append("…")
            yield name, f"{type(child).__name__} of {len(child):,}  {', '.join(parts)}"
    if len(node) > limit:
        yield f"{indent}└─ …", f"{len(node) - limit:,} more"


def _is_container(value: Value) -> bool:
    return isinstance(value, (dict, list, tuple))


def _describe(value: Value, is_bfloat16: bool) -> str:
    import numpy as np

    if not isinstance(value, (np.ndarray, np.generic)):
        return "None" if value is None else f"{type(value).__name__}  {_short(value)}"
    array = np.asarray(value)
    head = ("bfloat16" if is_bfloat16 else array.dtype.name) + (f" {array.shape}" if array.ndim else "")
    if array.size <= VALUES:
        return f"{head}  {', '.join(map(_short, array.ravel().tolist()))}"
    if array.dtype == bool:
        return f"{head}  {np.count_nonzero(array):,} of {array.size:,} true"
    finite = array[np.isfinite(array)]
    facts = []
    if finite.size:
        with np.errstate(over="ignore"):
            mean = finite.mean(dtype=np.float64)
        facts = [f"{_short(finite.min().item())} to {_short(finite.max().item())}", f"mean {mean:.4g}"]
    for count, name in ((np.isnan(array).sum(), "NaN"), (np.isinf(array).sum(), "inf")):
        if count:
            facts.append(f"{count:,} {name}")
    return f"{head}  {', '.join(facts)}"


def _short(value: Value, limit: int = CHARACTERS) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, (str, bytes)) and len(value) > limit:
        return f"{value[:limit]!r}… ({show_count(len(value), 'character' if isinstance(value, str) else 'byte')})"
    if isinstance(value, int) and value.bit_length() > 4 * limit:  # Python refuses to print very long ones
        return f"a number of {value.bit_length():,} bits"
    return repr(value)  # which escapes control characters
