"""What noticing changes adds to a build, for a job with many modules of its own and for one with a large model.

Each build is a new process that runs the job's script, and times the steps that fingerprint the job, compare it with
the cache and record it. A first build and a rerun are measured. Every job is then changed, and must be refused.
"""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Callable

from benchmarks.report import ROOT, arguments, limit, log, table, targets, work_folder

MODULES = 50
FUNCTIONS = (3, 12)  # in each module, all of which the job reaches
# By module, every step of a build that is there for noticing changes.
STEPS = {
    "featcache.builder.node": ["reaches_of"],
    "featcache.builder.build": [
        *("present_of", "settle_producers", "notice_changes", "record", "note_outputs", "compare_with_others"),
    ],
}
FUNCTION = '''

def step_{number}(points, limit=LIMIT):
    """Clips, centres and scales the points."""
    kept = [point for point in points if abs(point) < limit * {number} + OPTIONS["margin"]]
    if not kept:
        raise ValueError(f"none of {{len(points)}} points is within {{limit}}")
    array = np.asarray(kept, dtype="float32")
    for axis in range(array.ndim):
        array = array - array.mean(axis=axis, keepdims=True) / Scale({number}).factor()
    return torch.from_numpy(array).clamp(-limit, limit).tolist()
'''
MODULE = """import numpy as np
import torch

LIMIT = 100
OPTIONS = {{"margin": 0.5, "name": "part"}}


class Scale:
    def __init__(self, size):
        self.size = size

    def factor(self):
        return self.size + 1
{functions}

def apply(points):
    for step in ({names}):
        points = step(points)
    return points
"""
MANY_MODULES = """{imports}


def job(number):
    points = [1.0, float(number)]
    for part in ({names}):
        points = part(points)
    return {{"points": points}}
"""
LARGE_MODEL = """import torch

MODEL = torch.nn.Sequential(*(torch.nn.utils.skip_init(torch.nn.Linear, 1024, 1024) for _ in range({layers})))
for weights in MODEL.requires_grad_(False).parameters():
    weights.fill_(1 / 1024)
MODEL[0].bias[0] = 1


def job(number):
    return {{"embedding": MODEL(torch.full((1024,), float(number)))}}
"""
MAIN = """

if __name__ == "__main__":
    from benchmarks.noticing import timed_build

    timed_build(job)
"""


def timed_build(job: Callable[[int], object]) -> None:
    """Runs in the job's own process, and prints its seconds as JSON."""
    import featcache as fc

    build = fc.build
    spent: Counter[str] = Counter()

    def timed(step: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **keywords: object) -> object:
            start = time.perf_counter()
            result = step(*args, **keywords)
            spent.update(wall=time.perf_counter() - start)
            return result

        return call

    for module, names in STEPS.items():
        for name in names:
            setattr(sys.modules[module], name, timed(getattr(sys.modules[module], name)))
    report = build(job, "cache", inputs=[1, 2], workers=1)
    print(json.dumps({**spent, "computed": report.computed}))


def write_many_modules(folder: Path, modules: int, functions: int) -> tuple[Path, str, str]:
    """Returns an edit that changes the results: a file, its old text and the new."""
    steps = range(1, functions + 1)
    body = "".join(FUNCTION.format(number=number) for number in steps)
    for number in range(modules):
        text = MODULE.format(functions=body, names=", ".join(f"step_{step}" for step in steps))
        (folder / f"part_{number}.py").write_text(text)
    imports = "\n".join(f"import part_{number}" for number in range(modules))
    names = ", ".join(f"part_{number}.apply" for number in range(modules))
    (folder / "job.py").write_text(MANY_MODULES.format(imports=imports, names=names) + MAIN)
    return folder / f"part_{modules - 1}.py", "self.size + 1", "self.size + 20"


def write_large_model(folder: Path, layers: int) -> tuple[Path, str, str]:
    (folder / "job.py").write_text(LARGE_MODEL.format(layers=layers) + MAIN)
    return folder / "job.py", "bias[0] = 1", "bias[0] = 2000"


def run(folder: Path) -> subprocess.CompletedProcess[str]:
    script = f"import runpy, sys; sys.path[:0] = ['', {str(ROOT)!r}]; runpy.run_path('job.py', run_name='__main__')"
    return subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)


def measure(what: str, folder: Path, edit: tuple[Path, str, str], target: float, rounds: int) -> list[list[object]]:
    log(what)
    time.sleep(2)  # a file that was written as Python started is compiled again, to see that it is the one that runs
    results: dict[str, list[dict[str, float]]] = {"first build": [], "rerun": []}
    for _ in range(rounds):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for (kind, found), computed in zip(results.items(), (2, 0)):
            start = time.perf_counter()
            done = run(folder)
            assert done.returncode == 0 and "Probing" not in done.stderr, f"{kind}: {done.stderr}"
            found.append({**json.loads(done.stdout), "all": time.perf_counter() - start})
            assert found[-1]["computed"] == computed
    file, old, new = edit
    file.write_text(file.read_text().replace(old, new))
    assert "holds a different job" in run(folder).stderr

    rows = []
    for kind, found in results.items():
        whole, wall = (statistics.median(each[name] for each in found) for name in ("all", "wall"))
        rows.append([f"{what}: {kind}", whole, wall])
    targets(limit(f"s of noticing, {name}", wall, target) for name, _, wall in rows)
    return rows


def main() -> None:
    args = arguments(__doc__).parse_args()
    modules, layers, rounds = (3, 4, 1) if args.quick else (MODULES, 256, 1)
    rows = []
    for functions in FUNCTIONS:
        with work_folder("noticing") as folder:
            edit = write_many_modules(folder, modules, functions)
            lines = sum(len(file.read_text().splitlines()) for file in folder.glob("*.py"))
            rows += measure(f"{modules} modules ({lines:,} lines) and torch", folder, edit, 0.3, rounds)
    with work_folder("noticing") as folder:
        edit = write_large_model(folder, layers)
        rows += measure(f"a model of {layers * 1025 * 4096 / 1e9:.2f} GB as a global", folder, edit, 3, rounds)
    table(["job", "whole script (s)", "of that, noticing (s)"], rows)


if __name__ == "__main__":
    main()
