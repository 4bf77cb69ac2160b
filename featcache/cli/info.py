"""`featcache info`: what a cache holds, how it was built, and how far its nodes are."""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Iterator
from typing import Any

import click

from featcache.cli.options import cache_argument
from featcache.storage import open_store
from featcache.units import show_count, show_duration, show_size, show_text

_LEAVES, _VALUES = 40, 5  # shown of a feature, and of a tag


@click.command()
@cache_argument
@click.option("--json", "as_json", is_flag=True, help="Print it all as one JSON object.")
@click.option("--failures", is_flag=True, help="List every failure, with its key, input and traceback.")
def info(cache: str, storage_options: dict[str, Any] | None, as_json: bool, failures: bool) -> None:
    """Describe a cache: its features, tags, job, failures and running nodes."""
    from featcache.ledger.info import Overview

    overview = Overview(open_store(cache, storage_options))
    facts = overview.facts()
    if failures and not as_json:
        lines = overview.failure_lines()
    else:
        facts["tags"] = _tags(cache, storage_options) if overview.served else {}
        facts |= {"failed": overview.failure_rows()} if failures else {}
        lines = (
            iter([json.dumps(facts, indent=2)])
            if as_json
            else _lines(facts, overview.cause_lines(), bool(overview.served))
        )
    for line in lines:
        click.echo(line)


def common_values(column: Any, limit: int) -> tuple[list[tuple[Any, int]], int]:
    """The most common values with their counts, and how many different ones there are."""
    import pyarrow.compute as pc

    counted = pc.value_counts(column.unify_dictionaries())
    top = counted.take(pc.array_sort_indices(counted.field("counts"), order="descending")[:limit])
    return [(row["values"], row["counts"]) for row in top.to_pylist()], len(counted)


def _tags(cache: str, storage_options: dict[str, Any] | None) -> dict[str, Any]:
    import pyarrow.compute as pc

    import featcache as fc

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the cache is partial, which is shown anyway
        dataset = fc.open(cache, storage_options=storage_options)
    found = {}
    for name in dataset[:0].tags.column_names[2:]:
        column = dataset.tag(name)
        kind = str(getattr(column.type, "value_type", column.type))
        found[name] = {"type": kind}
        if kind in ("int64", "double"):
            found[name] |= {side: _finite(value) for side, value in pc.min_max(column).as_py().items()}
        # Counting millions of different numbers would take a gigabyte, and tell nothing.
        if kind not in ("int64", "double") or len(pc.unique(column[:100_000])) <= 1000:
            values, distinct = common_values(column, _VALUES)
            found[name] |= {"distinct": distinct, "common": [(_finite(value), count) for value, count in values]}  # type: ignore[dict-item]
    return found


def _finite(value: Any) -> Any:
    return str(value) if isinstance(value, float) and value - value != 0 else value  # JSON has no NaN


def _lines(facts: dict[str, Any], causes: list[str], is_served: bool) -> Iterator[str]:
    state = "complete" if facts["complete"] else "incomplete"
    state += "" if facts["indexed"] else ", not indexed as it stands (run `featcache index`)" * facts["complete"]
    yield f"{facts['path']}: {state}"
    yield from ["fc.open serves the manifest of an earlier build."] if is_served and not facts["indexed"] else []
    yield f"samples   {facts['samples']:,} in {show_count(facts['shards'], 'shard')}, {show_size(facts['bytes'])}"
    if facts["job"] is not None:
        yield f"inputs    {facts['inputs']:,}" + (
            f", {facts['unfinished']:,} unfinished" if facts["unfinished"] else ""
        )
        yield f"job       {show_text(facts['job'])}"
    for name, value in facts["settings"].items():
        yield f"  {show_text(name)} = {show_text(value)}"
    yield "features"
    for name, feature in facts["features"].items():
        yield from _feature_lines(name, feature)
    yield from ["tags"] if facts["tags"] else []
    for name, tag in facts["tags"].items():
        parts = [f"{tag['min']} to {tag['max']}"] if "min" in tag else []
        if "common" in tag and (not parts or tag["common"][0][1] > 1):
            common = ", ".join(f"{show_text(value)[:60]} ({count:,})" for value, count in tag["common"])
            parts.append(f"{show_count(tag['distinct'], 'value')}: {common}" + ", ..." * (tag["distinct"] > _VALUES))
        yield f"  {show_text(name)}  {tag['type']}, {'; '.join(parts)}"
    for word in ("skipped", "failures"):
        if facts[word]:
            yield f"{word:<9} {facts[word]:,}" + " (--failures lists them)" * (word == "failures")
            yield from causes if word == "failures" else (f"  {n:,} × {show_text(why)}" for why, n in facts["skips"])
    if not facts["complete"] or any(node["state"] == "running" for node in facts["nodes"]):
        yield from map(_node_line, facts["nodes"])


def _feature_lines(name: str, feature: dict[str, Any]) -> Iterator[str]:
    ratio = (
        f", {feature['raw_bytes'] / feature['bytes']:.1f}× smaller"
        if feature["raw_bytes"] > feature["bytes"] > 0
        else ""
    )
    stored = f"{show_size(feature['bytes'])} ({', '.join(feature['codecs'])}{ratio})" if feature["codecs"] else ""
    leaves = {path: _leaf(leaf) for path, leaf in feature["leaves"].items()}
    yield "  " + "  ".join(filter(None, [show_text(name), leaves.pop(name, ""), stored]))
    yield from (f"    {show_text(path)}  {text}" for path, text in list(leaves.items())[:_LEAVES])
    if len(leaves) > _LEAVES:
        yield f"    and {len(leaves) - _LEAVES:,} more"


def _leaf(leaf: dict[str, Any]) -> str:
    low, high = leaf["min_shape"], leaf["max_shape"]
    axes = "..." if low is None else ", ".join(str(a) if a == b else f"{a}..{b}" for a, b in zip(low, high))
    if leaf["kind"] in ("array", "list"):
        return f"{'list of ' * (leaf['kind'] == 'list')}{leaf['dtype']} [{axes}]"
    return str(leaf["dtype"] if leaf["kind"] == "scalar" else leaf["kind"])


def _node_line(node: dict[str, Any]) -> str:
    if node["state"] == "not started":
        return f"node {node['rank']:<4} not started"
    text = f"node {node['rank']:<4} {node['state']} on {show_text(node['host'])}: "
    text += f"{node['fraction']:.0%}, {show_count(node['computed'], 'sample')}"
    if node["state"] == "running":
        rate = node["computed"] / max(node["updated"] - node["started"], 1e-3)
        text += f", {rate:,.1f} samples/s, {show_count(node['workers'], 'worker')}, {show_size(node['memory'])}"
    return f"{text}; {show_duration(max(0, time.time() - node['updated']))} ago"
