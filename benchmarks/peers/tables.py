"""The warm results as Markdown: featcache beside the best peer, every library's figures, and the targets."""

from __future__ import annotations

import inspect
import statistics
from collections.abc import Collection, Iterable, Iterator
from importlib.metadata import version

from benchmarks.peers.adapters import Featcache, FeatcacheRaw, Release1
from benchmarks.peers.floors import BareBatches
from benchmarks.peers.hosts import Library
from benchmarks.peers.measure import OURS_0, OURS_2, ROUNDS, STOCK_0, STOCK_2, Measure, Results
from benchmarks.peers.stores import ALL, PEERS, GzipPickles
from benchmarks.peers.workloads import SIZES, Workload
from benchmarks.report import Target, number, table, targets

Column = dict[Library, float]
STOCK, OURS = (STOCK_0, STOCK_2), (OURS_0, OURS_2)


def least(results: Results, measures: Iterable[Measure], workload: str) -> Column:
    """Each library's lowest figure among these measures, such as that of its better worker count."""
    columns = [results.get((measure, workload), {}) for measure in measures]
    figures = {library: [column[library] for column in columns if library in column] for library in ALL}
    return {library: min(values) for library, values in figures.items() if values}


def at_their_best(results: Results, workload: str) -> Column:
    """Each library with the loader that its users have, at its better worker count."""
    peers = {library: value for library, value in least(results, STOCK, workload).items() if library in PEERS}
    return peers | {library: value for library, value in least(results, OURS, workload).items() if library not in PEERS}


def best_peer(column: Column, among: Collection[Library] = PEERS) -> Library | None:
    return min((library for library in column if library in among), key=column.__getitem__, default=None)


def _workloads(results: Results) -> list[str]:
    return [workload for workload in SIZES if any(workload == name for _, name in results)]


def show_summary(results: Results) -> None:
    def ours(*measures: Measure) -> list[object]:
        return [least(results, measures, workload).get(Featcache) for workload in _workloads(results)]

    def peer(*measures: Measure) -> list[object]:
        columns = (least(results, measures, workload) for workload in _workloads(results))
        return [(best := best_peer(column)) and f"{number(column[best])} ({best.name})" for column in columns]

    rows = [
        ["**Batches**, µs a sample", "featcache, with its loader", *ours(*OURS)],
        ["", "featcache's format alone, with the stock DataLoader", *ours(*STOCK)],
        ["", "the fastest peer, with the stock DataLoader", *peer(*STOCK)],
        ["**Batches from two workers**", "the fastest peer, with the stock DataLoader", *peer(STOCK_2)],
        ["", "the fastest peer, with featcache's loader", *peer(OURS_2)],
        ["", "featcache, with its loader", *ours(OURS_2)],
        ["**One random read**, µs", "featcache", *ours("single")],
        ["", "the fastest peer", *peer("single")],
        ["**On disk**, bytes a sample", "featcache", *ours("size")],
        ["", "the smallest peer", *peer("size")],
    ]
    table(["", "", *_workloads(results)], rows)
    if starts := results.get(("start", "vector")):
        said = ", ".join(f"{number(value)} s with {library.name}" for library, value in starts.items())
        print(f"From the interpreter's start, the first sample takes {said}.\n")


def _figures(results: Results, title: str, *measures: Measure) -> None:
    """A cell has one figure for each measure."""
    rows = []
    for library in ALL:
        cells = [[results.get((one, name), {}).get(library) for one in measures] for name in _workloads(results)]
        if any(map(any, cells)):
            texts = (" / ".join(number(value) if value else "–" for value in cell) for cell in cells)
            rows.append([library.name, *texts])
    if rows:
        table(["", *_workloads(results)], rows, title)


def show_every_library(results: Results, spreads: Collection[float]) -> None:
    if spreads:
        alone, two = ("{} rounds of at least {} s and {} batches".format(*plan) for plan in ROUNDS.values())
        print(
            f"A figure for batches is a median from the middle of one endless shuffled epoch: of {alone} with no "
            f"workers, and of {two} with two. The libraries take turns. Batches that workers made in advance do not "
            "count. "
            "For half of the figures, the fastest and the slowest round are within "
            f"{statistics.median(spreads):.0%} of each other.\n"
        )
    _figures(results, "The stock DataLoader: µs a sample with no workers / with two", *STOCK)
    _figures(results, "featcache's loader: µs a sample with no workers / with two", *OURS)
    _figures(results, "One random read, µs", "single")
    _figures(results, "On disk, bytes a sample", "size")


def show_setup(libraries: Collection[Library], workloads: Collection[Workload]) -> None:
    rows = []
    for one in libraries:
        name = f"{one.name} {version(one.package)}" if one in PEERS and one.package else one.name
        rows.append([name, " ".join(inspect.cleandoc(one.__doc__).split())])
    table(["", "configuration"], rows, "Configurations")
    rows = [[one.name, f"{len(one):,}", len(one.fields), f"{one.sample_bytes:,}"] for one in workloads]
    table(["workload", "samples", "fields", "bytes a sample"], rows)


def against(
    measure: str,
    column: Column,
    at_least: float | None,
    among: Collection[Library] = PEERS,
    ours: Library = Featcache,
) -> Iterator[Target]:
    """The best of some libraries' figures over featcache's. Nothing, if either was not measured."""
    if (best := best_peer(column, among)) and ours in column:
        theirs = f"{number(column[best])} ({best.name})"
        yield Target(measure, theirs, column[ours], column[best] / column[ours], at_least)


def _targets(results: Results, name: str) -> Iterator[Target]:
    alone = least(results, [STOCK_0], name) | least(results, [OURS_0], name)
    yield from against(f"{name}: batches, no workers", alone, 2 if name == "raster" else 1.5)
    yield from against(f"{name}: batches, no workers", alone, {"vector": round(53 / 30, 2)}.get(name), [Release1])
    yield from against(f"{name}: the bare loop in featcache's place", alone, None, ours=BareBatches)
    yield from against(f"{name}: the bare loop in featcache's place", alone, None, [Release1], BareBatches)
    yield from against(f"{name}: batches, each at its best", at_their_best(results, name), None)
    single = least(results, ["single"], name)
    yield from against(f"{name}: one read", single, {"tiny": 1.5, "vector": 1, "raster": 1.5}.get(name))
    if name == "vector":
        yield from against(f"{name}: one read, codec none", single, 1.25, ours=FeatcacheRaw)
        yield from against(f"{name}: one read", single, 5, [GzipPickles])
        yield from against("s to the first sample", least(results, ["start"], name), 2)
    sizes, measure = least(results, ["size"], name), f"{name}: bytes a sample"
    if name == "tiny":
        sizes, measure = sizes | least(results, ["shards"], name), f"{measure}, keys aside"
    for row in against(measure, sizes, None):
        yield row._replace(ratio=1 / row.ratio, at_most={"tiny": 1.4, "vector": 1.1, "raster": 1.1}.get(name))


def show_targets(results: Results) -> None:
    targets(row for workload in _workloads(results) for row in _targets(results, workload))
