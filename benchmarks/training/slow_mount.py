"""A read-only view of a folder that answers late, as a network file system does. Needs Linux, FUSE and root.

The server speaks the kernel's FUSE protocol (linux/fuse.h) itself, so nothing has to be installed.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import ROOT

THREADS = 64  # requests that are served at once
VALID = 3600  # seconds for which the kernel may keep names and sizes

LOOKUP, GETATTR, OPEN, READ, STATFS, RELEASE, INIT, OPENDIR, READDIR, RELEASEDIR = 1, 3, 14, 15, 17, 18, 26, 27, 28, 29
UNANSWERED = {2, 36, 42}  # FORGET, INTERRUPT and BATCH_FORGET
DELAYED = {LOOKUP, OPEN, READ, READDIR}
ASYNC_READ, PARALLEL_DIROPS, MAX_PAGES, KEEP_CACHE = 1, 1 << 18, 1 << 22, 2
CLONE_NEWNS, MS_RDONLY, MS_REC, MS_PRIVATE, MNT_DETACH = 0x20000, 1, 0x4000, 0x40000, 2
REQUEST, REPLY = struct.Struct("<IIQQ16x"), struct.Struct("<IiQ")


def _system(function: str, *args: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def keep_mounts_private() -> None:
    """From now on, only this thread and the processes that it starts see its mounts, which end with them."""
    _system("unshare", CLONE_NEWNS)
    _system("mount", None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None)


@contextlib.contextmanager
def slow_mount(source: Path, place: Path, latency: float) -> Iterator[None]:
    """Each lookup, open and read that the page cache cannot answer takes `latency` seconds more."""
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
        _system("mount", b"slow", os.fsencode(place), b"fuse", ctypes.c_ulong(MS_RDONLY), options.encode())
        command = [sys.executable, "-m", __name__, str(device.fileno()), source, str(latency)]
        server = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, pass_fds=[device.fileno()])
    with server:  # It ends when its stdin does.
        try:
            yield
        finally:
            _system("umount2", os.fsencode(place), MNT_DETACH)


class FuseServer:
    def __init__(self, device: int, source: str, latency: float) -> None:
        self.device = device
        self.latency = latency
        self.paths = {1: os.fsencode(source)}  # by node: 1 for the root, and else the inode's number

    def serve(self) -> None:
        with contextlib.suppress(OSError):  # which says that the mount is gone
            while True:
                request = os.read(self.device, 1 << 16)
                _, operation, unique, node = REQUEST.unpack_from(request)
                if operation in UNANSWERED:
                    continue
                if operation in DELAYED:
                    time.sleep(self.latency)
                try:
                    status, body = 0, self.answer(operation, node, request[REQUEST.size :])
                except OSError as error:
                    status, body = -error.errno, b""
                with contextlib.suppress(FileNotFoundError):  # The caller has stopped waiting.
                    os.writev(self.device, [REPLY.pack(REPLY.size + len(body), status, unique), body])

    def answer(self, operation: int, node: int, data: bytes) -> bytes:
        if operation == READ:
            handle, offset, size = struct.unpack_from("<QQI", data)
            return os.pread(handle, size, offset)
        if operation == INIT:
            _, _, read_ahead = struct.unpack_from("<III", data)
            flags = ASYNC_READ | PARALLEL_DIROPS | MAX_PAGES
            return struct.pack("<IIIIHHIIH34x", 7, 31, read_ahead, flags, 4 * THREADS, 4 * THREADS, 4096, 1, 256)
        if operation == LOOKUP:
            path = os.path.join(self.paths[node], data.rstrip(b"\0"))
            found = os.stat(path)
            self.paths[found.st_ino] = path
            return struct.pack("<QQQQ8x", found.st_ino, 0, VALID, VALID) + _attributes(found)
        if operation == GETATTR:
            return struct.pack("<Q8x", VALID) + _attributes(os.stat(self.paths[node]))
        if operation in (OPEN, OPENDIR):
            return struct.pack("<QI4x", os.open(self.paths[node], os.O_RDONLY), KEEP_CACHE)
        if operation in (RELEASE, RELEASEDIR):
            os.close(*struct.unpack_from("<Q", data))
            return b""
        if operation == READDIR:
            _, offset, size = struct.unpack_from("<QQI", data)
            return _entries(self.paths[node], offset, size)
        if operation == STATFS:
            return struct.pack("<40xIII28x", 4096, 255, 4096)
        raise OSError(errno.ENOSYS, "not supported")


def _attributes(stat: os.stat_result) -> bytes:
    times = map(int, (stat.st_atime, stat.st_mtime, stat.st_ctime))
    owner = stat.st_uid, stat.st_gid
    return struct.pack("<6Q12x4I12x", stat.st_ino, stat.st_size, stat.st_blocks, *times, stat.st_mode, 1, *owner)


def _entries(folder: bytes, offset: int, size: int) -> bytes:
    """As many of a folder's names, from that place on, as fit."""
    body = b""
    for following, name in enumerate(sorted(os.listdir(folder))[offset:], offset + 1):
        stat = os.stat(os.path.join(folder, name))
        entry = struct.pack("<QQII", stat.st_ino, following, len(name), stat.st_mode >> 12) + name
        entry += bytes(-len(entry) % 8)
        if len(body) + len(entry) > size:
            break
        body += entry
    return body


if __name__ == "__main__":
    server = FuseServer(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
    for _ in range(THREADS):
        threading.Thread(target=server.serve, daemon=True).start()
    sys.stdin.read()
