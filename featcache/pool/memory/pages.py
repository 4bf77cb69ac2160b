"""The pages of one process that the kernel cannot drop: its heap, and what it maps of /dev/shm or any other tmpfs.

Pages of a mapped file are not among them, unless a private mapping has changed them. Only Linux tells the two kinds
apart, so elsewhere all resident pages count.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from typing import NamedTuple

import psutil

_SIZE = re.compile(rb"^(Rss\w+|Pss\w*|Private_Dirty):\s+(\d+) kB$", re.M)
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/PID/stat


class Pages(NamedTuple):
    """In bytes."""

    held: int
    private: int  # of them, what the process's end would free
    part: int  # the private ones, and its part of those that it shares


def held(pid: int) -> int:
    """Cheap to read."""
    status = _sizes(pid, "status")
    if "RssAnon" in status:
        return status["RssAnon"] + status["RssShmem"]
    return int(psutil.Process(pid).memory_info().rss)


def exactly(pid: int) -> Pages:
    """This walks the page tables."""
    sizes = _sizes(pid, "smaps_rollup")
    total = held(pid)
    if "Pss_Anon" in sizes:
        part = min(total, sizes["Pss_Anon"] + sizes["Pss_Shmem"])
        # Private_Dirty has files' pages too, and lacks those back from swap. A shared page adds half or less to `part`.
        return Pages(total, min(part, max(sizes["Private_Dirty"], 2 * part - total)), part)
    sizes = sizes or _sizes(pid, "smaps")
    if "Private_Dirty" in sizes:
        return Pages(total, min(total, sizes["Private_Dirty"]), min(total, sizes["Pss"]))
    private = min(total, psutil.Process(pid).memory_full_info().uss)
    return Pages(total, private, private)


def is_fork(pid: int) -> bool:
    """Whether it still runs the program of its parent, and so may share its heap."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def is_borrowing(pid: int, parent: int) -> bool:
    """After vfork, and until it starts its program, a process shows all of its parent's memory as its own."""
    own, parents = _sizes(pid, "status"), _sizes(parent, "status")
    return own["RssFile"] == parents["RssFile"]  # a fork begins with next to none


def _sizes(pid: int, name: str) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for field, kilobytes in _SIZE.findall(_read(pid, name)):
        sizes[field.decode()] += int(kilobytes) << 10
    return sizes


def _read(pid: int, name: str) -> bytes:
    if sys.platform != "linux":
        return b""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
