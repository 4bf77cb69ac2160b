"""The picture on the benchmarks' page: a panel of bars for each measure and workload."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.adapters import Featcache
from benchmarks.peers.measure import OURS_2, Results
from benchmarks.peers.stores import PEERS
from benchmarks.peers.tables import STOCK, Column, at_their_best, least
from benchmarks.peers.workloads import SIZES
from benchmarks.report import number

Bars = dict[str, float]
REACH = 3  # An axis ends at so many times the median bar, lest one slow library flatten the others.


def _bars(column: Column) -> Bars:
    return {library.name: column[library] for library in (Featcache, *PEERS) if library in column}


def _best(results: Results, workload: str) -> Bars:
    bars = _bars(at_their_best(results, workload))
    if stock := least(results, STOCK, workload).get(Featcache):
        bars["featcache, stock DataLoader"] = stock
    return bars


def _panel(axes: Axes, names: list[str], figures: Bars) -> None:
    values = [figures.get(name, 0) for name in names]
    end = min(max(values), REACH * sorted(values)[len(values) // 2]) or 1
    bars = axes.barh(
        names,
        [min(value, end) for value in values],
        color=["#d95f02" if name.startswith(Featcache.name) else "#9db4c7" for name in names],
        hatch=["///" if value > end else "" for value in values],
        edgecolor="white",
    )
    axes.bar_label(bars, [number(value) if value else "–" for value in values], padding=2, fontsize=8)
    axes.set(xlim=(0, 1.35 * end), xticks=[], ylim=(len(names) - 0.4, -0.6))
    axes.tick_params(length=0, labelsize=8)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    workloads = [workload for workload in SIZES if at_their_best(results, workload)]
    rows = {
        "Batches, each at its best\n(µs a sample)": [_best(results, name) for name in workloads],
        "All in featcache's loader, with\ntwo workers (µs a sample)": [
            _bars(least(results, [OURS_2], name)) for name in workloads
        ],
        "On disk\n(bytes a sample)": [_bars(least(results, ["size"], name)) for name in workloads],
    }
    figure = Figure(figsize=(2.4 + 2.1 * len(workloads), 7.5), layout="constrained")
    figure.suptitle("Shorter is better. A hatched bar is cut off.", size=10)
    grid = figure.subplots(len(rows), len(workloads), sharey="row", squeeze=False)
    for (label, columns), panels in zip(rows.items(), grid):
        names = list(dict.fromkeys(name for column in columns for name in column))
        names.sort(key=lambda name: not name.startswith(Featcache.name))
        for workload, column, axes in zip(workloads, columns, panels):
            _panel(axes, names, column)
            axes.set_title(workload, loc="left", fontsize=9, fontweight="bold")
        panels[0].set_ylabel(label, fontsize=9)
    figure.align_ylabels()
    figure.savefig(path, dpi=110)
