"""Shuffled batches from files that are not in the page cache: on the disk, and behind a mount that adds latency."""

from __future__ import annotations

import contextlib
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import pages, workloads
from benchmarks.peers.adapters import Featcache, Release1
from benchmarks.peers.floors import BareColdBatches
from benchmarks.peers.hosts import Hosts, Library, prepare_environment
from benchmarks.peers.stores import PEERS, ArrayRecordCompressed, GzipPickles
from benchmarks.peers.tables import against
from benchmarks.peers.workloads import Workload
from benchmarks.report import Target, arguments, first_release, log, number, part, table, targets, work_folder
from benchmarks.training.slow_mount import keep_mounts_private, slow_mount

# Compressing so many samples in one process would take these two longer than all else here.
LIBRARIES = (Featcache, Release1, *(peer for peer in PEERS if peer not in (GzipPickles, ArrayRecordCompressed)))
LIBRARIES += (BareColdBatches,)
LATENCY = 0.001
WORKERS = (0, 2)
MEMORY = 600_000_000  # bytes
STREAMED = 4  # A library that reads whole chunks ahead gets so many times the batches, to go through several chunks.


class Plan(NamedTuple):
    libraries: Sequence[Library]
    workload: Workload
    stores: Path
    batches: int
    rounds: int
    memory: int | None  # bytes for each library, where that can be limited


class Place(NamedTuple):
    times: dict[int, dict[Library, float]]  # µs a sample, by the number of workers
    in_memory: float  # the most of any fully shuffled library's files, at the end of a round


def measure(hosts: Hosts, plan: Plan, folder: Path) -> Place:
    """`folder` shows the plan's stores."""
    hosts.adopt(plan.libraries, plan.workload, folder)
    times, in_memory = {}, 0.0
    for workers in WORKERS:
        calls = {}
        for library in (one for one in plan.libraries if not workers or one is not BareColdBatches):
            count = plan.batches * (1 if library.shuffles_all else STREAMED)
            calls[library] = ("cold_batches", workers, count, plan.stores / library.__name__, plan.memory)
        found = hosts.take_turns(calls, plan.rounds)
        times[workers] = {one: statistics.median(each.microseconds for each in found[one]) for one in found}
        in_memory = max(in_memory, *(each.in_memory for one in found if one.shuffles_all for each in found[one]))
    return Place(times, in_memory)


def judge(name: str, place: Place) -> Iterator[Target]:
    better = {one: min(times.get(one, time) for times in place.times.values()) for one, time in place.times[0].items()}
    fully = [peer for peer in PEERS if peer.shuffles_all]
    for what, column in (("no workers", place.times[0]), ("the better worker count", better)):
        yield from against(f"{name}, {what}: a full shuffle", column, 2, fully)
        yield from against(f"{name}, {what}: any shuffle", column, None)
    yield from against(f"{name}, no workers", place.times[0], 1.8, [Release1])
    for among in (fully, [Release1]):
        yield from against(f"{name}: the bare loop in featcache's place", place.times[0], None, among, BareColdBatches)


def show(plan: Plan, places: dict[str, Place]) -> None:
    def cell(library: Library, place: Place) -> str:
        return " / ".join(number(times[library]) if library in times else "–" for times in place.times.values())

    rows = [
        [one.name + ("" if one.shuffles_all else " (shuffles by chunk)"), *(cell(one, at) for at in places.values())]
        for one in plan.libraries
    ]
    table(["µs a sample, with no workers / with two", *places], rows)
    limit = f"It has {plan.memory / 1e6:.0f} MB for its loader and the page cache. " if plan.memory else ""
    print(
        f"Each library holds {len(plan.workload):,} vector samples ({plan.workload.gigabytes:.1f} GB), whose files are "
        f"evicted before every round. {limit}A round times {plan.batches} batches, or {STREAMED * plan.batches} where "
        f"the shuffle is by chunk, after the loader's first few. The disk has the median of {plan.rounds} rounds, and "
        "the mount one round. When a fully shuffled round ended, at most "
        f"{max(place.in_memory for place in places.values()):.0%} of its files were in memory.\n"
    )


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
        keep_mounts_private()
        can_mount = True
    except OSError as error:
        log(f"Skipped: the slow mount, which needs FUSE and root ({error}).")
        can_mount = False
    try:
        with pages.limited_memory(MEMORY):
            memory = MEMORY
    except OSError as error:
        log(f"Skipped: the limit on memory, so the files fit into the page cache ({error}).")
        memory = None
    with work_folder("cold") as folder, first_release(), contextlib.closing(Hosts()) as hosts:
        prepare_environment(folder)
        workload = workloads.make("vector", folder / "source", 8 if quick else 64, 64)
        stores, mount = folder / "stores", folder / "mount"
        batches, rounds = (2, 1) if quick else (48, 5)
        plan = Plan(LIBRARIES, workload.repeated(2048 if quick else 40_960), stores, batches, rounds, memory)
        stores.mkdir()
        with part("writing"):
            hosts.adopt(plan.libraries, plan.workload, stores)
            hosts.prepare(plan.libraries, "write")
            os.sync()
        plan = plan._replace(libraries=[library for library in plan.libraries if library not in hosts.failed])
        places = {}
        with part("the disk"):
            places["local disk"] = measure(hosts, plan, stores)
        if can_mount:
            mount.mkdir()
            with part("the slow mount"), slow_mount(stores, mount, LATENCY):
                # The bare loop has no threads, which are the quicker way there.
                once = plan._replace(rounds=1, libraries=[one for one in plan.libraries if one is not BareColdBatches])
                places[f"mount with {LATENCY * 1e3:g} ms added"] = measure(hosts, once, mount)
    show(plan, places)
    targets(row for name, place in places.items() for row in judge(name, place))


if __name__ == "__main__":
    main()
