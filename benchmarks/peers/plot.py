"""The picture on the benchmarks' page: a panel of bars for each measure and workload."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.hosts import Library
from benchmarks.peers.measure import Results
from benchmarks.peers.stores import OURS, PEERS
from benchmarks.peers.tables import STOCK, Column, at_their_best, least
from benchmarks.peers.workloads import SIZES
from benchmarks.report import number

REACH = 3  # An axis ends at so many times the median bar, lest one slow library flatten the others.


def _panel(axes: Axes, libraries: list[Library], column: Column) -> None:
    values = [column.get(library, 0) for library in libraries]
    end = min(max(values), REACH * sorted(values)[len(values) // 2]) or 1
    bars = axes.barh(
        [library.name for library in libraries],
        [min(value, end) for value in values],
        color=["#d95f02" if library in OURS else "#9db4c7" for library in libraries],
        hatch=["///" if value > end else "" for value in values],
        edgecolor="white",
    )
    axes.bar_label(bars, [number(value) if value else "–" for value in values], padding=2, fontsize=8)
    axes.set(xlim=(0, 1.3 * end), xticks=[])
    axes.tick_params(length=0, labelsize=8)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    workloads = [workload for workload in SIZES if at_their_best(results, workload)]
    rows = {
        "Batches, each with its own loader\n(µs a sample)": [at_their_best(results, name) for name in workloads],
        "Batches, all with the stock one\n(µs a sample)": [least(results, STOCK, name) for name in workloads],
        "On disk\n(bytes a sample)": [least(results, ["size"], name) for name in workloads],
    }
    libraries = [one for one in reversed((*OURS, *PEERS)) if any(one in column for column in results.values())]
    figure = Figure(figsize=(2.2 + 2.1 * len(workloads), 2 + 0.2 * len(rows) * len(libraries)), layout="constrained")
    figure.suptitle("Shorter is better. Each library has its better worker count. A hatched bar is cut off.", size=10)
    grid = figure.subplots(len(rows), len(workloads), sharey="row", squeeze=False)
    for (label, columns), panels in zip(rows.items(), grid):
        for workload, column, axes in zip(workloads, columns, panels):
            _panel(axes, libraries, column)
            axes.set_title(workload, loc="left", fontsize=9, fontweight="bold")
        panels[0].set_ylabel(label, fontsize=9)
    figure.align_ylabels()
    figure.savefig(path, dpi=110)
