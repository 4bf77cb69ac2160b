"""What each library does when a worker is killed, an input raises, a byte flips or a file goes missing."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from benchmarks.peers import fresh, workloads
from benchmarks.peers.adapters import Adapter, Featcache, HuggingFace, LitData
from benchmarks.peers.hosts import prepare_environment
from benchmarks.peers.pages import files
from benchmarks.peers.stores import PEERS, ArrayRecordCompressed
from benchmarks.report import arguments, part, table, work_folder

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
    return [first, f"computes {computed} of {INPUTS}; {second}"]


def _read_faults(adapter: Adapter) -> list[str]:
    largest = max(files(adapter.folder), key=lambda path: path.stat().st_size)
    intact = largest.read_bytes()
    damaged = bytearray(intact)
    damaged[len(damaged) // 3] ^= 0xFF
    largest.write_bytes(damaged)
    flipped = _reading(adapter)
    largest.unlink()
    return [flipped, _reading(adapter)]


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    builders = [Featcache] if quick else [Featcache, LitData, HuggingFace]
    readers = [Featcache, HuggingFace] if quick else [Featcache, *PEERS]
    built, read = [], []
    with work_folder("faults") as folder:
        prepare_environment(folder)
        os.environ["MAX_WAIT_TIME"] = "3"  # litData's patience with a missing chunk: two minutes by default.
        workload = workloads.make("vector", folder / "source", INPUTS, 1)
        for library in builders:
            with part(f"faults in a build: {library.name}"):
                row = [library.name]
                for how in ("kill", "raise"):
                    faulty = replace(workload, fault=(how, CULPRIT))
                    row += _build_fault(library(faulty, folder / f"{library.__name__}-{how}"))
                built.append(row)
        for library in (one for one in readers if one is not ArrayRecordCompressed):
            with part(f"faults in a read: {library.name}"):
                adapter = library(workload, folder / library.__name__)
                fresh.run(fresh.write, adapter)
                read.append([library.name, *_read_faults(adapter)])
    table(["", "a worker is killed", "the same command again", "an input raises", "the same command again"], built)
    table(["", "a flipped byte", "a missing file"], read)


if __name__ == "__main__":
    main()
