"""featcache beside its peers: batches, reads, builds, start-up, size, growth and faults."""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks.peers import faults, tables, workloads
from benchmarks.peers.adapters import ALL, Bare, Featcache, FeatcacheRaw, HuggingFace, LitData
from benchmarks.peers.measure import BUILD_PASSES, Bench
from benchmarks.peers.trials import hosts
from benchmarks.report import ROOT, arguments, work_folder

READ_PARTS = ("batches", "warm", "cold", "start", "size")
PARTS = (*READ_PARTS, "build", "growth", "faults")
LIBRARIES = {library.__name__.lower(): library for library in ALL}


def prepare_environment(folder: Path) -> None:
    """Keep the peers off the network and out of the home folder, and let everyone cache bytecode."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        HF_HOME=str(folder / "hf"),
        HF_HUB_OFFLINE="1",
        HF_DATASETS_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        LITDATA_DISABLE_VERSION_CHECK="1",
        LITDATA_CACHE_DIR=str(folder / "litdata"),
        MAX_WAIT_TIME="3",  # litData's patience with a missing chunk: two minutes by default.
        AWS_EC2_METADATA_DISABLED="true",
    )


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

    with work_folder("peers") as folder, hosts(ALL) as processes:
        prepare_environment(folder)
        bench, made = Bench(folder, processes, args.quick), []
        for name in names if parts != ["faults"] else ():
            count, block = workloads.SIZES[name]
            if args.quick:
                count, block = count // 8, block // 4
            made.append(workload := workloads.make(name, folder / name, count // block, block))
            if set(parts) & set(READ_PARTS):
                bench.read(workload, parts, libraries)
            if "build" in parts:
                bench.build(workload, libraries, BUILD_PASSES)
            if "growth" in parts:
                bench.grow(workload)
        if picture:
            from benchmarks.peers.plot import draw

            draw(bench.results, picture)
        tables.show_results(bench.results)
        if "faults" in parts:
            builders = [library for library in libraries if library in (Featcache, LitData, HuggingFace)]
            readers = {library: processes[library] for library in libraries if library not in (FeatcacheRaw, Bare)}
            faults.report(folder / "faults", builders, readers)
        tables.show_setup(libraries, made)


if __name__ == "__main__":
    main()
