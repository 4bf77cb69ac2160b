"""What counts against the cap, in a real process that stands for a worker."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from featcache.pool.memory.meter import Meter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MB = 1 << 20

WORKER = """
import mmap, os, subprocess, sys, tempfile
os.environ["FEATCACHE_WORKER_PID"] = str(os.getpid())
SIZE = 60 << 20
HOLDER = [sys.executable, "-S", "-c", "x = b'1' * (60 << 20); print(flush=True); open(0).read()"]

def mapped(file, flags, write):
    file.truncate(SIZE)
    pages = mmap.mmap(file.fileno(), SIZE, flags)
    for at in range(0, SIZE, 4096):
        pages[at] if not write else pages.__setitem__(at, 1)
    print(flush=True)
    return pages

def orphan(**options):
    subprocess.run(["sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", *HOLDER], **options)

def forked():
    heap = b"1" * SIZE
    if os.fork():
        print(flush=True)
    return heap

kept = {}
open(0).read()
"""


@contextmanager
def worker(action):
    command = [sys.executable, "-S", "-c", WORKER.format(action)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        assert process.stdout.readline()
        yield process


@pytest.mark.parametrize(
    ("action", "counts"),
    [
        ("mapped(open(FILE, 'w+b'), mmap.MAP_SHARED, False)", False),
        ("mapped(open(FILE, 'w+b'), mmap.MAP_PRIVATE, True)", True),
        ("mapped(tempfile.TemporaryFile(dir='/dev/shm'), mmap.MAP_SHARED, True)", True),
        ("subprocess.Popen(HOLDER, start_new_session=True, env={})", True),
        ("orphan(env={})", True),
        ("orphan(start_new_session=True)", True),
        ("forked()", True),
    ],
)
def test_what_is_counted_at_the_first_look(tmp_path, action, counts):
    if not counts and subprocess.check_output(["stat", "-f", "-c%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("the temporary folder is in memory")
    meter = Meter(whole=False)
    with worker(action.replace("FILE", repr(str(tmp_path / "file")))) as process:
        base, sizes = meter.measure(0, [process.pid])
    assert 60 * counts <= (base + sizes[process.pid]) / MB < 60 * counts + 50


def test_a_subprocess_that_outlives_its_worker_still_counts():
    meter = Meter(whole=False)
    with worker("orphan(start_new_session=True)") as process:
        assert meter.measure(0, [process.pid])[1][process.pid] >= 60 * MB
        os.killpg(process.pid, signal.SIGKILL)
        assert meter.measure(0, [])[0] >= 60 * MB
