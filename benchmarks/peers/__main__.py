"""featcache beside its peers, from the page cache: batches, single reads, start-up and size."""

from __future__ import annotations

import contextlib
from pathlib import Path

from benchmarks.peers import tables, workloads
from benchmarks.peers.hosts import Hosts, prepare_environment
from benchmarks.peers.measure import Bench
from benchmarks.peers.stores import ALL
from benchmarks.report import ROOT, arguments, details, first_release, part, work_folder

PARTS = ("batches", "single", "start", "size")
LIBRARIES = {library.__name__.lower(): library for library in ALL}


def main() -> None:
    parser = arguments(__doc__)
    groups = (PARTS, workloads.SIZES, LIBRARIES)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        choices=[name for group in groups for name in group],
        metavar="NAME",
        help="parts ({}), workloads ({}) or libraries ({})".format(*map(", ".join, groups)),
    )
    parser.add_argument("--plot", type=Path, help="where to draw the plot; a whole run draws docs/benchmarks.png")
    args = parser.parse_args()
    parts, names, chosen = ([name for name in group if name in args.only] or list(group) for group in groups)
    libraries = [LIBRARIES[name] for name in chosen]
    picture = args.plot or (None if args.only or args.quick else ROOT / "docs/benchmarks.png")

    with work_folder("peers") as folder, first_release(), contextlib.closing(Hosts()) as hosts:
        prepare_environment(folder)
        bench, made = Bench(folder, hosts, args.quick), []
        for name in names:
            count, block = workloads.SIZES[name]
            if args.quick:
                count, block = count // 8, block // 4
            with part(name):
                made.append(workload := workloads.make(name, folder / name, count // block, block))
                bench.read(workload, parts, libraries)
    tables.show_summary(bench.results)
    details()
    tables.show_every_library(bench.results, bench.spreads)
    tables.show_setup(libraries, made)
    tables.show_targets(bench.results)
    if picture:
        with part("the plot"):
            from benchmarks.peers.plot import draw

            draw(bench.results, picture)


if __name__ == "__main__":
    main()
