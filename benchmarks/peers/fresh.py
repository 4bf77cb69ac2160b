"""What is measured in a new process: a build, the first sample, and a scan of all samples."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers.adapters import Adapter
from benchmarks.peers.workloads import digest
from benchmarks.report import ROOT


def build(adapter: Adapter, launched: float) -> float:
    """Seconds from the end of the imports until every file and folder of the result is on disk."""
    adapter.load_builder()
    imported = time.perf_counter()
    adapter.build()
    for path in (*adapter.folder.rglob("*"), adapter.folder):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    return time.perf_counter() - imported


def write(adapter: Adapter, launched: float) -> None:
    adapter.write()


def check_build(adapter: Adapter, launched: float) -> None:
    """Check a result whose order may differ from the workload's."""
    workload = adapter.workload
    known = set(workload.repeated(workload.stored * workload.block).digests())
    adapter.open()
    found = {digest(adapter[index]) for index in random.Random(0).choices(range(len(adapter)), k=64)}
    if len(adapter) != len(workload) or not found <= known:
        raise AssertionError(f"{adapter.name} built wrong or too few samples in {adapter.folder}")


def start(adapter: Adapter, launched: float) -> float:
    """Seconds from the launch to the first sample."""
    adapter.open()
    sample = next(iter(adapter))
    elapsed = time.time() - launched
    if digest(sample) != adapter.workload.digests()[0]:
        raise AssertionError(f"{adapter.name} gave a wrong first sample from {adapter.folder}")
    return elapsed


def scan(adapter: Adapter, launched: float) -> dict[str, Any]:
    """How many different right samples and how many wrong ones a reader gets, and the error that stops it, if any."""
    known, found, error = set(adapter.workload.digests()), [], None
    try:
        adapter.open()
        for sample in adapter:
            found.append(digest(sample))
    except Exception as cause:
        error = type(cause).__name__
    return {"right": len(known.intersection(found)), "wrong": sum(one not in known for one in found), "error": error}


class Outcome(NamedTuple):
    status: int | None  # None if it was stopped for taking too long.
    result: Any
    output: str


def attempt(action: Any, adapter: Adapter, timeout: float, *args: Any) -> Outcome:
    """Run a function like those above in a new process, and leave none of its children behind."""
    with tempfile.TemporaryDirectory(dir=adapter.folder.parent) as name:
        task, result, output = (Path(name, part) for part in ("task", "result", "output"))
        task.write_bytes(pickle.dumps((action, adapter, args)))
        command = [sys.executable, "-m", __name__, task, result, str(time.time())]
        with output.open("w") as file:
            process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return Outcome(status, json.loads(result.read_text()) if result.exists() else None, output.read_text())


def run(action: Any, adapter: Adapter, *args: Any) -> Any:
    """The result of an attempt that should succeed."""
    status, result, output = attempt(action, adapter, 150, *args)
    if status != 0:
        raise RuntimeError(f"{action.__name__} of {adapter.name} ended with status {status}:\n{output[-4000:]}")
    return result


if __name__ == "__main__":
    task, result, launched = sys.argv[1:]
    action, adapter, args = pickle.loads(Path(task).read_bytes())
    Path(result).write_text(json.dumps(action(adapter, float(launched), *args)))
