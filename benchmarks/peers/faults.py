"""What each library does when a worker is killed, an input raises, a byte flips or a file goes missing."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.peers import fresh, workloads
from benchmarks.peers.adapters import Adapter
from benchmarks.peers.trials import Host, files
from benchmarks.report import log, table

INPUTS = 400
CULPRIT = 150  # Late in the first half, so a builder that gives each worker one half has much to lose.
TIMEOUT = 30


def _reading(adapter: Adapter) -> str:
    status, found, _ = fresh.attempt(fresh.scan, adapter, TIMEOUT)
    if status != 0:
        return f"hangs (stopped after {TIMEOUT} s)" if status is None else f"crashes with status {status}"
    if found["wrong"]:
        return "**wrong values, no error**"
    if found["error"]:
        return f"raises `{found['error']}`"
    return (
        f"all {INPUTS} samples" if found["right"] == INPUTS else f"**{found['right']} of {INPUTS} samples, no error**"
    )


def _building(adapter: Adapter) -> tuple[str, int]:
    """What a build and then a reader do, and how many inputs the build computed."""
    reads = Path(adapter.workload.folder, "reads")
    reads.write_text("")
    status = fresh.attempt(fresh.build, adapter, TIMEOUT).status
    computed = len(set(reads.read_text().split()))
    if status == 0:
        return f"exits 0; {_reading(adapter)}", computed
    return f"hangs (stopped after {TIMEOUT} s)" if status is None else f"exits {status}", computed


def _build_fault(adapter: Adapter) -> list[str]:
    Path(adapter.workload.folder, "struck").unlink(missing_ok=True)
    first, _ = _building(adapter)
    if not Path(adapter.workload.folder, "struck").exists():
        raise AssertionError(f"{adapter.name} never came to the fault")
    second, computed = _building(adapter)
    return [first, f"computes {computed} inputs; {second}"]


def _read_faults(adapter: Adapter) -> list[str]:
    largest = max(files(adapter.folder), key=lambda path: path.stat().st_size)
    intact = largest.read_bytes()
    damaged = bytearray(intact)
    damaged[len(damaged) // 3] ^= 0xFF
    largest.write_bytes(damaged)
    flipped = _reading(adapter)
    largest.unlink()
    return [flipped, _reading(adapter)]


def report(folder: Path, builders: Sequence[type[Adapter]], readers: dict[type[Adapter], Host]) -> None:
    workload = workloads.make("vector", folder / "source", INPUTS, 1)
    rows = []
    for library in builders:
        log(f"faults in a build: {library.name}")
        faulty = (
            library(replace(workload, fault=(how, CULPRIT)), folder / how / library.__name__)
            for how in ("kill", "raise")
        )
        row = [library.name]
        for adapter in faulty:
            adapter.folder.parent.mkdir(exist_ok=True)
            row += _build_fault(adapter)
        rows.append(row)
    table(
        ["", "a worker is killed", "the same command again", "an input raises", "the same command again"],
        rows,
        f"Faults in a build of {INPUTS} inputs",
    )
    rows = []
    for library, host in readers.items():
        log(f"faults in a read: {library.name}")
        adapter = library(workload, folder / library.__name__)
        host.adopt(adapter)
        host.call("write")
        rows.append([library.name, *_read_faults(adapter)])
    table(["", "a flipped byte", "a missing file"], rows, "Faults in the stored data")
    shutil.rmtree(folder)
