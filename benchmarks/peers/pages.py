"""A folder's files in the page cache: loading, dropping, counting and limiting them. Needs Linux."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def load(folder: Path) -> None:
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def evict(folder: Path) -> None:
    """Drop the files one by one, also the pages that this process has mapped. The rest of the page cache stays."""
    for mapping in psutil.Process().memory_maps(grouped=False):
        if mapping.path.startswith(f"{folder}/"):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            os.fdatasync(file.fileno())  # A page that is not yet written would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def share_in_memory(folder: Path) -> float:
    present = total = 0
    for path in (path for path in files(folder) if path.stat().st_size):
        mapped = np.memmap(path, np.uint8, "r")
        flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        address, into = ctypes.c_void_p(mapped.ctypes.data), ctypes.c_void_p(flags.ctypes.data)
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), into):
            raise OSError(f"mincore failed on {path}")
        present += int((flags & 1).sum())
        total += len(flags)
    return present / total


def make_cold(folder: Path) -> None:
    """Evict, and see that it worked. Pages that are still being read ahead leave only at a later try."""
    for _ in range(5):
        evict(folder)
        if (share := share_in_memory(folder)) < 0.02:
            return
        time.sleep(0.2)
    raise AssertionError(f"{share:.0%} of {folder} stays in memory. Is it on a tmpfs, or mapped by another process?")


@contextlib.contextmanager
def limited_memory(size: int) -> Iterator[None]:
    """This process and its children get so many bytes more, page cache included. Needs root and version 1 of cgroups.

    The group lies within this process's own, whose limits go on applying.
    """
    own = re.search(r"^\d+:memory:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    if own is None:
        raise OSError("there is no memory cgroup of version 1")
    outer = Path("/sys/fs/cgroup/memory", own[1])
    (group := outer / f"featcache-benchmark-{os.getpid()}").mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(size))
        _move([os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))], group)
        yield
    finally:
        _move(map(int, (group / "cgroup.procs").read_text().split()), outer)
        group.rmdir()


def _move(pids: Iterable[int], group: Path) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            (group / "cgroup.procs").write_text(str(pid))
