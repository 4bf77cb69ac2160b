"""Run the benchmarks, each in its own process, and put their tables into docs/benchmarks.md."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.report import ROOT, arguments, log

NAMES = (
    "peers",
    "build",
    "noticing",
    "elastic",
    "memory",
    "scale",
    "many_shards",
    "views",
    "rows",
    "object_store",
    "nuplan",
    "driving",
    "audio",
)
PAGE = ROOT / "docs" / "benchmarks.md"


def machine() -> str:
    """A sentence on the hardware and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if ROOT.is_relative_to(mount.mountpoint)]
    disk = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
    versions = ", ".join(f"{name} {version(name)}" for name in ("featcache", "numpy", "numcodecs", "pyarrow", "torch"))
    return (
        f"Measured on {time.strftime('%Y-%m-%d')} with {cores} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB of memory and {disk} under {platform.system()}; "
        f"Python {platform.python_version()}, {versions}."
    )


def replace_section(name: str, text: str) -> None:
    before, begin, rest = PAGE.read_text(encoding="utf-8").partition(f"<!-- begin {name} -->")
    _, end, after = rest.partition(f"<!-- end {name} -->")
    if not end:
        sys.exit(f"{PAGE} has no section for {name}. Add `<!-- begin {name} -->` and `<!-- end {name} -->` to it.")
    PAGE.write_text(f"{before}{begin}\n\n{text.strip()}\n\n{end}{after}", encoding="utf-8")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; by default, all")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(NAMES)}")
    failed = []
    for name in args.names or NAMES:
        log(f"== {name}")
        start = time.perf_counter()
        command = [sys.executable, "-X", "utf8", "-m", f"benchmarks.{name}", *["--quick"] * args.quick]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")
        print(done.stdout, flush=True)
        log(f"== {name} ended with status {done.returncode} after {time.perf_counter() - start:.0f} s")
        if done.returncode:
            failed.append(name)
        elif not args.quick:
            replace_section(name, done.stdout)
            replace_section("machine", machine())
    if failed:
        sys.exit(f"These failed, and keep their old sections: {', '.join(failed)}")


if __name__ == "__main__":
    main()
