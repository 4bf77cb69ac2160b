"""Results as Markdown: the targets first, then every library's figures."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from importlib.metadata import version

from benchmarks.peers.adapters import ALL, PEERS, Bare, Featcache, FeatcacheRaw
from benchmarks.peers.measure import Library, Results
from benchmarks.peers.workloads import SIZES, Workload
from benchmarks.report import Target, number, table, targets

# For each measure: what it is called, and its unit.
MEASURES = {
    "batches 0": ("batches of 64, no workers", "µs a sample"),
    "batches 2": ("batches of 64, two workers", "µs a sample"),
    "warm": ("warm random read", "µs"),
    "cold": ("cold random read", "µs"),
    "build": ("two-worker build", "s"),
    "imports aside": ("two-worker build, imports aside", "s"),
    "start": ("import, open and first sample", "s"),
    "size": ("size on disk", "bytes a sample"),
}


def _compare(results: Results, measure: str, workload: str, ours: Library = Featcache) -> Iterator[Target]:
    """featcache against the best peer, as that peer's figure over ours. Nothing, if either was not measured."""
    values = results.get((measure, workload), {})
    peers = [library for library in values if library in PEERS]
    if peers and ours in values:
        best = min(peers, key=values.__getitem__)
        title, unit = MEASURES[measure]
        name = f"{title} ({unit}): {workload}" + (", codec none" if ours is FeatcacheRaw else "")
        yield Target(name, f"{number(values[best])} ({best.name})", values[ours], values[best] / values[ours])


def _speed_targets(results: Results) -> Iterator[Target]:
    goals = {
        "batches 0": dict.fromkeys(SIZES, 2),
        "batches 2": dict.fromkeys(SIZES, 2),
        "warm": {"tiny": 1.5, "vector": 1, "raster": 1.5},
        "cold": dict.fromkeys(SIZES, 1),
        "build": dict.fromkeys(SIZES, 2),
        "imports aside": {},
        "start": {"vector": 2},
    }
    for measure, goal in goals.items():
        for workload in SIZES:
            yield from (row._replace(at_least=goal.get(workload)) for row in _compare(results, measure, workload))
            if (measure, workload) == ("warm", "vector"):
                yield from (row._replace(at_least=1.25) for row in _compare(results, measure, workload, FeatcacheRaw))


def _size_targets(results: Results) -> Iterator[Target]:
    for workload in SIZES:
        for row in _compare(results, "size", workload):
            yield row._replace(ratio=1 / row.ratio, at_most={"vector": 1.1, "raster": 1.1}.get(workload))
            if workload == "tiny":
                shards = results["shards", workload][Featcache]
                ratio = shards / row.featcache / row.ratio
                yield Target(row.measure + ", keys aside", row.baseline, shards, ratio, at_most=1.4)


def _figures(results: Results, measure: str) -> None:
    workloads = [workload for workload in SIZES if (measure, workload) in results]
    columns = [results[measure, workload] for workload in workloads]
    best = [min((value for one, value in column.items() if one is not Bare), default=None) for column in columns]
    rows = []
    for library in ALL:
        if any(library in column for column in columns):
            values = [column.get(library) for column in columns]
            name = "bare write, one process" if library is Bare and measure not in ("warm", "cold") else library.name
            rows.append([name, *(f"**{number(a)}**" if a == b else a for a, b in zip(values, best))])
    if rows:
        title, unit = MEASURES[measure]
        table(["", *workloads], rows, f"{title.capitalize()} ({unit})")


def _growth(results: Results) -> None:
    workloads = [workload for workload in SIZES if ("warm x10", workload) in results]
    rows = []
    for measure in ("batches 0", "batches 2", "warm", "cold", "build", "start"):
        for library in (Featcache, Bare):
            cells = []
            for workload in workloads:
                once, ten = (results.get((f"{measure} x{n}", workload), {}).get(library) for n in (1, 10))
                cells.append(once and f"{number(once)} → {number(ten)} ({ten / once:.2f}×)")
            if any(cells):
                rows.append(["{} ({})".format(*MEASURES[measure]), library.name, *cells])
    if rows:
        table(["measure", "", *workloads], rows, "At ten times the samples")


def show_results(results: Results) -> None:
    if rows := list(_speed_targets(results)):
        targets(rows, "Speed: the fastest peer's time over featcache's")
    if rows := list(_size_targets(results)):
        targets(rows, "Size: featcache's over the smallest peer's")
    for measure in MEASURES:
        _figures(results, measure)
    _growth(results)


def show_setup(libraries: Collection[Library], workloads: Collection[Workload]) -> None:
    rows = []
    for one in libraries:
        name = f"{one.name} {version(one.package)}" if one in PEERS and one.package else one.name
        rows.append([name, " ".join(inspect.cleandoc(one.__doc__).split())])
    table(["", "configuration"], rows, "Configurations")
    rows = [[one.name, f"{len(one):,}", len(one.fields), f"{one.sample_bytes:,}"] for one in workloads]
    if rows:
        table(["workload", "samples", "fields", "bytes a sample"], rows)
