"""The nuplan recipe against the devkit's own caching, on a synthetic log and map of real size, with one worker.

The log and map come from the scripts in $FEATCACHE_TEST_DATA/nuplan (default ../shared), which need geopandas; without
those, from jobs/make_nuplan_map.py, whose map is far sparser. The devkit lives in an environment of its own, with
featcache's dependencies beside it. Name that environment's Python with --python or NUPLAN_PYTHON, and both sides run in
it. The manual keeps the comparison that it has unless the devkit, planTF and PLUTO are all there.
"""

from __future__ import annotations

import contextlib
import gzip
import importlib.util
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import featcache as fc
from benchmarks.report import ROOT, Target, arguments, limit, log, number, skip, table, targets, work_folder
from featcache.recipes.nuplan.compare.difference import field_gaps
from featcache.recipes.nuplan.log import Log
from jobs.make_nuplan_map import write_logs_and_maps

SCRIPTS = (ROOT / os.environ.get("FEATCACHE_TEST_DATA", "../shared") / "nuplan").resolve()
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
ENVIRONMENT["PYTHONHASHSEED"] = "0"  # as in workers, since the order of PLUTO's static objects follows it
PLANTF = ("native=plantf", "plantf_float32=true")
FEW = 60  # scenarios, where all of them would take many minutes

BUILDERS = {
    "plantf": "planTF's builder",
    "pluto": "PLUTO's builder",
    "vector_model": "the devkit's `vector_map`, `agents` and `trajectory` builders",
    "vector_set_map": "the devkit's `vector_set_map` builder",
}


class Case(NamedTuple):
    name: str
    builders: str  # a function of nuplan_baseline
    settings: tuple[str, ...] | None  # of the native features; None runs the builders themselves
    apart: int  # frames
    target: float
    most: int | None = None  # scenarios


CASES = [
    Case("native `plantf`", "plantf", PLANTF, 19, 50),
    Case("native `plantf`, 160 frames apart", "plantf", PLANTF, 160, 25),
    Case(
        "native `vector_map`, `agents`, `trajectory`", "vector_model", ("native=vector_map,agents,trajectory",), 19, 30
    ),
    Case("native `vector_set_map`", "vector_set_map", ("native=vector_set_map",), 19, 30),
    Case("native defaults", "builders", (), 19, 10),
    Case("native defaults, every frame", "builders", (), 1, 100, 1500),
    Case(BUILDERS["plantf"], "plantf", None, 19, 2, FEW),
    Case(BUILDERS["pluto"], "pluto", None, 19, 1.7, FEW),
    Case(BUILDERS["vector_model"], "vector_model", None, 19, 1.8, 2 * FEW),
]


class Cost(NamedTuple):
    """Of one sample, on one side."""

    seconds: float  # of CPU, in all processes
    size: float  # on disk
    start: float  # the CPU seconds that are not counted: up to the end of the first sample
    peak: int = 0  # the greatest resident size of any one process


class Result(NamedTuple):
    samples: int
    ours: Cost
    devkits: Cost | None


def disk_bytes(folder: Path) -> int:
    """As `du` counts, since the devkit's small files and folders each take a block."""
    return sum(512 * path.lstat().st_blocks for path in folder.rglob("*"))


class Bench:
    def __init__(self, work: Path, python: str, models: dict[str, str | None], *, quick: bool) -> None:
        self.work, self.python, self.models, self.quick = work, python, models, quick
        self.has_devkit = self._imports("nuplan.planning")
        seconds, agents, streets = (56, 20, 4) if quick else (400, 100, 50)
        self.maps, self.cache = work / "maps", work / "cache"
        self.data = f"One synthetic log of {seconds} s with up to {agents} objects a frame, on "
        if (SCRIPTS / "make_map.py").exists() and self._imports("geopandas, pyogrio"):
            sizes = ["--logs", 1, "--seconds", seconds, "--agents", agents, "--index"]
            self._run(SCRIPTS / "make_logs.py", work / "logs", *sizes)
            self._run(SCRIPTS / "make_map.py", work / "logs", work, "--streets", streets)
            self.logs = work / "map-logs"
            self.data += f"a grid of {streets} streets"
        else:
            write_logs_and_maps(work, logs=1, seconds=seconds, agents=agents)
            self.logs = work / "logs"
            self.data += "a map of its own road alone, which makes the map features smaller and cheaper than real ones"

    def _run(self, *words: object) -> None:
        subprocess.run([self.python, *map(str, words)], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)

    def _imports(self, modules: str) -> bool:
        return not subprocess.run([self.python, "-c", f"import {modules}"], cwd=ROOT, capture_output=True).returncode

    def has_other_side(self, case: Case) -> bool:
        return self.has_devkit and self.models.get(case.builders, "") is not None

    def _environment(self, case: Case) -> dict[str, str]:
        """planTF and PLUTO are both the package `src`."""
        path = [self.models.get(case.builders), os.environ.get("PYTHONPATH")]
        return {**ENVIRONMENT, "PYTHONPATH": os.pathsep.join(filter(None, path)), "PYTHONWARNINGS": "ignore"}

    def tokens(self, case: Case) -> list[str]:
        """In time order, without those on whose routes planTF's and PLUTO's builders raise."""
        with contextlib.closing(Log(str(next(self.logs.glob("*.db"))))) as drive:
            frames = list(drive.scenario_frames())[:: case.apart]
            if case.builders in self.models:
                frames = [frame for frame in frames if not {"", 999} & set(drive.route(frame))]
            return [drive.tokens[frame] for frame in frames][: 6 if self.quick else case.most]

    def build(self, case: Case, tokens: list[str]) -> tuple[float, int]:
        """The whole command's CPU seconds, from its start to the written manifest, and its largest process."""
        shutil.rmtree(self.cache, ignore_errors=True)
        own = [f"builders=benchmarks.nuplan_baseline:{case.builders}"] if case.settings is None else case.settings
        settings = [*own, f"map_root={self.maps}", f"scenario_tokens={','.join(tokens)}"]
        command = [self.python, "-m", "featcache", "build", "nuplan", "--inputs", self.logs, "--out", self.cache]
        command += ["--workers", "1", *(word for setting in settings for word in ("--set", setting))]
        before, peak = os.times(), 0
        process = psutil.Popen(command, cwd=ROOT, env=self._environment(case), stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, *(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
        if process.returncode:
            sys.exit(f"The build ended with status {process.returncode}.")
        after = os.times()
        return after.children_user + after.children_system - before.children_user - before.children_system, peak

    def ours(self, case: Case, tokens: list[str]) -> Cost:
        """Builds of the first scenario and of all take turns. The last stays, to be compared."""
        starts, wholes, peaks = [], [], []
        for _ in range(1 if self.quick else 2 if case.settings is None else 9):
            starts.append(self.build(case, tokens[:1])[0])
            seconds, peak = self.build(case, tokens)
            wholes.append(seconds)
            peaks.append(peak)
        start = statistics.median(starts)
        seconds = abs(statistics.median(wholes) - start) + 1e-3  # in a quick run, the difference is noise
        return Cost(seconds / (len(tokens) - 1), disk_bytes(self.cache) / len(tokens), start, max(peaks))

    def measure(self, case: Case) -> Result:
        """The two sides run at once, so that they meet the same load."""
        log(case.name)
        tokens = self.tokens(case)
        if not self.has_other_side(case):
            return Result(len(tokens), self.ours(case, tokens), None)
        old = self.work / "devkit-cache"
        shutil.rmtree(old, ignore_errors=True)
        command = [self.python, "-m", "benchmarks.nuplan_baseline", self.logs, self.maps, old, case.builders, *tokens]
        with subprocess.Popen(command, cwd=ROOT, env=self._environment(case), stdout=subprocess.PIPE) as devkit:
            ours = self.ours(case, tokens)
            printed = devkit.communicate()[0]
        if devkit.returncode:
            sys.exit(f"The devkit ended with status {devkit.returncode}.")
        first, *others = json.loads(printed.splitlines()[-1])
        check_values(fc.open(self.cache), old, tokens, is_native=case.settings is not None)
        return Result(len(tokens), ours, Cost(statistics.mean(others), disk_bytes(old) / len(tokens), first))


def check_values(cache: fc.Dataset, old: Path, tokens: list[str], *, is_native: bool) -> None:
    """The builders' own must be the same but for the last bits, in which two runs of the devkit differ too."""
    for token in tokens:
        [folder] = old.glob(f"*/*/{token}")
        for name, value in cache[token].items():
            file = folder / f"{'feature' if name == 'plantf' else name}.gz"
            for gap in field_gaps(name, value, pickle.loads(gzip.decompress(file.read_bytes())), rounded=is_native):
                if gap.difference or (not is_native and gap.size > 1e-9):
                    sys.exit(f"In {token}, the two sides differ: {gap.difference or f'{name}, by {gap.size}'}")


def report(bench: Bench, results: dict[Case, Result]) -> None:
    figures, rows = [], []
    for case, (count, new, old) in results.items():
        name = f"{case.name} ({count:,} samples)"
        if old:
            rows.append(Target(name, 1e3 * old.seconds, 1e3 * new.seconds, old.seconds / new.seconds, case.target))
            times = [1e3 * old.seconds, 1e3 * new.seconds, f"{number(old.seconds / new.seconds)}×"]
            figures.append([name, *times, old.size / 1e3, new.size / 1e3])
        else:
            figures.append([name, None, 1e3 * new.seconds, None, None, new.size / 1e3])
    table(["for each sample", "the devkit, ms", "featcache, ms", "ratio", "the devkit, KB", "featcache, KB"], figures)
    print(
        f"{bench.data}. Scenarios are 19 frames apart, as in a set of a million, unless the row says otherwise. Both "
        "sides cache the same ones, and every value is compared. Times are CPU time in all processes, writing "
        "included, without each side's start: imports, opening the map, and the first sample. `plantf` is float32. The "
        "devkit runs once, and its figure is the mean over the scenarios. featcache runs meanwhile, and its figure is "
        "the median of nine builds, or of two where it runs the builders. The defaults are `trajectory`, `agents` and "
        "`generic_agents`.\n"
    )
    plantf, defaults = results[CASES[0]].ours, results[CASES[4]].ours
    rows.append(limit("native `plantf` on disk, KB a sample", plantf.size / 1e3, 250))
    rows.append(limit("native `plantf`, largest process, MB", plantf.peak / 1e6, 500))
    rows.append(limit("native defaults, largest process, MB", defaults.peak / 1e6, 300))
    targets(rows)

    print(
        f"A build of one native `plantf` sample takes {number(plantf.start)} s of CPU, which is its start. The largest "
        f"process has {number(plantf.peak / 1e6)} MB with `plantf`, and {number(defaults.peak / 1e6)} MB with the "
        "defaults.\n"
    )
    hours, gigabytes = plantf.seconds * 1e6 / 3600, plantf.size / 1e3
    print(
        f"At this rate, a million `plantf` samples take {hours:.1f} core-hours and {gigabytes:.0f} GB, and 19 million "
        f"take {19 * hours:.0f} core-hours and {19 * gigabytes / 1e3:.1f} TB.\n"
    )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--python", default=os.environ.get("NUPLAN_PYTHON"), help="a Python that has the devkit")
    parser.add_argument("--plantf", default=os.environ.get("PLANTF_ROOT"), help="planTF's folder; or set PLANTF_ROOT")
    parser.add_argument("--pluto", default=os.environ.get("PLUTO_ROOT"), help="PLUTO's folder; or set PLUTO_ROOT")
    parser.add_argument("--alone", action="store_true", help="without the devkit, time the native features alone")
    args = parser.parse_args()
    if not (args.python or args.alone or importlib.util.find_spec("nuplan")):
        skip("the baseline needs the nuPlan devkit. Set NUPLAN_PYTHON to a Python that has it, or pass --alone.")
    models = {
        name: folder and os.path.abspath(folder) for name, folder in (("plantf", args.plantf), ("pluto", args.pluto))
    }
    with work_folder("nuplan") as work:
        bench = Bench(work, args.python or sys.executable, models, quick=args.quick)
        if args.python and not bench.has_devkit:
            parser.error(f"{args.python} cannot import the devkit, nuplan.planning")
        cases = [case for case in CASES if case.settings is not None or bench.has_other_side(case)]
        report(bench, {case: bench.measure(case) for case in cases})
        if absent := [case.name for case in CASES if not bench.has_other_side(case)]:
            skip(f"the other side is not installed for: {'; '.join(absent)}.")


if __name__ == "__main__":
    main()
