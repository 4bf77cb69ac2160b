"""The picture on the benchmarks' page: a panel of bars for each measure and workload."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers.adapters import ALL, OURS, Bare
from benchmarks.peers.measure import Results
from benchmarks.peers.tables import MEASURES
from benchmarks.peers.workloads import SIZES
from benchmarks.report import number

SHOWN = ("batches 0", "batches 2", "warm", "build")
REACH = 4  # An axis ends at so many times the median bar, lest one slow library flatten the others.


def draw(results: Results, path: Path) -> None:
    measures = [measure for measure in SHOWN if any((measure, workload) in results for workload in SIZES)]
    workloads = [workload for workload in SIZES if any((measure, workload) in results for measure in measures)]
    if not measures:
        return
    heights = [len(results[measure, workloads[0]]) + 1 for measure in measures]
    figure = Figure(figsize=(2.2 + 2.6 * len(workloads), 1 + 0.25 * sum(heights)), layout="constrained")
    figure.suptitle("Shorter is faster. A hatched bar is cut off.", fontsize=10)
    grid = figure.subplots(len(measures), len(workloads), sharey="row", squeeze=False, height_ratios=heights)
    for measure, row in zip(measures, grid):
        for workload, axes in zip(workloads, row):
            libraries = [library for library in reversed(ALL) if library in results[measure, workload]]
            values = [results[measure, workload][library] for library in libraries]
            end = min(max(values), REACH * sorted(values)[len(values) // 2])
            bars = axes.barh(
                ["bare pread or write" if library is Bare else library.name for library in libraries],
                [min(value, end) for value in values],
                color=["#d95f02" if one in OURS else "#333333" if one is Bare else "#9db4c7" for one in libraries],
                hatch=["///" if value > end else "" for value in values],
                edgecolor="white",
            )
            axes.bar_label(bars, [number(value) for value in values], padding=2, fontsize=8)
            axes.set(xlim=(0, 1.25 * end), xticks=[])
            axes.tick_params(length=0, labelsize=8)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.set_title(workload, loc="left", fontsize=9, fontweight="bold")
        row[0].set_ylabel("{}\n({})".format(*MEASURES[measure]), fontsize=9)
    figure.align_ylabels()
    figure.savefig(path, dpi=110)
