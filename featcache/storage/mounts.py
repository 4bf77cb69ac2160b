"""What a bucket that is mounted as a folder needs, as by gcsfuse or mountpoint-s3."""

from __future__ import annotations

import errno
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import BinaryIO, NamedTuple, TypeVar

T = TypeVar("T")

PATIENCE = 10.0  # seconds. gcsfuse remembers for five that a name was missing.
_BLOCK = 1 << 20
_TABLE = "/proc/self/mountinfo"
_WRITER = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
try:
    with open(sys.argv[1], "wb") as file:
        while block := sys.stdin.buffer.read(1 << 20):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
except OSError as error:
    print(error.errno, end="")
else:
    print(0, end="")
"""


class Mount(NamedTuple):
    is_fuse: bool = False
    is_bucket: bool = False  # where to append to a file, or to rename a folder, is slow or impossible


def mount_of(folder: str) -> Mount:
    """By Linux's table of mounts. The folder need not exist."""
    path = os.path.join(os.path.realpath(folder), "")
    try:
        with open(_TABLE, "rb") as file:
            table = os.fsdecode(file.read())
    except OSError:
        return Mount()
    found = Mount()
    longest = 0
    for point, kind, source in re.findall(r"^\S+ \S+ \S+ \S+ (\S+) .*? - (\S+) (\S*)", table, re.M):
        point = os.path.join(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point), "")
        if path.startswith(point) and len(point) >= longest:
            longest = len(point)
            is_fuse = kind.partition(".")[0] == "fuse"
            found = Mount(is_fuse, is_fuse and (kind == "fuse.gcsfuse" or source.startswith("mountpoint-s3")))
    return found


def patiently(action: Callable[[], T], passing: Collection[int]) -> T:
    """Repeats `action` for a while, as long as it fails with one of these error numbers."""
    deadline = time.monotonic() + PATIENCE
    pause = 0.01
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in passing or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def write_in_place(source: BinaryIO, target: str) -> None:
    """For a mount that cannot rename, where a file appears when it is closed.

    A killed process closes its files too, and the mount would upload what it had written so far. So the bytes are first
    put on the local disk, and written from there by a process that outlives this one and its process group.
    """
    if _holds(target, source):  # as when two nodes write one plan, which then needs no right to overwrite
        return
    if not source.seek(0, os.SEEK_END):
        open(target, "wb").close()
        return
    source.seek(0)
    with tempfile.TemporaryFile() as whole:
        shutil.copyfileobj(source, whole, _BLOCK)
        whole.seek(0)
        command = [sys.executable, "-I", "-S", "-c", _WRITER, target]
        writer = subprocess.Popen(command, stdin=whole, stdout=subprocess.PIPE, start_new_session=True)
    answer, _ = writer.communicate()
    if number := int(answer or errno.EIO):
        raise OSError(number, os.strerror(number), target)


def _holds(target: str, source: BinaryIO) -> bool:
    with suppress(FileNotFoundError), open(target, "rb") as file:
        source.seek(0)
        while (block := source.read(_BLOCK)) == file.read(_BLOCK):
            if not block:
                return True
    return False
