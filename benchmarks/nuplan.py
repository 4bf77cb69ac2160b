"""The nuplan recipe against the devkit's own caching, on synthetic logs of real size with indexes, with one worker.

The devkit pins Python 3.9 and numpy 1.23, so it lives in an environment of its own, with featcache's dependencies
beside it. Name that environment's Python with --python or NUPLAN_PYTHON, and both sides run in it. Without the
devkit, only featcache's own figures are given.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import featcache as fc
from benchmarks.report import ROOT, Target, arguments, folder_bytes, log, number, table, targets, work_folder
from jobs.make_nuplan_logs import write_logs

FULL_SET = 19_000_000
LOGS = 2
THINNED = "timestamp_threshold_s=8"
BUILDERS = "builders=benchmarks.nuplan_baseline:builders"
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Build(NamedTuple):
    seconds: float  # of CPU, in all its processes
    elapsed: float
    samples: int
    size: int
    peak: int  # the greatest resident size of any one process

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def children_seconds() -> float:
    return os.times().children_user + os.times().children_system


def disk_bytes(folder: Path) -> int:
    """As `du` counts, since the devkit's small files and folders each take a block."""
    return sum(512 * path.lstat().st_blocks for path in folder.rglob("*"))


def build(python: str, logs: Path, out: Path, *settings: str) -> Build:
    """The whole command, from its start to the written manifest."""
    log(f"featcache build nuplan {' '.join(settings):.100}")
    shutil.rmtree(out, ignore_errors=True)
    command = [python, "-m", "featcache", "build", "nuplan", "--inputs", logs, "--out", out, "--workers", "1"]
    command += [word for setting in settings for word in ("--set", setting)]
    start, spent, peak = time.perf_counter(), children_seconds(), 0
    process = psutil.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, *(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"The build ended with status {process.returncode}.")
    return Build(children_seconds() - spent, time.perf_counter() - start, len(fc.open(out)), disk_bytes(out), peak)


def devkit_rate(python: str, logs: Path, out: Path, samples: int, *threshold: str) -> float:
    log(f"the devkit, {samples} samples")
    shutil.rmtree(out, ignore_errors=True)
    command = [python, "-m", "benchmarks.nuplan_baseline", logs, out, str(samples), *threshold]
    return 1 / float(subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, check=True).stdout)


def builders_rates(python: str, logs: Path, out: Path, runs: list[list[str]]) -> list[float]:
    """For each list of tokens. A build of one sample is taken off, since the devkit's side times no imports either."""
    idle, *builds = (
        build(python, logs, out, BUILDERS, f"scenario_tokens={','.join(tokens)}") for tokens in [runs[0][:1], *runs]
    )
    return [(done.samples - 1) / (done.seconds - idle.seconds) for done in builds]


def has_devkit(python: str) -> bool:
    return not subprocess.run([python, "-c", "import nuplan.planning"], cwd=ROOT, capture_output=True).returncode


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--python", default=os.environ.get("NUPLAN_PYTHON"), help="a Python that has the devkit")
    args = parser.parse_args()
    python = args.python or sys.executable
    compared = has_devkit(python)
    if args.python and not compared:
        parser.error(f"{python} cannot import the devkit, nuplan.planning")
    seconds, agents, few = (56, 20, 10) if args.quick else (400, 100, 60)

    with work_folder("nuplan") as work:
        logs, out = work / "logs", work / "cache"
        for seed in range(LOGS):
            write_logs(logs, logs=1, seconds=seconds, agents=agents, index=True, seed=seed)
        every = build(python, logs, out)
        print(
            f"{LOGS} synthetic logs of {seconds} s with up to {agents} objects a frame, "
            f"{folder_bytes(logs) / LOGS / 1e6:.0f} MB each, with indexes; `trajectory`, `agents` and "
            "`generic_agents`. Rates are per second of CPU in all processes, listing and writing included. Native "
            "rates include the command's start-up too; the others leave out importing the devkit. By the clock, one "
            f"worker built every frame at {number(every.samples / every.elapsed)} samples/s.\n"
        )
        run = fc.open(out).tags["key"][: 3 * few].to_pylist()
        thinned = build(python, logs, out, THINNED)
        spread = fc.open(out).tags["key"][: 3 * few].to_pylist()
        rows = [Target("memory of the largest process, MB", 300, every.peak / 1e6, every.peak / 300e6, at_most=1)]
        estimates = [("featcache, native", every.rate, every.size / every.samples)]
        if compared:
            devkit_thinned = devkit_rate(python, logs, out, few, "8")
            devkit = devkit_rate(python, logs, out, few)
            size = disk_bytes(out) / len(list(out.glob("*/*/*")))
            builders, builders_thinned = builders_rates(python, logs, out, [run, spread])
            rates = [
                ("native, every frame", devkit, every.rate, 100),
                (f"native, `{THINNED}`", devkit_thinned, thinned.rate, 10),
                ("the devkit's builders, every frame", devkit, builders, 1),
                (f"the devkit's builders, `{THINNED}`", devkit_thinned, builders_thinned, 1),
            ]
            rows[:0] = [Target(f"{name}, samples/s", old, new, new / old, least) for name, old, new, least in rates]
            estimates += [("featcache, the devkit's builders", builders, None), ("the devkit", devkit, size)]
        else:
            table(["native", "samples/s"], [("every frame", every.rate), (f"`{THINNED}`", thinned.rate)])
            print("The devkit is not installed, so its side was not run.\n")
        targets(rows)
        table(
            ["19 million samples at these rates", "core-hours", "on 64 cores, if they scale", "GB on disk"],
            [
                (
                    name,
                    FULL_SET / rate / 3600,
                    f"{number(FULL_SET / rate / 64 / 60)} min",
                    size and size * FULL_SET / 1e9,
                )
                for name, rate, size in estimates
            ],
        )


if __name__ == "__main__":
    main()
