"""Run the benchmarks, each in its own process, and put what each prints into its section of the manual.

A benchmark that fails, is skipped or runs out of time leaves its section as it is, with the date of that run.
"""

from __future__ import annotations

import contextlib
import math
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.report import DETAILS, ROOT, SKIPPED, arguments, log, table

PAGES = (ROOT / "docs/benchmarks.md", ROOT / "docs/measurements.md")
MINUTES = 44  # for a run that names no benchmark
PATIENCE = 3  # A benchmark is stopped after so many times its usual minutes.


class Section(NamedTuple):
    module: str
    minutes: float  # on two quiet cores


# Those that matter most to a user come first.
SECTIONS = {
    "peers": Section("benchmarks.peers", 9),
    "waiting": Section("benchmarks.training.waiting", 6),
    "build": Section("benchmarks.build", 14),
    "object_store": Section("benchmarks.object_store", 6),
    "cold": Section("benchmarks.training.cold", 5),
    "rows": Section("benchmarks.rows", 3),
    "views": Section("benchmarks.views", 1),
    "many_shards": Section("benchmarks.many_shards", 2.5),
    "faults": Section("benchmarks.peers.faults", 1.5),
    "scale": Section("benchmarks.scale", 4),
    "memory": Section("benchmarks.memory", 1.3),
    "audio": Section("benchmarks.audio", 1),
    "noticing": Section("benchmarks.noticing", 1.2),
    "driving": Section("benchmarks.driving", 1.2),
    "elastic": Section("benchmarks.elastic", 4),
    "requests": Section("benchmarks.node_requests", 2),
    "nuplan": Section("benchmarks.nuplan", 20 if "NUPLAN_PYTHON" in os.environ else 0.1),
}


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores ({model[1] if model else platform.machine()})"


def machine() -> str:
    """A sentence on the hardware and the versions."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if ROOT.is_relative_to(mount.mountpoint)]
    disk = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
    versions = ", ".join(f"{name} {version(name)}" for name in ("featcache", "numpy", "numcodecs", "pyarrow", "torch"))
    return (
        f"The latest run had {processor()}, {psutil.virtual_memory().total / 2**30:.0f} GB of memory and {disk} under "
        f"{platform.system()}; Python {platform.python_version()}, {versions}."
    )


def replace_section(name: str, text: str) -> None:
    for page in PAGES:
        before, begin, rest = page.read_text(encoding="utf-8").partition(f"<!-- begin {name} -->")
        _, end, after = rest.partition(f"<!-- end {name} -->")
        if end:
            page.write_text(f"{before}{begin}\n\n{text.strip()}\n\n{end}{after}", encoding="utf-8")
            return
    sys.exit(f"The manual has no section for {name}. Add `<!-- begin {name} -->` and `<!-- end {name} -->` to it.")


class Run(NamedTuple):
    status: int | None  # None if it was stopped
    figures: str
    remarks: list[str]  # its lines on missed targets, failed parts and what it skipped


def run(command: list[str], minutes: float) -> Run:
    """Its stderr is passed on as it comes."""
    remarks = []
    with tempfile.TemporaryFile("w+", encoding="utf-8") as figures:
        process = psutil.Popen(command, cwd=ROOT, stdout=figures, stderr=subprocess.PIPE, errors="replace")

        def pass_on() -> None:
            with process.stderr:
                for line in process.stderr:
                    log(line.rstrip("\n"))
                    if re.search(r"NOT MET|^FAILED: |^Skipped: ", line):
                        remarks.append(line.strip())

        listener = threading.Thread(target=pass_on, daemon=True)
        listener.start()
        try:
            status = process.wait(60 * minutes)
        except psutil.TimeoutExpired:
            status = None
            for one in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
            process.wait()
        listener.join(5)
        figures.seek(0)
        return Run(status, figures.read(), remarks)


def record(name: str, done: Run, quick: bool) -> str:
    """Put a run's figures into the manual if it ended well, and say what came of it."""
    if done.status is None:
        return "failed: it took too long"
    if done.status == SKIPPED:
        return "skipped"
    if done.status:
        return f"failed with status {done.status}"
    if not quick:
        stamp = f"*Measured on {time.strftime('%Y-%m-%d')} with {processor()}.*"
        for section, text in zip((name, f"{name} details"), done.figures.split(DETAILS)):
            replace_section(section, f"{text.strip()}\n\n{stamp}")
        replace_section("machine", machine())
    if any(remark.startswith("FAILED") for remark in done.remarks):
        return "failed in part"
    return "checked" if quick else "recorded"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--minutes", type=float, help=f"leave out what would not end by then; with no NAME, {MINUTES}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in SECTIONS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(SECTIONS)}")
    end = time.monotonic() + 60 * (args.minutes or (math.inf if args.names or args.quick else MINUTES))
    rows, remarks = [], []
    for name in args.names or SECTIONS:
        section, start = SECTIONS[name], time.monotonic()
        left = (end - start) / 60
        if section.minutes > left:
            rows.append([name, None, "left out for lack of time"])
            continue
        log(f"== {name}")
        command = [sys.executable, "-X", "utf8", "-m", section.module, *["--quick"] * args.quick]
        done = run(command, min(left, PATIENCE * section.minutes + 1))
        print(done.figures, flush=True)
        if done.status != 0:  # A benchmark that was killed has left its data behind.
            shutil.rmtree(ROOT / "benchmarks/work" / name, ignore_errors=True)
        outcome, took = record(name, done, args.quick), time.monotonic() - start
        log(f"== {name}: {outcome}, after {took:.0f} s")
        rows.append([name, took / 60, outcome])
        remarks += [f"{name}: {remark}" for remark in done.remarks]
    table(["benchmark", "minutes", "outcome"], rows, file=sys.stderr)
    log("\n".join(remarks))
    if failed := [name for name, _, outcome in rows if outcome.startswith("failed")]:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
