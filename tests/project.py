import os
import subprocess
import sys
import textwrap
import time
from collections import Counter

import psutil

import featcache as fc

# What every test job may use. `called` leaves a line for each call, whichever process makes it.
PRELUDE = """
import os, signal, time
from dataclasses import dataclass, field
import numpy as np
import featcache as fc

def called(*what):
    with open("calls", "a") as file:
        file.write(" ".join(map(str, what)) + "\\n")

def first_time(name):
    try:
        os.mkdir(f"once-{name}")
    except FileExistsError:
        return False
    return True
"""


class Project:
    """A folder with a job file, `job.py`, and a cache, `cache`."""

    def __init__(self, folder, cli):
        self.folder, self.cache, self._cli, self.started = folder, folder / "cache", cli, []

    def write(self, source):
        (self.folder / "job.py").write_text(PRELUDE + textwrap.dedent(source))

    def run(self, *args, **options):
        return self._cli(*args, cwd=self.folder, **options)

    def build(self, *args, job="job.py:job", **options):
        return self.run("build", job, "--out", "cache", *args, **options)

    def start(self, *args, env=None):
        """A build in the background, in a process group of its own as a terminal would give it."""
        process = psutil.Popen(
            [sys.executable, "-m", "featcache", "build", "job.py:job", "--out", "cache", *map(str, args)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def lines(self):
        path = self.folder / "calls"
        return path.read_text().splitlines() if path.exists() else []

    def calls(self):
        """The calls since this was last asked."""
        lines = self.lines()
        (self.folder / "calls").unlink(missing_ok=True)
        return Counter(lines)

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.01)

    def contents(self):
        dataset = fc.open(self.cache)
        plain = [{name: getattr(v, "tolist", lambda v=v: v)() for name, v in sample.items()} for sample in dataset]
        return list(zip(dataset.tags["key"].to_pylist(), plain))

    def files(self):
        return {path: path.read_bytes() for path in self.cache.rglob("*") if path.is_file()}
