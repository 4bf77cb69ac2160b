"""What every benchmark shares: its arguments, its work folder, interleaved timing and Markdown tables.

A benchmark has two outputs. What it prints, with `table` and `comparisons`, becomes its section of the manual, and is
for a user: measured figures and their method. Progress and `targets` go to stderr, for whoever works on the speed.
"""

from __future__ import annotations

import argparse
import contextlib
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Callable, NamedTuple, NoReturn, TextIO, TypeVar

ROOT = Path(__file__).resolve().parent.parent
Name = TypeVar("Name")
FIRST_RELEASE = ROOT / "benchmarks/work/release1"
DETAILS = "<!-- details -->"
SKIPPED = 77  # the exit status of a benchmark that cannot be run here


def arguments(description: str | None) -> argparse.ArgumentParser:
    """A parser with `--quick`, which every benchmark takes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a small run that checks the benchmark, not the speed")
    return parser


@contextlib.contextmanager
def work_folder(topic: str) -> Iterator[Path]:
    """An empty `benchmarks/work/<topic>/`, removed afterwards."""
    folder = ROOT / "benchmarks" / "work" / topic
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def first_release() -> Iterator[None]:
    """Release 1's package in FIRST_RELEASE, out of the repository's history. Without that, the folder is empty."""
    with work_folder(FIRST_RELEASE.name) as folder:
        with part("unpacking the first release"):
            archive = subprocess.check_output(["git", "archive", "4f2c474", "featcache"], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        yield


def folder_bytes(folder: Path) -> int:
    """The sizes of the files below a folder, summed. Links count for nothing."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def log(text: str) -> None:
    """Progress goes to stderr, since stdout becomes the page."""
    print(text, file=sys.stderr, flush=True)


def details() -> None:
    """What is printed from here on goes to the section `NAME details`, on the page of further measurements."""
    print(DETAILS, flush=True)


def skip(reason: str) -> NoReturn:
    """End a benchmark that lacks something here. That is no failure, and its section keeps the figures that it has."""
    log(f"Skipped: {reason}")
    sys.exit(SKIPPED)


@contextlib.contextmanager
def part(name: str) -> Iterator[None]:
    """A part of a benchmark that says how long it took and, if it fails or skips, loses only its own figures."""
    start = time.perf_counter()
    try:
        yield
    except (Exception, SystemExit) as error:
        if getattr(error, "code", None) != SKIPPED:
            log(f"{traceback.format_exc()}FAILED: {name}")
    else:
        log(f"{name}: {time.perf_counter() - start:.0f} s")


def seconds(action: Callable[[], object]) -> float:
    """The wall time of one call."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleave(trials: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, float]:
    """The median of what each trial returns, such as `lambda: seconds(action)`, over rounds in which all take turns.

    Each round starts one trial later, so a drifting machine and the cost of going first fall on all alike.
    """
    names = list(trials)
    results: dict[Name, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(trials[name]())
    return {name: statistics.median(values) for name, values in results.items()}


def number(value: float) -> str:
    """Three significant digits, or a whole number with separators."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "", file: TextIO | None = None) -> None:
    """Print a Markdown table, under a third-level heading if it has a title. None shows as a dash."""

    def line(cells: Iterable[object]) -> str:
        texts = ("–" if cell is None else number(cell) if isinstance(cell, float) else str(cell) for cell in cells)
        return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |"

    heading = [f"### {title}", ""] if title else []
    print(*heading, line(header), "|" + "---|" * len(header), *map(line, rows), "", sep="\n", file=file, flush=True)


class Target(NamedTuple):
    """A ratio that should be at least, or at most, some value. `baseline` and `featcache` are shown as they are."""

    measure: str
    baseline: object
    featcache: object
    ratio: float
    at_least: float | None = None
    at_most: float | None = None

    def figures(self) -> list[object]:
        return [self.measure, self.baseline, self.featcache, f"{self.ratio:.2f}×"]

    def verdict(self) -> list[object]:
        if self.at_least is not None:
            return [f"≥ {self.at_least:g}×", "met" if self.ratio >= self.at_least else "NOT MET"]
        if self.at_most is not None:
            return [f"≤ {self.at_most:g}×", "met" if self.ratio <= self.at_most else "NOT MET"]
        return [None, None]


def limit(measure: str, value: float, most: float) -> Target:
    """A figure that should stay under a fixed limit."""
    return Target(f"{measure}, against the limit", most, value, value / most, at_most=1)


def comparisons(rows: Iterable[Target], title: str = "") -> None:
    """Print both sides' figures for the manual, without the targets. Each row's baseline must have been measured."""
    table(["measure", "baseline", "featcache", "ratio"], (row.figures() for row in rows), title)


def targets(rows: Iterable[Target], title: str = "") -> None:
    """Say which targets are met. This never reaches the manual."""
    header = ["measure", "baseline", "featcache", "ratio", "target", "result"]
    table(header, (row.figures() + row.verdict() for row in rows), title, sys.stderr)
