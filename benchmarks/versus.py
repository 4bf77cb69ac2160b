"""This tree's CPU time and memory over those of another tree of featcache, such as a release. Linux only.

Each case runs under both trees at once, on one core, so whatever else the machine does slows both alike. The time is
that of all processes, and the memory is the peak of the largest one. Each tree reads the caches that it has built.
"""

from __future__ import annotations

import compileall
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import featcache as fc
from benchmarks.driving import DATA, repeat_frames
from benchmarks.report import ROOT, arguments, log, table, work_folder
from tests.recipes.l5kit import l5kit_stores

JOBS = Path(__file__).with_name("versus_jobs.py")
OUT = "cache"


class Case(NamedTuple):
    command: list[object]  # Python's arguments
    samples: int | None = None  # that it must leave in its cache
    after: Case | None = None  # the build of a cache that it reads


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def command_line(job: str, inputs: object, *flags: str, samples: int | None = None) -> Case:
    return Case(["-m", "featcache", "build", job, "--inputs", inputs, "--out", OUT, "--workers", 1, *flags], samples)


def call(job: str, inputs: int, per_input: int = 1000) -> Case:
    return Case([JOBS, "build", job, OUT, inputs], inputs * per_input)


def cases(folder: Path, scale: int) -> dict[str, Case]:
    found = {
        "one input, command line": command_line(f"{JOBS}:single", JOBS, samples=1),
        "one input, `fc.build`": call("single", 1, 1),
        "many inputs": call("single", 50_000 * scale, 1),
        "numbered samples": call("Numbered", 20 * scale),
        "keyed samples": call("Keyed", 20 * scale),
        "48 KB samples": call("Large", 2 * scale),
        "batches of token lists": call("Tokens", 10 * scale),
        "random reads": Case([JOBS, "read", OUT, 20_000 * scale], after=call("Large", 2)),
        "loader": Case([JOBS, "load", OUT, 2 * scale], after=call("Large", 2)),
    }
    if DATA.is_dir():
        scenes = [l5kit_stores.read_scene(DATA / "l5kit/single_scene.zarr")] * 2 * scale
        store = l5kit_stores.write_store(folder / "scenes.zarr", scenes, chunks=(10_000, 10_000, 20_000))
        found["`l5kit` recipe"] = command_line("l5kit", store)
        repeat_frames(DATA / "kitti/training", folder / "frames", 50 * scale)
        found["`kitti` recipe, objects"] = command_line("kitti", folder / "frames", "--set", "objects=true")
        (folder / "speech").mkdir()
        for number in range(40 * scale):
            shutil.copy(DATA / "audio/libri-1088-134315-0000.wav", folder / f"speech/{number}.wav")
        found["`audio` recipe"] = command_line("audio", folder / "speech")
    return found


def run_together(case: Case, places: dict[Path, Path]) -> dict[Path, Cost]:
    """`places` has each tree's working folder."""
    running = {}
    for tree, place in places.items():
        if case.after is None:
            shutil.rmtree(place / OUT, ignore_errors=True)
        with open(place / "log", "wb") as file:
            environment = {**os.environ, "PYTHONPATH": str(tree)}
            command = [sys.executable, *map(str, case.command)]
            running[tree] = subprocess.Popen(command, cwd=place, env=environment, stdout=file, stderr=file)
    costs = {}
    for tree, process in running.items():
        _, process.returncode, usage = os.wait4(process.pid, 0)
        costs[tree] = Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
    for tree, place in places.items():
        if running[tree].returncode or (case.samples and len(fc.open(place / OUT)) != case.samples):
            sys.exit(f"{case.command} failed under {tree}:\n{(place / 'log').read_text()}")
    return costs


def compare(case: Case, other: Path, folder: Path, rounds: int) -> list[object]:
    places = {other: folder / "other", ROOT: folder / "ours"}
    for place in places.values():
        place.mkdir(exist_ok=True)
    if case.after:
        run_together(case.after, places)
    runs = []
    for _ in range(rounds):
        runs.append(run_together(case, places))
        places = dict(reversed(places.items()))
    ratios = [run[ROOT].seconds / run[other].seconds for run in runs]
    seconds = [statistics.median(run[tree].seconds for run in runs) for tree in (other, ROOT)]
    megabytes = [statistics.median(run[tree].megabytes for run in runs) for tree in (other, ROOT)]
    return [*seconds, f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})", *megabytes]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("tree", type=Path, help="a checkout of the other version")
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the cases whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=3, help="of each case; the table has the medians")
    args = parser.parse_args()
    other = args.tree.resolve()
    if other == ROOT or not (other / "featcache").is_dir():
        parser.error(f"{other} is not another checkout of featcache; make one with `git worktree add`")
    for tree in (other, ROOT):
        compileall.compile_dir(tree / "featcache", quiet=1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rows = []
    with work_folder("versus") as folder:
        for name, case in cases(folder, 1 if args.quick else 10).items():
            if not args.words or any(word in name for word in args.words):
                rows.append([name, *compare(case, other, folder, args.rounds)])
                log(f"{name}: {rows[-1][3]}")
    table(["case", "other: s", "ours: s", "ratio, and its range", "other: MB", "ours: MB"], rows)


if __name__ == "__main__":
    main()
