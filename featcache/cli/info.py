"""`featcache info`: what a cache holds, how it was built, and how far its nodes are."""

from __future__ import annotations

import json
import math
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypedDict

import click

from featcache.cli.options import Json, cache_argument
from featcache.storage import open_store
from featcache.units import show_count, show_duration, show_size, show_some, show_text

if TYPE_CHECKING:
    import pyarrow as pa

    from featcache.draw.values import Tag
    from featcache.ledger.upkeep.facts import CacheFacts, FeatureFacts, LeafFacts, NodeFacts, SourceFacts

_LEAVES = 40  # shown of a feature
_VALUES = 5  # shown of a tag
_SOURCES = 20  # names of each kind that a feature was built from; --json has all


class TagFacts(TypedDict, total=False):
    """A tag, as `--json` prints it. Only numbers have a range, and those with many values are not counted."""

    type: str
    min: Tag | None
    max: Tag | None
    distinct: int
    common: list[tuple[Tag | None, int]]  # values, with their counts


@click.command()
@cache_argument
@click.option("--json", "as_json", is_flag=True, help="Print it all as one JSON object.")
@click.option("--failures", is_flag=True, help="List every failure, with its key, input and traceback.")
def info(cache: str, storage_options: dict[str, Json] | None, as_json: bool, failures: bool) -> None:
    """Describe a cache: its features, tags, job, failures and running nodes."""
    from featcache.ledger.upkeep.info import Overview

    overview = Overview(open_store(cache, storage_options))
    facts = overview.facts()
    if failures and not as_json:
        lines = overview.failure_lines()
    else:
        tags = _tags(cache, storage_options) if overview.served else {}
        if as_json:
            failed = {"failed": overview.failure_rows()} if failures else {}
            click.echo(json.dumps({**facts, "tags": tags, **failed}, indent=2))
            return
        lines = _lines(facts, tags, overview.cause_lines(), bool(overview.served))
    for line in lines:
        click.echo(line)


def common_values(column: pa.ChunkedArray, limit: int) -> tuple[list[tuple[Tag | None, int]], int]:
    """The most common values with their counts, and how many different ones there are."""
    import pyarrow.compute as pc

    counted = pc.value_counts(column.unify_dictionaries())
    top = counted.take(pc.array_sort_indices(counted.field("counts"), order="descending")[:limit])
    return [(row["values"], row["counts"]) for row in top.to_pylist()], len(counted)


def _tags(cache: str, storage_options: dict[str, Json] | None) -> dict[str, TagFacts]:
    import featcache as fc

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the cache is partial, which is shown anyway
        dataset = fc.open(cache, storage_options=storage_options)
    names = dataset[:0].tags.column_names[2:]  # after `key` and `input`
    return {name: _tag_facts(dataset.tag(name)) for name in names}


def _tag_facts(column: pa.ChunkedArray) -> TagFacts:
    import pyarrow.compute as pc

    facts = TagFacts(type=str(getattr(column.type, "value_type", column.type)))
    is_number = facts["type"] in ("int64", "double")
    if is_number:
        extremes = pc.min_max(column).as_py()
        facts["min"] = _finite(extremes["min"])
        facts["max"] = _finite(extremes["max"])
    # Counting millions of different numbers would take a gigabyte, and tell nothing.
    if not is_number or len(pc.unique(column[:100_000])) <= 1000:
        values, facts["distinct"] = common_values(column, _VALUES)
        facts["common"] = [(_finite(value), count) for value, count in values]
    return facts


def _finite(value: Tag | None) -> Tag | None:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN


def _lines(facts: CacheFacts, tags: dict[str, TagFacts], causes: list[str], is_served: bool) -> Iterator[str]:
    state = "complete" if facts["complete"] else "incomplete"
    running = sum(node["state"] == "running" for node in facts["nodes"])
    if running:
        state += f", with {show_count(running, 'node')} running (listed last)"
    elif facts["complete"] and not facts["indexed"]:
        state += ", not indexed as it stands (run `featcache index`)"
    yield f"{facts['path']}: {state}"
    if facts["partial"]:
        yield f"fc.open serves a partial manifest, of {show_count(facts['served'], 'sample')}."
    elif is_served and not facts["indexed"]:
        yield "fc.open serves the manifest of an earlier build."
    yield f"samples   {facts['samples']:,} in {show_count(facts['shards'], 'shard')}, {show_size(facts['bytes'])}"
    if facts["copy"]:
        yield "job       none: this is a copy"
    if facts["job"] is not None:
        unfinished = f", {facts['unfinished']:,} unfinished" if facts["unfinished"] else ""
        yield f"inputs    {facts['inputs']:,}{unfinished}"
        yield f"job       {show_text(facts['job'])}"
    for name, value in facts["settings"].items():
        yield f"  {show_text(name)} = {show_text(value)}"
    for producer in facts["built_from"]:
        yield from _source_lines(producer)
    yield "features"
    for name, feature in facts["features"].items():
        yield from _feature_lines(name, feature)
    if tags:
        yield "tags"
        yield from (_tag_line(name, tag) for name, tag in tags.items())
    if facts["skipped"]:
        yield f"skipped   {facts['skipped']:,}"
        yield from (f"  {count:,} × {show_text(why)}" for why, count in facts["skips"])
    if facts["failures"]:
        yield f"failures  {facts['failures']:,} (--failures lists them)"
        yield from causes
    if not facts["complete"] or running:
        yield from map(_node_line, facts["nodes"])


def _tag_line(name: str, tag: TagFacts) -> str:
    parts = [f"{tag['min']} to {tag['max']}"] if "min" in tag else []
    # Where no number occurs twice, the range alone is shown.
    if "common" in tag and (not parts or any(count > 1 for _, count in tag["common"])):
        common = ", ".join(f"{show_text(value)[:60]} ({count:,})" for value, count in tag["common"])
        more = ", ..." if tag["distinct"] > _VALUES else ""
        parts.append(f"{show_count(tag['distinct'], 'value')}: {common}{more}")
    return f"  {show_text(name)}  {tag['type']}, {'; '.join(parts)}"


def _source_lines(producer: SourceFacts) -> Iterator[str]:
    def spelled(values: dict[str, list[str]], between: str) -> list[str]:
        """A digest tells a person nothing, except that there were several."""
        shown = {name: [text for text in texts if not text.startswith("#")] for name, texts in values.items()}
        return [
            f"{name}{between}{' or '.join(shown[name][:4])}"
            if shown[name]
            else name + f" ({len(texts)} different)" * (len(texts) > 1)
            for name, texts in values.items()
        ]

    parts = {
        "version": [producer["version"]] if producer["version"] else [],
        "code": producer["code"],
        "values": spelled(producer["values"], " = "),
        "libraries": spelled(producer["libraries"], " "),
        "since": producer["changed_since"],
        "kept": ["results from before a change were kept with --keep"] if producer["kept"] else [],
        "unknown": ["some samples are from an earlier release, which did not record this"]
        if producer["unrecorded"]
        else [],
        "MIXED": [f"its nodes differ in {reason}" for reason in producer["conflicts"]],
    }
    if any(parts.values()):
        yield "built from" if producer["feature"] is None else f"{show_text(producer['feature'])} built from"
    yield from (f"  {title:<10}{show_some(names, limit=_SOURCES)}" for title, names in parts.items() if names)


def _feature_lines(name: str, feature: FeatureFacts) -> Iterator[str]:
    is_smaller = feature["raw_bytes"] > feature["bytes"] > 0
    ratio = f", {feature['raw_bytes'] / feature['bytes']:.1f}× smaller" if is_smaller else ""
    stored = f"{show_size(feature['bytes'])} ({', '.join(feature['codecs'])}{ratio})" if feature["codecs"] else ""
    leaves = {path: _leaf(leaf) for path, leaf in feature["leaves"].items()}
    yield "  " + "  ".join(filter(None, [show_text(name), leaves.pop(name, ""), stored]))
    yield from (f"    {show_text(path)}  {text}" for path, text in list(leaves.items())[:_LEAVES])
    if len(leaves) > _LEAVES:
        yield f"    and {len(leaves) - _LEAVES:,} more"


def _leaf(leaf: LeafFacts) -> str:
    from featcache.format.schema import describe

    return describe(leaf["kind"], leaf["dtype"], leaf["min_shape"], leaf["max_shape"])


def _node_line(node: NodeFacts) -> str:
    if node["state"] == "not started":
        return f"node {node['rank']:<4} not started"
    name = f"node {node['rank']:<4}" if node["num_nodes"] else "elastic  "
    text = f"{name} {node['state']} on {show_text(node['host'])} (pid {node['pid']}): "
    text += f"{show_count(node['computed'], 'sample')} computed by this node"
    if node["state"] == "running":
        if node["fraction"]:  # else it is not known yet
            text += f", at {node['fraction']:.0%} of the work that was left when it began"
        rate = node["computed"] / max(node["updated"] - node["started"], 1e-3)
        text += f", {rate:,.1f} samples/s, {show_count(node['workers'], 'worker')}, {show_size(node['memory'])}"
    return f"{text}; {show_duration(max(0, time.time() - node['updated']))} ago"
