"""The mount of the cold benchmark gives the files as they are, and late."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, time
from pathlib import Path
from benchmarks.report import skip
from benchmarks.training.slow_mount import keep_mounts_private, slow_mount

source, place = map(Path, sys.argv[1:])
try:
    open("/dev/fuse", "r+b", buffering=0).close()
    keep_mounts_private()
except OSError as error:
    skip(error)
with slow_mount(source, place, 0.02):
    start = time.perf_counter()
    assert (place / "inner/data").read_bytes() == (source / "inner/data").read_bytes()
    assert time.perf_counter() - start > 4 * 0.02  # two lookups, an open and a read
    assert [path.name for path in place.rglob("*")] == ["inner", "data"] and not (place / "absent").exists()
assert not list(place.iterdir())
"""


def test_files_come_whole_and_late(tmp_path):
    for name in ("source/inner", "place"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "source/inner/data").write_bytes(os.urandom(300_001))
    command = [sys.executable, "-c", SCRIPT, tmp_path / "source", tmp_path / "place"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if "Skipped" in done.stderr:
        pytest.skip("needs FUSE and root")
    assert done.returncode == 0, done.stderr
